"""Convert `penalty_weight` and `penalty_groups` to one value per coefficient."""

import reprlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastsgd._util.labels import Axes, Labels, are_strings, get_axes, reorder_axes
from fastsgd._util.validation import (
    Array,
    as_finite_array,
    check_positive,
    check_unmasked,
    format_argument,
)

type IndexArray = NDArray[np.intp]


def convert_weights(value: Any, shape: tuple[int, ...], axes: Axes) -> Array | None:
    """Return a new array of this shape, or None if every weight is 1."""
    name = "penalty_weight"
    if value is None:
        return None
    if isinstance(value, Mapping):
        weights = np.ones(shape[-1])
        for key, indices in _iterate_keys(name, value, shape[-1], axes[-1]):
            location = f"{name}[{key!r}]"
            weights[indices] = check_positive(location, value[key], allow_zero=True)
    else:
        weights = as_finite_array(name, value)
        if weights.ndim and (weights < 0).any():
            index = np.argwhere(weights < 0)[0].tolist()
            check_positive(f"{name}{index}", weights[*index], allow_zero=True)
    weights = _broadcast_argument(name, weights, value, shape, axes)
    return None if (weights == 1).all() else weights


def convert_groups(value: Any, shape: tuple[int, ...], axes: Axes) -> IndexArray | None:
    """Return group indices from 0, or None if each coefficient is its own group."""
    name, column_count = "penalty_groups", shape[-1]
    if value is None:
        return None
    if isinstance(value, str):
        if value != "columns":
            raise ValueError(
                f"{format_argument(name, value)} is unknown; pass 'columns', one "
                "label per column, or a mapping from column name to label."
            )
        labels = np.arange(column_count)
    elif isinstance(value, Mapping):
        labels = np.array([object() for _ in range(column_count)])
        for key, indices in _iterate_keys(name, value, column_count, axes[-1]):
            for index in indices:
                labels[index] = value[key]
    else:
        check_unmasked(name, value)
        # As objects, the items of a list keep their types: 1 differs from "1".
        labels = np.asarray(value, None if isinstance(value, np.ndarray) else object)
    groups: IndexArray = _broadcast_argument(
        name, _encode_labels(labels), value, shape, axes
    )
    return None if groups.max(initial=-1) + 1 == groups.size else groups


def check_constant_weights(weights: Array, groups: IndexArray, columns: Labels) -> None:
    """Raise ValueError if two coefficients of one group have different weights."""
    first_members = np.unique(groups, return_index=True)[1][groups.ravel()]
    differs = weights.ravel() != weights.ravel()[first_members]
    if differs.any():
        members = int(first_members[differs.argmax()]), int(differs.argmax())
        labels = columns or range(groups.shape[-1])
        first, second = (
            f"{weights.flat[j]:g} for column {labels[j % len(labels)]!r}"
            for j in members
        )
        raise ValueError(
            f"penalty_weight is {first} and {second}, which penalty_groups puts in "
            "one group; pass the same weight for all members of a group."
        )


def _iterate_keys(
    name: str, mapping: Mapping[Any, Any], column_count: int, columns: Labels
) -> Iterator[tuple[Any, list[int]]]:
    """Yield each key with its columns. Beside string labels, an integer is an index."""
    indices: dict[Any, list[int]] = {}
    for index, label in enumerate(columns or ()):
        indices.setdefault(label, []).append(index)
    remedy = f"pass one of {reprlib.repr(list(indices))}"
    if not indices:
        remedy = f"pass an index from 0 to {column_count - 1}, or X as a data frame"
    if are_strings(list(indices)):
        indices |= {index: [index] for index in range(column_count)}
    keys: dict[int, Any] = {}
    for key in mapping:
        if key not in indices:
            raise ValueError(
                f"{name} has the key {key!r}, which is not a column of X; {remedy}."
            )
        if (other := keys.setdefault(indices[key][0], key)) is not key:
            raise ValueError(
                f"{name} has both {other!r} and {key!r} for one column; keep one."
            )
        yield key, indices[key]


def _encode_labels(labels: NDArray[Any]) -> IndexArray:
    """Return an index for each label; equal labels share one."""
    if labels.dtype.kind in "biuSU":
        return np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
    indices: dict[Hashable, int] = {}
    encoded = np.empty(labels.shape, np.intp)
    for position, label in enumerate(labels.ravel().tolist()):
        try:
            encoded.flat[position] = indices.setdefault(label, len(indices))
            is_valid = label is not None and bool(label == label)
        except TypeError:  # Unhashable, or the missing value of pandas.
            is_valid = False
        if not is_valid:
            raise ValueError(
                f"penalty_groups contains {reprlib.repr(label)}, which is not a label; "
                "pass an integer or a string for each column."
            )
    return encoded


def _broadcast_argument(
    name: str, array: NDArray[Any], value: Any, shape: tuple[int, ...], axes: Axes
) -> NDArray[Any]:
    """Return a read-only copy of `array`, ordered by the labels of `value`."""
    if array.shape not in (shape, shape[-1:]):
        shapes = " or ".join(map(str, dict.fromkeys((shape[-1:], shape))))
        raise ValueError(
            f"{name} has shape {array.shape}; pass shape {shapes}, or a mapping with "
            "column names as keys."
        )
    array = reorder_axes(name, array, get_axes(value), axes)
    array = np.broadcast_to(array, shape).copy()
    array.flags.writeable = False
    return array
