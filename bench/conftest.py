"""Fixtures of the benchmarks. Run `pytest bench`; `-k csr` selects shapes."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from datasets import Dataset, get_dataset_loaders
from harness import Comparison, Report
from pytest_benchmark.fixture import BenchmarkFixture
from threadpoolctl import threadpool_limits

import fastsgd as fs
from problems import SHAPES, Problem

REPORT_KEY = pytest.StashKey[Report]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--data",
        type=Path,
        metavar="DIRECTORY",
        help="add the .npz data sets in this directory; datasets.py has the format",
    )
    parser.addoption(
        "--peer-timeout",
        type=float,
        default=1.5,
        metavar="SECONDS",
        help="time limit of a baseline's fit; at least 10 times fastsgd's time applies",
    )
    parser.addoption(
        "--legacy-python",
        type=Path,
        metavar="EXECUTABLE",
        help="a Python with the `legacy` dependency group, to add its baselines",
    )
    parser.addoption(
        "--rscript",
        type=Path,
        metavar="EXECUTABLE",
        help="an Rscript with glmnet installed, to add it as a baseline",
    )
    parser.addoption(
        "--gigabytes",
        type=float,
        default=4.0,
        help="size of the mapped file; if it exceeds RAM, every pass reads from disk",
    )
    parser.addoption(
        "--plot", type=Path, metavar="FILE", help="save the solver comparison as a PNG"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "dataset" in metafunc.fixturenames:
        loaders = get_dataset_loaders(metafunc.config.getoption("data"))
        metafunc.parametrize("dataset", loaders.values(), ids=loaders, indirect=True)


@pytest.fixture
def dataset(request: pytest.FixtureRequest) -> Dataset:
    """Load one data set: generated, bundled with a package, or from --data."""
    return request.param()


@pytest.fixture
def comparison(
    benchmark: BenchmarkFixture, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Comparison]:
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Limits fastsgd's threads.
    with threadpool_limits(limits=1):
        yield Comparison(benchmark)


@pytest.fixture(scope="session")
def legacy_python(pytestconfig: pytest.Config) -> Path | None:
    return pytestconfig.getoption("legacy_python")


@pytest.fixture(scope="session")
def report(pytestconfig: pytest.Config) -> Report:
    return pytestconfig.stash.setdefault(REPORT_KEY, Report())


# With this scope pytest groups the tests by shape, so each is generated once and
# only one is in memory at a time.
@pytest.fixture(scope="session", params=SHAPES)
def problem(request: pytest.FixtureRequest) -> Problem:
    return SHAPES[request.param].generate()


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if REPORT_KEY in config.stash:
        terminalreporter.section("tables")
        fs.show_config()
        terminalreporter.write_line(config.stash[REPORT_KEY].format_markdown())
