"""Time and memory of `path`, against baselines that are within 1e-4 at every point.

`--legacy-python` adds adelie and celer, `--rscript` adds glmnet, and `--data DIRECTORY`
adds that directory's sparse data sets. The optima and the baselines' tolerances stay in
pytest's cache; `--cache-clear` searches again.
"""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from datasets import Dataset
from harness import Comparison, Report, measure_peak_bytes
from path_baselines import get_path_baselines
from path_tasks import DESIGNS, OTHER_DESIGNS, TALL, TEXT, WIDE, PathTask
from solver_baselines import Baseline
from tasks import ACCURACY
from tolerance_search import select_baselines

# The baselines emit many warnings. The convergence of fastsgd is asserted.
pytestmark = pytest.mark.filterwarnings("ignore", "default:Baseline failed")
for_each_task_type = pytest.mark.parametrize("task_type", ["regression", "binary"])

# Leaves 99.9% of ACCURACY to the baselines.
REFERENCE_TOL = 1e-7
# A baseline's path stops after this time, or this multiple of the fastest baseline's.
TIMEOUT_SECONDS, MAX_SLOWDOWN = 10.0, 3.0
# Each sweep covers a factor of 10 in steps of 1.21, below the jump that it looks for.
SWEEP_SIZE_COUNT = 13
# The design, its field to vary, and the field's first value.
SWEEPS = {
    "wide_columns": (WIDE, "column_count", 2_000),
    "square_columns": (WIDE, "column_count", 200),
    "wide_rows": (replace(WIDE, column_count=5_000), "row_count", 100),
    "tall_columns": (replace(TALL, row_count=10_000), "column_count", 50),
    "tall_rows": (TALL, "row_count", 3_000),
    "text_columns": (replace(TEXT, row_count=5_000), "column_count", 5_000),
}


@dataclass(frozen=True)
class CachedSearch:
    """The optima of a task and the tolerances that reach them, each computed once."""

    cache: pytest.Cache
    task: PathTask

    def find_optima(self) -> np.ndarray:
        def solve_task() -> list[float]:
            return self.task.score_results(self.task.solve_path(REFERENCE_TOL)).tolist()

        return np.array(self.get_or_compute("optima", solve_task))

    def find_tolerances(self, baselines: dict[str, Baseline]) -> dict[str, float]:
        """Omit the baselines that time out before they are accurate enough."""
        targets = (1 + ACCURACY) * self.find_optima()
        search = partial(
            select_baselines,
            self.task,
            baselines,
            targets,
            TIMEOUT_SECONDS,
            MAX_SLOWDOWN,
        )
        return self.get_or_compute("-".join(["tolerances", *baselines]), search)

    def get_or_compute(self, name: str, compute_value: Callable[[], Any]) -> Any:
        # The largest l1 changes with the data, if a generator does.
        identity = f"{self.task.label} {self.task.penalties[0]:.9g}"
        key = f"paths/{hashlib.sha256(identity.encode()).hexdigest()[:16]}/{name}"
        if (value := self.cache.get(key, None)) is None:
            self.cache.set(key, value := compute_value())
        return value


@pytest.fixture
def report_comparison(
    comparison: Comparison,
    report: Report,
    pytestconfig: pytest.Config,
    legacy_python: Path | None,
) -> Callable[[str, PathTask], None]:
    """Return a function that compares the solvers on a task and adds the table rows."""

    def report_task(title: str, task: PathTask) -> None:
        search = CachedSearch(pytestconfig.cache, task)
        baselines = get_path_baselines(
            task, legacy_python, pytestconfig.getoption("rscript")
        )
        tolerances = search.find_tolerances(baselines)
        with ExitStack() as stack:
            calls = {"fastsgd": task.solve_path} | {
                name: partial(
                    stack.enter_context(baselines[name].open_solver(task)), tol
                )
                for name, tol in tolerances.items()
            }
            # The warm-up measures the memory.
            peak_bytes = measure_peak_bytes(task.solve_path)
            timers = comparison(calls, rounds=3, warm_up={})

        fastsgd_timer = timers.pop("fastsgd")
        results, targets = fastsgd_timer.result, (1 + ACCURACY) * search.find_optima()
        assert all(result.converged for result in results)
        assert np.all(task.score_results(results) <= targets)
        lower_bounds = np.array([result.objective - result.gap for result in results])
        for name, timer in timers.items():
            objectives = task.compute_objective(*timer.result)
            assert np.all(lower_bounds <= objectives * (1 + 1e-9)), (
                f"{name} reached an objective below the certified lower bound"
            )

        seconds = {name: timer.min_seconds for name, timer in timers.items()}
        cells: dict[str, float | str] = {"fastsgd, ms": 1e3 * fastsgd_timer.min_seconds}
        if baselines:
            baseline_seconds = min(seconds.values(), default=TIMEOUT_SECONDS)
            cells["Ratio"] = baseline_seconds / fastsgd_timer.min_seconds
        result_bytes = sum(result.x.nbytes for result in results)
        cells["Extra memory / X"] = (
            f"{(peak_bytes - result_bytes) / task.matrix_bytes:.2f}"
        )
        for name in baselines:
            cells[f"{name}, ms (tol)"] = (
                f"{1e3 * seconds[name]:,.0f} ({tolerances[name]:.0e})"
                if name in seconds
                else "timeout"
            )
        report.add_cells(title, task.label, cells, row_header="Problem")

    return report_task


TITLE = "Paths of 100 points to 1e-4, one thread, end to end"


@pytest.mark.benchmark(group="path comparison")
@for_each_task_type
@pytest.mark.parametrize("name", DESIGNS | OTHER_DESIGNS)
def test_path_time_to_accuracy(
    name: str, task_type: str, report_comparison: Callable[[str, PathTask], None]
) -> None:
    title = TITLE if name in DESIGNS else f"Other designs. {TITLE}"
    report_comparison(title, (DESIGNS | OTHER_DESIGNS)[name].generate_task(task_type))


@pytest.mark.benchmark(group="path comparison")
@for_each_task_type
def test_path_time_on_sparse_dataset(
    dataset: Dataset, task_type: str, report_comparison: Callable[[str, PathTask], None]
) -> None:
    task = PathTask(replace(dataset, task_type=task_type))
    if not task.is_sparse or dataset.task_type != "binary":
        pytest.skip("runs on sparse data with two classes")
    report_comparison(f"Sparse data sets. {TITLE}", task)


@pytest.mark.benchmark(group="path size sweep")
@for_each_task_type
@pytest.mark.parametrize("name", SWEEPS)
def test_path_time_over_sizes(
    name: str, task_type: str, comparison: Comparison, report: Report
) -> None:
    design, field, first_size = SWEEPS[name]
    sizes = np.geomspace(first_size, 10 * first_size, SWEEP_SIZE_COUNT).round()
    tasks = {
        str(size): replace(design, **{field: size}).generate_task(task_type)
        for size in sizes.astype(int).tolist()
    }
    calls = {size: task.solve_path for size, task in tasks.items()}
    smallest = str(first_size)
    timers = comparison(calls, rounds=2, warm_up={smallest: calls[smallest]})
    assert all(result.converged for timer in timers.values() for result in timer.result)
    seconds = np.array([timer.min_seconds for timer in timers.values()])
    jumps = np.exp(np.abs(np.diff(np.log(seconds))))
    report.add_cells(
        "Path time from one size to 10 times that size",
        f"{tasks[smallest].label}; {field} varies",
        {
            "First, ms": 1e3 * seconds[0],
            "Last, ms": 1e3 * seconds[-1],
            "Growth": seconds[-1] / seconds[0],
            "Largest jump": jumps.max(),
            "At size": sizes[jumps.argmax() + 1],
        },
        row_header="First problem",
        include_mean=False,
    )
