from collections.abc import Iterable
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from fastsgd._core.data import Matrix
from fastsgd._util.validation import Array

@final
class HashedRows(Matrix):
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def values(self) -> Array: ...
    @property
    def indices(self) -> NDArray[np.int32]: ...
    @property
    def indptr(self) -> NDArray[np.int32]: ...

@disjoint_base
class Column: ...

@final
class ObjectColumn(Column):
    def __new__(cls, key: Any, source: Iterable[Any]) -> Self: ...

@final
class ArrowColumn(Column):
    def __new__(cls, key: Any, source: Any) -> Self: ...

@final
class ArrowChunk: ...

def hash_dict(event: dict[Any, Any], hash_bits: int, /) -> HashedRows: ...
def hash_dicts(events: tuple[dict[Any, Any], ...], hash_bits: int) -> HashedRows: ...
def hash_columns(
    columns: tuple[Column, ...], row_count: int, hash_bits: int
) -> HashedRows: ...
