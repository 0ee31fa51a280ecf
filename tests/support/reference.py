"""The library's mathematics in plain NumPy: slow, obvious and independent of it.

A model is ``w`` of shape (d,) with a scalar ``b``, or (k, d) with (k,) for softmax.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

AVERAGES = (None, "uniform", "suffix", "weighted")


class Loss(NamedTuple):
    """A loss and its derivative in the score, each a function of (scores, y)."""

    value: Callable
    derivative: Callable


def compute_positive_part(a):
    return np.maximum(a, 0.0)


def soft_threshold(v, threshold):
    return np.sign(v) * compute_positive_part(np.abs(v) - threshold)


def make_margin_loss(value, derivative):
    """Build a binary loss from functions of the margin; labels are ±1 or 0/1."""

    def compute_signs(y):
        return np.where(y > 0, 1.0, -1.0)

    return Loss(
        lambda z, y: value(compute_signs(y) * z),
        lambda z, y: compute_signs(y) * derivative(compute_signs(y) * z),
    )


def make_residual_loss(value, derivative):
    return Loss(lambda z, y: value(z - y), lambda z, y: derivative(z - y))


def huber(epsilon):
    return make_residual_loss(
        lambda r: np.where(
            np.abs(r) <= epsilon, r**2 / 2, epsilon * np.abs(r) - epsilon**2 / 2
        ),
        lambda r: np.clip(r, -epsilon, epsilon),
    )


def epsilon_insensitive(epsilon):
    return make_residual_loss(
        lambda r: compute_positive_part(np.abs(r) - epsilon),
        lambda r: np.sign(soft_threshold(r, epsilon)),
    )


def squared_epsilon_insensitive(epsilon):
    return make_residual_loss(
        lambda r: compute_positive_part(np.abs(r) - epsilon) ** 2,
        lambda r: 2 * soft_threshold(r, epsilon),
    )


def quantile(q):
    return make_residual_loss(
        lambda r: np.maximum(-q * r, (1 - q) * r),
        lambda r: (1 - q) * (r > 0) - q * (r < 0),
    )


def compute_poisson_loss(z, y):
    # The terms in y alone make the minimum 0; 0 ln 0 is 0.
    return np.exp(z) - y * z + y * np.log(np.where(y > 0, y, 1.0)) - y


def compute_log_probabilities(z):
    return z - np.logaddexp.reduce(z, axis=1, keepdims=True)


def encode_one_hot(y, k):
    return y[:, None] == np.arange(k)


# The subgradient at a nondifferentiable point is 0, except for the hinge loss.
LOSSES = {
    "squared_error": make_residual_loss(lambda r: r**2 / 2, lambda r: r),
    "log_loss": make_margin_loss(
        lambda m: np.logaddexp(0, -m), lambda m: -np.exp(-np.logaddexp(0, m))
    ),
    "hinge": make_margin_loss(
        lambda m: compute_positive_part(1 - m), lambda m: -1.0 * (m <= 1)
    ),
    "squared_hinge": make_margin_loss(
        lambda m: compute_positive_part(1 - m) ** 2,
        lambda m: -2 * compute_positive_part(1 - m),
    ),
    "modified_huber": make_margin_loss(
        lambda m: np.where(m >= -1, compute_positive_part(1 - m) ** 2, -4 * m),
        lambda m: np.where(m >= -1, -2 * compute_positive_part(1 - m), -4.0),
    ),
    "huber": huber(0.1),
    "epsilon_insensitive": epsilon_insensitive(0.1),
    "squared_epsilon_insensitive": squared_epsilon_insensitive(0.1),
    "absolute_error": make_residual_loss(np.abs, np.sign),
    "quantile": quantile(0.5),
    "poisson": Loss(compute_poisson_loss, lambda z, y: np.exp(z) - y),
    "gamma": Loss(
        lambda z, y: z + y * np.exp(-z) - 1 - np.log(y),
        lambda z, y: 1 - y * np.exp(-z),
    ),
    "softmax": Loss(
        lambda z, y: -compute_log_probabilities(z)[encode_one_hot(y, z.shape[1])],
        lambda z, y: (
            np.exp(compute_log_probabilities(z)) - encode_one_hot(y, z.shape[1])
        ),
    ),
}


def project_box(x, lower=-np.inf, upper=np.inf):
    return np.minimum(np.maximum(x, lower), upper)


def project_ball(x, radius, center=0.0):
    distance = np.linalg.norm(x - center)
    return x if distance <= radius else center + (x - center) * (radius / distance)


@dataclass
class Risk:
    """The weighted mean loss over dense rows, plus the penalties on ``w``."""

    X: np.ndarray
    y: np.ndarray
    loss: Loss = LOSSES["squared_error"]
    l2: float = 0.0
    l1: float = 0.0
    sample_weight: np.ndarray | None = None
    fit_intercept: bool = True
    penalty_weight: np.ndarray | None = None
    penalty_groups: np.ndarray | None = None

    def __post_init__(self):
        s = np.ones(len(self.y)) if self.sample_weight is None else self.sample_weight
        self.relative_weight = s / np.mean(s)

    def make_zero_point(self):
        classes = (int(self.y.max()) + 1,) if self.loss is LOSSES["softmax"] else ()
        return np.zeros((*classes, self.X.shape[1])), np.zeros(classes)

    def get_penalty_weights(self):
        weights = 1.0 if self.penalty_weight is None else self.penalty_weight
        return np.broadcast_to(weights, self.make_zero_point()[0].shape)

    def list_groups(self):
        """Return the flat indices of each group, with the factor on its norm."""
        p = self.get_penalty_weights()
        labels = np.broadcast_to(self.penalty_groups, p.shape).ravel()
        groups = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        return [(g, np.sqrt(len(g)) * p.flat[g[0]]) for g in groups]

    def value(self, w, b=0.0):
        losses = self.loss.value(self.X @ w.T + b, self.y)
        p, flat = self.get_penalty_weights().ravel(), np.ravel(w)
        norms = p @ np.abs(flat)
        if self.penalty_groups is not None:
            norms = sum(c * np.linalg.norm(flat[g]) for g, c in self.list_groups())
        penalty = self.l2 / 2 * np.sum(p * flat**2) + self.l1 * norms
        return np.mean(self.relative_weight * losses) + penalty

    def gradient(self, w, b, rows):
        """Return the gradient in w and in b over a batch, without the l1 term."""
        X = self.X[rows]
        g = self.loss.derivative(X @ w.T + b, self.y[rows]).T
        g = g * self.relative_weight[rows] / len(X)
        return g @ X + self.l2 * w, g.sum(axis=-1) * self.fit_intercept


def sgd(risk, rows, step_size, *, project=None, batch_size=1, start=None):
    """Return the iterates x_1..x_{T+1}, as a stack of w and a stack of b."""
    project = project or (lambda w: w)
    w, b = start or risk.make_zero_point()
    w = project(w)
    coefficient_iterates, intercept_iterates = [w], [b]
    for t, batch in enumerate(np.reshape(rows, (-1, batch_size)), start=1):
        a = step_size(t)
        gw, gb = risk.gradient(w, b, batch)
        w, b = project(soft_threshold(w - a * gw, a * risk.l1)), b - a * gb
        coefficient_iterates.append(w)
        intercept_iterates.append(b)
    return np.array(coefficient_iterates), np.array(intercept_iterates)


def average(iterates, kind):
    """Reduce x_1..x_{T+1} to the point that a run returns."""
    if kind is None:
        return iterates[-1]
    t = np.arange(1, len(iterates))
    weights = {"uniform": t > 0, "suffix": t > len(t) // 2, "weighted": t}[kind]
    return np.tensordot(weights / weights.sum(), iterates[:-1], axes=1)


def bisect(function, low, high):
    """Return the root of a decreasing `function` in [low, high]."""
    for _ in range(70):
        middle = (low + high) / 2
        low, high = (middle, high) if function(middle) > 0 else (low, middle)
    return high


def project_simplex(x, total=1.0, lower=0.0, upper=np.inf):
    shift_bound = np.abs(x).max() + abs(total) + 10
    shift = bisect(
        lambda s: np.clip(x - s, lower, upper).sum() - total, -shift_bound, shift_bound
    )
    return np.clip(x - shift, lower, upper)


def project_l1_ball(x, radius):
    if np.abs(x).sum() <= radius:
        return x
    return soft_threshold(
        x,
        bisect(lambda s: np.abs(soft_threshold(x, s)).sum() - radius, 0, abs(x).max()),
    )


def coordinate_descent(risk, coordinates, step_size, *, project=None):
    """Like `sgd`. Coordinates count through w and then b; `step_size` takes (t, j)."""
    project = project or (lambda w: w)
    w, b = risk.make_zero_point()
    coefficient_iterates, intercept_iterates = [project(w)], [b]
    for t, j in enumerate(coordinates, start=1):
        w, b = coefficient_iterates[-1].copy(), intercept_iterates[-1].copy()
        gw, gb = risk.gradient(w, b, slice(None))
        a = step_size(t, j)
        if j < w.size:
            w.flat[j] = soft_threshold(w.flat[j] - a * gw.flat[j], a * risk.l1)
        else:
            b.flat[j - w.size] -= a * np.ravel(gb)[j - w.size]
        coefficient_iterates.append(project(w))
        intercept_iterates.append(b)
    return np.array(coefficient_iterates), np.array(intercept_iterates)
