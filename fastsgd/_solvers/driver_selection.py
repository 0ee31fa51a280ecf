"""Decide whether working sets and interpolation are worth their overhead."""

from fastsgd._solvers.costs import CostModel
from fastsgd._solvers.driver import SolverDriver, Strengths
from fastsgd._solvers.interpolation import InterpolatingDriver, can_interpolate
from fastsgd._solvers.options import SolverOptions
from fastsgd._solvers.screening import MIN_NEW_COLUMNS, has_sparse_solution
from fastsgd._solvers.selection import compute_coordinate_budget
from fastsgd.constraints import ConvexSet
from fastsgd.risk import EmpiricalRisk

# A round's setup costs about as much as a Newton iteration of this many cycles.
MIN_ITERATION_CYCLES = 1e6
# Working sets take about this many data passes more than Newton's method for one fit.
EXTRA_PASSES = 4
# With a shorter data pass, solving a point takes no longer than interpolating it.
MIN_INTERPOLATED_CYCLES = 1e5
# What each column costs in an iteration on the whole problem, beside the data pass.
COLUMN_CYCLES = 15
# From about this size on, copying the support in every round costs more than it saves.
LARGE_SUPPORT_SIZE = 1000


def create_lasso_costs(
    risk: EmpiricalRisk, constraint: ConvexSet, options: SolverOptions, l1: float
) -> CostModel:
    return CostModel(risk, 0.0, options, is_lasso=l1 > 0 and constraint.is_separable)


def selects_own_columns(costs: CostModel) -> bool:
    """Tell whether coordinate descent would solve the whole of a sparse X.

    It reads only candidate columns, so a working set saves only on its data passes.
    """
    return (
        costs.risk.dataset.is_sparse
        and COLUMN_CYCLES * costs.risk.shape[-1] < costs.pass_cycles
        and compute_coordinate_budget(costs) > 0
    )


def _may_have_large_support(costs: CostModel, l2: float) -> bool:
    """Tell whether coordinate descent should copy the support of a wide dense X itself.

    A working set would be a second copy. Only l2 allows more columns than rows.
    """
    dataset = costs.risk.dataset
    return (
        not (dataset.is_sparse or dataset.is_mapped or costs.has_dense_hessian)
        and (l2 > 0 or costs.risk.n_rows >= LARGE_SUPPORT_SIZE)
        and compute_coordinate_budget(costs) > 0
    )


def select_driver(
    risk: EmpiricalRisk, constraint: ConvexSet, options: SolverOptions, is_reduced: bool
) -> type[SolverDriver | InterpolatingDriver]:
    if not can_interpolate(risk, constraint, options):
        return SolverDriver
    # An interpolated point also spares a working set's check.
    costs = CostModel(risk, 0.0, options)
    is_cheap = costs.can_solve_directly or costs.pass_cycles < MIN_INTERPOLATED_CYCLES
    return SolverDriver if is_cheap and not is_reduced else InterpolatingDriver


def prefers_working_sets(
    risk: EmpiricalRisk,
    constraint: ConvexSet,
    options: SolverOptions,
    strengths: Strengths,
) -> bool:
    if risk.shape[-1] < 4 * MIN_NEW_COLUMNS or not has_sparse_solution(
        constraint, *strengths
    ):
        return False
    if not (risk.loss.curvature or risk.dataset.supports_random_access):
        return False  # Its dual point would have to move between two collections.
    costs = create_lasso_costs(risk, constraint, options, strengths[1])
    if options.fit_count == 1 and (
        selects_own_columns(costs) or _may_have_large_support(costs, strengths[0])
    ):
        return False
    if not costs.has_dense_hessian:
        return True
    is_remote = not risk.dataset.supports_random_access
    if is_remote and costs.iteration_cycles < options.remote_pass_cycles:
        return False  # Each copy costs several rounds.
    return not costs.can_solve_directly and costs.iteration_cycles > max(
        MIN_ITERATION_CYCLES, EXTRA_PASSES * costs.pass_cycles / options.fit_count
    )
