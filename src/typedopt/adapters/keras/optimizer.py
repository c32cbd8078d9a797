"""The Keras optimizer."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, SupportsFloat, TypedDict, TypeVar, Unpack, cast, final

import typedopt as to
from typedopt.adapters.keras import config as configs
from typedopt.adapters.keras import stacks, tensors
from typedopt.adapters.keras.binding import Binding, Tree
from typedopt.adapters.keras.rates import Rates
from typedopt.backends.libraries import Array, Layout, describe
from typedopt.core.stack import layers
from typedopt.core.state import STEP, clock_of, state_layers
from typedopt.stubs import keras as base
from typedopt.stubs.keras import LearningRateSchedule, Variable, keras

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])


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


def _uncompiled(function: F) -> F:
    """Keep `torch.compile` out of a function, since it would trace into Numba's compiler."""
    if tensors.BACKEND != "torch":
        return function
    import torch  # noqa: PLC0415 - Other back ends may lack it.

    return cast("F", cast("Any", torch.compiler).disable(function))


@final
class KerasOptimizer(base.Optimizer):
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
        if not isinstance(cast("object", stack), to.Optimizer):
            raise TypeError(
                f"KerasOptimizer takes a typedopt optimizer, but got {stack!r}; "
                "from_keras converts one of Keras' own"
            )
        if tensors.BACKEND not in ("jax", "tensorflow", "torch"):
            raise RuntimeError(
                f"Keras' {tensors.BACKEND} back end cannot train; "
                "set KERAS_BACKEND to jax, tensorflow or torch"
            )
        stack = stacks.rebuilt(stack, stacks.in_keras_layout)
        rates = Rates(stack)
        rate = rates.initial if learning_rate is None else learning_rate
        super().__init__(rate if callable(rate) else float(rate), **options)
        self._stack, self._rates = stack, rates
        self._binding: Binding | None = None
        self._evaluating = self._restored = False
        self._scales = self._has(to.LossScale)
        if learning_rate is not None:
            self._require_driven()
        stacks.refuse_clashes(self, stack, knows_rate=rates.driven)

    @property
    def stack(self) -> to.Optimizer:
        """The optimizer, with the `lr` that it was given."""
        return self._stack

    @property
    def state(self) -> to.State[tuple[object, ...], to.Optimizer]:
        """The stack's state now. Each of its slots is a tuple in the order of the variables."""
        return self._bound().state()

    def _bound(self) -> Binding:
        if self._binding is None:
            raise to.TreeError("the optimizer has no variables yet; call its build, or train")
        return self._binding

    def _has(self, kind: type) -> bool:
        return any(isinstance(layer, kind) for layer in layers(self._stack))

    def build(self, variables: Sequence[Variable]) -> None:
        """Make the state's variables, unless they exist."""
        if self.built:
            return
        variables = list(variables)
        stacks.refuse_clashes(self, self._stack, variables, knows_rate=self._rates.driven)
        # Keras also builds the optimizer of a model that has nothing to train.
        binding = Binding(self._stack, variables) if variables else None
        super().build(variables)
        if binding:
            binding.allocate(self.add_variable)
            self._binding, self._keep_rows = binding, self._has(to.LazyRows)
            self._slots = list(binding.slots.values())  # Where `tf.train.Checkpoint` finds them.

    # The learning rate.

    @property
    def learning_rate(self) -> SupportsFloat:
        """The rate of the next update, in the stack's first optimizer."""
        schedule = self._rates.schedule
        if schedule is not None:
            step = 0
            if self._binding:
                layer = list(state_layers(self._binding.template.state))[schedule.layer]
                clock = self._binding.slots[clock_of(layer).position]
                step = tensors.number(tensors.read(clock)[STEP])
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
        if name == "loss_scale_factor" and getattr(self, "_scales", False):
            if self.built or self._restored:
                raise to.HyperparameterError(
                    "the stack's LossScale is in use, so Keras cannot add a loss scale; compile "
                    "with auto_scale_loss=False, or load while the global dtype policy is float32"
                )
            self._stack = stacks.rebuilt(self._stack, stacks.without_loss_scale)
            self._rates, self._scales = Rates(self._stack), False
        super().__setattr__(name, value)

    def scale_loss(self, loss: T) -> T:
        """Multiply a loss by the stack's loss scale or by `loss_scale_factor`, if there is one."""
        if not self._scales:
            return super().scale_loss(loss)
        return cast("T", keras.ops.multiply(loss, self._scale()))

    @_uncompiled
    def _scale(self) -> Array:
        if self._binding:
            return keras.ops.cast(to.scale_loss(1.0, self._binding.state()), "float32")
        # A custom loop scales its first loss before its first update builds the optimizer.
        scales = [each for each in layers(self._stack) if isinstance(each, to.LossScale)]
        return math.prod(each.initial_scale for each in scales)

    # The step. Keras' hook for one variable cannot serve a rule that reduces over all of them.

    def _gradient(self, grads: Sequence[Array], variables: Sequence[object]) -> to.Grad[Tree]:
        binding = self._bound()
        known = binding.variables
        leaves = list(grads)
        if len(variables) != len(known) or not all(map(operator.is_, variables, known)):
            leaves = [None] * len(known)
            for grad, variable in zip(grads, variables, strict=True):
                index = self._get_variable_index(variable)
                if leaves[index] is not None:
                    raise to.TreeError(
                        f"{cast('Variable', known[index]).path!r} is given two gradients; "
                        "list it once, with their sum"
                    )
                leaves[index] = grad
        return to.Grad(binding.tree(tensors.gradients(leaves, known, keep_rows=self._keep_rows)))

    def _changes(self, grad: to.Grad[Tree], rate: Array) -> Iterator[tuple[Variable, Array]]:
        binding, stack = self._bound(), self._rates.at(tensors.number(rate))
        return binding.changes(*stack.update(grad, binding.state(), binding.params()))

    @_uncompiled
    def _backend_update_step(
        self, grads: Sequence[Array], trainable_variables: Sequence[Variable], learning_rate: Array
    ) -> None:
        if tensors.BACKEND == "tensorflow":
            # It adds up the replicas' gradients, and then calls the method below.
            super()._backend_update_step(grads, trainable_variables, learning_rate)
            return
        grad = self._gradient(grads, trainable_variables)
        if tensors.BACKEND == "torch" and not base.in_stateless_scope():
            self._rates.at(tensors.number(learning_rate)).update_inplace(
                grad, *self._bound().live()
            )
            return
        for variable, value in self._changes(grad, learning_rate):
            self.assign(variable, value)

    def _distributed_tf_update_step(
        self, distribution: Any, grads_and_vars: Sequence[tuple[Array, Array]], learning_rate: Array
    ) -> None:
        def first(value: Array) -> Array:  # By now every replica has the same.
            return distribution.experimental_local_results(value)[0]

        grads, variables = zip(*grads_and_vars, strict=True)
        grad = self._gradient(list(map(first, grads)), variables)
        for variable, value in self._changes(grad, first(learning_rate)):
            distribution.extended.update(variable.value, self.assign, (value,), group=False)

    # The point to evaluate.

    @contextlib.contextmanager
    def eval_params(self, *, keep: bool = False) -> Iterator[None]:
        """Put the point to evaluate or ship, such as an average, into the model's variables.

        Args:
            keep: Whether it stays there afterwards. By default the training point comes back.
        """
        if self._binding is None or self._evaluating:
            yield
            return
        params, trained = self._binding.params(), self._binding.trained()
        point = self._stack.eval_params(self._binding.state(), params)
        saved = [cast("Layout", describe(params[n])).library.copy(params[n]) for _, n in trained]
        self._evaluating = True
        try:
            for variable, leaf in trained:
                variable.assign(point[leaf])
            yield
        finally:
            self._evaluating = False
            for (variable, _), value in () if keep else zip(trained, saved, strict=True):
                variable.assign(value)

    # Saving.

    def get_config(self) -> dict[str, object]:
        """Return the stack and Keras' options as plain values."""
        config = super().get_config() | configs.describe(self._stack)
        return config if self._rates.driven else config | {"learning_rate": None}

    @classmethod
    def from_config(
        cls, config: Mapping[str, object], custom_objects: Mapping[str, object] | None = None
    ) -> Self:
        """Return the optimizer that `get_config` described."""
        known = {**keras.saving.get_custom_objects(), **(custom_objects or {})}
        options = {k: v for k, v in config.items() if k not in ("format", "schedules")}
        new = super().from_config(options | {"stack": configs.restore(config, known)}, known)
        # A file does not record `auto_scale_loss`, and without its LossScale the state is skipped.
        new._restored = True  # noqa: SLF001
        return new


keras.saving.register_keras_serializable("typedopt")(KerasOptimizer)
