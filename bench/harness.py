"""Measure the time and memory of calls, and format the results as Markdown tables."""

import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import geometric_mean
from time import perf_counter
from typing import Any, NamedTuple

from pytest_benchmark.fixture import BenchmarkFixture

Candidates = Mapping[str, Callable[[], Any]]

# A baseline skips the remaining rounds once its total time exceeds this. Such long
# runs have a low variance, and repeating them would dominate the suite's duration.
BASELINE_BUDGET_SECONDS = 1.5


class TimedResult(NamedTuple):
    """The result of a call that timed itself, to exclude inter-process transfers."""

    value: Any
    seconds: float


@dataclass
class Timer:
    """One candidate, with the duration of each run and its last return value."""

    call: Callable[[], Any]
    durations: list[float] = field(default_factory=list)
    result: Any = None

    def run(self) -> None:
        start = perf_counter()
        result = self.call()
        seconds = perf_counter() - start
        if isinstance(result, TimedResult):
            result, seconds = result
        self.durations.append(seconds)
        self.result = result

    @property
    def min_seconds(self) -> float:
        return min(self.durations)


@dataclass(frozen=True)
class Comparison:
    """Interleave the candidates' runs, so that timing drift affects all equally."""

    benchmark: BenchmarkFixture

    def __call__(
        self,
        candidates: Candidates,
        *,
        rounds: int,
        update_count: int | None = None,
        warm_up: Candidates | None = None,
    ) -> dict[str, Timer]:
        """Time the candidates. pytest-benchmark records the first, which is fastsgd.

        `update_count` is the number of updates per call. `warm_up` contains cheaper
        calls of the same code, for candidates that are too slow to run untimed; it may
        be empty.
        """
        for call in (candidates if warm_up is None else warm_up).values():
            call()
        timers = {name: Timer(call) for name, call in candidates.items()}
        primary, *baselines = timers.values()

        def run_baselines() -> None:
            for baseline in baselines:
                if sum(baseline.durations) < BASELINE_BUDGET_SECONDS:
                    baseline.run()

        self.benchmark.pedantic(primary.run, setup=run_baselines, rounds=rounds)
        for name, timer in timers.items():
            info = {
                "seconds": timer.min_seconds,
                "ratio": timer.min_seconds / primary.min_seconds,
            }
            if update_count is not None:
                info["updates_per_second"] = update_count / timer.min_seconds
            self.benchmark.extra_info[name] = info
        return timers


def measure_peak_bytes(call: Callable[[], object]) -> int:
    """Return the peak allocation of Python and NumPy; direct malloc is not traced."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@dataclass
class Table:
    """Measurements by row label and column name."""

    row_header: str
    include_mean: bool
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)

    def format_markdown(self) -> str:
        rows = dict(self.rows)
        columns = list(dict.fromkeys(name for row in rows.values() for name in row))
        if self.include_mean and len(rows) > 1:
            rows["**Geometric mean**"] = {
                name: geometric_mean(row[name] for row in rows.values() if name in row)
                for name in columns
                if not any(isinstance(row.get(name), str) for row in rows.values())
            }
        lines = [[self.row_header, *columns], ["---", *["--:"] * len(columns)]]
        for label, row in rows.items():
            lines.append([label, *(_format_cell(row.get(name)) for name in columns)])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@dataclass
class Report:
    """The tables of one run, by title."""

    tables: dict[str, Table] = field(default_factory=dict)

    def add_cells(
        self,
        title: str,
        row: str,
        cells: Mapping[str, float | str],
        *,
        row_header: str = "Data",
        include_mean: bool = True,
    ) -> None:
        table = self.tables.setdefault(title, Table(row_header, include_mean))
        table.rows.setdefault(row, {}).update(cells)

    def format_markdown(self) -> str:
        return "\n".join(
            f"\n### {title}\n\n{table.format_markdown()}"
            for title, table in self.tables.items()
        )


def _format_cell(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{decimals}f}"
