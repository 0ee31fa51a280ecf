"""Solve a problem with CVXPY, and verify a certified Result against that solution."""

import warnings
from functools import cache, cached_property

import numpy as np
import pytest

import fastsgd as fs
from support import reference as ref
from support.comparison import (
    UNCONSTRAINED,
    ImplementationPair,
    make_ball,
    make_box,
    make_l1_ball,
    make_simplex,
)
from support.problems import convert_matrix, make_problem, make_weights

INF = np.inf
# For six columns. Each excludes the unconstrained optimum of most problems.
SETS = {
    "free": UNCONSTRAINED,
    "positive": make_box(0),
    "box": make_box(-0.3, 0.5),
    "box_without_0": make_box(0.2, 0.9),
    "pinned": make_box([0.4, 0, -INF, 0.1, -INF, -1], [0.4, 0, INF, INF, -0.2, 1]),
    "ball": make_ball(0.7),
    "off_centre_ball": make_ball(0.5, np.array([1, -0.5, 0, 0.2, 0.1, -1])),
    "l1_ball": make_l1_ball(0.9),
    "simplex": make_simplex(),
    "capped": make_simplex(1.5, upper=0.3),
    "long_short": make_simplex(0.5, lower=-0.4, upper=0.8),
}
PENALTIES = {
    "none": {},
    "l2": {"l2": 0.01},
    "l1": {"l1": 0.01},
    "both": {"l2": 0.003, "l1": 0.005},
}
# One loss of each kind: quadratic, smooth, nonsmooth, unbounded curvature, multiclass.
LOSS_KINDS = ("squared_error", "log_loss", "hinge", "quantile", "poisson", "softmax")


class Case:
    """A problem over dense rows.

    `loss` is a name or an ImplementationPair, and `terms` are EmpiricalRisk's keywords.
    """

    def __init__(self, X, y, loss, constraint=UNCONSTRAINED, **terms):
        if isinstance(loss, str):
            loss = ImplementationPair(loss, ref.LOSSES[loss])
        self.X, self.y, self.loss, self.terms = X, y, loss.implementation, terms
        self.constraint = constraint.implementation
        self.project = constraint.reference or (lambda w: w)
        self.reference_risk = ref.Risk(X, y, loss.reference, **terms)

    def make_risk(self, storage="dense", dtype="float64"):
        X = convert_matrix(self.X, storage, dtype)
        return fs.EmpiricalRisk(X, self.y, self.loss, **self.terms)

    @cached_property
    def solution(self):
        """CVXPY's (w, b), with w inside the set."""
        w, b = solve_with_cvxpy(
            self.reference_risk, fs.losses.as_loss(self.loss), self.constraint
        )
        return self.project(w), b

    @cached_property
    def optimum(self):
        """F at a feasible point: an upper bound on F*, whatever CVXPY's accuracy."""
        return self.reference_risk.value(*self.solution)

    def assert_valid_certificate(self, fit, rounding_rtol=1e-10):
        """Check the objective, gap and feasibility, converged or not."""
        tolerance = rounding_rtol * fit.objective + 1e-14
        assert (
            abs(fit.objective - self.reference_risk.value(fit.x, fit.intercept))
            <= tolerance
        )
        assert fit.gap >= 0
        assert fit.objective - fit.gap <= self.optimum + tolerance
        is_box = isinstance(self.constraint, fs.Box)
        assert np.abs(self.project(fit.x) - fit.x).max() <= (0 if is_box else 1e-12)
        assert self.reference_risk.fit_intercept or not np.any(fit.intercept)

    def assert_solved(self, fit, tol=1e-4, rounding_rtol=1e-10):
        self.assert_valid_certificate(fit, rounding_rtol)
        assert fit.converged
        assert fit.gap <= tol * fit.objective + 1e-14
        # An inaccurate reference would let any gap pass.
        assert self.optimum <= fit.objective * (1 + 1e-5) + 1e-7, (
            "CVXPY's solution is inaccurate"
        )

    def solve_and_verify(self, *form, tol=1e-4, rounding_rtol=1e-10, **options):
        """Minimise with X in this storage and dtype, and check the Result."""
        fit = fs.minimize(self.make_risk(*form), self.constraint, tol=tol, **options)
        self.assert_solved(fit, tol, rounding_rtol)
        return fit


class RepeatedRowsCase(Case):
    """fastsgd gets integer weights as repeated rows; CVXPY's problem stays small."""

    def make_risk(self, storage="dense", dtype="float64"):
        rows = np.repeat(np.arange(len(self.y)), self.terms["sample_weight"])
        np.random.default_rng(0).shuffle(rows)
        X, terms = (
            convert_matrix(self.X[rows], storage, dtype),
            self.terms | {"sample_weight": None},
        )
        return fs.EmpiricalRisk(X, self.y[rows], self.loss, **terms)


def make_noisy_problem(loss, *, n=80, d=6, **options):
    """Like `make_problem`, with some labels swapped so that no class is separable."""
    X, y = make_problem(loss, n=n, d=d, **{"density": 0.7, **options})
    y[::3] = y[::3][::-1].copy()
    return X, y


@cache
def make_grid_case(loss, constraint, penalty):
    """Return a small problem. Its data, weights and intercept vary over the grid."""
    seed = list(f"{loss} {constraint} {penalty}".encode())
    weighted, fit_intercept = np.random.default_rng(seed).random(2) < (0.5, 0.7)
    X, y = make_noisy_problem(loss, seed=seed)
    return Case(
        X,
        y,
        loss,
        SETS[constraint],
        sample_weight=make_weights(len(y)) if weighted else None,
        fit_intercept=fit_intercept,
        **PENALTIES[penalty],
    )


def minimize_allowing_warning(*arguments, **options):
    """Call `minimize`, which must either converge or warn."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fs.ConvergenceWarning)
        fit = fs.minimize(*arguments, **options)
    assert len(caught) == (not fit.converged)
    return fit


def solve_with_cvxpy(reference_risk, loss, constraint):
    """Minimise a `reference.Risk` in centred, scaled variables, as CVXPY needs."""
    cp = pytest.importorskip("cvxpy")
    has_weight = reference_risk.relative_weight > 0
    X, y = reference_risk.X[has_weight], reference_risk.y[has_weight]
    shape = reference_risk.make_zero_point()[0].shape
    k = shape[0] if loss.name == "softmax" else 1
    column_means = X.mean(axis=0) * reference_risk.fit_intercept
    column_scales = np.maximum((X - column_means).std(axis=0), 1)

    u, c = cp.Variable((k, X.shape[1])), cp.Variable((1, k))
    w = cp.multiply(u, np.tile(1 / column_scales, (k, 1)))
    z = (X - column_means) / column_scales @ u.T + np.full(
        (len(y), 1), 1.0 * reference_risk.fit_intercept
    ) @ c
    losses = build_loss_expression(cp, loss, z if k > 1 else z[:, 0], y)
    objective = reference_risk.relative_weight[has_weight] / len(has_weight) @ losses
    p, flat = reference_risk.get_penalty_weights().ravel(), cp.vec(w, order="C")
    if reference_risk.l2:
        scaled = cp.multiply(np.sqrt(p), flat)
        objective += reference_risk.l2 / 2 * cp.sum_squares(scaled)
    if reference_risk.l1 and reference_risk.penalty_groups is None:
        objective += reference_risk.l1 * (p @ cp.abs(flat))
    elif reference_risk.l1:
        for members, factor in reference_risk.list_groups():
            objective += reference_risk.l1 * factor * cp.norm2(flat[members])
    problem = cp.Problem(cp.Minimize(objective), build_constraints(cp, constraint, w))
    with warnings.catch_warnings(action="ignore"):  # `assert_solved` checks accuracy.
        problem.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    b = (c.value[0] - w.value @ column_means) * reference_risk.fit_intercept
    return w.value.reshape(shape), b.reshape(shape[:-1])


def build_loss_expression(cp, loss, z, y):
    """Return each row's loss up to a constant."""
    if loss.name == "softmax":
        label_scores = cp.multiply(ref.encode_one_hot(y, z.shape[1]), z)
        return cp.log_sum_exp(z, axis=1) - cp.sum(label_scores, axis=1)
    r, m = z - y, cp.multiply(np.where(y > 0, 1.0, -1.0), z)
    p = loss.parameter
    return {
        "squared_error": lambda: cp.square(r) / 2,
        "log_loss": lambda: cp.logistic(-m),
        "hinge": lambda: cp.pos(1 - m),
        "squared_hinge": lambda: cp.square(cp.pos(1 - m)),
        "modified_huber": lambda: cp.huber(cp.pos(1 - m), 2),
        "huber": lambda: cp.huber(r, p) / 2,
        "epsilon_insensitive": lambda: cp.pos(cp.abs(r) - p),
        "squared_epsilon_insensitive": lambda: cp.square(cp.pos(cp.abs(r) - p)),
        "absolute_error": lambda: cp.abs(r),
        "quantile": lambda: cp.maximum(-p * r, (1 - p) * r),
        "poisson": lambda: cp.exp(z) - cp.multiply(y, z),
        "gamma": lambda: z + cp.multiply(y, cp.exp(-z)),
    }[loss.name]()


def build_constraints(cp, constraint, w):
    def broadcast_flat(value):
        return np.broadcast_to(value, w.shape).ravel()

    flat, constraints = cp.vec(w, order="C"), []
    if isinstance(constraint, fs.Box | fs.Simplex):
        for sign, bound in ((-1, constraint.lower), (1, constraint.upper)):
            indices = np.flatnonzero(np.isfinite(broadcast_flat(bound)))
            if indices.size:
                constraints.append(
                    sign * flat[indices] <= sign * broadcast_flat(bound)[indices]
                )
    if isinstance(constraint, fs.Simplex):
        constraints.append(cp.sum(flat) == constraint.total)
    if isinstance(constraint, fs.Ball):
        center = 0.0 if constraint.center is None else constraint.center
        constraints.append(cp.norm2(flat - broadcast_flat(center)) <= constraint.radius)
    if isinstance(constraint, fs.L1Ball):
        constraints.append(cp.norm1(flat) <= constraint.radius)
    return constraints
