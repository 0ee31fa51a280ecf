"""The costs that the solvers' estimates share.

Costs are in processor cycles, fitted roughly to timings of the kernels.
"""

import math
from typing import Any

from fastsgd._core.solver.batch_newton import BatchNewton
from fastsgd._core.solver.gram_newton import GramNewton
from fastsgd._core.solver.hessian import DenseHessian
from fastsgd._core.solver.newton import Newton
from fastsgd._core.solver.path_newton import PathNewton
from fastsgd._solvers.options import SolverOptions
from fastsgd.risk import EmpiricalRisk

# An epoch of SDCA reads each row twice, in random order.
EPOCH_PASSES = 2.5
# A sampled Hessian needs the first number of rows per unknown for a good step, and
# gains nothing beyond the second.
MIN_SAMPLE_RATIO, MAX_SAMPLE_RATIO = 12, 1000


def get_gram_dimension(risk: EmpiricalRisk, options: SolverOptions) -> int:
    """Return the side of a Gram matrix, or 0 if it is too large."""
    dimension = risk.dataset.shape[1] + 1
    return dimension if dimension <= options.max_dense_unknowns else 0


def fits_dense_hessian(risk: EmpiricalRisk, options: SolverOptions) -> bool:
    unknown_count = (risk.dataset.shape[1] + 1) * risk.dataset.score_count
    return unknown_count <= options.max_dense_unknowns


class CostModel:
    """What the solvers' estimates share, for one risk and one l2.

    `is_smooth_ridge` means that l2 is above 0, with neither l1 nor a constraint.
    `is_lasso` means that l1 is above 0, with no constraint but bounds.
    """

    def __init__(
        self,
        risk: EmpiricalRisk,
        l2: float,
        options: SolverOptions,
        is_smooth_ridge: bool = False,
        is_lasso: bool = False,
    ) -> None:
        dataset = risk.dataset
        (n, d), k, row_size = dataset.shape, dataset.score_count, dataset.row_size
        self.risk, self.l2, self.options = risk, l2, options
        self.is_smooth_ridge, self.is_lasso = is_smooth_ridge, is_lasso
        unknown_count = (d + 1) * k
        self.has_dense_hessian = fits_dense_hessian(risk, options)
        row_cycles, outer_product_cycles = 10 + 0.5 * d * k, 10 + (d + 8) ** 2 / 26
        if dataset.is_sparse:
            row_cycles = 10 + 3.5 * row_size * math.ceil(k / 8)
            sparse_cycles = 0.7 * row_size * (row_size + 20)
            outer_product_cycles = min(outer_product_cycles, sparse_cycles)
        self.outer_product_cycles = outer_product_cycles
        self.latency_cycles = (
            0.0 if dataset.supports_random_access else options.remote_pass_cycles
        )
        factorization_cycles = self.estimate_factorization_cycles(unknown_count)
        pair_count = max(1, k * (k - 1) // 2)
        self.pass_cycles = n * row_cycles
        self.epoch_cycles = EPOCH_PASSES * self.pass_cycles
        self.hessian_passes = pair_count * outer_product_cycles / row_cycles
        point_passes = options.path_point_passes
        point_passes += options.path_point_cycles / self.pass_cycles
        self.can_solve_directly = risk.loss.is_quadratic and (
            self.hessian_passes + factorization_cycles / self.pass_cycles
            <= options.sampled_least_squares_passes
            + point_passes * (options.fit_count - 1)
        )
        # More rows are sampled while they cost less than half a pass.
        size = min(0.5 * n / self.hessian_passes, MAX_SAMPLE_RATIO * unknown_count)
        size = max(size, MIN_SAMPLE_RATIO * unknown_count)
        if self.can_solve_directly:
            size = n
        if not dataset.supports_random_access:  # Exact Hessians save passes.
            hessian_row_cycles = row_cycles * self.hessian_passes
            size = max(size, options.remote_pass_cycles / hessian_row_cycles)
        self.sample_size = size
        self.hessian_cycles = min(n, size) * row_cycles * self.hessian_passes
        self.iteration_cycles = (
            self.pass_cycles + self.hessian_cycles + factorization_cycles
        )
        is_auto_tol = options.is_auto_tol and self.has_dense_hessian
        self.polishes = (
            is_auto_tol and self.iteration_cycles <= options.negligible_iteration_cycles
        )
        # Weights above 1 may stand for repeated rows.
        effective_rows = n * max(1.0, dataset.mean_weight) if is_auto_tol else 0.0
        self.stopping_rule = options.tol, effective_rows, self.polishes

    @staticmethod
    def estimate_factorization_cycles(size: int) -> float:
        return size**3 / 60

    @property
    def is_sampled(self) -> bool:
        return 2 * self.sample_size < self.risk.n_rows

    def create_dense_hessian(self, problem: Any) -> Any:
        start = self.options.create_rng().random() if self.is_sampled else 0.0
        return DenseHessian(problem, self.hessian_passes, self.sample_size, start)

    def create_dense_newton(self, model: Any) -> Any:
        """Return the solver for a model over `create_dense_hessian`."""
        is_path = self.options.fit_count > 1
        # A single fit with tol="auto" refines its solution on the rows.
        needs_rows = self.polishes or (self.options.is_auto_tol and not is_path)
        if self.risk.loss.is_quadratic and not (self.is_sampled or needs_rows):
            return GramNewton(model, *self.stopping_rule)
        if self.polishes or not is_path:
            return Newton(model, *self.stopping_rule)
        # A batch evaluates each point about three times as often.
        is_latency_bound = (
            not self.risk.dataset.supports_random_access
            and self.pass_cycles < self.options.remote_pass_cycles
        )
        return (BatchNewton if is_latency_bound else PathNewton)(
            model, *self.stopping_rule
        )
