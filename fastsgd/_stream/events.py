"""Convert dicts and frames to the sparse rows of a Stream with `hash_bits`."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastsgd._core import hashing
from fastsgd._data.matrix import CsrMatrix
from fastsgd._util.frames import is_frame, is_pandas, iterate_columns
from fastsgd._util.validation import check_real, format_argument

# The number of columns must fit in an int32, like the indices.
MAX_HASH_BITS = 30
# Raised for a column without an Arrow form, and by pandas without pyarrow.
ARROW_EXPORT_ERRORS = (
    ImportError,
    NotImplementedError,
    OverflowError,
    TypeError,
    ValueError,
)


class HashedMatrix(CsrMatrix):
    """Hashed rows, which are canonical and finite by construction. Needs no SciPy."""

    def __init__(self, rows: hashing.HashedRows) -> None:
        self.source = self.compiled = rows
        self.shape = rows.shape
        self.values, self.indices, self.indptr = rows.values, rows.indices, rows.indptr


def check_hash_bits(hash_bits: Any) -> int | None:
    if hash_bits is None:
        return None
    if check_real("hash_bits", hash_bits) not in range(1, MAX_HASH_BITS + 1):
        raise ValueError(
            f"{format_argument('hash_bits', hash_bits)} is invalid; pass an integer "
            f"from 1 to {MAX_HASH_BITS}, such as 20 for 2**20 columns."
        )
    return int(hash_bits)


def hash_events(X: Any, hash_bits: int | None) -> tuple[HashedMatrix, bool] | None:
    """Return the hashed rows and whether X is one event; None if X is a matrix."""
    if type(X) is hashing.HashedRows:  # An event that the single-row path declined.
        return HashedMatrix(X), True
    first = X[0] if isinstance(X, list | tuple) and X else X
    if hash_bits is None:
        if _is_mapping(first):
            raise TypeError(
                "X holds a dict, but this Stream has hash_bits=None; pass an array, "
                "or create the Stream with hash_bits, such as hash_bits=20."
            )
        return None
    if is_frame(X):
        columns = tuple(_open_column(*item) for item in iterate_columns(X))
        return HashedMatrix(hashing.hash_columns(columns, len(X), hash_bits)), False
    if _is_event(X):
        return HashedMatrix(hashing.hash_dict(_as_dict(X), hash_bits)), True
    if _is_event(first) or (isinstance(X, list | tuple) and not X):
        events = tuple(
            event if type(event) is dict else _convert_event(event, row)
            for row, event in enumerate(X)
        )
        return HashedMatrix(hashing.hash_dicts(events, hash_bits)), False
    return None


def _is_mapping(value: Any) -> bool:
    # SciPy's DOK matrices are dicts.
    return isinstance(value, Mapping) and not hasattr(value, "tocsr")


def _is_event(value: Any) -> bool:
    return _is_mapping(value) or (is_pandas(value) and value.ndim == 1)


def _convert_event(event: Any, row: int) -> dict[Any, Any]:
    if not _is_event(event):
        raise TypeError(
            f"{format_argument(f'X[{row}]', event)} is not an event; "
            "pass a dict for each row, or {} for a row without features."
        )
    return _as_dict(event)


def _as_dict(event: Any) -> dict[Any, Any]:
    items = event if type(event) is dict else dict(event.items())
    if len(items) < len(event):
        [(key, _)] = Counter(event.keys()).most_common(1)
        raise ValueError(f"X repeats the key {key!r} in a row; make its keys distinct.")
    return items


def _open_column(key: Any, column: Any) -> hashing.Column:
    """Read a column through Arrow if possible, and otherwise as Python objects."""
    # An export of objects would infer one type for them all.
    if not (is_pandas(column) and column.dtype == object):
        with suppress(*ARROW_EXPORT_ERRORS):
            return hashing.ArrowColumn(key, column)
    items = column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()
    return hashing.ObjectColumn(key, items)
