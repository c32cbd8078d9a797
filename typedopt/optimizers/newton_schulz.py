"""The iteration that brings a matrix's singular values near 1, with nothing but products."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from typedopt import rules
from typedopt.optimizers.matrices import frozen
from typedopt.rules import Algebra, Matrix

type Quintic = tuple[float, float, float]
"""The a, b and c of a step, which takes each singular value s to a·s + b·s³ + c·s⁵."""
type Coefficients = Literal["polar_express"] | tuple[Quintic, ...] | None

# Amsel, Persson, Musco and Gower, "The Polar Express", 2025: the best steps for s in [0.001, 1].
_OPTIMAL = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
# To leave room for rounding, they divide the matrix by 1.01, and again in each step but the last.
_MARGINS = (1.01**2, *[1.01] * 6, 1.0)
POLAR_EXPRESS = tuple(
    (a / margin, b / margin**3, c / margin**5)
    for (a, b, c), margin in zip(_OPTIMAL, _MARGINS, strict=True)
)


def coefficients(
    value: Literal["polar_express"] | Iterable[Sequence[float]] | None,
) -> Coefficients:
    """Check the option `ns_coefficients`."""
    if value is None or (isinstance(value, str) and value == "polar_express"):
        return value
    try:
        steps = tuple((float(a), float(b), float(c)) for a, b, c in frozen(value))
    except (TypeError, ValueError):
        steps = ()
    if not steps or not all(math.isfinite(number) for step in steps for number in step):
        raise rules.HyperparameterError(
            "Muon.ns_coefficients must be 'polar_express' or a finite (a, b, c) for each "
            f"iteration, but is {value!r}"
        )
    return steps


def _runs(steps: tuple[Quintic, ...], tolerated: float) -> list[list[Quintic]]:
    """Divide the steps into runs, over which rounding errors grow by at most a factor."""
    runs, growth = list[list[Quintic]](), math.inf
    for step in steps:
        if growth > tolerated:
            runs.append([])
            growth = 1
        runs[-1].append(step)
        growth *= max(step[0] ** 2, 6) if type(step[0]) is float else 12  # Under jit it is unknown.
    return runs


def iterated(
    algebra: Algebra, x: Matrix, steps: tuple[Quintic, ...], scale: float | None, *, narrow: bool
) -> Matrix:
    """Return a stack of matrices after some steps, times any `scale`.

    A step is X ← P·X, with P = a + b·A + c·A² and A = X·Xᵀ on the shorter side. That makes
    A ← P·A·P, so a long X can sit out a run of steps. Errors in A meanwhile grow by a² a step,
    which float32 bears for about three steps and bfloat16 for two.
    """
    count, rows, columns = shape = x.shape
    x = algebra.bfloat16(x) if narrow else x
    x = x[0] if count == 1 else x  # PyTorch multiplies a stack of one more slowly.
    tall, times = rows > columns, algebra.symmetric_product
    is_long = max(rows, columns) >= 2 * min(rows, columns)
    runs = _runs(steps, (12 if narrow else 200) if is_long else 0)
    one = algebra.identity(x if tall else algebra.transpose(x))
    last = steps[-1][0] * one, steps[-1][1] * one
    for run in runs:
        gram = times(algebra.transpose(x), x) if tall else times(x, algebra.transpose(x))
        factor = product = None
        for step in run:
            a, b = last if step is steps[-1] else (step[0] * one, step[1] * one)
            if factor is not None:
                gram = times(times(factor, gram), factor)
            factor = times(gram, step[2] * gram + b) + a
            product = factor if product is None else times(product, factor)
        assert product is not None
        if run is runs[-1] and scale is not None:
            product = scale * product
        x = x @ product if tall else product @ x
    return algebra.reshape(x, shape)
