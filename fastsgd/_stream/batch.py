"""Validate and score the rows that are passed to a Stream."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsgd._core.data import Dataset
from fastsgd._core.isa import get_kernels
from fastsgd._data.matrix import DesignMatrix, as_design_matrix
from fastsgd._data.targets import check_targets, check_weights
from fastsgd._stream.events import HashedMatrix, hash_events
from fastsgd._stream.options import StreamOptions
from fastsgd._util.frames import is_dask
from fastsgd._util.labels import merge_column_labels
from fastsgd._util.validation import Array, as_numeric_array


class Batch(NamedTuple):
    matrix: DesignMatrix
    targets: Array
    weights: Array | None
    dataset: Dataset


def merge_stream_columns(
    X: Any, known: list[Any] | None, options: StreamOptions
) -> list[Any] | None:
    """Return the stream's column labels, which X's must not contradict."""
    if options.hash_bits is not None:
        return known
    source = "this stream's earlier rows, x0 or constraint have"
    return merge_column_labels("X", X, known, source)


def as_rows(X: Any, dim: int | None, options: StreamOptions) -> tuple[Any, bool]:
    """Return X with two axes, and whether it had one."""
    if type(X) is not np.ndarray and is_dask(X):
        raise TypeError(
            "A Stream is sequential, but X is a Dask collection; loop over the "
            "partitions and compute each, or use minimize, or an estimator's fit with "
            "learning_rate='auto'."
        )
    if type(X) is not np.ndarray and (hashed := hash_events(X, options.hash_bits)):
        return hashed
    if not hasattr(X, "tocsr"):
        X = as_numeric_array("X", X)
    shape = X.shape
    if not shape:
        raise ValueError(f"X={X} is a number; pass a row, or a matrix of rows.")
    if dim not in (None, shape[-1]):
        raise ValueError(
            f"X has shape {shape}, but this stream has {dim} columns; "
            f"pass shape (n, {dim}), or ({dim},) for one row."
        )
    return (X.reshape(1, shape[0]), True) if len(shape) == 1 else (X, False)


def check_batch(options: StreamOptions, X: Any, y: Any, sample_weight: Any) -> Batch:
    matrix = as_design_matrix(X, 1)
    n = matrix.shape[0]
    targets, _, score_count = check_targets(_wrap_scalar("y", y, n), n, options.loss)
    if score_count > options.score_count:
        raise ValueError(
            f"y contains the label {score_count - 1}, but "
            f"n_classes={options.n_classes}; pass labels in "
            f"0..{options.score_count - 1}, or call add_class()."
        )
    weights, _ = check_weights(_wrap_scalar("sample_weight", sample_weight, n), n)
    dataset = options.compile_dataset(matrix.compiled, targets, weights)
    for block in () if isinstance(matrix, HashedMatrix) else matrix.get_row_blocks():
        if not math.isfinite(
            get_kernels("passes").compute_row_norms(dataset, *block)[0]
        ):
            matrix.check_finite(*block)
    return Batch(matrix, targets, weights, dataset)


def compute_scores(learner: Any, matrix: DesignMatrix) -> Any:
    """Return X·w + b, which is not finite if X is not or if it overflows."""
    if matrix.is_sparse:
        return learner.score_sparse_rows(matrix.compiled)
    x, intercept = learner.read_point()
    with np.errstate(over="ignore", invalid="ignore"):
        return matrix.matvec(x) + intercept


def _wrap_scalar(name: str, value: Any, row_count: int) -> Any:
    """Accept a scalar as the value of a single row."""
    if row_count > 1 or (value is None and name != "y"):
        return value
    array = as_numeric_array(name, value)
    return array if array.ndim else array[None]
