"""Learning from fresh samples, in the order in which they arrive."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from fastsgd._core.hashing import hash_dict
from fastsgd._core.isa import get_kernels
from fastsgd._data.loading import match_rows
from fastsgd._data.matrix import as_design_matrix
from fastsgd._guarantees.theorems import evaluate_guarantee
from fastsgd._stream.batch import (
    as_rows,
    check_batch,
    compute_scores,
    merge_stream_columns,
)
from fastsgd._stream.bound import find_stream_guarantee
from fastsgd._stream.options import StreamOptions
from fastsgd._stream.state import StreamState
from fastsgd._util.serialization import add_format_version, upgrade_state
from fastsgd._util.validation import as_finite_array
from fastsgd.constants import Constants
from fastsgd.constraints import Constraint
from fastsgd.losses import Loss, as_loss
from fastsgd.result import DivergenceError, Result
from fastsgd.schedules import StepSize, evaluate_step_size, get_parameter_names

__all__ = ["Stream"]


def _get_first_row(scores: Any) -> Any:
    return scores[0] if scores.ndim > 1 else scores.item()


class Stream:
    """A linear model that takes one step for each row it is given, in constant memory.

    The result does not depend on how the rows are divided into calls, or on pickling
    between them. Calls from several threads are serialized.

    Parameters
    ----------
    loss : str or losses.Loss
        As for `EmpiricalRisk`.
    constraint : a set, or any object with `project(x)`, optional
    l2, l1 : float
        Penalties on the coefficients, as for `EmpiricalRisk`.
    fit_intercept : bool
    step_size : float, schedule or function of t, optional
        With one, the steps are those of `sgd`. By default the model is that of a Kalman
        filter, which needs no scaling of X or y and follows drift.
    average : {"auto", None, "uniform", "weighted"}
        The model is the last iterate (None), or the mean of the iterates: plain, or
        weighted by t. "auto" takes the last iterate for steps that decay as 1/t and the
        plain mean for others. Without a `step_size`, "uniform" and "weighted" weigh the
        rows in that way, in place of following drift.
    n_classes : int
        For softmax only, whose labels are then 0..n_classes-1.
    x0 : array-like or Result, optional
        The start, which is projected first. A Result also sets the intercept.
    constants : Constants, optional
        The constants of the population's objective, with the intercept and l2 but
        without l1. With a `step_size`, they give `result().bound` on its excess,
        provided that the rows are independent draws and none comes twice.
    hash_bits : int, optional
        With it, X may be a dict, a list of dicts or a frame, whose features are hashed
        into 2**hash_bits columns. A string is the feature (key, string) with value 1,
        and a number is the feature key with that value.
    half_life : float, optional
        The number of rows after which a row's influence has halved. By default it
        adapts to the data. It excludes a `step_size`.

    Examples
    --------
    >>> stream = Stream("log_loss")
    >>> for X, y in batches:  # doctest: +SKIP
    ...     stream.update(X, y)
    >>> stream.result().x  # doctest: +SKIP
    """

    __slots__ = "__weakref__", "_state"  # Assigning to an argument's name must fail.

    def __init__(
        self,
        loss: str | Loss = "squared_error",
        *,
        constraint: Constraint | None = None,
        l2: float = 0.0,
        l1: float = 0.0,
        fit_intercept: bool = True,
        step_size: StepSize | None = None,
        average: Literal["auto", "uniform", "weighted"] | None = "auto",
        n_classes: int | None = None,
        x0: ArrayLike | Result | None = None,
        constants: Constants | None = None,
        hash_bits: int | None = None,
        half_life: float | None = None,
    ) -> None:
        options = StreamOptions(
            as_loss(loss),
            constraint,
            l2,
            l1,
            fit_intercept,
            step_size,
            average,
            n_classes,
            constants,
            hash_bits=hash_bits,
            half_life=half_life,
        )
        self._state = StreamState(options)
        if x0 is not None:
            self._state.start_at(x0)
        elif options.hashed_dim is not None:
            self._state.set_feature_count(options.hashed_dim)

    @property
    def n_features(self) -> int | None:
        """The number of columns; None until a row or `x0` has fixed it."""
        return self._state.dim

    @property
    def n_classes(self) -> int | None:
        return self._state.options.n_classes

    @property
    def steps(self) -> int:
        """The rows taken so far, without those of weight 0."""
        with self._state.lock:
            return self._state.steps

    @property
    def ignored(self) -> int:
        """How many of those were not learned, because of an outlier in X."""
        return int(self._get_counters().get("ignored_count", 0))

    @property
    def row_count(self) -> int:
        """The rows passed so far, with those of weight 0: the index to resume at."""
        return int(self._get_counters().get("row_count", 0))

    @property
    def progressive_loss(self) -> float | None:
        """The weighted mean loss of the rows, each scored just before its own step.

        The scores are those of `predict`, except that with a `step_size` they are the
        iterate's and not its average's. None until a row has been scored.
        """
        counters = self._get_counters()
        weight = counters.get("scored_weight")
        return counters["loss_sum"] / weight if weight else None

    def _get_counters(self) -> dict[str, float]:
        with self._state.lock:
            return self._state.counters

    def update(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Take one step for each row, in order, and return the stream.

        Parameters
        ----------
        X : array-like or SciPy sparse matrix of shape (n, d), or one row of shape (d,)
        y : array-like of shape (n,), or a number
        sample_weight : array-like of shape (n,) or a number, optional
            Each counts relative to the mean so far. Rows of weight 0 are skipped.

        Raises
        ------
        ValueError, TypeError
            For bad input. No row of the batch has then been taken.
        DivergenceError
            If a step would overflow. Then, as after Ctrl-C, the stream holds the rows
            before that step, and `row_count` counts them.
        """
        self._learn(X, y, sample_weight, False)
        return self

    def predict_and_update(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Any:
        """Learn like `update`, and return each row's scores from just before its step.

        They are those that `predict` would have returned, up to rounding, and have the
        same shape. Rows of weight 0 are scored too.
        """
        return self._learn(X, y, sample_weight, True)

    def _learn(self, X: Any, y: Any, sample_weight: Any, predicts: bool) -> Any:
        state = self._state
        with state.lock:
            if type(X) is dict and (hash_bits := state.options.hash_bits):
                X = hash_dict(X, hash_bits)
            steps_before = None
            if sample_weight is not None and state.options.constants is not None:
                weights = as_finite_array("sample_weight", sample_weight)
                if np.any((weights > 0) & (weights != 1)):
                    steps_before = state.steps
            try:
                if state.warmup is None and state.learner is not None:
                    scores = state.learner.learn_row(X, y, sample_weight, predicts)
                    if scores is not None:
                        return scores
                return self._learn_batch(X, y, sample_weight, predicts)
            except OverflowError as error:
                raise self._convert_overflow(error) from None
            finally:
                if steps_before is not None and state.steps > steps_before:
                    state.has_weights = True

    def _learn_batch(self, X: Any, y: Any, sample_weight: Any, predicts: bool) -> Any:
        state = self._state
        state.check_idle()
        rows, is_one_row = as_rows(X, state.dim, state.options)
        names = merge_stream_columns(X, state.feature_names, state.options)
        y, weights = match_rows(None if is_one_row else X, y, sample_weight)
        shape = rows.shape[0], *state.options.get_shape(1)[:-1]
        scores = np.empty(shape) if predicts else None
        if not rows.shape[0] == 0 == np.size(y):
            state.learn(check_batch(state.options, rows, y, weights), scores)
            state.feature_names = names
        return _get_first_row(scores) if predicts and is_one_row else scores

    def _convert_overflow(self, error: OverflowError) -> Exception:
        is_step_overflow = type(error) is get_kernels("descent").StepOverflow
        return self._create_divergence_error() if is_step_overflow else error

    def _check_finite(self, x: Any, intercept: Any) -> None:
        """Raise for a model that has overflowed, although each step was finite."""
        if not (np.isfinite(x).all() and np.isfinite(intercept).all()):
            raise self._create_divergence_error()

    def _create_divergence_error(self) -> DivergenceError:
        step, step_size = self.steps + 1, self._state.options.step_size
        remedy = "; rescale X and y"
        if step_size is not None:
            names = get_parameter_names(step_size)
            value = evaluate_step_size(step_size, step)
            remedy = (
                f", where {names.step_size} was {value:.3g}; restart with a smaller "
                f"{names.argument}, or with {names.automatic_value}, "
                "which adapts to the data"
            )
        return DivergenceError(f"The stream would overflow at step {step:,}{remedy}.")

    def predict(self, X: Any) -> Any:
        """Return the scores X·w + b of the model that `result` would give.

        Parameters
        ----------
        X : array-like or SciPy sparse matrix of shape (n, d), or one row of shape (d,)

        Returns
        -------
        ndarray of shape (n,), or (n, k) for softmax
            For one row of shape (d,), a float or shape (k,).
        """
        state = self._state
        with state.lock:
            if type(X) is dict and (hash_bits := state.options.hash_bits):
                X = hash_dict(X, hash_bits)
            scores = None if state.learner is None else state.learner.score_row(X)
            return self._predict(X) if scores is None else scores

    def _predict(self, X: Any) -> Any:
        state = self._state
        merge_stream_columns(X, state.feature_names, state.options)
        X, is_one_row = as_rows(X, state.dim, state.options)
        if X.shape[0] == 0:
            return np.empty((0, *state.options.get_shape(1)[:-1]))
        matrix = as_design_matrix(X, 1)
        dim = matrix.shape[1]
        learner = (
            state.create_initial_learner(dim) if state.dim is None else state.learner
        )
        scores = compute_scores(learner, matrix)
        if not np.isfinite(scores).all():
            matrix.check_finite()
            self._check_finite(*learner.read_point())
        return _get_first_row(scores) if is_one_row else scores

    def result(self) -> Result:
        """Return the model so far. Its `objective` is None, as no rows are kept."""
        with self._state.lock:
            state = self._state
            if state.dim is None:
                raise ValueError(
                    "This Stream has no columns yet; call update first, or pass x0."
                )
            x, intercept = state.learner.read_point()
            self._check_finite(x, intercept)
            x, intercept = x.copy(), intercept.copy() if x.ndim > 1 else intercept
            # Averaging can leave x outside the set by rounding.
            x = state.options.get_constraint(state.dim).restore_feasibility(x)
            steps = self.steps
            theorem = find_stream_guarantee(
                state.options, state.dim, steps, state.has_weights
            )
            bound, guarantee, why_no_bound = evaluate_guarantee(theorem, steps)
            return Result(
                x,
                intercept,
                None,
                steps,
                bound=bound,
                guarantee=guarantee,
                why_no_bound=why_no_bound,
            )

    def add_class(self) -> int:
        """Add a softmax class whose coefficients start at 0, and return its label."""
        with self._state.lock:
            state = self._state
            state.check_idle()
            label = state.options.n_classes
            if label is None:
                raise ValueError(
                    f"loss={state.options.loss.name!r} has no classes to add to; "
                    "use loss='softmax'."
                )
            state.add_class(label + 1)
            return label

    def __getstate__(self) -> dict[str, Any]:
        with self._state.lock:
            self._state.check_idle()
            return add_format_version(self._state.export_state())

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = upgrade_state(self, "stream", state)
        try:
            self._state = StreamState.from_state(**fields)
        except (KeyError, TypeError, ValueError) as error:
            reason = f"{error} is missing" if type(error) is KeyError else str(error)
            raise ValueError(
                f"Invalid Stream state: {reason}; load an uncorrupted copy."
            ) from None

    def __repr__(self) -> str:
        options, dim = self._state.options, self._state.dim
        columns = "" if dim is None else f" of {dim:,} columns"
        return (
            f"<Stream: {options.loss.name} after {self.steps:,} rows{columns}, "
            f"l2={options.l2:g}, l1={options.l1:g}, step_size={options.step_size!r}>"
        )
