"""Newton's method with coordinate descent, on each source of the Hessian's columns."""

import numpy as np
import pytest

import fastsgd as fs
from fastsgd._solvers import coordinate_descent, driver, selection
from support.certificates import (
    LOSS_KINDS,
    SETS,
    Case,
    make_grid_case,
    make_noisy_problem,
)
from support.comparison import UNCONSTRAINED, make_box
from support.problems import convert_matrix, make_problem, make_weights

SOLVERS = {
    "dense": (coordinate_descent.ColumnCoordinateNewton(), "dense"),
    "sparse": (coordinate_descent.ColumnCoordinateNewton(), "csr32"),
    "gram": (coordinate_descent.GramCoordinateNewton(), "csr64"),
}


@pytest.fixture(params=SOLVERS)
def storage(request, monkeypatch):
    """Run one of the solvers with no other before or after; return X's storage."""
    solver, storage = SOLVERS[request.param]
    monkeypatch.setattr(selection, "select_newton", lambda costs: solver)
    monkeypatch.setattr(selection, "plan_trials", lambda costs: {})
    monkeypatch.setattr(
        driver.SolverDriver, "_needs_extended_precision", lambda self: False
    )
    return storage


def make_correlated_problem(n, d, correlation, seed=0):
    """Return columns with one common factor, and noisy targets from five of them."""
    rng = np.random.default_rng(seed)
    X = np.sqrt(1 - correlation) * rng.normal(size=(n, d))
    X += np.sqrt(correlation) * rng.normal(size=(n, 1))
    return X, X[:, : 5 * 7 : 7] @ [2, -2, 1, -1, 1] + rng.normal(size=n)


@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("constraint", SETS)
@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "hinge"])
def test_coordinate_descent_matches_cvxpy(storage, loss, constraint, penalty):
    make_grid_case(loss, constraint, penalty).solve_and_verify(storage, tol=1e-6)


@pytest.mark.parametrize("storage", ["gram"], indirect=True)
@pytest.mark.parametrize("constraint", ["free", "positive", "l1_ball"])
def test_coordinate_descent_solves_softmax(storage, constraint):
    make_grid_case("softmax", constraint, "both").solve_and_verify(storage, tol=1e-6)


@pytest.mark.parametrize("constraint", ["free", "positive", "off_centre_ball"])
@pytest.mark.parametrize("loss", [kind for kind in LOSS_KINDS if kind != "softmax"])
def test_coordinate_descent_solves_weighted_groups(storage, loss, constraint):
    X, y = make_noisy_problem(loss)
    case = Case(
        X,
        y,
        loss,
        SETS[constraint],
        l1=0.01,
        l2=0.001,
        sample_weight=make_weights(len(y)),
        penalty_groups=np.array([0, 1, 0, 2, 1, 0]),
        penalty_weight=np.array([0.5, 2, 0.5, 0, 2, 0.5]),
    )
    case.solve_and_verify(storage, "float32", tol=1e-6)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_group_update_handles_scaled_and_collinear_columns(storage, loss):
    X, y = make_noisy_problem(loss, n=200, d=12)
    X[:, 1] = X[:, 0] + 1e-3 * X[:, 1]
    X[:, 5], X[:, 6] = X[:, 4], 0.0
    X *= np.tile([1e4, 1e4, 1.0, 1e-3], 3)
    case = Case(X, y, loss, l1=1e-3, penalty_groups=np.arange(12) // 4)
    assert case.solve_and_verify(storage, tol=1e-6).steps < 15


@pytest.mark.parametrize("constraint", [UNCONSTRAINED, make_box(0)])
def test_group_update_handles_large_correlated_groups(storage, constraint):
    X, y = make_correlated_problem(120, 210, 0.6)
    groups = np.arange(210) // 70
    case = Case(X, y, "squared_error", constraint, l1=0.02, penalty_groups=groups)
    case.solve_and_verify(storage, tol=1e-6)


def test_coordinate_descent_converges_under_constant_correlation(storage):
    X, y = make_correlated_problem(100, 300, 0.95)
    case = Case(X + 100, y, "squared_error", l1=2e-3)
    assert case.solve_and_verify(storage, tol=1e-6).steps < 20


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_coordinate_descent_accepts_values_beyond_float32(storage, scale):
    X, y = make_noisy_problem("log_loss")
    case = Case(X, y, "log_loss", l1=0.01)
    X = convert_matrix(X * scale, storage)
    fit = fs.minimize(fs.EmpiricalRisk(X, y, "log_loss", l1=0.01 * scale), tol=1e-8)
    assert fit.converged
    assert fit.objective == pytest.approx(case.optimum, rel=1e-7)


@pytest.mark.parametrize("storage", ["dense", "sparse"], indirect=True)
def test_column_copies_are_discarded_without_changing_path(storage, monkeypatch):
    X, y = make_problem(n=60, d=300)
    risk = fs.EmpiricalRisk(convert_matrix(X, storage), y, "squared_error")
    # Each rise of l1 leaves most copies unused, and the next fall needs others.
    l1 = [1e-4, 8e-3, 4e-3, 1e-3, 1e-2, 3e-4]
    expected = fs.path(risk, l1=l1, tol=1e-6)
    monkeypatch.setattr(coordinate_descent, "compute_copy_limit", lambda risk: 0)
    for fit, expected_fit in zip(fs.path(risk, l1=l1, tol=1e-6), expected, strict=True):
        assert fit.converged
        np.testing.assert_array_equal(fit.x, expected_fit.x)


@pytest.mark.parametrize(
    ("iterations", "max_dense_unknowns", "expected"),
    [
        (25, 3000, ["column_newton"]),
        (1, 3000, ["column_newton", "newton"]),
        (1, 0, ["column_newton", "dual_ascent"]),
    ],
)
def test_minimize_tries_coordinate_descent_first_on_sparse_lasso(
    override_solver_options, started_solvers, iterations, max_dense_unknowns, expected
):
    override_solver_options(
        coordinate_iterations=iterations,
        max_dense_unknowns=max_dense_unknowns,
        dual_ascent_epochs=0 if max_dense_unknowns else 1000,
    )
    X, y = make_noisy_problem("log_loss", n=300, d=250, density=0.03)
    Case(X, y, "log_loss", l1=1e-3).solve_and_verify("csr32", tol=1e-6)
    assert list(dict.fromkeys(started_solvers)) == expected  # Working sets repeat them.


@pytest.mark.parametrize("groups", [None, np.array([0, 1, 0, 2, 1, 0])])
@pytest.mark.parametrize("constraint", ["free", "positive", "off_centre_ball"])
def test_softmax_without_dense_hessian_applies_weights_and_groups(
    override_solver_options, started_solvers, constraint, groups
):
    override_solver_options(max_dense_unknowns=0, dual_ascent_epochs=0)
    X, y = make_noisy_problem("softmax")
    penalty = {"penalty_groups": groups, "penalty_weight": [0.5, 2, 0.5, 3, 2, 0.5]}
    case = Case(X, y, "softmax", SETS[constraint], l1=0.005, l2=0.01, **penalty)
    case.solve_and_verify(tol=1e-6)
    assert set(started_solvers) == {"matrix_free_newton"}
