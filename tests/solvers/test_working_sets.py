"""Working sets and the Gram matrix give the whole problem's certified solutions."""

from functools import cache

import dask.array as da
import numpy as np
import pytest

import fastsgd as fs
from fastsgd import certified
from fastsgd._solvers import kkt_check, screening, working_set
from support.certificates import LOSS_KINDS, Case
from support.comparison import (
    UNCONSTRAINED,
    assert_bitwise_equal,
    make_box,
    make_l1_ball,
    make_simplex,
)
from support.problems import make_problem, make_weights

ROW_COUNT, COLUMN_COUNT = 40, 90
INDICES = np.arange(COLUMN_COUNT)
SETS = {
    "free": UNCONSTRAINED,
    "positive": make_box(0),
    "mixed_box": make_box(np.where(INDICES % 2, 0, -0.1), 0.2),
    "l1_ball": make_l1_ball(1.0),
    "simplex": make_simplex(upper=0.3),
}
TERMS = {
    "lasso": {},
    "elastic_net": {"l2": 0.01},
    "no_intercept": {"fit_intercept": False},
    "row_weights": {"sample_weight": make_weights(ROW_COUNT)},
    "controls": {"penalty_weight": np.where(INDICES < 2, 0, 1 + INDICES % 3)},
    "groups": {"penalty_groups": INDICES % 30},
}


@pytest.fixture
def batches(monkeypatch, override_solver_options):
    """Use small working sets on every problem, and list each check's point count."""
    monkeypatch.setattr(certified, "prefers_working_sets", lambda *arguments: True)
    monkeypatch.setattr(screening, "NEW_COLUMNS", 4)
    monkeypatch.setattr(screening, "MIN_NEW_COLUMNS", 2)
    override_solver_options(epochs_before_reduction=1)
    sizes, accept = [], working_set.WorkingSetDriver._accept_batch

    def accept_and_record(self, candidates, reports):
        sizes.append(len(candidates))
        accept(self, candidates, reports)

    monkeypatch.setattr(
        working_set.WorkingSetDriver, "_accept_batch", accept_and_record
    )
    return sizes


@cache
def make_case(loss, l1, constraint="free", terms="lasso"):
    X, y = make_problem(loss, n=ROW_COUNT, d=COLUMN_COUNT, density=0.8)
    X[:, 5] += 100 * TERMS[terms].get("fit_intercept", True)
    X[:, 7] = 0
    return Case(X, y, loss, SETS[constraint], l1=l1, **TERMS[terms])


def make_sparse_case(loss, constraint="free"):
    max_l1 = fs.make_l1_grid(make_case(loss, 0.0).make_risk())[0]
    return make_case(loss, 0.25 * max_l1, constraint)


def solve_path(loss, constraint="free", terms="lasso", storage="dense", **options):
    case = make_case(loss, 0.0, constraint, terms)
    grid = fs.make_l1_grid(make_case(loss, 0.0, terms=terms).make_risk(), 25, 0.1)
    fits = fs.path(case.make_risk(storage), case.constraint, l1=grid, **options)
    for index in (1, 11, 24):
        make_case(loss, grid[index], constraint, terms).assert_solved(fits[index])
    return grid, fits


@pytest.mark.parametrize("storage", ["dense", "csr32"])
@pytest.mark.parametrize("constraint", SETS)
@pytest.mark.parametrize("loss", [*LOSS_KINDS, "huber"])
def test_minimize_matches_cvxpy(batches, loss, constraint, storage):
    case, checkpoints = make_sparse_case(loss, constraint), []
    case.solve_and_verify(storage, callback=checkpoints.append)
    assert batches
    for checkpoint in checkpoints:
        case.assert_valid_certificate(checkpoint)


@pytest.mark.parametrize("storage", ["dense", "csr32"])
@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "poisson"])
def test_path_certifies_every_point_on_all_columns(
    batches, monkeypatch, loss, terms, storage
):
    grid, fits = solve_path(loss, terms=terms, storage=storage, tol=1e-6)
    assert max(batches) > 2
    case = make_case(loss, 0.0, terms=terms)
    monkeypatch.setattr(certified, "prefers_working_sets", lambda *arguments: False)
    for l1, fit in zip(grid, fits, strict=True):
        risk = fs.EmpiricalRisk(case.X, case.y, loss, **case.terms | {"l1": l1})
        assert fit.converged
        assert fit.objective - fit.gap <= fs.minimize(risk, tol=1e-9).objective * (
            1 + 1e-12
        )


@pytest.mark.parametrize("constraint", ["positive", "mixed_box", "l1_ball"])
def test_path_matches_cvxpy_within_constraint(batches, constraint):
    solve_path("log_loss", constraint)
    assert batches


@pytest.mark.parametrize("loss", ["hinge", "softmax"])
def test_path_checks_one_point_at_a_time_without_scalar_derivative(batches, loss):
    solve_path(loss)
    assert set(batches) == {1}


def test_path_rejects_bound_when_omitted_column_enters(batches, monkeypatch):
    violations, has_violators = [], kkt_check.KktCheck.has_violators

    def test_and_record(*arguments):
        violations.append(has_violators(*arguments))
        return violations[-1]

    monkeypatch.setattr(kkt_check.KktCheck, "has_violators", test_and_record)
    solve_path("squared_error")
    assert any(violations)


def test_path_continues_on_all_columns_when_l1_reaches_zero(batches):
    risk = make_case("log_loss", 0.0, terms="elastic_net").make_risk()
    grid = [0.05, 0.04, 1e-5, 0.0]
    for l1, fit in zip(grid, fs.path(risk, l1=grid), strict=True):
        make_case("log_loss", l1, terms="elastic_net").assert_solved(fit)


def test_path_is_independent_of_thread_count(batches, small_blocks):
    _, expected = solve_path("log_loss", n_jobs=1)
    _, fits = solve_path("log_loss", n_jobs=2)
    for fit, expected_fit in zip(fits, expected, strict=True):
        assert_bitwise_equal(fit, expected_fit)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_path_on_dask_matches_cvxpy(batches, loss):
    case = make_case(loss, 0.0)
    X, y = da.from_array(case.X, chunks=(15, -1)), da.from_array(case.y, chunks=15)
    risk = fs.EmpiricalRisk(X, y, loss)
    grid = fs.make_l1_grid(risk, 12, 0.3)
    make_case(loss, grid[-1]).assert_solved(fs.path(risk, l1=grid)[-1])
    assert max(batches) > 2


@pytest.mark.parametrize("max_passes", [1, 2, 5])
def test_minimize_reports_valid_gap_at_max_passes(batches, max_passes):
    case = make_sparse_case("log_loss")
    with pytest.warns(fs.ConvergenceWarning, match="raise max_passes"):
        fit = fs.minimize(case.make_risk(), max_passes=max_passes)
    assert fit.steps == max_passes
    case.assert_valid_certificate(fit)


@pytest.mark.parametrize("max_passes", [1, 2, 3])
def test_path_reports_each_point_for_its_own_penalty_at_max_passes(batches, max_passes):
    risk = make_case("poisson", 0.0).make_risk()
    grid = fs.make_l1_grid(risk, 25, 0.1)
    fits = fs.path(risk, l1=grid, tol=1e-6, max_passes=max_passes, warn=False)
    assert not all(fit.converged for fit in fits)
    for l1, fit in zip(grid, fits, strict=True):
        expected = risk.value(fit.x, fit.intercept) + l1 * np.abs(fit.x).sum()
        assert fit.objective == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("noise", [0.0, 1e-3])
def test_certify_is_tight_for_sparse_and_dense_points(batches, noise):
    case = make_sparse_case("log_loss")
    fit = case.solve_and_verify(tol=1e-8)
    x = 0.9 * fit.x + noise
    excess = case.reference_risk.value(x, fit.intercept) - fit.objective
    gap = fs.certify(case.make_risk(), x=x, intercept=fit.intercept)
    assert excess <= gap <= 1.1 * excess


def test_minimize_names_separating_control_in_whole_matrix(batches):
    case = make_sparse_case("log_loss")
    X = case.X.copy()
    X[:, 50] = case.y > 0
    risk = fs.EmpiricalRisk(
        X, case.y, "log_loss", l1=0.03, penalty_weight=INDICES != 50
    )
    with pytest.warns(fs.ConvergenceWarning, match="no optimum"):
        assert fs.minimize(risk).separating_columns == (50,)


@pytest.mark.parametrize("noise", [1.0, 1e-7])
@pytest.mark.parametrize("name", ["l1", "l2"])
def test_least_squares_path_matches_single_fits(name, noise):
    # With little noise, the Gram matrix cannot resolve the objective.
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 30)) + rng.normal(size=(3000, 1)) + 50
    y = X[:, :5].sum(axis=1) + noise * rng.normal(size=3000)
    grid = np.geomspace(1, 1e-12, 25)
    fits = fs.path(fs.EmpiricalRisk(X, y), **{name: grid})
    for value, fit in zip(grid, fits, strict=True):
        risk = fs.EmpiricalRisk(X, y, **{name: value})
        assert fit.converged
        assert fit.objective == pytest.approx(
            risk.value(fit.x, fit.intercept), rel=1e-9
        )
        assert fit.objective - fit.gap <= fs.minimize(risk).objective * (1 + 1e-9)


def test_certify_ignores_bound_from_clipped_targets(batches):
    X, noise = make_problem("absolute_error", n=ROW_COUNT, d=COLUMN_COUNT, density=0.8)
    X[:, 0] = 0
    X[:4, 0] = 1e4, 3e4, 1e5, 3e5  # Clipping y raises the optimum far above its value.
    case = Case(X, X[:, 0] + noise, "absolute_error", UNCONSTRAINED, l1=0.1)
    fit = case.solve_and_verify()
    intercept = fit.intercept + 0.5
    excess = case.reference_risk.value(fit.x, intercept) - fit.objective
    assert fs.certify(case.make_risk(), x=fit.x, intercept=intercept) >= excess > 0


def test_path_with_outliers_stays_on_working_sets(monkeypatch):
    rng = np.random.default_rng(4)
    X = rng.normal(size=(60, 3100))
    y = X[:, :10].sum(axis=1) + rng.normal(size=60)
    y[:2] = 1e7
    monkeypatch.delattr(working_set.WorkingSetDriver, "_solve_whole_problem")
    fits = fs.path(fs.EmpiricalRisk(X, y, "huber"), l1=np.geomspace(0.04, 0.01, 12))
    assert all(fit.converged for fit in fits)
