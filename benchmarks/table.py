"""Results, as Markdown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

OURS, FLOOR = "typedopt", "floor"
_ABSENT = "-"
_PER_SECOND = {"µs": 1e6, "ms": 1e3, "MB": 1e-6}


@dataclass(frozen=True)
class Row:
    """One workload's seconds per step by contender, with None for those that did not run."""

    workload: str
    seconds: Mapping[str, float | None]
    target: float | None = None
    floor_target: float | None = None

    def cells(self, unit: str) -> dict[str, str]:
        """Return the row's text, by column."""
        times = {label: time for label, time in self.seconds.items() if time is not None}
        cells = {"workload": self.workload} | dict.fromkeys(self.seconds, _ABSENT)
        for label, time in times.items():
            number = time * _PER_SECOND[unit]
            cells[label] = f"{number:,.{int(number < 100)}f}"
        ours, floor = times.pop(OURS), times.pop(FLOOR, None)
        ratio = min(times.values()) / ours if times else None
        cells["ratio"], cells["target"] = _judged(ratio, self.target, ".2f")
        if floor:
            cells["floor's rate"], cells["floor target"] = _judged(
                floor / ours, self.floor_target, ".0%"
            )
        return cells


def _judged(value: float | None, target: float | None, form: str) -> tuple[str, str]:
    if value is None:
        return _ABSENT, _ABSENT
    if target is None:
        return format(value, form), _ABSENT
    return format(value, form), f"{target:{form}} {'met' if value >= target else 'MISSED'}"


@dataclass(frozen=True)
class Table:
    """A heading and its rows."""

    title: str
    rows: Sequence[Row]
    unit: str = "µs"

    def __str__(self) -> str:
        rows = [row.cells(self.unit) for row in self.rows]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        body = [[row.get(column, _ABSENT) for column in columns] for row in rows]
        lines = [columns, ["---"] + ["---:"] * (len(columns) - 1), *body]
        text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        return f"### {self.title} ({self.unit})\n\n{text}"
