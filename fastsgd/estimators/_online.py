"""The streams of `partial_fit`."""

import copy
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastsgd._data.matrix import as_design_matrix
from fastsgd._data.targets import check_targets
from fastsgd._util.memory import ADAPTIVE_COPIES, check_memory_limit
from fastsgd._util.validation import Array
from fastsgd.constraints import Constraint, as_convex_set
from fastsgd.estimators._model import Model
from fastsgd.estimators._options import EstimatorOptions, ResumableSchedule
from fastsgd.estimators._targets import Targets
from fastsgd.losses import Loss
from fastsgd.result import Result
from fastsgd.stream import Stream

# A stream without adaptive steps holds a start, an iterate and a result.
SCHEDULED_COPIES = 3


@dataclass(frozen=True)
class OnlineOptions:
    """The options that `partial_fit` reads. The field names are stored keys."""

    loss: Loss
    constraint: Constraint | None
    l2: float
    l1: float
    fit_intercept: bool
    schedule: ResumableSchedule | None
    average_after: int | None
    shuffle: bool
    seed: int | None
    class_weight: Any
    half_life: float | None

    @classmethod
    def from_estimator_options(cls, source: EstimatorOptions) -> Self:
        l2, l1 = source.split_alpha(source.alpha)
        if source.has_relative_l2:  # A stream starts before y's scale is known.
            l2 = 0.0
        values: Any = vars(source) | {"l2": l2, "l1": l1}
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    def export_state(self) -> dict[str, Any]:
        return vars(self) | {"schedule": self.schedule and self.schedule.terms}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        terms = state["schedule"]
        values: Any = state | {"schedule": terms and ResumableSchedule(*terms)}
        return cls(**values)


def _replace_step_size(stream_state: dict[str, Any], step_size: Any) -> dict[str, Any]:
    arguments = stream_state["arguments"] | {"step_size": step_size}
    return stream_state | {"arguments": arguments}


def check_stream_memory(
    options: OnlineOptions, targets: Targets, column_count: int
) -> None:
    """Check the total of all streams, since each checks only its own memory."""
    copies = ADAPTIVE_COPIES if options.schedule is None else SCHEDULED_COPIES
    check_memory_limit((targets.count_scores(options.loss), column_count), copies)


def _take_rows(X: Any, indices: NDArray[Any]) -> Any:
    if type(X) is np.ndarray:  # `take` is faster, but copies all of another layout.
        return X.take(indices, axis=0) if X.flags.c_contiguous else X[indices]
    # SciPy would follow a malformed matrix's indices out of bounds.
    return as_design_matrix(X, 1).source[indices]


class ResumableStream(Stream):
    """A Stream that can take over the counters of a fitted model."""

    __slots__ = ()

    @property
    def mean_weight(self) -> float:
        """The running mean of the sample weights, relative to which each one counts."""
        return self._get_counters().get("mean_weight", 1.0)

    def inherit_rows(self, steps: int, mean_weight: float) -> None:
        """Before any row, continue as if `x0` had been learned from `steps` rows."""
        self._state.inherit_rows(steps, mean_weight)


class StreamLearner:
    """One Stream, which may resume from a model that was fitted on `start.steps` rows.

    A schedule resumes at that step, and the adaptive learner with the precision of that
    many rows. An average restarts, so its model is the mean of the start (the prior)
    and the stream's, weighted by their rows: a small batch cannot undo a long fit. New
    sample weights are relative to `mean_weight`, that of the earlier rows.
    """

    STORED_ATTRIBUTES = (
        "prior",
        "prior_weight",
        "earlier_steps",
        "earlier_mean_weight",
        "inherited_steps",
        "average_start",
    )

    def __init__(
        self, options: OnlineOptions, start: Result, mean_weight: float
    ) -> None:
        self.options = options
        self.open_stream(start, mean_weight)

    def open_stream(self, start: Result, mean_weight: float) -> None:
        options, earlier_steps = self.options, start.steps
        schedule, average_after = options.schedule, options.average_after
        average: Any = "auto"
        prior_weight, self.average_start = 0, None
        if schedule is not None:
            average = None
            if average_after is not None and earlier_steps >= average_after:
                average, prior_weight = "uniform", earlier_steps - average_after
            elif average_after is not None:
                self.average_start = average_after
        self.stream = ResumableStream(
            options.loss,
            constraint=options.constraint,
            step_size=schedule and schedule.skip_steps(earlier_steps),
            average=average,
            n_classes=len(start.x) if start.x.ndim == 2 else None,
            # Given no intercept, the stream initialises it from y.
            x0=start if earlier_steps or np.any(start.intercept) else start.x,
            l2=options.l2,
            l1=options.l1,
            fit_intercept=options.fit_intercept,
            half_life=options.half_life,
        )
        self.earlier_steps, self.prior_weight = earlier_steps, prior_weight
        self.prior = start if prior_weight else None
        self.earlier_mean_weight = mean_weight
        self.inherited_steps = earlier_steps
        if earlier_steps:
            self.stream.inherit_rows(earlier_steps, mean_weight)

    @property
    def steps(self) -> int:
        return self.earlier_steps + self.stream.steps - self.inherited_steps

    @property
    def mean_weight(self) -> float:
        """The mean weight of all the rows, earlier ones included."""
        stream_mean = self.stream.mean_weight
        fraction = self.stream.steps / max(1, self.steps)
        return (1 - fraction) * self.earlier_mean_weight + fraction * stream_mean

    def update(self, X: Any, y: Any, weights: Array | None) -> None:
        if self.average_start is not None:
            rows = np.arange(len(y)) if weights is None else np.flatnonzero(weights)
            rows_until_average = self.average_start - self.steps
            if rows_until_average <= len(rows):
                staged = copy.deepcopy(self)  # The second part may be invalid.
                staged.learn_rows(X, y, weights, rows[:rows_until_average])
                staged.open_stream(staged.compute_result(), staged.mean_weight)
                staged.learn_rows(X, y, weights, rows[rows_until_average:])
                vars(self).update(vars(staged))
                return
        self.stream.update(X, y, weights)

    def learn_rows(self, X: Any, y: Any, weights: Array | None, rows: Any) -> None:
        selected_weights = None if weights is None else weights[rows]
        self.stream.update(_take_rows(X, rows), y[rows], selected_weights)

    def compute_result(self) -> Result:
        current, prior = self.stream.result(), self.prior
        x, intercept = current.x, current.intercept
        if prior is not None:
            stream_weight = current.steps - self.inherited_steps
            fraction = stream_weight / (stream_weight + self.prior_weight)
            x = prior.x + fraction * (x - prior.x)
            intercept = prior.intercept + fraction * (intercept - prior.intercept)
            constraint = as_convex_set(self.options.constraint, x.shape)
            x = constraint.restore_feasibility(x)
        return Result(x, intercept, None, self.steps)

    def export_state(self) -> dict[str, Any]:
        # The schedule's class is private, and `from_state` rebuilds it from `options`.
        return {name: getattr(self, name) for name in self.STORED_ATTRIBUTES} | {
            "stream": _replace_step_size(self.stream.__getstate__(), None)
        }

    @classmethod
    def from_state(cls, options: OnlineOptions, state: dict[str, Any]) -> Self:
        learner = cls.__new__(cls)
        vars(learner).update({name: state[name] for name in cls.STORED_ATTRIBUTES})
        learner.options = options
        learner.stream = ResumableStream.__new__(ResumableStream)
        step_size = options.schedule and options.schedule.skip_steps(
            learner.earlier_steps
        )
        learner.stream.__setstate__(_replace_step_size(state["stream"], step_size))
        return learner


class OnlineModel:
    """A learner per target or per class against the rest, or one for softmax."""

    # For softmax, each class's label in the stream, in order of first occurrence.
    class_indices: NDArray[Any] | None = None
    # The estimator compares itself with these copies, to detect changes.
    parameters: dict[str, Any]
    bounds: Any
    cached_model: Model | None = None

    def __init__(
        self,
        options: OnlineOptions,
        targets: Targets,
        start: Model,
        steps: int,
        mean_weight: float,
    ) -> None:
        self.options, self.column_count = options, start.coef.shape[1]
        model_count = targets.count_models(options.loss)
        if options.loss.is_multiclass:
            self.class_indices = np.arange(len(start.coef))
            if len(start.coef) == 1:  # A stream has at least two classes.
                start = Model(np.pad(start.coef, ((0, 1), (0, 0))), np.zeros(2))
        self.learners = [
            StreamLearner(
                options, start.get_start(index, model_count, steps), mean_weight
            )
            for index in range(model_count)
        ]
        self.set_classes(targets.classes)

    def set_classes(self, classes: NDArray[Any] | None) -> None:
        self.classes = classes
        labels = [] if classes is None else classes.tolist()
        self.label_indices = {
            label: class_index for class_index, label in enumerate(labels)
        }

    @property
    def steps(self) -> int:
        return max(learner.steps for learner in self.learners)

    @property
    def mean_weight(self) -> float:
        return max(self.learners, key=lambda learner: learner.steps).mean_weight

    def has_same_classes(self, classes: Any) -> bool:
        labels = classes.tolist() if type(classes) is np.ndarray else classes
        return type(labels) is list and labels == list(self.label_indices)

    def copy_with_classes(self, classes: NDArray[Any]) -> OnlineModel:
        """Return a copy for a superset of the classes."""
        new = copy.copy(self)
        new.set_classes(classes)
        old_labels, labels = list(self.label_indices), list(new.label_indices)
        if self.class_indices is not None:
            learner = copy.deepcopy(self.learners[0])
            learner.prior = None  # It would shrink the new class's scores to 0.
            for _ in range(len(labels) - max(2, len(old_labels))):
                learner.stream.add_class()
            is_known = np.array([label in self.label_indices for label in labels])
            new.learners, new.class_indices = [learner], np.empty(len(labels), np.intp)
            new.class_indices[is_known] = self.class_indices
            new.class_indices[~is_known] = range(len(old_labels), len(labels))
            return new
        learners = dict(zip(old_labels[::-1], self.learners[::-1], strict=False))
        new.learners = []
        for label in labels[len(labels) == 2 :]:
            # The adaptive learner of two classes is uncertain along directions that
            # only a third class varies, so it restarts like its negation.
            is_split = len(old_labels) == 2 and self.options.schedule is None
            if label in learners and not is_split:
                learner = learners[label]
            elif label in self.label_indices or len(labels) == 2:
                # With two classes, each one's model is the negation of the other's.
                other = self.learners[0].compute_result()
                sign = 1 if label in learners else -1
                start = Result(
                    sign * other.x, sign * other.intercept, None, other.steps
                )
                learner = StreamLearner(self.options, start, self.mean_weight)
            else:
                start = Result(np.zeros(self.column_count), 0.0, None, 0)
                learner = StreamLearner(self.options, start, 1.0)
            new.learners.append(learner)
        return new

    def learn_batch(self, X: Any, targets: Targets, weights: Array | None) -> None:
        options = self.options
        if targets.values.ndim == 2:  # Validate all columns before any update.
            check_targets(targets.values.ravel(), targets.values.size, options.loss)
        weights = targets.apply_class_weight(weights, options.class_weight)
        if options.shuffle and X.shape[0] > 1:
            rng = np.random.default_rng([options.seed or 0, self.steps])
            order = rng.permutation(X.shape[0])
            X, targets = _take_rows(X, order), targets.select_rows(order)
            weights = None if weights is None else weights[order]
        if self.class_indices is not None:
            targets = Targets(self.class_indices[targets.values])
        for index, learner in enumerate(self.learners):
            learner.update(X, targets.encode_for_model(index, options.loss), weights)

    def learn_row(self, X: Any, y: Any) -> bool:
        """Learn one unweighted row, or return False if it needs the batch path."""
        if type(y) is np.ndarray and y.shape == (1,):
            target = y.item()
        elif type(y) is list and len(y) == 1 and isinstance(y[0], str | int | float):
            target = y[0]
        else:
            return False
        learners = self.learners
        if self.options.class_weight or self.options.average_after:
            return False
        if self.classes is None:
            if len(learners) > 1 or type(target) not in (float, int):
                return False
            learners[0].stream.update(X, target)
        elif (class_index := self.label_indices.get(target)) is None:
            return False
        elif self.class_indices is not None:
            learners[0].stream.update(X, self.class_indices[class_index])
        else:
            for index, learner in enumerate(learners, len(self.label_indices) == 2):
                learner.stream.update(X, 1.0 if index == class_index else -1.0)
        return True

    def build_model(self) -> Model:
        model = Model.from_results(
            [learner.compute_result() for learner in self.learners]
        )
        order = self.class_indices
        return model if order is None else Model(*(array[order] for array in model))

    def compute_scores(self, X: Any) -> Array | None:
        """Return (n, k) scores without building the model; None if there is a prior."""
        learners, order = self.learners, self.class_indices
        if len(learners) == 1 and learners[0].prior is None:
            scores: Array = learners[0].stream.predict(X)
            return scores[:, None] if order is None else scores[:, order]
        if any(learner.prior for learner in learners):
            return None
        return np.array([learner.stream.predict(X) for learner in learners]).T

    def export_state(self) -> dict[str, Any]:
        return {
            "n_features": self.column_count,
            "classes": self.classes,
            "class_indices": self.class_indices,
            "parameters": self.parameters,
            "bounds": self.bounds,
            "cached_model": self.cached_model and tuple(self.cached_model),
            "options": self.options.export_state(),
            "learners": [learner.export_state() for learner in self.learners],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        online = cls.__new__(cls)
        online.options = OnlineOptions.from_state(state["options"])
        online.column_count, online.class_indices = (
            state["n_features"],
            state["class_indices"],
        )
        online.learners = [
            StreamLearner.from_state(online.options, learner_state)
            for learner_state in state["learners"]
        ]
        online.parameters, online.bounds = state["parameters"], state["bounds"]
        online.cached_model = state["cached_model"] and Model(*state["cached_model"])
        online.set_classes(state["classes"])
        return online
