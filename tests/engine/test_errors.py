"""Bad input gets an error that names the place and the cure, and nothing is written."""

import math
import types

import ml_dtypes
import numpy as np
import pytest
from stepping import UPDATES, bits, in_place, train

import typedopt as to

OPTIMIZER = to.Adam(lr=lambda step: 0.1)
# On Windows, and on macOS for Arm, `long double` is float64.
UNSUPPORTED = np.longdouble if np.dtype(np.longdouble) != np.float64 else ml_dtypes.float8_e5m2


def tree():
    return {"a": np.ones(3), "z": {"w": np.ones((2, 2)), "ids": None}}


def put(owner, value, key="w"):
    """Return an edit of the last leaf, so that a step that wrote as it went would be caught."""

    def edit(call):
        root = call.state.v if owner == "state" else getattr(call, owner)
        (root.tree if owner == "grads" else root)["z"][key] = (
            value(call) if isinstance(value, types.FunctionType) else value
        )

    return edit


def swap(**makers):
    return lambda call: vars(call).update({name: make(call) for name, make in makers.items()})


def read_only(_):
    array = np.ones((2, 2))
    array.flags.writeable = False
    return array


ANY_CALL = [
    (lambda c: c.grads.tree["z"].pop("w"), "gradient 'z' lacks the key 'w'; .*None"),
    (put("grads", np.ones(2), "extra"), "gradient 'z' has the unknown key 'extra'"),
    (put("grads", np.ones(2)), r"gradient 'z/w' has shape \(2,\).*\(2, 2\); reshape"),
    (put("grads", 1.0), r"gradient 'z/w' has shape \(\)"),
    (put("grads", np.ones((2, 2), int)), "gradient 'z/w' is .*int64; pass a floating"),
    (put("grads", np.ones((2, 2), complex)), "gradient 'z/w' is complex128.*both"),
    (put("grads", np.ones((2, 2), ">f8")), "gradient 'z/w' has dtype byte-swapped.*convert"),
    (put("grads", np.ones((2, 2), object)), "gradient 'z/w' is .*object"),
    (put("grads", np.ma.ones((2, 2))), "gradient 'z/w' has dtype masked"),
    (put("grads", [[1.0, 1.0]] * 2), "gradient 'z/w' is a list"),
    (put("grads", np.ones(2), "ids"), "parameter 'z/ids' is None.*give None"),
    (put("grads", lambda c: c.grads.tree), "gradient 'z/w' is a dict"),
    (swap(grads=lambda c: to.Grad([1.0])), "the gradient is of type list where dict"),
    (swap(grads=lambda c: to.Grad(c.grads)), "the gradient is of type Grad"),
    (put("params", np.ones((2, 2), int)), "'z/w'.*int64.*floating-point"),
    (put("params", np.ones((2, 2), UNSUPPORTED)), "parameter 'z/w' has dtype.*convert"),
    (put("params", None), "'z/w' is None.*floating-point"),
    (put("params", np.ones(4)), r"'m/z/w'.*shape \(2, 2\).*\(4,\).*init"),
    (put("params", np.ones((2, 2), np.float32)), "'m/z/w' is float64.*float32.*init"),
    (put("params", lambda c: c.params), "parameter 'z/w' contains itself"),
    (put("params", np.ones(2), "new"), "lacks the key 'new'.*init"),
    (
        lambda c: c.params.update(a=c.params["z"]["w"].ravel()[1:]),
        "parameter 'a' and parameter 'z/w' share memory.*tied",
    ),
    (put("state", None), "state 'v/z/w' is None.*init"),
    (put("state", np.ones(4)), r"state 'v/z/w' is float64 of shape \(4,\)"),
    (swap(state=lambda c: to.AdamW().init(c.params)), "AdamWState where AdamState.*init"),
    (swap(state=lambda c: to.Adam(amsgrad=True).init(c.params)), "state 'v_max'.*init"),
    (swap(state=lambda c: to.AdamState(c.state.m, c.state.v)), "state '_clock' is None.*init"),
    (swap(grads=lambda c: c.grads.tree), r"dict where the gradient belongs.*Grad\(tree\)"),
    (swap(params=lambda c: c.grads), "Grad where the parameters belong"),
    (swap(params=lambda c: c.state, state=lambda c: c.params), "dict where the state belongs"),
]
IN_PLACE = [
    (put("params", read_only), "parameter 'z/w' is read-only.*use update"),
    (put("state", read_only), "state 'v/z/w' is read-only"),
    (put("state", lambda c: c.state.m["z"]["w"]), "state 'm/z/w' and state 'v/z/w' share"),
    (put("state", lambda c: c.params["z"]["w"].T), "parameter 'z/w' and state 'v/z/w' share"),
    (
        put("params", np.lib.stride_tricks.as_strided(np.ones(3), (2, 2), (8, 8))),
        "parameter 'z/w' .*overlaps itself; pass a copy",
    ),
]


@pytest.mark.parametrize(
    ("update", "edit", "message"),
    [(update, *case) for update in UPDATES for case in ANY_CALL]
    + [(in_place, *case) for case in IN_PLACE],
)
def test_bad_call_after_a_good_one(update, edit, message):
    state, params = train(OPTIMIZER, tree(), [tree()], update)
    call = types.SimpleNamespace(grads=to.Grad(tree()), state=state, params=params)
    watched = [params["a"], params["z"]["w"], state.m["a"], state.v["a"], state._clock]
    before = bits(watched)
    edit(call)
    with pytest.raises(TypeError if "belong" in message else to.TreeError, match=message):
        update(OPTIMIZER, call.grads, call.state, call.params)
    assert bits(watched) == before


def test_a_number_cannot_change_in_place():
    with pytest.raises(to.TreeError, match=r"parameter 'x' is a number.*use update"):
        train(OPTIMIZER, {"x": 1.0}, [{"x": None}, {"x": 1.0}], in_place)


class PlainLayer:
    def __init__(self):
        self.w = np.ones(2)

    def __call__(self, x):
        return self.w * x


def test_a_layer_that_is_no_container_is_not_silently_left_untrained():
    params = {"bias": 1.0, "layer": PlainLayer()}
    with pytest.raises(to.TreeError, match="parameter 'layer' is a PlainLayer"):
        train(OPTIMIZER, params, [{"bias": 1.0, "layer": PlainLayer()}])


TIED = np.ones(2)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"a": TIED, "b": TIED[::-1]}, "parameter 'a' and parameter 'b' share memory"),
        ({"w": np.arange(3)}, "no floating-point leaf, only a NumPy array of int64"),
        ({}, "no floating-point leaf"),
        (iter([TIED]), "no floating-point leaf, only a list_iterator"),
    ],
)
def test_bad_parameters(params, message):
    with pytest.raises(to.TreeError, match=message):
        OPTIMIZER.init(params)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: to.Adam(beta1=1), r"Adam.beta1 must be in \[0, 1\), but is 1"),
        (lambda: to.SGD(lr=-0.1), "SGD.lr must be finite and at least 0"),
        (lambda: to.SGD(lr=math.nan), "SGD.lr must be finite"),
        (lambda: to.SGD(lr="0.1"), "SGD.lr must be a number"),
        (lambda: to.SGD(lr=True), "SGD.lr must be a number"),
        (lambda: to.SGD(lr=None), "SGD.lr must be a number"),
        (lambda: to.SGD(lr=np.ones(2)), "SGD.lr must be a number"),
        (lambda: to.SGD(nesterov="no"), "SGD.nesterov must be True or False"),
        (lambda: to.Adam(eps_on="root"), "Adam.eps_on must be one of"),
        (lambda: to.AdamW(exclude_from_weight_decay="bias"), r"list of patterns, such as \['bias"),
        (lambda: to.AdamW(exclude_from_weight_decay=["*"]), "not a regular expression"),
        (lambda: to.Lookahead(to.Adam), "Lookahead.inner must be an instance of Optimizer"),
        (lambda: to.Lookahead(to.SGD(), 2.5), "sync_period must be an integer"),
        (lambda: to.Accumulate(to.SGD(), 0), "every must be an integer, .*at least 1"),
        (lambda: to.Accumulate(to.SGD(), lambda step: 2), "every must be a number"),
        (lambda: to.MultiOptimizer({"w": to.SGD}), r"groups\['w'\] must be an optimizer"),
        (lambda: to.MultiOptimizer([to.SGD()]), "must map patterns to optimizers"),
        (lambda: to.MultiOptimizer({}, default="frozen"), "default must be an instance"),
        (lambda: to.MultiOptimizer({}), "needs a group or a default"),
        (lambda: to.QHM.from_pid(1, 1, 1), "opposite signs"),
        (lambda: to.QHM.from_robust_momentum(1, 100, 0.85), "rho from"),
        (lambda: to.QHM.from_accsgd(1, 4, 3), "xi <= sqrt"),
    ],
)
def test_bad_hyperparameter(make, message):
    with pytest.raises(to.HyperparameterError, match=message):
        make()


@pytest.mark.parametrize("value", [1.0, math.nan, None, "0.5"])
def test_a_bad_value_from_a_schedule(value):
    optimizer = to.Adam(beta1=[0.9, value].__getitem__)
    state, params = train(optimizer, tree(), [tree()], in_place)
    before = bits((state, params))
    with pytest.raises(to.HyperparameterError, match=r"Adam\.beta1 must be .* at step 1 of its"):
        optimizer.update_inplace(to.Grad(tree()), state, params)
    assert bits((state, params)) == before


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": to.SGD()}, "parameter 'z/w' is in no group.*Frozen"),
        ({"a|w": to.SGD(), "z": to.SGD()}, "parameter 'z/w' matches 'a.w' and 'z'"),
        ([(".", to.SGD()), (".", to.Adam())], "parameter 'a' matches '.' and '.'"),
        ({".": to.SGD(), "typo": to.SGD()}, "'typo' matches no parameter.*'z/w'"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(to.TreeError, match=message):
        to.MultiOptimizer(groups).init(tree())


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (to.AdamW, "^AdamW has no 'betas'; give it beta1 and beta2$"),
        (to.SGD, "^SGD has no 'betas'$"),
    ],
)
def test_torchs_betas_are_told_their_names(kind, message):
    with pytest.raises(TypeError, match=message):
        kind(betas=(0.9, 0.99))
