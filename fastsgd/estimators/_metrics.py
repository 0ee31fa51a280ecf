"""Weighted means that compare (n, k) scores with the targets of their rows.

scikit-learn's metrics take longer to validate their input than a small fit takes, and
cannot be merged over partitions.
"""

import math
from typing import Any

import numpy as np
from scipy.special import log_softmax

from fastsgd._data.dataset import create_model
from fastsgd._data.local import LocalDataset
from fastsgd._data.matrix import as_design_matrix
from fastsgd._util.validation import Array
from fastsgd.estimators._model import predict_class_indices, predict_log_probabilities
from fastsgd.estimators._targets import Rows
from fastsgd.losses import LogLoss, Loss

# scikit-learn's `log_loss` clips probabilities at the machine epsilon.
MIN_LOG_PROBABILITY = math.log(np.finfo(float).eps)
# The logistic loss is below |score| + 1.
MAX_UNCLIPPED_SCORE = -MIN_LOG_PROBABILITY - 1


def compute_accuracy(scores: Array, rows: Rows) -> float:
    is_correct = predict_class_indices(scores) == rows.targets.values
    return float(np.average(is_correct, weights=rows.weights))


def compute_log_likelihoods(loss: Loss, all_scores: Array, rows: Rows) -> Array:
    """Return scikit-learn's "neg_log_loss", also if `rows` lacks some classes."""
    labels, classes = rows.targets
    assert classes is not None
    is_logistic = isinstance(loss, LogLoss) and len(classes) == 2
    if is_logistic and max(all_scores.max(), -all_scores.min()) < MAX_UNCLIPPED_SCORE:
        return -compute_mean_losses(loss, all_scores, rows)
    means = []
    for scores in all_scores:
        logs = predict_log_probabilities(loss, len(classes), scores)
        clipped = np.maximum(logs[np.arange(len(logs)), labels], MIN_LOG_PROBABILITY)
        means.append(np.average(clipped, weights=rows.weights))
    return np.array(means)


def compute_mean_losses(loss: Loss, all_scores: Array, rows: Rows) -> Array:
    """Return the mean loss of each (n, k) matrix, summed over the k problems."""
    _, targets, weights = rows
    model_count, row_count, score_count = all_scores.shape
    means = np.zeros(model_count)
    if loss.is_multiclass:
        for i, scores in enumerate(all_scores):
            logs = log_softmax(scores, axis=1)[np.arange(row_count), targets.values]
            means[i] = -np.average(logs, weights=weights)
        return means
    # With the scores as its only column, a data set evaluates the solver's own loss.
    matrix = as_design_matrix(np.zeros((row_count, 1)), 1)
    for index in range(score_count):
        y = targets.encode_for_model(index, loss)
        dataset = LocalDataset.from_matrix(matrix, y, weights, loss, 1)
        identity = create_model(dataset, np.ones(1), 0.0)
        for i, scores in enumerate(all_scores):
            matrix.values[:] = scores[:, index]
            means[i] += identity.compute_mean_loss(
                dataset.compiled, False, 0, row_count
            )
    return means


def compute_squared_errors(loss: Loss, scores: Array, rows: Rows) -> Any:
    """Return the mean squared error of each target."""
    y = rows.get_target_matrix()
    if y.shape != scores.shape:
        raise ValueError(
            f"y has {y.shape[1]} columns, but the model has {scores.shape[1]} targets; "
            "pass one column for each."
        )
    return np.average((y - loss.apply_inverse_link(scores)) ** 2, 0, rows.weights)


def compute_explained_fraction(errors: Any, null_errors: Any) -> float:
    """Return R² or D². A constant target scores 1 if its error is 0, and else 0."""
    ratios = np.divide(errors, null_errors, out=np.sign(errors), where=null_errors > 0)
    return float(1 - ratios.mean())
