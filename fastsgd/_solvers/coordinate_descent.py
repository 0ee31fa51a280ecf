"""Newton's method with coordinate descent on its subproblem, as a `Solver`."""

import math
from typing import Any

from fastsgd._core.solver.coordinate_backend import GramBackend
from fastsgd._core.solver.coordinate_columns import ColumnBackend, RowWeightHessian
from fastsgd._core.solver.coordinate_descent import CoordinateDescent
from fastsgd._core.solver.newton import Newton
from fastsgd._core.solver.path_newton import PathNewton
from fastsgd._solvers.costs import CostModel
from fastsgd.risk import EmpiricalRisk

# The copy of sparse columns has 32-bit row indices.
MAX_COPIED_ROWS = 2**31 - 8
# Copies of unused columns are kept up to half the size of X, or this many bytes.
MIN_COPY_BYTES = 2**25
# Heuristic: the sweeps in one Newton iteration, each about as costly as a data pass.
EXPECTED_SWEEPS = 8
# A sweep reads a Gram matrix from the last-level cache.
GRAM_ENTRY_CYCLES = 0.5


def compute_copy_limit(risk: EmpiricalRisk) -> int:
    return max(MIN_COPY_BYTES, risk.local_dataset.matrix.byte_count // 2)


class ColumnCoordinateNewton:
    """Reads the Hessian from a copy of the columns of X that may leave 0."""

    def supports(self, costs: CostModel) -> bool:
        dataset = costs.risk.dataset
        return (
            dataset.supports_random_access
            and dataset.score_count == 1
            and costs.risk.n_rows <= MAX_COPIED_ROWS
        )

    def estimate_cost(self, costs: CostModel) -> float:
        return _count_epochs(costs, EXPECTED_SWEEPS * costs.pass_cycles)

    def create(self, problem: Any, costs: CostModel) -> Any:
        backend = ColumnBackend(
            RowWeightHessian(problem), compute_copy_limit(costs.risk)
        )
        solver_class = PathNewton if costs.options.fit_count > 1 else Newton
        return solver_class(CoordinateDescent(backend), *costs.stopping_rule)


class GramCoordinateNewton:
    """Reads a dense Hessian, so it also serves softmax and rows on disk or Dask."""

    def supports(self, costs: CostModel) -> bool:
        return costs.has_dense_hessian

    def estimate_cost(self, costs: CostModel) -> float:
        unknown_count = math.prod(costs.risk.shape)
        sweep_cycles = GRAM_ENTRY_CYCLES * unknown_count**2
        hessian_cycles = costs.hessian_cycles
        if costs.can_solve_directly:  # One Hessian serves every step and penalty.
            options = costs.options
            hessian_cycles /= max(options.expected_newton_iterations, options.fit_count)
        return _count_epochs(costs, hessian_cycles + EXPECTED_SWEEPS * sweep_cycles)

    def create(self, problem: Any, costs: CostModel) -> Any:
        backend = GramBackend(costs.create_dense_hessian(problem))
        return costs.create_dense_newton(CoordinateDescent(backend))


def _count_epochs(costs: CostModel, model_cycles: float) -> float:
    """Return the cost of a solve, given that of minimising one model."""
    cycles = costs.options.expected_newton_iterations * (
        costs.pass_cycles + model_cycles
    )
    return cycles / costs.epoch_cycles
