"""A safetensors file with a versioned header and a checksum, written and read an array at a time.

The safetensors package reads it. Its writer is not used, since that needs every array on the host
and in C order at once, which is a second copy of a whole model that is on a device.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import json
import math
import os
import re
import urllib.parse
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import attrs
import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from typedopt.arrays import Array, Layout, Library, describe
from typedopt.checkpoint.atomic import replacing
from typedopt.checkpoint.pieces import LARGE, Pieces, begun
from typedopt.errors import CheckpointError

type FilePath = str | os.PathLike[str]

FORMAT = 2
_HEADER, _CHECKSUM, _CHECKSUM_BYTES = "typedopt", "crc32", 4
_MAX_INDEX_BYTES = 100_000_000  # What safetensors will read.
_BUFFER = 2**12  # Small arrays are read in no order, and each would fill a larger one.
_CODES = {
    "bool": "BOOL",
    np.dtype(ml_dtypes.bfloat16).name: "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: np.dtype(name) for name, code in _CODES.items()}


def _bytes(values: NDArray[np.generic]) -> memoryview:
    return values.reshape(-1).view(np.uint8).data


def write(path: FilePath, header: Mapping[str, object], arrays: Mapping[str, Array]) -> None:
    """Replace a file with a JSON header and some arrays of any library."""
    layouts = {key: cast("Layout", describe(array)) for key, array in arrays.items()}
    # With the widest first, every array is aligned.
    layouts = dict(sorted(layouts.items(), key=lambda each: -each[1].as_real().itemsize))
    index = _index(header, layouts)
    data = (
        _bytes(np.ascontiguousarray(layout.library.to_numpy(arrays[key])))
        for key, layout in layouts.items()
    )
    start = memoryview(len(index).to_bytes(8, "little") + index)
    checksum = 0
    with replacing(path) as file, ThreadPoolExecutor(1) as thread:
        for part in itertools.chain([start], data):
            summed = begun(thread, functools.partial(zlib.crc32, part, checksum), len(part))
            file.write(part)
            checksum = summed()
        file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))


def _escape(key: str) -> str:
    """Make a key valid UTF-8, which one with a lone surrogate is not."""
    return re.sub(
        "[%\ud800-\udfff]", lambda found: urllib.parse.quote(found[0], errors="surrogatepass"), key
    )


def _index(header: Mapping[str, object], layouts: Mapping[str, Layout]) -> bytes:
    pairs = [key for key, layout in layouts.items() if layout.as_real() is not layout]
    index: dict[str, object] = {
        "__metadata__": {_HEADER: json.dumps({"format": FORMAT, **header, "complex": pairs})}
    }
    end = 0
    for key, layout in layouts.items():
        real = layout.as_real()
        if real.dtype not in _CODES:
            raise CheckpointError(
                f"{key!r} has dtype {real.dtype}, which a checkpoint cannot hold; "
                "convert it to numbers, or keep it out of the parameters"
            )
        start, end = end, end + real.size * real.itemsize
        index[_escape(key)] = _entry(_CODES[real.dtype], real.shape, start, end)
    index[_CHECKSUM] = _entry("U8", (_CHECKSUM_BYTES,), end, end + _CHECKSUM_BYTES)
    text = json.dumps(index, separators=(",", ":")).encode()
    if len(text) > _MAX_INDEX_BYTES:
        raise CheckpointError(
            f"the names of {len(layouts)} arrays overflow a safetensors header; use fewer leaves"
        )
    return text + b" " * (-len(text) % 8)


def _entry(code: str, shape: tuple[int, ...], start: int, end: int) -> dict[str, object]:
    return {"dtype": code, "shape": shape, "data_offsets": (start, end)}


class _Stored(NamedTuple):
    """An array in a file."""

    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]


@attrs.frozen(eq=False)
class Contents(Mapping[str, NDArray[np.generic]]):
    """The header of an open file, and its arrays, each read when it is looked up.

    The file is not mapped, since its pages would then count as memory beside the arrays.
    """

    header: dict[str, Any]
    _file: io.BufferedReader[io.FileIO]
    _pieces: Pieces
    _stored: dict[str, _Stored]

    def __getitem__(self, key: str) -> NDArray[np.generic]:
        values = np.empty(*self._stored[key][1:])
        if values.nbytes >= LARGE:
            self._begin(values, key)()
        else:
            self._file.seek(self._stored[key].start)
            if self._file.readinto(_bytes(values)) != values.nbytes:
                raise EOFError
        return values

    def __contains__(self, key: object) -> bool:
        return key in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def _begin(self, values: NDArray[np.generic], key: str) -> Callable[[], object]:
        start = self._stored[key].start
        return self._pieces.begin(start, start + values.nbytes, _bytes(values))

    def outline(self, key: str) -> NDArray[np.generic]:
        """Return zeros of an array's shape and dtype, which take no memory."""
        _, shape, dtype = self._stored[key]
        return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))

    def load(self, key: str, library: Library, like: Array) -> Array:
        """Do as `library.from_numpy`, but read straight into the new array where that can be.

        Its values may then arrive as late as the end of the block of `read`.
        """
        _, shape, dtype = self._stored[key]
        if math.prod(shape) * dtype.itemsize >= LARGE:
            layout, order = library.describe(like), tuple(range(len(shape)))
            in_memory = layout.device == "cpu" and library.header(layout)
            if in_memory and (layout.shape != shape or layout.order == order):
                kept = attrs.evolve(layout, shape=shape, dtype=dtype.name, itemsize=dtype.itemsize)
                array = library.allocator(kept.new(order))()
                self._begin(library.to_numpy(array), key)
                return array
        return library.from_numpy(self[key], like)

    def under(self, prefix: str) -> Contents:
        """Return the arrays whose keys have a prefix, without it."""
        found = {k.removeprefix(prefix): v for k, v in self._stored.items() if k.startswith(prefix)}
        return Contents(self.header, self._file, self._pieces, found)


@contextlib.contextmanager
def read(path: FilePath) -> Iterator[Contents]:
    """Open a file, if it is of a format that this version knows.

    Its checksum is computed meanwhile. If that is wrong, the block ends in that error and no other.
    """
    with (
        io.BufferedReader(io.FileIO(path), _BUFFER) as file,
        io.FileIO(path) as first,
        io.FileIO(path) as second,
    ):
        metadata, entries = _entries(path)
        found = os.fstat(file.fileno())
        if not os.path.samestat(found, os.stat(path)):  # Another process has just saved.
            with read(path) as contents:
                yield contents
            return
        header = _header(path, metadata)
        with contextlib.closing(Pieces([first, second])) as pieces:
            try:
                yield Contents(header, file, pieces, _located(entries, header, found.st_size))
            except Exception:
                _require_intact(file, pieces, found.st_size)
                raise
            _require_intact(file, pieces, found.st_size)


type _Entry = tuple[str, str, list[int]]  # An array's key, code and shape.


def _entries(path: FilePath) -> tuple[dict[str, str], list[_Entry]]:
    """Return a file's metadata and its arrays, in the order in which they follow each other."""
    safe_open: Any = safetensors.safe_open
    try:
        with safe_open(os.fspath(path), "numpy") as file:
            parts = ((key, file.get_slice(key)) for key in file.offset_keys())
            return file.metadata() or {}, [(k, e.get_dtype(), e.get_shape()) for k, e in parts]
    except safetensors.SafetensorError as error:
        raise CheckpointError(_damaged(path, error)) from None


def _located(entries: list[_Entry], header: Mapping[str, Any], end: int) -> dict[str, _Stored]:
    """Find each array's place. The format allows no gaps, so the last one ends with the file."""
    stored, pairs = {}, set(header["complex"])
    for escaped, code, shape in reversed(entries):
        key, dtype = urllib.parse.unquote(escaped, errors="surrogatepass"), _DTYPES[code]
        end -= math.prod(shape) * dtype.itemsize
        if key in pairs:
            shape, dtype = shape[:-1], np.dtype(f"c{2 * dtype.itemsize}")
        stored[key] = _Stored(end, tuple(shape), dtype)
    return stored


def _damaged(path: FilePath, reason: object) -> str:
    return f"{path} is truncated, damaged or not a checkpoint ({reason}); use another copy"


def _header(path: FilePath, metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        header: dict[str, Any] = json.loads(metadata.get(_HEADER, "{}"))
    except json.JSONDecodeError as error:
        raise CheckpointError(_damaged(path, error)) from None
    if not isinstance(header, dict) or not isinstance(header.get("format"), int):
        raise CheckpointError(f"{path} is a safetensors file, but has no header from typedopt.save")
    if header["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has the newer format {header['format']}, and this version reads up to "
            f"{FORMAT}; upgrade typedopt"
        )
    return header


def _require_intact(file: io.BufferedReader[io.FileIO], pieces: Pieces, size: int) -> None:
    try:
        checksum = pieces.checksum(size - _CHECKSUM_BYTES)
    except EOFError:
        raise CheckpointError(_damaged(file.name, "it became shorter as it was read")) from None
    file.seek(size - _CHECKSUM_BYTES)
    if file.read() != checksum.to_bytes(_CHECKSUM_BYTES, "little"):
        raise CheckpointError(_damaged(file.name, "its checksum does not match")) from None
