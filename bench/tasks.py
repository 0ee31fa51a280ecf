"""Tasks of the solver comparison: the objectives per data set, and large data sets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset
from scipy import sparse

import fastsgd as fs
from problems import L2, Matrix, Shape

ACCURACY = 1e-4
VARIANTS = ("l2", "positive", "hinge", "l1")
# Unscaled images are nearly separable, so softmax uses a much stronger penalty.
SOFTMAX_L2 = 10.0


@dataclass(frozen=True)
class Task:
    """An objective with an intercept on unscaled data; `positive` imposes w >= 0."""

    data: Dataset
    loss: str
    l2: float = L2
    l1: float = 0.0
    positive: bool = False

    @property
    def label(self) -> str:
        penalty = f"l1={self.l1:g}" if self.l1 else f"l2={self.l2:g}"
        return f"{self.data.name}: {self.loss}, {penalty}" + ", w ≥ 0" * self.positive

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.data.X)

    @property
    def signs(self) -> np.ndarray:
        return 2 * self.data.y - 1

    @property
    def objective_options(self) -> dict[str, object]:
        return {"loss": self.loss, "l2": self.l2, "l1": self.l1}

    def select_rows(self, rows: slice | np.ndarray) -> Task:
        data = replace(self.data, X=self.data.X[rows], y=self.data.y[rows])
        return replace(self, data=data)

    def compute_objective(self, w: np.ndarray, intercept: Any) -> float:
        """Evaluate a model in NumPy, independently of the library under test."""
        w = w if self.loss == "softmax" else np.ravel(w)
        w = np.maximum(w, 0) if self.positive else w
        scores = self.data.X @ w.T + intercept
        if self.loss == "hinge":
            loss = np.maximum(1 - self.signs * scores, 0).mean()
        else:
            loss = self.data.compute_mean_loss(scores)
        return float(loss + self.l2 / 2 * np.vdot(w, w) + self.l1 * np.abs(w).sum())

    def make_risk(self, n_jobs: int = 1) -> fs.EmpiricalRisk:
        X, y = self.data.X, self.data.y
        return fs.EmpiricalRisk(X, y, self.loss, l2=self.l2, l1=self.l1, n_jobs=n_jobs)

    def minimize(self, n_jobs: int = 1, tol: float = ACCURACY) -> fs.Result:
        """Run `minimize` end to end, including input validation."""
        constraint = fs.Box(lower=0) if self.positive else None
        return fs.minimize(self.make_risk(n_jobs), constraint, n_jobs=n_jobs, tol=tol)


def make_task(data: Dataset, variant: str) -> Task | None:
    """Return the task for one of `VARIANTS`, or None if it does not apply to `data`."""
    task = Task(data, data.loss, SOFTMAX_L2 if data.n_classes else L2)
    is_binary = data.task_type == "binary"
    if variant == "l2":
        return task
    if variant == "positive" and (is_binary or data.task_type == "regression"):
        return replace(task, positive=True)
    if variant == "hinge" and is_binary:
        return replace(task, loss="hinge")
    if variant == "l1" and is_binary and task.is_sparse:
        return replace(task, l2=0.0, l1=L2)
    return None


LARGE_SHAPES = {
    "dense_5Mx50": Shape(5_000_000, 50),
    "dense_200kx1000": Shape(200_000, 1_000),
    "csr_2Mx1M": Shape(2_000_000, 1_000_000, nonzeros_per_row=36),
}
FACTOR_COUNT = 10


def generate_unscaled_dataset(shape: Shape, partition_index: int = 0) -> Dataset:
    """Return binary data whose columns are correlated and differ widely in scale.

    For dense data, each `partition_index` gives different rows of one population.
    """
    population_rng = np.random.default_rng(0)
    rng = np.random.default_rng([1, partition_index])
    d = shape.column_count
    if shape.nonzeros_per_row:
        X = _generate_topic_matrix(shape, rng)
    else:
        X = _generate_factor_matrix(
            shape, population_rng.standard_normal((FACTOR_COUNT, d)), rng
        )
    scores = X @ population_rng.standard_normal(d)
    scores = 2 * (scores - scores.mean()) / scores.std()
    y = (scores + rng.logistic(size=shape.row_count) > 0).astype(np.float64)
    if sparse.issparse(X):
        X.data *= (10 ** population_rng.uniform(-1, 1, d))[X.indices]
    else:
        X += population_rng.normal(scale=5, size=d)
        X *= 10 ** population_rng.uniform(-2, 3, d)
    name = "CSR " * sparse.issparse(X) + f"{shape.row_count:,} x {d:,}"
    return Dataset(name, X, y, "binary")


def _generate_factor_matrix(
    shape: Shape, loadings: np.ndarray, rng: np.random.Generator
) -> Matrix:
    X = rng.standard_normal((shape.row_count, shape.column_count))
    for block in np.array_split(X, 100):  # In place, as X can fill much of the memory.
        block += rng.standard_normal((len(block), FACTOR_COUNT)) @ loadings
    return X


def _generate_topic_matrix(shape: Shape, rng: np.random.Generator) -> Matrix:
    X = shape.generate_power_law_rows(rng, shape.nonzeros_per_row)
    # Shift half of each row's column indices by its topic, to correlate the columns.
    topics = rng.integers(FACTOR_COUNT, size=shape.row_count, dtype=np.int32)
    column_shifts = np.repeat(topics, np.diff(X.indptr)) * (rng.random(X.nnz) < 0.5)
    X = sparse.csr_array(
        (X.data, (X.indices + column_shifts) % shape.column_count, X.indptr), X.shape
    )
    X.sum_duplicates()
    return X
