# Every instruction set's build has this interface.

from collections.abc import Callable
from typing import Any, TypedDict, type_check_only

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

from fastsgd._core.data import Dataset, Matrix
from fastsgd._core.layout import Layout
from fastsgd._core.sampling import Sampler
from fastsgd._core.sources import Source
from fastsgd._util.validation import Array
from fastsgd.losses import Loss

type _Values = float | Array
type _Point = tuple[Array, _Values]

@disjoint_base
class StepSchedule:
    def __init__(self, scale: float, offset: float, power: float) -> None: ...

@disjoint_base
class PythonSchedule(StepSchedule):
    def __init__(self, function: Callable[[int], float], last_step: int) -> None: ...

@disjoint_base
class Projection:
    def project_array(self, layout: Layout, x: Array) -> Array: ...

@disjoint_base
class SimplexProjection(Projection):
    def __init__(
        self, layout: Layout, total: float, lower: _Values, upper: _Values
    ) -> None: ...

@disjoint_base
class L1BallProjection(Projection):
    def __init__(self, layout: Layout, radius: float) -> None: ...

@disjoint_base
class BallProjection(Projection):
    def __init__(
        self, layout: Layout, radius: float, center: _Values | None
    ) -> None: ...

@disjoint_base
class PythonProjection(Projection):
    def __init__(
        self, layout: Layout, project: Callable[[Array], ArrayLike]
    ) -> None: ...

@disjoint_base
class Iterate:
    def __init__(
        self,
        layout: Layout,
        coefficients: Array,
        intercept: _Values,
        fit_intercept: bool,
        l2: float,
        l1: float,
        box: tuple[_Values, _Values] | None,
        ball: tuple[float, _Values | None] | None,
        projection: Projection | None,
        average_after: int | None,
        average_by_step: bool,
    ) -> None: ...
    @property
    def step_count(self) -> int: ...
    def read_point(self) -> _Point | None: ...

@disjoint_base
class RowDescent:
    def __init__(
        self,
        dataset: Dataset,
        iterate: Iterate,
        sampler: Sampler,
        schedule: StepSchedule,
        batch_size: int,
        row_size: int,
        itemsize: int,
    ) -> None: ...
    @property
    def iterate(self) -> Iterate: ...
    def advance(self, last_step: int) -> bool: ...

@disjoint_base
class ColumnDescent:
    def __init__(
        self,
        dataset: Dataset,
        columns: Matrix,
        iterate: Iterate,
        sampler: Sampler,
        schedule: StepSchedule,
        column_step_sizes: Array | None,
        scores: Array,
        l2: float,
        l1: float,
    ) -> None: ...
    @property
    def iterate(self) -> Iterate: ...
    def advance(self, last_step: int) -> bool: ...

@disjoint_base
class GradientDescent:
    def __init__(
        self,
        source: Source,
        iterate: Iterate,
        schedule: StepSchedule,
        batch_size: int = 1,
        sampler: Sampler | None = None,
        coordinate_l2: float = 0.0,
    ) -> None: ...
    @property
    def iterate(self) -> Iterate: ...
    def advance(self, last_step: int) -> bool: ...

@type_check_only
class StreamCounters(TypedDict):
    row_count: int
    step_count: int
    ignored_count: int
    mean_weight: float
    loss_sum: float
    scored_weight: float

@disjoint_base
class Learner:
    def __init__(
        self, layout: Layout, loss: Loss, averaged: bool, projection: Projection | None
    ) -> None: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def is_busy(self) -> bool: ...
    @property
    def counters(self) -> StreamCounters: ...
    def supports_storage(self, sparse: bool) -> bool: ...
    def copy_counters(self, source: Learner) -> None: ...
    def learn(
        self, dataset: Dataset, start: int, stop: int, predictions: Array | None = None
    ) -> int: ...
    def learn_row(
        self, X: object, y: object, row_weight: object, predicts: bool, /
    ) -> _Values | bool | None: ...
    def read_point(self, last: bool = False) -> _Point: ...
    def score_sparse_rows(self, X: Matrix) -> Array: ...
    def score_row(self, X: object, /) -> _Values | None: ...
    def get_state_views(self) -> dict[str, NDArray[Any]]: ...
    def is_state_valid(self) -> bool: ...

@disjoint_base
class AdaptiveLearner(Learner):
    def __init__(
        self,
        loss: Loss,
        layout: Layout,
        fit_intercept: bool,
        l2: float,
        l1: float,
        box: tuple[_Values, _Values] | None,
        projection: Projection | None,
        gains: tuple[float, ...],
        weight_growth: float,
        weighs_by_step: bool,
        has_covariance: bool,
        centered_columns: NDArray[np.int64],
        centers: _Values,
        initial_coefficients: Array | None,
        is_temporary: bool,
    ) -> None: ...
    @property
    def loss_scale(self) -> float: ...
    @property
    def initial_coefficients(self) -> Array | None: ...
    def get_centers(self) -> tuple[NDArray[np.int64], Array]: ...
    def get_touched_columns(self) -> NDArray[np.int64]: ...
    def set_touched_columns(self, columns: NDArray[np.int64]) -> None: ...
    def get_column_views(self) -> dict[str, Array]: ...
    def apply_state(self, has_data_precisions: bool) -> None: ...

@disjoint_base
class ScheduledLearner(Learner):
    def __init__(
        self, loss: Loss, iterate: Iterate, schedule: StepSchedule
    ) -> None: ...
    def set_initial_point(self, point: _Point) -> None: ...
    def continue_from(
        self, previous: ScheduledLearner, last: _Point, average: _Point
    ) -> None: ...

class StepOverflow(OverflowError): ...
