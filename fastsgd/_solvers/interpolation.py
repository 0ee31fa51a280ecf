"""Solve every few points of a fine path, and interpolate the others with a certificate.

Between two changes of the support, a lasso path is linear in l1, and that of another
smooth loss nearly so. A segment whose points miss the tolerance is bisected.
"""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from fastsgd._core.solver.segment import read_row_state
from fastsgd._data.local import MAX_LOSS_ERROR
from fastsgd._solvers.driver import Outcome, Point, SolverDriver, Strengths
from fastsgd._solvers.options import SolverOptions
from fastsgd._util.validation import MAX_COUNT
from fastsgd.constraints import ConvexSet
from fastsgd.result import Result
from fastsgd.risk import EmpiricalRisk

# A segment's ends are solved to this fraction of the allowed gap, which leaves the rest
# for the interpolation.
END_GAP_FRACTION = 0.3
# The gap that interpolation adds grows with about the cube of a segment's length. It
# changes the length if it is outside these fractions of the allowed gap.
GROWTH_GAP_FRACTION, SHRINK_GAP_FRACTION = 0.2, 0.6
MAX_SEGMENT_LENGTH = 6
# Over a longer range of l1, or to a smaller `tol`, interpolation nearly always fails.
MIN_L1_RATIO, MIN_TOL = 0.7, 1e-6
# After a failure at the shortest length, this many points are solved one by one.
RETRY_DISTANCE = 3
# l2 must be linear in l1 to about its rounding error.
L2_RTOL = 1e-13


class SegmentEnd(NamedTuple):
    strengths: Strengths
    outcome: Outcome
    rows: Any  # The compiled `RowState`, or None if the point cannot be an end.


def can_interpolate(
    risk: EmpiricalRisk, constraint: ConvexSet, options: SolverOptions
) -> bool:
    return (
        options.may_interpolate
        and options.tol >= MIN_TOL
        and bool(risk.loss.curvature)
        and len(risk.shape) == 1
        and constraint.is_separable
        # Their dual point needs a projection.
        and (risk.penalty.weights is None or bool(risk.penalty.weights.all()))
        and risk.dataset.supports_random_access
    )


class InterpolatingDriver:
    """Has the interface of `SolverDriver`; `steps` is 0 until a fit has finished."""

    def __init__(
        self,
        risk: EmpiricalRisk,
        constraint: ConvexSet,
        options: SolverOptions,
        thread_pool: Executor | None = None,
        thread_count: int = 1,
    ) -> None:
        self.risk, self.constraint, self.options = risk, constraint, options
        self._driver = SolverDriver(
            risk, constraint, options, thread_pool, thread_count
        )
        self.upcoming: Sequence[Strengths] = ()
        self.max_loss_gap = math.inf
        self._ready: deque[Outcome] = deque()  # For the first of `upcoming`.
        self._end: SegmentEnd | None = None
        self.segment_length, self._retry_distance = 2, 0

    def start(self, l2: float, l1: float, x0: Point, tries_sdca: bool = True) -> None:
        self._driver.start(l2, l1, x0, tries_sdca)
        self._is_started = True
        self._begin_fit(l2, l1)

    def change_penalty(self, l2: float, l1: float) -> None:
        if self._ready:
            self._set_outcome(self._ready.popleft())
        else:
            self._begin_fit(l2, l1)

    def _begin_fit(self, l2: float, l1: float) -> None:
        self.steps, self.finished = 0, False
        self._fit = self._solve_segment((l2, l1))

    def _set_outcome(self, outcome: Outcome) -> None:
        self._outcome, self.steps = outcome, outcome.result.steps

    def discard_results(self, keeps_solution: bool) -> None:
        """Drop the results that are ready, and the last one unless it is kept."""
        if self._ready or not keeps_solution:
            self._end = None
        self._ready.clear()

    @property
    def solver(self) -> Any:
        return self._driver.solver

    @property
    def lower_bound(self) -> float:
        return self._outcome.lower_bound

    def set_lower_bound(self, bound: float) -> None:
        self._driver.set_lower_bound(bound)

    def advance(self, until: int) -> None:
        self.finished = not next(self._fit, False)

    def get_outcome(self) -> Outcome:
        return self._outcome

    def get_result(self) -> Result:
        return self._outcome.result

    def set_reference_objective(self, objective: float) -> None:
        self._driver.set_reference_objective(objective)

    def get_gap(self) -> float:
        return float(self._outcome.result.gap or 0.0)

    def get_allowed_gap(self) -> float:
        return float(
            self._driver.solver.get_allowed_gap(self._outcome.result.objective)
        )

    def _solve_segment(self, current: Strengths) -> Iterator[bool]:
        start, points = self._end, [current]
        if start is not None and start.rows is not None:
            min_l1 = MIN_L1_RATIO * start.strengths[1]
            later = self.upcoming[: self.segment_length - 1]
            points += [pair for pair in later if min_l1 < pair[1]]
        self._retry_distance = max(0, self._retry_distance - 1)
        self._end = end = yield from self._solve_point(points[-1])
        outcomes = []
        if start is not None:
            outcomes = yield from self._fill_segment(start, points[:-1], end)
        self._ready.extend([*outcomes, end.outcome])
        self._set_outcome(self._ready.popleft())

    def _solve_point(self, strengths: Strengths) -> Generator[bool, None, SegmentEnd]:
        driver = self._driver
        if not self._is_started:
            driver.change_penalty(*strengths)
        self._is_started = False
        is_end = not self._retry_distance and strengths[1] > 0
        driver.gap_fraction = END_GAP_FRACTION if is_end else 1.0
        driver.max_loss_gap = 0.0 if is_end else self.max_loss_gap
        while not driver.finished:
            driver.advance(MAX_COUNT)
            yield True
        outcome, rows = driver.get_outcome(), None
        # Otherwise the scores are too inexact for the objective.
        is_exact = outcome.result.objective == driver.solver.objective
        if is_end and is_exact and outcome.result.converged:
            rows = read_row_state(driver.solver)
        return SegmentEnd(strengths, outcome, rows)

    def _fill_segment(
        self, start: SegmentEnd, points: list[Strengths], end: SegmentEnd
    ) -> Generator[bool, None, list[Outcome]]:
        outcomes, worst_fraction = [], 0.0
        for strengths in points:
            outcome, added_fraction = self._interpolate_point(start, strengths, end)
            if outcome is None:
                break
            outcomes.append(outcome)
            worst_fraction = max(worst_fraction, added_fraction)
        else:
            if len(points) + 1 == self.segment_length:
                self.segment_length += worst_fraction < GROWTH_GAP_FRACTION
                self.segment_length -= worst_fraction > SHRINK_GAP_FRACTION
                self.segment_length = min(
                    max(self.segment_length, 2), MAX_SEGMENT_LENGTH
                )
            return outcomes
        if len(points) == 1:
            self._retry_distance = RETRY_DISTANCE
        self.segment_length, index = max(2, len(points)), len(points) // 2
        middle = yield from self._solve_point(points[index])
        before = yield from self._fill_segment(start, points[:index], middle)
        after = yield from self._fill_segment(middle, points[index + 1 :], end)
        return [*before, middle.outcome, *after]

    def _interpolate_point(
        self, start: SegmentEnd, strengths: Strengths, end: SegmentEnd
    ) -> tuple[Outcome | None, float]:
        """Return the outcome if it converged, and the relative gap that it adds."""
        (l2, l1), (first, last) = strengths, (start.outcome, end.outcome)
        span = end.strengths[1] - start.strengths[1]
        if start.rows is None or end.rows is None or not span:
            return None, math.inf
        fraction = (l1 - start.strengths[1]) / span

        def mix_ends(a: Any, b: Any) -> Any:
            return a + fraction * (b - a)

        linear_l2 = mix_ends(start.strengths[0], end.strengths[0])
        if not (0 <= fraction <= 1 and math.isclose(l2, linear_l2, rel_tol=L2_RTOL)):
            return None, math.inf
        assert first.source is not None and last.source is not None
        rows = start.rows.interpolate_rows(end.rows, fraction)
        x = self.constraint.project_unchecked(mix_ends(first.result.x, last.result.x))
        objective = rows.loss + self.risk.penalty._replace(l2=l2, l1=l1).compute_value(
            x
        )
        bound = mix_ends(first.source.bound, last.source.bound)
        bound += mix_ends(start.rows.conjugate, end.rows.conjugate) - rows.conjugate
        bound -= 2 * MAX_LOSS_ERROR * objective
        gap = max(objective - bound, 2 * MAX_LOSS_ERROR * objective)
        allowed_gap = self._driver.solver.get_allowed_gap(objective)
        if not gap <= allowed_gap:
            return None, math.inf
        intercept = mix_ends(first.result.intercept, last.result.intercept)
        result = Result(x, intercept, objective, 0, gap, converged=True)
        added_gap = gap - mix_ends(first.result.gap, last.result.gap)
        return Outcome(result, bound, None), added_gap / allowed_gap
