import enum
import json
import math
import pickle
import sys
import types
from typing import Annotated

import attrs
import numpy as np
import pytest
from catalog import EVERYTHING, name_of
from test_schedules import EXAMPLES

import typedopt as to
from typedopt import rules
from typedopt import schedules as s


def round_trip(optimizer, **options):
    text = json.dumps(to.to_config(optimizer), allow_nan=False)
    assert json.loads(text) == to.to_config(optimizer)
    return to.from_config(json.loads(text), **options)


GROUPS = to.MultiOptimizer(
    {"class": to.Frozen(), "bias$": to.SGD(lr=0.1)}, default=to.Lookahead(to.Adam())
)


@pytest.mark.parametrize(
    "optimizer", [*EVERYTHING, GROUPS, *(to.Adam(lr=each) for each in EXAMPLES)], ids=name_of
)
def test_round_trip(optimizer):
    assert round_trip(optimizer) == optimizer


def test_a_config_typed_by_hand():
    groups = {"class": {"class": "Frozen"}, "bias$": {"class": "SGD", "lr": 0.1}}
    default = {"class": "Lookahead", "inner": {"class": "Adam"}, "sync_period": 6.0}
    config = {"class": "MultiOptimizer", "groups": groups, "default": default}
    assert to.from_config(config) == GROUPS
    lr = {"class": "Warmup", "schedule": 1, "steps": 10}
    assert to.from_config({"class": "SGD", "lr": lr}).lr == s.Warmup(s.Constant(1.0), steps=10)


def test_numbers_that_yaml_reads_as_text():
    lr = {"class": "Piecewise", "values": ["1e-3", "1E-4"], "boundaries": ["1e3"]}
    optimizer = to.from_config({"class": "Adam", "lr": lr, "eps": "1e-6"})
    assert optimizer == to.Adam(lr=s.Piecewise([1e-3, 1e-4], boundaries=[1000]), eps=1e-6)
    lr = {"class": "Warmup", "schedule": "3e-4", "steps": "10"}
    assert to.from_config({"class": "SGD", "lr": lr}).lr == s.Warmup(3e-4, steps=10)
    groups = [["1e3", {"class": "Frozen"}]]
    assert to.from_config({"class": "MultiOptimizer", "groups": groups}).groups[0][0] == "1e3"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"class": "Adam", "beta_1": 0.9}, "did you mean 'beta1'"),
        ({"class": "AdamW", "betas": [0.9, 0.95]}, "give it beta1 and beta2"),
        ({"class": "AdamV"}, "did you mean 'Adam"),
        ({"class": "torch.optim.AdamW"}, "no class 'torch.optim.AdamW'.*did you mean 'AdamW'"),
        ({"class": "Adam", "exclude_from_weight_decay": ""}, "must be a list of patterns"),
        ({"class": "Adam", "lr": "nan"}, "must be finite"),
        ({"class": "SWA", "inner": {"class": "Adam", "lr": -1}}, "config.inner: Adam.lr must"),
        ({"class": "SWA", "inner": {"lr": 1}}, 'config.inner: expected a mapping like {"class"'),
        ({"class": "SWA", "inner": "Adam"}, "must be an instance of Optimizer"),
        ({"class": "SWA", "inner": {"inner": {"class": "SGD"}}}, "config.inner: expected a"),
        ({"class": "Lookahead"}, "Lookahead needs 'inner'"),
        ({"class": "Adam", "lr": "0,001"}, "config.lr: expected a number"),
        ({"class": "Adam", "lr": None}, "must be a number"),
        ({"class": "Adam", "lr": {"class": "Adam"}}, "must be a number"),
        ({"class": "Adam", "amsgrad": "false"}, "must be True or False"),
        ({"class": "Constant", "value": 1}, "Constant is not an optimizer"),
        ({"class": "Optimizer"}, "no class 'Optimizer'"),
        ([{"class": "Adam"}], "expected a mapping"),
    ],
)
def test_mistakes_are_named(config, message):
    with pytest.raises(to.HyperparameterError, match=message):
        to.from_config(config)


@pytest.mark.parametrize(
    "name", ["adamw", "ADAMW", "adam_w", "typedopt.AdamW", "typedopt.optimizers.adam.AdamW"]
)
def test_spellings_of_a_class_and_a_lone_pattern(name):
    lr = {"class": "typedopt.schedules.Cosine", "start": 1, "steps": 5}
    inner = {"class": name, "lr": lr, "exclude_from_weight_decay": "bias"}
    expected = to.AdamW(lr=s.Cosine(1.0, steps=5), exclude_from_weight_decay=["bias"])
    config = {"class": "clip_by_global_norm", "max_norm": 2, "inner": inner}
    assert to.from_config(config) == to.ClipByGlobalNorm(expected, 2.0)


def test_omegaconf_with_its_lists_interpolations_and_missing_values():
    omegaconf = pytest.importorskip("omegaconf")
    whole = omegaconf.OmegaConf.create("""
        rate: 1e-3
        optimizer:
          class: MultiOptimizer
          groups: {^embedding: {class: Frozen}}
          default:
            class: AdamW
            lr: {class: Piecewise, values: ["${rate}", 1e-4], boundaries: [1000]}
            exclude_from_weight_decay: [bias, norm]
            weight_decay: ???
    """)
    omegaconf.OmegaConf.set_struct(whole, True)
    with pytest.raises(omegaconf.MissingMandatoryValue, match="weight_decay"):
        to.from_config(whole.optimizer)
    whole.optimizer.default.weight_decay = 0.5
    lr = s.Piecewise([1e-3, 1e-4], boundaries=[1000])
    default = to.AdamW(lr=lr, weight_decay=0.5, exclude_from_weight_decay=["bias", "norm"])
    expected = to.MultiOptimizer({"^embedding": to.Frozen()}, default=default)
    assert to.from_config(whole.optimizer) == expected
    for optimizer in EVERYTHING:
        assert to.from_config(omegaconf.OmegaConf.create(to.to_config(optimizer))) == optimizer


def test_infinity_survives_json_and_a_checkpoint(tmp_path):
    optimizer, params = to.ClipByGlobalNorm(to.SGD(), max_norm=math.inf), np.ones(2)
    assert round_trip(optimizer) == optimizer
    to.save(tmp_path / "run", optimizer, optimizer.init(params), params)
    assert to.load_optimizer(tmp_path / "run") == optimizer


def nested(wrap, inner, depth):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def test_a_config_that_contains_itself_or_is_too_deep():
    loop, groups, values = {"class": "SWA"}, {"class": "MultiOptimizer"}, []
    loop["inner"], groups["groups"] = loop, {"a": groups}
    values.append(values)
    deep = nested(lambda inner: {"class": "SWA", "inner": inner}, {"class": "SGD"}, 2000)
    lists = nested(lambda inner: [inner], 1.0, 2000)
    for config in (loop, groups, deep, *({"class": "SGD", "lr": lr} for lr in (values, lists))):
        with pytest.raises(to.HyperparameterError, match="contains itself, or is nested more"):
            to.from_config(config)
    with pytest.raises(to.HyperparameterError, match="expected a mapping"):
        to.from_config({"inner": deep})
    deepest = nested(lambda inner: {"class": "SWA", "inner": inner}, {"class": "SGD"}, 100)
    assert to.find(to.from_config(deepest), to.SGD) == to.SGD()


def test_a_plain_function_has_no_config():
    with pytest.raises(to.HyperparameterError, match=r"SGD\.lr holds <function.*use a Schedule"):
        to.to_config(to.SGD(lr=lambda step: 0.1))


def test_nothing_is_imported(tmp_path, monkeypatch):
    (tmp_path / "unimported.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(to.HyperparameterError, match="import its module first"):
        to.from_config({"class": "unimported.Rule"})


class Flavour(enum.Enum):
    MILD = 1
    HOT = 2


@attrs.frozen
class Assorted(s.Schedule):
    flavour: Flavour
    table: tuple[tuple[str, float], ...]
    _hidden: int = 0

    def at(self, step):
        return step


def test_fields_of_a_users_class():
    optimizer = to.SGD(lr=Assorted(Flavour.HOT, (("1", np.float32(0.5)),), hidden=3))
    assert round_trip(optimizer) == optimizer


@pytest.fixture
def define(monkeypatch):
    """Define a class at the top of a module, as running a notebook's cell does."""

    def define(module_name, name):
        module = sys.modules.get(module_name) or types.ModuleType(module_name)
        monkeypatch.setitem(sys.modules, module_name, module)
        body = {"__module__": module_name, "at": lambda self, step: step}
        setattr(module, name, attrs.frozen(type(name, (s.Schedule,), body)))
        return getattr(module, name)

    return define


def lr_named(name, **options):
    return type(to.from_config({"class": "SGD", "lr": {"class": name}}, **options).lr)


def test_a_redefined_class_replaces_the_old_one(define):
    old, new = define("notebook", "Cell"), define("notebook", "Cell")
    assert type(round_trip(to.SGD(lr=old())).lr) is lr_named("Cell") is new
    sys.modules["notebook"].Cell = old
    assert lr_named("Cell") is old


def test_two_classes_of_one_name(define):
    first, second = define("first", "Twin"), define("second", "Twin")
    for kind in (first, second):
        assert round_trip(to.SGD(lr=kind())) == to.SGD(lr=kind())
    with pytest.raises(to.HyperparameterError, match=r"first\.Twin or second\.Twin"):
        lr_named("Twin")
    assert lr_named("Twin", classes=[second]) is lr_named("moved.Twin", classes=[second]) is second
    with pytest.raises(to.HyperparameterError, match="no class"):
        lr_named("moved.Twin")


def test_a_users_class_and_a_built_in_one_of_one_name(define):
    mine = define("mine", "Cosine")
    both = to.SGD(lr=mine(), momentum=s.Cosine(0.9, steps=5))
    assert round_trip(both) == both
    assert lr_named("Cosine", classes=[mine]) is mine
    assert lr_named("cosine", classes=[mine]) is mine
    with pytest.raises(to.HyperparameterError, match="Cosine needs"):
        lr_named("typedopt.schedules.Cosine", classes=[mine])


def test_classes_made_by_a_function_are_not_confused():
    def make(value):
        @attrs.frozen
        class Closure(s.Schedule):
            def at(self, step):
                return value

        return Closure

    one, _two = make(1.0), make(2.0)
    with pytest.raises(to.HyperparameterError, match="pass the one that you mean"):
        round_trip(to.SGD(lr=one()))
    assert round_trip(to.SGD(lr=one()), classes=[one]).lr(0) == 1


@pytest.mark.parametrize(
    ("optimizer", "added"),
    [
        (to.RMSprop(lr=0.5), ["initial_accumulator"]),
        (to.Muon(lr=0.5), ["ns_coefficients", "split", "neuron_beta", "batch_axes"]),
        (to.SOAP(lr=0.5), ["batch_axes"]),
    ],
)
def test_a_pickle_from_before_a_field_was_added_has_its_default(optimizer, added, monkeypatch):
    old = {name: each for name, each in optimizer.__getstate__().items() if name not in added}
    monkeypatch.setattr(type(optimizer), "__getstate__", lambda _: old)
    assert pickle.loads(pickle.dumps(optimizer)) == optimizer


type Share = Annotated[float, rules.Interval(0, 1)]
type Maybe[T] = T | None
type Nested = float | tuple[Nested, ...]


@attrs.frozen
class Aliased(s.Schedule):
    share: Maybe[Share]
    nested: Nested = 0.0

    def at(self, step):
        return self.share


def test_fields_are_read_through_type_statements():
    lr = {"class": "Aliased", "share": "1e-1", "nested": [["1e-2"]]}
    found = to.from_config({"class": "SGD", "lr": lr}, classes=[Aliased])
    assert found.lr == Aliased(0.1, ((0.01,),))
    assert Aliased(None).share is None
    with pytest.raises(to.HyperparameterError, match=r"share must be in \[0, 1\]"):
        Aliased(2.0)
