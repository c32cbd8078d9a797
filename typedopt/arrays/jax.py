"""JAX arrays, and the tracers that stand for them under `jit`, `scan`, `vmap` and `grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from typedopt.arrays import jax_derivatives
from typedopt.arrays.functions import Array, Namespace
from typedopt.arrays.protocol import Layout
from typedopt.arrays.symbolic import F, Symbolic

# JAX leaves these untyped.
_opaque: Callable[[Array], Array] = jax.lax.optimization_barrier
_pcast: Callable[..., Array] = jax.lax.pcast
_spec: Callable[..., PartitionSpec] = PartitionSpec

_FEW = 8  # So few leaves seldom have one shape.


@functools.cache
def _name(dtype: np.dtype[np.generic]) -> str:
    return dtype.name  # NumPy takes microseconds for this.


def _sharding(like: Array, shape: tuple[int, ...]) -> Sharding | None:
    """Say where an array goes: as `like` is along the axes that it has kept, and else everywhere.

    With None, JAX moves it to wherever it is needed.
    """
    sharding: Sharding | None = None
    if isinstance(like, jax.core.Tracer):
        sharding = _typed(like) if _typed(like).mesh.explicit_axes else None
    elif isinstance(like, jax.ShapeDtypeStruct) or (isinstance(like, jax.Array) and like.committed):
        sharding = like.sharding
    if sharding is None or like.shape == shape:
        return sharding
    if isinstance(sharding, NamedSharding):
        axes: list[object] = [None] * len(shape)
        if (reduced := _reduced_axes(like, shape)) is not None:
            axes[: len(sharding.spec)] = [
                None if n in reduced else a for n, a in enumerate(sharding.spec)
            ]
        # Another spelling is another sharding, and JAX's results spell out only explicit axes.
        while axes and axes[-1] is None and not sharding.mesh.explicit_axes:
            axes.pop()
        return NamedSharding(sharding.mesh, _spec(*axes))
    return sharding if len(sharding.device_set) == 1 else None


def _typed(array: Array) -> NamedSharding:
    """Return what an array's type says of its sharding: the mesh, and the explicit axes."""
    return cast("NamedSharding", jax.typeof(array).sharding)


def _reduced_axes(like: Array, shape: tuple[int, ...]) -> list[int] | None:
    """Return the axes along which an array reduces to a shape, if it does."""
    if len(shape) != len(like.shape) or any(
        n not in (1, like.shape[a]) for a, n in enumerate(shape)
    ):
        return None
    return [axis for axis, length in enumerate(shape) if length != like.shape[axis]]


def _is_automatic(array: Array) -> bool:
    """Tell whether only the compiler knows how an array is sharded."""
    return isinstance(array, jax.core.Tracer) and bool(_typed(array).mesh.auto_axes)


def _varying(array: Array, like: Array) -> Array:
    """Inside `shard_map`, let an array's type vary between devices as another's does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return array
    theirs, own = (cast("Array", jax.typeof(each)).mat.varying for each in (like, array))
    return _pcast(array, tuple(theirs - own), to="varying")


def _settled(array: Array, like: Array) -> Array:
    """Outside a trace, undo the compiler's choice to shard a replicated array."""
    if isinstance(array, jax.core.Tracer) or not like.committed or array.sharding == like.sharding:
        return array
    return jax.device_put(array, like.sharding)


class Jax(Symbolic):
    """`jax.Array`. Unless x64 is enabled, scalars are float32 and clocks int32."""

    name = "JAX array"
    types = (jax.Array,)
    xp = Namespace(
        jnp,
        add_at=lambda array, indices, values: array.at[indices].add(values),
        complex=jax.lax.complex,
        eigh=jnp.linalg.eigh,
        max=lambda array: jnp.max(array, initial=-np.inf),
        qr=jnp.linalg.qr,
    )

    def storage(self, dtype: str, device: str) -> str:
        return _name(jax.dtypes.canonicalize_dtype(dtype))

    def is_symbolic(self, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def compiled(self, function: F) -> F:
        return cast("F", jax.jit(jax_derivatives.differentiable(function)))

    def compiled_step(self, function: F, places: Sequence[int]) -> F:
        def placed(arrays: Sequence[Array]) -> list[Array]:
            old, compute = [arrays[place] for place in places], function
            meshes = (_typed(each).mesh for each in jax.tree.leaves(arrays))
            if mesh := next((each for each in meshes if each.explicit_axes), None):
                # The compiler then shards what lies between, such as products of matrices.
                shardings = [NamedSharding(mesh, _typed(each).spec) for each in old]
                compute = jax.sharding.auto_axes(
                    function, axes=mesh.explicit_axes, out_sharding=shardings
                )
            # Rules rely on broadcasting, also where a user forbids it in the model.
            with jax.numpy_rank_promotion("allow"):
                return list(map(_varying, cast("list[Array]", compute(arrays)), old))

        def settled(arrays: Sequence[Array]) -> list[Array]:
            return list(map(_settled, step(arrays), [arrays[place] for place in places]))

        step = self.compiled(placed)
        return cast("F", settled if jax.device_count() > 1 else step)

    def indices(self, length: int) -> Sequence[Array] | None:
        if length <= _FEW:
            return None
        indices: list[Array] = [*np.arange(length, dtype=np.uint32)]
        if jax.default_backend() == "cpu":
            # XLA compiles one loop for all leaves of a shape, unless each has its own constant in
            # it. It cannot see through a branch, so the indices then reach the loops as arguments.
            return list(jax.lax.cond(_opaque(True), lambda: indices, lambda: indices[:1] * length))
        return indices

    def once(self, function: F) -> F:
        return cast("F", jax.jit(function))

    def apply(self, op: str, *args: Array) -> Array:
        return jax_derivatives.apply(op, *args)

    def describe(self, array: Array) -> Layout:
        return self.layout(array.shape, _name(array.dtype), array.dtype.itemsize)

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, value: Array) -> Array:
        dtype = self.storage(dtype, "")
        array = jnp.full(shape, value, dtype, device=_sharding(like, shape))
        if _is_automatic(like) and (axes := _reduced_axes(like, shape)) is not None:
            # It shards an array like those that it is computed from, and a constant is from none.
            source = jnp.sum(jnp.real(like), axes, keepdims=True)
            array = jnp.where(_opaque(True), array, source.astype(dtype))
        # A loop's carry keeps its type, and any slot may come to depend on the leaves.
        return _varying(array, like)

    def copy(self, array: Array, dtype: str | None = None) -> Array:
        # A buffer of its own, since one that two arguments share cannot be donated.
        return jnp.array(array, dtype and self.storage(dtype, ""), copy=True)

    def from_numpy(self, values: NDArray[np.generic], like: Array) -> Array:
        sharding = None if self.is_symbolic(like) else _sharding(like, values.shape)
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
            # `eval_shape` gives a mesh without its devices. They are those of `jax.set_mesh`.
            mesh = jax.sharding.get_mesh()
            sharding = sharding.update(mesh=mesh) if mesh.abstract_mesh == sharding.mesh else None
        return jax.device_put(np.array(values), sharding)

    def cast(self, value: Array, dtype: str, like: Array) -> Array:
        dtype = self.storage(dtype, "")
        if isinstance(value, jax.core.Tracer) and value.dtype == dtype and not value.weak_type:
            return value
        return jnp.asarray(value, dtype)

    def result(self, value: Array, like: Array) -> Array:
        # `jit` gives each of its results a buffer of its own.
        if isinstance(value, jax.core.Tracer) and value.aval == jax.typeof(like):
            return value
        return super().result(value, like)

    def shortened(self, array: Array, exponent: int, fraction: int) -> Array:
        return jax.lax.reduce_precision(array, exponent, fraction)

    def branch(self, test: Array, compute: Callable[[], list[Array]]) -> list[Array] | None:
        shapes = jax.eval_shape(compute)
        results: list[Array] = jax.lax.cond(
            test, compute, lambda: [_varying(jnp.zeros(e.shape, e.dtype), e) for e in shapes]
        )
        return results


LIBRARY = Jax()
