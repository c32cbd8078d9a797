"""How values are stored: in few bits without losing small updates, and without denormals.

A 16-bit parameter is rounded to nearest, and a residual keeps what that drops. What has no
residual is rounded at random, so that its errors cancel.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from typedopt.graph import blocks, node
from typedopt.graph.node import Node, Scope
from typedopt.graph.storage import HALVES, NARROW, STORAGE
from typedopt.graph.tensor import Operand, Tensor, arithmetic, number
from typedopt.graph.variant import PARAM, SALT, Buffer, Variant

ROUNDINGS = {f"round_{dtype}": dtype for dtype in HALVES}
RESIDUAL = "residual"

# `dither(x, n)` adds n to the 16 bits of a float32 that bfloat16 drops, and drops them.
DITHER = "dither"
NOISE = "rounding_noise"  # The sum of a position and a key, modulo 2**16.
# An element's index in C order, times this, modulo 2**32, in two halves. The low one is evenly
# spread for any run of indices.
POSITION_FACTOR = 40503
POSITION = Buffer("position", Scope.ELEMENT, "position")
POSITION_HIGH = Buffer("position_high", Scope.ELEMENT, "position_high")
POSITIONS = {POSITION: 0, POSITION_HIGH: 16}  # The bit at which each starts.
_PRIME = 4091  # Its square is exact in float32, and cubing permutes its residues.


def rounding_noise(seed: Node, step: Node) -> Node:
    """Return a whole number below 2**16 for each element: a hash, shifted by its position.

    The hash, of the arguments and the leaf, needs no integers, since not every back end has them.
    """

    def absorb(state: Tensor, word: Tensor) -> Tensor:
        mixed = (state + word % _PRIME + 1) % _PRIME
        return (mixed * mixed % _PRIME) * mixed % _PRIME

    def byte(start: int) -> Tensor:
        hashed = functools.reduce(absorb, digits, Tensor(node.constant(start)))
        return arithmetic("floor", absorb(hashed, hashed // 64) * (256 / _PRIME))

    digits = [Tensor(SALT) % 2**16]
    digits += [digit for word in (seed, step) for digit in (Tensor(word) // _PRIME, Tensor(word))]
    return node.make(NOISE, Scope.ELEMENT, POSITION.read(), (byte(0) * 256 + byte(1)).node)


def rounded(value: Node, dtype: str) -> Node:
    """Return the nearest value that a dtype can store."""
    return node.make(f"round_{dtype}", Scope.ELEMENT, value) if dtype in HALVES else value


def _where(test: Tensor, a: Operand, b: Operand) -> Tensor:
    return Tensor(node.where(test.node, number(a), number(b)))


def _dithered(value: Node, dtype: str, noise: Node) -> Node:
    """Return one of the two nearest values that a 16-bit dtype has, each as often as it is near."""
    if dtype == "bfloat16":
        return node.make(DITHER, Scope.ELEMENT, value, noise)
    nearest = Tensor(rounded(value, dtype))
    error = Tensor(value) - nearest
    reach = _error_bound(nearest, dtype) * 1.25  # Between 0.625 and 1.25 of the gap on either side.
    other = Tensor(rounded((nearest + _where(error < 0, -reach, reach)).node, dtype))
    goes = abs(other - nearest) * ((Tensor(noise) + 0.5) * 2.0**-16) < abs(error)
    return _where(goes, other, nearest).node


def _error_bound(stored: Tensor, dtype: str, parts: int = 1) -> Tensor:
    """Return the most that rounding to nearest can have dropped, or one of so many parts of it."""
    exponent, fraction = STORAGE[dtype].exponent, STORAGE[dtype].fraction
    # Below the smallest normal number the bound is not relative. It also keeps clear of denormals.
    smallest, largest = max(2.0 ** (2 - 2 ** (exponent - 1)), 2.0**-100), np.finfo("f").max.item()
    size = _where(smallest < abs(stored), abs(stored), smallest)
    return _where(size < largest, size, largest) * (2.0 ** -(fraction + 1) / parts)


def residual_limit(dtype: str) -> int:
    """Return the residual that stands for the whole of a rounding error's bound.

    So a residual is relative to the stored parameter. After a user has overwritten that, the old
    residual amounts to no more than a rounding error of the new value.
    """
    return int(np.iinfo(dtype).max)


def restored(param: Buffer, residual: Buffer | None) -> Node:
    """Return a parameter's value with its residual, if it has one."""
    if residual is None:
        return param.read()
    stored = Tensor(param.read())
    unit = _error_bound(stored, param.dtype, residual_limit(residual.dtype))
    return (stored + Tensor(residual.read()) * unit).node


def split(
    value: Node, param: Buffer, residual: Buffer | None, noise: Node, *, as_move: bool = False
) -> dict[Buffer, Node]:
    """Return what to store so that `restored` gives a value.

    With `as_move`, a 16-bit parameter's entry is what the caller is to add to it.
    """
    if param.dtype not in HALVES:
        return {param: value}
    old, kept = Tensor(restored(param, residual)), Tensor(param.read())
    new = Tensor(node.if_changed(value, old.node))
    if residual is None:
        stored = Tensor(_dithered(new.node, param.dtype, noise))
    else:
        stored = Tensor(rounded(new.node, param.dtype))
    outcomes = {param: (stored, kept)}
    if as_move:
        move = Tensor(rounded((stored - kept).node, param.dtype))
        stored = Tensor(rounded((kept + move).node, param.dtype))
        outcomes = {param: (move, Tensor(node.ZERO))}
    if residual:
        limit = residual_limit(residual.dtype)
        units = (new - stored) / _error_bound(stored, param.dtype, limit)
        # Eight bits would lose the updates below 2**-16 of the parameter.
        offset = (Tensor(noise) + 0.5) * 2.0**-16 if residual.dtype == "int8" else 0.5
        whole = arithmetic("floor", units + offset)
        outcomes[residual] = (_where(abs(whole) <= limit, whole, 0), Tensor(residual.read()))
    changes = node.changes(value, old.node)
    return {
        buffer: node.where(changes, _where(new == old, same, other).node, same.node)
        for buffer, (other, same) in outcomes.items()
    }


def nearest(value: Node, param: Buffer, old: Node) -> Node:
    """Return a value in a parameter's dtype. Where it is the `restored` one, that is as stored."""
    if param.dtype not in HALVES:
        return value
    return _where(
        Tensor(value) == Tensor(old), Tensor(param.read()), Tensor(rounded(value, param.dtype))
    ).node


def slot_value(slot: Buffer, scales: Buffer | None) -> Node:
    """Return a slot's value before the step."""
    return blocks.read(slot, scales) if scales else slot.read()


def slot_stores(
    values: Mapping[Buffer, Node], scales: Mapping[Buffer, Buffer], noise: Node
) -> Iterator[tuple[Buffer, Node]]:
    """Yield what to store of the new values of a layer's slots, some of which have scales."""
    halves, changes = {}, {}
    for slot, value in values.items():
        if slot.dtype in NARROW:
            old = slot_value(slot, scales.get(slot))
            halves[slot] = _dithered(node.if_changed(value, old), "bfloat16", noise)
            changes[slot] = node.changes(value, old)
        else:
            yield slot, value
    for slot, half in halves.items():
        new = {slot: half}
        if slot in scales:
            alike = [e for e in halves if e in scales and e != slot and changes[e] is changes[slot]]
            new[slot], new[scales[slot]] = blocks.written(half, [halves[e] for e in alike], noise)
        for buffer, each in new.items():
            yield buffer, node.where(changes[slot], each, buffer.read())


def without_denormals(variant: Variant) -> Variant:
    """Store denormal slot values as zero.

    A moment that decays under zero gradients would otherwise stick at the smallest denormal,
    which many processors multiply a hundred times slower, for the rest of the run. One that is
    rounded at random does not stick.
    """
    smallest = node.constant(float(np.finfo(variant.dtype).smallest_normal))

    def flush(value: Node, old: Node) -> Node:
        if value is old or value.scope is not Scope.ELEMENT:
            return value
        if node.is_branch(value):
            test, a, b = value.args
            return node.where(test, flush(a, old), flush(b, old))
        return node.where(node.apply("less", node.apply("abs", value), smallest), node.ZERO, value)

    def is_slot(buffer: Buffer) -> bool:
        return buffer.name != PARAM and buffer.dtype not in NARROW

    outputs = tuple(
        (buffer, flush(value, buffer.read()) if is_slot(buffer) else value)
        for buffer, value in variant.outputs
    )
    return attrs.evolve(variant, outputs=outputs)


def with_reciprocals(variant: Variant) -> Variant:
    """Divide by a scalar once, outside the loop, and multiply each element.

    The reciprocal may be out of float32's range, so a power of two is split off it.
    """
    # With a reciprocal, 49 // 49 would be 0.
    exact = {each.args[0] for each in variant.nodes() if each.op == "floor"}

    def visit(each: Node, args: list[Node]) -> Node:
        if (
            each.op != "divide"
            or each in exact
            or not args[1].scope < args[0].scope == Scope.ELEMENT
        ):
            return node.with_args(each, args)
        inverse = 1 / Tensor(args[1])
        power = _where(
            abs(inverse) > 2.0**126, 2.0**64, _where(abs(inverse) < 2.0**-126, 2.0**-64, 1)
        )
        scaled = node.apply("multiply", args[0], power.node)
        return node.apply("multiply", scaled, node.apply("divide", inverse.node, power.node))

    return variant.rewritten(visit)
