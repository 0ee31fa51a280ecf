"""Weighted means and quantiles over an estimator's rows, in memory or on Dask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastsgd._data.matrix import as_design_matrix
from fastsgd._util.validation import Array
from fastsgd.estimators._problems import Problems
from fastsgd.estimators._targets import Rows, Targets

type RowSum = Callable[[Rows], Any]  # Returns a weighted sum over the rows.

# A quantile takes one pass for each 13-bit digit of a float64.
DIGIT_BITS = 13
DIGIT_SHIFTS = (52, 39, 26, 13, 0)
DIGIT_COUNT = 2**DIGIT_BITS
SIGN_BIT = np.uint64(2**63)
# Lowers the level, so that rounding in a sum of weights does not decide between the
# two middle values of an even number of rows.
LEVEL_MARGIN = 1e-10


class RowStatistics:
    """Statistics under the objective's weights: sample weight times class weight."""

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self._score_count = problems.targets.count_scores(problems.options.loss)
        self._class_weights: Array | None = None
        classes, class_weight = problems.targets.classes, problems.options.class_weight
        if classes is not None and class_weight is not None:
            frequencies = self.compute_mean(_sum_class_weights)
            one_row_per_class = Targets(np.arange(len(classes)), classes)
            factors = one_row_per_class.compute_class_weights(frequencies, class_weight)
            self._class_weights = factors / (factors @ frequencies)

    def compute_mean(self, row_sum: RowSum, test: Any = None) -> Any:
        """Evaluate `row_sum` with weights that sum to 1 over all the rows.

        Over the rows of fold `test`, they sum to 1 before class weights are applied.
        """
        function = partial(_apply_weights, row_sum, self._class_weights)
        return self.problems.average_rows(function, test)

    def compute_blockwise_mean(self, row_sum: RowSum) -> Any:
        """Like `compute_mean`, on blocks of rows of bounded size."""
        return self.compute_mean(partial(_sum_blocks, row_sum, self._score_count))

    def compute_target_quantiles(self, level: float) -> Array:
        """Return each regression target's weighted quantile."""
        return self._select_quantiles(level, None)

    def compute_target_scales(self) -> Array:
        """Return each regression target's median absolute deviation, or 1 if it is 0.

        Deviations are from the median, or from 0 without an intercept. Those that are
        0 are excluded, so that a target with mostly one value still has a scale.
        """
        centers = np.zeros(self._score_count)
        if self.problems.options.fit_intercept:
            centers = self.compute_target_quantiles(0.5)
        scales = self._select_quantiles(0.5, centers)
        return np.where(scales > 0, scales, 1.0)

    def _select_quantiles(self, level: float, centers: Array | None) -> Array:
        """Radix selection: exact for any partitioning, and it gathers no rows."""
        keys = np.zeros(self._score_count, np.uint64)
        remaining = np.zeros(self._score_count)
        for shift in DIGIT_SHIFTS:
            histograms = self.compute_mean(partial(_count_digits, centers, keys, shift))
            digits = np.zeros_like(keys)
            for j, cumulative in enumerate(histograms.cumsum(axis=1)):
                if shift == DIGIT_SHIFTS[0]:
                    remaining[j] = level * (1 - LEVEL_MARGIN) * cumulative[-1]
                digit = cumulative.searchsorted(min(remaining[j], cumulative[-1]))
                remaining[j] -= cumulative[digit - 1] if digit else 0.0
                digits[j] = digit
            keys = keys << DIGIT_BITS | digits
        return _decode_keys(keys)  # NaN for a target with no value to select.


def _apply_weights(row_sum: RowSum, class_weights: Array | None, rows: Rows) -> Any:
    X, targets, weights = rows
    weights = np.ones(X.shape[0]) if weights is None else weights / weights.max()
    weights /= weights.sum()
    if class_weights is not None:
        weights *= class_weights[targets.values]
    return row_sum(Rows(X, targets, weights))


def _sum_blocks(row_sum: RowSum, score_count: int, rows: Rows) -> Any:
    matrix, total = as_design_matrix(rows.X, 1), 0.0
    for start, stop in matrix.get_row_blocks(score_count):
        matrix.check_finite(start, stop)  # No risk has checked Dask partitions yet.
        total += row_sum(rows.select_rows(slice(start, stop)))
    return total


def _sum_class_weights(rows: Rows) -> Any:
    return rows.targets.sum_by_class(rows.weights)


def _count_digits(
    centers: Array | None, prefixes: NDArray[np.uint64], shift: int, rows: Rows
) -> Array:
    """Return each target's weight per digit, among the keys that have its prefix."""
    histograms = np.empty((len(prefixes), DIGIT_COUNT))
    for j, values in enumerate(rows.get_target_matrix().T):
        if centers is not None:
            values = np.abs(values - centers[j])
        keys = _encode_keys(values) >> shift
        is_selected = keys >> DIGIT_BITS == prefixes[j]
        if centers is not None:
            is_selected &= values > 0
        digits = (keys[is_selected] % DIGIT_COUNT).astype(np.intp)
        histograms[j] = np.bincount(digits, rows.weights[is_selected], DIGIT_COUNT)
    return histograms


def _encode_keys(values: Array) -> NDArray[np.uint64]:
    """Map floats to unsigned integers in the same order."""
    bits = values.view(np.uint64)
    return np.where(bits >= SIGN_BIT, ~bits, bits | SIGN_BIT)


def _decode_keys(keys: NDArray[np.uint64]) -> Array:
    return np.where(keys >= SIGN_BIT, keys ^ SIGN_BIT, ~keys).view(np.float64)
