"""A path on Dask takes a few rounds per batch of points, and matches the local one."""

import dask
import dask.array as da
import numpy as np
import pytest

import fastsgd as fs
from support.certificates import make_noisy_problem

POINT_COUNT = 80


def solve_and_count_rounds(X, y, loss, constraint, **options):
    rounds = []

    def run_graph(graph, keys, **_):
        rounds.append(keys)
        return dask.get(graph, keys)

    with dask.config.set(scheduler=run_graph):
        arrays = da.from_array(X, chunks=(1000, -1)), da.from_array(y, chunks=1000)
        risk = fs.EmpiricalRisk(*arrays, loss)
        rounds.clear()
        return fs.path(risk, constraint, **options), len(rounds)


@pytest.mark.parametrize("tol", ["auto", 1e-4])
@pytest.mark.parametrize(
    ("loss", "constraint", "name", "max_rounds"),
    [
        ("squared_error", None, "l1", 2),
        ("squared_error", None, "l2", 2),
        ("log_loss", None, "l1", 50),
        ("log_loss", None, "l2", 50),
        ("poisson", fs.Box(0), "l1", 50),
        ("softmax", None, "l1", 60),
    ],
)
def test_path_shares_rounds_between_points(loss, constraint, name, max_rounds, tol):
    X, y = make_noisy_problem(loss, n=3000, d=20)
    grid = {name: fs.make_l1_grid(fs.EmpiricalRisk(X, y, loss), POINT_COUNT, 0.02)}
    fits, round_count = solve_and_count_rounds(X, y, loss, constraint, tol=tol, **grid)
    assert 0 < round_count <= max_rounds
    expected = fs.path(fs.EmpiricalRisk(X, y, loss), constraint, tol=1e-9, **grid)
    for fit, optimum in zip(fits, expected, strict=True):
        assert fit.converged
        assert -1e-9 <= fit.objective - optimum.objective <= fit.gap + 1e-12
        if tol == "auto":
            np.testing.assert_allclose(fit.x, optimum.x, atol=1e-3)


def test_path_recovers_from_batch_with_overflowing_scores():
    X, y = make_noisy_problem("poisson", n=3000, d=20)
    X[0], y[0] = 30 * X[0], 5000
    grid = np.geomspace(1e-2, 5e-3, 8)
    fits, _ = solve_and_count_rounds(X, y, "poisson", None, l1=grid)
    expected = fs.path(fs.EmpiricalRisk(X, y, "poisson"), l1=grid)
    for fit, optimum in zip(fits, expected, strict=True):
        assert fit.converged
        assert fit.objective == pytest.approx(optimum.objective, rel=1e-6)
