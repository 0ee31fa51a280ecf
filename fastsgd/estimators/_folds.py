"""Split and score the folds of rows in memory. `_dask` has the same interface."""

import copy
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv

from fastsgd._util.validation import format_argument
from fastsgd.estimators._input import prefix_errors
from fastsgd.estimators._metrics import compute_accuracy, compute_log_likelihoods
from fastsgd.estimators._model import Model, compute_model_scores, set_model
from fastsgd.estimators._problems import Problems
from fastsgd.estimators._targets import Rows
from fastsgd.losses import Loss

DEFAULT_FOLD_COUNT = 5  # As in scikit-learn.


def get_default_fold_count(class_counts: Any) -> int:
    """Use fewer folds if no class has a row for each of the stratified folds."""
    return int(np.clip(class_counts.max(), 2, DEFAULT_FOLD_COUNT))


def check_fold_weights(cv: Any, weight_sums: Any) -> None:
    if min(weight_sums, default=0) == 0:
        raise ValueError(
            f"{format_argument('cv', cv)} gives no fold, or a training or test set "
            "with no row of any weight; pass other folds."
        )


def split_folds(
    problems: Problems, cv: Any, groups: Any = None, **params: Any
) -> list[tuple[Any, Any]]:
    """Return the training and test indices of each fold."""
    X, (values, classes), weights = problems.rows
    splitter, indices = cv, np.arange(len(values))
    if cv is None and classes is not None:
        splitter = get_default_fold_count(np.bincount(values))
    with prefix_errors(f"{format_argument('cv', cv)} cannot split these rows"):
        splitter = check_cv(splitter, values, classifier=classes is not None)
        # A splitter may name its third parameter differently, or require it.
        splits = splitter.split(X, values, groups, **params)
        # Indexing converts masks and negative indices.
        folds = [(indices[train], indices[test]) for train, test in splits]
    parts = [part for fold in folds for part in fold]
    sums = [len(part) if weights is None else weights[part].sum() for part in parts]
    check_fold_weights(cv, sums)
    return folds


def score_fold(
    estimator: Any, problems: Problems, test: Any, models: list[Model]
) -> Any:
    function = partial(score_models, estimator, problems.options.loss, models)
    return problems.average_rows(function, test)


def score_models(
    estimator: Any, loss: Loss, models: list[Model], rows: Rows
) -> list[float]:
    """Return each model's value of `estimator.scoring`."""
    scoring, (X, targets, weights) = estimator.scoring, rows
    if scoring == "accuracy" and targets.classes is not None:
        all_scores = compute_model_scores(models, X, estimator.n_jobs)
        return [compute_accuracy(scores, rows) for scores in all_scores]
    if scoring == "neg_log_loss" and loss.has_probabilities:
        all_scores = compute_model_scores(models, X, estimator.n_jobs)
        return list(compute_log_likelihoods(loss, all_scores, rows))
    scorer, candidate = check_scoring(estimator, scoring), copy.copy(estimator)
    vars(candidate).pop("feature_names_in_", None)  # X is no longer a frame.
    keywords = {} if weights is None else {"sample_weight": weights}
    y, values = targets.decode_values(), []
    for model in models:
        set_model(candidate, model, targets.classes)
        try:
            values.append(float(scorer(candidate, X, y, **keywords)))
        except TypeError as error:
            if "keyword argument 'sample_weight'" not in str(error):
                raise
            raise TypeError(
                f"{format_argument('scoring', scoring)} takes no sample_weight; "
                "pass a scorer that does, or fit without weights."
            ) from None
    return values
