"""The optimisation problems of one estimator, on one validated copy of X."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from threading import Event
from typing import Any

import numpy as np

from fastsgd._data.dataset import Dataset, get_solver_block_size
from fastsgd._data.local import LocalDataset
from fastsgd._data.matrix import ROW_OVERHEAD, as_design_matrix
from fastsgd._runner import CancellationCheck
from fastsgd._util.threads import resolve_thread_count
from fastsgd._util.validation import Array
from fastsgd.certified import path
from fastsgd.constraints import Box
from fastsgd.estimators._monitor import Monitor
from fastsgd.estimators._options import EstimatorOptions
from fastsgd.estimators._targets import Rows
from fastsgd.losses import SOFTMAX
from fastsgd.result import Result
from fastsgd.risk import EmpiricalRisk

# The relative gap for `tol=None` and `tol=0`: the limit of float64.
MIN_TOL = 1e-15
# With fewer entries per data pass, a fit spends most of its time holding the GIL.
MIN_THREADED_ENTRIES = 2**19
# The parallel efficiency of threaded passes, whose linear algebra stays on one core.
PASS_EFFICIENCY = 0.8
# Once Polars is imported, Ctrl-C does not interrupt a wait that has no timeout.
POLL_TIMEOUT_SECONDS = 0.05


class Problems:
    """One problem per regression target, or per class against the rest.

    `train` and `test` select the rows of a fold, and None selects all rows.
    """

    target_scales: Array | None = None  # If set, each target's divisor of l2.

    def __init__(self, options: EstimatorOptions, rows: Rows) -> None:
        loss, n_jobs, targets = options.loss, options.n_jobs, rows.targets
        matrix = as_design_matrix(rows.X, n_jobs)
        self.options, self.targets = options, targets
        self.rows, self.row_count = rows._replace(X=matrix.source), matrix.shape[0]
        self.model_count = targets.count_models(loss)
        self.objective_weights = weights = self._compute_training_weights(None)
        # Plain SGD reads each row once for all classes, if the constraint is separable.
        is_joint = (
            self.model_count > 1
            and options.schedule is not None
            and loss.has_class_labels
            and (options.constraint is None or type(options.constraint) is Box)
        )
        label_loss = SOFTMAX if is_joint else loss  # Validates y as class indices.
        y = targets.encode_for_model(0, label_loss)
        dataset = LocalDataset.from_matrix(matrix, y, weights, label_loss, n_jobs)
        if is_joint:
            dataset = dataset.as_one_vs_rest(loss, self.model_count)
            self.model_count = 1
        self._dataset, self.mean_weight = dataset, dataset.mean_weight

    def _compute_training_weights(self, train: Any) -> Any:
        weights = self.rows.weights
        if train is not None:
            counts = np.bincount(train, minlength=self.row_count)
            weights = counts.astype(float) if weights is None else counts * weights
        weights = self.targets.apply_class_weight(weights, self.options.class_weight)
        self.targets.check_two_classes(weights)
        return weights

    def find_trained_classes(self, train: Any) -> Any:
        """Return a mask of the classes with positive weight in `train`."""
        return self.targets.sum_by_class(self._compute_training_weights(train)) > 0

    def average_rows(self, compute_mean: Callable[[Rows], Any], test: Any) -> Any:
        """Evaluate a weighted mean over rows. On Dask, partitions' means are merged."""
        return compute_mean(self.rows if test is None else self.rows.select_rows(test))

    def _create_dataset(self, index: int, train: Any) -> Dataset:
        dataset = self._dataset
        if index > 0:
            y = self.targets.encode_for_model(index, self.options.loss)
            dataset = dataset.copy_with_targets(y)
        if train is not None:  # A fold is a set of weights, so X is not copied.
            dataset = dataset.copy_with_weights(self._compute_training_weights(train))
        return dataset

    def create_risk(self, index: int, train: Any) -> EmpiricalRisk:
        options, dataset = self.options, self._create_dataset(index, train)
        penalty = options.create_penalty(options.alpha)
        return EmpiricalRisk.from_dataset(dataset, penalty, options.fit_intercept)

    def solve_path(
        self,
        index: int,
        train: Any,
        penalties: Sequence[tuple[float, float]],
        x0: Result | None,
        monitor: Monitor | CancellationCheck | None,
    ) -> list[Result]:
        """Return a certified fit of one problem for each (l2, l1)."""
        options = self.options
        l2, l1 = zip(*penalties, strict=True)
        if self.target_scales is not None:
            l2 = tuple(np.divide(l2, self.target_scales[index]))
        return path(
            self.create_risk(index, train),
            options.constraint,
            l2=l2,
            l1=l1,
            tol="auto" if options.has_default_tol else options.tol or MIN_TOL,
            max_passes=options.max_iter,
            x0=x0,
            seed=options.seed or 0,
            n_jobs=1 if monitor and monitor.cancel else options.n_jobs,
            callback=monitor,
            warn=False,  # The estimator warns once for all its fits.
        )

    def choose_thread_count(self, fit_count: int) -> int:
        """Return the threads over fits. With 1, each fit may thread its passes."""
        options, matrix = self.options, self._dataset.matrix
        thread_count = resolve_thread_count(options.n_jobs, fit_count)
        if options.n_jobs is not None or thread_count == 1:
            return thread_count
        entry_count = self.row_count * (matrix.row_size + ROW_OVERHEAD)
        # Threads would interleave their output, or read a file at several offsets.
        if entry_count < MIN_THREADED_ENTRIES or options.verbose or matrix.is_mapped:
            return 1
        if matrix.is_sparse or options.schedule is not None:  # Sequential solvers.
            return thread_count
        fit_speedup = fit_count / -(-fit_count // thread_count)
        block_count = -(-self.row_count // get_solver_block_size(self._dataset))
        pass_speedup = PASS_EFFICIENCY * resolve_thread_count(None, block_count)
        return thread_count if fit_speedup >= pass_speedup else 1

    def map_parallel[T](
        self, task: Callable[[int, Event | None], T], task_count: int
    ) -> list[T]:
        """Return each `task(index, cancel)`. `cancel` is None without threads."""
        thread_count = self.choose_thread_count(task_count)
        if thread_count == 1:
            return [task(index, None) for index in range(task_count)]
        cancel, executor = Event(), ThreadPoolExecutor(thread_count)
        self._dataset.n_jobs = 1  # Prevents nested thread pools.
        try:
            futures = [executor.submit(task, i, cancel) for i in range(task_count)]
            pending = set(futures)
            while pending:
                done, pending = wait(pending, POLL_TIMEOUT_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
            return [future.result() for future in futures]
        finally:
            cancel.set()
            executor.shutdown(cancel_futures=True)
            self._dataset.n_jobs = self.options.n_jobs
