"""Baselines for `minimize`.

Each takes a task and a solver-specific tolerance, and returns (weights, intercept).
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from legacy import LegacySolver, Solver
from scipy import optimize, special
from sklearn import linear_model, svm
from tasks import Task

Model = tuple[np.ndarray, Any]

OPTIONAL_PACKAGES = ("cvxpy", "glum", "skglm")
MISSING_PACKAGES = [name for name in OPTIONAL_PACKAGES if find_spec(name) is None]
# Imported eagerly, because threadpool_limits affects only loaded libraries.
with warnings.catch_warnings(action="ignore"):
    cp, glum, skglm = (
        None if name in MISSING_PACKAGES else import_module(name)
        for name in OPTIONAL_PACKAGES
    )
# Large enough that only the tolerance or the timeout stops a fit.
MAX_ITER = 10**6


@runtime_checkable
class PreparedSolver(Protocol):
    """A solver that converts or receives the data before it is timed."""

    def start_worker(self, task: Any) -> AbstractContextManager[Solver]: ...


class Baseline(NamedTuple):
    fit: Callable[[Task, float], Model] | PreparedSolver
    max_tol: float = 1.0  # the first tolerance of the search
    min_tol: float = 1e-14  # the last tolerance of the search
    needs_compilation: bool = False  # JIT-compiled on its first call
    is_scalable: bool = False  # may be the fastest on a large problem

    def open_solver(self, task: Task) -> AbstractContextManager[Solver]:
        """Return a context manager for the function that fits `task` at a `tol`."""
        if isinstance(self.fit, PreparedSolver):
            return self.fit.start_worker(task)
        return nullcontext(partial(self.fit, task))


def _fit_estimator(model: Any, task: Task) -> Model:
    model.fit(task.data.X, task.data.y)
    return model.coef_, model.intercept_


def _compute_total_penalty(task: Task) -> float:
    """Return the penalty for a solver that sums the losses; it is l2 or l1 alone."""
    return len(task.data.y) * (task.l2 + task.l1)


def fit_lbfgsb(task: Task, tol: float) -> Model:
    """Run L-BFGS-B, with the columns centred and scaled inside the objective."""
    X, y = task.data.X, task.data.y
    (n, d), k = X.shape, task.data.n_classes
    if task.is_sparse:
        mean = np.bincount(X.indices, X.data, d) / n
        mean_square = np.bincount(X.indices, X.data**2, d) / n
    else:
        mean, mean_square = np.ones(n) @ X / n, np.einsum("ij,ij->j", X, X) / n
    typical_curvature = 0.1 if task.loss in ("log_loss", "softmax") else 1.0
    scale = np.sqrt(np.maximum(mean_square - mean**2, 0) + task.l2 / typical_curvature)
    class_shape = (k,) if k else ()

    def unpack_point(point: np.ndarray) -> Model:
        point = point.reshape(*class_shape, d + 1)
        w = point[..., :d] / scale
        return w, point[..., d] - w @ mean

    def compute_value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        w, b = unpack_point(point)
        loss, derivatives = _compute_loss_and_derivatives(task.loss, X @ w.T + b, y)
        intercept_gradient = derivatives.sum(axis=0)[..., None] / n
        weight_gradient = (
            (X.T @ derivatives).T / n - intercept_gradient * mean + task.l2 * w
        ) / scale
        gradient = np.concatenate([weight_gradient, intercept_gradient], axis=-1)
        return loss / n + task.l2 / 2 * np.vdot(w, w), gradient.ravel()

    lower = np.append(np.zeros(d), -np.inf)
    solution = optimize.minimize(
        compute_value_and_gradient,
        np.zeros((k or 1) * (d + 1)),
        method="L-BFGS-B",
        jac=True,
        bounds=optimize.Bounds(lower) if task.positive else None,
        options={"ftol": tol, "gtol": 0, "maxiter": MAX_ITER, "maxfun": MAX_ITER},
    )
    return unpack_point(solution.x)


def _compute_loss_and_derivatives(
    loss: str, z: np.ndarray, y: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the summed loss, up to a constant, and each row's derivative."""
    if loss == "squared_error":
        residuals = z - y
        return residuals @ residuals / 2, residuals
    if loss == "poisson":
        means = np.exp(z)
        return means.sum() - y @ z, means - y
    if loss == "log_loss":
        exp_terms = np.exp(-np.abs(z))
        total = np.log1p(exp_terms).sum() + np.maximum(z, 0).sum() - y @ z
        return total, 0.5 + np.copysign(1 / (1 + exp_terms) - 0.5, z) - y
    log_probabilities, label_indices = (
        special.log_softmax(z, axis=1),
        (np.arange(len(y)), y.astype(int)),
    )
    derivatives = np.exp(log_probabilities)
    derivatives[label_indices] -= 1
    return -log_probabilities[label_indices].sum(), derivatives


def fit_ridge(task: Task, tol: float, solver: str) -> Model:
    model = linear_model.Ridge(
        _compute_total_penalty(task), solver=solver, tol=tol, positive=task.positive
    )
    return _fit_estimator(model, task)


def fit_elastic_net(task: Task, tol: float) -> Model:
    model = linear_model.ElasticNet(
        task.l2,
        l1_ratio=0,
        precompute=not task.is_sparse,
        positive=task.positive,
        tol=tol,
        max_iter=MAX_ITER,
    )
    return _fit_estimator(model, task)


def fit_logistic(task: Task, tol: float, **options: Any) -> Model:
    model = linear_model.LogisticRegression(
        C=1 / _compute_total_penalty(task),
        l1_ratio=float(task.l1 > 0),
        tol=tol,
        max_iter=MAX_ITER,
        random_state=0,
        **options,
    )
    return _fit_estimator(model, task)


def fit_poisson(task: Task, tol: float, solver: str) -> Model:
    model = linear_model.PoissonRegressor(
        alpha=task.l2, solver=solver, tol=tol, max_iter=MAX_ITER
    )
    return _fit_estimator(model, task)


def fit_linear_svc(task: Task, tol: float, intercept_scaling: float) -> Model:
    model = svm.LinearSVC(
        loss="hinge",
        C=1 / _compute_total_penalty(task),
        intercept_scaling=intercept_scaling,
        tol=tol,
        max_iter=MAX_ITER,
        random_state=0,
    )
    return _fit_estimator(model, task)


def fit_cvxpy(task: Task, tol: float) -> Model:
    """Solve the hinge or least squares; CVXPY is too slow on the other losses."""
    X, y = task.data.X, task.data.y
    w, b = cp.Variable(X.shape[1], nonneg=task.positive), cp.Variable()
    if task.loss == "hinge":
        loss = cp.sum(cp.pos(1 - cp.multiply(task.signs, X @ w + b)))
    else:
        loss = cp.sum_squares(X @ w + b - y) / 2
    problem = cp.Problem(cp.Minimize(loss / len(y) + task.l2 / 2 * cp.sum_squares(w)))
    problem.solve(cp.CLARABEL, tol_gap_abs=tol, tol_gap_rel=tol, tol_feas=tol)
    return w.value, b.value


def fit_glum(task: Task, tol: float) -> Model:
    families = {"squared_error": "normal", "log_loss": "binomial", "poisson": "poisson"}
    model = glum.GeneralizedLinearRegressor(
        family=families[task.loss],
        alpha=task.l2 + task.l1,
        l1_ratio=float(task.l1 > 0),
        lower_bounds=np.zeros(task.data.X.shape[1]) if task.positive else None,
        gradient_tol=tol,
    )
    return _fit_estimator(model, task)


def fit_skglm(task: Task, tol: float) -> Model:
    model = skglm.SparseLogisticRegression(task.l1, tol=tol, max_iter=1000)
    return _fit_estimator(model, task)


def get_baselines(task: Task, legacy_python: Path | None = None) -> dict[str, Baseline]:
    """Return the installed baselines that support `task`, likely fastest first.

    Snap ML and Cyanure are omitted unless `legacy_python` is given.
    """
    loss, is_unconstrained = task.loss, not task.positive
    has_few_columns = task.data.X.shape[1] <= 2000
    is_least_squares, is_hinge = loss == "squared_error", loss == "hinge"
    is_logistic = is_unconstrained and loss in ("log_loss", "softmax")
    baselines = {}

    def add_baseline(
        name: str, fit: Any, is_applicable: Any, **attributes: Any
    ) -> None:
        if is_applicable:
            baselines[name] = Baseline(fit, **attributes)

    def add_sklearn_baseline(
        fit: Callable[..., Model], solver: str, is_applicable: bool, **attributes: Any
    ) -> None:
        add_baseline(
            f"scikit-learn {solver}",
            partial(fit, solver=solver),
            is_applicable,
            **attributes,
        )

    add_sklearn_baseline(
        fit_ridge,
        "cholesky",
        is_least_squares and is_unconstrained and not task.is_sparse,
        is_scalable=True,
    )
    add_baseline(
        "SciPy L-BFGS-B, scaled",
        fit_lbfgsb,
        not (is_hinge or task.l1),
        is_scalable=True,
    )
    add_baseline(
        "scikit-learn ElasticNet",
        fit_elastic_net,
        is_least_squares,
        is_scalable=has_few_columns,
    )
    add_sklearn_baseline(
        fit_ridge,
        "sparse_cg",
        is_least_squares and is_unconstrained,
        is_scalable=not has_few_columns,
    )
    add_sklearn_baseline(fit_ridge, "lsqr", is_least_squares and is_unconstrained)
    add_sklearn_baseline(fit_ridge, "lbfgs", is_least_squares and not is_unconstrained)
    for fit, is_applicable in (
        (fit_logistic, is_logistic and task.l2),
        (fit_poisson, loss == "poisson"),
    ):
        add_sklearn_baseline(
            fit, "newton-cholesky", is_applicable and has_few_columns, is_scalable=True
        )
        add_sklearn_baseline(
            fit, "lbfgs", is_applicable, is_scalable=not has_few_columns
        )
    add_sklearn_baseline(
        fit_logistic,
        "newton-cg",
        is_logistic and task.l2,
        is_scalable=not has_few_columns,
    )
    add_baseline(
        "CVXPY Clarabel",
        fit_cvxpy,
        cp and has_few_columns and (is_hinge or is_least_squares),
        max_tol=1e-3,
        min_tol=1e-7,
    )
    # These penalise the intercept; scaling its column weakens that, and slows them.
    for scaling in (1, 10):
        options = {"intercept_scaling": scaling}
        for name, fit, is_applicable in (
            (
                "scikit-learn liblinear",
                partial(fit_logistic, solver="liblinear", **options),
                loss == "log_loss",
            ),
            ("scikit-learn LinearSVC", partial(fit_linear_svc, **options), is_hinge),
            (
                "Snap ML",
                LegacySolver(legacy_python, "snapml", options),
                legacy_python and (is_least_squares or is_hinge or loss == "log_loss"),
            ),
        ):
            add_baseline(
                name + f", intercept x{scaling}" * (scaling > 1),
                fit,
                is_applicable and is_unconstrained,
                is_scalable=not has_few_columns and scaling == 1,
            )
    add_baseline(
        "glum",
        fit_glum,
        glum and has_few_columns and not is_hinge and loss != "softmax",
        is_scalable=True,
    )
    add_baseline(
        "Cyanure",
        LegacySolver(legacy_python, "cyanure", {}),
        legacy_python and (is_logistic or (is_least_squares and is_unconstrained)),
        is_scalable=not has_few_columns,
    )
    add_baseline("skglm", fit_skglm, skglm and task.l1, needs_compilation=True)
    add_sklearn_baseline(fit_logistic, "saga", is_logistic)
    return baselines
