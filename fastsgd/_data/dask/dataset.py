"""A `Dataset` whose rows stay in the partitions of a Dask collection."""

from collections.abc import Callable
from functools import partial
from operator import add, itemgetter
from typing import Any, Self

import numpy as np
from dask.bag import Bag
from distributed.system import MEMORY_LIMIT

from fastsgd._core.isa import get_kernels
from fastsgd._core.solver.remote import RemoteExecutor
from fastsgd._data.dask import graphs
from fastsgd._data.dask.pairing import pair_rows
from fastsgd._data.dask.partition import (
    DataPass,
    GlobalTotals,
    Partition,
    PartitionSummary,
    find_labels,
    merge_summaries,
    select_columns,
    summarize_partition,
)
from fastsgd._data.dataset import DatasetSummary, create_model
from fastsgd._data.matrix import Indices
from fastsgd._data.targets import ZERO_WEIGHTS_MESSAGE, count_scores
from fastsgd._util.labels import get_column_labels
from fastsgd._util.validation import Array
from fastsgd.losses import Loss
from fastsgd.penalties import Penalty

# Without a cluster, which spills to disk, partitions are persisted up to this fraction
# of the memory. Larger data is recomputed in each pass.
MAX_PERSISTED_MEMORY_FRACTION = 0.25
# A float64, and the same with an int32 index.
DENSE_ENTRY_BYTES, SPARSE_ENTRY_BYTES = 8, 12


class DaskDataset:
    """Computes a lazy bag of `Partition`s once, to validate and summarize them."""

    supports_random_access = is_mapped = False

    def __init__(
        self, partitions: Bag, loss: Loss, entry_count: float, has_shuffle: bool = False
    ) -> None:
        summary: PartitionSummary
        summary, self._partitions = summarize_partitions(
            partitions, entry_count, has_shuffle, summarize_partition, merge_summaries
        )
        if summary.mean_weight == 0:
            raise ValueError(ZERO_WEIGHTS_MESSAGE)
        n = summary.row_count
        self.loss, self.score_count = loss, count_scores(summary.targets, loss)
        self.shape, self.is_sparse = (n, summary.column_count), summary.is_sparse
        self.row_size = max(1, summary.stored_count // n)
        self.machine_epsilon = summary.machine_epsilon
        self.mean_weight, self.target_summary = summary.mean_weight, summary.targets
        self.column_labels: list[Any] | None = None
        self.n_jobs: int | None = 1
        self._inputs: tuple[Any, Any, Any] = None, None, None
        self._statistics: DatasetSummary = summary.statistics
        self._totals = GlobalTotals(n, self.mean_weight, self.score_count)

    @classmethod
    def from_collections(
        cls, X: Any, y: Any, sample_weight: Any, loss: Loss, n_jobs: int | None
    ) -> Self:
        rows = pair_rows(X, y=y, sample_weight=sample_weight)
        partitions = rows.map_partitions(partial(Partition, loss))
        dataset = cls(partitions, loss, graphs.get_entry_count(X), rows.has_shuffle)
        dataset.column_labels = get_column_labels("X", X._meta)
        dataset.n_jobs, dataset._inputs = n_jobs, (X, y, sample_weight)
        return dataset

    def get_inputs(self) -> tuple[Any, Any, Any]:
        return self._inputs

    def find_labels(self) -> Any:
        parts = graphs.map_partitions("labels", find_labels, self._partitions)
        return graphs.tree_reduce(parts, np.union1d)

    def select_columns(self, columns: Indices) -> DaskDataset:
        task = partial(select_columns, columns)
        partitions = graphs.map_partitions("columns", task, self._partitions)
        entry_count = self.shape[0] * min(len(columns), self.row_size)
        return DaskDataset(partitions, self.loss, entry_count)

    def summarize(self, fit_intercept: bool) -> DatasetSummary:
        if fit_intercept:
            return self._statistics
        return self._statistics._replace(column_medians=None, target_sketch=None)

    def compute_objective(self, penalty: Penalty, x: Array, intercept: Any) -> float:
        compute_term = partial(self._totals.compute_loss_term, x, intercept)
        terms = graphs.map_partitions("round", compute_term, self._partitions)
        loss = float(graphs.tree_reduce(terms, add))
        return loss + penalty.compute_value(x, create_model(self, x, intercept))

    def create_pass_executor(
        self,
        gram_dimension: int,
        thread_pool: Any,
        thread_count: int,
        target_shift: float,
    ) -> Any:
        """The Dask scheduler runs the passes, so `thread_pool` is not used."""
        row_arrays: dict[int, Bag] = {}  # By name, from the pass that last wrote each.
        groups = graphs.group_by_worker(self._partitions)

        def execute_pass(
            message: Any, reads: set[int], writes: set[int], combine: Any
        ) -> Any:
            names = tuple(reads & row_arrays.keys())  # The others are still 0.
            data_pass = DataPass(
                self._totals, target_shift, gram_dimension, message, names, combine
            )
            inputs: Any = self._partitions, groups, *(row_arrays[i] for i in names)
            if not writes:
                parts = graphs.map_groups("round", data_pass.compute_sums, *inputs)
                return graphs.tree_reduce(parts, combine)
            pairs = graphs.map_groups("round", data_pass.evaluate, *inputs)
            parts = graphs.map_partitions("part", itemgetter(0), pairs)
            outputs = graphs.map_partitions("per_row", itemgetter(1), pairs)
            sums, outputs = graphs.reduce_and_persist(parts, combine, outputs)
            row_arrays.update(dict.fromkeys(writes, outputs))
            return sums

        table = get_kernels("passes").KERNEL_TABLE
        return RemoteExecutor(table, execute_pass, self.shape[1], self.score_count)


def summarize_partitions(
    partitions: Bag,
    entry_count: float,
    has_shuffle: bool,
    summarize: Callable[[Any], Any],
    merge: Callable[[Any, Any], Any],
) -> tuple[Any, Bag]:
    """Return the merged summary, which has `stored_count`, and the bag to read."""
    max_bytes = MEMORY_LIMIT * MAX_PERSISTED_MEMORY_FRACTION
    is_persisted = (
        has_shuffle  # Its next row order would not match the per-row state.
        or graphs.is_on_cluster()
        or DENSE_ENTRY_BYTES * entry_count < max_bytes
    )
    parts = graphs.map_partitions("summary", summarize, partitions)
    try:
        if is_persisted:
            summary, partitions = graphs.reduce_and_persist(parts, merge, partitions)
        else:
            summary = graphs.tree_reduce(parts, merge)
    except Exception as error:
        if "partition " not in str(error):
            graphs.add_failed_partition(error, partitions)
        raise
    if summary is None:
        raise ValueError(graphs.NO_ROWS)
    if not is_persisted and SPARSE_ENTRY_BYTES * summary.stored_count < max_bytes:
        # A random source yields other rows this time, so the summary is recomputed.
        summary, partitions = graphs.reduce_and_persist(parts, merge, partitions)
    return summary, partitions
