"""Looking into a stack, and changing it."""

import ast

import attrs
import numpy as np
import pytest
from stepping import arrays_in, train

import typedopt as to
from typedopt.backends.kernels import loader

FAST, SLOW = to.Adam(lr=0.1), to.SGD(lr=0.01, momentum=0.9)
GROUPS = to.MultiOptimizer({"head": FAST, "body": SLOW}, default=to.Frozen())
STACK = to.ClipByGlobalNorm(to.DecoupledWeightDecay(GROUPS, 0.1, exclude_from_weight_decay=["/b$"]))
PARAMS = {
    "body": {"b": np.ones(3, np.float32), "w": np.ones((1000, 3), np.float32)},
    "head": np.ones(2),
    "ids": np.arange(2),
    "table": np.ones(4),
}


@attrs.frozen(kw_only=True)
class Halved(to.SGD):
    momentum: float = attrs.field(
        init=False, default=attrs.Factory(lambda self: self.lr / 2, takes_self=True)
    )


def test_a_derived_field_follows_a_new_number():
    _, param = train(to.replace(Halved(lr=0.1), lr=0.5), 0.0, [1.0, 1.0])
    assert param == -0.5 - 0.5 * 1.25


def test_a_rate_reaches_a_wrapped_optimizer():
    optimizer = to.LossScale(to.SWA(to.SGD(lr=0.1)), 1)
    state, param = train(optimizer, 1.0, [1.0])
    slower = to.replace(optimizer, lr=0.05, average_period=3)
    assert slower == to.LossScale(to.SWA(to.SGD(lr=0.05), average_period=3), 1)
    assert slower.update(to.Grad(1.0), state, param)[1] == pytest.approx(0.85)
    assert optimizer.inner.inner.lr == 0.1


@pytest.mark.parametrize("within", [SLOW, to.SGD])
def test_a_layer_or_its_class_settles_an_ambiguous_name(within):
    new = to.replace(STACK, within, lr=0.5)
    assert (to.find(new, to.SGD).lr, to.find(new, to.Adam).lr) == (0.5, 0.1)


def test_a_layer_that_several_groups_share_is_changed_in_all():
    new = to.replace(to.MultiOptimizer({"a": SLOW, "b": FAST, "c": SLOW}), SLOW, lr=0.5)
    assert [each.lr for _, each in new.groups] == [0.5, 0.1, 0.5]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: to.replace(STACK, lr=1), r"ambiguous.*Adam\(lr=0.1\), SGD\(lr=0.01\)"),
        (lambda: to.replace(STACK, max_nrom=1), "did you mean 'max_norm'.*beta1"),
        (lambda: to.replace(STACK, inner=SLOW), "cannot change the layers inside"),
        (lambda: to.replace(STACK, to.Lion, lr=1), "is not a layer"),
        (lambda: to.replace(STACK, beta1=1), r"Adam\.beta1 must be"),
        (lambda: to.replace(STACK, amsgrad=True), "slot 'v_max' of Adam"),
        (lambda: to.replace(to.SGD(), momentum=0.9), "slot 'momentum' of SGD"),
        (lambda: to.replace(to.MultiOptimizer({"": FAST}), default=SLOW), "layers inside"),
    ],
)
def test_bad_edits(edit, message):
    with pytest.raises(to.HyperparameterError, match=message):
        edit()


def test_momentum_can_be_switched_off_in_a_run():
    state, param = train(SLOW, 1.0, [1.0])
    assert to.replace(SLOW, momentum=0).update(to.Grad(1.0), state, param)[1] == pytest.approx(0.98)


def test_changing_numbers_and_schedules_compiles_nothing():
    optimizer, param = to.Lookahead(to.AdamW()), np.ones(3)
    state, param = train(optimizer, param, [param])
    before = loader.kernel.cache_info().misses
    for n in range(100):
        rate = n / 1000 if n % 2 else lambda step: 1 / step
        edited = to.replace(
            optimizer, lr=rate, beta1=n / 100, weight_decay=n % 3, sync_period=n + 1
        )
        edited.update_inplace(to.Grad(np.ones(3)), state, param)
    assert (state.step, loader.kernel.cache_info().misses) == (101, before)


def test_find():
    state = STACK.init(PARAMS)
    assert to.find(STACK, to.Adam) is FAST
    assert to.find(state, to.AdamState) is state.inner.inner.groups[0]
    with pytest.raises(LookupError, match="one Lion, but the layers are ClipByGlobalNorm, Dec"):
        to.find(STACK, to.Lion)
    with pytest.raises(LookupError, match="one Lookahead"):
        to.find(to.Lookahead(to.Lookahead(SLOW)), to.Lookahead)


def test_describe():
    _, bias, weight, head, ids, table, total = map(
        str.split, to.describe(STACK, PARAMS).split("\n")
    )
    assert (bias[0], bias[-3:]) == ("body/b", ["SGD", "none", "12"])
    assert (weight[0], weight[-3:]) == ("body/w", ["SGD", "0.1", "12,000"])
    assert (head[-3:], table[-3:]) == (["Adam", "0.1", "32"], ["Frozen", "none", "0"])
    assert " ".join(ids) == "ids (not floating-point)"
    size = sum(each.nbytes for each in arrays_in(STACK.init(PARAMS)))
    assert " ".join(total).startswith(f"state: {size:,} bytes, ")
    assert " ".join(total).endswith("back end on cpu: CPU kernels; passes over memory: 2")


def test_the_printed_kernels_are_those_that_run(monkeypatch):
    optimizer, loaded, load = to.ClipByValue(GROUPS, 1.0), [], loader.kernel
    monkeypatch.setattr(
        loader, "kernel", lambda text, *a, **k: loaded.append(text) or load(text, *a, **k)
    )
    train(optimizer, PARAMS, [None])
    printed = to.kernel_source(optimizer, PARAMS)
    assert len(ast.parse(printed).body) == len(set(loaded)) == 3
    assert all(source in printed for source in loaded)
