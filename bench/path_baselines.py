"""Baselines for `path`. Each gets X in its preferred layout before the timing starts.

A solver takes its own tolerance, and returns the weights and intercepts of every point.
"""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from centered_lasso import center_problem
from harness import TimedResult
from legacy import LegacySolver, Solver
from path_tasks import PathTask
from scipy import sparse
from sklearn.linear_model import lasso_path
from solver_baselines import MAX_ITER, Baseline

GLMNET_SCRIPT = Path(__file__).with_name("glmnet_worker.R")


class GlmnetSolver(NamedTuple):
    rscript: Path

    @contextmanager
    def start_worker(self, task: PathTask) -> Iterator[Solver]:
        """Yield a Solver once R has the data. Exiting kills a running fit."""
        X = task.data.X
        family = "gaussian" if task.data.loss == "squared_error" else "binomial"
        arrays = {"y": task.data.y, "lambda": task.penalties}
        if task.is_sparse:
            X = X.tocsc()
            arrays |= {"x": X.data, "indices": X.indices, "indptr": X.indptr}
        else:
            arrays["x"] = X.T

        def fit_task(tol: float) -> TimedResult:
            print(tol, file=worker.stdin, flush=True)
            seconds = float(worker.stdout.readline())
            intercepts, values, indices, indptr = (
                np.fromfile(Path(directory, f"fit_{name}"))
                for name in ("intercepts", "values", "indices", "indptr")
            )
            w = sparse.csr_array(
                (values, indices.astype(int), indptr.astype(int)),
                shape=(len(intercepts), X.shape[1]),
            )
            return TimedResult((w, intercepts), seconds)

        with TemporaryDirectory() as directory:
            for name, array in arrays.items():
                np.ascontiguousarray(array, np.float64).tofile(Path(directory, name))
            with subprocess.Popen(
                [self.rscript, GLMNET_SCRIPT, directory, family],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            ) as worker:
                try:
                    if worker.stdout.readline() != "ready\n":
                        raise RuntimeError(f"{self.rscript} could not start glmnet.")
                    yield fit_task
                finally:
                    worker.kill()


class LassoPathSolver:
    @contextmanager
    def start_worker(self, task: PathTask) -> Iterator[Solver]:
        problem = center_problem(task.data.X, task.data.y)

        def fit_task(tol: float) -> tuple[np.ndarray, np.ndarray]:
            return problem.solve_path(
                lasso_path, alphas=task.penalties, tol=tol, max_iter=MAX_ITER
            )

        yield fit_task


def get_path_baselines(
    task: PathTask, legacy_python: Path | None, rscript: Path | None
) -> dict[str, Baseline]:
    """Return the available baselines that support `task`, likely fastest first."""
    is_least_squares, is_ungrouped = (
        task.data.loss == "squared_error",
        task.group_size == 1,
    )
    candidates = (
        ("glmnet", GlmnetSolver(rscript), rscript and is_ungrouped, 1e-3),
        ("adelie", LegacySolver(legacy_python, "adelie", {}), legacy_python, 1e-1),
        ("lasso_path", LassoPathSolver(), is_least_squares and is_ungrouped, 1e-1),
        # celer's logistic path has no intercept.
        (
            "celer",
            LegacySolver(legacy_python, "celer", {}),
            legacy_python and is_least_squares,
            1e-1,
        ),
    )
    return {
        name: Baseline(solver, max_tol)
        for name, solver, is_applicable, max_tol in candidates
        if is_applicable
    }
