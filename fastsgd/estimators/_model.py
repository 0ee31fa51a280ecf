"""A coefficient matrix with its intercepts, and the predictions that it gives."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from fastsgd._data.matrix import as_design_matrix
from fastsgd._solvers.kkt_check import find_used_columns
from fastsgd._util.mapped_files import CHUNK_SIZE
from fastsgd._util.validation import Array
from fastsgd.losses import Loss
from fastsgd.result import Result

# Scores within this relative distance are tied. Their last digits depend on the order
# of summation, and so on how many rows are scored at once.
TIE_RTOL = 1e-12
# Up to this fraction of the columns, copying those in use costs less than it saves.
MAX_SELECTED_FRACTION = 0.5


class Model(NamedTuple):
    """Shapes (k, d) and (k,), also for k = 1."""

    coef: Array
    intercept: Array

    @classmethod
    def from_results(cls, results: Sequence[Result]) -> Model:
        coef = np.array([result.x for result in results])
        intercept = np.array([result.intercept for result in results])
        return cls(coef.reshape(-1, coef.shape[-1]), intercept.ravel())

    def get_start(self, index: int, model_count: int, steps: int = 0) -> Result:
        """Return the part that belongs to one problem, as an `x0`."""
        if model_count < len(self.coef):
            return Result(self.coef.copy(), self.intercept.copy(), None, steps)
        x, intercept = self.coef[index].copy(), float(self.intercept[index])
        return Result(x, intercept, None, steps)


def set_model(estimator: Any, model: Model, classes: NDArray[Any] | None) -> None:
    estimator.coef_, estimator.intercept_ = model
    if classes is not None:
        estimator.classes_ = classes
    elif len(model.coef) == 1:
        estimator.coef_ = model.coef[0]


def as_dense(matrix: Any) -> Any:
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix


@np.errstate(over="ignore", invalid="ignore")
def compute_scores(X: Any, coef: Any, intercept: Any, n_jobs: int | None) -> Array:
    """Return the (n, k) scores, or raise ValueError if X is not finite."""
    scores: Array
    if type(X) is type(coef) is np.ndarray and X.dtype.kind != "O":
        if X.dtype == coef.dtype or (X.size < CHUNK_SIZE and X.itemsize <= 8):
            scores = X.dot(coef.T) if X.size < CHUNK_SIZE else X @ coef.T
        else:  # NumPy would convert all of X at once.
            chunks = np.array_split(X, 1 + X.size // CHUNK_SIZE)
            scores = np.concatenate([chunk.astype(float) @ coef.T for chunk in chunks])
    else:
        matrix = as_design_matrix(X, n_jobs)
        if hasattr(coef, "toarray"):
            matrix.check_finite()  # The product skips some columns.
        elif not matrix.is_sparse:
            return compute_scores(matrix.source, np.asarray(coef), intercept, n_jobs)
        product = matrix.matvec(coef)
        scores = product.toarray() if hasattr(product, "toarray") else product
    scores += intercept
    if np.count_nonzero(np.isfinite(scores)) < scores.size:
        as_design_matrix(X, n_jobs).check_finite()
    return np.asarray(scores)


def compute_model_scores(
    models: Sequence[Model], X: Any, n_jobs: int | None = 1
) -> Array:
    """Return each model's (n, k) scores, from one read of X."""
    coef, intercept = map(np.concatenate, zip(*models, strict=True))
    columns = find_used_columns(coef)
    if 0 < len(columns) <= MAX_SELECTED_FRACTION * X.shape[1]:
        X, coef = as_design_matrix(X, n_jobs).select_columns(columns), coef[:, columns]
    scores = compute_scores(X, coef, intercept, n_jobs)
    return scores.reshape(len(scores), len(models), -1).swapaxes(0, 1)


def predict_class_indices(scores: Array) -> Any:
    """Return the index of each row's first score that ties with its maximum."""
    if scores.shape[1] == 1:
        return (scores[:, 0] > 0).view(np.uint8)
    if len(scores) == 1:  # The same rule, without the overhead of NumPy's calls.
        row = scores[0].tolist()
        maximum = max(row)
        threshold = maximum * (1 - math.copysign(TIE_RTOL, maximum))
        for index, score in enumerate(row):
            if score >= threshold:
                return np.array([index])
    maxima = np.take_along_axis(scores, scores.argmax(axis=1)[:, None], axis=1)
    return (scores >= maxima * (1 - np.copysign(TIE_RTOL, maxima))).argmax(axis=1)


def predict_labels(classes: NDArray[Any], scores: Array) -> Any:
    # A stream may have seen only one class so far.
    return classes.take(predict_class_indices(scores), mode="clip")


def predict_log_probabilities(loss: Loss, class_count: int, scores: Array) -> Any:
    if scores.shape[1] < class_count:  # One score for two classes.
        return loss.compute_log_probabilities(np.hstack([-scores, scores]))
    return log_softmax(loss.compute_log_probabilities(scores), axis=1)


def predict_margins(scores: Array) -> Array:
    if scores.shape[1] == 2:
        return scores[:, 1] - scores[:, 0]
    return scores[:, 0] if scores.shape[1] == 1 else scores


def predict_values(loss: Loss, scores: Array) -> Array:
    values = loss.apply_inverse_link(scores)
    return values[:, 0] if values.shape[1] == 1 else values
