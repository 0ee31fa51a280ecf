"""Build the adaptive learner, and move its per-column state to and from arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastsgd._core.isa import get_kernels
from fastsgd._core.layout import Layout
from fastsgd._descent import create_constraint_arguments
from fastsgd._stream.options import StreamOptions
from fastsgd._util.validation import Array, check_shape

# A full covariance costs d² per row and class: about 4 µs at this many columns.
MAX_COVARIANCE_COLUMNS = 128
MAX_COVARIANCE_SIZE = 2**18  # In doubles; more classes would leave the L2 cache.
# The experts' gains. Two keep a wide model's checkpoint under 40 bytes per column, and
# halve the projections.
GAINS, WIDE_GAINS = (1, 3, 12, 48), (1, 6)
MAX_NARROW_COLUMNS = 1024
MIN_HALF_LIFE = 0.25  # Earlier rows then weigh 6%; less would make P ill-conditioned.

type Arrays = dict[str, NDArray[Any]]


def create_filter(
    options: StreamOptions,
    dim: int,
    x0: Array | None,
    centered_columns: ArrayLike = (),
    centers: ArrayLike = (),
    has_covariance: bool | None = None,
    is_temporary: bool = False,
) -> Any:
    """Return a filter at `x0`, which must be feasible. It needs `apply_state`."""
    core, constraint = get_kernels("descent"), options.get_constraint(dim)
    k, l1 = options.score_count, options.penalty.get_proximal_l1(constraint)
    layout = Layout(dim, k, dim > MAX_COVARIANCE_COLUMNS)
    box, ball, projection = create_constraint_arguments(constraint, layout)
    if ball or projection:  # Every step then visits every coefficient.
        layout = Layout(dim, k, False)
        projection = (
            core.BallProjection(layout, *ball)
            if ball
            else constraint.create_projection(layout)
        )
    if has_covariance is None:
        has_covariance = (
            dim <= MAX_COVARIANCE_COLUMNS and k * dim**2 <= MAX_COVARIANCE_SIZE
        )
    has_covariance &= not (l1 or box or projection)
    columns = np.asarray(centered_columns, np.int64)
    if has_covariance:
        all_centers = np.zeros(dim)
        all_centers[columns] = centers
        columns, centers = np.arange(dim), all_centers
    gains = WIDE_GAINS if projection or dim > MAX_NARROW_COLUMNS else GAINS
    half_life = options.half_life
    has_fixed_weights = half_life or options.average in ("uniform", "weighted")
    return core.AdaptiveLearner(
        options.loss,
        layout,
        options.fit_intercept,
        options.l2,
        l1,
        box,
        projection,
        gains[:1] if has_fixed_weights else gains,
        2 ** (1 / max(half_life, MIN_HALF_LIFE)) if half_life else 1.0,
        options.average == "weighted",
        has_covariance,
        columns,
        np.asarray(centers, np.float64),
        x0,
        is_temporary,
    )


def export_initial_coefficients(x0: Array | None) -> Arrays:
    if x0 is None:
        return {}
    columns = np.flatnonzero(np.atleast_2d(x0).any(axis=0))
    return {"x0_columns": columns, "x0": x0[..., columns]}


def restore_initial_coefficients(arrays: Arrays, shape: tuple[int, ...]) -> Any:
    if "x0" not in arrays and "x0_columns" not in arrays:
        return None
    columns = _check_columns("x0_columns", arrays["x0_columns"], shape[-1])
    x0 = np.zeros(shape)
    x0[..., columns] = check_shape("x0", arrays["x0"], (*shape[:-1], len(columns)))
    return x0 if x0.any() else None


def export_columns(learner: Any) -> Arrays:
    """Return the state of the touched columns, the intercept's included."""
    columns = learner.get_touched_columns()
    arrays = {name: view[columns] for name, view in learner.get_column_views().items()}
    arrays["value_count"] = arrays["value_count"].astype(np.int8)
    arrays["columns"] = columns.astype(np.min_scalar_type(-learner.layout.dim - 1))
    centered_columns, centers = learner.get_centers()
    if len(centers):
        arrays |= {
            "centered_columns": centered_columns.copy(),
            "centers": centers.copy(),
        }
    return arrays | export_initial_coefficients(learner.initial_coefficients)


def restore_columns(options: StreamOptions, dim: int, arrays: Arrays) -> Any:
    """Return a filter with the state that `export_columns` returned."""
    centered_columns, centers = np.empty(0, np.int64), np.empty(0)
    if "centers" in arrays or "centered_columns" in arrays:
        centered_columns = _check_columns(
            "centered_columns", arrays["centered_columns"], dim
        )
        centers = check_shape("centers", arrays["centers"], centered_columns.shape)
    x0 = restore_initial_coefficients(arrays, options.get_shape(dim))
    has_covariance = "covariance" in arrays or "applied_l2" in arrays
    if has_covariance and dim > MAX_COVARIANCE_COLUMNS:
        raise ValueError(f"covariance does not match n_features={dim}")
    learner = create_filter(options, dim, x0, centered_columns, centers, has_covariance)
    if not np.array_equal(learner.get_centers()[0], centered_columns):
        raise ValueError("centered_columns must list every column")
    columns = _check_columns("columns", arrays["columns"], dim + 1)
    views = learner.get_column_views()
    for name, view in views.items():
        stored = check_shape(name, arrays[name], (len(columns), *view.shape[1:]))
        if name != "experts" and np.any(stored < 0):
            raise ValueError(f"{name} is negative")
        view[columns] = stored
    # The kernel appends a column to its list when it first gives it a unit.
    learner.set_touched_columns(columns[views["unit"][columns] > 0])
    return learner


def _check_columns(name: str, value: Any, limit: int) -> NDArray[np.int64]:
    columns = np.asarray(value).astype(np.int64, casting="same_kind")
    is_in_range = np.all((columns >= 0) & (columns < limit))
    if columns.ndim != 1 or not is_in_range or len(np.unique(columns)) < len(columns):
        raise ValueError(f"{name} must list distinct indices below {limit}")
    return columns


def append_class(arrays: Arrays, options: StreamOptions) -> Arrays:
    """Return a filter's arrays with one more class, which starts at its prior."""
    arrays = dict(arrays)
    class_axes = {"precision": 1, "experts": 1, "projected": 1, "x0": 0}
    class_axes |= {"initial_intercept": 0, "applied_l2": 0, "covariance": 0}
    for name, axis in class_axes.items():
        if name in arrays:
            zeros = np.zeros_like(arrays[name].take([0], axis))
            arrays[name] = np.concatenate([arrays[name], zeros], axis)
    if "covariance" in arrays:
        # The kernel adds l2, and brings this prior up to date.
        prior = arrays["precision"][:, :-1].max(axis=1)
        arrays["precision"][:, -1] = prior
        arrays["covariance"][-1] = np.diag(1 / prior)
    if "projected" in arrays:
        arrays["projected"] = np.array(
            [options.project(x) for x in arrays["projected"]]
        )
    return arrays
