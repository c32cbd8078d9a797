"""Read the pieces of a file on two threads, and put its CRC-32 together from theirs."""

from __future__ import annotations

import contextlib
import functools
import io
import queue
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

LARGE = 2**18  # Fewer bytes are not worth another thread. So many stay in a core's cache.
_PIECE = 2**22
_POLYNOMIAL = 0xEDB88320  # As in all of zlib's polynomials, the highest bit is that of x⁰.


def begun(threads: ThreadPoolExecutor, work: Callable[[], int], size: int) -> Callable[[], int]:
    """Begin work on some bytes in another thread, if that pays. Return what gives its result."""
    if size >= LARGE:
        with contextlib.suppress(RuntimeError):  # The interpreter is about to exit.
            return threads.submit(work).result
    result = work()
    return lambda: result


def _product(a: int, b: int) -> int:
    """Multiply two polynomials over GF(2), modulo that of CRC-32."""
    product = 0
    for bit in reversed(range(32)):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product


@functools.lru_cache(maxsize=1024)
def _shift(length: int) -> int:
    """Return what a checksum is multiplied by when so many bytes follow: x to the 8·length."""
    if length < 2:
        return 1 << 31 - 8 * length
    root = _shift(length // 2)
    square = _product(root, root)
    return _product(square, _shift(1)) if length % 2 else square


class Pieces:
    """Reads into memory that is not needed at once, and sums each block while it is in the cache.

    Args:
        files: The file, opened once for each thread.
    """

    def __init__(self, files: Sequence[io.FileIO]) -> None:
        self._files = queue.SimpleQueue[io.FileIO]()
        for each in files:
            self._files.put(each)
        self._threads = ThreadPoolExecutor(len(files))
        # By its start, each piece's end and what waits for its checksum.
        self._pieces: dict[int, tuple[int, Callable[[], int]]] = {}

    def begin(self, start: int, end: int, into: memoryview | None = None) -> Callable[[], object]:
        """Begin to read some bytes, or only to sum them. Return what waits for that."""
        count, waits = -((start - end) // _PIECE), []
        for piece in range(count):
            low, high = (start + (end - start) * each // count for each in (piece, piece + 1))
            work = functools.partial(self._read, low, high, into and into[low - start :])
            waits.append(begun(self._threads, work, high - low))
            self._pieces[low] = high, waits[-1]
        return lambda: [wait() for wait in waits]

    def _read(self, start: int, end: int, into: memoryview | None) -> int:
        file, checksum = self._files.get(), 0
        try:
            file.seek(start)
            scratch = memoryview(bytearray(0 if into else min(end - start, LARGE)))
            while block := (into or scratch)[: min(end - start, LARGE)]:
                if not (length := file.readinto(block)):
                    raise EOFError
                checksum = zlib.crc32(block[:length], checksum)
                start, into = start + length, into and into[length:]
        finally:
            self._files.put(file)
        return checksum

    def checksum(self, end: int) -> int:
        """Finish all reading, and return the checksum of the file's first so many bytes."""
        position = checksum = 0
        for start, (stop, _) in [*sorted(self._pieces.items()), (end, (end, None))]:
            self.begin(position, start)
            position = stop
        for start, (stop, wait) in sorted(self._pieces.items()):
            checksum = wait() ^ (checksum and _product(_shift(stop - start), checksum))
        return checksum

    def close(self) -> None:
        """Stop the threads."""
        self._threads.shutdown(cancel_futures=True)
