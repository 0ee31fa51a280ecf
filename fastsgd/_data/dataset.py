"""The interface through which objectives and solvers read validated rows."""

from typing import Any, NamedTuple, Protocol

from fastsgd._core.isa import get_kernels
from fastsgd._core.layout import Layout
from fastsgd._data.matrix import MIN_PRODUCT_ROWS, ROW_OVERHEAD, Indices
from fastsgd._util.validation import Array, ValueSummary
from fastsgd.losses import Loss
from fastsgd.penalties import Penalty

# A solver's block of rows is large enough to amortize its own gradient buffer.
SOLVER_BLOCK_ENTRIES = 2**22
# A dense block's Hessian takes at most this many products, so Ctrl-C stays prompt.
MAX_BLOCK_HESSIAN_PRODUCTS = 2**31
# That limit yields to this many rows, which amortize summing the block's Hessian.
MIN_DENSE_BLOCK_SIZE = 256


class DatasetSummary(NamedTuple):
    """The statistics from which a solver initializes."""

    weighted_row_count: int  # Rows of positive weight.
    max_squared_row_norm: float
    target_mean: Any  # The weighted mean of y, or the frequency of each class.
    target_sample: Array  # Targets of evenly spaced rows of positive weight.
    column_medians: Array | None  # Of a sample, if any column is worth centring.
    # Values and weights that approximate the distribution of y, for data on which a
    # search for the null intercept would take too many passes.
    target_sketch: Array | None = None


class Dataset(Protocol):
    """X, y and the sample weights, validated for `loss`."""

    loss: Loss
    shape: tuple[int, int]
    score_count: int  # Scores per row: 1, or the number of classes.
    is_sparse: bool
    row_size: int  # The mean number of values that a row stores.
    machine_epsilon: float  # Of X's dtype.
    mean_weight: float
    target_summary: ValueSummary
    column_labels: list[Any] | None
    n_jobs: int | None
    supports_random_access: bool  # Otherwise only whole data passes are possible.

    @property
    def is_mapped(self) -> bool:
        """Whether X is in a file, which may not fit in memory."""

    def get_inputs(self) -> tuple[Any, Any, Any]:
        """Return an X, a y and a sample_weight that rebuild this data set."""

    def find_labels(self) -> Array:
        """Return the distinct targets."""

    def select_columns(self, columns: Indices) -> Dataset:
        """Return the same rows, with a copy of these columns as X."""

    def summarize(self, fit_intercept: bool) -> DatasetSummary: ...

    def compute_objective(
        self, penalty: Penalty, x: Array, intercept: float | Array
    ) -> float:
        """Return the weighted mean loss plus the penalty."""

    def create_pass_executor(
        self,
        gram_dimension: int,
        thread_pool: Any,
        thread_count: int,
        target_shift: float,
    ) -> Any:
        """Return the compiled `PassExecutor`, with `target_shift` subtracted from y."""


def create_model(dataset: Dataset, x: Array, intercept: float | Array) -> Any:
    """Return the compiled `Model`, in the layout that suits the rows' storage."""
    passes = get_kernels("passes")
    layout = Layout(dataset.shape[1], dataset.score_count, dataset.is_sparse)
    return passes.Model(layout, x, intercept)


def get_solver_block_size(dataset: Dataset) -> int:
    """Return the number of rows in a block of a solver's data pass."""
    d, k = dataset.shape[1], dataset.score_count
    entries = max(SOLVER_BLOCK_ENTRIES // k, 4 * d)
    if not dataset.is_sparse:
        max_entries = MAX_BLOCK_HESSIAN_PRODUCTS // (d * k**2)
        entries = min(entries, max(max_entries, MIN_DENSE_BLOCK_SIZE * d))
    min_size = 1 if dataset.is_sparse or k == 1 else MIN_PRODUCT_ROWS
    return max(min_size, entries // (dataset.row_size + ROW_OVERHEAD))
