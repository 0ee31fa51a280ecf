import logging
from functools import partial

import numpy as np
import pytest

import fastsgd as fs
from fastsgd._core import isa as _isa
from fastsgd._data import dataset as dataset_module
from fastsgd._solvers import driver, options, selection
from support.problems import STORAGES, convert_matrix, make_problem

pytest.register_assert_rewrite(
    "support.assertions", "support.certificates", "support.comparison"
)

TEST_PASSED = pytest.StashKey[bool]()


@pytest.fixture(autouse=True)
def restore_isa():
    """Restore the selected instruction set after each test."""
    before = _isa.get_instruction_set()
    yield
    _isa.set_instruction_set(before)


@pytest.fixture(params=_isa.get_supported_instruction_sets())
def isa(request):
    """Run the test once on each instruction set that this CPU has."""
    _isa.set_instruction_set(request.param)
    return request.param


@pytest.fixture
def risk():
    return fs.EmpiricalRisk(*make_problem(), l2=0.01)


@pytest.fixture(params=STORAGES)
def make_least_squares(request):
    def build(x, y, *, dtype="float64", fit_intercept=False, **terms):
        X = convert_matrix(np.reshape(x, (len(y), -1)), request.param, dtype)
        return fs.EmpiricalRisk(X, y, fit_intercept=fit_intercept, **terms)

    return build


# Only the next two functions depend on the internals of the solver driver.
def patch_solver_options(
    monkeypatch,
    *,
    dual_ascent_epochs=None,
    lbfgs_iterations=0,
    coordinate_iterations=0,
    **fields,
):
    """Set fields of the default `SolverOptions`.

    `dual_ascent_epochs` replaces the cost model's choice of how many epochs of dual
    ascent precede Newton's method. `lbfgs_iterations` does that for L-BFGS, wherever it
    supports the problem; None leaves the choice to the cost model. Coordinate descent
    is off, unless `coordinate_iterations` is given.
    """
    fields["coordinate_iterations"] = coordinate_iterations
    monkeypatch.setattr(options, "DEFAULTS", options.DEFAULTS._replace(**fields))
    if lbfgs_iterations is not None:
        monkeypatch.setattr(
            selection,
            "compute_lbfgs_budget",
            lambda costs: lbfgs_iterations * selection.QUASI_NEWTON.supports(costs),
        )
    if dual_ascent_epochs is not None:
        monkeypatch.setattr(
            selection, "compute_epoch_budget", lambda costs: dual_ascent_epochs
        )


def record_started_solvers(monkeypatch):
    """Return a list that receives the name of each solver that the driver starts.

    The names are "dual_ascent", "lbfgs", "newton", "matrix_free_newton",
    "column_newton" and "extended_newton". The auxiliary solve for the null model's
    intercept is not recorded.
    """
    names = []

    def patch_create(solver_class, name):
        create = solver_class.create

        def create_and_record(self, problem, costs):
            if costs.risk.shape != (1,) or costs.options.tol != driver.SKETCH_TOL:
                names.append("extended_newton" if problem.is_extended else name)
            return create(self, problem, costs)

        monkeypatch.setattr(solver_class, "create", create_and_record)

    patch_create(selection.Sdca, "dual_ascent")
    patch_create(selection.PreconditionedLbfgs, "lbfgs")
    patch_create(selection.DenseNewton, "newton")
    patch_create(selection.MatrixFreeNewton, "matrix_free_newton")
    patch_create(selection.ColumnCoordinateNewton, "column_newton")
    return names


@pytest.fixture
def override_solver_options(monkeypatch):
    """Return `patch_solver_options`, with effect until the test ends."""
    return partial(patch_solver_options, monkeypatch)


@pytest.fixture
def started_solvers(monkeypatch):
    """Return the list of `record_started_solvers`."""
    return record_started_solvers(monkeypatch)


SOLVER_OPTIONS = {
    "newton": {"dual_ascent_epochs": 0},
    "dual_ascent": {"max_dense_unknowns": 0},
}


@pytest.fixture(params=SOLVER_OPTIONS)
def solver(request, override_solver_options, started_solvers):
    """Run the test once with each solver of `minimize`, and check that it ran first."""
    override_solver_options(**SOLVER_OPTIONS[request.param])
    yield request.param
    if not request.node.stash.get(TEST_PASSED, False):
        return
    assert started_solvers[:1] == [request.param]
    if request.param == "newton":
        assert "dual_ascent" not in started_solvers


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Mark a test that passed. A skipped test need not have started a solver."""
    result = yield
    item.stash[TEST_PASSED] = True
    return result


@pytest.fixture
def small_blocks(monkeypatch):
    """Split small problems into blocks, so that `minimize` can use threads."""
    monkeypatch.setattr(dataset_module, "SOLVER_BLOCK_ENTRIES", 1000)


@pytest.fixture(scope="class")
def client():
    """Two worker processes on loopback, as the active Dask scheduler."""
    from distributed import Client

    with Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",  # None still takes port 8787, if free.
        silence_logs=logging.CRITICAL,
    ) as cluster:
        yield cluster


@pytest.fixture
def synchronous_scheduler():
    """Run Dask graphs in the calling thread."""
    import dask

    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def scheduler_calls(synchronous_scheduler):
    """Return a list that receives the keys of each call to the Dask scheduler."""
    import dask

    calls = []

    def compute_graph(graph, keys, **options):
        calls.append(keys)
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=compute_graph):
        yield calls
