"""Read every array's header and compare it with the checklist, in one call, holding the GIL."""

from __future__ import annotations

import numpy as np

from typedopt.backends.kernels.native.primitives import (
    call,
    external,
    record_at,
    stack_space,
    struct_at,
    words,
)
from typedopt.backends.kernels.records import FITS, MAY_OVERLAP, STALE, Checklist, Expected


def _c_struct(**fields: str) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


# The leading fields of structs in the public C interfaces of NumPy 2 and of DLPack 1.
_HEAD = {"counts": f"({object.__basicsize__ // 8 - 1},)i8", "kind": "i8"}
_ndarray_at = struct_at(
    _c_struct(
        **_HEAD, data="i8", nd="i4", shape="i8", strides="i8", base="i8", descr="i8", flags="i4"
    )
)
_descr_at = struct_at(
    _c_struct(**_HEAD, typeobj="i8", codes="u2", order="u1", flags="u1", num="i4")
)
_dltensor_at = struct_at(
    _c_struct(data="i8", device="i8", ndim="i4", dtype="i4", shape="i8", strides="i8", offset="i8")
)
_WRITEABLE = 0x400
_SWAPPED = ord(np.dtype("f4").newbyteorder().byteorder)

_checklist_at = record_at(Checklist)
_expected_at = record_at(Expected)
_tuple_item = external("PyTuple_GetItem")
_clear_error = external("PyErr_Clear")


def read_headers(address: int, arrays: int, none: int) -> int:
    """Fill in the checklist's addresses from a tuple of arrays, and say whether they fit."""
    checklist = _checklist_at(address, 0)
    addresses, gates = words(checklist.addresses), words(checklist.gates)
    exported = stack_space()
    index = 0
    while index < checklist.array_count:
        if gates[index] and _tuple_item(arrays, gates[index]) == none:
            addresses[index] = 0
            index += 1
            continue
        expected = _expected_at(checklist.arrays, index)
        item = _tuple_item(arrays, index)
        array = _ndarray_at(item, 0)
        data = 0
        if array.kind == expected.kind:
            if expected.export:
                if call(expected.export, item, exported) & 0xFFFFFFFF:
                    _clear_error()
                    return STALE
                tensor = _dltensor_at(exported, 0)
                data, shape, strides = tensor.data + tensor.offset, tensor.shape, tensor.strides
                wrong = (tensor.ndim != expected.ndim) | (tensor.dtype != expected.dtype)
                wrong |= (tensor.device != expected.device) | ((data == 0) & (expected.high != 0))
            else:
                descr = _descr_at(array.descr, 0)
                data, shape, strides = array.data, array.shape, array.strides
                wrong = (descr.num != expected.dtype >> 16) & (descr.num != expected.dtype & 0xFFFF)
                wrong |= (array.nd != expected.ndim) | (descr.order == _SWAPPED)
                wrong |= (array.flags & _WRITEABLE) < expected.writable
            if wrong:
                return STALE
            dimensions = words(expected.dimensions)
            axis = 0
            while axis < expected.ndim:
                length = words(shape)[axis]
                moved = words(strides)[axis] != dimensions[expected.ndim + axis]
                if (length != dimensions[axis]) | (moved & (length > 1) & (expected.high != 0)):
                    return STALE
                axis += 1
            data |= data == 0  # An empty array may have no address, yet it is present.
        elif (expected.kind != 0) & ((item != none) | (expected.optional == 0)):
            return STALE
        addresses[index] = data
        index += 1
    status: int = call(checklist.find_overlap, address)
    return status


def find_overlap(address: int) -> int:
    """Say whether the spans of exclusive arrays meet each other, or meet a gradient's."""
    checklist = _checklist_at(address, 0)
    addresses, exclusives = words(checklist.addresses), words(checklist.exclusives)
    order, count, index = words(checklist.located), 0, 0
    while index < checklist.exclusive_count:
        order[count] = exclusives[index]
        count += addresses[exclusives[index]] != 0
        index += 1
    # A Shell sort. The order of the last call usually holds, so it is tried first.
    gap = count
    position = 1
    while position < count:
        before, after = order[position - 1], order[position]
        end = addresses[before] + _expected_at(checklist.arrays, before).high
        position += 1
        if end > addresses[after] + _expected_at(checklist.arrays, after).low:
            if gap == 1:
                return MAY_OVERLAP
            while gap > 1:
                gap = (gap * 3 + 4) >> 3
                position = gap
                while position < count:
                    moving = order[position]
                    slot = position
                    while slot >= gap and addresses[order[slot - gap]] > addresses[moving]:
                        order[slot] = order[slot - gap]
                        slot -= gap
                    order[slot] = moving
                    position += 1
            position = index = 0
            while position < count:  # They go back to the places that they had between them.
                if addresses[exclusives[index]]:
                    exclusives[index] = order[position]
                    position += 1
                index += 1
            position = 1
    index = 0
    while index < checklist.array_count:
        grad, data = _expected_at(checklist.arrays, index), addresses[index]
        index += 1
        if data and grad.twin and count:
            # Find the last exclusive array that starts before the gradient ends.
            first, left = 0, count
            while left > 1:
                half = left >> 1
                middle = order[first + half]
                start = addresses[middle] + _expected_at(checklist.arrays, middle).low
                first += half * (start < data + grad.high)
                left -= half
            near = order[first]
            other, at = _expected_at(checklist.arrays, near), addresses[near]
            meets = (at + other.low < data + grad.high) & (data + grad.low < at + other.high)
            if meets & ((near != grad.twin) | (at != data)):
                return MAY_OVERLAP
    return FITS
