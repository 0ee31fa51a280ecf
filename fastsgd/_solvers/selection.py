"""The solvers, and the choice between them by estimated cost."""

import math
from typing import Any, Protocol

import numpy as np

from fastsgd._core.solver.active_set import ActiveSetSolver
from fastsgd._core.solver.dual_ascent import DualAscent
from fastsgd._core.solver.extended_newton import ExtendedNewton
from fastsgd._core.solver.hessian import HessianOperator
from fastsgd._core.solver.newton import Newton
from fastsgd._core.solver.proximal_cg import ProximalCgSolver
from fastsgd._solvers.coordinate_descent import (
    ColumnCoordinateNewton,
    GramCoordinateNewton,
)
from fastsgd._solvers.costs import CostModel
from fastsgd._solvers.quasi_newton import PreconditionedLbfgs

# SDCA needs about this many epochs per unit of 1 + condition number / rows.
EPOCHS_PER_CONDITION = 12
# SDCA that has no good bound gets this fraction of Newton's cost.
TRIAL_BUDGET_FRACTION = 1 / 3
# Dense columns are more correlated than sparse ones, so they take more sweeps. Along a
# path, coordinate descent also competes with a factor that is reused, and loses more as
# the columns approach the rows in number.
DENSE_SWEEP_FACTOR, DENSE_PATH_SWEEP_FACTOR = 3, 10
# Least squares costs about this many of Newton's iterations with a new Hessian.
QUADRATIC_NEWTON_ITERATIONS = 2


class Solver(Protocol):
    """Describes a compiled solver, whose interface is in _core/solver/solver.pyx."""

    def supports(self, costs: CostModel) -> bool: ...

    def estimate_cost(self, costs: CostModel) -> float:
        """Return the expected cost of a solve, in epochs of SDCA."""

    def create(self, problem: Any, costs: CostModel) -> Any: ...


class DenseNewton:
    def supports(self, costs: CostModel) -> bool:
        return costs.has_dense_hessian

    def estimate_cost(self, costs: CostModel) -> float:
        cycles = costs.options.expected_newton_iterations * costs.iteration_cycles
        return cycles / costs.epoch_cycles

    def create(self, problem: Any, costs: CostModel) -> Any:
        if problem.is_extended:
            return ExtendedNewton(problem, *costs.stopping_rule)
        matrix = costs.create_dense_hessian(problem)
        return costs.create_dense_newton(ActiveSetSolver(matrix))


class MatrixFreeNewton:
    def supports(self, costs: CostModel) -> bool:
        return True

    def estimate_cost(self, costs: CostModel) -> float:
        return costs.options.epochs_before_matrix_free

    def create(self, problem: Any, costs: CostModel) -> Any:
        model = ProximalCgSolver(HessianOperator(problem))
        return Newton(model, *costs.stopping_rule)


class Sdca:
    def supports(self, costs: CostModel) -> bool:
        risk = costs.risk
        return risk.dataset.supports_random_access and risk.penalty.groups is None

    def estimate_cost(self, costs: CostModel) -> float:
        """The estimate is a bound, and infinite without l2 and a curvature bound."""
        risk = costs.risk
        if not (costs.l2 and risk.loss.curvature):
            return math.inf
        smoothness = risk.loss.curvature * risk.local_dataset.row_norms.mean_weighted
        return EPOCHS_PER_CONDITION * (1 + smoothness / (risk.n_rows * costs.l2))

    def create(self, problem: Any, costs: CostModel) -> Any:
        problem.center_columns()
        scales, _, stored_counts = problem.get_column_moments()
        if costs.risk.dataset.is_sparse:
            # A column with few entries tolerates a larger proximal weight.
            scales = scales / np.sqrt(np.maximum(stored_counts, 1) / costs.risk.n_rows)
        rng = costs.options.create_rng()
        return DualAscent(problem, scales, rng, *costs.stopping_rule)


DUAL_ASCENT: Solver = Sdca()
QUASI_NEWTON = PreconditionedLbfgs()
DENSE_NEWTON: Solver = DenseNewton()
MATRIX_FREE_NEWTON: Solver = MatrixFreeNewton()
COLUMN_NEWTON: Solver = ColumnCoordinateNewton()
COORDINATE_NEWTONS: tuple[Solver, ...] = GramCoordinateNewton(), COLUMN_NEWTON


def select_newton(costs: CostModel) -> Solver:
    if costs.risk.penalty.groups is not None:
        solvers = [solver for solver in COORDINATE_NEWTONS if solver.supports(costs)]
        if solvers:
            return min(solvers, key=lambda solver: solver.estimate_cost(costs))
    return DENSE_NEWTON if DENSE_NEWTON.supports(costs) else MATRIX_FREE_NEWTON


def estimate_fallback_cycles(costs: CostModel) -> float:
    """Return the cost of the cheapest Newton solver, which any conditioning suits."""
    options, n = costs.options, costs.risk.n_rows
    iterations = options.expected_newton_iterations
    if costs.risk.loss.is_quadratic:  # One Hessian serves every step and penalty.
        iterations = QUADRATIC_NEWTON_ITERATIONS
    if costs.has_dense_hessian:
        return iterations * (costs.iteration_cycles + costs.latency_cycles)
    size = (n + 1) * costs.risk.dataset.score_count
    if size <= options.max_dense_unknowns and not costs.latency_cycles:
        # The rows' Gram matrix, and then Newton's method in their span.
        gram_cycles = n * n * costs.risk.dataset.row_size / 26
        return gram_cycles + iterations * 3 * costs.estimate_factorization_cycles(size)
    return options.epochs_before_matrix_free * costs.epoch_cycles


def compute_lbfgs_budget(costs: CostModel) -> float:
    """Return the iterations that L-BFGS gets: about the cost of its fallback."""
    if not QUASI_NEWTON.supports(costs):
        return 0
    cycles = estimate_fallback_cycles(costs)
    if costs.has_dense_hessian and (
        costs.can_solve_directly
        or cycles <= QUASI_NEWTON.estimate_cost(costs) * costs.epoch_cycles
    ):
        return 0
    if _has_cheap_dual_ascent(costs):
        cycles = DUAL_ASCENT.estimate_cost(costs) * costs.epoch_cycles
    iterations = cycles / QUASI_NEWTON.estimate_iteration_cycles(costs)
    return iterations + costs.options.expected_lbfgs_iterations


def _has_cheap_dual_ascent(costs: CostModel) -> bool:
    return compute_epoch_budget(costs) > 0 and (
        DUAL_ASCENT.estimate_cost(costs) * costs.epoch_cycles
        < estimate_fallback_cycles(costs)
    )


def compute_coordinate_budget(costs: CostModel) -> float:
    """Return the Newton iterations that coordinate descent gets before a fallback."""
    risk, options = costs.risk, costs.options
    # The multipliers of a nonsmooth loss need many accurate solves.
    if not (costs.is_lasso and risk.loss.curvature and COLUMN_NEWTON.supports(costs)):
        return 0
    if risk.penalty.groups is not None:  # It is then Newton's own model.
        return 0
    cost = COLUMN_NEWTON.estimate_cost(costs)
    if not risk.dataset.is_sparse:
        aspect_ratio = min(risk.shape[-1] / risk.n_rows, 1.25)
        path_factor = DENSE_PATH_SWEEP_FACTOR * aspect_ratio * (options.fit_count > 1)
        cost *= DENSE_SWEEP_FACTOR + path_factor
    if costs.has_dense_hessian and (
        costs.can_solve_directly or DENSE_NEWTON.estimate_cost(costs) <= cost
    ):
        return 0
    return options.coordinate_iterations


def plan_trials(costs: CostModel) -> dict[Solver, float]:
    """Return the solvers that precede Newton's method, in order, with their steps."""
    epochs, iterations = compute_epoch_budget(costs), compute_lbfgs_budget(costs)
    if not iterations:
        trials = {COLUMN_NEWTON: compute_coordinate_budget(costs), DUAL_ASCENT: epochs}
        return {solver: steps for solver, steps in trials.items() if steps}
    dataset = costs.risk.dataset
    is_wide = dataset.shape[1] > dataset.shape[0]
    # Such rows are nearly orthogonal, so the dual problem is the better conditioned.
    if (
        epochs
        and dataset.is_sparse
        and is_wide
        and costs.risk.loss.curvature != math.inf
    ):
        epochs = min(epochs, costs.options.epochs_before_reduction)
        return {DUAL_ASCENT: epochs, QUASI_NEWTON: iterations}
    if _has_cheap_dual_ascent(costs):
        return {QUASI_NEWTON: iterations, DUAL_ASCENT: epochs}
    return {QUASI_NEWTON: iterations}


def compute_epoch_budget(costs: CostModel) -> float:
    """Return the epochs that SDCA gets before another solver is considered."""
    options = costs.options
    if not DUAL_ASCENT.supports(costs):
        return 0
    if not costs.has_dense_hessian:
        return options.epochs_before_reduction
    if costs.can_solve_directly or (
        costs.iteration_cycles < options.min_sdca_iteration_cycles
    ):
        return 0
    newton_cost = select_newton(costs).estimate_cost(costs)
    if DUAL_ASCENT.estimate_cost(costs) < newton_cost:
        return newton_cost
    is_worth_trying = newton_cost > options.sdca_cost_threshold
    return TRIAL_BUDGET_FRACTION * newton_cost if is_worth_trying else 0
