"""Interpolated points of a path have their stated objective, and a valid gap."""

from functools import cache

import numpy as np
import pytest

import fastsgd as fs
from fastsgd import certified
from fastsgd._solvers import driver_selection, screening
from support.problems import convert_matrix, make_problem, make_weights

ROW_COUNT, COLUMN_COUNT, POINT_COUNT = 150, 60, 60
INDICES = np.arange(COLUMN_COUNT)
TERMS = {
    "lasso": {},
    "no_intercept": {"fit_intercept": False},
    "row_weights": {"sample_weight": make_weights(ROW_COUNT)},
    "adaptive": {"penalty_weight": 1 + INDICES % 3},
    "groups": {"penalty_groups": INDICES % 20},
}


@pytest.fixture(params=[False, True], ids=["whole", "working_sets"])
def interpolating(request, monkeypatch, override_solver_options):
    override_solver_options(
        sampled_least_squares_passes=0, path_point_passes=0, path_point_cycles=0
    )
    monkeypatch.setattr(driver_selection, "MIN_INTERPOLATED_CYCLES", 0)
    monkeypatch.setattr(
        certified, "prefers_working_sets", lambda *arguments: request.param
    )
    monkeypatch.setattr(screening, "NEW_COLUMNS", 8)
    monkeypatch.setattr(screening, "MIN_NEW_COLUMNS", 2)


@cache
def make_data(loss):
    X, y = make_problem(loss, n=ROW_COUNT, d=COLUMN_COUNT, density=0.8)
    return 3 * X, y


def verify_path(
    loss, constraint=None, l2_ratio=0.0, storage="dense", tol=1e-3, **terms
):
    """Compare each point with a tight fit, and return how many were interpolated."""
    X, y = make_data(loss)
    risk = fs.EmpiricalRisk(convert_matrix(X, storage), y, loss, **terms)
    l1 = fs.make_l1_grid(risk, POINT_COUNT, 0.1)
    fits = fs.path(risk, constraint, l1=l1, l2=l2_ratio * l1, tol=tol)
    optima = fs.path(risk, constraint, l1=l1, l2=l2_ratio * l1, tol=1e-9)
    for value, fit, optimum in zip(l1, fits, optima, strict=True):
        point_risk = fs.EmpiricalRisk(
            X, y, loss, l1=value, l2=l2_ratio * value, **terms
        )
        objective = point_risk.value(fit.x, fit.intercept)
        assert fit.objective == pytest.approx(objective, rel=1e-10)
        assert fit.objective - fit.gap <= optimum.objective * (1 + 1e-12)
        assert fit.converged
        assert fit.gap <= (1e-4 if tol == "auto" else tol) * fit.objective
        if constraint is not None:
            np.testing.assert_array_equal(constraint.project(fit.x), fit.x)
    assert all(optimum.steps for optimum in optima)
    return sum(fit.steps == 0 for fit in fits)


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "poisson"])
def test_path_interpolates_with_valid_gaps(interpolating, loss, terms):
    assert verify_path(loss, **TERMS[terms]) >= 10


@pytest.mark.parametrize("loss", ["squared_hinge", "gamma"])
@pytest.mark.parametrize("storage", ["dense", "csr32"])
def test_path_interpolates_elastic_net_within_box(interpolating, loss, storage):
    assert verify_path(loss, fs.Box(-0.02, 0.1), 0.5, storage) >= 10


@pytest.mark.parametrize("loss", ["huber", "modified_huber"])
def test_path_has_valid_gaps_for_losses_with_linear_regions(interpolating, loss):
    verify_path(loss)


def test_path_solves_every_point_by_default(interpolating):
    assert verify_path("log_loss", tol="auto") == 0


def test_path_solves_every_point_with_unpenalized_column(interpolating):
    assert verify_path("log_loss", penalty_weight=INDICES > 0) == 0


def test_path_solves_points_whose_l2_is_not_linear_in_l1(interpolating):
    risk = fs.EmpiricalRisk(*make_data("log_loss"), "log_loss")
    l1 = fs.make_l1_grid(risk, POINT_COUNT, 0.1)
    assert all(fit.steps for fit in fs.path(risk, l1=l1, l2=l1**2, tol=1e-3))
