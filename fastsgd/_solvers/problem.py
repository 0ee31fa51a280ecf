"""Describe a risk and a set to the certified solvers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastsgd._core.layout import Layout
from fastsgd._core.solver.line_search import search_null_intercept
from fastsgd._core.solver.penalty import ConstraintKind, Penalty
from fastsgd._core.solver.problem import Problem
from fastsgd._data.dataset import DatasetSummary
from fastsgd._util.memory import check_memory_limit
from fastsgd._util.validation import Array, format_argument
from fastsgd.constraints import Ball, Box, ConvexSet, L1Ball, Simplex
from fastsgd.losses import Loss, Quantile
from fastsgd.risk import EmpiricalRisk

# Under a loss with linear tails, targets further than this many median deviations from
# the median are clipped at first. That leaves the optimum where it is, and keeps them
# from inflating the objective, by which progress is judged.
CLIP_DEVIATIONS = 1e3
# A null intercept beyond this multiple of the range of y is subtracted from y, since
# scores so far from 0 would round the residuals.
MAX_INTERCEPT_RATIO = 100
# Squares beyond these limits, summed over many rows, leave the range of a double.
MIN_TARGET, MAX_SQUARED_NORM = 1e-150, 1e290
# The loss of a class or count model whose intercept stands for an infinite one.
NEGLIGIBLE_LOSS = 1e-25
# The relative error of a score: about ten roundings.
SCORE_ERROR = 2e-15

# Maps the constant to subtract from y to the compiled `PassExecutor`.
type ExecutorFactory = Callable[[float], Any]


def create_problem(
    risk: EmpiricalRisk,
    summary: DatasetSummary,
    constraint: ConvexSet,
    create_executor: ExecutorFactory,
) -> tuple[Any, tuple[float, float] | None]:
    """Return the problem, and the range that its targets are clipped to, if any."""
    check_memory_limit(risk.shape, 8)
    targets, is_real = risk.dataset.target_summary, risk.loss.targets == "real"
    if is_real and 0 < max(-targets.minimum, targets.maximum) < MIN_TARGET:
        raise ValueError("The squares of the values in y underflow; rescale y.")
    if not summary.max_squared_row_norm < MAX_SQUARED_NORM:
        raise ValueError("The squares of the values in X overflow; rescale X.")
    intercept, frequencies = _compute_null_model(risk, summary.target_mean)
    lower, upper = _find_clip_limits(risk, summary)
    target_shift, target_range = 0.0, upper - lower
    if is_real and risk.fit_intercept:
        intercept = min(max(intercept, lower), upper)
    if is_real and abs(intercept) > MAX_INTERCEPT_RATIO * target_range:
        target_shift, intercept = intercept, 0.0
    problem = _assemble_problem(
        risk, constraint, create_executor, risk.loss, target_shift, intercept
    )
    clip_range = None
    if (lower, upper) != (targets.minimum, targets.maximum):
        clip_range = lower - target_shift, upper - target_shift
        problem.set_target_range(*clip_range)
    if summary.column_medians is not None:
        _set_shift(problem, summary, risk.dataset.is_sparse)
    problem.set_null_model(intercept, frequencies)
    needs_search = risk.fit_intercept and risk.loss.needs_intercept_search
    if needs_search and target_range and risk.dataset.supports_random_access:
        search_null_intercept(problem, lower - target_shift, upper - target_shift)
    return problem, clip_range


def create_finite_start_problem(
    risk: EmpiricalRisk, constraint: ConvexSet, create_executor: ExecutorFactory
) -> Any:
    """Return a problem whose optimum keeps the scores out of the overflowing tail."""
    # One score beyond the null intercept costs more than all the others can gain.
    tail_mass, targets = 1e-3 / risk.n_rows, risk.dataset.target_summary
    loss = Quantile(tail_mass if risk.loss.overflow_sign > 0 else 1 - tail_mass)
    target = risk.loss.compute_null_intercept(targets.mean, targets)
    problem = _assemble_problem(risk, constraint, create_executor, loss, 0.0, 0.0)
    problem.set_target_range(target, target)
    problem.set_null_model(0.0, None)
    return problem


def _assemble_problem(
    risk: EmpiricalRisk,
    constraint: ConvexSet,
    create_executor: ExecutorFactory,
    loss: Loss,
    target_shift: float,
    intercept: Any,
) -> Any:
    dataset = risk.dataset
    layout = Layout(risk.shape[-1], dataset.score_count, dataset.is_sparse)
    return Problem(
        create_executor(target_shift),
        loss,
        risk.n_rows,
        dataset.row_size,
        target_shift,
        layout,
        _compile_penalty(risk, constraint, layout),
        risk.fit_intercept,
        dataset.machine_epsilon,
        _compute_zero_loss(loss, target_shift + intercept),
    )


def _find_clip_limits(
    risk: EmpiricalRisk, summary: DatasetSummary
) -> tuple[float, float]:
    targets, loss = risk.dataset.target_summary, risk.loss
    if loss.linear_tail_start is None:
        return targets.minimum, targets.maximum
    sample = np.sort(summary.target_sample)
    median = float(sample[len(sample) // 2])
    deviations = np.sort(np.abs(sample[sample != median] - median))
    if not len(deviations):
        return targets.minimum, targets.maximum
    distance = CLIP_DEVIATIONS * float(deviations[(len(deviations) - 1) // 2])
    distance += 2 * loss.linear_tail_start
    lower, upper = median - distance, median + distance
    return max(targets.minimum, lower), min(targets.maximum, upper)


def _compute_zero_loss(loss: Loss, intercept: Any) -> float:
    """Return the loss that rounding this intercept can leave at a perfect fit."""
    if loss.targets != "real":
        return NEGLIGIBLE_LOSS
    error = SCORE_ERROR * abs(float(intercept))
    return error if loss.curvature is None else error * error


def _compile_penalty(risk: EmpiricalRisk, constraint: ConvexSet, layout: Any) -> Any:
    bounds: tuple[Any, Any] = -math.inf, math.inf
    kind, bound, center = ConstraintKind.NO_CONSTRAINT, 0.0, None
    if isinstance(constraint, Box | Simplex):
        bounds = constraint.lower, constraint.upper
    if isinstance(constraint, Simplex):
        kind, bound = ConstraintKind.SIMPLEX, constraint.total
    elif isinstance(constraint, Ball):
        kind, bound = ConstraintKind.BALL, constraint.radius
        center = constraint.nonzero_center
    elif isinstance(constraint, L1Ball):
        kind, bound = ConstraintKind.L1_BALL, constraint.radius
    elif not constraint.is_separable:
        raise TypeError(
            f"{format_argument('constraint', vars(constraint)['constraint'])} has no "
            "certificate; pass a Box, Ball, L1Ball or Simplex, or call sgd."
        )
    penalty = Penalty(layout, *bounds, kind, bound, center)
    if risk.penalty.weights is not None:
        penalty.set_weights(layout, risk.penalty.weights)
    if risk.penalty.groups is not None:
        _check_group_constraint(risk, constraint, bounds)
        penalty.set_groups(layout, *risk.penalty.create_group_table())
    return penalty


def _check_group_constraint(
    risk: EmpiricalRisk, constraint: ConvexSet, bounds: tuple[Any, Any]
) -> None:
    """Raise ValueError unless the conjugate of each group's term has a closed form."""
    if isinstance(constraint, L1Ball | Simplex):
        raise ValueError(
            f"penalty_groups has no certificate with constraint={constraint!r}; omit "
            "penalty_groups, or pass a Ball or a Box whose bounds are 0 or infinite."
        )
    for bound in bounds:
        is_conic = np.isinf(bound) | (bound == 0)
        if is_conic.all():
            continue
        for index in np.argwhere(risk.penalty.find_grouped() & ~is_conic)[:1]:
            labels = risk.column_labels or range(risk.shape[-1])
            value = np.broadcast_to(bound, risk.shape)[*index]
            raise ValueError(
                f"penalty_groups has no certificate with the bound {value:g} on column "
                f"{labels[index[-1]]!r}; pass bounds of 0 or infinity for the members "
                "of a group, or give this coefficient a group of its own."
            )


def _set_shift(problem: Any, summary: DatasetSummary, is_sparse: bool) -> None:
    """Subtract a typical value from each column that every row stores."""
    assert summary.column_medians is not None
    problem.set_shift(summary.column_medians)
    if is_sparse:
        is_always_stored = problem.get_column_moments()[2] >= summary.weighted_row_count
        if summary.column_medians[~is_always_stored].any():
            shift = summary.column_medians * is_always_stored
            problem.set_shift(shift if shift.any() else None)


def _compute_null_model(risk: EmpiricalRisk, mean: Any) -> tuple[Any, Array | None]:
    """Return the null intercept, or an initial guess, and the class frequencies."""
    k, y = risk.dataset.score_count, risk.dataset.target_summary
    if not risk.fit_intercept:
        return np.zeros(k) if k > 1 else 0.0, None
    if k > 1:
        return risk.loss.compute_null_intercept(mean, y), mean
    mean = min(max(mean, y.minimum), y.maximum)
    return risk.loss.compute_null_intercept(mean, y), None
