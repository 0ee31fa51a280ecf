"""Ridge problems with many unknowns: against scikit-learn, and across sizes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from datasets import Dataset
from harness import Comparison, Report, measure_peak_bytes
from scipy import fft, sparse
from solver_baselines import get_baselines
from tasks import Task
from test_solver_comparison import compare_with_baselines, time_minimize

# The baselines emit many warnings. The convergence of fastsgd is asserted.
pytestmark = pytest.mark.filterwarnings("ignore", "default:Baseline failed")

# The distance of a class's mean from 0, in standard deviations of each component.
CLASS_SEPARATION = 0.2
ONE_HOT_FRACTIONS = np.array([0.02, 0.08, 0.25, 0.65])


def generate_embeddings(
    row_count: int, column_count: int, class_count: int = 2, decay: float = 1.0
) -> Dataset:
    """Return float32 Gaussian classes whose covariance has eigenvalues j^-decay."""
    rng = np.random.default_rng(0)
    y = rng.permutation(row_count) % class_count
    centers = rng.normal(0, CLASS_SEPARATION, (class_count, column_count))
    X = rng.standard_normal((row_count, column_count), dtype=np.float32)
    X += centers.astype(np.float32)[y]
    variances = np.arange(1.0, column_count + 1) ** -decay
    X *= np.sqrt(variances / variances.mean())
    # An orthogonal transform turns the unequal variances into correlations.
    X = fft.dst(X, axis=1, norm="ortho", overwrite_x=True)
    name = f"{row_count:,} x {column_count:,}, {class_count} classes, decay {decay:g}"
    return Dataset(
        name, X, y.astype(float), "multiclass" if class_count > 2 else "binary"
    )


def generate_regression(row_count: int, column_count: int) -> Dataset:
    return replace(generate_embeddings(row_count, column_count), task_type="regression")


def generate_one_hot_counts(row_count: int, column_count: int) -> Dataset:
    """Return four categorical variables with Zipf's frequencies, and Poisson counts."""
    rng = np.random.default_rng(0)
    blocks = []
    for level_count in np.round(ONE_HOT_FRACTIONS * column_count).astype(int):
        frequencies = 1 / np.arange(1, level_count + 1)
        codes = rng.choice(level_count, row_count, p=frequencies / frequencies.sum())
        blocks.append(sparse.eye_array(level_count, format="csr")[codes])
    X = sparse.hstack(blocks, format="csr")
    y = rng.poisson(np.exp(X @ rng.normal(0, 0.3, X.shape[1]) - 1))
    return Dataset(
        f"one-hot {row_count:,} x {column_count:,}", X, y.astype(float), "count"
    )


WORKLOADS: dict[str, Callable[[], Dataset]] = {
    "wide_logistic": partial(generate_embeddings, 2_000, 10_000),
    "wide_flat_spectrum": partial(generate_embeddings, 2_000, 10_000, decay=0.3),
    "wide_steep_spectrum": partial(generate_embeddings, 2_000, 10_000, decay=2.0),
    "wide_least_squares": partial(generate_regression, 2_000, 10_000),
    "embeddings": partial(generate_embeddings, 20_000, 384, 50),
    "softmax_130": partial(generate_embeddings, 2_000, 12, 10),
    "softmax_325": partial(generate_embeddings, 2_000, 64, 5),
    "softmax_650": partial(generate_embeddings, 2_000, 64, 10),
}
# A generator of the size, and the first size. A sweep ends at 22 times that.
SWEEPS: dict[str, tuple[Callable[[int], Dataset], int]] = {
    "logistic_columns": (partial(generate_embeddings, 3_500), 200),
    "least_squares_columns": (partial(generate_regression, 1_000), 200),
    "softmax_columns": (partial(generate_embeddings, 2_000, class_count=10), 20),
    "softmax_classes": (partial(generate_embeddings, 4_000, 50), 3),
    "one_hot_columns": (partial(generate_one_hot_counts, 100_000), 200),
}
# Neighbouring sizes differ by a factor of 1.21, and twelve steps are a factor of 10.
SWEEP_STEP_COUNT, DECADE_STEP_COUNT = 16, 12


@pytest.mark.benchmark(group="wide ridge")
@pytest.mark.parametrize("workload", WORKLOADS)
def test_minimize_wide_time_to_accuracy(
    workload: str, comparison: Comparison, report: Report, pytestconfig: pytest.Config
) -> None:
    data = WORKLOADS[workload]()
    task = Task(data, data.loss)
    baselines = {
        name: baseline
        for name, baseline in get_baselines(task).items()
        if name.startswith("scikit-learn")
    }
    timeout_seconds = pytestconfig.getoption("peer_timeout")
    row = compare_with_baselines(task, baselines, comparison, timeout_seconds)
    row["Extra memory / X"] = measure_peak_bytes(task.minimize) / data.X.nbytes
    title = "Ridge with many unknowns: time to 1e-4, one thread, end to end"
    report.add_cells(title, task.label, row, row_header="Problem")


@pytest.mark.benchmark(group="ridge size sweep")
@pytest.mark.parametrize("sweep", SWEEPS)
def test_minimize_time_across_sizes(
    sweep: str, comparison: Comparison, report: Report
) -> None:
    generate_dataset, first_size = SWEEPS[sweep]
    factors = 10 ** (np.arange(SWEEP_STEP_COUNT + 1) / DECADE_STEP_COUNT)
    datasets = [generate_dataset(round(first_size * factor)) for factor in factors]
    calls = {
        str(index): partial(time_minimize, Task(data, data.loss))
        for index, data in enumerate(datasets)
    }
    timers = comparison(calls, rounds=2, warm_up={})
    seconds = np.array([timer.min_seconds for timer in timers.values()])
    cells = {
        "First, ms": 1e3 * seconds[0],
        "Last, ms": 1e3 * seconds[-1],
        "Largest jump": max(max(a / b, b / a) for a, b in pairwise(seconds)),
        "Largest growth over 10x": max(
            seconds[DECADE_STEP_COUNT:] / seconds[:-DECADE_STEP_COUNT]
        ),
    }
    report.add_cells("Ridge across sizes", sweep, cells, include_mean=False)
