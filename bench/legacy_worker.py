"""Fit and time one package for legacy.py. It must run on Python 3.12.

Usage: python legacy_worker.py PACKAGE DESCRIPTOR
"""

import sys
import warnings
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from time import perf_counter

import numpy as np
from centered_lasso import center_problem
from scipy import sparse
from threadpoolctl import threadpool_limits


def fit_snap_ml(X, y, tol, *, loss, l2, l1, intercept_scaling):
    import snapml

    estimator = {
        "squared_error": snapml.LinearRegression,
        "hinge": snapml.SupportVectorMachine,
        "log_loss": partial(
            snapml.LogisticRegression, penalty="l1" if l1 else "l2", dual=not l1
        ),
    }[loss]
    model = estimator(
        regularizer=len(y) * (l2 + l1),
        fit_intercept=True,
        intercept_scaling=intercept_scaling,
        tol=tol,
        max_iter=10**6,
    )
    model.fit(sparse.csr_matrix(X) if sparse.issparse(X) else X, y)  # Not csr_array.
    return model.coef_, model.intercept_ * intercept_scaling


def fit_cyanure(X, y, tol, *, loss, l2, l1):
    from cyanure import estimators as cyanure

    classifier = partial(cyanure.Classifier, loss="logistic")
    model = (cyanure.Regression if loss == "squared_error" else classifier)(
        penalty="l1" if l1 else "l2",
        lambda_1=l2 + l1,
        tol=tol,
        max_iter=10_000,
        n_threads=1,
        verbose=False,
    )
    model.fit(X, y)
    return model.coef_.T, np.ravel(model.intercept_)


def prepare_adelie(X, y, *, loss, penalties, group_size):
    import adelie

    if sparse.issparse(X):
        matrix = adelie.matrix.sparse(sparse.csc_matrix(X))
    else:
        matrix = adelie.matrix.dense(np.asfortranarray(X))
    family = adelie.glm.gaussian if loss == "squared_error" else adelie.glm.binomial

    def fit_path(tol):
        state = adelie.grpnet(
            matrix,
            family(y),
            groups=np.arange(0, X.shape[1], group_size),
            lmda_path=np.array(penalties),
            tol=tol,
            irls_tol=tol,
            early_exit=False,
            progress_bar=False,
        )
        return state.betas, np.array(state.intercepts)

    return fit_path


def prepare_celer(X, y, *, loss, penalties, group_size):
    from celer import celer_path

    assert loss == "squared_error"
    problem = center_problem(X, y)
    options = (
        {"pb": "grouplasso", "groups": group_size}
        if group_size > 1
        else {"pb": "lasso"}
    )
    alphas = group_size**0.5 * np.array(penalties)
    return lambda tol: problem.solve_path(
        celer_path, alphas=alphas, tol=tol, max_iter=100, prune=True, **options
    )


def prepare_solver(package, X, y, options):
    """Return a function of `tol`. A path solver's X is converted here, untimed."""
    if prepare := {"adelie": prepare_adelie, "celer": prepare_celer}.get(package):
        return prepare(X, y, **options)
    fit_model = {"snapml": fit_snap_ml, "cyanure": fit_cyanure}[package]
    return partial(fit_model, X, y, **options)


def serve_fits(package, connection):
    """Receive the problem, then reply to each `tol` with the model and its fit time."""
    solver = prepare_solver(package, *connection.recv())
    connection.send("ready")
    while True:
        tol = connection.recv()
        start = perf_counter()
        model = solver(tol)
        connection.send((model, perf_counter() - start))


if __name__ == "__main__":
    # threadpool_limits affects only loaded libraries.
    import_module({"cyanure": "cyanure.estimators"}.get(sys.argv[1], sys.argv[1]))
    with threadpool_limits(limits=1), warnings.catch_warnings(action="ignore"):
        serve_fits(sys.argv[1], Connection(int(sys.argv[2])))
