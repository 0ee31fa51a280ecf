"""The matrix X, in a form that the kernels read in place."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fastsgd._core.data import Matrix
from fastsgd._core.isa import get_kernels
from fastsgd._util.mapped_files import CHUNK_SIZE, is_mapped, write_temporary_array
from fastsgd._util.memory import UNCHECKED_BYTES, get_memory_limit
from fastsgd._util.threads import map_blocks
from fastsgd._util.validation import (
    Array,
    as_contiguous,
    as_numeric_array,
    create_nonfinite_error,
)

# Small enough for Ctrl-C to be prompt, large enough to amortize a call.
BLOCK_ENTRIES = 2**20
# With fewer dense rows, a product with several score columns is bound by reading those.
MIN_PRODUCT_ROWS = 64
# The fixed cost of visiting a row, in stored values.
ROW_OVERHEAD = 8
# Chunks per thread task in a conversion, which amortize scheduling the task.
CHUNKS_PER_TASK = 16

type Indices = NDArray[np.integer[Any]]


class DesignMatrix:
    """A matrix with a valid structure. `check_finite` validates its values.

    Attributes
    ----------
    source
        The NumPy array or SciPy matrix.
    values
        The stored values in row order, as flat float32 or float64.
    compiled
        The view that the kernels read.
    """

    is_sparse: ClassVar[bool]
    shape: tuple[int, int]
    source: Any
    values: NDArray[Any]
    compiled: Matrix

    @property
    def row_size(self) -> int:
        """The mean number of values that a row stores, and at least 1."""
        return max(1, len(self.values) // self.shape[0])

    @property
    def is_mapped(self) -> bool:
        """Whether the values are read from a file, which may not fit in memory."""
        return is_mapped(self.values)

    @property
    def byte_count(self) -> int:
        return self.values.nbytes

    def get_block_size(self, score_count: int = 1) -> int:
        size = BLOCK_ENTRIES // (score_count * (self.row_size + ROW_OVERHEAD))
        return max(1 if self.is_sparse or score_count == 1 else MIN_PRODUCT_ROWS, size)

    def get_row_blocks(self, score_count: int = 1) -> list[tuple[int, int]]:
        """Return (start, stop) ranges that depend only on the shape of the data."""
        n, block_size = self.shape[0], self.get_block_size(score_count)
        if n <= block_size:
            return [(0, n)]
        return [(i, min(i + block_size, n)) for i in range(0, n, block_size)]

    def check_finite(self, start: int = 0, stop: int | None = None) -> None:
        """Raise ValueError for the first NaN or infinity in these rows."""
        stored = self._get_value_slice(start, self.shape[0] if stop is None else stop)
        is_finite = np.isfinite(self.values[stored])
        if not is_finite.all():
            index = int(stored.start + is_finite.argmin())
            position = self._locate_value(index)
            raise create_nonfinite_error("X", position, self.values[index])

    def transpose(self) -> DesignMatrix:
        return as_design_matrix(self.source.T)

    def select_columns(self, columns: Indices) -> Any:
        """Return a copy of these columns, in the type of `source`."""
        raise NotImplementedError

    def matvec(self, x: Any) -> Any:
        """Return X·xᵀ, for x of shape (d,) or (k, d)."""
        return self.source @ x.T

    def get_row(self, index: int) -> tuple[Indices, NDArray[Any]]:
        """Return the columns that a row stores, and their values."""
        raise NotImplementedError

    def copy_rows(self, start: int, stop: int, out: Array) -> None:
        """Write the stored values of these rows to `out`, which holds zeros."""
        raise NotImplementedError

    def compute_column_medians(self, rows: range | Indices) -> Array | None:
        """Return each column's median over `rows`; None if none is worth centring."""
        raise NotImplementedError

    def iterate_column_blocks(self, dense_width: int) -> Iterator[Any]:
        """Yield float64 copies of consecutive columns; a sparse matrix is one block."""
        raise NotImplementedError

    @staticmethod
    def compute_row_gram(column_block: Any) -> Any:
        """Return B·Bᵀ as an array, for a B from `iterate_column_blocks`."""
        return column_block @ column_block.T

    def _get_value_slice(self, start: int, stop: int) -> slice:
        """Return the part of `values` that these rows store."""
        raise NotImplementedError

    def _locate_value(self, index: int) -> tuple[int, int]:
        """Return the row and the column of `values[index]`."""
        raise NotImplementedError


class DenseMatrix(DesignMatrix):
    is_sparse = False

    def __init__(self, X: Any, n_jobs: int | None) -> None:
        self.source = _convert_values(as_numeric_array("X", X), n_jobs)
        self.shape = _check_matrix_shape(self.source)
        self.values = self.source.reshape(-1)
        self.compiled = Matrix(self.shape, self.values)

    def select_columns(self, columns: Indices) -> Any:
        return self.source.take(columns, axis=1, mode="clip")  # The fastest mode.

    def get_row(self, index: int) -> tuple[Indices, NDArray[Any]]:
        return np.arange(self.shape[1]), self.source[index]

    def copy_rows(self, start: int, stop: int, out: Array) -> None:
        out[...] = self.source[start:stop]

    def compute_column_medians(self, rows: range | Indices) -> Array:
        index = slice(0, rows.stop, rows.step) if isinstance(rows, range) else rows
        medians: Array = np.sort(self.source[index], axis=0)[len(rows) // 2]
        return medians

    def iterate_column_blocks(self, dense_width: int) -> Iterator[Any]:
        for start in range(0, self.shape[1], dense_width):
            yield self.source[:, start : start + dense_width].astype(np.float64)

    def _get_value_slice(self, start: int, stop: int) -> slice:
        return slice(start * self.shape[1], stop * self.shape[1])

    def _locate_value(self, index: int) -> tuple[int, int]:
        return divmod(index, self.shape[1])


class CsrMatrix(DesignMatrix):
    """Canonical CSR: each row's indices are sorted and distinct."""

    is_sparse = True

    def __init__(self, X: Any, n_jobs: int | None) -> None:
        self.shape = _check_matrix_shape(X)
        self._set_arrays(X if X.format == "csr" else _convert_to_csr(X), n_jobs)

    def _set_arrays(self, X: Any, n_jobs: int | None) -> None:
        n = self.shape[0]
        arrays = X.data, X.indices, X.indptr
        if not (
            all(isinstance(array, np.ndarray) and array.ndim == 1 for array in arrays)
            and X.indices.dtype.kind in "iu"
            and X.indptr.dtype.kind in "iu"
            and len(X.indptr) == n + 1
            and X.indptr[0] == 0
            and len(X.data) == len(X.indices)
        ):
            raise _create_structure_error(
                "the sizes or types of data, indices and indptr differ"
            )
        is_int32 = X.indices.dtype == X.indptr.dtype == np.int32
        self.source = X
        self.values = _convert_values(as_numeric_array("X", X.data), n_jobs)
        self.indices = _convert_array(
            X.indices, np.int32 if is_int32 else np.int64, n_jobs
        )
        self.indptr = _convert_array(
            X.indptr, np.int32 if is_int32 else np.int64, n_jobs
        )
        self.compiled = Matrix(self.shape, self.values, self.indices, self.indptr)

        passes = get_kernels("passes")
        check = partial(passes.check_structure, self.compiled, len(self.values))
        status = max(map_blocks(check, self.get_row_blocks(), n_jobs))
        if status == passes.CsrStatus.INVALID_INDPTR:
            raise _create_structure_error(
                "indptr must be non-decreasing from 0 to the number of stored values"
            )
        if status == passes.CsrStatus.INVALID_INDEX:
            raise _create_structure_error(
                f"its indices must lie in 0..{self.shape[1] - 1}"
            )
        if status == passes.CsrStatus.NOT_CANONICAL:
            # A new matrix, since SciPy trusts a cached flag and sorts in place.
            arrays = self.values.astype(float), self.indices.copy(), self.indptr.copy()
            X = type(X)(arrays, shape=self.shape)
            X.sum_duplicates()
            self._set_arrays(X, n_jobs)

    @property
    def byte_count(self) -> int:
        return self.values.nbytes + self.indices.nbytes

    def select_columns(self, columns: Indices) -> Any:
        return self.source[:, columns]

    def get_row(self, index: int) -> tuple[Indices, NDArray[Any]]:
        stored = self._get_value_slice(index, index + 1)
        return self.indices[stored], self.values[stored]

    def copy_rows(self, start: int, stop: int, out: Array) -> None:
        stored = self._get_value_slice(start, stop)
        rows = np.arange(stop - start).repeat(np.diff(self.indptr[start : stop + 1]))
        out[rows, self.indices[stored]] = self.values[stored]

    def compute_column_medians(self, rows: range | Indices) -> Array | None:
        """Only a column that all of `rows` store gets a median other than 0."""
        indptr, last = self.indptr, len(rows) - 1
        stored = np.concatenate([np.arange(indptr[i], indptr[i + 1]) for i in rows])
        stored = stored[np.lexsort((self.values[stored], self.indices[stored]))]
        columns, values = self.indices[stored], self.values[stored]
        shifted_columns = columns[last:]
        starts = np.flatnonzero(columns[: len(shifted_columns)] == shifted_columns)
        # Indicators are already near 0, and verifying them would cost a data pass.
        starts = starts[(values[starts] != 1) | (values[starts + last] != 1)]
        if len(starts) == 0:
            return None
        medians = np.zeros(self.shape[1])
        medians[columns[starts]] = values[starts + last // 2]
        return medians

    def iterate_column_blocks(self, dense_width: int) -> Iterator[Any]:
        yield self.source.astype(np.float64)

    @staticmethod
    def compute_row_gram(column_block: Any) -> Any:
        return (column_block @ column_block.T).toarray()

    def _get_value_slice(self, start: int, stop: int) -> slice:
        return slice(self.indptr[start], self.indptr[stop])

    def _locate_value(self, index: int) -> tuple[int, int]:
        row = int(self.indptr.searchsorted(index, "right")) - 1
        return row, int(self.indices[index])


def as_design_matrix(X: Any, n_jobs: int | None = None) -> DesignMatrix:
    if isinstance(X, DesignMatrix):
        return X
    return (CsrMatrix if hasattr(X, "tocsr") else DenseMatrix)(X, n_jobs)


def _convert_values(array: NDArray[Any], n_jobs: int | None) -> NDArray[Any]:
    is_single_precision = array.dtype.kind == "f" and array.itemsize <= 4
    return _convert_array(
        array, np.float32 if is_single_precision else np.float64, n_jobs
    )


def _convert_array(array: NDArray[Any], dtype: Any, n_jobs: int | None) -> NDArray[Any]:
    """Convert a large array in chunks, and a mapped one into a temporary file."""
    if array.size <= CHUNK_SIZE or (
        array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    ):
        return as_contiguous(array, dtype)
    n = len(array)
    rows = max(8, CHUNK_SIZE * n // array.size)
    if is_mapped(array):
        chunks = (array[i : i + rows] for i in range(0, n, rows))
        return write_temporary_array(chunks, dtype).reshape(array.shape)
    out = np.empty(array.shape, dtype)

    def convert_rows(start: int, stop: int) -> None:
        for i in range(start, stop, rows):
            out[i : i + rows] = array[i : i + rows]

    starts = range(0, n, CHUNKS_PER_TASK * rows)
    map_blocks(
        convert_rows, [(i, min(i + CHUNKS_PER_TASK * rows, n)) for i in starts], n_jobs
    )
    return out


def _check_matrix_shape(X: Any) -> tuple[int, int]:
    if len(X.shape) != 2:
        raise ValueError(
            f"X has shape {X.shape}; pass a matrix of rows by columns "
            "(X.reshape(-1, 1) for one column, X.reshape(1, -1) for one row)."
        )
    if 0 in X.shape:
        raise ValueError(f"X has shape {X.shape}; pass at least one row and column.")
    return int(X.shape[0]), int(X.shape[1])


def _convert_to_csr(X: Any) -> Any:
    if X.shape[0] > UNCHECKED_BYTES and 8 * X.shape[0] > get_memory_limit():
        raise ValueError(
            f"X has {X.shape[0]:,} rows, whose indptr exceeds the memory limit; "
            "pass fewer rows."
        )
    # SciPy converts without checking indices, and its checks may edit the matrix.
    try:
        if X.format == "lil":
            sizes = [list(map(len, lists)) for lists in (X.rows, X.data)]
            if sizes[0] != sizes[1] or len(X.rows) != X.shape[0]:
                raise ValueError("its rows and data differ in length")
        X = X.copy()
        if X.format == "coo" and X.dtype.kind in "biu":
            X.data = X.data.astype(float)  # Duplicates must not wrap around.
        if hasattr(X, "check_format"):
            X.check_format(full_check=True)
            if np.any(X.indptr[1:] < X.indptr[:-1]):
                raise ValueError("indptr must be non-decreasing")
        return X.tocsr()
    except (ValueError, TypeError, OverflowError) as error:
        raise _create_structure_error(str(error)) from None


def _create_structure_error(reason: str) -> ValueError:
    return ValueError(
        f"X is a malformed sparse matrix: {reason}. Rebuild it from valid arrays."
    )
