"""Regularisation paths to time: generated data with a sparse signal, and l1 grids."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from datasets import Dataset
from scipy import signal, sparse
from tasks import ACCURACY

import fastsgd as fs
from problems import Matrix, Shape

POINT_COUNT = 100
MIN_L1_RATIO = 0.01
# The standard deviation of the true scores. The noise is standard normal or logistic.
SIGNAL_SCALE = 3.0
# In "block" correlation, this many consecutive columns share a factor.
BLOCK_SIZE = 50


@dataclass(frozen=True)
class PathTask:
    """A path with an intercept. Each `group_size` consecutive columns form a group."""

    data: Dataset
    group_size: int = 1

    @property
    def label(self) -> str:
        model = "lasso" if self.data.task_type == "regression" else "logistic"
        groups = f", groups of {self.group_size}" * (self.group_size > 1)
        return f"{self.data.name}: {model}{groups}"

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.data.X)

    @property
    def matrix_bytes(self) -> int:
        X = self.data.X
        arrays = (X.data, X.indices, X.indptr) if self.is_sparse else (X,)
        return sum(array.nbytes for array in arrays)

    @cached_property
    def penalties(self) -> np.ndarray:
        """Descending values of l1, from the smallest at which the solution is 0."""
        X, y = self.data.X, self.data.y
        gradient = X.T @ (y - y.mean()) / len(y)
        max_l1 = self._compute_group_norms(gradient).max() / self.group_size**0.5
        return max_l1 * np.geomspace(1, MIN_L1_RATIO, POINT_COUNT)

    @property
    def objective_options(self) -> dict[str, object]:
        return {
            "loss": self.data.loss,
            "penalties": self.penalties.tolist(),
            "group_size": self.group_size,
        }

    def compute_objective(self, w: Matrix, intercepts: np.ndarray) -> np.ndarray:
        """Evaluate each row of `w` in NumPy, independently of the library."""
        w = w.toarray() if sparse.issparse(w) else w
        if len(w) < POINT_COUNT:  # The solver stopped before the end of the path.
            return np.full(POINT_COUNT, np.inf)
        support = np.flatnonzero(w.any(axis=0))
        scores = w[:, support] @ self.data.X[:, support].T + intercepts[:, None]
        losses = np.array([self.data.compute_mean_loss(row) for row in scores])
        norms = self.group_size**0.5 * self._compute_group_norms(w).sum(axis=1)
        return losses + self.penalties * norms

    def solve_path(self, tol: float = ACCURACY) -> list[fs.Result]:
        """Run `path` end to end, including input validation."""
        X, y, options = self.data.X, self.data.y, {}
        if self.group_size > 1:
            options["penalty_groups"] = np.arange(X.shape[1]) // self.group_size
        risk = fs.EmpiricalRisk(X, y, self.data.loss, n_jobs=1, **options)
        return fs.path(risk, l1=self.penalties, tol=tol, n_jobs=1)

    def score_results(self, results: list[fs.Result]) -> np.ndarray:
        return self.compute_objective(
            np.array([result.x for result in results]),
            np.array([result.intercept for result in results]),
        )

    def _compute_group_norms(self, values: np.ndarray) -> np.ndarray:
        groups = values.reshape(*values.shape[:-1], -1, self.group_size)
        return np.linalg.norm(groups, axis=-1)


@dataclass(frozen=True)
class Design:
    """Standardised Gaussian columns, or tf-idf rows if `words_per_row` is given."""

    row_count: int
    column_count: int
    structure: Literal["autoregressive", "constant", "block"] = "autoregressive"
    correlation: float = 0.5
    support_size: int = 20  # In groups.
    group_size: int = 1
    words_per_row: int | None = None

    @property
    def label(self) -> str:
        columns = f"{self.structure} {self.correlation:g}"
        if self.words_per_row:
            columns = f"text, {self.words_per_row} per row"
        shape = f"{self.row_count:,} x {self.column_count:,}"
        return f"{shape}, {columns}, support {self.support_size}"

    def generate_task(self, task_type: str) -> PathTask:
        rng = np.random.default_rng(0)
        frequencies = None
        if self.words_per_row:
            X = self._generate_text(rng)
            # Uniformly chosen words would be too rare to detect.
            frequencies = np.bincount(X.indices, minlength=self.column_count) / X.nnz
        else:
            X = self._generate_gaussian(rng)
        w = np.zeros((self.column_count // self.group_size, self.group_size))
        support = rng.choice(len(w), self.support_size, replace=False, p=frequencies)
        shape = w[support].shape
        w[support] = rng.choice([-1, 1], shape) * rng.uniform(0.5, 1.5, shape)
        scores = X @ w.ravel()
        scores = SIGNAL_SCALE * (scores - scores.mean()) / scores.std()
        if task_type == "regression":
            y = scores + rng.standard_normal(self.row_count)
        else:
            y = (scores + rng.logistic(size=self.row_count) > 0).astype(np.float64)
        return PathTask(Dataset(self.label, X, y, task_type), self.group_size)

    def _generate_gaussian(self, rng: np.random.Generator) -> Matrix:
        n, d, rho = self.row_count, self.column_count, self.correlation
        X = rng.standard_normal((n, d))
        if self.structure == "autoregressive":
            X[:, 0] /= (1 - rho**2) ** 0.5  # Starts in the stationary distribution.
            X = signal.lfilter([1.0], [1.0, -rho], X)
        else:
            blocks = np.arange(d) // (BLOCK_SIZE if self.structure == "block" else d)
            factors = rng.standard_normal((n, blocks[-1] + 1))
            X += (rho / (1 - rho)) ** 0.5 * factors[:, blocks]
        X -= X.mean(axis=0)
        X /= X.std(axis=0)
        return X

    def _generate_text(self, rng: np.random.Generator) -> Matrix:
        shape = Shape(self.row_count, self.column_count)
        X = shape.generate_power_law_rows(rng, self.words_per_row)
        X.data *= 1 + np.log(self.row_count / np.bincount(X.indices)[X.indices])
        X.data /= np.repeat(sparse.linalg.norm(X, axis=1), np.diff(X.indptr))
        return X


WIDE, TALL = Design(500, 20_000), Design(100_000, 200)
TEXT = Design(20_000, 50_000, support_size=200, words_per_row=50)

# The keys are the test ids.
DESIGNS = {
    "wide_autoregressive": WIDE,
    "wide_constant": replace(WIDE, structure="constant"),
    "tall": TALL,
    "text": TEXT,
    "groups": replace(WIDE, support_size=5, group_size=10),
}
OTHER_DESIGNS = {
    "microarray": Design(100, 50_000, "block", 0.8, support_size=10),
    "collinear": Design(1_000, 5_000, correlation=0.95),
    "square": Design(2_000, 2_000, "block", support_size=200),
    "dense_signal": Design(10_000, 500, "constant", 0.8, support_size=250),
    "small": Design(300, 50, support_size=5),
    "short_text": Design(100_000, 10_000, support_size=500, words_per_row=10),
    "tall_groups": Design(10_000, 500, "block", group_size=5),
}
