"""Turn the solutions of a reduced problem into certified results of the whole one."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsgd._core.solver.certifier import Certifier, compute_negative_gradients
from fastsgd._solvers.driver import BoundSource, Point, summarize_dataset
from fastsgd._solvers.problem import create_problem
from fastsgd._solvers.screening import Indices, Observation, compute_column_scores
from fastsgd._util.validation import Array
from fastsgd.constraints import UNCONSTRAINED, ConvexSet
from fastsgd.result import Result
from fastsgd.risk import EmpiricalRisk

# An omitted column's score is rarely within this fraction of l1.
MARGIN_FRACTION = 0.03
# Two evaluations of a row's score differ by less than this, relative to its terms.
SCORE_NOISE = 1e-14


class Candidate(NamedTuple):
    """The `Outcome` of a reduced problem."""

    columns: Indices
    l1: float
    result: Result
    lower_bound: float
    source: BoundSource | None


class KktReport(NamedTuple):
    lower_bound: float  # On the whole problem.
    observation: Observation | None  # None for an interpolated point.


class KktCheck:
    def __init__(
        self,
        risk: EmpiricalRisk,
        constraint: ConvexSet,
        tol: float,
        thread_pool: Executor | None,
        thread_count: int,
    ) -> None:
        self._risk, self._constraint = risk, constraint
        create_executor = partial(
            risk.dataset.create_pass_executor, 0, thread_pool, thread_count
        )
        summary = summarize_dataset(risk)
        self._problem, _ = create_problem(risk, summary, constraint, create_executor)
        self.certifier = Certifier(self._problem, tol, 0.0, False)
        self.certifier.evaluate_null_model()
        squares, _, self.stored_counts = self._problem.get_column_moments()
        self._column_sizes = scales = np.sqrt(squares)
        if summary.column_medians is not None:
            self._column_sizes = scales + np.abs(summary.column_medians)
        self._scale_scores = compute_column_scores(
            risk.penalty, np.broadcast_to(scales, risk.shape), UNCONSTRAINED
        )
        self.supports_batches = bool(
            constraint.is_separable and risk.loss.curvature and len(risk.shape) == 1
        )

    def observe_gradient(self, l1: float, v: Array | None = None) -> Observation:
        """By default, the negative gradient is that of the certifier's last point."""
        v = self.certifier.get_negative_gradient() if v is None else v
        scores = compute_column_scores(self._risk.penalty, v, self._constraint)
        return Observation(l1, v, scores)

    def compute_max_loss_gap(self, columns: Indices, l1: float) -> float:
        """Return the loss gap that `check_batch` can usually absorb."""
        if not self.supports_batches:
            return math.inf
        scale = float(np.delete(self._scale_scores, columns).max())
        distance = MARGIN_FRACTION * l1 / scale if scale else math.inf
        return distance * distance / (2 * (self._risk.loss.curvature or math.inf))

    def check_batch(self, candidates: Sequence[Candidate]) -> list[KktReport]:
        """Test the omitted columns against each reduced bound, in one data pass."""
        sources = {i: each.source for i, each in enumerate(candidates) if each.source}
        gradients = compute_negative_gradients(
            self._problem,
            candidates[0].columns,
            np.array([source.x for source in sources.values()]),
            [source.intercept for source in sources.values()],
        )
        reports = [KktReport(each.lower_bound, None) for each in candidates]
        start = 0
        for (index, source), v in zip(sources.items(), gradients, strict=True):
            observation = self.observe_gradient(candidates[index].l1, v)
            reports[index] = KktReport(source.bound, observation)
            if not self._extends_bound(candidates[index], source, observation.scores):
                # The interpolated points on both sides depend on this bound.
                stop = min((i for i in sources if i > index), default=index + 1)
                for i in range(start, stop):
                    reports[i] = reports[i]._replace(lower_bound=0.0)
            start = index + 1
        return reports

    def _extends_bound(
        self, candidate: Candidate, source: BoundSource, scores: Array
    ) -> bool:
        """Return whether the bound's dual point meets the other columns' conditions.

        `scores` are for the derivatives at the source's point. A loss gap of g keeps
        the dual point within √(2g·curvature) of those.
        """
        loss = self._risk.loss
        assert loss.curvature is not None
        max_target = self._risk.dataset.target_summary.maximum
        size = self._column_sizes[candidate.columns] @ np.abs(source.x)
        size += abs(source.intercept)
        distance = SCORE_NOISE * size * loss.estimate_curvature(max_target)
        distance += source.dual_error
        if source.loss_gap:
            distance += math.sqrt(2 * source.loss_gap * loss.curvature)
        with np.errstate(invalid="ignore"):
            limits = distance * self._scale_scores
            limits += scores
        limits[candidate.columns] = -math.inf
        return bool(limits.max() <= candidate.l1)

    def check_duality_gap(self, candidate: Candidate, solver: Any) -> KktReport:
        """Evaluate the solver's dual point on all columns, for any loss or set."""
        dual = None, solver.multiplier
        if self._risk.dataset.supports_random_access:
            dual = solver.get_dual()
        self.certifier.evaluate_candidate(*self.expand_point(candidate), *dual)
        return KktReport(
            self.certifier.lower_bound, self.observe_gradient(candidate.l1)
        )

    def has_violators(self, candidate: Candidate, scores: Array) -> bool:
        """Return whether an omitted column would lower the candidate's objective."""
        threshold, columns = candidate.l1, candidate.columns
        if not self._constraint.is_separable:  # The support bounds the multiplier.
            support = columns[find_used_columns(candidate.result.x)]
            threshold = scores[support].min() if len(support) else threshold
        return bool(np.delete(scores, columns).max() > threshold)

    def expand_point(self, candidate: Candidate) -> Point:
        x = np.zeros(self._risk.shape)
        x[..., candidate.columns] = candidate.result.x
        return x, candidate.result.intercept

    def expand_result(self, candidate: Candidate, bound: float, steps: int) -> Result:
        """Return the whole problem's result, given a lower bound on its optimum."""
        objective, gap = candidate.result.objective, candidate.result.gap
        assert objective is not None and gap is not None
        gap = min(gap + max(0.0, candidate.lower_bound - bound), objective)
        is_close = gap <= self.certifier.get_allowed_gap(objective)
        converged = candidate.result.converged and is_close
        x, intercept = self.expand_point(candidate)
        return Result(x, intercept, objective, steps, gap, converged=converged)


def find_used_columns(x: Array) -> Indices:
    return np.flatnonzero(np.atleast_2d(x).any(axis=0))
