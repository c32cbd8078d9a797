"""Keep signal handlers, which may raise, out of work that must be whole or not begun.

Python runs a handler between any two calls in the main thread. Masking the signal would not
stop that: another thread would take it, and pass it on.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from itertools import compress
from types import FrameType

from typedopt.stubs import signals

type _Handler = Callable[[int, FrameType | None], object]

_NUMBERS = sorted(map(int, signal.valid_signals()))

if sys.platform == "win32":
    _swap = signals.signal
else:
    _sigaction = ctypes.PyDLL(None).sigaction
    _Action = ctypes.c_int64 * 32  # Room for any system's `struct sigaction`.

    def _swap(number: int, handler: _Handler) -> _Handler:
        """Change Python's handler, and keep what C libraries have told the system meanwhile."""
        action = _Action()
        _sigaction(number, None, action)
        try:
            return signals.signal(number, handler)
        finally:
            _sigaction(number, action, None)


class _Deferral:
    """Stands in for every handler. Outside its block it passes signals straight on."""

    __slots__ = ("caught", "handlers", "process")

    def __init__(self) -> None:
        self.handlers: dict[int, _Handler] = {}
        self.caught: dict[int, FrameType | None] = {}
        self.process = 0  # Which process is in the block: the child of a fork never leaves it.

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.process == os.getpid():
            self.caught[number] = frame
        else:
            self.handlers[number](number, frame)

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            for number in compress(_NUMBERS, map(callable, map(signals.getsignal, _NUMBERS))):
                if callable(handler := signals.getsignal(number)):
                    self.handlers[number] = handler
                    _swap(number, self)
            self.process = os.getpid()
        except BaseException:  # From a handler that ran before the block could begin.
            self._restore()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._restore()
        except BaseException:  # From a handler that is already back.
            self._restore()
            raise
        finally:
            self.process = 0
            if self.caught:
                self._deliver()

    def _restore(self) -> None:
        for number, handler in self.handlers.items():
            if signals.getsignal(number) is self:
                _swap(number, handler)

    def _deliver(self) -> None:
        with contextlib.ExitStack() as due:  # It calls each, even if an earlier one raises.
            while self.caught:
                number, frame = self.caught.popitem()
                due.callback(self.handlers[number], number, frame)


def deferred() -> contextlib.AbstractContextManager[None]:
    """Hold back every Python signal handler until the block is over. Blocks may nest."""
    return _Deferral()
