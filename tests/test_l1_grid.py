"""The first value of `make_l1_grid` is the threshold at which the solution is 0."""

import dask.array as da
import numpy as np
import pytest
from scipy import optimize

import fastsgd as fs
from fastsgd.losses import LOSSES
from support.problems import STORAGES, convert_matrix, make_problem, make_weights

ROW_COUNT, COLUMN_COUNT = 80, 8
PENALTIES = {
    "uniform": {},
    "weights": {"penalty_weight": [0, 0.5, 3, 1, 1, 0, 2, 1]},
    "groups": {"penalty_groups": [0, 0, 0, 1, 1, 2, 3, 3]},
    "weighted_groups": {
        "penalty_weight": [2, 2, 2, 0, 0, 1, 0.5, 0.5],
        "penalty_groups": [0, 0, 0, 1, 1, 2, 3, 3],
    },
}


def make_data(loss):
    X, y = make_problem(loss, n=ROW_COUNT, d=COLUMN_COUNT, density=0.9, seed=1)
    return X + 0.25, y  # The offset makes the gradient depend on the intercept.


def assert_is_threshold(risk, is_penalized=True):
    (max_l1,) = fs.make_l1_grid(risk, count=1)
    assert not np.any(fs.path(risk, l1=[max_l1])[0].x * is_penalized)
    below = fs.path(risk, l1=[0.995 * max_l1], tol=1e-10, warn=False)[0]
    assert np.abs(below.x * is_penalized).max() > 1e-6


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", LOSSES)
def test_make_l1_grid_starts_at_threshold(loss, penalty, fit_intercept):
    options = PENALTIES[penalty] | {"sample_weight": make_weights(ROW_COUNT)}
    risk = fs.EmpiricalRisk(
        *make_data(loss), loss, fit_intercept=fit_intercept, **options
    )
    assert_is_threshold(risk, np.greater(options.get("penalty_weight", 1), 0))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("loss", ["squared_error", "softmax", "quantile"])
def test_make_l1_grid_supports_storage_and_l2(loss, storage):
    X, y = make_problem(loss, n=ROW_COUNT, d=200, density=0.2)
    X = convert_matrix(X, storage, "float32")
    assert_is_threshold(fs.EmpiricalRisk(X, y, loss, l2=0.1, l1=5.0))


def test_make_l1_grid_supports_softmax_weights_per_class():
    weights = np.ones((3, COLUMN_COUNT))
    weights[0, :3] = weights[2, 2] = 0
    risk = fs.EmpiricalRisk(*make_data("softmax"), "softmax", penalty_weight=weights)
    assert_is_threshold(risk, weights > 0)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "huber", "hinge"])
def test_make_l1_grid_ignores_column_offsets(loss):
    X, y = make_data(loss)
    expected, actual = (
        fs.make_l1_grid(fs.EmpiricalRisk(X + offset, y, loss)) for offset in (0, 1e7)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3 if loss == "hinge" else 1e-6)


def test_make_l1_grid_terminates_with_outliers_in_y():
    rng = np.random.default_rng(0)
    y, X = rng.normal(size=2000), rng.normal(size=(2000, 2))
    y[:2] = 1e6
    # The null model has this tolerance, which is below the gap's rounding error.
    risk = fs.EmpiricalRisk(X, y, "huber")
    assert fs.path(risk, tol=1e-15, max_passes=500, warn=False)[0].steps < 500
    (max_l1,) = fs.make_l1_grid(risk, count=1)
    y[:2] = 10
    (expected,) = fs.make_l1_grid(fs.EmpiricalRisk(X, y, "huber"), count=1)
    assert max_l1 == pytest.approx(expected, rel=1e-6)


def test_make_l1_grid_matches_linear_program_for_hinge():
    """Every row of the larger class is at the kink, so its dual variable is free."""
    X, y = make_data("hinge")
    is_tied = y == np.sign(y.sum())
    tied, fixed_sum = X[is_tied].T / ROW_COUNT, X[~is_tied].sum(axis=0) / ROW_COUNT
    ones = np.ones((COLUMN_COUNT, 1))
    solution = optimize.linprog(
        np.append(np.zeros(is_tied.sum()), 1),
        A_ub=np.block([[tied, -ones], [-tied, -ones]]),
        b_ub=np.concatenate([fixed_sum, -fixed_sum]),
        A_eq=[np.append(np.ones(is_tied.sum()), 0)],
        b_eq=[np.sum(~is_tied)],
        bounds=(0, 1),
    )
    max_l1 = fs.make_l1_grid(fs.EmpiricalRisk(X, y, "hinge"))[0]
    assert solution.fun <= max_l1 <= 1.0011 * solution.fun


@pytest.mark.parametrize("penalty", ["uniform", "weighted_groups"])
@pytest.mark.parametrize("loss", ["log_loss", "softmax", "huber"])
def test_make_l1_grid_on_dask_matches_memory(loss, penalty):
    arrays = *make_data(loss), make_weights(ROW_COUNT)
    arrays[2][:30] = 0  # The first partition has no weight.
    chunked = [da.from_array(array, chunks=30) for array in arrays]
    expected, actual = (
        fs.make_l1_grid(
            fs.EmpiricalRisk(X, y, loss, sample_weight=weights, **PENALTIES[penalty])
        )
        for X, y, weights in (arrays, chunked)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("column_count", "min_ratio", "expected_ratio"),
    [(30, None, 1e-4), (31, None, 1e-2), (31, 0.5, 0.5)],
)
def test_make_l1_grid_is_geometric(column_count, min_ratio, expected_ratio):
    X, y = make_problem(n=30, d=column_count)
    max_l1 = np.abs(X.T @ (y - y.mean())).max() / len(y)
    grid = fs.make_l1_grid(fs.EmpiricalRisk(X, y), min_ratio=min_ratio)
    expected = np.geomspace(max_l1, expected_ratio * max_l1, 100)
    np.testing.assert_allclose(grid, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [("count", 0), ("count", 2.5), ("min_ratio", 0), ("min_ratio", 1), ("risk", None)],
)
def test_make_l1_grid_rejects_invalid_argument(risk, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name}={value}"):
        fs.make_l1_grid(**{"risk": risk, name: value})


def test_make_l1_grid_rejects_risk_without_penalized_coefficient():
    risk = fs.EmpiricalRisk(*make_data("huber"), penalty_weight=np.zeros(COLUMN_COUNT))
    with pytest.raises(ValueError, match="penalty_weight is 0 for every"):
        fs.make_l1_grid(risk)


@pytest.mark.parametrize(
    ("loss", "x", "y"),
    [
        ("squared_error", [1, 2, 4], [0.1, 0.1, 0.1]),
        ("log_loss", [3, 3, 3], [0, 1, 1]),
        ("log_loss", [1, 2, 4], [1, 1, 1]),
        ("poisson", [1, 2, 4], [0, 0, 0]),
        ("hinge", [1, 2, 4, 7], [0, 1, 0, 0]),
    ],
)
def test_make_l1_grid_rejects_risk_whose_solution_is_always_zero(loss, x, y):
    with pytest.raises(ValueError, match="is 0 for any l1"):
        fs.make_l1_grid(fs.EmpiricalRisk(np.reshape(x, (-1, 1)), y, loss))
