"""The callback of one fit: history, verbose output and the no-improvement rule."""

import math
from collections.abc import Callable, Sequence
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastsgd._runner import CancellationCheck
from fastsgd.estimators._options import EstimatorOptions
from fastsgd.result import Result

HISTORY_FIELDS = "steps", "objective", "gap", "validation_score"


class Monitor:
    """`cancel` is set after an error or Ctrl-C in another thread."""

    def __init__(
        self,
        options: EstimatorOptions,
        cancel: Event | None,
        validation_scorer: Callable[[Result], float] | None = None,
    ) -> None:
        self.options, self.cancel = options, cancel
        self.validation_scorer = validation_scorer
        self.history: list[tuple[float, ...]] = []
        self.best_result: Result | None = None  # By validation score, else objective.
        self.best_score = -math.inf
        self.earlier_steps = 0
        # Plain SGD's `tol` is relative to this. A certified fit has its own rule.
        self.objective_scale: float | None = None
        self.no_improvement_count = 0.0
        self.worse_epoch_increment = 1.0

    def __call__(self, result: Result) -> bool:
        if self.cancel is not None:
            CancellationCheck(self.cancel)(result)
        assert result.objective is not None
        score = self.validation_scorer(result) if self.validation_scorer else math.nan
        gap = math.nan if result.gap is None else result.gap
        entry = self.earlier_steps + result.steps, result.objective, gap, score
        self.history.append(entry)
        if self.options.verbose:
            pairs = zip(HISTORY_FIELDS, entry, strict=True)
            print(", ".join(f"{k} {v:.8g}" for k, v in pairs if not math.isnan(v)))
        if self.validation_scorer is None:
            if self.objective_scale is None:
                return False
            score = -result.objective / self.objective_scale
        if score >= self.best_score:
            self.best_result = result
        tol = self.options.tol
        if tol is None or not score <= self.best_score + tol:
            self.no_improvement_count = 0
        else:
            is_worse = score < self.best_score - tol
            self.no_improvement_count += self.worse_epoch_increment if is_worse else 1
        self.best_score = max(self.best_score, score)
        return self.is_stalled

    @property
    def is_stalled(self) -> bool:
        return self.no_improvement_count >= self.options.n_iter_no_change


def merge_histories(monitors: Sequence[Monitor]) -> dict[str, NDArray[Any]]:
    """Sum each fit's latest entry at every step; validation scores are averaged."""
    tables = [np.array(monitor.history) for monitor in monitors]
    steps, totals = tables[0][:, 0], tables[0]
    if len(tables) > 1:
        steps = np.unique(np.concatenate([table[:, 0] for table in tables]))
        steps = steps[steps >= max(table[0, 0] for table in tables)]
        latest = [t[t[:, 0].searchsorted(steps, "right") - 1] for t in tables]
        totals = np.sum(latest, axis=0)
        totals[:, -1] /= len(tables)
    columns = steps.astype(np.int64), *totals.T[1:]
    return dict(zip(HISTORY_FIELDS, columns, strict=True))
