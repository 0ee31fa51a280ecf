"""The objective of a linear model on a data set."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastsgd._data.dataset import Dataset
from fastsgd._data.loading import load_dataset
from fastsgd._data.local import LocalDataset
from fastsgd._util.labels import convert_coefficients, get_axes, make_axes, reorder_axes
from fastsgd._util.serialization import add_format_version, upgrade_state
from fastsgd._util.validation import (
    Array,
    as_finite_array,
    check_bool,
    check_positive,
    check_shape,
)
from fastsgd.losses import Loss, as_loss
from fastsgd.penalties import Penalty


class EmpiricalRisk:
    """F(w, b) = Σ sᵢ·loss(xᵢ·w + b, yᵢ) / Σ sᵢ + (l2/2)‖w‖² + l1‖w‖₁.

    With weights p and groups g, the penalty is (l2/2) Σ pⱼwⱼ² + l1 Σ √|g|·p_g·‖w_g‖₂.

    Parameters
    ----------
    X : array-like or SciPy sparse matrix of shape (n, d)
        C-ordered float32 and float64 arrays and canonical CSR matrices are used in
        place, as are float64 `y` and `sample_weight`, so leave them unchanged while
        the risk is in use. Anything else is converted once. A Dask array or data
        frame stays in its partitions, for `minimize`, `certify` and `path`.
    y : array-like of shape (n,)
        Binary labels are ±1 or 0/1, and softmax labels are 0..k-1.
    loss : str or losses.Loss
        "squared_error", "log_loss", "hinge", "squared_hinge", "modified_huber",
        "huber", "epsilon_insensitive", "squared_epsilon_insensitive",
        "absolute_error", "quantile", "poisson", "gamma" or "softmax".
    l2, l1 : float
        Penalties on w. The intercept is never penalised or constrained.
    penalty_weight : array-like of shape (d,) or (k, d), or mapping, optional
        The weights p, each at least 0; they are never rescaled. 0 leaves a coefficient
        unpenalised. A mapping takes column names to weights, with 1 for the rest.
    penalty_groups : array-like of shape (d,) or (k, d), mapping or "columns", optional
        A label for each coefficient; l1 sets those with equal labels to 0 together,
        and p must be equal among them. A mapping takes column names to labels, and
        each other column is a group. "columns" makes every column a group. For
        softmax, values of shape (d,) apply to all classes, so a label joins them.
    sample_weight : array-like of shape (n,), optional
        The weights s. Only their ratios matter.
    fit_intercept : bool
        If False, b stays 0.
    n_jobs : int, optional
        Threads for checking X and for `value`, as in `minimize`.

    Attributes
    ----------
    shape : tuple
        The shape of w: (d,), or (k, d) for softmax.
    """

    def __init__(
        self,
        X: Any,
        y: ArrayLike,
        loss: str | Loss = "squared_error",
        *,
        l2: float = 0.0,
        l1: float = 0.0,
        penalty_weight: ArrayLike | Mapping[Any, float] | None = None,
        penalty_groups: ArrayLike | Mapping[Any, Hashable] | None = None,
        sample_weight: ArrayLike | None = None,
        fit_intercept: bool = True,
        n_jobs: int | None = None,
    ) -> None:
        loss = as_loss(loss)
        self.penalty = Penalty(
            check_positive("l2", l2, allow_zero=True),
            check_positive("l1", l1, allow_zero=True),
        )
        self._fit_intercept = check_bool("fit_intercept", fit_intercept)
        self.dataset = load_dataset(X, y, sample_weight, loss, n_jobs)
        if penalty_weight is not None or penalty_groups is not None:
            axes = make_axes(self.shape, self.column_labels)
            self.penalty = self.penalty.apply_arguments(
                penalty_weight, penalty_groups, self.shape, axes
            )

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, penalty: Penalty, fit_intercept: bool
    ) -> Self:
        """Return the risk of parts that have already been validated."""
        risk: Self = cls.__new__(cls)
        risk.dataset, risk.penalty = dataset, penalty
        risk._fit_intercept = fit_intercept
        return risk

    @property
    def loss(self) -> Loss:
        return self.dataset.loss

    @property
    def l2(self) -> float:
        return self.penalty.l2

    @property
    def l1(self) -> float:
        return self.penalty.l1

    @property
    def fit_intercept(self) -> bool:
        return self._fit_intercept

    @property
    def shape(self) -> tuple[int, ...]:
        d, k = self.dataset.shape[1], self.dataset.score_count
        return (d,) if k == 1 else (k, d)

    @property
    def n_rows(self) -> int:
        return self.dataset.shape[0]

    @property
    def column_labels(self) -> list[Any] | None:
        return self.dataset.column_labels

    @property
    def is_one_vs_rest(self) -> bool:
        """Whether this is a sum of k binary risks, as the estimators pass to `sgd`."""
        return self.dataset.score_count > 1 and self.loss.targets == "binary"

    @property
    def local_dataset(self) -> LocalDataset:
        """`dataset`, for code that runs after `check_first_order`."""
        assert isinstance(self.dataset, LocalDataset)
        return self.dataset

    def check_first_order(self, method: str) -> None:
        """Raise unless the first-order methods and their guarantees apply."""
        if not self.penalty.is_uniform:
            name = "penalty_weight" if self.penalty.groups is None else "penalty_groups"
            raise ValueError(
                f"{method} needs the same proximal step for every coefficient, but the "
                f"risk has {name}; use minimize, or omit {name}."
            )
        if not self.dataset.supports_random_access:
            raise TypeError(
                f"{method} is sequential, but X is a Dask collection; use minimize, "
                "which works on its partitions, or pass X.compute()."
            )

    def value(self, x: ArrayLike, intercept: ArrayLike = 0.0) -> float:
        """Return F at the coefficients `x` and this intercept."""
        x = convert_coefficients("x", x, self.shape, self.column_labels)
        return self.compute_objective(x, self.convert_intercept("intercept", intercept))

    def compute_objective(self, x: Array, intercept: float | Array) -> float:
        """Like `value`, for arguments that have been validated."""
        return self.dataset.compute_objective(self.penalty, x, intercept)

    def convert_intercept(self, name: str, value: ArrayLike) -> float | Array:
        """Return a float, or one float per class."""
        array, shape = as_finite_array(name, value), self.shape[:-1]
        if array.ndim == 0:
            array = np.full(shape, array)
        array = check_shape(name, array, shape)
        if not shape:
            return float(array)
        return reorder_axes(name, array, get_axes(value), (range(shape[0]),))

    def __getstate__(self) -> dict[str, Any]:
        X, y, weights = self.dataset.get_inputs()
        arguments = {
            "X": X,
            "y": y,
            "loss": self.loss,
            "l2": self.l2,
            "l1": self.l1,
            "penalty_weight": self.penalty.weights,
            "penalty_groups": self.penalty.groups,
            "sample_weight": weights,
            "fit_intercept": self.fit_intercept,
            "n_jobs": self.dataset.n_jobs,
            "column_labels": self.column_labels,
        }
        return add_format_version(arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = upgrade_state(self, "risk", state)
        column_labels = arguments.pop("column_labels", None)
        EmpiricalRisk.__init__(self, **arguments)
        self.dataset.column_labels = column_labels

    def __repr__(self) -> str:
        n, d = self.dataset.shape
        storage = "CSR" if self.dataset.is_sparse else "dense"
        weights, groups, details = self.penalty.weights, self.penalty.groups, ""
        if weights is not None:
            details += f"penalty_weight from {weights.min():g} to {weights.max():g}, "
        if groups is not None:
            details += f"{len(np.unique(groups)):,} penalty_groups, "
        return (
            f"<EmpiricalRisk: {self.loss.name} on {n:,} x {d:,} {storage}, "
            f"l2={self.l2:g}, l1={self.l1:g}, {details}"
            f"fit_intercept={self.fit_intercept}>"
        )
