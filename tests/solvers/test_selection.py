"""Switches between the solvers of `minimize`."""

import numpy as np
import pytest

import fastsgd as fs
from fastsgd._data import dataset as dataset_module
from support.certificates import (
    LOSS_KINDS,
    Case,
    make_grid_case,
    make_noisy_problem,
)
from support.comparison import (
    UNCONSTRAINED,
    make_ball,
    make_box,
    make_l1_ball,
    make_simplex,
)
from support.problems import (
    convert_matrix,
    make_problem,
)


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("loss", LOSS_KINDS)
def test_minimize_switches_from_dual_ascent_to_newton(
    override_solver_options, started_solvers, loss, passes
):
    override_solver_options(dual_ascent_epochs=passes)
    case, checkpoints = make_grid_case(loss, "positive", "l1"), []
    assert case.solve_and_verify(tol=1e-8, callback=checkpoints.append).steps > passes
    assert started_solvers[:2] == ["dual_ascent", "newton"]
    assert checkpoints
    for checkpoint in checkpoints:
        case.assert_valid_certificate(checkpoint)


@pytest.mark.parametrize("storage", ["dense", "csr32"])
@pytest.mark.parametrize(
    ("loss", "constraint", "penalty"),
    [
        ("squared_error", UNCONSTRAINED, {"l1": 1e-2}),
        ("log_loss", make_box(0), {"l1": 1e-3}),
        ("hinge", UNCONSTRAINED, {"l1": 1e-3}),
        ("softmax", UNCONSTRAINED, {"l1": 1e-2}),
        ("huber", make_l1_ball(5.0), {}),
        ("quantile", make_simplex(upper=0.2), {}),
        ("hinge", UNCONSTRAINED, {"l2": 1e-3}),
        ("softmax", UNCONSTRAINED, {"l2": 1e-3}),
        ("absolute_error", make_ball(1.0), {}),
    ],
)
def test_minimize_solves_wide_correlated_problem_with_newton(
    override_solver_options, started_solvers, loss, constraint, penalty, storage
):
    override_solver_options(max_dense_unknowns=700 if loss == "softmax" else 200)
    if loss in ("log_loss", "quantile"):  # Dual ascent alone would converge.
        override_solver_options(epochs_before_reduction=2)
    X, y = make_problem(loss, n=25, d=300, density=1.0)
    X = X + np.random.default_rng(1).normal(size=(25, 1))  # One factor dominates.
    fit = Case(X, y, loss, constraint, **penalty).solve_and_verify(storage)
    assert fit.steps < 400
    assert "newton" in started_solvers[:2]
    assert "matrix_free_newton" not in started_solvers


@pytest.mark.parametrize("loss", ["log_loss", "hinge"])
def test_dual_ascent_converges_on_rows_sorted_by_class(
    small_blocks, override_solver_options, started_solvers, monkeypatch, loss
):
    override_solver_options(max_dense_unknowns=0)
    X, y = make_noisy_problem(loss, n=2000, d=20)
    order = y.argsort()
    blockwise_fit = Case(X[order], y[order], loss, l2=1e-3).solve_and_verify("csr32")
    monkeypatch.setattr(dataset_module, "SOLVER_BLOCK_ENTRIES", 2**22)
    shuffled = fs.minimize(
        fs.EmpiricalRisk(convert_matrix(X, "csr32"), y, loss, l2=1e-3)
    )
    assert blockwise_fit.steps <= 2 * shuffled.steps
    assert started_solvers == ["dual_ascent"] * 2


@pytest.mark.parametrize("loss", LOSS_KINDS)
def test_minimize_falls_back_to_matrix_free_newton(
    override_solver_options, started_solvers, loss
):
    override_solver_options(
        max_dense_unknowns=0,
        epochs_before_reduction=2,
        epochs_before_matrix_free=2,
    )
    case, checkpoints = Case(*make_noisy_problem(loss), loss, l2=1e-3, l1=1e-3), []
    case.solve_and_verify(tol=1e-7, callback=checkpoints.append)
    assert started_solvers == ["dual_ascent", "matrix_free_newton"]
    assert checkpoints
    for checkpoint in checkpoints:
        case.assert_valid_certificate(checkpoint)
