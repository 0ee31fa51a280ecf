"""Select the fastest baselines, and the largest tolerance at which each converges.

Each search runs in a forked process, so that a fit can be killed on timeout.
"""

import multiprocessing
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import numpy as np
from harness import Timer
from legacy import Solver
from solver_baselines import Baseline

# Baselines slower than the fastest by more than this factor are not timed again.
MAX_SLOWDOWN = 1.5
# Allowance for page faults and code loading in a child process's first fit.
STARTUP_SECONDS = 0.1


class ScoredTask(Protocol):
    """One problem, or several. A JIT-compiled baseline also needs `select_rows`."""

    @property
    def label(self) -> str: ...

    def compute_objective(self, w: Any, intercept: Any) -> float | np.ndarray: ...


class Trial(NamedTuple):
    seconds: float
    tol: float
    converged: bool


def select_baselines(
    task: ScoredTask,
    baselines: Mapping[str, Baseline],
    target_objective: float | np.ndarray,
    timeout_seconds: float,
    max_slowdown: float = MAX_SLOWDOWN,
) -> dict[str, float]:
    """Return the tolerances of the baselines that reach `target_objective` fastest.

    They are sorted by time. A fit is killed shortly after `timeout_seconds`. A path has
    one target for each point.
    """
    best_trials: dict[str, Trial] = {}
    for name, baseline in baselines.items():
        if baseline.needs_compilation:
            baseline.fit(task.select_rows(slice(None, None, 20)), baseline.max_tol)
        with baseline.open_solver(task) as solver:
            for trial in _run_search_process(
                task, baseline, solver, target_objective, timeout_seconds
            ):
                if trial.converged:
                    best_trials[name] = min(trial, best_trials.get(name, trial))
                    timeout_seconds = min(timeout_seconds, max_slowdown * trial.seconds)
    order = sorted(best_trials, key=best_trials.__getitem__)
    return {
        name: best_trials[name].tol
        for name in order
        if best_trials[name].seconds <= timeout_seconds
    }


def _run_search_process(
    task: ScoredTask,
    baseline: Baseline,
    solver: Solver,
    target_objective: float | np.ndarray,
    timeout_seconds: float,
) -> Iterator[Trial]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(
        target=_search_tolerance,
        args=(task, baseline, solver, target_objective, timeout_seconds, sender),
    )
    child.start()
    sender.close()
    try:
        # The factor allows for evaluating the objective, which is faster than a fit.
        while receiver.poll(1.2 * timeout_seconds + STARTUP_SECONDS):
            yield receiver.recv()
    except EOFError:
        child.join()
        if child.exitcode:
            warnings.warn(
                f"Baseline failed on {task.label}: {baseline.fit}", stacklevel=1
            )
    finally:
        child.kill()
        child.join()
        receiver.close()


def _search_tolerance(
    task: ScoredTask,
    baseline: Baseline,
    solver: Solver,
    target_objective: float | np.ndarray,
    timeout_seconds: float,
    sender: Connection,
) -> None:
    def run_trial(tol: float) -> Trial:
        timer = Timer(partial(solver, tol))
        timer.run()
        if timer.min_seconds < STARTUP_SECONDS:  # Repeat without the startup cost.
            sender.send(Trial(timer.min_seconds, tol, False))
            timer.run()
        converged = np.all(task.compute_objective(*timer.result) <= target_objective)
        trial = Trial(timer.min_seconds, tol, bool(converged))
        sender.send(trial)
        return trial

    last_trial = run_trial(baseline.max_tol)
    while (
        not last_trial.converged
        and last_trial.seconds <= timeout_seconds
        and last_trial.tol > baseline.min_tol
    ):
        last_trial = run_trial(last_trial.tol / 10)
    # 10 * tol did not converge, but an intermediate tolerance may.
    if last_trial.tol < baseline.max_tol:
        any(run_trial(factor * last_trial.tol).converged for factor in (5, 2))
