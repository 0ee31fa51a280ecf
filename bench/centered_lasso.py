"""An intercept for `lasso_path` and `celer_path`. It must run on Python 3.12."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse


class CenteredProblem(NamedTuple):
    X: Any  # In column-major order. If it is sparse, the solver centres it.
    y: np.ndarray
    column_means: np.ndarray
    target_mean: float

    def solve_path(self, path_function, **options):
        """Return the weights and intercepts of every point."""
        if sparse.issparse(self.X):
            scales = np.ones_like(self.column_means)
            options |= {"X_offset": self.column_means, "X_scale": scales}
        w = path_function(self.X, self.y, **options)[1].T
        return w, self.target_mean - w @ self.column_means


def center_problem(X, y):
    means = X.mean(axis=0)
    X = sparse.csc_matrix(X) if sparse.issparse(X) else np.asfortranarray(X - means)
    return CenteredProblem(X, y - y.mean(), means, y.mean())
