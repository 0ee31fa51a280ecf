"""Projected stochastic subgradient descent, and randomized coordinate descent.

    x ← P(soft(x - a_t·g_t, a_t·l1))

P projects onto the constraint, and soft is soft thresholding. g_t is a subgradient of
the remaining terms: from sampled rows, from all rows, or along one sampled coordinate.
This module builds the compiled loop and reads its Results.

Nemirovski, Juditsky, Lan and Shapiro, "Robust stochastic approximation approach to
stochastic programming", SIAM Journal on Optimization 19(4), 2009.
Richtárik and Takáč, "Iteration complexity of randomized block-coordinate descent
methods for minimizing a composite function", Mathematical Programming 144, 2014.
"""

import math
import warnings
from functools import partial
from typing import Any

import numpy as np

from fastsgd._core.isa import get_kernels
from fastsgd._core.layout import Layout
from fastsgd._guarantees.safe_step import (
    estimate_zero_model_loss,
    format_remedy,
    is_safe_step_size,
)
from fastsgd._guarantees.step_rule import DescentOptions, StepRule
from fastsgd._guarantees.theorems import evaluate_guarantee
from fastsgd.constraints import UNCONSTRAINED, Ball, Box, ConvexSet
from fastsgd.oracle import Oracle
from fastsgd.penalties import Penalty
from fastsgd.result import DivergenceError, Result
from fastsgd.risk import EmpiricalRisk
from fastsgd.schedules import (
    StepSize,
    evaluate_step_size,
    get_parameter_names,
    get_power_law_terms,
)

# Growth of the objective by this factor counts as divergence. An Oracle has no scale,
# so its objective must also exceed this value.
DIVERGENCE_FACTOR = 1e6
# A risk must also exceed this multiple of the loss at w = 0: x0 may be nearly optimal.
ZERO_MODEL_LOSS_FACTOR = 10
# Below this magnitude of x, a NaN from `value(x)` is not explained by overflow.
MAX_MODERATE_COEFFICIENT = 1e30


def create_constraint_arguments(
    constraint: ConvexSet, layout: Any
) -> tuple[Any, Any, Any]:
    """Return the (box, ball, projection) that an Iterate takes for this set."""
    if constraint is UNCONSTRAINED:
        return None, None, None
    if isinstance(constraint, Box):
        return (constraint.lower, constraint.upper), None, None
    if isinstance(constraint, Ball):
        return None, (constraint.radius, constraint.nonzero_center), None
    return None, None, constraint.create_projection(layout)


def _create_iterate(
    options: DescentOptions, rule: StepRule, is_sparse: bool, penalty: Penalty
) -> Any:
    core = get_kernels("descent")
    objective = options.objective
    layout = Layout(objective.shape[-1], math.prod(objective.shape[:-1]), is_sparse)
    average = rule.average
    return core.Iterate(
        layout,
        *options.start,
        isinstance(objective, EmpiricalRisk) and objective.fit_intercept,
        penalty.l2,
        penalty.get_proximal_l1(options.constraint),
        *create_constraint_arguments(options.constraint, layout),
        None if average is None else options.steps // 2 if average == "suffix" else 0,
        average == "weighted",
    )


def create_schedule(step_size: StepSize, steps: int) -> Any:
    core = get_kernels("descent")
    terms = get_power_law_terms(step_size)
    if terms is None:
        return core.PythonSchedule(partial(evaluate_step_size, step_size), steps)
    return core.StepSchedule(*terms)


def create_kernel(
    options: DescentOptions, rule: StepRule, sampler: Any, rng: np.random.Generator
) -> Any:
    """Return the compiled loop for these options."""
    core = get_kernels("descent")
    objective = options.objective
    schedule = create_schedule(rule.step_size or 0.0, options.steps)
    is_coordinate_descent = options.method == "coordinate_descent"
    if isinstance(objective, Oracle):
        return core.GradientDescent(
            objective.create_gradient_source(rng, is_coordinate_descent),
            _create_iterate(options, rule, False, Penalty()),
            schedule,
            options.batch_size,
            sampler,
        )
    dataset, l2, l1 = objective.local_dataset, objective.l2, objective.l1
    matrix = dataset.matrix
    if options.method == "sgd":
        return core.RowDescent(
            dataset.compiled,
            _create_iterate(options, rule, matrix.is_sparse, objective.penalty),
            sampler,
            schedule,
            options.batch_size,
            matrix.row_size,
            matrix.values.itemsize,
        )
    if is_coordinate_descent and options.constraint.is_separable:
        return core.ColumnDescent(
            dataset.compiled,
            matrix.transpose().compiled,
            _create_iterate(options, rule, True, Penalty()),
            sampler,
            schedule,
            None
            if rule.coordinate_smoothness is None
            else 1 / rule.coordinate_smoothness,
            dataset.compute_scores(*options.start).T,
            l2,
            l1,
        )
    if is_coordinate_descent and l1:
        raise ValueError(
            f"l1={l1:g} has no coordinate step with this constraint; pass l1=0, "
            "use a Box, or call sgd."
        )
    source = get_kernels("passes").RiskGradient(
        dataset.compiled, matrix.get_block_size(dataset.score_count)
    )
    penalty = Penalty() if is_coordinate_descent else objective.penalty
    iterate = _create_iterate(options, rule, matrix.is_sparse, penalty)
    return core.GradientDescent(source, iterate, schedule, 1, sampler, l2)


class Descent:
    """Adapts a compiled loop to the `Run` protocol."""

    finished = False  # These methods have no stopping rule.

    def __init__(
        self, kernel: Any, options: DescentOptions, rule: StepRule, evaluate: bool
    ) -> None:
        self.kernel, self.options, self.rule = kernel, options, rule
        self.evaluate, self.steps = evaluate, 0

    def advance(self, until: int) -> None:
        is_finite = self.kernel.advance(until)
        self.steps = self.kernel.iterate.step_count
        if not is_finite:
            raise self._create_divergence_error()

    def get_result(self) -> Result:
        point = self.kernel.iterate.read_point()
        if point is None:
            raise self._create_divergence_error()
        objective, rule = self.options.objective, self.rule
        # Averaging or rescaling can leave x outside the set by rounding.
        x, intercept = self.options.constraint.restore_feasibility(point[0]), point[1]
        value = objective.compute_objective(x, intercept) if self.evaluate else None
        if value is not None and not math.isfinite(value):
            is_moderate = np.abs(x).max() < MAX_MODERATE_COEFFICIENT
            if isinstance(objective, Oracle) and math.isnan(value) and is_moderate:
                raise ValueError(
                    f"value(x) gave nan after step {self.steps:,}; keep x where the "
                    "function is defined with a constraint, or pass evaluate=False."
                )
            raise self._create_divergence_error()
        bound, guarantee, why_no_bound = evaluate_guarantee(rule.guarantee, self.steps)
        # A user-defined function may hold data, or may not be picklable.
        is_power_law = rule.step_size and get_power_law_terms(rule.step_size)
        return Result(
            x,
            intercept,
            value,
            self.steps,
            bound=bound,
            guarantee=guarantee,
            why_no_bound=why_no_bound,
            step_size=rule.step_size if is_power_law else None,
            average=rule.average,
        )

    def warn_if_diverging(self, final_value: float | None) -> None:
        """Warn of a run that was diverging, but ended before it overflowed."""
        if final_value is None:
            return
        method, objective = self.options.method, self.options.objective
        max_value = DIVERGENCE_FACTOR
        if isinstance(objective, EmpiricalRisk):
            max_value = ZERO_MODEL_LOSS_FACTOR * estimate_zero_model_loss(objective)
        if final_value <= max_value:
            return
        is_power_law = get_power_law_terms(self.rule.step_size or 0.0)
        first_step_size = self._get_step_size(1) if is_power_law else math.inf
        if isinstance(objective, EmpiricalRisk) and is_safe_step_size(
            objective, method, first_step_size
        ):
            return  # x0 was within the noise floor of the minimum.
        x0_value = objective.compute_objective(*self.options.start)
        if x0_value is not None and final_value > DIVERGENCE_FACTOR * abs(x0_value):
            warnings.warn(
                f"The objective rose from {x0_value:.3g} to {final_value:.3g}, so the "
                f"run is diverging; {self._format_remedy(first_step_size)}.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _get_step_size(self, step: int) -> float:
        return evaluate_step_size(self.rule.step_size or 0.0, step)

    def _format_remedy(self, first_step_size: float) -> str:
        options, names = self.options, get_parameter_names(self.rule.step_size)
        return format_remedy(options.objective, options.method, first_step_size, names)

    def _create_divergence_error(self) -> DivergenceError:
        step, step_size = max(1, self.steps), self.rule.step_size
        name = get_parameter_names(step_size).step_size
        detail = f", where {name} was {self._get_step_size(step):.3g}"
        return DivergenceError(
            f"The run overflowed by step {step:,}{detail if step_size else ''}; "
            f"{self._format_remedy(self._get_step_size(1))}."
        )
