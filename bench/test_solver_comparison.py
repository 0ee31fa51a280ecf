"""Time of `minimize` to a certified 1e-4, against the fastest baseline to reach it.

`--data DIRECTORY` adds data sets, `--plot FILE` plots the times, and `-k large` runs
the large problems, which need several GB.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset
from harness import Candidates, Comparison, Report, Table, Timer, measure_peak_bytes
from solver_baselines import MISSING_PACKAGES, Baseline, get_baselines
from tasks import (
    ACCURACY,
    LARGE_SHAPES,
    VARIANTS,
    Task,
    generate_unscaled_dataset,
    make_task,
)
from tolerance_search import select_baselines

import fastsgd as fs
from problems import Shape

# The baselines emit many warnings. The convergence of fastsgd is asserted.
pytestmark = pytest.mark.filterwarnings("ignore", "default:Baseline failed")

# Caps the reported speed-up, so each baseline may run at least this many times longer.
MAX_RATIO = 10


@pytest.fixture(scope="module")
def timeout_seconds(pytestconfig: pytest.Config) -> float:
    return pytestconfig.getoption("peer_timeout")


@pytest.fixture(scope="module")
def title(legacy_python: Path | None) -> str:
    missing = (
        MISSING_PACKAGES if legacy_python else [*MISSING_PACKAGES, "cyanure", "snapml"]
    )
    note = f" (not installed: {', '.join(missing)})" if missing else ""
    return f"Time to 1e-4, one thread, end to end{note}"


@pytest.fixture(scope="module", autouse=True)
def plot_on_teardown(
    pytestconfig: pytest.Config, report: Report, title: str
) -> Iterator[None]:
    yield
    if (path := pytestconfig.getoption("plot")) and title in report.tables:
        save_plot(report.tables[title], path)


def save_plot(table: Table, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = sorted(table.rows.items(), key=lambda item: item[1]["Ratio"])
    labels = [label for label, _ in rows]
    fastsgd_ms, baseline_ms = (
        [row[key] for _, row in rows] for key in ("fastsgd, ms", "Baseline, ms")
    )
    figure = Figure(figsize=(10, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.hlines(labels, fastsgd_ms, baseline_ms, color="lightgrey", zorder=0)
    axes.scatter(fastsgd_ms, labels, label="fastsgd, certified")
    axes.scatter(baseline_ms, labels, label="fastest baseline", marker="s")
    axes.set(xscale="log", xlabel="Milliseconds to 1e-4", ylim=(-1, len(rows)))
    axes.secondary_yaxis("right").set_yticks(
        range(len(rows)), [f"{row['Ratio']:.1f}×  {row['Baseline']}" for _, row in rows]
    )
    figure.legend(loc="outside upper center", ncols=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150, format="png")


def choose_round_count(seconds: float) -> int:
    return int(np.clip(0.3 / seconds, 3, 30))


def time_minimize(task: Task) -> Timer:
    timer = Timer(task.minimize)
    timer.run()
    assert timer.result.converged
    return timer


def compare_with_baselines(
    task: Task,
    baselines: Mapping[str, Baseline],
    comparison: Comparison,
    timeout_seconds: float,
) -> dict[str, float | str]:
    """Return one row of the table. If no baseline converges, use the timeout."""
    first_run = time_minimize(task)
    fit, reference = first_run.result, task.minimize(tol=1e-8)
    target_objective = (1 + ACCURACY) * task.compute_objective(
        reference.x, reference.intercept
    )
    assert task.compute_objective(fit.x, fit.intercept) <= target_objective

    timeout_seconds = max(timeout_seconds, MAX_RATIO * first_run.min_seconds)
    tolerances = select_baselines(task, baselines, target_objective, timeout_seconds)
    with ExitStack() as stack:
        calls = {"fastsgd": task.minimize} | {
            name: partial(stack.enter_context(baselines[name].open_solver(task)), tol)
            for name, tol in tolerances.items()
        }
        timers = comparison(calls, rounds=choose_round_count(first_run.min_seconds))
    fastsgd_seconds = timers.pop("fastsgd").min_seconds
    for name, timer in timers.items():
        baseline_objective = task.compute_objective(*timer.result)
        assert fit.objective - fit.gap <= baseline_objective * (1 + 1e-9), (
            f"{name} reached {baseline_objective}, below the certified lower bound"
        )
    baseline_seconds, name = min(
        ((timer.min_seconds, name) for name, timer in timers.items()),
        default=(timeout_seconds, "none before the timeout"),
    )
    return {
        "fastsgd, ms": 1e3 * fastsgd_seconds,
        "Baseline": name,
        "Baseline, ms": 1e3 * baseline_seconds,
        "Ratio": baseline_seconds / fastsgd_seconds,
        f"Capped at {MAX_RATIO}": min(baseline_seconds / fastsgd_seconds, MAX_RATIO),
    }


@pytest.fixture
def report_comparison(
    comparison: Comparison,
    report: Report,
    timeout_seconds: float,
    legacy_python: Path | None,
    title: str,
) -> Callable[..., None]:
    """Return a function that compares the solvers on a task and adds a table row."""

    def report_task(task: Task, *, is_large: bool = False) -> None:
        baselines = {
            name: baseline
            for name, baseline in get_baselines(task, legacy_python).items()
            if baseline.is_scalable or not is_large
        }
        row = compare_with_baselines(task, baselines, comparison, timeout_seconds)
        table_title = f"Large problems. {title}" if is_large else title
        report.add_cells(table_title, task.label, row, row_header="Problem")

    return report_task


@pytest.mark.benchmark(group="solver comparison")
@pytest.mark.parametrize("variant", VARIANTS)
def test_minimize_time_to_accuracy(
    dataset: Dataset, variant: str, report_comparison: Callable[..., None]
) -> None:
    task = make_task(dataset, variant) or pytest.skip(f"{variant} does not apply")
    report_comparison(task)


# With this scope each is generated once, and only one is in memory at a time.
@pytest.fixture(scope="module", params=LARGE_SHAPES)
def large_dataset(request: pytest.FixtureRequest) -> Dataset:
    if "large" not in request.config.getoption("keyword"):
        pytest.skip("runs with -k large")
    return generate_unscaled_dataset(LARGE_SHAPES[request.param])


@pytest.mark.benchmark(group="large solver comparison")
@pytest.mark.parametrize("variant", ["l2", "positive", "least_squares"])
def test_minimize_large_time_to_accuracy(
    large_dataset: Dataset, variant: str, report_comparison: Callable[..., None]
) -> None:
    task = make_task(large_dataset, variant) or Task(
        replace(large_dataset, task_type="regression"), "squared_error"
    )
    report_comparison(task, is_large=True)


def measure_peak_megabytes(task: Task) -> float:
    return measure_peak_bytes(partial(time_minimize, task)) / 1e6


@pytest.mark.benchmark(group="row scaling")
def test_minimize_large_row_scaling(
    large_dataset: Dataset, comparison: Comparison, report: Report
) -> None:
    task = Task(large_dataset, "log_loss")
    subsample = task.select_rows(slice(len(large_dataset.y) // 10))
    timers = comparison(
        {"full": task.minimize, "subsample": subsample.minimize}, rounds=3
    )
    cells = {}
    for unit, small, full in (
        ("ms", 1e3 * timers["subsample"].min_seconds, 1e3 * timers["full"].min_seconds),
        ("MB", measure_peak_megabytes(subsample), measure_peak_megabytes(task)),
    ):
        cells |= {
            f"n/10, {unit}": small,
            f"n, {unit}": full,
            f"Growth in {unit}": full / small,
        }
    report.add_cells(
        "Time and extra memory at n/10 and n rows",
        large_dataset.name,
        cells,
        include_mean=False,
    )


@pytest.mark.benchmark(group="path")
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_path_time_relative_to_one_fit(
    dataset: Dataset, penalty: str, comparison: Comparison, report: Report
) -> None:
    task = make_task(dataset, penalty) or pytest.skip(f"{penalty} does not apply")
    penalties = {penalty: getattr(task, penalty) * np.geomspace(1000, 1, 20)}
    path, single = comparison(
        {
            "path": lambda: fs.path(
                task.make_risk(), n_jobs=1, tol=ACCURACY, **penalties
            ),
            "single": task.minimize,
        },
        rounds=3,
    ).values()
    assert all(fit.converged for fit in path.result)
    report.add_cells(
        "A path of 20 penalties over three decades, against one fit at the smallest",
        task.label,
        {
            "Path, ms": 1e3 * path.min_seconds,
            "Time / single fit": path.min_seconds / single.min_seconds,
        },
        row_header="Problem",
    )


@pytest.mark.benchmark(group="small fits")
def test_minimize_small_fit_throughput(
    comparison: Comparison, report: Report, timeout_seconds: float
) -> None:
    fit_count, row_count = 10_000, 200
    problem = Shape(fit_count * row_count, 10).generate()
    combined_task = Task(
        Dataset("small", problem.X, (problem.y + 1) / 2, "binary"), "log_loss"
    )
    tasks = [
        combined_task.select_rows(slice(i * row_count, (i + 1) * row_count))
        for i in range(fit_count)
    ]
    # tol is tuned on the first task only; baseline accuracy is unchecked on the rest.
    baselines = {
        name: baseline
        for name, baseline in get_baselines(tasks[0]).items()
        if name.startswith("scikit-learn")
    }
    target_objective = (1 + ACCURACY) * tasks[0].minimize(tol=1e-8).objective
    (fastest, tol), *_ = select_baselines(
        tasks[0], baselines, target_objective, timeout_seconds
    ).items()
    fits = {"fastsgd": Task.minimize, fastest: partial(baselines[fastest].fit, tol=tol)}

    def make_candidates(batch: list[Task]) -> Candidates:
        return {
            name: lambda fit=fit: list(map(fit, batch)) for name, fit in fits.items()
        }

    timers = comparison(
        make_candidates(tasks), rounds=3, warm_up=make_candidates(tasks[:10])
    )
    assert all(fit.converged for fit in timers["fastsgd"].result)
    for name, timer in timers.items():
        report.add_cells(
            f"{fit_count:,} logistic fits of {row_count} x 10",
            name,
            {
                "Microseconds per fit": 1e6 * timer.min_seconds / fit_count,
                "Ratio": timer.min_seconds / timers["fastsgd"].min_seconds,
            },
            row_header="Solver",
            include_mean=False,
        )
