"""`minimize`, `certify` and `path` with penalty weights and groups, against CVXPY."""

from functools import cache

import dask.array as da
import numpy as np
import pytest

import fastsgd as fs
from fastsgd._solvers import driver
from fastsgd._solvers.problem import create_problem
from support import reference as ref
from support.certificates import (
    INF,
    LOSS_KINDS,
    SETS,
    Case,
    make_noisy_problem,
    minimize_allowing_warning,
)
from support.comparison import make_box
from support.problems import make_weights

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")

STRENGTHS = [{"l1": 0.02}, {"l2": 0.02}, {"l2": 0.003, "l1": 0.01}]
GROUPS = np.array([0, 1, 2, 0, 2, 2])
GROUP_SETS = {
    name: SETS[name] for name in ("free", "positive", "ball", "off_centre_ball")
}
GROUP_SETS["signs"] = make_box(
    [0, 0.1, -INF, -INF, 0, -INF], [INF, 0.3, 0, INF, 0, INF]
)


@cache
def make_weighted_case(loss, constraint):
    """Return a seeded problem, in which two columns are unpenalised."""
    rng = np.random.default_rng(list(f"{loss} {constraint}".encode()))
    X, y = make_noisy_problem(loss, seed=rng)
    weights = rng.permutation([0, 0, 0.1, 1, 2, 30])
    if loss == "softmax":
        weights = weights * rng.uniform(0.5, 2, (3, 6))
    return Case(
        X,
        y,
        loss,
        SETS[constraint],
        sample_weight=make_weights(len(y)) if rng.random() < 0.5 else None,
        fit_intercept=rng.random() < 0.7,
        penalty_weight=weights,
        **STRENGTHS[rng.integers(3)],
    )


@cache
def make_grouped_case(loss, constraint):
    """Return a seeded problem with scattered groups, which may be unpenalised."""
    rng = np.random.default_rng(list(f"{loss} {constraint}".encode()))
    X, y = make_noisy_problem(loss, seed=rng)
    groups = GROUPS
    if loss == "softmax" and (constraint == "signs" or rng.random() < 0.5):
        groups = np.where(GROUPS == 1, [[3], [4], [5]], GROUPS)
    return Case(
        X,
        y,
        loss,
        GROUP_SETS[constraint],
        fit_intercept=rng.random() < 0.7,
        penalty_weight=rng.choice([0, 0.3, 1, 1, 4], 6)[groups],
        penalty_groups=groups,
        **STRENGTHS[rng.choice([0, 2])],
    )


def make_dask_risk(case):
    terms = dict(case.terms)
    if terms.get("sample_weight") is not None:
        terms["sample_weight"] = da.from_array(terms["sample_weight"], 50)
    X, y = da.from_array(case.X, (50, -1)), da.from_array(case.y, 50)
    return fs.EmpiricalRisk(X, y, case.loss, **terms)


def verify_certificates(case):
    """Check a converged fit, an early stop, and `certify` away from the optimum."""
    case.solve_and_verify("dense", tol=1e-7)
    risk = case.make_risk("csr32")
    case.assert_valid_certificate(
        minimize_allowing_warning(risk, case.constraint, max_passes=2)
    )
    w, b = case.solution
    x = case.project(w + 0.1 * np.random.default_rng(0).normal(size=w.shape))
    excess = case.reference_risk.value(x, b) - case.optimum
    gap = fs.certify(risk, case.constraint, x=x, intercept=b)
    assert excess - 1e-10 <= gap <= 1.5 * excess + 1e-4 * case.optimum


def list_combinations(sets):
    """Pair each kind of loss with each set, and each other loss with one of them."""
    others = [loss for loss in ref.LOSSES if loss not in LOSS_KINDS]
    pairs = [(loss, name) for loss in LOSS_KINDS for name in sets]
    return pairs + list(zip(others, 2 * list(sets), strict=False))


@pytest.mark.parametrize(("loss", "constraint"), list_combinations(SETS))
def test_weighted_certificate_matches_cvxpy(loss, constraint):
    verify_certificates(make_weighted_case(loss, constraint))


@pytest.mark.parametrize(("loss", "constraint"), list_combinations(GROUP_SETS))
def test_group_certificate_matches_cvxpy(loss, constraint):
    verify_certificates(make_grouped_case(loss, constraint))


@pytest.mark.parametrize("constraint", ["free", "pinned", "ball", "l1_ball", "simplex"])
@pytest.mark.parametrize("loss", LOSS_KINDS)
def test_weights_without_dense_hessian_match_cvxpy(
    override_solver_options, loss, constraint
):
    override_solver_options(max_dense_unknowns=0)
    storage = "dense" if len(loss + constraint) % 2 else "csr64"
    make_weighted_case(loss, constraint).solve_and_verify(storage)


@pytest.fixture
def extended_precision(monkeypatch, started_solvers):
    """Start each problem in double-double arithmetic, and check that it stays so."""

    def create_extended_problem(*arguments):
        problem, clip_range = create_problem(*arguments)
        problem.extend_precision()
        return problem, clip_range

    monkeypatch.setattr(driver, "create_problem", create_extended_problem)
    yield
    assert set(started_solvers) <= {"extended_newton"}


@pytest.mark.usefixtures("extended_precision")
@pytest.mark.parametrize("make_case", [make_weighted_case, make_grouped_case])
@pytest.mark.parametrize("constraint", ["free", "positive", "off_centre_ball"])
@pytest.mark.parametrize("loss", LOSS_KINDS)
def test_extended_newton_matches_cvxpy(make_case, loss, constraint):
    make_case(loss, constraint).solve_and_verify(tol=1e-9)


@pytest.mark.usefixtures("extended_precision")
@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "hinge"])
def test_extended_newton_solves_wide_groups_of_mixed_scales(loss):
    for seed in range(4):
        X, y = make_noisy_problem(loss, n=30, d=40, seed=seed)
        X *= 10 ** np.random.default_rng(seed).uniform(-4, 7, 40)
        risk = fs.EmpiricalRisk(X, y, loss, l1=1e-3, penalty_groups=np.arange(40) % 12)
        assert fs.minimize(risk, tol=1e-6).converged


@pytest.mark.parametrize("make_case", [make_weighted_case, make_grouped_case])
@pytest.mark.parametrize(
    ("loss", "constraint"),
    [("squared_error", "free"), ("quantile", "positive"), ("softmax", "ball")],
)
def test_dask_fit_matches_cvxpy(make_case, loss, constraint):
    case = make_case(loss, constraint)
    case.assert_solved(fs.minimize(make_dask_risk(case), case.constraint, tol=1e-4))


@pytest.mark.parametrize("groups", [None, np.arange(120) // 3], ids=["lasso", "groups"])
@pytest.mark.parametrize("max_dense_unknowns", [3000, 110])
def test_wide_path_keeps_controls_and_matches_cvxpy(
    override_solver_options, groups, max_dense_unknowns
):
    override_solver_options(max_dense_unknowns=max_dense_unknowns)
    X, y = make_noisy_problem("squared_error", n=40, d=120)
    terms = {
        "penalty_weight": np.repeat([0, 2, 1], [3, 57, 60]),
        "penalty_groups": groups,
    }
    strengths = [1, 0.01, 0.002]
    fits = fs.path(fs.EmpiricalRisk(X, y, **terms), l1=strengths, tol=1e-6)
    assert np.flatnonzero(fits[0].x).tolist() == [0, 1, 2]
    for l1, fit in zip(strengths, fits, strict=True):
        Case(X, y, "squared_error", l1=l1, **terms).assert_solved(fit, 1e-6)
        if groups is not None:
            assert set(np.count_nonzero(fit.x.reshape(-1, 3), axis=1)) == {0, 3}


@pytest.mark.parametrize("strengths", STRENGTHS)
@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "quantile"])
def test_dependent_controls_converge(loss, strengths):
    """All levels of a factor are controls, and a penalised column repeats one."""
    X, y = make_noisy_problem(loss)
    X[:, 1:4] = np.arange(80)[:, None] % 3 == np.arange(3)
    X[:, 0] = X[:, 1]
    case = Case(X, y, loss, penalty_weight=np.array([1, 0, 0, 0, 1, 2]), **strengths)
    case.solve_and_verify(tol=1e-8)


@pytest.mark.parametrize("groups", [None, [0, 0, 1, 1, 2, 2]], ids=["lasso", "groups"])
@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_nearly_collinear_controls_use_extended_precision(
    started_solvers, loss, groups
):
    """Two timestamps span the same space as the first and their small difference."""
    X, y = make_noisy_problem(loss)
    X[:, 0], X[:, 1] = np.round(2**38 * X[:, 0]), np.round(16 * X[:, 1])
    terms = {"penalty_weight": np.array([0, 0, 1, 1, 2, 2]), "penalty_groups": groups}
    case = Case(X * [2**-38, 1, 1, 1, 1, 1], y, loss, l1=0.005, l2=0.01, **terms)
    X[:, 1] += X[:, 0]
    fit = fs.minimize(fs.EmpiricalRisk(X, y, loss, **case.terms), tol=1e-7)
    assert fit.converged
    assert "extended_newton" in started_solvers
    assert fit.objective - fit.gap - 1e-12 <= case.optimum <= fit.objective + 1e-8


@pytest.mark.parametrize("strengths", STRENGTHS)
@pytest.mark.parametrize("columns", [(2,), (2, 4)], ids=["one", "combination"])
@pytest.mark.parametrize("loss", ["log_loss", "poisson", "softmax"])
def test_separation_is_reported_only_for_unpenalized_columns(loss, columns, strengths):
    X, y = make_noisy_problem(loss)
    X[:, 2] = (y == y.min()) & (np.arange(80) < 40)
    if len(columns) == 2:
        X[:, 4] = np.round(8 * X[:, 4])
        X[:, 2] += X[:, 4]
    weights = np.array([0, 1, 0, 1, 0, 2])
    risk = fs.EmpiricalRisk(X, y, loss, penalty_weight=weights, **strengths)
    with pytest.warns(fs.ConvergenceWarning, match="no optimum"):
        assert fs.minimize(risk).separating_columns == columns
    weights[2] = 1
    Case(X, y, loss, penalty_weight=weights, **strengths).solve_and_verify()


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["lasso", "groups"])
@pytest.mark.parametrize("strengths", STRENGTHS)
@pytest.mark.parametrize("weight", [1e-300, 1e-12, 1e16, 1e300])
def test_extreme_weight_matches_its_limit(weight, strengths, groups):
    X, y = make_noisy_problem("log_loss")
    terms = {"penalty_groups": groups, **strengths}
    fit, limit = (
        fs.minimize(
            fs.EmpiricalRisk(
                X * (column_scale * (GROUPS == 0) + (GROUPS != 0)),
                y,
                "log_loss",
                penalty_weight=np.where(GROUPS == 0, value, 1),
                **terms,
            ),
            tol=1e-8,
        )
        for value, column_scale in [(weight, 1), (0, weight < 1)]
    )
    assert fit.objective == pytest.approx(limit.objective, rel=2e-8)
