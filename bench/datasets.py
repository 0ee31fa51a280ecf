"""Unscaled data sets: generated, bundled with packages, or loaded from a directory.

Each NAME.npz in the directory contains `y`, the string `task` (a key of `LOSSES`), and
either a dense `X` or the CSR arrays `data`, `indices`, `indptr` and `shape`. Binary
labels are 0 and 1, and classes are 0..k-1.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.special import logsumexp, xlogy
from sklearn import datasets as sklearn_data

from problems import Matrix

LOSSES = {
    "regression": "squared_error",
    "binary": "log_loss",
    "count": "poisson",
    "multiclass": "softmax",
}
ROW_COUNT = 12_000


@dataclass(frozen=True)
class Dataset:
    name: str
    X: Matrix
    y: np.ndarray
    task_type: str

    @property
    def loss(self) -> str:
        return LOSSES[self.task_type]

    @property
    def n_classes(self) -> int | None:
        return int(self.y.max()) + 1 if self.task_type == "multiclass" else None

    def split(self, seed: int, max_train_rows: int = 20_000) -> tuple[Dataset, Dataset]:
        """Shuffle the rows, and return disjoint training and test sets."""
        order = np.random.default_rng(seed).permutation(len(self.y))
        train_count = min(max_train_rows, len(order) * 3 // 4)
        train, test = (
            order[:train_count],
            order[train_count : train_count + max_train_rows // 2],
        )
        return (
            replace(self, X=self.X[train], y=self.y[train]),
            replace(self, X=self.X[test], y=self.y[test]),
        )

    def compute_mean_loss(self, scores: np.ndarray) -> float:
        """Evaluate the loss in NumPy, independently of the library under test."""
        z, y = scores, self.y
        if self.task_type == "regression":
            losses = (z - y) ** 2 / 2
        elif self.task_type == "binary":
            losses = np.logaddexp(0, (1 - 2 * y) * z)
        elif self.task_type == "count":
            losses = np.exp(z) - y * z + xlogy(y, y) - y
        else:
            losses = logsumexp(z, axis=1) - z[np.arange(len(y)), y.astype(int)]
        return float(losses.mean())


def load_npz(path: Path) -> Dataset:
    """Read one .npz file, as float64 with 32-bit indices."""
    with np.load(path) as file:
        if "X" in file:
            X = np.ascontiguousarray(file["X"], dtype=np.float64)
        else:
            indices, indptr = (
                file[key].astype(np.int32) for key in ("indices", "indptr")
            )
            arrays = file["data"].astype(np.float64), indices, indptr
            X = sparse.csr_array(arrays, shape=tuple(file["shape"].tolist()))
        return Dataset(path.stem, X, file["y"].astype(np.float64), str(file["task"]))


def _load_sklearn_dataset(name: str, task_type: str, **options: bool) -> Dataset:
    X, y = getattr(sklearn_data, f"load_{name}")(return_X_y=True, **options)
    return Dataset(name, np.ascontiguousarray(X), y.astype(np.float64), task_type)


def _load_river_dataset(name: str, task_type: str) -> Dataset:
    from river import datasets as river_data

    rows, y = zip(*getattr(river_data, name)(), strict=True)
    X = np.array([list(row.values()) for row in rows], dtype=np.float64)
    y = y if task_type == "regression" else np.unique(y, return_inverse=True)[1]
    return Dataset(name, X, np.array(y, dtype=np.float64), task_type)


def _generate_gaussian(rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    X = rng.normal(size=(ROW_COUNT, 20))
    return X, X


def _generate_timestamp(rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    latent_features = rng.normal(size=(ROW_COUNT, 10))
    return np.column_stack(
        [1.7e9 + 1e5 * latent_features[:, 0], latent_features[:, 1:]]
    ), latent_features


def _generate_heavy_tails(rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    X = rng.lognormal(sigma=2, size=(ROW_COUNT, 20))
    return X, X


def _generate_saturating(rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    X = rng.lognormal(sigma=1.5, size=(ROW_COUNT, 50)) * (
        rng.random((ROW_COUNT, 50)) < 0.2
    )
    return X, np.log1p(X)


def _generate_rare_columns(rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    X = sparse.random(ROW_COUNT, 5_000, 0.002, "csr", random_state=rng)
    X.data = rng.normal(size=X.nnz)
    return sparse.csr_array(X), X


# Each returns X, and the latent features in which the true score is linear.
GENERATORS = {
    "gaussian": _generate_gaussian,
    "timestamp": _generate_timestamp,
    "heavy_tails": _generate_heavy_tails,
    "saturating": _generate_saturating,
    "rare_columns": _generate_rare_columns,
}


def _generate_dataset(generator_name: str, task_type: str) -> Dataset:
    rng = np.random.default_rng(0)
    X, latent_features = GENERATORS[generator_name](rng)
    scores = latent_features @ rng.normal(size=latent_features.shape[1])
    scores -= np.median(scores)
    scores /= np.quantile(np.abs(scores), 0.68)
    if task_type == "binary":
        y = (2 * scores + rng.logistic(size=ROW_COUNT) > 0).astype(np.float64)
    else:
        y = scores + 0.5 * rng.normal(size=ROW_COUNT)
    return Dataset(f"{generator_name}_{task_type}", X, y, task_type)


def generate_classification(
    n: int, d: int, k: int, nonzeros_per_row: int | None = None
) -> Dataset:
    """Return rows of norm near 1, dense or CSR, with noisy linear labels."""
    rng = np.random.default_rng(0)
    if nonzeros_per_row is None:
        X = rng.normal(size=(n, d)) / d**0.5
    else:
        X = sparse.random(n, d, nonzeros_per_row / d, "csr", random_state=rng)
        X.data = rng.normal(size=X.nnz) / nonzeros_per_row**0.5
    y = (X @ rng.normal(0, 3, (d, k)) + rng.gumbel(size=(n, k))).argmax(axis=1)
    name = f"{n:,} × {d:,} {'CSR' if nonzeros_per_row else 'dense'}, {k} classes"
    return Dataset(name, X, y, "binary" if k == 2 else "multiclass")


def get_dataset_loaders(
    directory: Path | None = None,
) -> dict[str, Callable[[], Dataset]]:
    """Return a loader for each name; files in `directory` take precedence."""
    loaders: dict[str, Callable[[], Dataset]] = {
        f"{generator_name}_{task_type}": partial(
            _generate_dataset, generator_name, task_type
        )
        for generator_name in GENERATORS
        for task_type in ("regression", "binary")
    }
    loaders |= {
        "breast_cancer": partial(_load_sklearn_dataset, "breast_cancer", "binary"),
        "diabetes": partial(
            _load_sklearn_dataset, "diabetes", "regression", scaled=False
        ),
        "digits": partial(_load_sklearn_dataset, "digits", "multiclass"),
        "Phishing": partial(_load_river_dataset, "Phishing", "binary"),
        "Shuttle": partial(_load_river_dataset, "Shuttle", "binary"),
        "ImageSegments": partial(_load_river_dataset, "ImageSegments", "multiclass"),
        "TrumpApproval": partial(_load_river_dataset, "TrumpApproval", "regression"),
        "ChickWeights": partial(_load_river_dataset, "ChickWeights", "regression"),
    }
    if directory is not None:
        paths = sorted(directory.glob("*.npz"))
        if not paths:
            raise FileNotFoundError(f"--data {directory} contains no .npz file.")
        loaders |= {path.stem: partial(load_npz, path) for path in paths}
    return loaders
