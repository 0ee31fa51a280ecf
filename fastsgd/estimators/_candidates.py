"""Fit and score penalties on every fold, with one path for each fold and model."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, product
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from fastsgd._runner import CancellationCheck
from fastsgd._util.validation import Array
from fastsgd.estimators._metrics import compute_mean_losses
from fastsgd.estimators._model import Model, compute_model_scores
from fastsgd.estimators._monitor import Monitor
from fastsgd.estimators._statistics import RowStatistics
from fastsgd.estimators._targets import Rows
from fastsgd.losses import Loss
from fastsgd.result import Result

type GridPoint = tuple[float, float]  # (alpha, l1_ratio)

UNPENALIZED: GridPoint = 0.0, 0.0
# Scores of one fold that differ by less than this fraction differ by rounding error.
SCORE_RTOL = 1e-14


class Candidate(NamedTuple):
    alpha: float
    l1_ratio: float
    results: Sequence[Sequence[Any]]  # A Result for each fold and model.
    scores: Array  # For each fold.


class FoldEvaluator:
    """`score_fold(test, models)`, if given, replaces the negated held-out loss."""

    def __init__(
        self,
        statistics: RowStatistics,
        folds: list[tuple[Any, Any]],
        score_fold: Callable[[Any, list[Model]], Any] | None,
    ) -> None:
        self.problems, self.statistics = statistics.problems, statistics
        self.folds, self.score_fold = folds, score_fold
        self._unpenalized_results: Sequence[Result] | None = None

    def evaluate_points(
        self,
        points: list[GridPoint],
        start: Candidate | None = None,
        *,
        includes_unpenalized: bool = False,
    ) -> list[Candidate]:
        """With `includes_unpenalized`, the last path also serves `fit_unpenalized`."""
        fold_points = dict.fromkeys(range(len(self.folds)), points)
        if includes_unpenalized:
            fold_points[len(self.folds) - 1] = [*points, UNPENALIZED]
        paths = self._solve_paths(fold_points, start)
        if includes_unpenalized:
            self._unpenalized_results = paths[-1].pop()
        scores = []
        for fold, path in zip(self.folds, paths, strict=True):
            models = list(map(Model.from_results, path))
            if self.score_fold is None:
                scores.append(-self.compute_held_out_losses(fold, models))
            else:
                scores.append(self.score_fold(fold[1], models))
        fields = zip(
            points, zip(*paths, strict=True), np.transpose(scores), strict=True
        )
        return [Candidate(*point, results, row) for point, results, row in fields]

    def fit_unpenalized(self, start: Candidate) -> Sequence[Any]:
        """Return the last fold's Result for each model, which is computed once."""
        if self._unpenalized_results is None:
            paths = self._solve_paths({len(self.folds) - 1: [UNPENALIZED]}, start)
            self._unpenalized_results = paths[0][0]
        return self._unpenalized_results

    def _solve_paths(
        self, fold_points: dict[int, list[GridPoint]], start: Candidate | None
    ) -> list[list[Sequence[Result]]]:
        """Return results indexed by fold, point and model."""
        problems, options = self.problems, self.problems.options
        tasks = list(product(fold_points, range(problems.model_count)))

        def solve_path(task_index: int, cancel: Event | None) -> list[Result]:
            fold, index = tasks[task_index]
            penalties = [options.split_alpha(*point) for point in fold_points[fold]]
            x0 = start and start.results[fold][index]
            # A Monitor makes the path solve one point at a time.
            check = None if cancel is None else CancellationCheck(cancel)
            monitor = Monitor(options, cancel) if options.verbose else check
            return problems.solve_path(
                index, self.folds[fold][0], penalties, x0, monitor
            )

        paths = problems.map_parallel(solve_path, len(tasks))
        fold_paths = batched(paths, problems.model_count, strict=True)
        return [list(zip(*each, strict=True)) for each in fold_paths]

    def compute_held_out_losses(self, fold: Any, models: list[Model]) -> Array:
        problems, (train, test), is_trained = self.problems, fold, None
        if problems.targets.classes is not None:
            # The loss of a class without training rows is infinite at the optimum, so
            # its value would only show where the solver stopped.
            is_trained = problems.find_trained_classes(train)
        row_sum = partial(_sum_losses, problems.options.loss, models, is_trained)
        total_weight, *losses = self.statistics.compute_mean(row_sum, test)
        # A fold with no remaining weight scores every model 0.
        return np.array(losses) / (total_weight or 1.0)


def _sum_losses(loss: Loss, models: list[Model], is_trained: Any, rows: Rows) -> Array:
    """Return the total weight, followed by each model's weighted sum of losses."""
    if is_trained is not None:
        rows = rows._replace(weights=rows.weights * is_trained[rows.targets.values])
    if not rows.weights.any():
        return np.zeros(1 + len(models))
    means = compute_mean_losses(loss, compute_model_scores(models, rows.X), rows)
    return np.array([1.0, *means]) * float(rows.weights.sum())


def select_best_candidate(candidates: Sequence[Candidate]) -> Candidate:
    alphas = np.array([candidate.alpha for candidate in candidates])
    scores = np.array([candidate.scores for candidate in candidates])
    return candidates[select_best_index(alphas, scores)]


def select_best_index(alphas: Array, scores: Array) -> int:
    """Return the index of the best mean score; among equals, the strongest penalty."""
    # An outlier's loss in one fold would absorb the differences in all the others.
    fold_maxima = np.fmax.reduce(scores, axis=0)
    is_tied = np.isclose(scores, fold_maxima, rtol=SCORE_RTOL, atol=0)
    differences = np.subtract(
        scores, fold_maxima, out=np.zeros_like(scores), where=~is_tied
    )
    means = differences.mean(axis=1)
    if np.isnan(means).all():
        raise ValueError(
            "scoring returned NaN for every alpha; pass another scoring or cv."
        )
    return int(np.where(means == np.nanmax(means), alphas, -1.0).argmax())
