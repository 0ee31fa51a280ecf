"""Solve a problem with a sparse solution on working sets of columns.

A round copies the likely columns, solves the next points of the path on them, and
tests all those points against the other columns in one data pass. Once a working set
would be too large, or only precision is lacking, the whole problem's driver continues.
"""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from itertools import takewhile

import numpy as np

from fastsgd._objective import compute_start_point
from fastsgd._solvers.costs import fits_dense_hessian
from fastsgd._solvers.driver import Point, SolverDriver, Strengths
from fastsgd._solvers.driver_selection import (
    create_lasso_costs,
    select_driver,
    selects_own_columns,
)
from fastsgd._solvers.interpolation import InterpolatingDriver
from fastsgd._solvers.kkt_check import Candidate, KktCheck, KktReport, find_used_columns
from fastsgd._solvers.options import SolverOptions
from fastsgd._solvers.screening import (
    Indices,
    Screening,
    has_sparse_solution,
    select_constraint_columns,
)
from fastsgd._util.validation import MAX_COUNT
from fastsgd.constraints import ConvexSet
from fastsgd.result import Result
from fastsgd.risk import EmpiricalRisk

# With this many points, a data pass is limited by arithmetic rather than by memory.
MAX_BATCH_SIZE = 16
# Within a batch, l1 falls to this fraction at most; the scores predict no further.
MIN_L1_RATIO = 0.45
# The tolerance of a round whose working set is known to be too small.
INEXACT_TOL = 0.1
# Such rounds end once one lowers the objective by less than this fraction.
MIN_INEXACT_DECREASE = 0.01
# A reduced bound may rest on a projected dual point, which the whole problem's check
# lacks. A solve to this tolerance needs no projection.
PRECISE_TOL = 1e-9
# SDCA often finishes on sparse rows, so it gets this many times the epochs there.
SPARSE_TRIAL_FACTOR = 5
# A batch ends once the support has taken this fraction of the set's other columns.
FULL_FRACTION = 0.85


class WorkingSetDriver:
    """Has the interface of `SolverDriver`, and counts its drivers' steps."""

    def __init__(
        self,
        risk: EmpiricalRisk,
        constraint: ConvexSet,
        options: SolverOptions,
        thread_pool: Executor | None = None,
        thread_count: int = 1,
    ) -> None:
        self.risk, self.constraint, self.options = risk, constraint, options
        self._threads = thread_pool, thread_count
        self.upcoming: Sequence[Strengths] = ()
        self._check = KktCheck(risk, constraint, options.tol, *self._threads)
        self._screening = Screening(risk, constraint, self._check.stored_counts)
        self._batch_size, self._reference_objective = MAX_BATCH_SIZE, 0.0
        self._columns: Indices | None = None  # Those of `_driver`; None for all.
        self._driver: SolverDriver | InterpolatingDriver | None = None
        self._result: Result | None = None
        self._ready: deque[Result] = deque()  # For the first of `upcoming`.
        self._support: Indices = np.empty(0, np.int64)
        # A nonsmooth reduced problem is costly, so SDCA first estimates the support.
        self._trial_epochs = 0
        if not risk.loss.curvature:
            factor = SPARSE_TRIAL_FACTOR if risk.dataset.is_sparse else 1
            self._trial_epochs = factor * options.epochs_before_reduction
        self._has_violators, self._reduced_tol = False, options.tol
        self._is_inexact = False  # Whether the round only looks for the support.
        self._is_auto_tol = options.is_auto_tol and fits_dense_hessian(risk, options)

    def start(self, l2: float, l1: float, x0: Point) -> None:
        costs = create_lasso_costs(self.risk, self.constraint, self.options, l1)
        if selects_own_columns(costs):
            self._screening.limit_copy_fraction()
        self._point = x0
        self._begin_fit(l2, l1)
        if x0[0] is not None and x0[0].any():
            support = find_used_columns(x0[0])
            max_support = self.risk.n_rows * self.risk.dataset.score_count
            if len(support) <= min(max_support, self.risk.shape[-1] // 2):
                self._check.certifier.evaluate_candidate(*x0, None, 0.0)
                self._support = support
            elif self.options.max_iterations < MAX_COUNT:  # The run may end near x0.
                self._support = support
            else:  # A dense point shows nothing about the support.
                self._point = None, None
        self._screening.record_batch([self._check.observe_gradient(0.0)], 0)

    def change_penalty(self, l2: float, l1: float) -> None:
        if not self._ready:
            self._begin_fit(l2, l1)
            return
        self._result = result = self._ready.popleft()
        self.steps = result.steps

    def _begin_fit(self, l2: float, l1: float) -> None:
        self._strengths, self._lower_bound = (l2, l1), 0.0
        self.steps, self.finished = 0, False
        self._result = None
        self._check.certifier.set_penalty(l2, l1, None)
        self._fit = self._run_rounds()

    def set_reference_objective(self, objective: float) -> None:
        self._reference_objective = objective
        self._check.certifier.set_reference_objective(objective)

    def advance(self, until: int) -> None:
        self.finished = not next(self._fit, False)

    @property
    def lower_bound(self) -> float:
        if self._driver is None or self._columns is not None:
            return self._lower_bound
        return max(self._lower_bound, self._driver.lower_bound)

    def get_gap(self) -> float:
        return float(self.get_result().gap or 0.0)

    def get_allowed_gap(self) -> float:
        return float(self._check.certifier.get_allowed_gap(self.get_result().objective))

    def get_result(self) -> Result:
        if self._result is not None:
            return self._result
        assert self._driver is not None
        if self._columns is None:
            return replace(self._driver.get_result(), steps=self.steps)
        outcome = self._driver.get_outcome()
        candidate = Candidate(self._columns, self._strengths[1], *outcome)
        return self._check.expand_result(candidate, self._lower_bound, self.steps)

    def _run_rounds(self) -> Iterator[bool]:
        """Yield after each step, so that callbacks and Ctrl-C do not wait."""
        if self._trial_epochs:
            yield from self._solve_whole_problem(self._trial_epochs)
            if self._driver is None or self._driver.finished:
                return
            self._leave_whole_problem(self._driver)
        is_whole = self._driver is not None and self._columns is None
        previous_objective, may_be_inexact = math.inf, not self.upcoming
        while not is_whole and has_sparse_solution(self.constraint, *self._strengths):
            batch = self._plan_batch()
            was_inexact = self._is_inexact
            self._is_inexact = may_be_inexact and self._expects_violators()
            is_stale = self._has_violators or was_inexact or self._is_inexact
            reusable = None if is_stale else self._columns
            columns = self._screening.select_columns(
                self._support, batch[-1][1], reusable
            )
            if columns is None:
                break
            candidates = yield from self._solve_batch(columns, batch)
            self._accept_batch(candidates, self._check_batch(candidates))
            if self._result is None and self.steps >= self.options.max_iterations:
                # The driver may already hold a later point of the batch.
                self._result = self._check.expand_result(
                    candidates[0], self._lower_bound, self.steps
                )
            if self._result is not None:
                return
            if not (self._has_violators or self._is_inexact) and len(candidates) == 1:
                if self._reduced_tol <= PRECISE_TOL or not self.risk.loss.curvature:
                    break
                self._reduced_tol, self._driver = PRECISE_TOL, None
                self._columns = None
                continue
            objective = candidates[0].result.objective or 0.0
            decrease, previous_objective = previous_objective - objective, objective
            allowed_gap = self._check.certifier.get_allowed_gap(objective)
            if not (decrease > allowed_gap or self._is_inexact):
                self._support = columns  # Without progress, growth prevents a cycle.
            may_be_inexact &= decrease > MIN_INEXACT_DECREASE * objective
        yield from self._solve_whole_problem(MAX_COUNT)

    def _expects_violators(self) -> bool:
        """Return whether the next working set is known to be too small."""
        if self.steps and not self._has_violators:
            return False
        return self._screening.has_excess_violators(self._support, self._strengths[1])

    def _leave_whole_problem(self, driver: SolverDriver | InterpolatingDriver) -> None:
        """Take the first working set from the driver's point and dual point."""
        driver.solver.finalize_certificate()
        self._point, self._lower_bound = driver.solver.get_primal(), driver.lower_bound
        observation = self._check.observe_gradient(
            0.0, driver.solver.get_negative_gradient()
        )
        self._screening.record_batch([observation], 0)
        # Some optimum has no more columns than rows, so an early support can be cut.
        support = find_used_columns(self._point[0])
        ranks = np.argsort(-observation.scores[support])
        self._support = support[ranks[: self.risk.n_rows]]
        self._driver, self._trial_epochs, self._has_violators = None, 0, False

    def _plan_batch(self) -> list[Strengths]:
        min_l1 = MIN_L1_RATIO * self._strengths[1]
        count = self._batch_size - 1 if self._check.supports_batches else 0
        upcoming = self.upcoming[:count]
        return [self._strengths, *takewhile(lambda pair: pair[1] > min_l1, upcoming)]

    def _solve_batch(
        self, columns: Indices, batch: list[Strengths]
    ) -> Generator[bool, None, list[Candidate]]:
        candidates: list[Candidate] = []
        max_support = len(self._support)
        max_support += int(FULL_FRACTION * (len(columns) - max_support))
        max_loss_gap = self._check.compute_max_loss_gap(columns, batch[-1][1])
        for index, (l2, l1) in enumerate(batch):
            driver = self._start_driver(columns, (l2, l1), is_current=not candidates)
            driver.max_loss_gap = math.inf if self._is_inexact else max_loss_gap
            earlier_steps = self.steps
            driver.upcoming = batch[index + 1 :]
            while not driver.finished:
                driver.advance(MAX_COUNT)
                if not candidates:
                    self.steps = earlier_steps + driver.steps
                if not driver.finished:
                    yield True
            candidates.append(Candidate(columns, l1, *driver.get_outcome()))
            result = candidates[-1].result
            is_full = np.count_nonzero(result.x) > max_support
            if candidates[-1].source and (is_full or not result.converged):
                break
        return candidates

    def _check_batch(self, candidates: list[Candidate]) -> list[KktReport]:
        assert self._driver is not None
        check, first = self._check, candidates[0]
        if check.supports_batches:
            reports = check.check_batch(candidates)
            bound, observation = reports[0]
            if len(candidates) > 1 or check.expand_result(first, bound, 0).converged:
                return reports
            assert observation is not None
            may_continue = self.steps < self.options.max_iterations
            if may_continue and (
                self._is_inexact or check.has_violators(first, observation.scores)
            ):
                return reports
        return [check.check_duality_gap(first, self._driver.solver)]

    def _accept_batch(
        self, candidates: list[Candidate], reports: list[KktReport]
    ) -> None:
        """Keep the leading results that converged, and prepare the next round."""
        check = self._check
        results: list[Result] = []
        for candidate, report in zip(candidates, reports, strict=True):
            steps = candidate.result.steps if results else self.steps
            result = check.expand_result(candidate, report.lower_bound, steps)
            if self._is_inexact or not result.converged:
                break
            results.append(result)
        self._lower_bound = max(self._lower_bound, reports[0].lower_bound)
        self._result = results[0] if results else None
        self._ready.extend(results[1:])
        first = min(len(results), len(candidates) - 1)
        observations = [each.observation for each in reports if each.observation]
        pending = [each.observation for each in reports[first:] if each.observation]
        self._screening.record_batch(observations, len(observations) - len(pending))
        self._point = check.expand_point(candidates[first])
        coefficients = np.vstack([each.result.x for each in candidates[first:]])
        self._support = candidates[0].columns[find_used_columns(coefficients)]
        self._has_violators = len(results) == first and check.has_violators(
            candidates[first]._replace(l1=pending[0].l1), pending[0].scores
        )
        if isinstance(self._driver, InterpolatingDriver):
            self._driver.discard_results(len(results) == len(candidates))
        if results:
            self._batch_size = min(2 * self._batch_size, MAX_BATCH_SIZE)
        elif not self._has_violators:  # Only the whole duality gap can decide.
            self._batch_size = 1

    def _solve_whole_problem(self, max_steps: int) -> Iterator[bool]:
        driver = self._start_driver(None, self._strengths, is_current=True)
        driver.upcoming = self.upcoming
        earlier_steps = self.steps
        if self._lower_bound:
            driver.set_lower_bound(self._lower_bound)
        while not driver.finished and driver.steps < max_steps:
            driver.advance(MAX_COUNT)
            self.steps = earlier_steps + driver.steps
            if not driver.finished:
                yield True

    def _start_driver(
        self, columns: Indices | None, strengths: Strengths, is_current: bool
    ) -> SolverDriver | InterpolatingDriver:
        options = self.options._replace(
            max_iterations=self.options.max_iterations - self.steps * is_current,
            is_auto_tol=self._is_auto_tol,
        )
        if self._is_inexact and columns is not None:
            options = options._replace(
                tol=max(options.tol, INEXACT_TOL), is_auto_tol=False
            )
        elif columns is not None:
            options = options._replace(tol=self._reduced_tol)
        if self._driver is not None and columns is self._columns:
            self._driver.options = options
            self._driver.change_penalty(*strengths)
            return self._driver
        risk, constraint, (x, intercept) = self.risk, self.constraint, self._point
        length = getattr(self._driver, "segment_length", None)
        self._driver, self._columns = None, columns  # This frees the last copy first.
        if columns is not None:
            constraint = select_constraint_columns(constraint, risk.shape, columns)
            risk = EmpiricalRisk.from_dataset(
                risk.dataset.select_columns(columns),
                risk.penalty.select_columns(columns),
                risk.fit_intercept,
            )
            x = None if x is None else constraint.project_unchecked(x[..., columns])
        if x is None and not constraint.contains_origin:
            x, intercept = compute_start_point(risk, constraint, None)
        driver_class = select_driver(risk, constraint, options, columns is not None)
        self._driver = driver_class(risk, constraint, options, *self._threads)
        if length and isinstance(self._driver, InterpolatingDriver):
            self._driver.segment_length = length
        # With a smooth scalar loss, SDCA cannot match Newton's method on dense columns.
        tries_sdca = (
            columns is None
            or risk.dataset.is_sparse
            or not risk.loss.curvature
            or len(risk.shape) > 1
        )
        self._driver.start(*strengths, (x, intercept), tries_sdca)
        self._driver.set_reference_objective(self._reference_objective)
        return self._driver
