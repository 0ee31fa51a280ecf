"""Preconditioned L-BFGS: its answers, its iteration counts, and its selection."""

import numpy as np
import pytest
from scipy import sparse

import fastsgd as fs
from support.certificates import Case, make_noisy_problem, minimize_allowing_warning
from support.problems import convert_matrix, make_problem, make_weights

SMOOTH_LOSSES = (
    "squared_error",
    "log_loss",
    "squared_hinge",
    "modified_huber",
    "huber",
    "poisson",
    "gamma",
    "softmax",
)
# The limit on the side of a Gram matrix selects the preconditioner.
PRECONDITIONERS = {"diagonal": 0, "gram": 3000}


@pytest.fixture(params=PRECONDITIONERS)
def lbfgs(request, override_solver_options, started_solvers):
    """Run the test with each preconditioner, and return the started solvers."""
    override_solver_options(
        lbfgs_iterations=1000,
        dual_ascent_epochs=0,
        max_dense_unknowns=PRECONDITIONERS[request.param],
    )
    return started_solvers


def make_embeddings(n, d, class_count):
    """Return rows whose covariance has the eigenvalues 1/j, and their classes."""
    rng = np.random.default_rng(0)
    y = np.arange(n) % class_count
    latent = rng.normal(size=(n, d)) + 0.3 * rng.normal(size=(class_count, d))[y]
    rotation = np.linalg.qr(rng.normal(size=(d, d)))[0]
    return (10 * latent / np.sqrt(np.arange(1, d + 1))) @ rotation + 3.0, y


@pytest.mark.parametrize("storage", ["dense", "csr32"])
@pytest.mark.parametrize("loss", SMOOTH_LOSSES)
def test_lbfgs_matches_cvxpy(lbfgs, loss, storage):
    X, y = make_noisy_problem(loss, d=9)
    case = Case(X, y, loss, l2=1e-3, sample_weight=make_weights(len(y)))
    checkpoints = []
    case.solve_and_verify(storage, tol=1e-7, callback=checkpoints.append)
    assert lbfgs == ["lbfgs"]
    assert checkpoints
    for checkpoint in checkpoints:
        case.assert_valid_certificate(checkpoint)


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "softmax"])
def test_lbfgs_solves_wide_problem_with_penalty_weights(
    lbfgs, isa, loss, fit_intercept
):
    X, y = make_problem(loss, n=21, d=45, density=1.0)
    weights = np.geomspace(0.1, 10, 45)
    terms = {"l2": 1e-4, "penalty_weight": weights, "fit_intercept": fit_intercept}
    Case(X, y, loss, **terms).solve_and_verify("dense", "float32")
    assert lbfgs == ["lbfgs"]


@pytest.mark.parametrize(
    "terms",
    [
        {},
        {"l2": 1e-2, "l1": 1e-3},
        {"l2": 1e-2, "penalty_weight": np.arange(6.0)},
        {"l2": 1e-2, "penalty_weight": np.arange(1.0, 19).reshape(3, 6)},
    ],
)
def test_lbfgs_is_not_selected_for_other_penalties(
    override_solver_options, started_solvers, terms
):
    override_solver_options(lbfgs_iterations=1000)
    Case(*make_noisy_problem("softmax"), "softmax", **terms).solve_and_verify()
    assert "lbfgs" not in started_solvers


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "softmax"])
def test_lbfgs_certifies_when_stopped_early(lbfgs, loss):
    case = Case(*make_noisy_problem(loss), loss, l2=1e-2)
    fit = minimize_allowing_warning(case.make_risk(), tol=1e-12, max_passes=1)
    case.assert_valid_certificate(fit)
    assert fit.gap < 0.5 * fit.objective


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "softmax"])
@pytest.mark.parametrize("start_scale", [1.0, 1e4])
def test_lbfgs_starts_from_any_point(lbfgs, loss, start_scale):
    case = Case(*make_noisy_problem(loss), loss, l2=1e-3)
    case.solve_and_verify(x0=start_scale * (case.solution[0] + 0.01))
    assert lbfgs == ["lbfgs"]


@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "softmax"])
def test_lbfgs_follows_path_until_l2_is_zero(
    override_solver_options, started_solvers, loss
):
    override_solver_options(lbfgs_iterations=1000)
    X, y = make_noisy_problem(loss)
    strengths = [1.0, 0.1, 1e-3, 0.0]
    fits = fs.path(fs.EmpiricalRisk(X, y, loss), l2=strengths, tol=1e-6)
    assert started_solvers == ["lbfgs", "newton"]
    for fit, l2 in zip(fits, strengths, strict=True):
        Case(X, y, loss, l2=l2).assert_solved(fit, 1e-6)


@pytest.mark.parametrize(("n", "d", "max_unknowns"), [(80, 20, 3000), (20, 80, 70)])
@pytest.mark.parametrize("loss", ["poisson", "log_loss", "softmax"])
def test_lbfgs_falls_back_to_newton(
    override_solver_options, started_solvers, loss, n, d, max_unknowns
):
    override_solver_options(
        lbfgs_iterations=1, dual_ascent_epochs=0, max_dense_unknowns=max_unknowns
    )
    X, y = make_noisy_problem(loss, n=n, d=d)
    Case(X, y, loss, l2=1e-4).solve_and_verify(tol=1e-7)
    assert started_solvers == ["lbfgs", "newton"]


@pytest.mark.parametrize("storage", ["dense", "csr32"])
@pytest.mark.parametrize("loss", ["log_loss", "softmax"])
def test_lbfgs_is_independent_of_thread_count(lbfgs, small_blocks, loss, storage):
    X, y = make_noisy_problem(loss, n=700, d=9)
    risk = fs.EmpiricalRisk(convert_matrix(X, storage), y, loss, l2=1e-4)
    serial, parallel = (fs.minimize(risk, tol=1e-8, n_jobs=count) for count in (1, 3))
    assert lbfgs == ["lbfgs"] * 2
    np.testing.assert_array_equal(serial.x, parallel.x)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "softmax"])
def test_lbfgs_solves_dask_partitions(lbfgs, synchronous_scheduler, loss):
    da = pytest.importorskip("dask.array")
    X, y = make_problem(loss, n=70, d=9)
    X_parts, y_parts = da.from_array(X, chunks=(25, -1)), da.from_array(y, chunks=25)
    fit = fs.minimize(fs.EmpiricalRisk(X_parts, y_parts, loss, l2=1e-4), tol=1e-6)
    assert lbfgs == ["lbfgs"]
    Case(X, y, loss, l2=1e-4).assert_solved(fit, 1e-6)


def make_separated_classes():
    """Return wide rows on which the first unit step overshoots by far."""
    rng = np.random.default_rng(0)
    y = np.arange(400) % 2
    return rng.normal(size=(400, 4000)) + 0.3 * rng.normal(size=(2, 4000))[y], y


def make_one_hot_counts():
    rng = np.random.default_rng(0)
    codes = rng.zipf(1.3, (5000, 3)) % 500 + 500 * np.arange(3)
    X = sparse.csr_array((np.ones(codes.size), codes.ravel(), 3 * np.arange(5001)))
    return X, rng.poisson(np.exp(X @ rng.normal(0, 0.3, X.shape[1])))


@pytest.mark.parametrize(
    ("make_data", "loss", "max_steps"),
    [
        (lambda: make_embeddings(150, 900, 2), "log_loss", 45),
        (lambda: make_embeddings(150, 900, 2), "squared_error", 80),
        (lambda: make_embeddings(1500, 40, 12), "softmax", 30),
        (make_separated_classes, "log_loss", 15),
        (make_one_hot_counts, "poisson", 20),
    ],
)
def test_minimize_selects_lbfgs_and_needs_few_steps(
    started_solvers, make_data, loss, max_steps
):
    fit = fs.minimize(fs.EmpiricalRisk(*make_data(), loss, l2=1e-4), tol=1e-4)
    assert started_solvers == ["lbfgs"]
    assert fit.converged
    assert fit.steps <= max_steps


def test_lbfgs_meets_auto_tol(started_solvers):
    X, y = make_embeddings(1500, 40, 12)
    risk = fs.EmpiricalRisk(X, y, "softmax", l2=1e-4)
    fit = fs.minimize(risk)
    assert started_solvers == ["lbfgs"]
    assert fit.objective - fs.minimize(risk, tol=1e-10).objective <= 2e-5 / len(y)


@pytest.mark.parametrize("seed", range(8, 16))
@pytest.mark.parametrize("loss", ["poisson", "squared_hinge", "log_loss"])
def test_lbfgs_reports_true_objective_after_long_extrapolations(lbfgs, loss, seed):
    _, y = make_problem(loss, n=200, d=3, seed=seed)
    X = np.random.default_rng(seed).standard_cauchy((200, 3)) ** 3
    risk = fs.EmpiricalRisk(X, y, loss, l2=1e-6)
    fit = minimize_allowing_warning(risk, tol=1e-8, max_passes=100)
    assert fit.objective == pytest.approx(risk.value(fit.x, fit.intercept), rel=1e-9)


def test_minimize_solves_nearly_collinear_columns():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(n, 400)))[0] for n in (600, 400))
    X = (left * np.geomspace(1e6, 1e-2, 400)) @ right
    y = (left.sum(axis=1) + rng.normal(size=600) > 0).astype(float)
    assert fs.minimize(fs.EmpiricalRisk(X, y, "log_loss", l2=1e-8)).converged
