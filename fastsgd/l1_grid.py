"""The values of l1 for a regularisation path.

The null model has every penalised coefficient at 0, and the others at their optimum.
By the KKT conditions it is optimal once l1 reaches the dual norm of its loss gradient.
l2 has no effect on that threshold, since its gradient is 0 at the null model.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from fastsgd._solvers.kkt_check import find_used_columns
from fastsgd._solvers.problem import create_problem
from fastsgd._util.memory import check_memory_limit
from fastsgd._util.validation import Array, check_count, check_fraction, format_argument
from fastsgd.certified import path
from fastsgd.constraints import UNCONSTRAINED, Box
from fastsgd.penalties import Penalty
from fastsgd.risk import EmpiricalRisk

__all__ = ["make_l1_grid"]

# glmnet's defaults. With more columns than rows, a smaller l1 interpolates y.
WIDE_MIN_RATIO, TALL_MIN_RATIO = 1e-2, 1e-4
# The gradient's error is the square root of the null model's relative gap.
NULL_MODEL_TOL = 1e-15
# The threshold is raised by this fraction, which exceeds that error.
SMOOTH_MARGIN = 1e-6
# The same for a nonsmooth loss, where each halving of the margin costs one more fit.
NONSMOOTH_MARGIN = 1e-3
# At that margin from the threshold, the objective decreases by about its square.
SEARCH_TOL = 1e-9
# A smaller relative decrease of the objective may be rounding error.
MIN_RELATIVE_DECREASE = 1e-12
# Few coefficients are non-zero within this factor of the threshold, so fits are cheap.
SEARCH_STEP = 4.0
# A threshold below this fraction of a subgradient's dual norm counts as 0.
MIN_THRESHOLD_RATIO = 1e-6


def make_l1_grid(
    risk: EmpiricalRisk, count: int = 100, min_ratio: float | None = None
) -> Array:
    """Return descending, geometrically spaced values of l1 for `path`.

    The first is the smallest l1 at which every penalised coefficient is 0, without a
    constraint. It follows `penalty_weight` and `penalty_groups`, and does not depend
    on the risk's own l1 and l2. A smooth loss takes one read of X, and a fit of any
    unpenalised columns. A nonsmooth loss takes a few sparse fits, and its first value
    may be 0.1% too large.

    Parameters
    ----------
    risk : EmpiricalRisk
    count : int
        The number of values.
    min_ratio : float, optional
        The last value over the first, between 0 and 1. By default 0.01 if X has more
        columns than rows, and otherwise 1e-4.

    Returns
    -------
    ndarray of shape (count,)
    """
    if not isinstance(risk, EmpiricalRisk):
        raise TypeError(
            f"{format_argument('risk', risk)} has no l1 path; pass EmpiricalRisk(X, y)."
        )
    count = check_count("count", count)
    check_memory_limit((count,))
    if min_ratio is None:
        min_ratio = WIDE_MIN_RATIO if risk.n_rows < risk.shape[-1] else TALL_MIN_RATIO
    min_ratio = check_fraction("min_ratio", min_ratio)
    if risk.penalty.weights is not None and not risk.penalty.weights.any():
        raise ValueError(
            "penalty_weight is 0 for every coefficient, so l1 has no effect; pass a "
            "positive weight for at least one."
        )
    max_l1 = compute_max_l1(risk)
    if not max_l1:
        raise ValueError(
            f"With loss={risk.loss.name!r}, every penalised coefficient is 0 for any "
            "l1, since no column of X reduces the loss; check that X and y vary, or "
            "pass another loss."
        )
    return max_l1 * np.geomspace(1.0, min_ratio, count)


def compute_max_l1(risk: EmpiricalRisk) -> float:
    """Return the smallest l1 at which the null model is optimal, plus a margin."""
    targets = risk.dataset.target_summary
    if risk.fit_intercept and targets.minimum == targets.maximum:
        return 0.0
    penalty = risk.penalty._replace(l2=0.0, l1=1.0)
    risk = EmpiricalRisk.from_dataset(risk.dataset, penalty, risk.fit_intercept)
    is_free = np.broadcast_to(penalty.find_unpenalized(), risk.shape)
    summary = risk.dataset.summarize(risk.fit_intercept)
    x, intercept = _fit_null_model(risk, is_free, summary.target_mean)

    create_executor = partial(risk.dataset.create_pass_executor, 0, None, 1)
    problem, _ = create_problem(risk, summary, UNCONSTRAINED, create_executor)
    problem.set_target_range(-math.inf, math.inf)
    gradient = problem.compute_gradient(x, np.atleast_1d(intercept))
    scores = penalty.compute_kkt_scores(-gradient, UNCONSTRAINED)
    dual_norm = float(scores[~is_free].max(initial=0.0))
    if risk.loss.curvature is None:
        return _search_max_l1(risk, risk.compute_objective(x, intercept), dual_norm)
    return (1 + SMOOTH_MARGIN) * dual_norm


def _fit_null_model(risk: EmpiricalRisk, is_free: Any, mean: Any) -> tuple[Array, Any]:
    dataset, x = risk.dataset, np.zeros(risk.shape)
    if not is_free.any():
        if not risk.fit_intercept:
            return x, np.zeros(risk.shape[:-1])
        if not risk.loss.needs_intercept_search:
            return x, risk.loss.compute_null_intercept(mean, dataset.target_summary)
    columns = find_used_columns(is_free)
    if not len(columns):  # A risk needs one column, which the box fixes at 0.
        columns = np.zeros(1, np.intp)
    bounds = np.where(is_free[..., columns], math.inf, 0.0)
    reduced = EmpiricalRisk.from_dataset(
        dataset.select_columns(columns), Penalty(), risk.fit_intercept
    )
    box = None if bounds.all() else Box(-bounds, bounds)
    (result,) = path(
        reduced, box, tol=NULL_MODEL_TOL, n_jobs=dataset.n_jobs, warn=False
    )
    x[..., columns] = result.x
    return x, result.intercept


def _search_max_l1(risk: EmpiricalRisk, null_loss: float, estimate: float) -> float:
    """Dinkelbach's method for a nonsmooth loss, whose subgradient is not unique.

    The threshold is the maximum over w of (null loss - loss(w)) / norm(w), where the
    norm is the penalty at l1 = 1. A fit below the threshold raises the lower bound.
    """
    l1, lower_bound = (1 - NONSMOOTH_MARGIN) * estimate, 0.0
    while lower_bound or l1 > MIN_THRESHOLD_RATIO * estimate:
        (result,) = path(
            risk, l1=[l1], tol=SEARCH_TOL, n_jobs=risk.dataset.n_jobs, warn=False
        )
        assert result.objective is not None
        decrease, norm = (
            null_loss - result.objective,
            risk.penalty.compute_value(result.x),
        )
        if norm and decrease > MIN_RELATIVE_DECREASE * null_loss:
            lower_bound = l1 + decrease / norm
            l1 = (1 + NONSMOOTH_MARGIN) * lower_bound
        elif lower_bound:
            return l1
        else:
            l1 /= SEARCH_STEP
    return 0.0
