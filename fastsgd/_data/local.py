"""A `Dataset` in this process's memory, or in a file that it has mapped."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from fastsgd._core import data
from fastsgd._core.isa import get_kernels
from fastsgd._core.solver.executor import LocalExecutor
from fastsgd._data.dataset import DatasetSummary, create_model, get_solver_block_size
from fastsgd._data.matrix import DesignMatrix, Indices, as_design_matrix
from fastsgd._data.targets import ZERO_WEIGHTS_MESSAGE, check_targets, check_weights
from fastsgd._util.mapped_files import create_mapped_zeros
from fastsgd._util.threads import map_blocks
from fastsgd._util.validation import Array, ValueSummary
from fastsgd.losses import Loss
from fastsgd.penalties import Penalty

# Enough rows for a median that one outlier cannot move.
MEDIAN_SAMPLE_SIZE = 9
# Enough targets for a median deviation, also where a third of them are outliers.
TARGET_SAMPLE_SIZE = 63
# If cancellation in the scores can cause this relative error, the loss is computed
# again in double-double arithmetic.
MAX_LOSS_ERROR = 1e-10


class RowNorms(NamedTuple):
    """Squared norms of the rows of X, with the weights s scaled to mean 1."""

    maximum: float
    max_weighted: float  # max s‖x‖²
    mean_weighted: float  # mean s‖x‖²
    mean_square_weighted: float  # mean s²‖x‖²


_NOT_COMPUTED = RowNorms(math.nan, math.nan, math.nan, math.nan)


@dataclass(eq=False, repr=False)
class LocalDataset:
    """Rows with random access. `from_matrix` validates the fields."""

    matrix: DesignMatrix
    loss: Loss
    targets: Array
    target_summary: ValueSummary
    score_count: int
    weights: Array | None
    mean_weight: float
    n_jobs: int | None
    column_labels: list[Any] | None = None
    row_norms: RowNorms = _NOT_COMPUTED
    total_row_count: int = 0  # If these rows are one partition of a larger data set.

    supports_random_access = True

    def __post_init__(self) -> None:
        if self.mean_weight == 0:
            raise ValueError(ZERO_WEIGHTS_MESSAGE)
        matrix = self.matrix
        self.shape, self.is_sparse = matrix.shape, matrix.is_sparse
        self.row_size = matrix.row_size
        self.machine_epsilon = 2.0**-23 if matrix.values.itemsize == 4 else 2.0**-52
        self.compiled = self._compile(self.targets)
        if self.row_norms is _NOT_COMPUTED:
            self.row_norms = self._compute_row_norms()

    @classmethod
    def from_matrix(
        cls,
        matrix: DesignMatrix,
        y: Any,
        sample_weight: Any,
        loss: Loss,
        n_jobs: int | None,
        column_labels: list[Any] | None = None,
    ) -> Self:
        targets = check_targets(y, matrix.shape[0], loss)
        weights = check_weights(sample_weight, matrix.shape[0])
        return cls(matrix, loss, *targets, *weights, n_jobs, column_labels)

    def copy_with_targets(self, y: Any) -> Self:
        targets, summary, k = check_targets(y, self.shape[0], self.loss)
        return replace(self, targets=targets, target_summary=summary, score_count=k)

    def copy_with_weights(self, sample_weight: Array | None) -> Self:
        weights, mean = check_weights(sample_weight, self.shape[0])
        return replace(self, weights=weights, mean_weight=mean, row_norms=_NOT_COMPUTED)

    @property
    def is_mapped(self) -> bool:
        return self.matrix.is_mapped

    def select_columns(self, columns: Indices) -> Self:
        matrix = as_design_matrix(self.matrix.select_columns(columns), self.n_jobs)
        return replace(self, matrix=matrix, column_labels=None, row_norms=_NOT_COMPUTED)

    def as_one_vs_rest(self, binary_loss: Loss, class_count: int) -> Self:
        """Return these softmax labels as one binary problem per class."""
        assert binary_loss.targets == "binary" and self.score_count <= class_count
        return replace(self, loss=binary_loss, score_count=class_count)

    def get_inputs(self) -> tuple[Any, Any, Any]:
        return self.matrix.source, self.targets, self.weights

    def find_labels(self) -> Array:
        return np.unique(self.targets)

    def summarize(self, fit_intercept: bool) -> DatasetSummary:
        n, y, weights = self.shape[0], self.targets, self.weights
        mean: Any = self.target_summary.mean
        normalized = None if weights is None else weights / self.mean_weight / n
        if self.score_count > 1:
            mean = np.bincount(y.astype(np.intp), normalized, self.score_count)
            mean = mean / n if normalized is None else mean
        elif normalized is not None:
            mean = float(normalized @ y)
        rows = range(n) if weights is None else np.flatnonzero(weights)
        medians = None
        if fit_intercept:
            stride = max(1, len(rows) // MEDIAN_SAMPLE_SIZE)
            sampled_rows = rows[::stride][:MEDIAN_SAMPLE_SIZE]
            medians = self.matrix.compute_column_medians(sampled_rows)
        stride = max(1, len(rows) // TARGET_SAMPLE_SIZE)
        sample = y[::stride] if weights is None else y[rows[::stride]]
        return DatasetSummary(len(rows), self.row_norms.maximum, mean, sample, medians)

    def compute_objective(
        self, penalty: Penalty, x: Array, intercept: float | Array
    ) -> float:
        model = create_model(self, x, intercept)
        blocks = self.matrix.get_row_blocks(self.score_count)

        def sum_losses(is_extended: bool) -> float:
            mean_loss = partial(model.compute_mean_loss, self.compiled, is_extended)
            return float(sum(map_blocks(mean_loss, blocks, self.n_jobs)))

        loss = sum_losses(is_extended=False)
        if self._estimate_loss_error(x, intercept, loss) > MAX_LOSS_ERROR * loss:
            loss = sum_losses(is_extended=True)
        return loss + penalty.compute_value(x, model)

    def create_pass_executor(
        self,
        gram_dimension: int,
        thread_pool: Any,
        thread_count: int,
        target_shift: float,
    ) -> Any:
        block_size = get_solver_block_size(self)
        is_on_disk = self.shape[0] > block_size and self.matrix.is_mapped
        return LocalExecutor(
            get_kernels("passes").KERNEL_TABLE,
            self.shift_targets(target_shift),
            block_size,
            gram_dimension,
            thread_pool,
            thread_count,
            # Arrays with a column per class could be as large as X itself.
            create_mapped_zeros if is_on_disk else None,
        )

    def shift_targets(self, shift: float) -> data.Dataset:
        """Return the compiled data set, with `shift` subtracted from y."""
        return self._compile(self.targets - shift) if shift else self.compiled

    def compute_scores(self, x: Array, intercept: float | Array) -> Array:
        """Return the (n, k) scores."""
        model = create_model(self, x, intercept)
        scores = np.empty((self.shape[0], self.score_count))
        for start, stop in self.matrix.get_row_blocks(self.score_count):
            scores[start:stop] = model.compute_scores(self.compiled, start, stop)
        return scores

    def compute_column_mean_squares(self) -> Array:
        blocks = self.matrix.get_row_blocks()
        sums: Array = get_kernels("passes").compute_column_squares(
            self.compiled, blocks
        )
        return sums / self.shape[0]

    @cached_property
    def target_magnitudes(self) -> tuple[float, float]:
        """The weighted mean of |y|, and its maximum over rows of positive weight."""
        magnitudes = np.abs(self.targets)
        if self.weights is None:
            maximum, mean = get_kernels("passes").summarize(magnitudes)[-2:]
            return mean, maximum
        magnitudes *= self.weights > 0
        mean = np.vdot(magnitudes, self.weights / self.mean_weight / self.shape[0])
        return float(mean), float(magnitudes.max())

    def _compile(self, targets: Array) -> data.Dataset:
        return data.Dataset(
            self.matrix.compiled,
            targets,
            self.weights,
            self.mean_weight,
            self.loss,
            self.score_count,
            self.total_row_count,
        )

    def _compute_row_norms(self) -> RowNorms:
        """The same data pass checks that X is finite."""
        maximum = max_weighted = weighted = square_weighted = 0.0
        blocks = self.matrix.get_row_blocks()
        compute_norms = partial(get_kernels("passes").compute_row_norms, self.compiled)
        parts = map_blocks(compute_norms, blocks, self.n_jobs)
        for i, (total, *norms) in enumerate(parts):
            if not math.isfinite(total):  # Or finite entries whose squares overflow.
                self.matrix.check_finite(*blocks[i])
            maximum = max(maximum, norms[0])
            max_weighted = max(max_weighted, norms[1])
            weighted += norms[2]
            square_weighted += norms[3]
        n = self.shape[0]
        return RowNorms(maximum, max_weighted, weighted / n, square_weighted / n)

    def _estimate_loss_error(
        self, x: Array, intercept: float | Array, loss: float
    ) -> float:
        """Estimate the error in the mean loss from rounding the scores."""
        score_size = math.sqrt(self.row_norms.mean_weighted * float(np.vdot(x, x)))
        score_error = 2.0**-53 * (score_size + math.sqrt(np.vdot(intercept, intercept)))
        if self.loss.overflow_sign:
            # A deviance has |ℓ'| ≤ 2ℓ + √(2ℓc), where c is ℓ'' at a perfect fit.
            curvature = float(self.loss.estimate_curvature(self.targets.max()))
            slope = 2.0 * loss + math.sqrt(2.0 * loss * curvature)
            return score_error * (slope + score_error * curvature)
        if self.loss.has_quadratic_tails or (
            self.loss.targets == "real" and self.loss.curvature
        ):
            return score_error * (math.sqrt(loss) + score_error)
        return score_error
