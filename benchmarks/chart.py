"""Draw the manual's chart from the tables of its page on speed."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.workloads import STANDARD

DOCS = Path(__file__).parents[1] / "docs"
LABELS = {
    "`update_inplace`, the stack": "update_inplace, clip + AdamW + average",
    "`TorchOptimizer`, AdamW": "TorchOptimizer, AdamW",
}


def series() -> dict[str, list[float]]:
    """Return the ratios on the standard workloads, by the label of their bars."""
    lines = (DOCS / "speed.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    wide = {row[0]: row for row in rows if len(row) > 5}  # Other tables by workload are narrower.
    ratios = {"update_inplace, AdamW": [float(wide[name][-1]) for name in STANDARD]}
    for call, label in LABELS.items():
        ratios[label] = [float(cell) for cell in wide[call][2:][: len(STANDARD)]]
    return ratios


def main() -> None:
    """Save the chart."""
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for number, (label, ratios) in enumerate(series().items()):
        bars = axes.bar(np.arange(len(ratios)) + 0.28 * (number - 1), ratios, 0.27, label=label)
        axes.bar_label(bars, fmt="%.2g", padding=2)
    axes.axhline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xticks(range(len(STANDARD)), STANDARD)
    axes.set_ylabel("fastest peer's time ÷ typedopt's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    figure.savefig(DOCS / "images" / "speed.png")


if __name__ == "__main__":
    main()
