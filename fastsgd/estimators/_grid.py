"""The initial candidates for `alpha`, from the scales of X and y.

Every quantity here carries the units of X and y, so rescaling either one rescales the
grid and leaves the fitted predictions unchanged.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastsgd._util.validation import Array
from fastsgd.estimators._options import DEFAULT_L1_RATIO, EstimatorOptions
from fastsgd.estimators._problems import Problems
from fastsgd.estimators._statistics import RowStatistics
from fastsgd.estimators._targets import Rows
from fastsgd.l1_grid import compute_max_l1
from fastsgd.losses import Loss

# The weakest l2, relative to the Hessian's trace, and the weakest l1, relative to the
# largest possible gradient entry. They do not depend on the number of rows, so that
# weights give the same grid as repeated rows.
MIN_L2_TRACE_RATIO = 1e-7
MIN_L1_GRADIENT_RATIO = 1e-5
# With more columns than rows, a weak l1 interpolates, and beyond this many columns that
# is slow to solve. The grid then ends at a fraction of the gradient's standard error:
# a smaller one for regression, whose noise may be far below the scale of y.
MIN_WIDE_COLUMN_COUNT = 1000
WIDE_CLASSIFIER_L1_RATIO, WIDE_REGRESSOR_L1_RATIO = 0.5, 0.03
# The strongest l2 is this multiple of the Hessian's trace, so it shrinks every
# direction by a factor of more than 10.
MAX_L2_TRACE_RATIO = 10.0
# The l1 range spans at least a decade, also if the gradient is 0.
MIN_L1_RANGE_RATIO = 10
# alphas="auto". The best l1 follows the noise's size and the best l2 its square, so l1
# needs twice the resolution.
L2_ALPHAS_PER_DECADE, L1_ALPHAS_PER_DECADE = 2, 4
# These bound the resolution of a narrow range, and the cost of a wide one.
MIN_AUTO_COUNT, MAX_AUTO_COUNT = 10, 50
# A column whose zeros have less weight than this is centred before it is squared.
MIN_ZERO_WEIGHT = 1e-9
# A variance below this fraction of the mean square is rounding error.
MIN_RELATIVE_VARIANCE = 1e-12
# A column's scale is at most this multiple of its nonzero entries' geometric mean,
# which an outlier hardly moves. The standard deviation of a normal column is 1.9 times.
MAX_SCALE_TO_GEOMETRIC_MEAN = 10.0


class PenaltyScales(NamedTuple):
    l2_range: tuple[float, float]  # From negligible to dominant.
    l1_range: tuple[float, float]
    coefficient_scale: float  # Moves the score by its scale along a typical column.

    @property
    def l1_ratio(self) -> float:
        """The ratio that is DEFAULT_L1_RATIO for coefficients of unit scale."""
        l1_weight = DEFAULT_L1_RATIO * self.coefficient_scale
        return l1_weight / (l1_weight + 1 - DEFAULT_L1_RATIO)

    def make_grid(self, l2_ratio: float, l1_ratio: float, count: int | None) -> Array:
        """Return ascending alphas for penalties of (alpha·l2_ratio, alpha·l1_ratio)."""
        terms = (self.l2_range, l2_ratio), (self.l1_range, l1_ratio)
        # Both terms are negligible at `low`, and one of them dominates at `high`.
        min_alpha = min(bounds[0] / ratio for bounds, ratio in terms if ratio)
        max_alpha = min(bounds[1] / ratio for bounds, ratio in terms if ratio)
        if not 0 < min_alpha < max_alpha < math.inf:
            raise ValueError(
                f"X and y give an alpha grid from {min_alpha:g} to {max_alpha:g}, "
                "outside the range of float64; rescale them, or pass other alphas."
            )
        if count is None:
            decades = math.log10(max_alpha) - math.log10(min_alpha)
            per_decade = L1_ALPHAS_PER_DECADE if l1_ratio else L2_ALPHAS_PER_DECADE
            count = 1 + round(per_decade * decades)
            count = min(max(count, MIN_AUTO_COUNT), MAX_AUTO_COUNT)
        return np.geomspace(min_alpha, max_alpha, count)


@np.errstate(over="ignore", invalid="ignore")  # `make_grid` rejects the result.
def compute_penalty_scales(statistics: RowStatistics) -> PenaltyScales:
    """Measure the loss's gradient and curvature at the model with no coefficients."""
    problems = statistics.problems
    loss, fit_intercept = problems.options.loss, problems.options.fit_intercept
    compute_mean = statistics.compute_blockwise_mean
    column_means, densities, log_means = compute_mean(_sum_columns)
    shifts = np.where(
        fit_intercept & (densities > 1 - MIN_ZERO_WEIGHT), column_means, 0
    )
    centers = _compute_null_predictions(statistics)
    moments = compute_mean(partial(_sum_column_moments, loss, centers, shifts))
    derivative_means, derivative_squares = compute_mean(
        partial(_sum_derivative_moments, loss, centers)
    )
    means, squares, gradients = moments[0], moments[1], moments[2:]
    variances = squares
    if fit_intercept:
        variances = squares - means**2
        gradients = gradients - np.outer(derivative_means, means)
    is_varying = variances > MIN_RELATIVE_VARIANCE * squares
    min_weights, max_weights = _get_column_weights(problems.options)
    is_used = is_varying & (max_weights > 0)
    variances, densities = variances[is_used], densities[is_used]
    min_weights, max_weights = min_weights[is_used], max_weights[is_used]
    geometric_means = np.exp(log_means[is_used] / densities)
    if not is_used.any():  # No alpha has any effect.
        variances = densities = geometric_means = np.ones(1)
        min_weights = max_weights = np.ones(1)
    # Dividing by the density keeps a rare indicator from counting as a small unit.
    unit_squares = np.minimum(
        variances / densities, (MAX_SCALE_TO_GEOMETRIC_MEAN * geometric_means) ** 2
    )

    derivative_scales = np.sqrt(derivative_squares)
    # A constant target needs no coefficient, and must not extend the range.
    derivative_scales[derivative_scales == 0] = derivative_scales.max() or 1.0
    score_scales = _compute_score_scales(statistics, centers, derivative_scales)
    curvatures = derivative_scales / score_scales

    # The trace of the covariance if every column were in the smallest column's units.
    # A weight p acts like dividing the column by √p for l2, and by p for l1.
    min_trace = (unit_squares / max_weights).min() * densities.sum()
    min_l2 = MIN_L2_TRACE_RATIO * curvatures.min() * min_trace
    max_l2 = MAX_L2_TRACE_RATIO * curvatures.max() * (variances / min_weights).sum()
    min_column_scale = (np.sqrt(unit_squares * densities.mean()) / max_weights).min()
    gradient_ratio = _get_min_gradient_ratio(problems, len(variances))
    min_l1 = gradient_ratio * derivative_scales.min() * min_column_scale
    # Every coefficient is 0 from the largest gradient entry on.
    max_l1 = np.abs(gradients[:, is_used]).max(initial=0.0)
    if problems.options.penalty_ratios[1] and not problems.options.penalty.is_uniform:
        indices = range(problems.model_count)
        max_l1 = max(compute_max_l1(problems.create_risk(i, None)) for i in indices)
    max_l1 = max(max_l1, MIN_L1_RANGE_RATIO * min_l1)
    return PenaltyScales(
        (float(min_l2), float(max_l2)),
        (float(min_l1), float(max_l1)),
        float(np.median(score_scales) / np.sqrt(np.median(unit_squares * densities))),
    )


def _get_column_weights(options: EstimatorOptions) -> tuple[Array, Array]:
    """Return each column's smallest positive and largest penalty_weight."""
    weights = options.penalty.weights
    weights = np.atleast_2d(
        np.ones(options.column_count) if weights is None else weights
    )
    return weights.min(axis=0, where=weights > 0, initial=np.inf), weights.max(axis=0)


def _get_min_gradient_ratio(problems: Problems, column_count: int) -> float:
    if column_count <= max(problems.row_count, MIN_WIDE_COLUMN_COUNT):
        return MIN_L1_GRADIENT_RATIO
    is_regression = problems.targets.classes is None
    ratio = WIDE_REGRESSOR_L1_RATIO if is_regression else WIDE_CLASSIFIER_L1_RATIO
    return ratio / math.sqrt(problems.row_count)


def _compute_null_predictions(statistics: RowStatistics) -> Array:
    """Return, or estimate, each score's best constant prediction of its target."""
    options, targets = statistics.problems.options, statistics.problems.targets
    loss = options.loss
    if not options.fit_intercept:  # The predictions of a score of 0.
        return loss.apply_inverse_link(np.zeros(targets.count_scores(loss)))
    if targets.classes is None and loss.linear_tail_start is not None:
        return statistics.compute_target_quantiles(loss.quantile_level or 0.5)
    means: Array = statistics.compute_blockwise_mean(partial(_sum_targets, loss))
    return means


def _compute_score_scales(
    statistics: RowStatistics, centers: Array, derivative_scales: Array
) -> Any:
    """Return the change in each score that fitting its target takes."""
    loss = statistics.problems.options.loss
    if statistics.problems.targets.classes is not None:
        return np.ones_like(centers)
    if loss.linear_tail_start is not None:
        return statistics.compute_target_scales()
    curvatures = loss.estimate_curvature(centers)
    return derivative_scales / np.where(curvatures > 0, curvatures, derivative_scales)


def _encode_targets(loss: Loss, rows: Rows) -> Any:
    """Return (n, k) targets: numbers, indicators for a logistic loss, or else signs."""
    targets = rows.targets
    if targets.classes is None:
        return rows.get_target_matrix()
    labels = np.arange(len(targets.classes))[-targets.count_scores(loss) :]
    return np.where(targets.values[:, None] == labels, 1.0, loss.negative_target)


def _sum_targets(loss: Loss, rows: Rows) -> Any:
    return rows.weights @ _encode_targets(loss, rows)


def _sum_derivative_moments(loss: Loss, centers: Array, rows: Rows) -> Array:
    derivatives = loss.estimate_derivatives(centers, _encode_targets(loss, rows))
    return np.array([rows.weights @ derivatives, rows.weights @ derivatives**2])


def _sum_columns(rows: Rows) -> Array:
    """Return the sums of the entries, of x != 0 and of log|x| there, as rows."""
    X, _, weights = rows
    block = X.astype(np.float64)
    values, sums = block.data if sparse.issparse(X) else block, block.T @ weights
    is_zero = values == 0
    np.abs(values, out=values)
    values[is_zero] = 1.0  # A masked logarithm is several times slower.
    np.log(values, out=values)
    log_sums = block.T @ weights
    values[...] = ~is_zero
    return np.array([sums, block.T @ weights, log_sums])


def _sum_column_moments(loss: Loss, centers: Array, shifts: Array, rows: Rows) -> Array:
    """Return the shifted columns' sums, sums of squares, and k gradients, as rows."""
    X, _, weights = rows
    X = X.astype(np.float64)
    values = X.data if sparse.issparse(X) else X
    # Only fully stored columns have a shift.
    values -= shifts[X.indices] if sparse.issparse(X) else shifts
    derivatives = loss.estimate_derivatives(centers, _encode_targets(loss, rows))
    gradients = X.T @ (weights[:, None] * derivatives)
    sums = X.T @ weights
    values *= values
    return np.vstack([sums, X.T @ weights, gradients.T])
