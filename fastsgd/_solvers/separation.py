"""Find the columns of a recession direction among the unpenalised coefficients."""

from typing import Any

import numpy as np

from fastsgd._util.validation import Array
from fastsgd.constraints import Box, ConvexSet
from fastsgd.penalties import Penalty

# A column is reported if its effect on the scores exceeds this fraction of the largest.
MIN_RECESSION_FRACTION = 1e-3
# Long enough to separate a row whatever the unit of its column.
RECESSION_LENGTH = 1e30


def find_column_recession(
    problem: Any, constraint: ConvexSet, penalty: Penalty, class_count: int
) -> Array | None:
    """Return the sum of the coordinate directions that recede, from one data pass.

    Such a column has one sign in the rows whose loss decreases in the score, the other
    where it increases, and is 0 elsewhere. A level without events is the usual case.
    """
    is_open_above = is_open_below = penalty.find_unpenalized()
    if not (constraint.is_separable and is_open_above.any()):
        return None
    if isinstance(constraint, Box):
        is_open_above = is_open_above & np.isinf(constraint.upper)
        is_open_below = is_open_below & np.isinf(constraint.lower)
    counts = problem.count_signs()
    total = counts.sum(axis=(0, 1))
    positive, negative = counts[:, 0], counts[:, 1]
    if class_count == 1:
        increases = positive[0] + negative[1] == total
        decreases = negative[0] + positive[1] == total
    else:
        # Raising one class's coefficient equals lowering those of all the others.
        above = np.broadcast_to(is_open_above, positive.shape)
        below = np.broadcast_to(is_open_below, positive.shape)
        is_open_above = above | (below.sum(axis=0) - below == class_count - 1)
        is_open_below = below | (above.sum(axis=0) - above == class_count - 1)
        has_rows = counts.any(axis=(1, 2))[:, None]
        increases = has_rows & (positive + negative.sum(axis=0) - negative == total)
        decreases = has_rows & (negative + positive.sum(axis=0) - positive == total)
    signs = 1.0 * (increases & is_open_above) - (decreases & is_open_below)
    direction: Array = RECESSION_LENGTH * signs * (total > 0)
    return direction if direction.any() else None


def list_recession_columns(movements: Array) -> tuple[int, ...]:
    """Return the columns of a direction, given how far each moves the scores."""
    sizes = np.ptp(movements, axis=0) if movements.ndim == 2 else np.abs(movements)
    return tuple(np.flatnonzero(sizes > MIN_RECESSION_FRACTION * sizes.max()).tolist())
