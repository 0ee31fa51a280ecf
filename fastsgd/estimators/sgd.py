"""SGDClassifier and SGDRegressor, under scikit-learn's parameter names."""

from collections.abc import Hashable, Mapping
from typing import Any, Literal, Self

from numpy.typing import ArrayLike

from fastsgd.constraints import Constraint
from fastsgd.estimators._base import Classifier, Regressor
from fastsgd.estimators._incremental import IncrementalEstimator
from fastsgd.estimators._options import (
    CLASSIFIER_POWER_T,
    DEFAULT_ETA0,
    REGRESSOR_POWER_T,
)
from fastsgd.losses import Loss

__all__ = ["SGDClassifier", "SGDRegressor"]


class SGDClassifier(Classifier, IncrementalEstimator):
    """A linear classifier, by default solved to a certified gap on unscaled columns.

    Parameters
    ----------
    loss : str or losses.Loss
        A loss in `fastsgd.losses` that supports classifiers. A multiclass loss fits one
        multinomial model, and any other fits each class against the rest.
    penalty : {"l2", "l1", "elasticnet", None}
    alpha : float
        The penalty is alpha·((1 - l1_ratio)/2·‖w‖² + l1_ratio·‖w‖₁).
    l1_ratio : float
        For "elasticnet".
    penalty_weight : array-like of shape (d,), or dict, optional
        A factor on each column's penalty, or {column name or index: factor}. 0 leaves
        a column unpenalised.
    penalty_groups : array-like of shape (d,), dict or "columns", optional
        A label for each column. The l1 term sets the coefficients with equal labels to
        0 together. Both parameters are as for `EmpiricalRisk`, apply to each model,
        and need `fit` with learning_rate="auto".
    fit_intercept : bool
    max_iter : int
        The maximum number of iterations or epochs in `fit`.
    tol : float, "auto" or None
        The relative gap to certify, as for `minimize`. With a named schedule or early
        stopping, the minimum improvement, and "auto" is 1e-4. None continues
        to `max_iter` or to rounding error, and never warns.
    verbose : int
        If not 0, `fit` prints each entry of `history_`.
    epsilon : float
        The threshold of the losses that have one.
    n_jobs : int, optional
        Threads for the models of `fit`, or for the passes of a single one. By default,
        large problems use the available cores. The result does not depend on it.
    random_state : int, RandomState or Generator, optional
    shuffle : bool
        Shuffle each epoch of plain SGD, and each batch of `partial_fit`.
    learning_rate : {"auto", "optimal", "constant", "invscaling", "adaptive"}
        "auto" runs `minimize` in `fit` and an adaptive `Stream` in `partial_fit`. The
        others run plain SGD with scikit-learn's step sizes.
    eta0, power_t : float
        "invscaling" steps by eta0 / t**power_t. "constant" and "adaptive" take eta0.
    early_stopping : bool
        Hold out some rows, and keep the coefficients that score best on them.
    validation_fraction : float
    n_iter_no_change : int
        The iterations without improvement that end plain SGD or early stopping.
    warm_start : bool
        Start `fit` from the fitted model.
    average : bool or int
        Average plain SGD's iterates, from the start or after this many steps.
    class_weight : dict or "balanced", optional
        The same as the matching `sample_weight`.
    constraint : Box, Ball, L1Ball or Simplex, optional
        A set for the coefficients of each model.
    positive : bool
        Keep every coefficient at 0 or more.
    bounds : dict, optional
        {column name or index: (lower, upper)}, with None for an open side.
    half_life : float, optional
        For `partial_fit` with learning_rate="auto": the number of rows after which a
        row's influence has halved. By default it adapts to the data.

    Attributes
    ----------
    coef_ : ndarray of shape (k, d), or (1, d) for a binary loss on two classes
    intercept_ : ndarray of shape (k,) or (1,)
    classes_ : ndarray
    objective_ : float or None
        The objective after `fit`, summed over the models.
    gap_ : float or None
        A certified bound on `objective_` minus its optimum; None after plain SGD or
        `partial_fit`.
    history_ : dict of arrays, or None
        "steps", "objective", "gap" and "validation_score" at each iteration of `fit`.
    n_iter_ : int
        The iterations or epochs of the longest fit.
    t_ : float
        One more than the rows visited.
    n_features_in_, feature_names_in_
    """

    def __init__(
        self,
        loss: str | Loss = "hinge",
        *,
        penalty: str | None = "l2",
        alpha: float = 1e-4,
        l1_ratio: float | None = 0.15,
        penalty_weight: ArrayLike | Mapping[Any, float] | None = None,
        penalty_groups: ArrayLike | Mapping[Any, Hashable] | None = None,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | str | None = "auto",
        verbose: int = 0,
        epsilon: float = 0.1,
        n_jobs: int | None = None,
        random_state: Any = None,
        shuffle: bool = True,
        learning_rate: str = "auto",
        eta0: float = DEFAULT_ETA0,
        power_t: float = CLASSIFIER_POWER_T,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        warm_start: bool = False,
        average: bool | int = False,
        class_weight: Any = None,
        constraint: Constraint | None = None,
        positive: bool = False,
        bounds: Mapping[Any, Any] | None = None,
        half_life: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Take one step for each row, continuing from the current model.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n, d)
        y : array-like of shape (n,)
        classes : array-like, optional
            Classes to add now. Any other is added when it first appears.
        sample_weight : array-like of shape (n,), optional
        """
        self._partial_fit(X, y, classes, sample_weight)
        return self


class SGDRegressor(Regressor, IncrementalEstimator):
    """A linear regressor, by default solved to a certified gap on unscaled columns.

    The parameters and attributes that are not listed are those of `SGDClassifier`.

    Parameters
    ----------
    loss : str or losses.Loss
        A loss in `fastsgd.losses` that supports regressors.
    alpha : float or "auto"
        "auto" is 1e-4. For a loss that scales with y, and learning_rate="auto", it also
        makes the model scale with y: `fit` divides the l2 term by `target_scale_`, and
        `partial_fit` omits that term.
    quantile : float
        The level that the pinball loss predicts.

    Attributes
    ----------
    coef_ : ndarray of shape (d,), or (m, d) for m targets
    intercept_ : ndarray of shape (1,) or (m,)
    target_scale_ : ndarray of shape (1,) or (m,)
        The median absolute deviation of y. Set only if `fit` has divided l2 by it.
    """

    def __init__(
        self,
        loss: str | Loss = "squared_error",
        *,
        penalty: str | None = "l2",
        alpha: float | Literal["auto"] = "auto",
        l1_ratio: float | None = 0.15,
        penalty_weight: ArrayLike | Mapping[Any, float] | None = None,
        penalty_groups: ArrayLike | Mapping[Any, Hashable] | None = None,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | str | None = "auto",
        verbose: int = 0,
        epsilon: float = 0.1,
        n_jobs: int | None = None,
        random_state: Any = None,
        shuffle: bool = True,
        learning_rate: str = "auto",
        eta0: float = DEFAULT_ETA0,
        power_t: float = REGRESSOR_POWER_T,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        warm_start: bool = False,
        average: bool | int = False,
        quantile: float = 0.5,
        constraint: Constraint | None = None,
        positive: bool = False,
        bounds: Mapping[Any, Any] | None = None,
        half_life: float | None = None,
    ) -> None:
        self._store_parameters(locals())

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take one step for each row, continuing from the current model.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n, d)
        y : array-like of shape (n,) or (n, m)
        sample_weight : array-like of shape (n,), optional
        """
        self._partial_fit(X, y, None, sample_weight)
        return self
