"""Limited-memory BFGS."""

from __future__ import annotations

import math
from typing import Annotated, Generic, cast, final

import attrs
import numpy as np
from numpy.typing import NDArray

from typedopt import rules
from typedopt.rules import P

_Share = Annotated[float, rules.Interval(0, 1, open_low=True, open_high=True)]

_NOISE = 4  # The roundings by which a loss may be off.
_HIDDEN = 1000  # A failed step that was to change so few roundings has met the limit of precision.
_PATIENCE = 10  # So have this many steps in a row that lower neither the loss nor the gradient.
_LEAST, _MOST = 1e-30, 1e30  # With a squared gradient beyond these, float32 may lose a product.


@attrs.frozen(eq=False)
class LBFGSState(rules.State[P, "LBFGS"]):
    """The last changes of the parameters and of the gradient, and their dot products.

    Attributes:
        s: The changes of the parameters, along an extra first axis. A new one replaces the oldest.
        y: Those of the gradient.
        products: The number of pairs, the newest one's place, and their products over the whole
            tree. Each leaf has a copy.
    """

    s: P
    y: P
    products: P


@final
@attrs.frozen(kw_only=True)
class LBFGS(rules.Searcher):
    """Liu and Nocedal, "On the Limited Memory BFGS Method for Large Scale Optimization", 1989.

    Run it with `minimize`, `update_with` or a torch closure. Each s and y is a past change of θ
    and of g. From d = −g:

        α = s·d/s·y,  d ← d − α·y              for each pair, newest first
        d ← d·(s·y/y·y)                        with the newest
        d ← d + (α − y·d/s·y)·s                for each pair, oldest first
        θ ← θ + t·d                            t meets the strong Wolfe conditions

    The loops run on a table of dot products, and not on the vectors (Chen, Wang and Zhou, 2014).
    The defaults are those of SciPy's L-BFGS-B.

    Attributes:
        lr: The first t that each line search tries. With no history yet, it is lr/‖g‖.
        history_size: The number of pairs to keep.
        iterations: The most steps in one `update_with` or torch `step`. `minimize` ignores it.
        c1: The share of the predicted decrease that a step must achieve.
        c2: The share of the slope that may remain after it.
        max_trials: The most values of t that a line search tries.
    """

    lr: rules.NonNegative = 1.0
    history_size: rules.Period = 10
    iterations: rules.Period = 20
    c1: _Share = 1e-3
    c2: _Share = 0.9
    max_trials: rules.Period = 25

    def validate(self) -> None:
        if self.c1 >= self.c2:
            raise rules.HyperparameterError(
                f"LBFGS.c1 must be below c2, {self.c2}, but is {self.c1}"
            )

    def init(self, params: P) -> LBFGSState[P]:
        m = self.history_size
        pairs = rules.shaped_like(params, lambda shape: (m, *shape))
        products = rules.shaped_like(rules.scalars_like(params), lambda _: (2 + (1 + 2 * m) ** 2,))
        return LBFGSState(pairs, pairs, products)

    def search(self, space: rules.Space[P], state: LBFGSState[P] | None, params: P) -> rules.Run[P]:  # type: ignore[override]
        return _Run(self, space, state, params)


def _two_loops(table: NDArray[np.floating], newest: int, pairs: int) -> None:
    """Find the direction, as a weight for each of the vectors g, s, y, s, y, ...

    The first rows of the table hold their products with each other. `newest` is the place of an s.
    """
    n = table.shape[1]
    d, alpha = table[n + 1], table[n + 2]
    for k in range(n):
        d[k] = 0
    d[0] = -1
    for age in range(pairs):
        s = 1 + (newest - 1 - 2 * age) % (n - 1)
        total = 0.0
        for k in range(n):
            total += table[s, k] * d[k]
        alpha[s] = total / table[s, s + 1]
        d[s + 1] -= alpha[s]
    for k in range(n if pairs else 0):
        d[k] *= table[newest, newest + 1] / table[newest + 1, newest + 1]
    for age in range(pairs - 1, -1, -1):
        s = 1 + (newest - 1 - 2 * age) % (n - 1)
        total = 0.0
        for k in range(n):
            total += table[s + 1, k] * d[k]
        d[s] += alpha[s] - total / table[s, s + 1]


def _take_products(table: NDArray[np.floating], y: int, _: int) -> None:
    """Take in the vectors' products with a new g. Those with a new y are how they have changed."""
    n = table.shape[1]
    for k in range(n):
        if y and k != y - 1 and k != y:
            table[k, y] = table[y, k] = table[n, k] - table[k, 0]
    for k in range(n):
        table[k, 0] = table[n, k]


class _History(Generic[P]):
    """The vectors g, s, y, s, y, ... as the rows of a matrix, and their products.

    A step reads that matrix twice: to multiply it by g, and to add up its rows.

    Attributes:
        pairs: How many it holds.
    """

    def __init__(self, m: int, space: rules.Space[P], state: LBFGSState[P] | None) -> None:
        self._m, self._space, n = m, space, 1 + 2 * m
        # A leaf that has just joined a torch optimizer has a blank copy.
        kept = max(space.copies(state.products) if state else [np.zeros(3)], key=lambda e: e[0])
        if float(kept.max()) > _MOST or 0 < float(kept[2]) < _LEAST:  # That one is g·g.
            space.widen()
        self._rows, self._table = space.zeros(n), space.table(n + 3, n)
        self.pairs, self._newest = 0, n - 2
        if state:
            space.vector(state.s, self._rows[1::2])
            space.vector(state.y, self._rows[2::2])
            if kept[0]:
                self.pairs, self._newest = int(kept[0]), int(kept[1])
                self._table[:n] = kept[2:].reshape(n, n)
        self.g, self._row = self._rows[0], list(self._rows)
        self._take_products = space.compiled(_take_products, self._table)
        self._two_loops = space.compiled(_two_loops, self._table)
        self._resize(self.pairs)

    def _resize(self, pairs: int) -> None:
        self.pairs, used = pairs, 1 + 2 * pairs
        self._used = self._rows[:used]
        self._with_g, self._weights, _ = self._table[-3:, :used]

    def state(self, step: int) -> rules.State[P, LBFGS]:
        """Return a state that may share this one's memory."""
        products = np.append([self.pairs, self._newest], self._table[:-3])
        vectors = {"s": self._rows[1::2], "y": self._rows[2::2]}
        return self._space.state(step, vectors, {"products": products})

    def take(self, g: rules.Array, y: int = 0) -> float:
        """Take in a new gradient, and return its squared norm."""
        self.g[...] = g
        self._space.products(self._used, self.g, self._with_g)
        self._take_products(y, 0)
        square: float = self._with_g.item(0)
        return square

    def learn(self, t: float, direction: rules.Array, g: rules.Array, sy: float) -> float:
        """Do as `take`, and keep the pair of the step that led to the gradient."""
        space, table = self._space, self._table
        k = self._newest = 1 + (self._newest + 1) % (2 * self._m)
        s, y = self._row[k], self._row[k + 1]
        s[...] = direction if t == 1 else t * direction
        space.subtract(g, self.g, out=y)
        if space.mixed:
            space.round(s)
            space.round(y)
        table[k, k + 1] = sy
        table[k + 1, k + 1] = space.dot(y, y)
        if self.pairs < self._m:
            self._resize(self.pairs + 1)
        return self.take(g, k + 1)

    def direction(self) -> rules.Array:
        """Return the quasi-Newton step."""
        self._two_loops(self._newest, self.pairs)
        return self._space.combine(self._weights, self._used)

    def forget(self) -> None:
        """Drop every pair."""
        self._rows[1:], self._table[...], self._newest = 0, 0, 2 * self._m - 1
        self._resize(0)
        self.take(self.g)


class _Run(Generic[P]):
    def __init__(
        self, settings: LBFGS, space: rules.Space[P], state: LBFGSState[P] | None, params: P
    ) -> None:
        self._settings, self._space, self._step = settings, space, state.step if state else 0
        self._begin(state, params)

    def _begin(self, state: LBFGSState[P] | None, params: P) -> None:
        space = self._space
        self._history = _History(self._settings.history_size, space, state)
        self._x = self._direction = space.vector(params)
        self.loss, g = space.evaluate(self._x)
        with np.errstate(all="ignore"):
            self._square = self._least_square = self._history.take(g)
        self._trial, self._idle = (self._x, self.loss, g, 0.0), 0

    def params(self) -> P:
        return self._space.params(self._x)

    def state(self) -> rules.State[P, LBFGS]:
        return self._history.state(self._step)

    def is_level(self, tolerance: float) -> bool:
        if self._square > 2 * tolerance * tolerance * self._space.size:
            return False
        return bool((abs(self._history.g) <= tolerance).all())

    def _along(self, t: float) -> tuple[float, float]:
        space, direction = self._space, self._direction
        x = self._x + (direction if t == 1 else t * direction)
        if space.mixed:
            space.round(x)
        loss, g = space.evaluate(x)
        if not math.isfinite(loss):
            return math.nan, math.nan
        slope = float(space.dot(g, direction))
        self._trial = x, loss, g, slope
        return loss, slope

    def _widen(self) -> None:
        """Go on in float64, unless the gradient is really zero or infinite."""
        g = self._history.g
        if self._space.size and 0 < float(abs(g).max()) < math.inf and self._space.is_narrow:
            state, params = cast("LBFGSState[P]", self.state()), self.params()
            self._space.widen()
            self._begin(state, params)

    def advance(self) -> rules.Stall | None:
        if self._square > _MOST or self._square < _LEAST:
            self._widen()
        settings, space, history = self._settings, self._space, self._history
        if not math.isfinite(self.loss + self._square):
            return "non_finite"
        if self._idle >= _PATIENCE or not self._square:
            return "precision"
        first = settings.value("lr", self._step) if callable(settings.lr) else settings.lr
        if not first:
            self._step += 1
            return None
        first /= 1 if history.pairs else math.sqrt(self._square)
        direction = self._direction = history.direction()
        slope, noise = float(space.dot(history.g, direction)), _NOISE * space.eps * abs(self.loss)
        t = None
        if slope < 0:
            t = rules.strong_wolfe(
                self._along,
                self.loss,
                slope,
                first,
                c1=settings.c1,
                c2=settings.c2,
                trials=settings.max_trials,
                noise=noise,
            )
        if t is None:
            return self._recover(first, slope)
        before, (self._x, self.loss, g, new_slope) = self.loss, self._trial
        if new_slope - slope > -space.eps * slope:
            self._square = history.learn(t, direction, g, t * (new_slope - slope))
        else:  # A pair without curvature would spoil the directions.
            self._square = history.take(g)
        self._step += 1
        if self._square < self._least_square:
            self._least_square, self._idle = self._square, 0
        else:
            self._idle = 0 if before - self.loss > noise else self._idle + 1
        return None

    def _recover(self, t: float, slope: float) -> rules.Stall | None:
        """After a failed search, try the gradient's own direction, unless rounding is to blame."""
        space, hidden = self._space, _HIDDEN * self._space.eps
        length, size = (math.sqrt(space.dot(v, v)) for v in (self._direction, self._x))
        if not self._step:  # The first trial has length 1, however large the problem's numbers are.
            t = max(t, 1)
        if slope < 0 and (-t * slope <= hidden * abs(self.loss) or t * length <= hidden * size):
            return "precision"
        if not self._history.pairs:
            return "line_search"
        self._history.forget()
        return self.advance()
