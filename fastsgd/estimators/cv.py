"""Estimators that choose `alpha` by cross-validation along a warm-started path."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.metrics import check_scoring
from sklearn.utils import metadata_routing

from fastsgd._util.frames import is_dask
from fastsgd._util.labels import check_row_labels
from fastsgd._util.validation import (
    Array,
    as_finite_array,
    check_count,
    check_unmasked,
    format_argument,
)
from fastsgd.constraints import Constraint
from fastsgd.estimators import _folds
from fastsgd.estimators._base import (
    Classifier,
    LinearEstimator,
    Regressor,
    import_dask_backend,
)
from fastsgd.estimators._candidates import (
    Candidate,
    FoldEvaluator,
    select_best_candidate,
)
from fastsgd.estimators._grid import compute_penalty_scales
from fastsgd.estimators._model import Model
from fastsgd.estimators._options import is_auto
from fastsgd.estimators._problems import Problems
from fastsgd.estimators._search import search_grids
from fastsgd.estimators._statistics import RowStatistics
from fastsgd.losses import Loss

__all__ = ["SGDClassifierCV", "SGDRegressorCV"]

# Every fold holds a model per alpha, so a larger count would exhaust memory.
MAX_ALPHA_COUNT = 10_000


class CrossValidatedEstimator(LinearEstimator):
    alphas: Any
    cv: Any
    scoring: Any
    penalty: Any
    l1_ratio: Any
    # The splitter requests `groups`, if it needs them.
    __metadata_request__fit: ClassVar[dict[str, Any]] = {"groups": False}

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        **params: Any,
    ) -> Self:
        """Score each alpha on each fold, then fit all the rows with the best.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n, d)
            A Dask array or data frame stays in its partitions.
        y : array-like of shape (n,), or (n, m) for several regression targets
        sample_weight : array-like of shape (n,), optional
            They apply to both the fits and the scores.
        groups : array-like of shape (n,), optional
            For a `cv` such as `GroupKFold`.
        **params
            Other metadata that `cv` requests, if metadata routing is enabled.
        """
        split_params = self._route_to_splitter(sample_weight, params)
        if groups is not None:
            split_params.setdefault("groups", groups)
        backend = import_dask_backend() if is_dask(X) else _folds
        if is_dask(X):
            backend.check_search_options(self, groups)
        elif groups is not None:
            check_unmasked("groups", groups)
            check_row_labels(X=X, y=y, sample_weight=sample_weight, groups=groups)
        with self._roll_back_on_error():
            problems = self._create_problems(X, y, sample_weight)
            self._check_search_options(problems)
            statistics, score_fold = RowStatistics(problems), None
            grids = self._make_grids(statistics)
            folds = backend.split_folds(problems, self.cv, **split_params)
            if self.scoring is not None:
                score_fold = partial(backend.score_fold, self, problems)
            candidates = search_grids(
                FoldEvaluator(statistics, folds, score_fold),
                grids,
                extends=np.ndim(self.alphas) == 0,
                keep_count=not is_auto(self.alphas),
            )
            best = select_best_candidate(candidates)
            arrays = zip(*map(Model.from_results, best.results), strict=True)
            start = Model(*(np.mean(per_fold, axis=0) for per_fold in arrays))
            problems.options.penalty_ratios = 1 - best.l1_ratio, best.l1_ratio
            self._fit_model(problems, best.alpha, start)
            self._set_search_attributes(candidates, best)
        return self

    def _set_search_attributes(
        self, candidates: list[Candidate], best: Candidate
    ) -> None:
        alphas, l1_ratios, results, scores = zip(*candidates, strict=True)
        self.alphas_, self.cv_scores_ = np.array(alphas), np.array(scores)
        self.alpha_, self.best_score_ = best.alpha, float(best.scores.mean())
        coef_path = np.array([r.x for folds in results for fold in folds for r in fold])
        self.coef_path_ = coef_path.reshape(*self.cv_scores_.shape, *self.coef_.shape)
        for name in "l1_ratio_", "l1_ratios_":
            self.__dict__.pop(name, None)
        if self.penalty == "elasticnet":
            self.l1_ratio_, self.l1_ratios_ = best.l1_ratio, np.array(l1_ratios)

    def get_metadata_routing(self) -> Any:
        """Return the router that passes metadata from `fit` to the splitter."""
        router = metadata_routing.MetadataRouter(owner=self).add_self_request(self)
        if hasattr(self.cv, "get_metadata_routing"):
            mapping = metadata_routing.MethodMapping().add(caller="fit", callee="split")
            router.add(splitter=self.cv, method_mapping=mapping)
        return router

    def _route_to_splitter(
        self, sample_weight: Any, params: dict[str, Any]
    ) -> dict[str, Any]:
        if get_config()["enable_metadata_routing"]:
            routed = metadata_routing.process_routing(
                self, "fit", sample_weight=sample_weight, **params
            )
            return dict(routed.get("splitter", {}).get("split", {}))
        if params:
            raise TypeError(
                f"fit got the unexpected arguments {sorted(params)}; remove them, or "
                "route them to cv with set_config(enable_metadata_routing=True)."
            )
        return {}

    def _make_grids(self, statistics: RowStatistics) -> dict[float, Array]:
        """Return the initial alphas of each distinct l1_ratio."""
        options = statistics.problems.options
        l1_ratios = options.l1_ratios or [options.penalty_ratios[1]]
        if not (is_auto(self.alphas) or isinstance(self.alphas, int | np.integer)):
            return dict.fromkeys(l1_ratios, _check_alpha_sequence(self.alphas))
        count = None if is_auto(self.alphas) else _check_alpha_count(self.alphas)
        scales = compute_penalty_scales(statistics)
        if self.penalty == "elasticnet" and is_auto(self.l1_ratio):
            l1_ratios = [scales.l1_ratio]
        return {ratio: scales.make_grid(1 - ratio, ratio, count) for ratio in l1_ratios}

    def _check_search_options(self, problems: Problems) -> None:
        if not (isinstance(self.scoring, str | None) or callable(self.scoring)):
            raise TypeError(
                f"{format_argument('scoring', self.scoring)} is not one score; "
                "pass a scorer or its name."
            )
        check_scoring(self, self.scoring)
        if problems.options.schedule is not None:
            raise ValueError(
                f"loss={self.loss!r} has no certified path; pass another loss, or use "
                "GridSearchCV over SGDClassifier."
            )
        if self.penalty is None:
            raise ValueError(
                "penalty=None has no alpha to choose; pass 'l2', 'l1' or 'elasticnet'."
            )
        weights = problems.options.penalty.weights
        if weights is not None and not weights.any():
            raise ValueError(
                "penalty_weight is 0 for every coefficient, so there is no alpha to "
                "choose; pass a positive weight for at least one."
            )


def _check_alpha_count(alphas: Any) -> int:
    count = check_count("alphas", alphas)
    if count > MAX_ALPHA_COUNT:
        raise ValueError(
            f"alphas={alphas} is too large; pass at most {MAX_ALPHA_COUNT:,}."
        )
    return count


def _check_alpha_sequence(alphas: Any) -> Array:
    values = as_finite_array("alphas", alphas)
    if values.ndim != 1 or len(values) == 0 or values.min() < 0:
        raise ValueError(
            f"{format_argument('alphas', alphas)} is not a grid; pass 'auto', a "
            "count, or a flat sequence of numbers of 0 or more."
        )
    return values.copy()


class SGDClassifierCV(Classifier, CrossValidatedEstimator):
    """`SGDClassifier` with `alpha` chosen by cross-validation. Every fit is certified.

    The parameters and attributes that are not listed are those of `SGDClassifier`.

    Parameters
    ----------
    alphas : "auto", int or array-like
        The candidates, or how many to space geometrically over a range that follows
        the scales of X and y, and extends to weaker penalties while they can improve
        the held-out loss. "auto" takes 2 per decade, or 4 with an l1 term.
    l1_ratio : float, array-like or "auto"
        For "elasticnet". Each value of a sequence is tried with its own alphas. "auto"
        is 0.15 for standardised X and y, converted to their units; with a sequence of
        `alphas`, it is 0.15.
    cv : int, splitter or iterable of (train, test), optional
        By default five folds, stratified for a classifier.
    scoring : str or scorer, optional
        By default the negated mean loss of the held-out rows, weighted as in `fit`.
    n_jobs : int, optional
        Threads for the folds and models. By default, large problems use the available
        cores. The result does not depend on it.

    Attributes
    ----------
    alpha_ : float
        The best candidate; among equals, the largest.
    l1_ratio_ : float
        For "elasticnet", the ratio that goes with `alpha_`.
    alphas_ : ndarray of shape (n_candidates,)
        The alphas of each l1_ratio in turn.
    l1_ratios_ : ndarray of shape (n_candidates,)
        For "elasticnet", the ratio that goes with each of `alphas_`.
    cv_scores_ : ndarray of shape (n_candidates, n_folds)
    coef_path_ : ndarray of shape (n_candidates, n_folds, *coef_.shape)
        Each candidate's coefficients on each fold's training rows.
    best_score_ : float
        The mean score of `alpha_`.
    """

    def __init__(
        self,
        loss: str | Loss = "hinge",
        *,
        alphas: int | ArrayLike | Literal["auto"] = "auto",
        cv: Any = None,
        scoring: Any = None,
        penalty: str | None = "l2",
        l1_ratio: float | ArrayLike | Literal["auto"] | None = "auto",
        penalty_weight: ArrayLike | Mapping[Any, float] | None = None,
        penalty_groups: ArrayLike | Mapping[Any, Hashable] | None = None,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | str | None = "auto",
        verbose: int = 0,
        epsilon: float = 0.1,
        n_jobs: int | None = None,
        random_state: Any = None,
        class_weight: Any = None,
        constraint: Constraint | None = None,
        positive: bool = False,
        bounds: Mapping[Any, Any] | None = None,
    ) -> None:
        self._store_parameters(locals())


class SGDRegressorCV(Regressor, CrossValidatedEstimator):
    """`SGDRegressor` with `alpha` chosen by cross-validation. Every fit is certified.

    `SGDClassifierCV` describes `alphas`, `l1_ratio`, `cv`, `scoring`, `n_jobs` and the
    attributes that they give, and `SGDRegressor` the rest.
    """

    def __init__(
        self,
        loss: str | Loss = "squared_error",
        *,
        alphas: int | ArrayLike | Literal["auto"] = "auto",
        cv: Any = None,
        scoring: Any = None,
        penalty: str | None = "l2",
        l1_ratio: float | ArrayLike | Literal["auto"] | None = "auto",
        penalty_weight: ArrayLike | Mapping[Any, float] | None = None,
        penalty_groups: ArrayLike | Mapping[Any, Hashable] | None = None,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | str | None = "auto",
        verbose: int = 0,
        epsilon: float = 0.1,
        n_jobs: int | None = None,
        random_state: Any = None,
        quantile: float = 0.5,
        constraint: Constraint | None = None,
        positive: bool = False,
        bounds: Mapping[Any, Any] | None = None,
    ) -> None:
        self._store_parameters(locals())
