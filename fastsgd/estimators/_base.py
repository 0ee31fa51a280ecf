"""What all four estimators share: the fitted model, its predictions and its pickle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fastsgd._util.frames import is_dask
from fastsgd._util.serialization import add_format_version, upgrade_state
from fastsgd._util.validation import Array, check_unmasked
from fastsgd.estimators import _input, _model
from fastsgd.estimators._fitting import fit_models
from fastsgd.estimators._model import Model, set_model
from fastsgd.estimators._monitor import merge_histories
from fastsgd.estimators._options import EstimatorOptions, find_loss
from fastsgd.estimators._problems import Problems
from fastsgd.estimators._targets import Rows, Targets
from fastsgd.losses import LOSSES, as_loss

# The defaults of the parameters that a stored estimator may lack.
LATER_PARAMETERS = {"penalty_weight": None, "penalty_groups": None}


def import_dask_backend() -> Any:
    """Import Dask only for Dask input, since it is optional."""
    from fastsgd.estimators import _dask

    return _dask


class LinearEstimator(BaseEstimator):
    loss: Any
    n_jobs: int | None
    coef_: Any
    intercept_: Array
    n_features_in_: int
    objective_: float | None
    history_: dict[str, Any] | None
    _read_targets: Callable[[Any, int], Targets]

    def _store_parameters(self, init_locals: dict[str, Any]) -> None:
        for name, value in init_locals.items():
            if name != "self":
                setattr(self, name, value)

    @contextmanager
    def _roll_back_on_error(self) -> Iterator[None]:
        attributes = dict(self.__dict__)
        try:
            yield
        except BaseException:
            self.__dict__ = attributes
            raise

    def _create_problems(self, X: Any, y: Any, sample_weight: Any) -> Any:
        y, weights = _input.match_targets(self, X, y, sample_weight, reset=True)
        if is_dask(X):
            backend = import_dask_backend()
            return backend.DaskProblems(self, self._read_targets, X, y, weights)
        X = _input.read_X(self, X, reset=True)
        targets, options = self._read_targets(y, X.shape[0]), EstimatorOptions(self)
        options.check_targets(targets, X.shape[0])
        weights = _input.read_weights(weights, X.shape[0])
        return Problems(options, Rows(X, targets, weights))

    def _fit_model(self, problems: Problems, alpha: float, start: Model | None) -> None:
        results, monitors = fit_models(problems, alpha, start)
        model = Model.from_results(results)
        if problems.options.loss.is_multiclass:  # Only their differences matter.
            model.intercept[:] -= model.intercept.mean()
        set_model(self, model, problems.targets.classes)
        is_certified, row_count = problems.options.schedule is None, problems.row_count
        self.objective_ = sum(result.objective or 0.0 for result in results)
        self.gap_ = sum(r.gap or 0.0 for r in results) if is_certified else None
        self.history_ = merge_histories(monitors)
        steps = int(self.history_["steps"][-1])
        self.n_iter_ = max(1, steps) if is_certified else -(-steps // row_count)
        self.t_ = 1.0 + (self.n_iter_ * row_count if is_certified else steps)

    def _compute_scores(self, X: Any) -> Array:
        if "coef_" not in self.__dict__:
            check_is_fitted(self)
        coef = self.coef_[None] if self.coef_.ndim == 1 else self.coef_
        X = _input.read_X(self, X, reset=False)
        return _model.compute_scores(X, coef, self.intercept_, self.n_jobs)

    def _compute_metric(
        self, score_in_memory: Any, X: Any, y: Any, sample_weight: Any
    ) -> float:
        check_unmasked("sample_weight", sample_weight)  # scikit-learn drops masks.
        y, weights = _input.match_targets(self, X, y, sample_weight, reset=False)
        if not is_dask(X):
            return float(score_in_memory(X, y, weights))
        backend = import_dask_backend()
        return float(backend.score_estimator(self, self._read_targets, X, y, weights))

    def sparsify(self) -> Self:
        """Store `coef_` in CSR form, following scikit-learn's `sparse_interface`."""
        check_is_fitted(self)
        is_array = get_config()["sparse_interface"] == "sparray"
        csr_class = sparse.csr_array if is_array else sparse.csr_matrix
        self.coef_ = csr_class(self.coef_.reshape(-1, self.coef_.shape[-1]))
        return self

    def densify(self) -> Self:
        """Store `coef_` as a dense array."""
        check_is_fitted(self)
        if hasattr(self.coef_, "toarray"):
            model = Model(self.coef_.toarray(), self.intercept_)
            set_model(self, model, getattr(self, "classes_", None))
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return add_format_version(self._export_state())

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._import_state(upgrade_state(self, "estimator", state))

    def _export_state(self) -> dict[str, Any]:
        return {"attributes": dict(self.__dict__)}

    def _import_state(self, state: dict[str, Any]) -> None:
        self.__dict__.update(LATER_PARAMETERS | state["attributes"])


def _check_has_probabilities(estimator: LinearEstimator) -> bool:
    loss = find_loss(estimator)
    if loss is None or not loss.has_probabilities:
        names = [name for name, other in LOSSES.items() if other.has_probabilities]
        raise AttributeError(
            f"loss={estimator.loss!r} gives no probabilities; pass one of {names}, "
            "or use CalibratedClassifierCV."
        )
    return True


# The methods below test for an ndarray first, which saves a call in one-row prediction.


class Classifier(ClassifierMixin, LinearEstimator):
    _read_targets = staticmethod(_input.read_class_targets)

    def decision_function(self, X: Any) -> Any:
        """Return scores of shape (n, k), or (n,) for the second of two classes."""
        if type(X) is not np.ndarray and is_dask(X):
            return import_dask_backend().predict_lazily(self, X, _model.predict_margins)
        return _model.predict_margins(self._compute_scores(X))

    def predict(self, X: Any) -> Any:
        """Return the class with the highest score for each row."""
        if type(X) is not np.ndarray and is_dask(X):
            check_is_fitted(self)
            predict = partial(_model.predict_labels, self.classes_)
            return import_dask_backend().predict_lazily(self, X, predict)
        scores = self._compute_scores(X)
        return _model.predict_labels(self.classes_, scores)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the weighted accuracy of `predict`."""
        return self._compute_metric(super().score, X, y, sample_weight)

    @available_if(_check_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Any:
        """Return probabilities of shape (n, k), in the order of `classes_`."""
        return np.exp(self._predict_log_probabilities(X))

    @available_if(_check_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba`, without its underflow."""
        return self._predict_log_probabilities(X)

    def _predict_log_probabilities(self, X: Any) -> Any:
        if "classes_" not in self.__dict__:
            check_is_fitted(self)
        loss, class_count = as_loss(self.loss), len(self.classes_)
        predict = partial(_model.predict_log_probabilities, loss, class_count)
        if type(X) is not np.ndarray and is_dask(X):
            return import_dask_backend().predict_lazily(self, X, predict)
        return predict(self._compute_scores(X))


class Regressor(RegressorMixin, LinearEstimator):
    _read_targets = staticmethod(_input.read_real_targets)

    def predict(self, X: Any) -> Any:
        """Return shape (n,), or (n, m) for m targets; with a log link, the mean."""
        if type(X) is not np.ndarray and is_dask(X):
            predict = partial(_model.predict_values, as_loss(self.loss))
            return import_dask_backend().predict_lazily(self, X, predict)
        scores = self._compute_scores(X)
        return _model.predict_values(as_loss(self.loss), scores)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the weighted R² of `predict`, averaged over the targets."""
        return self._compute_metric(super().score, X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        loss = find_loss(self)
        tags.target_tags.positive_only = bool(loss and loss.has_nonnegative_targets)
        return tags
