"""The penalty on the coefficients: (l2/2) Σ pⱼwⱼ² + l1 Σ_g √|g|·p_g·‖w_g‖₂."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from fastsgd._util.labels import Axes
from fastsgd._util.penalty_arguments import (
    IndexArray,
    check_constant_weights,
    convert_groups,
    convert_weights,
)
from fastsgd._util.validation import Array
from fastsgd.constraints import Box, ConvexSet, Simplex


class GroupTable(NamedTuple):
    """Group g has the flat indices members[starts[g]:starts[g + 1]]."""

    starts: IndexArray
    members: IndexArray
    weights: Array  # √|g|·p_g


class Penalty(NamedTuple):
    """The two strengths, each finite and at least 0, and how they apply.

    `weights` and `groups` have the shape of the coefficients. Without them, each
    coefficient is a group of weight 1, and the penalty is the elastic net.
    """

    l2: float = 0.0
    l1: float = 0.0
    weights: Array | None = None
    groups: IndexArray | None = None  # Indices from 0; an index may be unused.
    # |g| for each index, if `select_columns` may have removed members.
    group_sizes: IndexArray | None = None

    @property
    def is_uniform(self) -> bool:
        """Whether there are neither weights nor groups."""
        return self.weights is None and self.groups is None

    def apply_arguments(
        self,
        penalty_weight: Any,
        penalty_groups: Any,
        shape: tuple[int, ...],
        axes: Axes,
    ) -> Self:
        """Validate the two arguments, and return these strengths with them."""
        weights = convert_weights(penalty_weight, shape, axes)
        groups = convert_groups(penalty_groups, shape, axes)
        if weights is not None and groups is not None:
            check_constant_weights(weights, groups, axes[-1])
        return self._replace(weights=weights, groups=groups)

    def select_columns(self, columns: IndexArray) -> Self:
        """Return the penalty on these columns, with the other coefficients at 0."""
        penalty = self
        if self.weights is not None:
            penalty = penalty._replace(weights=self.weights[..., columns])
        if self.groups is not None:
            penalty = penalty._replace(
                groups=self.groups[..., columns], group_sizes=self._count_members()
            )
        return penalty

    def _count_members(self) -> IndexArray:
        assert self.groups is not None
        if self.group_sizes is None:
            return np.bincount(self.groups.ravel())
        return self.group_sizes

    def create_group_table(self) -> GroupTable:
        """Return the groups that have members, in the order of their indices."""
        assert self.groups is not None
        groups = self.groups.ravel()
        members = np.argsort(groups, kind="stable")
        starts = np.flatnonzero(np.diff(groups[members], prepend=-1, append=-1))
        first_members = members[starts[:-1]]
        weights = np.sqrt(self._count_members()[groups[first_members]])
        if self.weights is not None:
            weights *= self.weights.ravel()[first_members]
        return GroupTable(starts, members, weights)

    def _compute_group_norms(self, x: Array) -> Array:
        """Return ‖x_g‖₂ for each group index."""
        assert self.groups is not None
        groups, sizes = self.groups.ravel(), self._count_members()
        scale = float(np.abs(x).max(initial=0.0)) or 1.0  # Squares must stay in range.
        return scale * np.sqrt(
            np.bincount(groups, (x.ravel() / scale) ** 2, len(sizes))
        )

    def compute_value(self, x: Array, model: Any = None) -> float:
        """Return the penalty of `x`; its compiled `Model`, if given, is faster."""
        if model is not None and self.is_uniform:
            return float(model.compute_penalty(self.l2, self.l1))
        weights = 1.0 if self.weights is None else self.weights
        with np.errstate(over="ignore"):
            magnitudes = np.abs(x)
            if self.groups is not None:
                # The |g| members share √|g|·‖x_g‖ equally.
                sizes, norms = self._count_members(), self._compute_group_norms(x)
                counts = np.bincount(self.groups.ravel(), minlength=len(sizes))
                shares = norms * np.sqrt(sizes) / np.maximum(counts, 1)
                magnitudes = shares[self.groups]
            value = self.l2 and 0.5 * self.l2 * np.vdot(weights * x, x)
            return float(value + (self.l1 and self.l1 * np.sum(weights * magnitudes)))

    def find_unpenalized(self) -> Any:
        """Return whether each coefficient is unpenalised, or one bool for all."""
        if not (self.l2 or self.l1):
            return np.True_
        return np.False_ if self.weights is None else self.weights == 0

    def find_grouped(self) -> Any:
        """Return whether each coefficient shares a non-zero term with another."""
        assert self.groups is not None
        is_grouped = self._count_members()[self.groups] > 1
        return is_grouped if self.weights is None else is_grouped & (self.weights > 0)

    def compute_l2_gradient_bound(self, max_norm: float) -> float:
        """Return the largest gradient norm of the l2 term where ‖w‖ ≤ max_norm."""
        return self.l2 and self.l2 * max_norm  # 0·inf would be NaN.

    def compute_l1_gradient_bound(
        self, constraint: ConvexSet, shape: tuple[int, ...]
    ) -> float:
        """Return the largest subgradient norm of the l1 term within `constraint`."""
        if not self.l1 or isinstance(constraint, Simplex):  # The term is constant.
            return 0.0
        return self.l1 * math.sqrt(math.prod(shape))

    def get_proximal_l1(self, constraint: ConvexSet) -> float:
        """Return the l1 for which soft thresholding, then projecting, is exact."""
        if not self.l1 or constraint.is_separable or constraint.contains_origin:
            return self.l1
        if isinstance(constraint, Simplex) and np.all(constraint.lower >= 0):
            return 0.0  # The term is constant.
        raise ValueError(
            f"l1={self.l1:g} has no exact proximal step with this constraint; pass "
            "l1=0, or use a Box, a ball around the origin or a non-negative Simplex."
        )

    def compute_kkt_scores(
        self, negative_gradient: Array, constraint: ConvexSet
    ) -> Array:
        """Return the smallest l1 at which each coefficient, or its group, may stay 0.

        That is the loss's steepest feasible descent rate over the weight, and infinite
        for a weight of 0. It is at most 0 without a feasible descent direction.
        """
        scores: Array = np.abs(negative_gradient)
        if isinstance(constraint, Box | Simplex):
            lower, upper = constraint.lower, constraint.upper
            scores = np.maximum(
                np.where(upper > 0, negative_gradient, -np.inf),
                np.where(lower < 0, -negative_gradient, -np.inf),
            )
        if self.groups is not None:
            norms = self._compute_group_norms(np.maximum(scores, 0.0))
            scores = (norms / np.sqrt(np.maximum(self._count_members(), 1)))[
                self.groups
            ]
        if self.weights is not None:
            with np.errstate(all="ignore"):
                scores = np.where(self.weights > 0, scores / self.weights, np.inf)
        return scores
