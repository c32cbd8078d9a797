from collections.abc import Callable
from types import FrameType

type _Handler = Callable[[int, FrameType | None], object]

def getsignal(signalnum: int, /) -> _Handler | int | None: ...
def signal(signalnum: int, handler: _Handler, /) -> _Handler: ...
