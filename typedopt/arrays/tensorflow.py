"""TensorFlow tensors, eager or in a graph. They serve the Keras adapter."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from typedopt.arrays.functions import Array, Namespace
from typedopt.arrays.protocol import Layout
from typedopt.arrays.symbolic import F, Symbolic
from typedopt.stubs.tensorflow import tf


def _broadcast_to(array: Array, shape: tuple[int, ...]) -> Array:
    return array if tuple(array.shape) == shape else tf.broadcast_to(array, shape)


def _moveaxis(array: Array, source: int, destination: int) -> Array:
    order = list(range(len(array.shape)))
    order.insert(destination % len(order), order.pop(source))
    return tf.transpose(array, order)


class TensorFlow(Symbolic):
    """`tf.Tensor`."""

    name = "TensorFlow tensor"
    types = (tf.Tensor,)
    xp = Namespace(
        tf.math,
        add_at=lambda array, rows, values: tf.tensor_scatter_nd_add(array, rows[:, None], values),
        amax=tf.reduce_max,
        any=tf.reduce_any,
        arange=tf.range,
        argsort=lambda array: tf.argsort(array, stable=True),
        broadcast_to=_broadcast_to,
        clip=tf.experimental.numpy.clip,
        complex=tf.complex,
        concatenate=lambda arrays, axis=0: tf.concat(arrays, axis),
        diag=tf.linalg.diag,
        floor_divide=lambda a, b: (
            a // b if a.dtype.is_integer else tf.round((a - tf.math.floormod(a, b)) / b)
        ),
        isfinite=tf.math.is_finite,
        eigh=tf.linalg.eigh,
        qr=tf.linalg.qr,
        max=tf.reduce_max,
        moveaxis=_moveaxis,
        ones_like=tf.ones_like,
        power=tf.pow,
        remainder=tf.math.floormod,
        reshape=tf.reshape,
        stack=tf.stack,
        sum=tf.reduce_sum,
        swapaxes=tf.experimental.numpy.swapaxes,
        take=tf.gather,
        take_along_axis=tf.experimental.numpy.take_along_axis,
        tile=tf.tile,
        unstack=tf.unstack,
        where=tf.where,
        zeros_like=tf.zeros_like,
    )

    def is_symbolic(self, array: Array) -> bool:
        return bool(tf.is_symbolic_tensor(array))

    def compiled(self, function: F) -> F:
        return function  # Whether there is a graph, and XLA, is for the caller to choose.

    def describe(self, array: Array) -> Layout:
        return self.layout(tuple(array.shape), array.dtype.name, array.dtype.size)

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, value: complex) -> Array:
        # In a graph, the number of a sparse gradient's rows may not be known.
        size = shape if tf.TensorShape(shape).is_fully_defined() else tf.shape(like)
        return tf.fill(size, np.array(value, dtype))

    def add_rows(self, array: Array, indices: Array, values: Array) -> Array:
        return super().add_rows(array, tf.convert_to_tensor(indices), values)

    def copy(self, array: Array, dtype: str | None = None) -> Array:
        return tf.cast(array, dtype) if dtype else array

    def from_numpy(self, values: NDArray[np.generic], like: Array) -> Array:
        return tf.constant(np.array(values))

    def cast(self, value: Array, dtype: str, like: Array) -> Array:
        if dtype == "bfloat16":  # TensorFlow would not multiply that by a float32 scalar.
            return self.rounded(value, dtype)
        # `tf.cast` would take a Python float through float32.
        return tf.cast(value, dtype) if tf.is_tensor(value) else tf.constant(np.array(value, dtype))

    def viewed(self, array: Array, dtype: str) -> Array:
        return tf.bitcast(array, dtype)

    def shortened(self, array: Array, exponent: int, fraction: int) -> Array:
        bits, dropped = tf.bitcast(array, tf.int32), 23 - fraction
        odd = tf.bitwise.bitwise_and(tf.bitwise.right_shift(bits, dropped), 1)
        kept = tf.bitwise.bitwise_and(bits + (2 ** (dropped - 1) - 1) + odd, -(2**dropped))
        nearest = tf.bitcast(kept, tf.float32)
        largest = (2 - 2.0**-fraction) * 2.0 ** (2 ** (exponent - 1) - 1)
        # The product is also NaN for a NaN, whose bits may have become a number's.
        fits = (abs(nearest) <= largest) & ~tf.math.is_nan(array)
        return tf.where(fits, nearest, array * np.inf)

    def branch(self, test: Array, compute: Callable[[], list[Array]]) -> list[Array] | None:
        if tf.executing_eagerly():
            return super().branch(test, compute)
        computed: list[Array] = []  # A graph traces both sides, the first one first.

        def taken() -> list[Array]:
            computed[:] = compute()
            return list(computed)

        def skipped() -> list[Array]:
            return [tf.zeros(each.shape, each.dtype) for each in computed]

        return list(tf.nest.flatten(tf.cond(test, taken, skipped)))


LIBRARY = TensorFlow()
