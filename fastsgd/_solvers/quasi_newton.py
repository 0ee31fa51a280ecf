"""The cost of preconditioned L-BFGS, and its choice of preconditioner."""

import math
from typing import Any

import numpy as np

from fastsgd._core.solver.quasi_newton import QuasiNewton
from fastsgd._solvers.costs import CostModel
from fastsgd._solvers.options import DEFAULT_TOL

# More pairs save few iterations, and fewer than the minimum cost many.
MIN_HISTORY, MAX_HISTORY = 4, 30
# With a constant Hessian no pair becomes stale, and each keeps the steps conjugate.
MAX_QUADRATIC_HISTORY = 100
# The history may hold this fraction of X's entries, which also bounds its time.
HISTORY_FRACTION = 0.08
# Cycles for each score's loss and derivative, and for each unknown's vector operations.
SCORE_CYCLES, UNKNOWN_CYCLES = 10, 30
# Cycles to clear, add up and scale an entry of a Gram matrix. The cost of a dense row's
# outer product already covers them.
GRAM_ENTRY_CYCLES = 20
# The rows per column in the sample that estimates the columns' correlations.
GRAM_SAMPLE_RATIO = 12
# A Gram matrix that costs this many iterations is expected to save as many. A costlier
# one waits until the iterations without it have cost the difference.
FREE_GRAM_ITERATIONS = 8
# A piecewise quadratic loss changes its Hessian in jumps, which makes the pairs stale.
PIECEWISE_ITERATION_FACTOR = 3
# tol="auto" asks for a relative gap of about this, divided by the number of rows.
AUTO_TOL_ROWS = 2e-5


class PreconditionedLbfgs:
    def supports(self, costs: CostModel) -> bool:
        risk, weights = costs.risk, costs.risk.penalty.weights
        # The solver keeps each column's sum over the classes at 0.
        return (
            costs.is_smooth_ridge
            and risk.loss.curvature is not None
            and not costs.polishes
            and (
                weights is None
                or bool(
                    weights.min() > 0 and (weights == np.atleast_2d(weights)[0]).all()
                )
            )
        )

    def estimate_cost(self, costs: CostModel) -> float:
        options = costs.options
        tol = options.tol
        if options.is_auto_tol:
            tol = min(tol, AUTO_TOL_ROWS / costs.risk.n_rows)
        # Convergence is linear.
        digit_ratio = max(1.0, math.log(tol) / math.log(DEFAULT_TOL))
        iterations = options.expected_lbfgs_iterations * digit_ratio
        loss = costs.risk.loss
        is_exponential = loss.may_lack_optimum or loss.curvature == math.inf
        if not (loss.is_quadratic or is_exponential):
            iterations *= PIECEWISE_ITERATION_FACTOR
        return iterations * self.estimate_iteration_cycles(costs) / costs.epoch_cycles

    def estimate_iteration_cycles(self, costs: CostModel) -> float:
        (n, d), k = costs.risk.dataset.shape, costs.risk.dataset.score_count
        vector_cycles = k * (SCORE_CYCLES * n + UNKNOWN_CYCLES * d)
        return costs.pass_cycles + vector_cycles + costs.latency_cycles

    def create(self, problem: Any, costs: CostModel) -> Any:
        dataset = costs.risk.dataset
        (n, d), k = dataset.shape, dataset.score_count
        pair_count = int(HISTORY_FRACTION * n * dataset.row_size / (2 * d * k))
        limit = MAX_QUADRATIC_HISTORY if costs.risk.loss.is_quadratic else MAX_HISTORY
        history_size = min(max(pair_count, MIN_HISTORY), limit)
        return QuasiNewton(
            problem, history_size, self._plan_gram(costs), *costs.stopping_rule
        )

    def _plan_gram(self, costs: CostModel) -> tuple[float, float, float, float]:
        """Return `gram_plan`, which the compiled solver documents."""
        (n, d), k = costs.risk.dataset.shape, costs.risk.dataset.score_count
        if d >= costs.options.max_dense_unknowns:
            return math.inf, math.inf, n, 0.0
        sample_size = GRAM_SAMPLE_RATIO * (d + 1)
        is_sampled = 2 * sample_size < n
        cycles = (sample_size if is_sampled else n) * costs.outer_product_cycles
        cycles += costs.estimate_factorization_cycles(d)
        if costs.risk.dataset.is_sparse:
            cycles += GRAM_ENTRY_CYCLES * d * d
        iteration_cycles = self.estimate_iteration_cycles(costs)
        cost = cycles / iteration_cycles
        # Its triangular solves also lengthen each later iteration.
        solve_cost = costs.options.expected_lbfgs_iterations * k * d * d / 2
        delay = cost + solve_cost / iteration_cycles - FREE_GRAM_ITERATIONS
        start = costs.options.create_rng().random() if is_sampled else 0.0
        return delay, cost, sample_size, start
