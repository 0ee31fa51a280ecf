"""What a stream has learned: its learner, and its warm-up rows."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastsgd._stream import filters, learners
from fastsgd._stream.batch import Batch, compute_scores
from fastsgd._stream.bound import get_stream_constants
from fastsgd._stream.calibration import calibrate_filter, create_initial_filter
from fastsgd._stream.forks import call_blocking_fork, register_lock
from fastsgd._stream.options import StreamOptions
from fastsgd._stream.warmup import CALIBRATION_ROW_COUNTS, WARMUP_ROW_COUNT, Warmup
from fastsgd._util.labels import convert_coefficients, get_column_labels
from fastsgd._util.validation import (
    Array,
    as_float_array,
    check_bool,
    check_count,
    check_shape,
)
from fastsgd.constraints import get_constraint_columns
from fastsgd.result import Result


class StreamState:
    """Receives validated rows. Callers hold `lock`."""

    lock: Any

    def __init__(self, options: StreamOptions) -> None:
        register_lock(self)
        self.options = options
        self.dim: int | None = None
        # The column labels, from the constraint, x0 or the first labelled rows.
        columns = get_constraint_columns(options.constraint)
        self.feature_names = None if columns is None else list(columns)
        self.has_weights = False  # Whether a weight has invalidated the bound.
        self.warmup = Warmup() if options.step_size is None else None
        self.learner: Any = None  # It exists once `dim` is known.

    def start_at(self, x0: ArrayLike | Result) -> None:
        x = as_float_array("x0", x0.x if isinstance(x0, Result) else x0)
        dim = self.options.hashed_dim or max(1, x.shape[-1] if x.ndim else 1)
        shape, labelled = (
            self.options.get_shape(dim),
            x if isinstance(x0, Result) else x0,
        )
        x = convert_coefficients("x0", labelled, shape, self.feature_names).copy()
        self.feature_names = self.feature_names or get_column_labels("x0", x0)
        intercept = None
        if isinstance(x0, Result) and self.options.fit_intercept:
            intercept = check_shape("x0.intercept", x0.intercept, x.shape[:-1]).copy()
        if self.warmup is not None:
            self.warmup.intercept0 = intercept
        self.set_feature_count(dim, x=x, intercept=intercept)

    def set_feature_count(
        self, dim: int, sparse: bool = False, x: Any = None, intercept: Any = None
    ) -> None:
        """Fix the number of columns, if the constraint and the penalty allow it."""
        learner = self.create_initial_learner(dim, sparse, x, intercept)
        if self.options.constants is not None:
            get_stream_constants(self.options, dim)  # Raises if they are inconsistent.
        self.dim, self.learner = dim, learner

    def create_initial_learner(
        self, dim: int, sparse: bool = False, x: Any = None, intercept: Any = None
    ) -> Any:
        """Return a learner without rows, at the feasible point nearest to `x`."""
        options = self.options
        options.check_memory_limit(dim)
        if x is not None or options.constraint is not None:
            x = options.project(np.zeros(options.get_shape(dim)) if x is None else x)
            x = x if x.any() else None
        if self.warmup is not None:
            return create_initial_filter(options, dim, x, self.warmup)
        sparse = sparse or options.hash_bits is not None
        learner = learners.create_scheduled_learner(options, dim, sparse)
        if x is not None or intercept is not None:
            x = np.zeros(options.get_shape(dim)) if x is None else x
            intercept = np.zeros(x.shape[:-1]) if intercept is None else intercept
            learner.set_initial_point((x, intercept))
        return learner

    def inherit_rows(self, steps: int, mean_weight: float) -> None:
        """Continue as if the initial point had been learned from `steps` rows."""
        if self.warmup is None:
            views = self.learner.get_state_views()
            views["rows"][...] = views["row_count"][...] = steps
            views["mean_weight"][...] = mean_weight
            return
        warmup = Warmup(self.warmup.intercept0, steps, mean_weight)
        dim, x0 = self.learner.layout.dim, self.learner.initial_coefficients
        learner = create_initial_filter(self.options, dim, x0, warmup)
        self.learner, self.warmup = learner, warmup

    @property
    def counters(self) -> dict[str, float]:
        return {} if self.learner is None else self.learner.counters

    @property
    def steps(self) -> int:
        return int(self.counters.get("step_count", 0))

    def check_idle(self) -> None:
        if self.learner is not None and self.learner.is_busy:
            raise RuntimeError(
                "This Stream has a step in progress; do not modify or pickle it, "
                "or fork, while its own constraint or step_size is running."
            )

    def learn(self, batch: Batch, predictions: Array | None = None) -> None:
        """Learn the rows, and write their scores before each step to `predictions`."""
        matrix, targets, weights, dataset = batch
        n, dim = matrix.shape
        if self.dim is None:
            self.set_feature_count(dim, matrix.is_sparse)
        if not self.learner.supports_storage(matrix.is_sparse):
            if weights is not None and not weights.any():
                self._skip_rows(batch, predictions)  # A conversion would round.
                return
            self.learner = learners.convert_learner(
                self.learner, self.options, matrix.is_sparse
            )
        index = 0
        if self.warmup is not None:
            self._calibrate_if_due()
        while index < n:
            warmup, stop = self.warmup, n
            if warmup is not None:
                stop = warmup.append_rows(matrix, targets, weights, index)
            while index < stop:
                index = call_blocking_fork(
                    self.learner.learn, dataset, index, stop, predictions
                )
            if warmup is not None:
                self._calibrate_if_due()

    def _skip_rows(self, batch: Batch, predictions: Array | None) -> None:
        if predictions is not None:
            predictions[...] = compute_scores(self.learner, batch.matrix)
        self.learner.get_state_views()["row_count"][...] += len(batch.targets)

    def _discard_unlearned_rows(self) -> Warmup:
        assert self.warmup is not None
        del self.warmup.rows[max(0, self.steps - self.warmup.inherited_rows) :]
        return self.warmup

    def _calibrate_if_due(self) -> None:
        warmup = self._discard_unlearned_rows()
        count = len(warmup.rows)
        if count in CALIBRATION_ROW_COUNTS and count > warmup.calibrated_rows:
            learner = calibrate_filter(self.options, self.learner, warmup)
            self.learner, warmup.calibrated_rows = learner, count
        if count == WARMUP_ROW_COUNT:
            self.warmup = None

    def add_class(self, n_classes: int) -> None:
        options = replace(self.options, n_classes=n_classes, constants=None)
        learner, warmup = self.learner, self.warmup
        if self.dim is not None:
            options.check_memory_limit(self.dim)
            learner = learners.convert_learner(
                learner, options, learner.layout.by_feature
            )
        if warmup is not None and warmup.intercept0 is not None:
            intercept = learners.append_zero_class(warmup.intercept0)
            warmup = replace(warmup, intercept0=intercept)
        self.options, self.learner, self.warmup = options, learner, warmup

    def export_state(self) -> dict[str, Any]:
        learner, arrays = self.learner, {}
        if learner is not None:
            arrays = learners.export_arrays(learner, self.options)
        if learner is not None and self.warmup is not None:
            warmup = self._discard_unlearned_rows()
            if not warmup.rows:  # The initial point determines the filter.
                names = (*learners.COUNTER_NAMES, "x0", "x0_columns")
                arrays = {name: arrays[name] for name in names if name in arrays}
            arrays |= warmup.export_arrays()
        return {
            "arguments": dict(vars(self.options)),
            "n_features": self.dim,
            "feature_names": self.feature_names,
            "sparse": learner is not None and learner.layout.by_feature,
            "weighted": self.has_weights,
            "warmup": self.warmup is not None,
            "arrays": arrays,
        }

    @classmethod
    def from_state(
        cls,
        arguments: dict[str, Any],
        n_features: int | None,
        feature_names: list[Any] | None,
        sparse: bool,
        weighted: bool,
        warmup: bool,
        arrays: dict[str, Any],
    ) -> Self:
        """Invert `export_state`."""
        state = cls(StreamOptions(**arguments))
        sparse = check_bool("sparse", sparse)
        state.has_weights = check_bool("weighted", weighted)
        if n_features is None:
            return state
        dim = state.dim = check_count("n_features", n_features)
        if state.options.hashed_dim not in (None, dim):
            raise ValueError(f"n_features={dim} is not 2**hash_bits")
        state.options.check_memory_limit(dim)
        if feature_names is not None and (
            type(feature_names) is not list or len(feature_names) != dim
        ):
            raise ValueError(f"feature_names must list {dim} columns")
        state.feature_names = feature_names
        options, shape = state.options, state.options.get_shape(dim)
        is_warming_up = warmup and options.step_size is None
        state.warmup = Warmup.from_arrays(arrays, shape) if is_warming_up else None
        if state.warmup is None or state.warmup.rows:
            state.learner = learners.restore_learner(options, dim, sparse, arrays)
        else:
            x0 = filters.restore_initial_coefficients(arrays, shape)
            state.learner = create_initial_filter(options, dim, x0, state.warmup)
            learners.restore_views(state.learner, arrays, learners.COUNTER_NAMES)
        if state.warmup is not None and state.steps != (
            state.warmup.inherited_rows + len(state.warmup.rows)
        ):
            raise ValueError("rows disagrees with the warm-up rows")
        return state
