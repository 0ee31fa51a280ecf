"""Search the grids of alpha, and extend one whose weakest penalty is too strong.

The initial grid knows only the columns' variances. A combination of correlated columns
can have a far smaller one, and no alpha of that grid then fits it: the scores are flat,
or still rising, at the weak end. The unpenalised training loss detects both cases.
"""

import math
import warnings
from itertools import chain

import numpy as np

from fastsgd._solvers.options import DEFAULTS
from fastsgd._util.validation import Array
from fastsgd.estimators._candidates import (
    Candidate,
    FoldEvaluator,
    select_best_candidate,
)
from fastsgd.estimators._fitting import ConvergenceWarning, warn_if_not_converged
from fastsgd.estimators._model import Model

# An extension must be able to reduce the held-out loss by this fraction, which is ten
# times the solver's default tolerance.
MIN_RELATIVE_DECREASE = 1e-3
# Below these fractions of the null loss, classes are separated and a regression is
# exact. Both losses would otherwise keep decreasing with alpha.
SEPARATED_LOSS_RATIO, EXACT_FIT_LOSS_RATIO = 1e-4, 1e-12
# A training loss that decreases faster than alpha to this power is not on a plateau.
MAX_PLATEAU_EXPONENT = 0.05
# Takes l2 from 1e-7 of the Hessian's trace to the square of float64's precision.
MAX_EXTENSION_RATIO = 1e25


class AlphaSearch:
    """The candidates of one l1_ratio so far, in the order of `alphas`."""

    def __init__(self, evaluator: FoldEvaluator, candidates: list[Candidate]) -> None:
        self.evaluator, self.problems = evaluator, evaluator.problems
        self.candidates = candidates
        # Whether `max_iter` left undecided that a weaker alpha scores better.
        self.is_inconclusive = False

    @property
    def alphas(self) -> Array:
        return np.array([candidate.alpha for candidate in self.candidates])

    def _evaluate_alphas(
        self, alphas: Array, start: Candidate | None = None
    ) -> list[Candidate]:
        points = [(alpha, self.candidates[0].l1_ratio) for alpha in alphas.tolist()]
        return self.evaluator.evaluate_points(points, start)

    def extend_grid(self, *, keep_count: bool) -> None:
        """Add weaker alphas to an ascending geometric grid, a decade at a time.

        With `keep_count`, as many alphas as before are then spaced over the new range.
        """
        initial = self.alphas
        ratio = 10.0 if keep_count else initial[1] / initial[0]
        factors = ratio ** np.arange(-math.ceil(1 / math.log10(ratio)), 0.0)
        min_alpha = max(initial[0] / MAX_EXTENSION_RATIO, np.finfo(float).tiny)
        while self.alphas[0] > min_alpha and self._can_weaker_alpha_improve():
            weakest = self.candidates[0]
            self.candidates[:0] = self._evaluate_alphas(
                weakest.alpha * factors, weakest
            )
        if keep_count and len(self.candidates) > len(initial):
            alphas = np.geomspace(self.alphas[0], initial[-1], len(initial))
            self.candidates = self._evaluate_alphas(alphas)

    def _can_weaker_alpha_improve(self) -> bool:
        """Assume that the held-out loss decreases no more than the training loss."""
        evaluator = self.evaluator
        weakest, best = self.candidates[0], select_best_candidate(self.candidates)
        weakest_losses, best_losses = -weakest.scores, -best.scores
        if evaluator.score_fold is not None:
            pairs = zip(weakest.results, best.results, strict=True)
            models = [list(map(Model.from_results, pair)) for pair in pairs]
            losses = map(
                evaluator.compute_held_out_losses, evaluator.folds, models, strict=True
            )
            weakest_losses, best_losses = np.transpose(list(losses))
        with np.errstate(invalid="ignore"):  # A held-out loss can overflow.
            excess = float(np.fmax(0, np.mean(weakest_losses - best_losses)))
        is_regression = self.problems.targets.classes is None
        null_ratio = EXACT_FIT_LOSS_RATIO if is_regression else SEPARATED_LOSS_RATIO
        required_decrease = excess + max(
            MIN_RELATIVE_DECREASE * float(np.median(best_losses)),
            null_ratio * self._compute_training_loss(self.candidates[-1]),
        )
        loss = self._compute_training_loss(weakest)
        if loss <= required_decrease or (
            best is not weakest and self._is_interpolating()
        ):
            return False
        results = evaluator.fit_unpenalized(weakest)
        decrease = loss - sum(result.objective for result in results)
        max_iter = self.problems.options.max_iter
        gap = sum(result.gap for result in results if result.steps >= max_iter)
        self.is_inconclusive = decrease <= required_decrease < decrease + gap
        return bool(decrease > required_decrease)

    def _is_interpolating(self) -> bool:
        """Return whether the weakest fits approach interpolation of a wide X.

        Their training loss then tends to 0, whether or not the scores improve.
        """
        if self.problems.options.column_count < self.problems.row_count:
            return False
        loss, next_loss = map(self._compute_training_loss, self.candidates[:2])
        ratio = self.candidates[0].alpha / self.candidates[1].alpha
        return bool(loss < next_loss * ratio**MAX_PLATEAU_EXPONENT)

    def _compute_training_loss(self, candidate: Candidate) -> float:
        """Return the last fold's objective without its penalty and its duality gap.

        One fold suffices, and the last has the most rows in a time series split.
        """
        penalty = self.problems.options.create_penalty(
            candidate.alpha, candidate.l1_ratio
        )
        loss = 0.0
        for result in candidate.results[-1]:
            loss += result.objective - result.gap - penalty.compute_value(result.x)
        return loss


def search_grids(
    evaluator: FoldEvaluator,
    grids: dict[float, Array],
    *,
    extends: bool,
    keep_count: bool,
) -> list[Candidate]:
    """Return the candidates of each l1_ratio's alphas, and warn if a fit failed."""
    options = evaluator.problems.options
    initial = _evaluate_grids(evaluator, grids, extends)
    searches = [
        AlphaSearch(evaluator, [each for each in initial if each.l1_ratio == ratio])
        for ratio in grids
    ]
    for search in searches if extends else ():
        search.extend_grid(keep_count=keep_count)
    candidates = [each for search in searches for each in search.candidates]
    results = [r for each in candidates for fold in each.results for r in fold]
    undecided_alphas = [
        search.alphas[0] for search in searches if search.is_inconclusive
    ]
    if not all(result.converged for result in results):
        warn_if_not_converged(options, results, stacklevel=4)
    elif undecided_alphas and options.tol is not None:
        message = (
            f"Alphas below {max(undecided_alphas):.3g} may score better, but the "
            f"unpenalised fit stopped at max_iter={options.max_iter}; "
            "raise max_iter, or pass a sequence as alphas."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return candidates


def _evaluate_grids(
    evaluator: FoldEvaluator, grids: dict[float, Array], extends: bool
) -> list[Candidate]:
    problems, options = evaluator.problems, evaluator.problems.options
    paths = [[(alpha, ratio) for alpha in grids[ratio].tolist()] for ratio in grids]
    max_columns = min(problems.row_count, DEFAULTS.max_dense_unknowns)
    if options.loss.is_quadratic and options.column_count < max_columns:
        # Each path forms a Gram matrix, so one path takes every fit of a fold.
        return evaluator.evaluate_points(
            list(chain(*paths)), includes_unpenalized=extends
        )
    # One path would alternate between the ratios, which spoils its warm starts.
    return list(chain(*map(evaluator.evaluate_points, paths)))
