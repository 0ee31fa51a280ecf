"""Pure functions that run on the worker that holds a partition."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastsgd._core.solver.remote import execute_message
from fastsgd._data.dask.graphs import prefix_partition_errors, reduce_present
from fastsgd._data.dataset import DatasetSummary
from fastsgd._data.local import LocalDataset
from fastsgd._data.matrix import Indices, as_design_matrix
from fastsgd._data.targets import check_weights
from fastsgd._util.validation import Array, ValueSummary
from fastsgd.losses import Loss
from fastsgd.penalties import Penalty

# The sketch of y has bins of equal weight, and locates a quantile to within one bin.
SKETCH_BINS = 2000

type RowArrays = dict[int, Array]  # Per-row solver state, by name.


class Partition:
    """Validated rows. `dataset` is None if there are none."""

    def __init__(self, loss: Loss, index: int, X: Any, y: Any, weights: Any) -> None:
        self.index, self.dataset, self.has_weight = index, None, False
        with prefix_partition_errors(index):
            if X.shape[0] or np.size(y):
                self.has_weight = check_weights(weights, X.shape[0])[1] > 0
                weights = weights if self.has_weight else None
                matrix = as_design_matrix(X, 1)
                self.dataset = LocalDataset.from_matrix(matrix, y, weights, loss, 1)

    def __sizeof__(self) -> int:
        """Report the transfer cost to Dask: X, and two float64 values per row."""
        if self.dataset is None:
            return 0
        return self.dataset.matrix.byte_count + 16 * self.dataset.shape[0]


def find_labels(partition: Partition) -> Array | None:
    return None if partition.dataset is None else partition.dataset.find_labels()


def select_columns(columns: Indices, partition: Partition) -> Partition:
    selected = copy.copy(partition)
    selected.dataset = partition.dataset and partition.dataset.select_columns(columns)
    return selected


class PartitionSummary(NamedTuple):
    """Statistics of one or more partitions, whose size does not grow with them."""

    first_index: int
    column_count: int
    is_sparse: bool
    row_count: int
    stored_count: int
    mean_weight: float
    machine_epsilon: float
    targets: ValueSummary
    statistics: DatasetSummary


def summarize_partition(partition: Partition) -> PartitionSummary | None:
    dataset = partition.dataset
    if dataset is None:
        return None
    statistics = dataset.summarize(fit_intercept=True)
    if not partition.has_weight:
        statistics = statistics._replace(weighted_row_count=0, max_squared_row_norm=0.0)
    if dataset.loss.needs_intercept_search:
        sketch = _compute_sketch(dataset.targets, dataset.weights)
        statistics = statistics._replace(target_sketch=sketch)
    return PartitionSummary(
        partition.index,
        dataset.shape[1],
        dataset.is_sparse,
        dataset.shape[0],
        len(dataset.matrix.values),
        dataset.mean_weight * partition.has_weight,
        dataset.machine_epsilon,
        dataset.target_summary,
        statistics,
    )


def merge_summaries(a: PartitionSummary, b: PartitionSummary) -> PartitionSummary:
    if (a.column_count, a.is_sparse) != (b.column_count, b.is_sparse):
        expected, found = (
            f"{part.column_count} {'sparse' if part.is_sparse else 'dense'} columns"
            for part in (a, b)
        )
        raise ValueError(
            f"X has {found} in partition {b.first_index}, but {expected} in partition "
            f"{a.first_index}; give all partitions the same columns and storage."
        )
    n = a.row_count + b.row_count
    weights = np.array([part.mean_weight * (part.row_count / n) for part in (a, b)])
    fractions = weights / weights.sum() if weights.any() else weights + 0.5
    return a._replace(
        row_count=n,
        stored_count=a.stored_count + b.stored_count,
        mean_weight=float(weights.sum()),
        machine_epsilon=max(a.machine_epsilon, b.machine_epsilon),
        targets=ValueSummary(
            True,
            a.targets.is_integer and b.targets.is_integer,
            a.targets.has_zero or b.targets.has_zero,
            min(a.targets.minimum, b.targets.minimum),
            max(a.targets.maximum, b.targets.maximum),
            a.targets.mean * (a.row_count / n) + b.targets.mean * (b.row_count / n),
        ),
        statistics=_merge_statistics(a.statistics, b.statistics, fractions),
    )


def _merge_statistics(
    a: DatasetSummary, b: DatasetSummary, weight_fractions: Array
) -> DatasetSummary:
    means = [np.atleast_1d(part.target_mean) for part in (a, b)]
    mean = np.zeros(max(map(len, means)))  # A partition may lack the last classes.
    for fraction, part_mean in zip(weight_fractions, means, strict=True):
        mean[: len(part_mean)] += fraction * part_mean
    sketch = None
    if a.target_sketch is not None and b.target_sketch is not None:
        first = a.target_sketch * [[1], [weight_fractions[0]]]
        second = b.target_sketch * [[1], [weight_fractions[1]]]
        sketch = _compute_sketch(*np.hstack([first, second]))
    larger = max(a, b, key=lambda part: part.weighted_row_count)
    return larger._replace(
        weighted_row_count=a.weighted_row_count + b.weighted_row_count,
        max_squared_row_norm=max(a.max_squared_row_norm, b.max_squared_row_norm),
        target_mean=mean if len(mean) > 1 else float(mean[0]),
        target_sketch=sketch,
    )


def _compute_sketch(values: Array, weights: Array | None) -> Array:
    """Return two rows: the mean and the normalized weight of each non-empty bin."""
    if weights is None:
        values, weights = np.sort(values), np.full(len(values), 1 / len(values))
    else:
        order = values.argsort()
        values, weights = values[order], weights[order] / weights.max()
        weights /= weights.sum()
    bins = ((weights.cumsum() - weights / 2) * SKETCH_BINS).astype(np.intp)
    bin_weights, sums = np.bincount(bins, weights), np.bincount(bins, weights * values)
    is_used = bin_weights > 0
    return np.array([sums[is_used] / bin_weights[is_used], bin_weights[is_used]])


class GlobalTotals(NamedTuple):
    """The totals by which a partition normalizes its term of a mean."""

    row_count: int
    mean_weight: float
    score_count: int

    def normalize_partition(self, partition: Partition) -> LocalDataset | None:
        if partition.dataset is None or not partition.has_weight:
            return None
        return replace(
            partition.dataset,
            mean_weight=self.mean_weight,
            score_count=self.score_count,
            total_row_count=self.row_count,
        )

    def compute_loss_term(
        self, x: Array, intercept: Any, partition: Partition
    ) -> float | None:
        dataset = self.normalize_partition(partition)
        if dataset is None:
            return None
        return dataset.compute_objective(Penalty(), x, intercept)


class DataPass(NamedTuple):
    """A solver's request, which each group of partitions evaluates."""

    totals: GlobalTotals
    target_shift: float
    gram_dimension: int
    message: Any
    input_names: tuple[int, ...]
    combine: Any

    def evaluate(
        self, group: list[Partition], *inputs: list[RowArrays]
    ) -> tuple[Any, list[RowArrays]]:
        """Return the sums and each partition's outputs, given one input per name."""
        outputs: list[RowArrays] = [{} for _ in group]

        def evaluate_partition(i: int) -> Any:
            dataset = self.totals.normalize_partition(group[i])
            if dataset is None:
                return None
            named_inputs = zip(self.input_names, inputs, strict=True)
            sums, outputs[i] = execute_message(
                dataset.create_pass_executor(
                    self.gram_dimension, None, 1, self.target_shift
                ),
                self.message,
                {name: arrays[i][name] for name, arrays in named_inputs},
                group[i].index,
            )
            return sums

        parts = map(evaluate_partition, range(len(group)))
        return reduce_present(self.combine, parts), outputs

    def compute_sums(self, group: list[Partition], *inputs: list[RowArrays]) -> Any:
        return self.evaluate(group, *inputs)[0]
