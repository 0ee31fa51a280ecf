"""Restrict a wide problem to the span of its rows (the representer theorem).

With only l2 or a ball around the origin, the optimum is w = Xᵀa. For XXᵀ = UᵀU, the
problem on the n columns of Uᵀ has the same scores and the same norms.
"""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastsgd._util.validation import Array
from fastsgd.constraints import Ball, ConvexSet, Unconstrained
from fastsgd.penalties import Penalty
from fastsgd.risk import EmpiricalRisk

# Multiplications in a matrix product of about a tenth of a second.
SLICE_PRODUCTS = 2**31
# A pivot below this fraction of the largest is the rounding of the rows' Gram matrix.
MIN_PIVOT = 1e-14
MAX_COPY_SIZE = 2**22  # Entries of X per block of columns.


class ReducedProblem(NamedTuple):
    risk: EmpiricalRisk  # over the same rows, without its penalties
    constraint: ConvexSet
    start: Array
    expand_solution: Callable[[Array], Array]


def replace_matrix(risk: EmpiricalRisk, X: Any) -> EmpiricalRisk:
    return EmpiricalRisk(
        X,
        risk.local_dataset.targets,
        risk.loss,
        sample_weight=risk.local_dataset.weights,
        fit_intercept=risk.fit_intercept,
        n_jobs=risk.dataset.n_jobs,
    )


def supports(
    risk: EmpiricalRisk, constraint: ConvexSet, penalty: Penalty, max_columns: int
) -> bool:
    if not risk.dataset.supports_random_access:
        return False
    matrix = risk.local_dataset.matrix
    return (
        isinstance(constraint, Ball | Unconstrained)
        and constraint.contains_origin
        and not penalty.l1
        and risk.penalty.weights is None
        and risk.n_rows <= max_columns
        # Column blocks of a mapped CSR matrix would copy all of it.
        and not (matrix.is_sparse and matrix.is_mapped)
    )


def reduce_problem(
    risk: EmpiricalRisk, constraint: ConvexSet, x: Array
) -> Iterator[ReducedProblem | None]:
    """Yield None after each slice of the computation, and then the problem."""
    matrix, n = risk.local_dataset.matrix, risk.n_rows
    block_width = max(1, min(MAX_COPY_SIZE // n, SLICE_PRODUCTS // n**2))
    gram = np.zeros((n, n))
    for index, block in enumerate(matrix.iterate_column_blocks(block_width)):
        if index:
            yield None
        gram += matrix.compute_row_gram(block)
    factor, pivots = yield from _factorize_pivoted(gram)
    if not pivots:
        return
    triangle = factor[:, pivots]  # Upper triangular; the basis is triangle⁻ᵀ·X[pivots].

    def expand_solution(reduced: Array) -> Array:
        solved = reduced.copy()
        for i in reversed(range(len(pivots))):
            solved[..., i] -= solved[..., i + 1 :] @ triangle[i, i + 1 :]
            solved[..., i] /= triangle[i, i]
        row_coefficients = np.zeros((*reduced.shape[:-1], n))
        row_coefficients[..., pivots] = solved
        blocks = matrix.iterate_column_blocks(block_width)
        expanded = np.concatenate(
            [row_coefficients @ block for block in blocks], axis=-1
        )
        return constraint.project_unchecked(expanded)

    start = risk.local_dataset.compute_scores(x, np.zeros(risk.shape[:-1]))[pivots].T
    for i in range(len(pivots)):
        start[:, i] /= triangle[i, i]
        start[:, i + 1 :] -= start[:, i, None] * triangle[i, i + 1 :]
    start = start.reshape(*risk.shape[:-1], -1)
    start = constraint.project_unchecked(start)
    yield ReducedProblem(
        replace_matrix(risk, factor.T),
        constraint,
        start,
        expand_solution,
    )


def _factorize_pivoted(gram: Array) -> Generator[None, None, tuple[Array, list[int]]]:
    """Return U with UᵀU = `gram` and its pivot columns, by pivoted Cholesky.

    Overwrites `gram`. Unlike a LAPACK call, it yields after each block of rows.
    """
    n = len(gram)
    factor, diagonal = np.zeros((n, n)), gram.diagonal().copy()
    min_pivot = MIN_PIVOT * diagonal.max()
    block_size = max(1, SLICE_PRODUCTS // (4 * n**2))
    pivots: list[int] = []
    for rank in range(n):
        pivot, first = int(diagonal.argmax()), rank - rank % block_size
        if diagonal[pivot] <= min_pivot:
            break
        if rank and rank == first:
            block = factor[rank - block_size : rank]
            gram -= block.T @ block
            yield None
        row = gram[pivot] - factor[first:rank, pivot] @ factor[first:rank]
        row[pivots], row[pivot] = 0.0, diagonal[pivot]
        factor[rank] = row / np.sqrt(diagonal[pivot])
        diagonal -= factor[rank] ** 2
        diagonal[pivot] = 0.0
        pivots.append(pivot)
    return factor[: len(pivots)], pivots
