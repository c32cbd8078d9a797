"""Which process holds which elements of an array, and how the processes reach each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from typedopt.arrays.functions import Array

type Region = tuple[range, ...]  # The indices along each axis.
type Message = tuple[int, Array]  # The other process's rank, and what goes or comes.


class Team(Protocol):
    """Processes that take the same steps, and so can share out their matrix work."""

    @property
    def size(self) -> int:
        """Their number."""

    @property
    def rank(self) -> int:
        """This one's place among them."""

    def exchange(self, outgoing: Sequence[Message], incoming: Sequence[Message]) -> None:
        """Send some arrays and overwrite others. Each two processes list theirs in one order."""

    def __hash__(self) -> int: ...


class Division(NamedTuple):
    """An array of some shape, of which each process of a team holds a region."""

    team: Team
    shape: tuple[int, ...]
    regions: tuple[Region, ...]

    @property
    def whole(self) -> Region:
        """The region of all the elements."""
        return tuple(map(range, self.shape))

    @property
    def cuts(self) -> dict[int, tuple[range, ...]]:
        """Each process's indices along the axes of which some process lacks a part."""
        axes = zip(zip(*self.regions, strict=True), self.whole, strict=True)
        return {axis: parts for axis, (parts, whole) in enumerate(axes) if {*parts} != {whole}}


def copied(team: Team, shape: tuple[int, ...]) -> Division:
    """Return the division of an array that every process has whole."""
    return Division(team, shape, (tuple(map(range, shape)),) * team.size)
