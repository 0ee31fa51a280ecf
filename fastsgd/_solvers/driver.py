"""Run the selected solvers in turn, and assemble the Result."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsgd._data.dataset import DatasetSummary
from fastsgd._data.local import MAX_LOSS_ERROR
from fastsgd._objective import compute_start_point
from fastsgd._solvers import row_space, selection, separation
from fastsgd._solvers.costs import CostModel, get_gram_dimension
from fastsgd._solvers.options import SolverOptions
from fastsgd._solvers.problem import (
    NEGLIGIBLE_LOSS,
    create_finite_start_problem,
    create_problem,
)
from fastsgd._solvers.selection import (
    DENSE_NEWTON,
    DUAL_ASCENT,
    QUASI_NEWTON,
    Solver,
)
from fastsgd._util.validation import MAX_COUNT, Array
from fastsgd.constraints import UNCONSTRAINED, ConvexSet, Unconstrained
from fastsgd.penalties import Penalty
from fastsgd.result import Result
from fastsgd.risk import EmpiricalRisk

type Point = tuple[Any, Any]  # Coefficients and intercept; None for the null model.
type Strengths = tuple[float, float]  # l2 and l1

# The null intercept of a sketch of y is solved to well below the sketch's resolution.
SKETCH_TOL = 1e-5
# A reduced problem of this many unknowns is always cheap relative to the epochs so far.
MIN_REDUCED_UNKNOWNS = 600
# Its gap leaves the rest of `tol` for the columns that it omits.
REDUCED_TOL_FRACTION = 0.25
# No gap is reported below four roundings of the objective.
MIN_RELATIVE_GAP = 2.0**-50
# A reduced problem's factorisation, about size³ operations, may cost this many per
# entry of X that SDCA has read; a heuristic that balances the solvers' time.
REDUCTION_COST_RATIO = 10
# After a reduction fails, SDCA runs until the steps so far have grown by this factor.
EPOCH_BUDGET_GROWTH = 3
# The objective's error is added to the gap, so it must be this small relative to `tol`.
MAX_ERROR_FRACTION = 1e-3


class BoundSource(NamedTuple):
    """A lower bound, and a point whose derivatives are near the bound's dual point."""

    bound: float
    loss_gap: float
    dual_error: float
    x: Array
    intercept: Any


class Outcome(NamedTuple):
    result: Result
    lower_bound: float
    source: BoundSource | None  # None for a point between two that have one.


def summarize_dataset(risk: EmpiricalRisk) -> DatasetSummary:
    """If y has a sketch, its null intercept replaces the mean as the initial guess."""
    summary = risk.dataset.summarize(risk.fit_intercept)
    if summary.target_sketch is None:
        return summary
    y, weights = summary.target_sketch
    null_risk = EmpiricalRisk(
        np.zeros((len(y), 1)), y, risk.loss, sample_weight=weights
    )
    driver = SolverDriver(null_risk, UNCONSTRAINED, SolverOptions(SKETCH_TOL))
    driver.start(0.0, 0.0, (None, None))
    while not driver.finished:
        driver.advance(MAX_COUNT)
    return summary._replace(target_mean=driver.get_result().intercept)


class SolverDriver:
    """A `Run` whose steps are iterations of Newton's method or L-BFGS, and epochs."""

    def __init__(
        self,
        risk: EmpiricalRisk,
        constraint: ConvexSet,
        options: SolverOptions,
        thread_pool: Executor | None = None,
        thread_count: int = 1,
    ) -> None:
        self.risk, self.constraint, self.options = risk, constraint, options
        self._summary = summarize_dataset(risk)
        self._create_executor = partial(
            risk.dataset.create_pass_executor,
            get_gram_dimension(risk, options),
            thread_pool,
            thread_count,
        )
        self._problem, self._clip_range = create_problem(
            risk, self._summary, constraint, self._create_executor
        )
        self._reference_objective = 0.0
        self._trials: dict[Solver, float] = {}
        # The strengths that `change_penalty` will get, if they may be solved ahead.
        self.upcoming: Sequence[Strengths] = ()
        self.gap_fraction, self.max_loss_gap = 1.0, math.inf  # See solver.pxd.
        self._may_find_start = risk.loss.overflow_sign != 0

    def start(self, l2: float, l1: float, x0: Point, tries_sdca: bool = True) -> None:
        self._costs = self._create_costs(l2, l1)
        self._newton = selection.select_newton(self._costs)
        self._reset(l2, l1)
        self._is_clipped = self._clip_range is not None
        # SDCA diverges slowly where there is no optimum.
        if self._recession is not None:
            self._trials.clear()
        elif not tries_sdca and self._costs.has_dense_hessian:
            self._trials.pop(DUAL_ASCENT, None)
            self._trials.pop(QUASI_NEWTON, None)
        self._start_solver(next(iter(self._trials), self._newton), x0)

    def _create_costs(self, l2: float, l1: float) -> CostModel:
        is_smooth_ridge = bool(l2 and not l1) and isinstance(
            self.constraint, Unconstrained
        )
        is_lasso = l1 > 0 and self.constraint.is_separable
        return CostModel(self.risk, l2, self.options, is_smooth_ridge, is_lasso)

    def change_penalty(self, l2: float, l1: float) -> None:
        """Start on another penalty from the current state."""
        if self._clip_range is not None:
            self._problem.set_target_range(*self._clip_range)
            self.start(l2, l1, self.solver.get_primal())
            return
        if self._costs.is_smooth_ridge:  # The plan of L-BFGS depends on the penalty.
            self._costs = self._create_costs(l2, l1)
        self._reset(l2, l1)
        if self._solver_spec is QUASI_NEWTON and QUASI_NEWTON not in self._trials:
            self.start(l2, l1, self.solver.get_primal())
            return
        self._is_warm_start = True
        if self._recession is not None and self._is_in_trial():
            self._start_solver(self._newton, self.solver.get_primal())
        else:
            self.solver.set_penalty(l2, l1, self._recession)

    def _reset(self, l2: float, l1: float) -> None:
        self.steps = self._earlier_steps = 0
        self.finished, self._penalty = False, (l2, l1)
        self._trials = selection.plan_trials(self._costs)
        self._reduction: Iterator[bool] | None = None
        self._result: Result | None = None
        self._earlier_solution: Point | None = None
        self._is_warm_start = False
        self._recession: Array | None = None
        if self.risk.loss.may_lack_optimum:
            penalty = self.risk.penalty._replace(l2=l2, l1=l1)
            self._recession = separation.find_column_recession(
                self._problem, self.constraint, penalty, self.risk.dataset.score_count
            )

    def _start_solver(self, spec: Solver, x0: Point) -> None:
        self._solver_spec = DENSE_NEWTON if self._problem.is_extended else spec
        self._earlier_steps, self.finished, self._result = self.steps, False, None
        self.solver: Any = None  # Its arrays are freed before the next one's exist.
        self.solver = self._solver_spec.create(self._problem, self._costs)
        self.solver.set_penalty(*self._penalty, self._recession)
        self.set_reference_objective(self._reference_objective)
        self.solver.start(*x0)
        if not math.isfinite(self._problem.null_loss):
            raise ValueError("The loss overflows on the values in y; rescale y.")

    def _switch_solver(self, spec: Solver, extends_precision: bool = False) -> None:
        """Continue from the incumbent and the lower bound."""
        point, lower_bound = self.solver.get_primal(), self.solver.lower_bound
        if extends_precision:
            self._problem.extend_precision()
        self._start_solver(spec, point)
        self.solver.lower_bound = lower_bound

    def set_reference_objective(self, objective: float) -> None:
        """Solve only as far as a tight gap for a point of this objective needs."""
        self._reference_objective = objective
        self.solver.set_reference_objective(0.0 if self._is_clipped else objective)

    @property
    def lower_bound(self) -> float:
        """Return a bound for the unclipped targets; clipping moves the optimum."""
        return 0.0 if self._is_clipped else float(self.solver.lower_bound)

    def set_lower_bound(self, bound: float) -> None:
        if not self._is_clipped:
            self.solver.lower_bound = bound

    def get_gap(self) -> float:
        return float(self.solver.get_gap())

    def get_allowed_gap(self) -> float:
        return float(self.solver.get_allowed_gap(self.solver.objective))

    def has_converged(self) -> bool:
        return bool(self.solver.get_gap() <= self.get_allowed_gap() < math.inf)

    def advance(self, until: int) -> None:
        self._result = None
        if self._reduction is None:
            self._iterate()
        if self._reduction is not None and not next(self._reduction, False):
            self._reduction = None
            self._continue_after_reduction()
        if self.steps >= self.options.max_iterations:
            self.solver.finalize_certificate()
            self.finished = True
        if self.finished:
            self._continue_after_solver()

    def _is_in_trial(self) -> bool:
        """Tell whether the solver is one of those that precede Newton's method."""
        return self._solver_spec not in (self._newton, DENSE_NEWTON)

    def _iterate(self) -> None:
        solver, max_iterations = self.solver, self.options.max_iterations
        solver.upcoming = () if self._clip_range else self.upcoming
        solver.gap_fraction, solver.max_loss_gap = self.gap_fraction, self.max_loss_gap
        solver.iterate(max_iterations - self._earlier_steps)
        self.steps = self._earlier_steps + solver.iterations
        self.finished = solver.finished
        spec = self._solver_spec
        if not self._is_in_trial() or self.steps >= max_iterations:
            return
        is_dense = self._costs.has_dense_hessian
        if self.has_converged() and (
            not is_dense or solver.get_gap() <= solver.get_gap_tolerance()
        ):
            return
        if not self.finished and solver.iterations < self._trials.get(spec, 0):
            return
        self._trials.pop(spec, None)
        if self._trials:
            self._switch_solver(next(iter(self._trials)))
        elif is_dense:
            self._switch_solver(self._newton)
        else:
            self._reduction, self.finished = self._solve_reduced_problems(), False

    def _continue_after_reduction(self) -> None:
        if self.has_converged():
            self.finished = True
        elif self.steps < self.options.max_iterations and (
            self.solver.finished
            or self._solver_spec is QUASI_NEWTON
            or self.steps >= self._newton.estimate_cost(self._costs)
        ):
            self._switch_solver(self._newton)
        else:
            self._trials = {DUAL_ASCENT: EPOCH_BUDGET_GROWTH * self.solver.iterations}

    def _continue_after_solver(self) -> None:
        """Restart with another start, more precision or wider clipping, if needed."""
        may_continue = self.steps < self.options.max_iterations
        if may_continue and self._may_find_start and self.solver.objective == math.inf:
            self._may_find_start = False
            self._start_solver(self._newton, self._find_finite_start())
        elif may_continue and self._needs_extended_precision():
            self._switch_solver(self._newton, extends_precision=True)
        elif self._is_clipped:
            self._widen_clip_range(may_continue)
        elif may_continue and self._is_warm_start and self._has_stalled():
            self._is_warm_start = False
            self._earlier_solution = self.solver.get_primal()
            cold_start = compute_start_point(self.risk, self.constraint, None)
            self._start_solver(self._newton, cold_start)
        elif self._earlier_solution is not None:
            # It also wins a tie, as when a huge outlier rounds the objective.
            self.solver.evaluate_candidate(
                *self._earlier_solution, *self.solver.get_dual()
            )
            self._earlier_solution = self._result = None

    def _has_stalled(self) -> bool:
        """Tell whether Newton's method with a dense Hessian has missed an optimum."""
        result = self.get_result()
        return self._costs.has_dense_hessian and not (
            result.converged or result.separating_columns is not None
        )

    def _widen_clip_range(self, may_continue: bool) -> None:
        """Solve again if clipping y has moved the optimum, else stop clipping."""
        assert self._clip_range is not None
        solver, (lower, upper) = self.solver, self._clip_range
        solver.finalize_certificate()  # It stores the dual point.
        clipped_gap = max(solver.get_gap(), self.get_allowed_gap())
        margin = self.options.clip_growth * (upper - lower)
        self._problem.set_target_range(lower - margin, upper + margin)
        solver.recertify()
        # Once no target is clipped, the two gaps differ only by rounding error.
        targets = self.risk.dataset.target_summary
        clips_targets = targets.minimum < lower or upper < targets.maximum
        if may_continue and clips_targets and solver.get_gap() > 2 * clipped_gap:
            self._clip_range = lower - margin, upper + margin
            self._switch_solver(self._solver_spec)
            return
        self._is_clipped, self._result = False, None
        self._problem.set_target_range(-math.inf, math.inf)
        solver.recertify()
        if may_continue and not self.has_converged():
            self._earlier_solution = solver.get_primal()
            self._switch_solver(self._newton)

    def _find_finite_start(self) -> Point:
        """Return a feasible point at which the loss does not overflow."""
        risk, constraint = self.risk, self.constraint
        problem = create_finite_start_problem(risk, constraint, self._create_executor)
        if self._costs.has_dense_hessian:
            problem.extend_precision()
        spec = DENSE_NEWTON if problem.is_extended else self._newton
        solver = spec.create(problem, CostModel(risk, 0.0, SolverOptions()))
        solver.set_penalty(0.0, 0.0, None)
        solver.start(*compute_start_point(risk, constraint, None))
        while not solver.finished:
            solver.iterate(MAX_COUNT)
        point: Point = solver.get_primal()
        return point

    def _needs_extended_precision(self) -> bool:
        solver, options = self.solver, self.options
        if self._problem.is_extended or not self._costs.has_dense_hessian:
            return False
        objective, gap = solver.objective, solver.get_gap()
        if not self._is_clipped:
            result = self.get_result()
            if result.separating_columns is not None:
                return False
            objective, gap = result.objective, result.gap
        if solver.has_single_precision_dependence() and self.has_converged():
            return False  # More precision would fit the rounding errors of X.
        if self._costs.polishes and self.risk.loss.is_quadratic:
            relative_objective = objective / (self._problem.null_loss or 1.0)
            if 0 < relative_objective < options.min_relative_residual_square:
                return True
        tolerance = min(solver.get_gap_tolerance(), solver.get_allowed_gap(objective))
        return (
            not gap <= max(tolerance, options.min_extended_gap * objective) < math.inf
        )

    def _solve_reduced_problems(self) -> Iterator[bool]:
        """Solve smaller problems by Newton's method, and certify on the whole one.

        Yields after each step, so that callbacks and Ctrl-C do not wait.
        """
        risk, constraint, options = self.risk, self.constraint, self.options
        penalty, max_unknowns = Penalty(*self._penalty), options.max_dense_unknowns
        if self._solver_spec is DUAL_ASCENT and not self.solver.finished:
            # Spend about what SDCA has spent so far.
            entry_count = self.steps * risk.local_dataset.matrix.values.size
            cycles = REDUCTION_COST_RATIO * entry_count
            budgeted_unknowns = max(MIN_REDUCED_UNKNOWNS, int(cycles ** (1 / 3)))
            max_unknowns = min(max_unknowns, budgeted_unknowns)
        max_columns = max_unknowns // risk.dataset.score_count - 1
        x, intercept = self.solver.get_primal()
        if not row_space.supports(risk, constraint, penalty, max_columns):
            return
        reduced = None
        for reduced in row_space.reduce_problem(risk, constraint, x):
            if reduced is None:
                self._count_steps(1)
                yield True
        if reduced is None or self.steps >= options.max_iterations:
            return
        inner_options = options._replace(
            tol=REDUCED_TOL_FRACTION * options.tol,
            is_auto_tol=False,
            max_iterations=options.max_iterations - self.steps,
        )
        inner = SolverDriver(reduced.risk, reduced.constraint, inner_options)
        inner.start(*self._penalty, (reduced.start, intercept), tries_sdca=False)
        while not inner.finished:
            steps_before = inner.steps
            inner.advance(MAX_COUNT)
            self._count_steps(inner.steps - steps_before)
            if not inner.finished:
                yield True
        x, intercept = inner.solver.get_primal()
        x = reduced.expand_solution(x)
        self.solver.evaluate_candidate(x, intercept, *inner.solver.get_dual())

    def _count_steps(self, count: int) -> None:
        self._earlier_steps += count
        self.steps += count

    def _get_separating_columns(self) -> tuple[int, ...] | None:
        """Return the columns of a recession direction of F, or None if it has none."""
        loss = self.risk.loss
        if not loss.may_lack_optimum:
            return None
        if (
            self.risk.fit_intercept
            and self._problem.null_loss < NEGLIGIBLE_LOSS
            and loss.is_perfect_fit_at_infinity(self._summary.target_mean)
        ):
            return ()  # One class, or no event: the intercept alone has no optimum.
        movements = self._recession
        if movements is None and self.finished:
            movements = self.solver.find_recession()
        if movements is None:
            return None
        return separation.list_recession_columns(movements)

    def get_outcome(self) -> Outcome:
        source = BoundSource(*self.solver.get_bound_source())
        return Outcome(self.get_result(), self.lower_bound, source)

    def get_result(self) -> Result:
        if self._result is None:
            self._result = self._make_result()
        return self._result

    def _remove_rounding_errors(self, x: Array, max_error: float) -> Array:
        """At a kink, the iterates approach a coefficient of 0 without reaching it."""
        l1, constraint = self._penalty[1], self.constraint
        if not (l1 and constraint.is_separable and constraint.contains_origin):
            return x
        pruned = np.where(l1 * np.abs(x) <= max_error, 0.0, x)
        return (
            pruned if self.solver.estimate_objective_error(pruned) <= max_error else x
        )

    def _make_result(self) -> Result:
        solver = self.solver
        x, intercept = solver.get_primal()
        x = self.constraint.restore_feasibility(x)
        max_relative_error = min(MAX_LOSS_ERROR, MAX_ERROR_FRACTION * self.options.tol)
        if self.risk.loss.curvature is None and self.finished:
            x = self._remove_rounding_errors(x, max_relative_error * solver.objective)
        objective, error = solver.objective, solver.estimate_objective_error(x)
        if self._is_clipped or not error <= max_relative_error * objective:
            objective, error = solver.compute_objective(x, intercept), 0.0
        gap = objective - self.lower_bound + error
        gap = min(max(gap, MIN_RELATIVE_GAP * objective), objective)
        columns = self._get_separating_columns()
        converged = (
            columns is None and gap <= solver.get_allowed_gap(objective) < math.inf
        )
        return Result(
            x,
            intercept,
            objective,
            self.steps,
            gap,
            converged=converged,
            separating_columns=columns,
        )
