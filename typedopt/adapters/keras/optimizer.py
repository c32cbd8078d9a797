"""The Keras optimizer."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Self, SupportsFloat, TypedDict, TypeVar, Unpack, cast, final

import typedopt as to
from typedopt.adapters.keras import carrying, private, stacks, stores, tensors
from typedopt.adapters.keras import config as configs
from typedopt.adapters.keras.naming import Naming
from typedopt.adapters.keras.rates import HostRate, Rates
from typedopt.adapters.keras.swapping import Swap
from typedopt.adapters.keras.variables import Assign, Tree, Variables
from typedopt.arrays import Array
from typedopt.arrays.symbolic import is_symbolic
from typedopt.backends import interrupts
from typedopt.spec.layers import HasDecay, layers
from typedopt.spec.rebuilding import rebuilt
from typedopt.stubs import keras as base
from typedopt.stubs.keras import LearningRateSchedule, Variable, keras

T = TypeVar("T")


class BaseOptions(TypedDict, total=False):
    """The options of every Keras optimizer."""

    weight_decay: float | None
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    name: str | None


@final
class KerasOptimizer(private.WholeStep):
    """Trains Keras variables with any stack. A leaf's name is its variable's `path`.

    Args:
        stack: The optimizer, with its wrappers.
        learning_rate: A number or a Keras schedule in place of the stack's `lr`.
        **options: Those of every Keras optimizer. Keras applies them around the stack.
    """

    def __init__(
        self,
        stack: to.Optimizer,
        learning_rate: float | LearningRateSchedule | Callable[[], float] | None = None,
        **options: Unpack[BaseOptions],
    ) -> None:
        if tensors.BACKEND not in tensors.TRAINING_BACKENDS:
            raise RuntimeError(
                f"Keras' {tensors.BACKEND} back end cannot train; "
                "set KERAS_BACKEND to jax, tensorflow or torch"
            )
        stacks.require_stack(stack)
        rate = Rates(stack).initial if learning_rate is None else learning_rate
        super().__init__(rate if callable(rate) else float(rate), **options)
        self._swap, self._host_rate = Swap(private.calls_of(self)), HostRate()
        self._naming: Naming | None = None
        self._restored = self._traced = False
        # Whether a `LossScaleOptimizer` is around this one, and whether loading has left one out.
        self._keras_scales = self._lost_scale = False
        self._use(stack)
        if learning_rate is not None:
            self._require_driven()
        stacks.refuse_clashes(self, stack, knows_rate=self._rates.driven)

    @property
    def stack(self) -> to.Optimizer:
        """The optimizer, with the `lr` that it was given.

        Assign to it to change hyperparameters or to add a wrapper. The state carries over.
        """
        return self._stack

    @stack.setter
    def stack(self, stack: to.Optimizer) -> None:
        self.set_stack(stack)

    def set_stack(self, stack: to.Optimizer, *, drop: bool = False) -> None:
        """Go on with another stack, which takes over the state of the layers that both have.

        Args:
            stack: The new stack.
            drop: Whether to give up any state for which it has no place. Otherwise that is refused.
        """
        stacks.require_stack(stack)
        if self._keras_scales:
            stack = rebuilt(stack, to.Optimizer, stacks.without_loss_scale)
        rates, old = Rates(stack), self._swap.variables
        weights = old.given if old else []
        stacks.refuse_clashes(self, stack, weights, knows_rate=rates.driven)
        is_new_rate = rates.driven and rates.initial != Rates(self._stack).initial
        if (is_new_rate or not rates.driven) and not isinstance(private.given_rate(self), Variable):
            raise to.HyperparameterError(
                "the new stack's `lr` would have no effect, since this optimizer's `learning_rate` "
                "is a schedule; assign to `learning_rate` instead"
            )
        if self._swap.contexts:
            raise to.HyperparameterError("the stack cannot be changed inside eval_params()")
        if self._traced and not self._swap.models:
            raise to.HyperparameterError(
                "the old stack is compiled into a step of your own, which would go on using it; "
                "make a new KerasOptimizer, build it, and give its `set_weights` these `variables`"
            )
        aside = self._swap.aside
        if old and self._naming:
            naming = self._naming.for_other_stack(old.stack, stack)
            self._adopt(naming.variables(stack, weights), old, drop=drop)
            self._naming = naming
        self._use(stack)
        if is_new_rate:
            self.learning_rate = rates.initial
        for model in list(self._swap.models) if self._traced else ():
            model.make_train_function(force=True)
        if aside:
            self._swap.enter(keep=aside.kept)

    def _adopt(self, new: Variables, old: Variables, *, drop: bool) -> None:
        self._swap.synchronize()
        if new.share(old):
            self._swap.variables = new
            return
        carrying.carried_over(old, new, drop=drop)  # It may refuse, and nothing has changed yet.
        self._swap.leave()
        old.catch_up()
        values = carrying.carried_over(old, new, drop=drop)
        with interrupts.deferred():
            for variable in old.keyed().values():
                self._forget(variable)
            new.allocate(self.add_variable)
            for key, variable in new.keyed().items():
                variable.assign(values[key])
            self._keep(new)

    def _use(self, stack: to.Optimizer) -> None:
        variables = self._swap.variables
        self._stack = stack
        self._rates = Rates(variables.stack if variables else stack, Rates(stack).initial)
        self._scales, self._keep_rows = self._has(to.LossScale), self._has(to.LazyRows)

    def _has(self, kind: type) -> bool:
        return any(isinstance(layer, kind) for layer in layers(self._stack))

    @property
    def state(self) -> to.State[tuple[object, ...], to.Optimizer]:
        """The stack's state now. Each of its slots is a tuple in the order of the variables."""
        variables = self._stack_variables()
        loads = None if self._swap.aside else variables.loads
        return variables.state(loads.found() if loads else None)

    def _stack_variables(self) -> Variables:
        if self._swap.variables is None:
            raise to.TreeError("the optimizer has no variables yet; call its build, or train")
        return self._swap.variables

    def build(self, variables: Sequence[Variable]) -> None:
        """Make the state's variables, unless they exist."""
        if self.built:
            return
        weights = list(variables)
        stacks.refuse_clashes(self, self._stack, weights, knows_rate=self._rates.driven)
        if not weights:  # Keras also builds the optimizer of a model that has nothing to train.
            super().build(weights)
            return
        naming = self._naming if self._naming and self._naming.fits(weights) else Naming.of(weights)
        ours = naming.variables(self._stack, weights)
        super().build(weights)
        ours.allocate(self.add_variable)
        self._naming = naming
        self._keep(ours)
        self._use(self._stack)

    def _keep(self, variables: Variables) -> None:
        self._swap.variables = variables
        self._slots = list(variables.keyed().values())  # Where `tf.train.Checkpoint` finds them.
        if tensors.BACKEND == "tensorflow" and variables.has_own_point:
            from typedopt.adapters.keras.tf_checkpoints import SavedAside  # noqa: PLC0415

            self._saved_aside = SavedAside(self._swap)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Exclude variables from Keras' `weight_decay` option. The stack has its own list."""
        if any(isinstance(layer, HasDecay) and layer.weight_decay for layer in layers(self._stack)):
            raise to.HyperparameterError(
                "Keras' exclusions do not reach the decay in the stack; "
                "give that optimizer `exclude_from_weight_decay=[patterns]` instead"
            )
        super().exclude_from_weight_decay(var_list, var_names)

    # The learning rate.

    @property
    def learning_rate(self) -> SupportsFloat:
        """The rate of the next update, in the stack's first optimizer."""
        if (rate := self._host_rate.in_step) is not None:
            return rate
        if (schedule := self._rates.schedule) is not None:
            variables = self._swap.variables
            step = tensors.number(variables.step(schedule.layer)) if variables else 0
            if isinstance(step, int | float):  # In a trace, only Keras asks, and needs no answer.
                return cast("SupportsFloat", keras.ops.cast(schedule.value(int(step)), "float32"))
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float | LearningRateSchedule) -> None:
        self._require_driven()
        cast("Any", base.Optimizer).learning_rate.fset(self, value)

    def _require_driven(self) -> None:
        if not self._rates.driven:
            problem = "is a schedule" if self._rates.schedule else "is missing, or is no `Hyper`"
            raise to.HyperparameterError(
                f"Keras' learning rate cannot be set, since the stack's `lr` {problem}; "
                "to use `learning_rate` or a callback that sets it, make every `lr` a number"
            )

    # The loss scale.

    def __setattr__(self, name: str, value: object) -> None:
        # This is how a `LossScaleOptimizer`, such as `compile` adds for mixed_float16, tells the
        # optimizer inside it that it will scale the loss itself.
        if name == "loss_scale_factor" and hasattr(self, "_scales"):
            if self._scales and (self.built or (self._restored and not self._lost_scale)):
                raise to.HyperparameterError(
                    "the stack's LossScale is in use, so Keras cannot add a loss scale; compile "
                    "with auto_scale_loss=False, or load while the global dtype policy is float32"
                )
            self._use(rebuilt(self._stack, to.Optimizer, stacks.without_loss_scale))
            self._keras_scales, self._lost_scale = value is None, False
        super().__setattr__(name, value)

    def _replace_lost_scale(self) -> None:
        """Stand in for the `LossScaleOptimizer` that `compile` added, until it adds one again."""
        self._lost_scale = True
        scaled = to.LossScale(self._stack, min_scale=sys.float_info.min)
        with contextlib.suppress(to.HyperparameterError):  # Then `scale_loss` refuses to train.
            stacks.refuse_clashes(self, scaled, knows_rate=self._rates.driven)
            self._use(scaled)

    def scale_loss(self, loss: T) -> T:
        """Multiply a loss by the stack's loss scale or by `loss_scale_factor`, if there is one."""
        if self._lost_scale and not self._scales:
            raise to.HyperparameterError(
                "this optimizer was saved inside a LossScaleOptimizer, which Keras has left out; "
                "to train on, load while the global dtype policy is mixed_float16"
            )
        if not self._scales:
            return super().scale_loss(loss)
        return cast("T", keras.ops.multiply(loss, self._scale()))

    @tensors.uncompiled
    def _scale(self) -> Array:
        if self._swap.variables:
            return keras.ops.cast(to.scale_loss(1.0, self._swap.variables.state()), "float32")
        # A custom loop scales its first loss before its first update builds the optimizer.
        scales = [each for each in layers(self._stack) if isinstance(each, to.LossScale)]
        return math.prod(each.initial_scale for each in scales)

    # The step.

    @tensors.unconverted
    def apply(
        self, grads: Sequence[object], trainable_variables: Iterable[Variable] | None = None
    ) -> None:
        """Update variables with their gradients, as Keras' own optimizers do."""
        if not len(grads):
            return
        variables = None if trainable_variables is None else list(trainable_variables)
        self._begin_step(variables)
        try:
            super().apply(grads, variables)
        finally:
            self._host_rate.in_step = None
        self._end_step()

    @tensors.uncompiled
    def _begin_step(self, variables: Sequence[Variable] | None) -> None:
        if self._swap.aside or self._swap.contexts:
            raise to.TreeError(
                "the model holds the point to evaluate, so these gradients are not those of the "
                "training point; leave eval_params(), and call optimizer.train() or give fit a "
                "UseEvalParams()"
            )
        if variables and not self.built:
            with keras.name_scope(self.name, caller=self):
                self.build(variables)
        if (ours := self._swap.variables) and ours.loads:
            tensors.fused(ours.loads.begin_step, ours.given)
        if tensors.in_place():
            self._host_rate.begin_step(self)

    @tensors.uncompiled
    def _end_step(self) -> None:
        if (ours := self._swap.variables) and ours.loads:
            tensors.fused(ours.loads.end_step, ours.given)
        if tensors.in_place():
            self._host_rate.end_step(self)

    def stateless_apply(
        self,
        optimizer_variables: Sequence[T],
        grads: Sequence[T | None],
        trainable_variables: Sequence[T],
    ) -> tuple[list[T], list[T]]:
        """Do as `apply`, changing nothing. Variables frozen since `build` may be left out."""
        ours = self._swap.variables
        weights = [each for each in ours.given if each.trainable] if ours else []
        leaves_out = ours and len(ours.given) > len(weights) == len(trainable_variables)
        if not ours or not leaves_out or self.use_ema:
            return super().stateless_apply(optimizer_variables, grads, trainable_variables)
        # JAX's trainer does not pass them, so whatever remembers them restarts once they are seen.
        frozen = {leaf: each for leaf, each in enumerate(ours.given) if not each.trainable}
        unseen = [(each, keras.ops.zeros(each.shape, each.dtype)) for each in frozen.values()]
        values = [*trainable_variables, *optimizer_variables]
        with keras.StatelessScope([*unseen, *zip(weights + self.variables, values, strict=True)]):
            self.apply(grads, weights)
            if ours.loads:
                ours.loads.add_due(frozen)
            return [each.value for each in weights], [each.value for each in self.variables]

    def _gradient(self, grads: Sequence[Array], variables: Sequence[Variable]) -> to.Grad[Tree]:
        ours = self._stack_variables()
        known = ours.weights
        leaves = list(grads)
        if len(variables) != len(known) or not all(map(operator.is_, variables, known)):
            leaves = [None] * len(known)
            for grad, variable in zip(grads, variables, strict=True):
                leaf = self._position(variable)
                if leaves[leaf] is not None:
                    raise to.TreeError(
                        f"{ours.names[leaf]!r} is given two gradients; list it once, with their sum"
                    )
                leaves[leaf] = grad
        return to.Grad(ours.tree(tensors.gradients(leaves, known, keep_rows=self._keep_rows)))

    @tensors.uncompiled
    def _step(
        self, grads: Sequence[Array], variables: Sequence[Variable], rate: Array, assign: Assign
    ) -> None:
        ours, grad = self._stack_variables(), self._gradient(grads, variables)
        stack = self._rates.at(tensors.number(rate))
        if tensors.in_place():
            if ours.loads and ours.loads.may_be_due:
                with interrupts.deferred():
                    ours.restart(ours.loads.take_due(assign))
            stack.update_inplace(grad, *ours.live())
            return

        def update() -> None:
            state, params = ours.state(ours.loads and ours.loads.take_due(assign)), ours.params()
            self._traced = self._traced or any(map(is_symbolic, params))
            for variable, value in ours.changes(*stack.update(grad, state, params)):
                assign(variable, value)

        if stacks.suits_xla(self._stack, ours.template.state):
            tensors.fused(update, ours.given)
        else:
            update()

    # The point to evaluate.

    def eval(self) -> None:
        """Put the point to evaluate or ship, such as an average, into the model's variables.

        It stays there until `train` or the next `fit`. Calling this twice changes nothing.
        """
        self._swap.enter(keep=True)

    def train(self) -> None:
        """Bring the training point back exactly, except where other weights have since been set."""
        self._swap.leave()

    @contextlib.contextmanager
    def eval_params(self, *, keep: bool = False) -> Iterator[None]:
        """Hold the point to evaluate for a block, in which training is refused.

        Args:
            keep: Whether it stays in the model afterwards, as after `eval`.
        """
        with self._swap.block(keep=keep):
            yield

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """End a `fit`, before its callbacks do."""
        self._swap.end_fit()
        super().finalize_variable_values(var_list)

    # Saving.

    def get_config(self) -> dict[str, object]:
        """Return the stack and Keras' options as plain values."""
        config = super().get_config() | configs.describe(self._stack)
        config["variables"] = self._naming and self._naming.describe()
        if self._keras_scales or (self._lost_scale and not self._scales):
            config["keras_scales"] = True
        return config if self._rates.driven else config | {"learning_rate": None}

    @classmethod
    def from_config(
        cls, config: Mapping[str, object], custom_objects: Mapping[str, object] | None = None
    ) -> Self:
        """Return the optimizer that `get_config` described."""
        known = {**keras.saving.get_custom_objects(), **(custom_objects or {})}
        ours = ("format", "schedules", "keras_scales", "variables")
        options = {k: v for k, v in config.items() if k not in ours}
        new = super().from_config(options | {"stack": configs.restore(config, known)}, known)
        new._naming = Naming.restore(config.get("variables"))  # noqa: SLF001
        # A file does not record `auto_scale_loss`, and without its LossScale the state is skipped.
        new._restored = True  # noqa: SLF001
        if config.get("keras_scales"):
            new._replace_lost_scale()  # noqa: SLF001
        return new

    def save_own_variables(self, store: MutableMapping[str, object]) -> None:
        """Save the state, and the training point if the model holds the other."""
        if self._swap.variables:
            stores.save(store, self.variables, self._swap.variables, self._swap.aside)
        else:
            super().save_own_variables(store)

    def load_own_variables(self, store: Mapping[str, object]) -> None:
        """Load the state if it is this stack's. Otherwise warn, and let the weights alone stand."""
        ours = self._swap.variables
        if not ours:
            super().load_own_variables(store)
            return
        try:
            saved = stores.read(store, self.variables, ours, scaler=self._lost_scale)
        except stores.MisfitError as error:
            if ours.loads:
                ours.loads.expect_load()
            warnings.warn(f"Skipping the state of {self.name!r}: {error}", stacklevel=2)
        else:
            with interrupts.deferred():
                for variable, value in saved.values:
                    variable.assign(value)
                self._swap.aside = saved.aside


def swap_of(optimizer: KerasOptimizer) -> Swap:
    """Return what knows which point an optimizer's model holds."""
    return optimizer._swap  # noqa: SLF001


keras.saving.register_keras_serializable("typedopt")(KerasOptimizer)
