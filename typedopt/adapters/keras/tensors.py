"""The tensors of whichever back end Keras runs on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from typedopt.adapters.keras import private
from typedopt.arrays import Array, Layout, describe, library_of
from typedopt.arrays.symbolic import is_symbolic, tracing
from typedopt.spec.sparse import RowsLeaf
from typedopt.stubs.keras import Variable, keras

F = TypeVar("F", bound=Callable[..., object])

BACKEND: str = keras.backend.backend()
TRAINING_BACKENDS = ("jax", "tensorflow", "torch")
_WORTH_XLA = 2**11  # Elements in a variable, on average.


def uncompiled(function: F) -> F:
    """Keep `torch.compile` out of a function, since it would trace into Numba's compiler."""
    if BACKEND != "torch":
        return function
    import torch  # noqa: PLC0415 - Other back ends may lack it.

    return cast("F", cast("Any", torch.compiler).disable(function))


def unconverted(function: F) -> F:
    """Keep TensorFlow's AutoGraph out of a function, as it keeps out of Keras' own."""
    if BACKEND != "tensorflow":
        return function
    from typedopt.stubs.tensorflow import tf  # noqa: PLC0415 - Other back ends may lack it.

    return cast("F", tf.autograph.experimental.do_not_convert(function))


def fused(work: Callable[[], None], variables: Sequence[Variable]) -> None:
    """Do some work on variables, as one XLA computation if this is a TensorFlow graph on a CPU.

    TensorFlow would make a pass over memory for each operation. On a GPU, Keras asks for XLA itself
    wherever that works. Small variables stay out, since XLA takes longer to lock each one.
    """
    if BACKEND == "tensorflow" and np.mean([math.prod(v.shape) for v in variables]) >= _WORTH_XLA:
        from typedopt.stubs.tensorflow import tf  # noqa: PLC0415 - Other back ends may lack it.

        on_cpu = all(each.device_type == "CPU" for each in tf.config.get_visible_devices())
        if on_cpu and tf.inside_function() and not tf.distribute.has_strategy():
            work = tf.function(work, jit_compile=True, autograph=False)
    work()


def in_place() -> bool:
    """Tell whether a step can write straight into the tensors that the variables hold."""
    return BACKEND == "torch" and not private.in_stateless_scope()


def path_of(variable: Array) -> str:
    """Return a variable's path, or the name of a `tf.Variable`."""
    return str(
        variable.path if isinstance(variable, Variable) else variable.name.removesuffix(":0")
    )


def dtype_of(variable: Variable) -> str:
    """Return the name of a variable's dtype."""
    return str(keras.backend.standardize_dtype(variable.dtype))


def read(value: Array) -> Array:
    """Return a variable's value, or a tensor, as a tensor."""
    value = value.value if isinstance(value, Variable) else value
    if BACKEND != "tensorflow":
        return value
    from typedopt.stubs.tensorflow import tf  # noqa: PLC0415 - Other back ends may lack it.

    return tf.convert_to_tensor(value)


def to_host(variable: Variable) -> NDArray[np.generic]:
    """Return a variable's value as a NumPy array, which may share its memory."""
    value = read(variable)
    if BACKEND == "jax" and not value.is_fully_addressable:
        from jax.experimental import multihost_utils  # noqa: PLC0415

        value = multihost_utils.process_allgather(value, tiled=True)
    return cast("Layout", describe(value)).library.to_numpy(value)


def number(value: Array) -> Array:
    """Return a scalar as a Python float, or as a tensor while it is traced."""
    tensor = value if isinstance(value, float) else read(value)
    return tensor if is_symbolic(tensor) else float(tensor)


def entries(vector: Array) -> Sequence[Array]:
    """Take apart a vector with an entry for each leaf, so that like leaves compile only once."""
    indices = (library := tracing([vector])) and library.indices(vector.shape[0])
    return [vector[each] for each in indices] if indices else keras.ops.unstack(vector)


def gradients(
    grads: Sequence[Array], variables: Sequence[Variable | None], *, keep_rows: bool
) -> list[Array]:
    """Return gradients as dense tensors or, if the rows that they list matter, as `SparseRows`."""
    if BACKEND == "torch":
        return [g.to_dense() if g is not None and g.is_sparse else g for g in grads]
    pairs = zip(grads, variables, strict=True)
    return [None if g is None or v is None else _gradient(g, v, keep_rows) for g, v in pairs]


def _gradient(grad: Array, variable: Variable, keep_rows: bool) -> Array:
    shape: list[int | None] = list(variable.shape)
    if keep_rows and type(grad).__name__ == "IndexedSlices":
        return RowsLeaf(grad.indices, _shaped(grad.values, [None, *shape[1:]]))
    if library_of(grad) is None:
        grad = keras.ops.convert_to_tensor(grad, sparse=False)
    return _shaped(read(grad), shape) if BACKEND == "tensorflow" else grad


def _shaped(tensor: Array, shape: list[int | None]) -> Array:
    """Fill in what a TensorFlow graph does not know of a gradient's shape."""
    if not tensor.shape.is_fully_defined():
        tensor.set_shape(shape)
    return tensor
