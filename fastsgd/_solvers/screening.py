"""Choose the columns of a working set, from their predicted KKT scores.

A column's score is the smallest l1 at which its coefficients may stay 0.

Tibshirani et al., "Strong rules for discarding predictors in lasso-type problems",
Journal of the Royal Statistical Society B 74(2), 2012.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastsgd._util.validation import Array
from fastsgd.constraints import Box, ConvexSet, L1Ball, Simplex
from fastsgd.penalties import Penalty
from fastsgd.risk import EmpiricalRisk

type Indices = NDArray[np.int64]

# Beyond the support, a working set has at most this many columns, plus a fraction of
# the support. A larger one fails less often, but its Hessian costs its size squared.
NEW_COLUMNS, NEW_FRACTION = 120, 0.6
# Coordinate descent on sparse columns pays little for those that stay 0.
SPARSE_NEW_FRACTION = 2.0
# It omits the columns whose predicted score is below this fraction of l1, except
# the MIN_NEW_COLUMNS highest of them.
SCORE_FRACTION, MIN_NEW_COLUMNS = 0.75, 12
# It is kept for another batch if it has the columns above this fraction.
REUSE_SCORE_FRACTION = 0.95
# A gradient is extrapolated by at most this multiple of its last change. The distance
# is halved while too many columns would enter.
MAX_EXTRAPOLATION, MAX_HALVINGS = 3.0, 4
# A copy of more than this fraction of the columns saves too little.
MAX_COLUMN_FRACTION = 0.75
# A copy may always have this many entries, and beyond that a fraction of an X that is
# in memory.
MIN_COPY_LIMIT, MAX_COPY_FRACTION = 2**22, 0.45


class Observation(NamedTuple):
    """The loss's gradient over all columns, near the optimum for `l1`."""

    l1: float
    negative_gradient: Array
    scores: Array


def compute_column_scores(penalty: Penalty, v: Array, constraint: ConvexSet) -> Array:
    scores = penalty.compute_kkt_scores(v, constraint)
    return scores if scores.ndim == 1 else scores.max(axis=0)


def has_sparse_solution(constraint: ConvexSet, l2: float, l1: float) -> bool:
    """Return whether most coefficients may be 0 at the optimum."""
    if isinstance(constraint, Simplex):
        return np.ndim(constraint.upper) == 0 and np.array_equal(constraint.lower, 0)
    if not (constraint.is_separable and constraint.contains_origin):
        return isinstance(constraint, L1Ball)
    return l1 > 0 or (
        not l2
        and isinstance(constraint, Box)
        and bool(np.mean((constraint.lower == 0) | (constraint.upper == 0)) > 0.5)
    )


def select_constraint_columns(
    constraint: ConvexSet, shape: tuple[int, ...], columns: Indices
) -> ConvexSet:
    if not isinstance(constraint, Box) or not (
        np.ndim(constraint.lower) or np.ndim(constraint.upper)
    ):
        return constraint
    bounds = constraint.lower, constraint.upper
    return Box(*(np.broadcast_to(bound, shape)[..., columns] for bound in bounds))


class Screening:
    def __init__(
        self, risk: EmpiricalRisk, constraint: ConvexSet, stored_counts: Array
    ) -> None:
        dataset, self._penalty, self._constraint = (
            risk.dataset,
            risk.penalty,
            constraint,
        )
        n, d = dataset.shape
        self._entry_counts = stored_counts if dataset.is_sparse else np.full(d, n)
        fraction = 0.0 if dataset.is_mapped else MAX_COPY_FRACTION
        self._max_entries = max(MIN_COPY_LIMIT, fraction * n * dataset.row_size)
        self._min_columns, self._max_columns = 0, int(MAX_COLUMN_FRACTION * d)
        if isinstance(constraint, Simplex):
            self._min_columns = math.ceil(constraint.total / float(constraint.upper))
        self._new_fraction = SPARSE_NEW_FRACTION if dataset.is_sparse else NEW_FRACTION
        self._new_columns: float = NEW_COLUMNS
        if risk.penalty.groups is not None:  # Columns enter a group at a time.
            self._new_columns *= math.sqrt(d / (risk.penalty.groups.max() + 1))
        self._observations: Sequence[Observation] = ()
        self._earlier: Observation | None = None

    def _get_max_size(self, support_size: int) -> int:
        return support_size + int(self._new_columns + self._new_fraction * support_size)

    def limit_copy_fraction(self) -> None:
        """Apply MAX_COPY_FRACTION even to an X that is small enough to copy."""
        max_entries = MAX_COPY_FRACTION * self._entry_counts.sum()
        self._max_entries = min(self._max_entries, max_entries)

    def record_batch(self, observations: Sequence[Observation], first: int) -> None:
        """The points from index `first` on show which columns the next round needs."""
        for earlier in (*self._observations[-1:], observations[0]):
            if earlier.l1 > observations[-1].l1:
                self._earlier = earlier
        self._observations = observations[first:]

    def _predict_scores(self, l1: float, budget: int) -> Array:
        """Return the largest scores down to `l1`, as scaled to that l1.

        If more than `budget` columns would enter, look less far ahead. Those that enter
        first would otherwise rank too low.
        """
        earlier, last = self._earlier, self._observations[-1]
        if earlier is None or not (earlier.l1 > last.l1 and l1 > 0):
            return np.fmax.reduce([each.scores for each in self._observations])
        span = earlier.l1 - last.l1
        derivative = (last.negative_gradient - earlier.negative_gradient) / span
        decrease = min(max(0.0, last.l1 - l1), MAX_EXTRAPOLATION * span)
        for _ in range(MAX_HALVINGS):
            v = last.negative_gradient + decrease * derivative
            scores = compute_column_scores(self._penalty, v, self._constraint)
            scores *= l1 / (last.l1 - decrease)
            if _count_above(scores, l1) <= budget:
                break
            decrease /= 2
        for each in self._observations:
            np.fmax(scores, each.scores * (l1 / each.l1), out=scores)
        return scores

    def select_columns(
        self, kept: Indices, l1: float, current: Indices | None
    ) -> Indices | None:
        """Return `current` if it suffices, and None if a copy would be too large.

        The set has the columns `kept`, and those likely to enter above this l1.
        """
        scores = self._predict_scores(
            l1, (len(kept) + self._get_max_size(len(kept))) // 2
        )
        scores[kept] = np.inf
        kept_count = max(self._min_columns, _count_above(scores, sys.float_info.max))
        limit = self._get_max_size(kept_count)
        if not self._constraint.is_separable:  # The multiplier is not yet known.
            l1 = -math.inf
        if current is not None:
            count = _count_above(scores, REUSE_SCORE_FRACTION * l1)
            likely = _find_largest(scores, min(count, (kept_count + limit) // 2))
            if np.isin(likely, current, assume_unique=True).all():
                return current
        count = _count_above(scores, SCORE_FRACTION * l1) + MIN_NEW_COLUMNS
        count = min(count, limit)
        if (count + kept_count) // 2 > self._max_columns:
            return None
        count = min(count, self._max_columns)
        columns = self._complete_groups(_find_largest(scores, count))
        is_small = self._entry_counts[columns].sum() <= self._max_entries
        return columns if is_small and len(columns) < len(scores) else None

    def has_excess_violators(self, kept: Indices, l1: float) -> bool:
        """Return whether far more columns exceed l1 than a working set can add."""
        count = _count_above(self._observations[-1].scores, l1)
        return self._constraint.is_separable and count > self._get_max_size(len(kept))

    def _complete_groups(self, columns: Indices) -> Indices:
        if self._penalty.groups is None:
            return columns
        groups = np.atleast_2d(self._penalty.groups)
        return np.flatnonzero(np.isin(groups, groups[:, columns]).any(axis=0))


def _count_above(scores: Array, threshold: float) -> int:
    return int(np.count_nonzero(scores > threshold))


def _find_largest(scores: Array, count: int) -> Indices:
    start = len(scores) - count
    return np.sort(scores.argpartition(min(start, len(scores) - 1))[start:])
