"""A cache of `functools`, where its type is in the way."""

import functools
from collections.abc import Callable


def per_class[T](function: Callable[[type], T]) -> Callable[[type], T]:
    """Remember a function's result for each class, which mypy does not take to be hashable."""
    return functools.lru_cache(maxsize=1024)(function)
