"""Translate an estimator's parameters into validated options."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from fastsgd._data.targets import check_class_count
from fastsgd._solvers.options import DEFAULT_TOL
from fastsgd._util.labels import Axes
from fastsgd._util.memory import check_memory_limit
from fastsgd._util.threads import resolve_thread_count
from fastsgd._util.validation import (
    as_finite_array,
    check_bool,
    check_count,
    check_fraction,
    check_option,
    check_positive,
    check_real,
    format_argument,
)
from fastsgd.estimators._bounds import merge_constraints
from fastsgd.estimators._input import get_fitted_columns
from fastsgd.estimators._targets import Targets
from fastsgd.losses import ESTIMATOR_LOSSES, Loss, Perceptron
from fastsgd.penalties import Penalty
from fastsgd.schedules import ParameterNames, PowerLaw

# scikit-learn's defaults.
DEFAULT_ALPHA, DEFAULT_L1_RATIO, DEFAULT_ETA0 = 1e-4, 0.15, 0.01
CLASSIFIER_POWER_T, REGRESSOR_POWER_T = 0.5, 0.25
LEARNING_RATES = "auto", "optimal", "constant", "invscaling", "adaptive"
CLASSIFIER_LOSSES = [k for k, v in ESTIMATOR_LOSSES.items() if v.supports_classifier]
REGRESSOR_LOSSES = [k for k, v in ESTIMATOR_LOSSES.items() if v.supports_regressor]
# Outside this range, rounding makes the first step of the "optimal" schedule infinite.
MIN_OPTIMAL_ALPHA, MAX_OPTIMAL_ALPHA = 1e-300, 1e15
# From a function that the constructor calls to the caller of `fit`.
WARNING_STACKLEVEL = 5


@dataclass(frozen=True)
class ResumableSchedule(PowerLaw):
    """A named schedule, which can resume after any number of steps."""

    scale: float
    offset: float = 0.0
    power: float = 0.0
    parameter_names = ParameterNames(
        "the learning rate", "'constant' or 'invscaling' eta0", "learning_rate='auto'"
    )

    @property
    def terms(self) -> tuple[float, float, float]:
        return self.scale, self.offset, self.power

    def skip_steps(self, steps: int) -> ResumableSchedule:
        return ResumableSchedule(self.scale, self.offset + steps, self.power)


class EstimatorOptions:
    """The validated parameters. Those that a CV estimator lacks have their defaults."""

    def __init__(self, estimator: Any) -> None:
        params, is_classifier = vars(estimator), isinstance(estimator, ClassifierMixin)
        get, self.column_count = params.get, estimator.n_features_in_
        check_memory_limit((self.column_count,))
        self.loss = _resolve_loss(params, is_classifier)
        alpha, l1_ratio = get("alpha", 0.0), params["l1_ratio"]
        self.alpha = check_positive(
            "alpha", DEFAULT_ALPHA if is_auto(alpha) else alpha, allow_zero=True
        )
        # The values of a CV estimator's l1_ratio, if that is a sequence.
        self.l1_ratios: list[float] | None = None
        if "alphas" in params and is_auto(l1_ratio):
            l1_ratio = DEFAULT_L1_RATIO
        elif "alphas" in params and not (l1_ratio is None or np.isscalar(l1_ratio)):
            self.l1_ratios = _check_l1_ratios(params["penalty"], l1_ratio)
            l1_ratio = max(self.l1_ratios)
        self.penalty_ratios = _get_penalty_ratios(params["penalty"], l1_ratio)
        self.fit_intercept = check_bool("fit_intercept", params["fit_intercept"])
        self.feature_names = names = get_fitted_columns(params)
        self.constraint = merge_constraints(params, self.column_count, names)
        self.max_iter = check_count("max_iter", params["max_iter"])
        tol = params["tol"]
        self.has_default_tol = is_auto(tol)
        tol = DEFAULT_TOL if self.has_default_tol else tol
        self.tol = None if tol is None else check_positive("tol", tol, allow_zero=True)
        self.n_jobs = params["n_jobs"]
        resolve_thread_count(self.n_jobs, 1)
        self.verbose = _check_bool_or_count("verbose", params["verbose"]) > 0
        self.seed = _resolve_seed(params["random_state"])
        self.class_weight = _check_class_weight(get("class_weight"))

        self.shuffle = check_bool("shuffle", get("shuffle", True))
        self.warm_start = check_bool("warm_start", get("warm_start", False))
        self.early_stopping = check_bool("early_stopping", get("early_stopping", False))
        self.validation_fraction = check_fraction(
            "validation_fraction", get("validation_fraction", 0.1)
        )
        self.n_iter_no_change = check_count(
            "n_iter_no_change", get("n_iter_no_change", 5)
        )
        average = _check_bool_or_count("average", get("average", False))
        # The steps before averaging starts; None if it never does.
        self.average_after = None if average == 0 else 0 if average == 1 else average
        self.schedule = self._create_schedule(params, is_classifier)
        self.half_life = get("half_life")
        if self.half_life is not None:
            self.half_life = check_positive("half_life", self.half_life)
            if self.schedule is not None:
                raise ValueError(
                    f"half_life={self.half_life:g} needs learning_rate='auto' and a "
                    "loss other than 'perceptron'; omit it, or change those."
                )
        # The weights and groups, with strengths of 0; `check_targets` sets them.
        self.penalty = Penalty()
        self._penalty_arguments = params["penalty_weight"], params["penalty_groups"]
        if self.schedule is not None:
            check_uniform_penalty(
                params,
                "plain SGD",
                "pass learning_rate='auto' and a loss other than 'perceptron'",
            )
        if params["penalty_groups"] is not None and not self.penalty_ratios[1]:
            warnings.warn(
                f"{format_argument('penalty_groups', params['penalty_groups'])} has no "
                "effect without an l1 term; omit it, or pass penalty='l1', or "
                "'elasticnet' with l1_ratio above 0.",
                stacklevel=WARNING_STACKLEVEL - 1,
            )
        self.has_adaptive_rate = get("learning_rate") == "adaptive"
        # Whether `fit` divides l2 by the scale of each target.
        self.has_relative_l2 = (
            is_auto(alpha)
            and self.loss.is_homogeneous
            and self.schedule is None
            and self.penalty_ratios[0] > 0
        )

    def split_alpha(
        self, alpha: float, l1_ratio: float | None = None
    ) -> tuple[float, float]:
        """Return (l2, l1). `l1_ratio` replaces the estimator's own."""
        ratios = self.penalty_ratios if l1_ratio is None else (1 - l1_ratio, l1_ratio)
        return alpha * ratios[0], alpha * ratios[1]

    def create_penalty(self, alpha: float, l1_ratio: float | None = None) -> Penalty:
        l2, l1 = self.split_alpha(alpha, l1_ratio)
        return self.penalty._replace(l2=l2, l1=l1)

    def check_targets(self, targets: Targets, row_count: int) -> None:
        """Validate the parameters that depend on the classes."""
        if targets.classes is not None:
            check_class_count(len(targets.classes), row_count)
        targets.check_class_weight(self.class_weight, has_all_classes=True)
        check_memory_limit((targets.count_scores(self.loss), self.column_count))
        if any(argument is not None for argument in self._penalty_arguments):
            shape: tuple[int, ...] = (self.column_count,)
            axes: Axes = (self.feature_names,)
            if self.loss.is_multiclass and targets.classes is not None:
                shape = (len(targets.classes), *shape)
                axes = (targets.classes.tolist(), *axes)
            arguments = self._penalty_arguments
            self.penalty = self.penalty.apply_arguments(*arguments, shape, axes)

    def _create_schedule(
        self, params: Mapping[str, Any], is_classifier: bool
    ) -> ResumableSchedule | None:
        name, alpha = params.get("learning_rate", "auto"), self.alpha
        if str(name) in ("pa1", "pa2"):
            raise ValueError(
                f"learning_rate={name!r} is passive-aggressive, which minimises no "
                "objective; pass 'auto', whose partial_fit also adapts to each row."
            )
        check_option("learning_rate", name, LEARNING_RATES)
        default_power = CLASSIFIER_POWER_T if is_classifier else REGRESSOR_POWER_T
        # scikit-learn's default was 0 before 1.8, for schedules that do not use it.
        is_eta0_unused = name in ("auto", "optimal")
        eta0 = check_positive(
            "eta0", params.get("eta0", DEFAULT_ETA0), allow_zero=is_eta0_unused
        )
        power = params.get("power_t", default_power)
        power = check_positive("power_t", power, allow_zero=True)
        if name == "auto":
            if isinstance(self.loss, Perceptron):
                name, eta0 = "optimal" if alpha else "constant", eta0 or DEFAULT_ETA0
            is_eta0_valid = name == "constant" or eta0 in (0, DEFAULT_ETA0)
            if not is_eta0_valid or power != default_power:
                warnings.warn(
                    f"eta0={eta0:g} and power_t={power:g} are not both used with "
                    f"learning_rate='auto' and loss={params['loss']!r}; omit them, or "
                    "pass learning_rate='constant' or 'invscaling'.",
                    stacklevel=WARNING_STACKLEVEL,
                )
        if name == "auto":
            return None
        if name != "optimal":
            return ResumableSchedule(eta0, power=power if name == "invscaling" else 0.0)
        if not MIN_OPTIMAL_ALPHA <= alpha <= MAX_OPTIMAL_ALPHA:
            raise ValueError(
                f"alpha={alpha:g} is out of range for learning_rate='optimal'; pass "
                f"{MIN_OPTIMAL_ALPHA:g} to {MAX_OPTIMAL_ALPHA:g}, or another schedule."
            )
        # Bottou's rule, as in scikit-learn: the first step is alpha ** -0.25.
        return ResumableSchedule(1 / alpha, alpha**-0.75 - 1, 1.0)


def find_loss(estimator: Any) -> Loss | None:
    """Return the loss that `estimator.loss` names, or None if that is not valid."""
    loss = estimator.loss
    if isinstance(loss, str):
        return ESTIMATOR_LOSSES.get(loss)
    return loss if isinstance(loss, Loss) else None


def check_uniform_penalty(params: Mapping[str, Any], method: str, remedy: str) -> None:
    """Raise ValueError for the parameters that a first-order method cannot apply."""
    for name in "penalty_weight", "penalty_groups":
        if params[name] is not None:
            raise ValueError(
                f"{method} needs the same proximal step for every coefficient, but "
                f"{format_argument(name, params[name])}; {remedy}, or omit {name}."
            )


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _resolve_loss(params: Mapping[str, Any], is_classifier: bool) -> Loss:
    loss, names = (
        params["loss"],
        CLASSIFIER_LOSSES if is_classifier else REGRESSOR_LOSSES,
    )
    check_option("loss", loss.name if isinstance(loss, Loss) else loss, names)
    default = loss if isinstance(loss, Loss) else ESTIMATOR_LOSSES[loss]
    parameter_name = None if isinstance(loss, Loss) else default.estimator_parameter
    level = check_real("quantile", params.get("quantile", 0.5))
    if level != 0.5 and parameter_name != "quantile":
        warnings.warn(
            f"quantile={level!r} has no effect with loss={loss!r}; "
            "omit it, or pass loss='quantile'.",
            stacklevel=WARNING_STACKLEVEL,
        )
    if parameter_name is None:
        return default
    return Loss(loss, default.check_parameter(parameter_name, params[parameter_name]))


def _get_penalty_ratios(penalty: Any, l1_ratio: Any) -> tuple[float, float]:
    check_option("penalty", penalty, ("l2", "l1", "elasticnet", None))
    if l1_ratio is not None or penalty == "elasticnet":
        if l1_ratio is None or not 0 <= check_real("l1_ratio", l1_ratio) <= 1:
            raise ValueError(
                f"l1_ratio={l1_ratio!r} is out of range; pass a number from 0 to 1."
            )
        if penalty == "elasticnet":
            return 1 - float(l1_ratio), float(l1_ratio)
    return float(penalty == "l2"), float(penalty == "l1")


def _check_l1_ratios(penalty: Any, l1_ratio: Any) -> list[float]:
    ratios = as_finite_array("l1_ratio", l1_ratio)
    if ratios.ndim > 1 or not ratios.size or ratios.min() < 0 or ratios.max() > 1:
        raise ValueError(
            f"{format_argument('l1_ratio', l1_ratio)} is out of range; pass a number "
            "from 0 to 1, or a flat sequence of them."
        )
    if penalty != "elasticnet":
        raise ValueError(
            f"{format_argument('l1_ratio', l1_ratio)} has no effect with "
            f"penalty={penalty!r}; pass penalty='elasticnet'."
        )
    return [float(ratio) for ratio in ratios.flat]


def _check_bool_or_count(name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer | np.bool_) or value < 0:
        raise ValueError(
            f"{format_argument(name, value)} is out of range; "
            "pass a bool, or an integer of 0 or more."
        )
    return int(value)


def _resolve_seed(random_state: Any) -> int | None:
    if random_state is None:
        return None
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        return int(random_state)
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(8))
    raise ValueError(
        f"{format_argument('random_state', random_state)} is not a seed; pass None, "
        "an integer of 0 or more, a RandomState or a Generator."
    )


def _check_class_weight(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            label: check_positive(f"class_weight[{label!r}]", weight, allow_zero=True)
            for label, weight in value.items()
        }
    if value is None or (isinstance(value, str) and value == "balanced"):
        return value
    raise ValueError(
        f"{format_argument('class_weight', value)} is unknown; "
        "pass None, 'balanced' or a dict from class to weight."
    )
