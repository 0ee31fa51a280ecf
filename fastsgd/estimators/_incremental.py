"""`fit` with an initial point, and `partial_fit`: the methods that resume a model."""

import copy
from collections.abc import Mapping, Set
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastsgd._data.matrix import as_design_matrix
from fastsgd._util.frames import is_dask
from fastsgd._util.labels import get_axes, reorder_axes
from fastsgd._util.validation import Array, as_finite_array, format_argument
from fastsgd.estimators._base import LATER_PARAMETERS, LinearEstimator
from fastsgd.estimators._input import (
    check_new_classes,
    get_fitted_columns,
    match_targets,
    merge_classes,
    read_weights,
    read_X,
)
from fastsgd.estimators._model import Model, as_dense, set_model
from fastsgd.estimators._online import OnlineModel, OnlineOptions, check_stream_memory
from fastsgd.estimators._options import EstimatorOptions, check_uniform_penalty
from fastsgd.estimators._statistics import RowStatistics
from fastsgd.estimators._targets import Targets

# The streams do not read these parameters, so a change does not rebuild them.
FIT_ONLY_PARAMETERS = {
    "max_iter",
    "n_iter_no_change",
    "n_jobs",
    "tol",
    "validation_fraction",
    "verbose",
    "warm_start",
}


def _copy_bounds(value: Any) -> Any:
    """Return a deep copy without arrays, so that `==` can compare it."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return {key: _copy_bounds(pair) for key, pair in value.items()}
    return value


class IncrementalEstimator(LinearEstimator):
    """After `partial_fit`, the streams hold the model until `coef_` is read."""

    _online: OnlineModel | None = None
    _fit_row_count = 0  # The rows of the last `fit`, or its steps for plain SGD.
    _fit_mean_weight = 1.0  # Of those rows.

    @cached_property
    def coef_(self) -> Any:
        return self._materialize_model("coef_")

    @cached_property
    def intercept_(self) -> Any:  # type: ignore[override]
        return self._materialize_model("intercept_")

    def _materialize_model(self, name: str) -> Any:
        if self._online is None:
            raise AttributeError(f"{name} is not set yet; call fit or partial_fit.")
        model, state = self._online.build_model(), self.__dict__
        assigned = {k: state[k] for k in state.keys() & {"coef_", "intercept_"}}
        self._online.cached_model = copy.deepcopy(model)
        set_model(self, model, self._online.classes)
        self.__dict__.update(assigned)
        return self.__dict__[name]

    def sparsify(self) -> Self:
        """Store `coef_` in CSR form, and release the state of `partial_fit`.

        A later `partial_fit` resumes from the coefficients, as it does after `fit`.
        """
        super().sparsify()
        if (online := self._online) is not None:
            self._fit_row_count = online.steps
            self._fit_mean_weight, self._online = online.mean_weight, None
        return self

    def _is_lazy(self) -> bool:
        state = self.__dict__
        return "coef_" not in state and "intercept_" not in state

    def _compute_scores(self, X: Any) -> Array:
        if self._online is not None and self._is_lazy():
            scores = self._online.compute_scores(read_X(self, X, reset=False))
            if scores is not None:
                return scores
        return super()._compute_scores(X)

    def fit(
        self,
        X: Any,
        y: Any,
        coef_init: Any = None,
        intercept_init: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit the model, and return the estimator.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n, d)
            A Dask array or data frame stays in its partitions.
        y : array-like of shape (n,), or (n, m) for several regression targets
        coef_init, intercept_init : array-like, optional
            An initial point, in the shapes of `coef_` and `intercept_`; left unchanged.
        sample_weight : array-like of shape (n,), optional
            Only their ratios matter.
        """
        with self._roll_back_on_error():
            previous_columns = get_fitted_columns(self.__dict__)
            problems = self._create_problems(X, y, sample_weight)
            options, start = problems.options, None
            if options.warm_start and hasattr(self, "coef_"):
                if coef_init is None:
                    coef_init = self._reorder_coef(previous_columns)
                if intercept_init is None and options.fit_intercept:
                    intercept_init = self.intercept_
            if coef_init is not None or intercept_init is not None:
                start = self._create_start(
                    options, problems.targets, coef_init, intercept_init
                )
            self.__dict__.pop("target_scale_", None)
            if options.has_relative_l2:
                scales = RowStatistics(problems).compute_target_scales()
                self.target_scale_ = problems.target_scales = scales
            self._fit_model(problems, options.alpha, start)
            self._online = None
            self._fit_row_count = int(self.t_ - 1)
            if options.schedule is None:
                self._fit_row_count //= self.n_iter_
            self._fit_mean_weight = problems.mean_weight
        return self

    def _reorder_coef(self, previous_columns: list[Any] | None) -> Any:
        """Return `coef_` in the column order of the new X, for a warm start."""
        coef, columns = self.coef_, get_fitted_columns(self.__dict__)
        if not (previous_columns and columns):
            return coef
        name = "coef_, from which warm_start=True resumes,"
        return reorder_axes(name, as_dense(coef), (previous_columns,), (columns,))

    def _create_start(
        self, options: EstimatorOptions, targets: Targets, coef: Any, intercept: Any
    ) -> Model:
        k, d = targets.count_scores(options.loss), self.n_features_in_
        start = Model(np.zeros((k, d)), np.zeros(k))
        row_labels = self.__dict__.get("target_labels_")
        if targets.classes is not None and k > 1:
            row_labels = targets.classes.tolist()
        axes = (row_labels, get_fitted_columns(self.__dict__)), (row_labels,)
        arguments = ("coef_init", coef), ("intercept_init", intercept)
        for (name, value), out, expected in zip(arguments, start, axes, strict=True):
            if value is None:
                continue
            values = as_finite_array(name, as_dense(value))
            if values.shape != out.shape and (k > 1 or values.shape != out.shape[1:]):
                raise ValueError(
                    f"{name}, or the fitted model that replaces it, has shape "
                    f"{values.shape}, but X, y and loss need {out.shape}; pass that "
                    "shape, or fit a clone."
                )
            out[...] = reorder_axes(name, values, get_axes(value), expected)
        if start.intercept.any() and not options.fit_intercept:
            raise ValueError(
                f"intercept_init or intercept_ is {start.intercept}, but "
                "fit_intercept=False; omit it, or pass fit_intercept=True."
            )
        return start

    def _is_unchanged(self, online: OnlineModel) -> bool:
        """Return whether the parameters and the model are those that `online` has."""
        try:
            if not online.parameters.items() <= self.__dict__.items():
                return False
        except TypeError, ValueError:  # An array has replaced a parameter.
            return False
        bounds = self.__dict__["bounds"]
        if (None if bounds is None else _copy_bounds(bounds)) != online.bounds:
            return False
        if self._is_lazy():
            return True
        coef, intercept = np.atleast_2d(as_dense(self.coef_)), self.intercept_
        cached = online.cached_model  # None if both were assigned without being read.
        return (
            cached is not None
            and np.array_equal(coef, cached.coef)
            and np.array_equal(intercept, cached.intercept)
        )

    def _partial_fit(self, X: Any, y: Any, classes: Any, sample_weight: Any) -> None:
        state, online = self.__dict__, self._online
        if online is not None and not self._is_unchanged(online):
            online = None
        if (
            online is not None
            and sample_weight is None
            and type(X) is np.ndarray
            and X.shape == (1, online.column_count)
            and "feature_names_in_" not in state
            and (classes is None or online.has_same_classes(classes))
            and online.learn_row(X, y)
        ):
            self.t_ += 1
        else:
            with self._roll_back_on_error():
                online = self._learn_batch(online, X, y, classes, sample_weight)
        if online is not None:
            online.cached_model = None
            state.pop("coef_", None)
            state.pop("intercept_", None)

    def _learn_batch(
        self, online: OnlineModel | None, X: Any, y: Any, classes: Any, weights: Any
    ) -> OnlineModel | None:
        """Return the updated streams, or None if all weights are 0."""
        if is_dask(X):
            raise TypeError(
                "partial_fit is sequential, but X is a Dask collection; call fit with "
                "learning_rate='auto', or loop over the partitions and compute each."
            )
        is_fitted = self._online is not None or "coef_" in self.__dict__
        reset = "n_features_in_" not in self.__dict__
        y, weights = match_targets(self, X, y, weights, reset=reset)
        X = read_X(self, X, reset=reset)
        targets = self._read_targets(y, X.shape[0])
        weights = read_weights(weights, X.shape[0])
        if is_fitted and weights is not None and not weights.any():
            as_design_matrix(X, 1).check_finite()
            return None
        known = getattr(self, "classes_", None)
        if targets.classes is not None:
            if classes is None:
                check_new_classes(known, targets.classes, X.shape[0])
            all_classes = self._collect_classes(known, targets.classes, classes)
            targets = targets.reindex_classes(all_classes)
        if online is None:
            initial = targets if known is None else Targets(targets.values, known)
            online = self._create_streams(initial, is_fitted)
        if targets.classes is None:
            if targets.count_scores(online.options.loss) != len(online.learners):
                raise ValueError(
                    f"y has shape {targets.values.shape}, but the model has "
                    f"{len(online.learners)} targets; pass one column for each."
                )
        elif known is not None and len(targets.classes) > len(known):
            check_stream_memory(online.options, targets, online.column_count)
            online = online.copy_with_classes(targets.classes)
        targets.check_class_weight(online.options.class_weight, classes is not None)
        try:
            online.learn_batch(X, targets, weights)
        except ValueError:
            try:  # The streams saw the rows in another order.
                as_design_matrix(X, 1).check_finite()
            except ValueError as error:
                raise error from None
            raise
        self._online, self.t_, self.n_iter_ = online, 1.0 + online.steps, 1
        self.objective_ = self.gap_ = self.history_ = None
        if targets.classes is not None:
            self.classes_ = targets.classes
        return online

    def _collect_classes(self, known: Any, batch_classes: Any, classes: Any) -> Any:
        """Return the union of the known classes, the batch's and `classes`."""
        if classes is not None:
            try:
                listed = list(classes) if isinstance(classes, Set) else classes
                declared = self._read_targets(listed, len(listed)).classes
            except TypeError, ValueError, IndexError:
                raise ValueError(
                    f"{format_argument('classes', classes)} is not a list of labels; "
                    "pass integers or strings, at least one and all of one type."
                ) from None
            assert declared is not None
            if merge_classes(declared, batch_classes) is not declared:
                raise ValueError(
                    f"y contains {np.setdiff1d(batch_classes, declared).tolist()}, "
                    f"which {format_argument('classes', declared.tolist())} lacks; "
                    "add them, or omit classes."
                )
            batch_classes = declared
        return batch_classes if known is None else merge_classes(known, batch_classes)

    def _create_streams(self, targets: Targets, is_fitted: bool) -> OnlineModel:
        check_uniform_penalty(self.__dict__, "partial_fit", "call fit")
        options = EstimatorOptions(self)
        if options.early_stopping and not is_fitted:
            raise ValueError(
                "early_stopping=True needs all rows at once; pass False, or call fit."
            )
        if options.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all rows at once; pass a dict from "
                "class to weight, as from compute_class_weight, or call fit."
            )
        online_options = OnlineOptions.from_estimator_options(options)
        check_stream_memory(online_options, targets, self.n_features_in_)
        point = (self.coef_, self.intercept_) if is_fitted else (None, None)
        earlier_rows = self._fit_row_count, self._fit_mean_weight
        if self._online is not None:
            earlier_rows = self._online.steps, self._online.mean_weight
        start = self._create_start(options, targets, *point)
        online = OnlineModel(online_options, targets, start, *earlier_rows)
        online.bounds = _copy_bounds(self.__dict__["bounds"])
        online.parameters = {
            name: dict(value) if type(value) is dict else value  # May be edited later.
            for name, value in self.get_params(deep=False).items()
            if name not in FIT_ONLY_PARAMETERS and name != "bounds"
        }
        return online

    def _export_state(self) -> dict[str, Any]:
        state = super()._export_state()
        for name in "_online", "_fit_row_count", "_fit_mean_weight":
            state["attributes"].pop(name, None)
        return state | {
            "fit_row_count": self._fit_row_count,
            "fit_mean_weight": self._fit_mean_weight,
            "partial_fit": self._online and self._online.export_state(),
        }

    def _import_state(self, state: dict[str, Any]) -> None:
        super()._import_state(state)
        self._fit_row_count = state["fit_row_count"]
        self._fit_mean_weight = state["fit_mean_weight"]
        if state["partial_fit"] is not None:
            self._online = OnlineModel.from_state(state["partial_fit"])
            self._online.parameters = LATER_PARAMETERS | self._online.parameters
