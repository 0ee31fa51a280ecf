"""Fit every model of an estimator, and warn about those that did not converge."""

import warnings
from collections.abc import Sequence
from threading import Event

import numpy as np
from sklearn import exceptions

from fastsgd import result as result_module
from fastsgd.certified import describe_separation
from fastsgd.estimators._early_stopping import ValidationSplit
from fastsgd.estimators._model import Model
from fastsgd.estimators._monitor import Monitor
from fastsgd.estimators._options import EstimatorOptions
from fastsgd.estimators._plain_sgd import run_plain_sgd
from fastsgd.estimators._problems import Problems
from fastsgd.result import Result


class ConvergenceWarning(
    result_module.ConvergenceWarning, exceptions.ConvergenceWarning
):
    """A fit did not reach `tol`. Either library's warning filter matches it."""


def fit_models(
    problems: Problems, alpha: float, start: Model | None
) -> tuple[list[Result], list[Monitor]]:
    options = problems.options
    split = ValidationSplit(problems) if options.early_stopping else None
    train = split and split.train

    def fit_model(index: int, cancel: Event | None) -> tuple[Result, Monitor]:
        monitor = Monitor(options, cancel, split.make_scorer(index) if split else None)
        x0 = start and start.get_start(index, problems.model_count)
        if options.schedule is None:
            penalties = [options.split_alpha(alpha)]
            return problems.solve_path(index, train, penalties, x0, monitor)[0], monitor
        rng = np.random.default_rng(
            None if options.seed is None else [options.seed, index]
        )
        risk = problems.create_risk(index, train)
        return run_plain_sgd(risk, options, x0, monitor, rng), monitor

    fits = problems.map_parallel(fit_model, problems.model_count)
    unstalled = [result for result, monitor in fits if not monitor.is_stalled]
    warn_if_not_converged(options, unstalled, stacklevel=5)
    results = [monitor.best_result or result for result, monitor in fits]
    return results, [monitor for _, monitor in fits]


def warn_if_not_converged(
    options: EstimatorOptions, results: Sequence[Result], stacklevel: int
) -> None:
    """Issue one warning for all `results`."""
    failed = [result for result in results if not result.converged]
    if not failed or options.tol is None:
        return
    worst = max(failed, key=lambda result: result.gap or 0.0)
    separations = [
        r.separating_columns for r in failed if r.separating_columns is not None
    ]
    if separations:
        columns = sorted(set().union(*separations))
        message = describe_separation(columns, options.feature_names)
    elif worst.gap is None:
        message = (
            f"SGD was still improving after max_iter={options.max_iter} epochs; "
            "raise max_iter, or pass learning_rate='auto'."
        )
    else:
        remedy = "max_iter" if worst.steps >= options.max_iter else "alpha or tol"
        message = (
            f"{len(failed)} of {len(results)} fits did not reach tol={options.tol:g}. "
            f"The worst stopped after {worst.steps} iterations with an objective of "
            f"{worst.objective:.3g} and a gap of {worst.gap:.3g}; raise {remedy}."
        )
    warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
