"""The arguments and the thresholds that decide which solver runs, and for how long."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastsgd._util.validation import MAX_COUNT, create_generator

DEFAULT_TOL = 1e-4


class SolverOptions(NamedTuple):
    tol: float = DEFAULT_TOL
    # Whether coefficients must also be within 0.01 standard errors (`tol="auto"`).
    is_auto_tol: bool = False
    max_iterations: int = MAX_COUNT
    fit_count: int = 1  # The points of a path.
    may_interpolate: bool = False  # Whether only their gaps matter.
    create_rng: Callable[[], np.random.Generator] = partial(create_generator, 0)

    # Newton's method keeps three square matrices of this side: 220 MB at most.
    max_dense_unknowns: int = 3000
    # The benchmark problems take 2 to 9 Newton iterations with a smooth loss.
    expected_newton_iterations: int = 8
    # With its preconditioner, L-BFGS takes 5 to 50 iterations to reach the default tol.
    expected_lbfgs_iterations: float = 20
    # Coordinate descent takes up to about 15 iterations, unless X is ill-conditioned.
    coordinate_iterations: int = 25
    # SDCA runs first only where Newton's method costs more than this many epochs.
    sdca_cost_threshold: float = 150
    # Without a dense Hessian, a reduced problem is tried after the first number of
    # epochs, and matrix-free Newton takes over after the second.
    epochs_before_reduction: int = 60
    epochs_before_matrix_free: int = 1500
    # An exact Hessian solves least squares; a sampled one needs about this many passes,
    # and these passes and cycles for each further point of a path.
    sampled_least_squares_passes: float = 10
    path_point_passes: float = 0.6
    path_point_cycles: float = 3e5
    # About the latency of a data pass on a cluster: 15 ms.
    remote_pass_cycles: float = 5e7
    # Below this cost of an iteration, SDCA's setup outweighs what it could save.
    min_sdca_iteration_cycles: float = 2e6
    # An iteration this cheap costs less than the call, so "auto" solves to rounding.
    negligible_iteration_cycles: float = 5e4
    # Double-double arithmetic is not worth its cost for a smaller relative gap.
    min_extended_gap: float = 1e-10
    # Below this fraction of the null model's, squared residuals have lost four digits
    # to cancellation, so a run to rounding ends in double-double arithmetic.
    min_relative_residual_square: float = 1e-4
    # A clipping range that moved the optimum grows by this multiple on each side.
    clip_growth: float = 30


DEFAULTS = SolverOptions()
