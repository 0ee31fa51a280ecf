"""The steps that an accuracy requires, or the accuracy that a budget guarantees."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fastsgd import theory
from fastsgd._guarantees.problem_constants import (
    Method,
    ProblemConstants,
    add_min_eigenvalue,
    compute_loss_gradient_bound,
    from_user_constants,
)
from fastsgd._guarantees.step_rule import (
    DescentOptions,
    find_coordinate_rule,
    get_problem_constants,
)
from fastsgd._guarantees.theorems import (
    AVERAGES,
    Average,
    Guarantee,
    convert_to_distance_guarantee,
    find_distance_guarantee,
    get_tightest_guarantee,
    select_guarantee,
)
from fastsgd._objective import Objective, compute_start_point
from fastsgd._util.serialization import Versioned
from fastsgd._util.validation import (
    as_float_array,
    check_count,
    check_option,
    check_positive,
    format_argument,
)
from fastsgd.constants import Constants
from fastsgd.constraints import (
    Ball,
    Box,
    Constraint,
    L1Ball,
    Simplex,
    UserSet,
    as_convex_set,
)
from fastsgd.oracle import Oracle
from fastsgd.result import Result
from fastsgd.risk import EmpiricalRisk
from fastsgd.schedules import StepSize, evaluate_step_size

__all__ = ["Plan", "plan"]

_METHODS = ("sgd", "subgradient_descent", "coordinate_descent")
_TARGETS = ("excess", "distance", "population", "one_pass")
# A bound that exceeds `eps` by this relative rounding error must not cost a step.
EPS_RTOL = 1e-14
# Ends the doubling search, since a bound need not converge to 0.
MAX_PLANNED_STEPS = 1e100


@dataclass(frozen=True)
class Plan(Versioned):
    """A run and its guarantee.

    Attributes
    ----------
    steps, step_size, average
        The arguments for the method. A `step_size` of None is the default of
        `coordinate_descent`, 1/β_j.
    bound : float
        The bound on the target: on its mean, or with the confidence asked for.
    guarantee : str
        The theorem that gives it.
    constants : Constants
        The constants in that theorem.
    samples : int or None
        The independent rows that a population target takes.
    """

    steps: int
    step_size: StepSize | None
    average: Average
    bound: float
    guarantee: str
    constants: Constants
    samples: int | None = None


def plan(
    problem: Objective | Constants,
    constraint: Constraint | None = None,
    *,
    eps: float | None = None,
    steps: int | None = None,
    distance: float | None = None,
    confidence: float | None = None,
    target: Literal["excess", "distance", "population", "one_pass"] = "excess",
    method: Method = "sgd",
    x0: ArrayLike | Result | None = None,
    dim: int | None = None,
) -> Plan:
    """Find the run with the best guarantee.

    Parameters
    ----------
    problem : EmpiricalRisk, Oracle or Constants
        The constants of an EmpiricalRisk come from its data.
    constraint : a set, optional
    eps, steps : float or int
        Pass one: the accuracy to reach, or the steps to spend.
    distance : float, optional
        R, a bound on the distance from the start to a minimiser, intercept included.
        A bounded set supplies the distance to its farthest point.
    confidence : float, optional
        Make the bound hold with this probability, and not only on average.
    target : {"excess", "distance", "population", "one_pass"}
        What to bound: F(x) - F*; ‖x - x*‖; the excess of the population risk after
        a run on an EmpiricalRisk of independent rows; or that excess after one pass
        over fresh samples.
    method : {"sgd", "subgradient_descent", "coordinate_descent"}
    x0 : array-like or Result, optional
        The start of the run, if it is not the default.
    dim : int, optional
        The number of coefficients, where `problem` is a Constants and it matters.

    Returns
    -------
    Plan

    Raises
    ------
    ValueError
        If no guarantee applies. The message names the assumption that fails.

    Examples
    --------
    >>> plan(Constants(gradient_bound=2, distance=3), eps=0.1).steps
    3600
    """
    if (eps is None) == (steps is None):
        raise ValueError(f"Got {eps=} and {steps=}; pass exactly one of them.")
    eps = None if eps is None else check_positive("eps", eps)
    steps = None if steps is None else check_count("steps", steps)
    check_option("target", target, _TARGETS)
    check_option("method", method, _METHODS)
    if target == "one_pass" and method != "sgd":
        raise ValueError(f"{method=} draws no samples; pass method='sgd'.")
    options = _create_options(problem, constraint, method, x0, dim, distance)
    constants, risk = get_problem_constants(options), options.objective
    if isinstance(risk, EmpiricalRisk):
        constants = add_min_eigenvalue(constants, risk, math.inf)
    select_for_steps = _create_selector(options, constants, target)

    markov_factor = 1.0 if confidence is None else theory.markov_bound(1.0, confidence)
    samples, sampling_error = None, 0.0
    if target == "population":
        sampling_eps = None if eps is None else eps / markov_factor / 2
        samples, sampling_error = _compute_sampling_error(options, sampling_eps)
        eps = None if eps is None else eps / 2
    # With exact subgradients, only the sample is random.
    run_markov_factor = 1.0 if method == "subgradient_descent" else markov_factor

    def compute_error(steps: int) -> float:
        bound = run_markov_factor * select_for_steps(steps).bound(steps)
        return math.sqrt(bound) if target == "distance" else bound

    if steps is None:
        assert eps is not None
        steps = _find_min_steps(compute_error, eps)
    guarantee = select_for_steps(steps)
    bound = min(compute_error(steps), eps or math.inf)
    return Plan(
        steps,
        guarantee.step_size,
        guarantee.average,
        bound + min(markov_factor * sampling_error, eps or math.inf),
        guarantee.name,
        _export_constants(constants, guarantee),
        steps if target == "one_pass" else samples,
    )


def _create_options(
    problem: Any, constraint: Any, method: Method, x0: Any, dim: Any, distance: Any
) -> DescentOptions:
    distance = None if distance is None else check_positive("distance", distance)
    if isinstance(problem, Constants):
        dim = _infer_dimension(constraint, x0) if dim is None else dim
        if dim is None:
            constraint, distance = _remove_dimension_dependence(
                problem, constraint, method, distance
            )
        # The planner never calls it, and assumes exact partial derivatives.
        placeholder: Any = _infer_dimension
        problem = Oracle(
            placeholder,
            1 if dim is None else dim,
            partial=placeholder,
            constants=problem,
        )
    elif not isinstance(problem, EmpiricalRisk | Oracle):
        raise TypeError(
            f"{format_argument('problem', problem)} has an unsupported type; "
            "pass an EmpiricalRisk, an Oracle or Constants."
        )
    elif dim is not None:
        raise ValueError(f"{dim=} cannot apply: problem has its own; omit it.")
    if isinstance(problem, EmpiricalRisk):
        problem.check_first_order("plan")
    constraint = as_convex_set(constraint, problem.shape, problem.column_labels)
    start = compute_start_point(problem, constraint, x0)
    return DescentOptions(
        method, problem, constraint, start, 1, None, "auto", "uniform", 1, distance
    )


def _infer_dimension(constraint: Any, x0: Any) -> int | None:
    """Return the number of coefficients, if an array determines it."""
    if x0 is not None:
        return as_float_array("x0", x0.x if isinstance(x0, Result) else x0).size
    if isinstance(constraint, Ball | Box | Simplex):
        for value in constraint.get_parameters().values():
            if isinstance(value, np.ndarray):
                return value.size
    return None


def _remove_dimension_dependence(
    constants: Constants, constraint: Any, method: Method, distance: float | None
) -> tuple[Any, float | None]:
    """Return a set of one dimension, and a distance, that hold in all of them."""
    if method == "coordinate_descent":
        raise ValueError(f"{method=} needs the number of coefficients; pass dim.")
    is_centered = isinstance(constraint, Ball) and constraint.nonzero_center is None
    if is_centered or not isinstance(constraint, Ball | Box | Simplex):
        return constraint, distance
    if not isinstance(constraint, Simplex):
        # Constants that are impossible in one dimension are so in all of them.
        from_user_constants(
            constants, as_convex_set(constraint, (1,)), np.zeros(1), None, 1
        )
    distance = distance or constants.distance
    if isinstance(constraint, Simplex) and constraint.lower >= 0:
        # The start is the point nearest 0, so no point is farther from it than from 0.
        distance = min(distance or math.inf, constraint.total) or None
    if not (distance or constants.strong_convexity):
        raise ValueError(
            f"The radius of constraint={constraint} depends on the number of "
            "coefficients; pass dim or distance."
        )
    return UserSet(L1Ball(1.0)), distance  # A UserSet has no known geometry.


def _create_selector(
    options: DescentOptions, constants: ProblemConstants, target: str
) -> Callable[[int], Guarantee]:
    """Return the best guarantee as a function of the steps."""
    # A stream does not know where its second half starts.
    averages = [a for a in AVERAGES if a != "suffix" or target != "one_pass"]
    coordinate_rule = find_coordinate_rule(options, constants)

    def select_for_steps(steps: int) -> Guarantee:
        if target == "distance":
            candidates = [find_distance_guarantee(constants)]
        else:
            candidates = [select_guarantee(constants, averages, steps)]
        if coordinate_rule is not None:
            coordinate_guarantee = coordinate_rule.guarantee
            if target == "distance":
                coordinate_guarantee = convert_to_distance_guarantee(
                    constants, coordinate_guarantee
                )
            candidates.insert(0, coordinate_guarantee)
        guarantee = get_tightest_guarantee(candidates, steps)
        if isinstance(guarantee, str):
            raise ValueError(
                f"No guarantee applies to this problem: {guarantee}. Supply what is "
                "missing, or run the method without a plan."
            )
        return guarantee

    return select_for_steps


def _compute_sampling_error(
    options: DescentOptions, eps: float | None
) -> tuple[int, float]:
    """Return the row count, sufficient for `eps` if given, and its sampling error."""
    risk, constraint = options.objective, options.constraint
    if not isinstance(risk, EmpiricalRisk):
        raise ValueError(
            "target='population' needs an EmpiricalRisk; for a function that draws "
            "fresh samples, pass target='one_pass'."
        )
    diameter = constraint.compute_diameter(risk.shape)
    radius = constraint.compute_max_norm(risk.shape)
    lipschitz = compute_loss_gradient_bound(risk, radius, is_sampled=False)
    weights = risk.local_dataset.weights
    for is_violated, remedy in (
        (risk.fit_intercept, "fit_intercept=False"),
        (weights is not None and np.ptp(weights), "no sample_weight"),
        (risk.dataset.score_count > 1, "a loss other than softmax"),
        (diameter == math.inf, "a bounded constraint"),
        (lipschitz == math.inf, "a smaller constraint: the gradient bound overflows"),
    ):
        if is_violated:
            raise ValueError(f"target='population' has no bound here; pass {remedy}.")
    n = risk.n_rows
    if eps is not None:
        n = theory.population_samples(lipschitz, diameter, eps)
    return n, theory.population_bound(lipschitz, diameter, n)


def _find_min_steps(compute_error: Callable[[int], float], eps: float) -> int:
    max_error = eps * (1 + EPS_RTOL)
    lower, upper = 0, 1
    while compute_error(upper) > max_error:
        lower, upper = upper, 2 * upper
        if upper > MAX_PLANNED_STEPS:
            raise ValueError(f"{eps=} requires over 1e100 steps; pass a larger eps.")
    while upper - lower > 1:
        middle = (lower + upper) // 2
        if compute_error(middle) > max_error:
            lower = middle
        else:
            upper = middle
    return upper


def _export_constants(constants: ProblemConstants, guarantee: Guarantee) -> Constants:
    first_step_size = evaluate_step_size(guarantee.step_size or 0.0, 1)
    values = {
        "gradient_bound": constants.get_gradient_bound(first_step_size),
        "distance": constants.distance,
        "strong_convexity": constants.strong_convexity,
        "smoothness": max(constants.smoothness, constants.strong_convexity),
    }
    known = {name: value for name, value in values.items() if 0 < value < math.inf}
    return Constants(**known, interior=constants.interior)
