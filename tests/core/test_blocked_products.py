"""Dense products with several score columns, across the edges of their blocks."""

import numpy as np
import pytest
from scipy.special import softmax

import fastsgd as fs


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("n", "d", "k"),
    [(5, 1, 3), (37, 7, 4), (131, 9, 5), (70, 65, 7), (33, 257, 13), (67, 530, 20)],
)
def test_softmax_gradient_step_matches_numpy(isa, n, d, k, dtype):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n, d)).astype(dtype), np.arange(n) % k
    start = rng.normal(size=(k, d)) / np.sqrt(d)
    risk = fs.EmpiricalRisk(X, y, "softmax", fit_intercept=False)
    fit = fs.subgradient_descent(risk, steps=1, step_size=1.0, x0=start, average=None)
    derivatives = softmax(X @ start.T, axis=1) - np.eye(k)[y]
    np.testing.assert_allclose(fit.x, start - derivatives.T @ X / n, atol=1e-13)
