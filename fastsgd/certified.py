"""Minimise a risk without tuning, and bound the error by a duality gap."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fastsgd._data.dataset import get_solver_block_size
from fastsgd._objective import compute_start_point, convert_point
from fastsgd._runner import (
    Callback,
    CancellationCheck,
    Observers,
    run_to_completion,
    track_progress,
)
from fastsgd._solvers import options as solver_options
from fastsgd._solvers.driver import SolverDriver, Strengths
from fastsgd._solvers.driver_selection import prefers_working_sets, select_driver
from fastsgd._solvers.interpolation import InterpolatingDriver
from fastsgd._solvers.options import DEFAULT_TOL
from fastsgd._solvers.working_set import WorkingSetDriver
from fastsgd._util.threads import create_executor, resolve_thread_count
from fastsgd._util.validation import (
    MAX_COUNT,
    Array,
    as_float_array,
    check_bool,
    check_count,
    check_positive,
    create_generator,
    format_argument,
)
from fastsgd.constraints import Constraint, ConvexSet, as_convex_set, compute_norm
from fastsgd.losses import Perceptron
from fastsgd.result import ConvergenceWarning, Result
from fastsgd.risk import EmpiricalRisk

__all__ = ["certify", "minimize", "path"]

type Driver = SolverDriver | InterpolatingDriver | WorkingSetDriver

MAX_LOOKAHEAD = 32  # No solver takes more points of a path at once.
# Keeps the warning about separation readable.
MAX_NAMED_COLUMNS = 10
# `certify` warns if its own gap is more than this fraction of the bound it returns.
MAX_CERTIFY_SLACK = 0.5
# `certify` projects a point that is this close to the set, relative to its norm. That
# covers float32, and the usual tolerances of other solvers.
FEASIBILITY_RTOL, MIN_POINT_NORM = 1e-6, 1e-3
# On a large column a small move can still matter, so the objective must not change.
OBJECTIVE_RTOL, OBJECTIVE_ATOL = 1e-4, 1e-12


def minimize(
    risk: EmpiricalRisk,
    constraint: Constraint | None = None,
    *,
    tol: float | Literal["auto"] = "auto",
    max_passes: int | None = None,
    x0: ArrayLike | Result | None = None,
    seed: Any = 0,
    n_jobs: int | None = None,
    history: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
) -> Result:
    """Minimise `risk` over the set. X needs no scaling, and nothing needs tuning.

    Parameters
    ----------
    risk : EmpiricalRisk
    constraint : Box, Ball, L1Ball or Simplex, optional
    tol : float or "auto"
        The run has converged once `gap <= tol * scale`. The scale is the objective,
        but at most ten times what the features gain over the intercept alone, and at
        least a thousandth of the objective. "auto" is 1e-4, and for a smooth loss on
        up to 3,000 unknowns continues until each coefficient is within 0.01 standard
        errors of the optimum.
    max_passes : int, optional
        The maximum number of Newton iterations and epochs of dual ascent. Without it,
        a run still ends when it stalls.
    x0 : array-like or Result, optional
        A start, used if it is better than the intercept alone.
    seed : anything that `numpy.random.default_rng` takes
    n_jobs : int, optional
        Threads for the full passes; the result does not depend on it. By default,
        large problems use the available cores, up to `OMP_NUM_THREADS`.
    history, callback, progress
        As for `sgd`, with a checkpoint each time that the objective is evaluated.

    Returns
    -------
    Result
        With `objective - optimum <= gap`, also if the run did not converge.

    Warns
    -----
    ConvergenceWarning
        If `tol` was not reached, or there is no optimum.
    """
    observers = Observers(history, callback, progress, 1)
    with _open_driver(risk, constraint, tol, max_passes, seed, n_jobs) as driver:
        driver.start(risk.l2, risk.l1, _get_initial_point(risk, driver.constraint, x0))
        return _run_solver(driver, observers)


def path(
    risk: EmpiricalRisk,
    constraint: Constraint | None = None,
    *,
    l2: Sequence[float] | None = None,
    l1: Sequence[float] | None = None,
    tol: float | Literal["auto"] = "auto",
    max_passes: int | None = None,
    x0: ArrayLike | Result | None = None,
    seed: Any = 0,
    n_jobs: int | None = None,
    history: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
    warn: bool = True,
) -> list[Result]:
    """Minimise for each pair of penalties, each fit starting from the last.

    `l2` and `l1` are sequences that are paired in order; None keeps the risk's own.
    The other arguments are those of `minimize`, and apply to each fit. The Results
    come in the order given. `progress` shows one bar over the fits. With `warn=False`,
    only `converged` reports a fit that did not converge.
    """
    _check_risk(risk)
    pairs = _pair_penalties(risk, l2, l1)
    # The strongest penalty is the best conditioned, and warm-starts the next.
    order = sorted(range(len(pairs)), key=lambda i: pairs[i][::-1], reverse=True)
    is_observed = check_bool("history", history) or not isinstance(
        callback, CancellationCheck | None
    )
    ordered = [pairs[i] for i in order]
    results: dict[int, Result] = {}
    with _open_driver(
        risk,
        constraint,
        tol,
        max_passes,
        seed,
        n_jobs,
        ordered,
        len(pairs) > 2 and not is_observed,
    ) as driver:
        for i in track_progress(order, "fit", progress):
            observers, start = Observers(history, callback, False, 1), len(results) + 1
            if not is_observed:
                driver.upcoming = ordered[start : start + MAX_LOOKAHEAD]
            if results:
                driver.change_penalty(*pairs[i])
            else:
                driver.start(*pairs[i], _get_initial_point(risk, driver.constraint, x0))
            results[i] = _run_solver(driver, observers, warn)
    return [results[i] for i in range(len(pairs))]


def certify(
    risk: EmpiricalRisk,
    constraint: Constraint | None = None,
    *,
    x: ArrayLike,
    intercept: ArrayLike = 0.0,
    n_jobs: int | None = None,
) -> float:
    """Return an upper bound on F(x, intercept) - F*, for a point from any solver.

    It searches for the dual bound by solving from the point, so it is tight, and
    costs at most about one `minimize`. A point that is outside the set by rounding is
    projected, and one further out raises ValueError.
    """
    with _open_driver(risk, constraint, DEFAULT_TOL, None, 0, n_jobs) as driver:
        point = convert_point("x", x, risk, driver.constraint)
        intercept = risk.convert_intercept("intercept", intercept)
        if np.any(intercept) and not risk.fit_intercept:
            raise ValueError(
                f"intercept={intercept} is not 0, but fit_intercept=False; omit it."
            )
        point, value = _project_point(risk, driver.constraint, point, intercept)
        driver.start(risk.l2, risk.l1, (point, intercept))
        driver.set_reference_objective(value)
        while not driver.finished:
            driver.advance(MAX_COUNT)
    gap = math.inf if math.isnan(value) else max(value - driver.lower_bound, 0.0)
    if driver.get_gap() > max(MAX_CERTIFY_SLACK * gap, driver.get_allowed_gap()):
        warnings.warn(
            f"certify's gap of {gap:.3g} is valid, but may be far above F - F*: "
            "the search for a dual point stalled. Increase l2 or l1.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return float(gap)


def _check_risk(risk: Any) -> None:
    if not isinstance(risk, EmpiricalRisk) or risk.is_one_vs_rest:
        raise TypeError(
            f"{format_argument('risk', risk)} has no certificate; pass "
            "EmpiricalRisk(X, y), or call sgd for an Oracle."
        )
    if isinstance(risk.loss, Perceptron):
        raise ValueError(
            "loss=Perceptron() has its minimum at w = 0, which classifies nothing; "
            "pass loss='hinge', or call sgd."
        )


@contextmanager
def _open_driver(
    risk: EmpiricalRisk,
    constraint: Constraint | None,
    tol: float | str,
    max_passes: int | None,
    seed: Any,
    n_jobs: int | None,
    pairs: Sequence[Strengths] = (),
    solves_ahead: bool = False,
) -> Iterator[Driver]:
    _check_risk(risk)
    constraint = as_convex_set(constraint, risk.shape, risk.column_labels)
    is_auto_tol = isinstance(tol, str) and tol == "auto"
    gap_tol = DEFAULT_TOL if is_auto_tol else check_positive("tol", tol)
    pass_limit = MAX_COUNT if max_passes is None else max_passes
    pass_limit = check_count("max_passes", pass_limit)
    # Seeding takes as long as a step of a small fit, which needs no random numbers.
    if not (type(seed) is int and seed >= 0):
        seed = create_generator(seed)
    options = solver_options.DEFAULTS._replace(
        tol=gap_tol,
        is_auto_tol=is_auto_tol,
        max_iterations=pass_limit,
        fit_count=len(pairs) or 1,
        may_interpolate=solves_ahead and not is_auto_tol and max_passes is None,
        create_rng=partial(create_generator, seed),
    )
    thread_count = resolve_thread_count(
        n_jobs, -(-risk.n_rows // get_solver_block_size(risk.dataset))
    )
    create_driver: Callable[..., Driver] = select_driver(
        risk, constraint, options, False
    )
    if prefers_working_sets(
        risk, constraint, options, pairs[0] if pairs else (risk.l2, risk.l1)
    ):
        create_driver = WorkingSetDriver
    if thread_count == 1 or not risk.dataset.supports_random_access:
        yield create_driver(risk, constraint, options)
        return
    with create_executor(thread_count) as thread_pool:
        yield create_driver(risk, constraint, options, thread_pool, thread_count)


def _get_initial_point(
    risk: EmpiricalRisk, constraint: ConvexSet, x0: ArrayLike | Result | None
) -> tuple[Any, Any]:
    # The solvers start at 0, and need a feasible point if 0 is infeasible.
    if x0 is None and constraint.contains_origin:
        return None, None
    return compute_start_point(risk, constraint, x0)


def _run_solver(driver: Driver, observers: Observers, warn: bool = True) -> Result:
    result = run_to_completion(driver, MAX_COUNT, observers)
    if result.converged or not warn:
        return result
    if result.separating_columns is not None:
        message = describe_separation(
            result.separating_columns, driver.risk.column_labels
        )
    else:
        if not driver.finished:
            remedy = "the callback stopped the run"
        elif result.steps >= driver.options.max_iterations:
            remedy = "raise max_passes"
        else:
            remedy = "progress has stalled, so raise tol or the penalty"
        message = (
            f"minimize stopped after {result.steps} passes with a gap of "
            f"{result.gap:.3g}, above the {driver.get_allowed_gap():.3g} that "
            f"tol={driver.options.tol:g} requires; {remedy}."
        )
    warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return result


def describe_separation(columns: Sequence[int], labels: Sequence[Any] | None) -> str:
    """Return the warning for a Result with these `separating_columns`."""
    if not columns:
        return (
            "There is no optimum: y has a single class, or no count above 0, so the "
            "intercept diverges. Pass rows with other values of y."
        )
    names = [repr(labels[j] if labels is not None else j) for j in columns]
    listed = ", ".join(names[:MAX_NAMED_COLUMNS])
    if len(names) > MAX_NAMED_COLUMNS:
        listed += f" and {len(names) - MAX_NAMED_COLUMNS} more"
    return (
        "There is no optimum: on some rows, y is predicted perfectly by "
        f"column{'s' * (len(names) > 1)} {listed} of X (separable classes, or a level "
        "without events), so the objective keeps decreasing as the coefficients grow. "
        "Add a penalty or a bounded constraint, or merge or drop the rare levels."
    )


def _pair_penalties(risk: EmpiricalRisk, l2: Any, l1: Any) -> list[tuple[float, float]]:
    strengths = {}
    for name, sequence in (("l2", l2), ("l1", l1)):
        if sequence is None:
            continue
        values = as_float_array(name, sequence)
        if values.ndim != 1:
            raise ValueError(f"{name} has shape {values.shape}; pass a flat sequence.")
        strengths[name] = [check_positive(name, v, allow_zero=True) for v in values]
    lengths = {len(values) for values in strengths.values()}
    if len(lengths) > 1:
        raise ValueError(
            f"l2 has {len(strengths['l2'])} values and l1 has {len(strengths['l1'])}; "
            "they are paired in order, so pass equal lengths."
        )
    count = max(lengths, default=1)
    strengths = {"l2": [risk.l2] * count, "l1": [risk.l1] * count} | strengths
    return list(zip(strengths["l2"], strengths["l1"], strict=True))


def _project_point(
    risk: EmpiricalRisk, constraint: ConvexSet, x: Array, intercept: Any
) -> tuple[Array, float]:
    """Return the point inside the set, and its objective."""
    point = constraint.project_unchecked(x)
    value, distance = risk.compute_objective(point, intercept), compute_norm(point - x)
    if distance and (
        distance > FEASIBILITY_RTOL * max(compute_norm(x), MIN_POINT_NORM)
        or abs(risk.compute_objective(x, intercept) - value)
        > OBJECTIVE_RTOL * value + OBJECTIVE_ATOL
    ):
        raise ValueError(
            f"x is {distance:.3g} away from the constraint, which is more than "
            "rounding; pass constraint.project(x)."
        )
    return point, value
