"""The first-order methods, with their standard update rules."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fastsgd._core.sampling import Sampler
from fastsgd._descent import Descent, create_kernel
from fastsgd._guarantees.problem_constants import Method
from fastsgd._guarantees.step_rule import DescentOptions, select_step_rule
from fastsgd._guarantees.theorems import Average
from fastsgd._objective import Objective, compute_start_point, count_coordinates
from fastsgd._runner import Callback, Observers, run_to_completion
from fastsgd._util.validation import (
    as_contiguous,
    as_numeric_array,
    check_bool,
    check_count,
    check_option,
    check_positive,
    create_generator,
    format_argument,
)
from fastsgd.constraints import (
    Constraint,
    as_convex_set,
)
from fastsgd.oracle import Oracle
from fastsgd.result import Result
from fastsgd.risk import EmpiricalRisk
from fastsgd.schedules import StepSize, as_step_size

__all__ = ["coordinate_descent", "sgd", "subgradient_descent"]


def sgd(
    objective: Objective,
    constraint: Constraint | None = None,
    *,
    steps: int,
    step_size: StepSize | None = None,
    average: Average | Literal["auto"] = "auto",
    sampling: str | ArrayLike = "uniform",
    batch_size: int = 1,
    x0: ArrayLike | Result | None = None,
    distance: float | None = None,
    seed: Any = None,
    evaluate: bool = True,
    history: bool = False,
    callback: Callback | None = None,
    every: int | None = None,
    progress: bool = False,
) -> Result:
    """Run projected stochastic gradient descent.

    Step t takes a row x with the loss's weighted derivative g, and sets
    w ← P(soft(w - aₜ(g·x + l2·w), aₜ·l1)) and b ← b - aₜ·g.

    Parameters
    ----------
    objective : EmpiricalRisk or Oracle
    constraint : a set, or any object with `project(x)`, optional
    steps : int
    step_size : float, schedule or function of t, optional
        By default, the step with the best guarantee. Where none applies, or it is too
        loose to be useful, a step that cannot diverge on this data.
    average : {"auto", None, "uniform", "suffix", "weighted"}
        Return the last iterate (None), or the mean of the iterates: all of them, the
        second half, or weighted by t. "auto" takes the one with the best guarantee.
    sampling : {"uniform", "shuffle", "cyclic"} or array of row indices
        An array needs `steps * batch_size` indices.
    batch_size : int
        The rows whose gradients one step averages.
    x0 : array-like or Result, optional
        The start, which is projected first. A Result also sets the intercept.
    distance : float, optional
        A bound on the distance from the start to a minimiser, intercept included.
        It gives a guarantee where the constraint gives none.
    seed : anything that `numpy.random.default_rng` takes
    evaluate : bool
        If False, skip the pass that computes `Result.objective`.
    history : bool
        Record the objective at each checkpoint, for one pass each.
    callback : function, optional
        Called with a Result at each checkpoint. Returning True stops the run.
    every : int, optional
        The steps between checkpoints. By default they are at the powers of two and
        at each twentieth of the run.
    progress : bool
        Show a progress bar.

    Raises
    ------
    DivergenceError
        If the iterates stop being finite.

    Warns
    -----
    RuntimeWarning
        If the objective ends over a million times as large as it started.
    """
    return _run_descent("sgd", **locals())


def subgradient_descent(
    objective: Objective,
    constraint: Constraint | None = None,
    *,
    steps: int,
    step_size: StepSize | None = None,
    average: Average | Literal["auto"] = "auto",
    x0: ArrayLike | Result | None = None,
    distance: float | None = None,
    seed: Any = None,
    evaluate: bool = True,
    history: bool = False,
    callback: Callback | None = None,
    every: int | None = None,
    progress: bool = False,
) -> Result:
    """Run projected descent along the full subgradient.

    On an EmpiricalRisk, a step reads X once. On an Oracle, it calls `gradient`, which
    should then be exact. The arguments are those of `sgd`.
    """
    return _run_descent("subgradient_descent", **locals())


def coordinate_descent(
    objective: Objective,
    constraint: Constraint | None = None,
    *,
    steps: int,
    step_size: StepSize | None = None,
    average: Average | Literal["auto"] = "auto",
    sampling: str | ArrayLike = "uniform",
    x0: ArrayLike | Result | None = None,
    distance: float | None = None,
    seed: Any = None,
    evaluate: bool = True,
    history: bool = False,
    callback: Callback | None = None,
    every: int | None = None,
    progress: bool = False,
) -> Result:
    """Run descent along one coordinate at a time: x_j ← x_j - aₜ·∂_jF.

    On an EmpiricalRisk with a Box or no constraint, a step costs one column's
    non-zeros, after one transposed copy of X. With another set it costs a full pass.
    Without a `step_size`, a smooth loss takes 1/β_j, where β_j bounds the curvature
    along coordinate j.

    The arguments are those of `sgd`, but `sampling` draws coordinates: the entries of
    `x.ravel()`, and after them the intercepts.
    """
    return _run_descent("coordinate_descent", **locals())


def _run_descent(
    method: Method,
    *,
    objective: Objective,
    constraint: Constraint | None,
    steps: int,
    step_size: StepSize | None,
    average: Average | Literal["auto"],
    x0: ArrayLike | Result | None,
    distance: float | None,
    seed: Any,
    evaluate: bool,
    history: bool,
    callback: Callback | None,
    every: int | None,
    progress: bool,
    sampling: Any = "uniform",
    batch_size: int = 1,
) -> Result:
    if not isinstance(objective, EmpiricalRisk | Oracle):
        raise TypeError(
            f"{format_argument('objective', objective)} is not an objective; "
            "pass EmpiricalRisk(X, y) or Oracle(gradient, dim)."
        )
    if isinstance(objective, EmpiricalRisk):
        objective.check_first_order(method)
    steps = check_count("steps", steps)
    batch_size = check_count("batch_size", batch_size)
    draw_count = check_count("steps * batch_size", steps * batch_size)
    population_size = _get_population_size(method, objective)
    sampling = _check_sampling(sampling, population_size, draw_count)
    check_option("average", average, ("auto", None, "uniform", "suffix", "weighted"))
    evaluate = check_bool("evaluate", evaluate)
    observers = Observers(history, callback, progress, every)
    constraint = as_convex_set(constraint, objective.shape, objective.column_labels)
    options = DescentOptions(
        method,
        objective,
        constraint,
        compute_start_point(objective, constraint, x0),
        steps,
        None if step_size is None else as_step_size(step_size),
        average,
        sampling if isinstance(sampling, str) else "given",
        batch_size,
        None if distance is None else check_positive("distance", distance),
    )
    rule = select_step_rule(options)
    rng = create_generator(seed)
    sampler = population_size and Sampler(sampling, population_size, rng)
    kernel = create_kernel(options, rule, sampler or None, rng)
    run = Descent(kernel, options, rule, evaluate)
    result = run_to_completion(run, steps, observers)
    run.warn_if_diverging(result.objective)
    return result


def _get_population_size(method: str, objective: Objective) -> int:
    """Return how many rows or coordinates the method draws from; 0 if it draws none."""
    if method == "coordinate_descent":
        return count_coordinates(objective)
    if method == "sgd" and isinstance(objective, EmpiricalRisk):
        return objective.n_rows
    return 0


def _check_sampling(sampling: Any, population_size: int, draw_count: int) -> Any:
    if not population_size and not (
        isinstance(sampling, str) and sampling == "uniform"
    ):
        raise ValueError(
            f"{format_argument('sampling', sampling)} cannot apply, since an Oracle "
            "draws its own samples; omit it."
        )
    if sampling is None or isinstance(sampling, str):
        check_option("sampling", sampling, ("uniform", "shuffle", "cyclic"))
        return sampling
    indices = as_numeric_array("sampling", sampling)
    if indices.ndim != 1 or len(indices) < draw_count:
        raise ValueError(
            f"sampling has shape {indices.shape}; pass a flat array of at least "
            f"steps * batch_size = {draw_count} indices."
        )
    if indices.dtype.kind not in "iu":
        raise TypeError(f"sampling has dtype {indices.dtype}; pass integer indices.")
    for index in indices.min(), indices.max():
        if not 0 <= index < population_size:
            raise ValueError(
                f"sampling contains the index {index}; "
                f"pass indices in 0..{population_size - 1}."
            )
    return as_contiguous(indices, np.int64)
