"""Convert stored state from each earlier format to the next one.

This is the only module that knows the names used by earlier formats. It imports
nothing from fastsgd, so renaming code elsewhere cannot change what it reads.
"""

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, Self

import numpy as np

type StoredState = dict[str, Any]
type Kind = Literal["value", "risk", "stream", "estimator"]

FORMAT_1_PRIVATE_CLASSES = {
    "fastsgd.estimators._model": ("Model",),
    "fastsgd.estimators._online": ("Learner", "Online"),
    "fastsgd.estimators._settings": ("Schedule", "Settings"),
}


class Format1Record(tuple[Any, ...]):
    """Receives the items or attributes of a private class that no longer exists."""

    def __new__(cls, *items: Any) -> Self:
        return super().__new__(cls, items)


def register_format_1_classes() -> None:
    """Let `pickle` resolve every private name of format 1.

    Call it after the estimators' modules are imported. A class that still has one of
    these names keeps it: `pickle` fills an instance without calling `__init__`, and
    the migration reads only its items or `__dict__`.
    """
    for module_name, class_names in FORMAT_1_PRIVATE_CLASSES.items():
        module = sys.modules.setdefault(module_name, ModuleType(module_name))
        for class_name in class_names:
            vars(module).setdefault(class_name, Format1Record)


def _migrate_format_1_stream(state: StoredState) -> StoredState:
    renamed_keys = {"names": "feature_names", "opening": "warmup"}
    state = {renamed_keys.get(key, key): value for key, value in state.items()}
    arguments = state.get("arguments")
    if isinstance(arguments, dict):
        step_size = arguments.get("step_size")
        if isinstance(step_size, Format1Record):
            # An estimator's stream is loaded before the estimator, which then sets
            # the schedule. Any constant step gives the same array layout.
            state["arguments"] = arguments | {"step_size": 1.0}
        if state.get("n_features") is None:
            return state
        if step_size is None:
            return _migrate_format_1_adaptive_stream(state)
        state["arrays"] = state["arrays"] | {"row_count": state["arrays"]["rows"]}
    return state


def _migrate_format_1_adaptive_stream(state: StoredState) -> StoredState:
    """Return a stream that starts at the stored model, and inherits its rows."""
    arguments, arrays = SimpleNamespace(**state["arguments"]), state["arrays"]
    if state["warmup"]:
        arrays = _replay_format_1_warmup(arguments, state["n_features"], arrays)
    x, intercept = _read_format_1_model(arguments, SimpleNamespace(**arrays))
    if not arguments.n_classes:
        x, intercept = x[0], intercept[0]
    counters = "rows", "ignored", "mean_weight", "loss_sum", "scored_weight"
    migrated = {name: np.array(arrays[name]) for name in counters} | {
        "row_count": np.array(arrays["rows"]),
        "inherited_rows": np.array(arrays["rows"]),
        "inherited_mean_weight": np.array(arrays["mean_weight"]),
        "calibrated_rows": np.array(0),
        "indices": np.empty(0, np.int64),
        "indptr": np.zeros(1, np.int64),
        "x0_columns": np.arange(x.shape[-1]),
        "x0": x,
    }
    migrated |= {name: np.empty(0) for name in ("values", "targets", "weights")}
    if arrays["rows"] or "intercept0" in state["arrays"]:
        migrated["intercept0"] = np.array(intercept)
    return state | {"warmup": True, "arrays": migrated}


# Format 1 stored no model for an adaptive stream, only the state of its update rule, or
# its first 31 rows. The functions below compute the model as that release did, so their
# constants are part of the format.


def _get_set_name(constraint: Any) -> str | None:
    """Return None without a constraint, and "custom" for a user's class."""
    names = [base.__name__ for base in type(constraint).__mro__]
    known = [name for name in names if name in ("Box", "Ball", "L1Ball", "Simplex")]
    if constraint is None:
        return None
    return known[0] if known and "ConvexSet" in names else "custom"


def _soft_threshold(values: Any, threshold: Any) -> Any:
    return values - np.clip(values, -threshold, threshold)


def _apply_format_1_prox(arguments: Any, w: Any, step: Any) -> Any:
    name, step = _get_set_name(arguments.constraint), np.minimum(step, 1e308)
    l1 = 0.0 if name == "Simplex" else arguments.l1
    w = _soft_threshold(w, step * l1) / (1 + step * arguments.l2)
    box = arguments.constraint
    return np.clip(w, box.lower, box.upper) if name == "Box" else w


def _compute_format_1_rates(s: Any, spread: float, unit: Any, pace: Any) -> Any:
    sizes = np.abs(s.coefficients).max(axis=0)
    return (s.growth * sizes + 0.6 * spread * unit) * (unit * pace)


def _compute_pending_steps(s: Any, spread: float, rates: Any) -> Any:
    is_pending = (s.clock > s.paid_clock) & (spread > 1e-300)
    return np.where(is_pending, (s.clock - s.paid_clock) / spread * rates, 0.0)


@np.errstate(all="ignore")
def _read_format_1_model(arguments: Any, s: Any) -> tuple[Any, Any]:
    """Return (k, d) coefficients and k intercepts from the arrays `s`."""
    x, intercept, step = s.coefficients, s.intercept, 0.0
    if _get_set_name(arguments.constraint) in (None, "Box"):
        is_real = arguments.loss.targets == "real"
        spread = np.maximum(s.deviation, s.residual) if is_real else 1.0
        unit, pace = np.where(s.unit > 0, [s.unit, s.pace], 1.0)
        rates = _compute_format_1_rates(s, spread, unit, pace)
        step = _compute_pending_steps(s, spread, rates)
        x = _apply_format_1_prox(arguments, x, step)
    if arguments.average is not None and s.total_weight > 0:
        x = x + (s.paid_weight * (s.coefficients - x) + s.lags) / s.total_weight
        intercept = intercept + s.intercept_lag / s.total_weight
    return x, intercept - x @ s.center


def _measure_format_1_columns(block: Any, is_centered: Any) -> tuple[Any, Any, Any]:
    """Return the centres, the largest distances from them, and the sums of squares."""
    n = len(block)
    median = np.sort(block, axis=0)[(n - 1) // 2]
    sizes = np.abs(block - median)
    count = np.count_nonzero(sizes, axis=0)
    typical = np.sort(sizes, axis=0)[n - 1 - count // 2, np.arange(len(count))]
    is_inlier = sizes <= 64 * np.where((count == 1) & (n > 2), 0.0, typical)
    mean = median + (block - median).mean(axis=0, where=is_inlier)
    center = np.where(is_centered, mean, 0.0)
    distances = np.where(is_inlier, np.abs(block - center), 0.0)
    peak = distances.max(axis=0)
    return center, peak, np.square(distances / peak).sum(axis=0)


@np.errstate(all="ignore")
def _replay_format_1_warmup(arguments: Any, dim: int, rows: StoredState) -> StoredState:
    """Return the arrays that the update rule derived from the buffered rows."""
    k, y, loss = arguments.n_classes or 1, rows["targets"], arguments.loss
    x0 = rows.get("x0", np.zeros((k, dim) if k > 1 else dim))
    if arguments.constraint is not None:
        x0 = np.array(arguments.constraint.project(x0))
    scalars = "steps total_weight clock deviation residual slope_square mean_weight"
    scalars += " target_center target_peak target_strikes loss_sum scored_weight"
    vectors = "center unit pace count growth strikes paid_clock paid_weight"
    s = SimpleNamespace(
        **dict.fromkeys(scalars.split(), np.float64(0)),
        **{name: np.zeros(dim) for name in vectors.split()},
        coefficients=x0.reshape(k, dim).copy(),
        lags=np.zeros((k, dim)),
        intercept=np.zeros(k),
        intercept_lag=np.zeros(k),
        start_size=np.abs(x0.reshape(k, dim)).max(axis=0),
        rows=len(y),
        ignored=0,
    )
    columns, positions = np.unique(rows["indices"], return_inverse=True)
    block = np.zeros((len(y), len(columns)))
    block[np.arange(len(y)).repeat(np.diff(rows["indptr"])), positions] = rows["values"]
    if len(y):
        is_common = 2 * np.count_nonzero(block, axis=0) > len(y)
        s.center[columns], peak, squares = _measure_format_1_columns(
            block, is_common & arguments.fit_intercept
        )
        known = columns[peak > 0]
        s.unit[known], s.pace[known] = 1 / peak[peak > 0], squares[peak > 0] ** -0.5
        s.count[known], s.growth[known] = 2.0, 0.75
    if len(y) and not loss.has_class_labels:
        (s.target_center,), (s.target_peak,), _ = _measure_format_1_columns(
            y[:, None], arguments.fit_intercept
        )
        s.intercept += s.target_center
        if loss.targets == "count":
            s.target_peak = max(s.target_peak, 1.0)
            s.intercept[0] = arguments.fit_intercept * np.log(
                s.target_center or 0.5 / len(y)
            )
    if "intercept0" in rows:
        s.intercept = rows["intercept0"] + s.coefficients @ s.center
    for index, weight in enumerate(rows["weights"]):
        s.mean_weight += (weight - s.mean_weight) / (index + 1)
        x = -s.center
        x[columns] += block[index]
        if _screen_format_1_row(s, x, None if loss.has_class_labels else y[index]):
            _take_format_1_step(arguments, s, x, y[index], weight / s.mean_weight)
        else:
            s.ignored += 1
    return vars(s)


def _screen_format_1_row(s: Any, x: Any, y: float | None) -> bool:
    """Apply the outlier rules to `s` and `x`; return whether the row was learned."""
    if y is not None and (size := abs(y - s.target_center)) > (peak := s.target_peak):
        if peak and size > 16 * 4**s.target_strikes * peak:
            s.target_strikes += 1
            return False
        s.target_peak, s.target_strikes = size, 0
        if not peak:
            return False
    sizes, limits = np.abs(x), 4.0**s.strikes
    ratios = sizes * s.unit
    is_outlier = ratios > 16 * limits
    s.strikes = np.where(ratios > 1, (s.strikes + 1) * is_outlier, s.strikes)
    if np.any(ratios > 1000 * limits):
        return False
    is_first = (sizes > 0) & ((s.count == 0) | ((s.count == 1) & (ratios < 1e-4)))
    x[is_outlier] = 0.0
    is_record = (ratios > 1) & ~is_outlier
    age = 1 + (s.count / 32) ** 2
    shrinkage = np.where(is_record & (s.start_size == 0), age / (age + ratios - 1), 1)
    s.coefficients, s.lags = s.coefficients * shrinkage, s.lags * shrinkage
    s.unit = np.where(is_first | is_record, 1 / sizes, s.unit)
    s.pace = np.where(is_record, np.minimum(1, s.pace * ratios), s.pace)
    s.pace[is_first], s.growth[is_first] = 1.0, 0.75
    return True


def _compute_format_1_derivatives(loss: Any, z: Any, y: float) -> tuple[Any, float]:
    """Return the loss's derivatives, and the limit on the change of the score."""
    if loss.targets == "class":
        terms = np.exp(z - z.max())
        derivatives = terms / terms.sum() - (np.arange(len(z)) == y)
        return derivatives, 0.5 * (1 + z.max() - z[int(y)])
    if loss.targets == "count":
        derivatives = np.exp(z) - y
        return derivatives, np.nan_to_num(abs(derivatives) / (derivatives / 2 + y))[0]
    p, r, sign = loss.parameter, z - y, 1.0 if y > 0 else -1.0
    margin = sign * z
    derivatives = {
        "squared_error": r,
        "huber": np.clip(r, -p, p),
        "absolute_error": np.sign(r),
        "quantile": (1 - p) * (r > 0) - p * (r < 0),
        "epsilon_insensitive": np.sign(_soft_threshold(r, p)),
        "squared_epsilon_insensitive": 2 * _soft_threshold(r, p),
        "log_loss": -sign / (1 + np.exp(margin)),
        "hinge": -sign * (margin <= 1 - p),
        "squared_hinge": -2 * sign * np.maximum(0, 1 - margin),
        "modified_huber": -2 * sign * np.clip(1 - margin, 0, 2),
    }[loss.name]
    if loss.targets == "real":
        return derivatives, abs(r[0])
    return derivatives, 1 + max(-margin[0], 0.0 if loss.name == "log_loss" else -1.0)


def _take_format_1_step(arguments: Any, s: Any, x: Any, y: Any, weight: float) -> None:
    loss, set_name = arguments.loss, _get_set_name(arguments.constraint)
    is_projected, t, spread = set_name not in (None, "Box"), s.steps + 1, 1.0
    is_linear = loss.name == "huber" or (
        loss.curvature is None and loss.name != "poisson"
    )
    rate, typical = 2 / (t + 1), np.sqrt(s.slope_square)
    if loss.targets == "real":
        s.deviation += rate * (abs(y - s.target_center) - s.deviation)
        spread = max(s.deviation, s.residual)
        if s.residual > 0 and is_linear:
            typical *= spread / s.residual
        elif s.residual > 0:
            typical = min(typical, 2 * s.residual)
    s.total_weight += t ** {"auto": 2, "weighted": 1}.get(arguments.average, 0)

    def move_to(w: Any, average_weight: Any) -> None:
        s.lags, s.coefficients = s.lags + average_weight * (s.coefficients - w), w

    rates = _compute_format_1_rates(s, spread, s.unit, s.pace)
    direction, squares = rates * x, np.square(x * s.unit * s.pace)
    s.count, s.pace = (
        s.count + (x != 0),
        s.pace * (1 + squares * (0.2071 * squares - 0.5)),
    )
    has_penalty = arguments.l1 or arguments.l2
    if is_projected:
        positive = rates[rates > 0] if rates.any() else np.ones(1)
        rates = np.where(rates > 0, rates, positive.max())
        if set_name == "custom":
            rates, direction = np.full_like(x, positive.min()), positive.min() * x
    elif has_penalty:
        step = _compute_pending_steps(s, spread, rates)
        w = _apply_format_1_prox(arguments, s.coefficients, step)
        move_to(np.where(x != 0, w, s.coefficients), s.paid_weight)
        s.paid_clock[x != 0], s.paid_weight[x != 0] = s.clock, s.total_weight
    intercept_rate = arguments.fit_intercept * spread / np.sqrt(t)
    derivatives, limit = _compute_format_1_derivatives(
        loss, s.coefficients @ x + s.intercept, y
    )
    max_derivative = 16 * (s.target_center + s.target_peak)
    if loss.targets == "count" and derivatives[0] > max_derivative:
        limit = max(1.0, np.log((derivatives[0] + y) / max_derivative))
        derivatives[0] = max_derivative
    slope = weight * abs(derivatives[int(y) if arguments.n_classes else 0])
    change = (direction @ x + intercept_rate) * slope / limit if slope else 0.0
    size = 1 / (max(typical, change) if is_linear else typical + change)
    size = size if np.isfinite(size * max(slope, spread)) else 0.0
    steps = -size * weight * derivatives
    w = s.coefficients + np.outer(steps, direction)
    if is_projected:
        w = _apply_format_1_prox(arguments, w, size * rates)
        metric = rates / (1 + size * rates * arguments.l2)
        w = _project_in_metric(arguments.constraint, w, metric)
    elif not has_penalty:
        w = _apply_format_1_prox(arguments, w, 0.0)
    move_to(w, s.total_weight)
    s.intercept = s.intercept + intercept_rate * steps
    s.intercept_lag -= s.total_weight * intercept_rate * steps
    s.steps, s.clock = t, s.clock + size * spread
    s.slope_square += rate * (slope**2 - s.slope_square)
    s.residual += rate * (limit - s.residual)


def _project_in_metric(constraint: Any, w: Any, inverse_metric: Any) -> Any:
    """Project (k, d) coefficients, by bisection on the Lagrange multiplier."""
    name = _get_set_name(constraint)
    if name == "custom":
        return np.atleast_2d(constraint.project(w if len(w) > 1 else w[0]))

    def compute_point(multiplier: float) -> tuple[Any, bool]:
        step = multiplier * inverse_metric
        if name == "Simplex":
            point = np.clip(w - step, constraint.lower, constraint.upper)
            return point, point.sum() > constraint.total
        if name == "L1Ball":
            point = _soft_threshold(w, step)
            return point, np.abs(point).sum() > constraint.radius
        center = 0.0 if constraint.center is None else constraint.center
        offset = (w - center) / (1 + step)
        return center + offset, np.linalg.norm(offset) > constraint.radius

    # The multiplier is 1e-100·sinh(position), which spans 1e±100 with either sign.
    low, high = -460.0 if name == "Simplex" else 0.0, 460.0
    for _ in range(64):
        middle = (low + high) / 2
        point, is_too_small = compute_point(1e-100 * np.sinh(middle))
        low, high = (middle, high) if is_too_small else (low, middle)
    return point


def _migrate_format_1_estimator(state: StoredState) -> StoredState:
    attributes = dict(state)
    if "learning_rate" in attributes:  # The CV estimators have no partial_fit.
        attributes["half_life"] = None
    if "alpha_" in attributes:
        attributes["coef_path_"] = None  # The fits of the folds were not stored.
    online = attributes.pop("_online", None)
    cached_model = attributes.pop("_shown", None)
    streamed_with = attributes.pop("_streamed_with", None)
    bounds = attributes.pop("_streamed_bounds", None)
    migrated = {
        "attributes": attributes,
        "fit_row_count": attributes.pop("_support", 0),
        "fit_mean_weight": attributes.pop("_mean_weight", 1.0),
        "partial_fit": None,
    }
    if online is not None:
        getter, values = streamed_with
        _, parameter_names = getter.__reduce__()
        migrated["partial_fit"] = {
            "parameters": dict(zip(parameter_names, values, strict=True)),
            "bounds": bounds,
            "cached_model": None if cached_model is None else tuple(cached_model),
            **_migrate_format_1_online(vars(online)),
        }
    return migrated


def _migrate_format_1_online(online: StoredState) -> StoredState:
    return {
        "n_features": online["dim"],
        "classes": online["classes"],
        "class_indices": online["slots"],
        "options": _migrate_format_1_settings(online["settings"].__dict__),
        "learners": [
            _migrate_format_1_learner(vars(learner)) for learner in online["learners"]
        ],
    }


def _migrate_format_1_settings(settings: StoredState) -> StoredState:
    unchanged_keys = (
        "loss",
        "constraint",
        "fit_intercept",
        "average_after",
        "shuffle",
        "seed",
        "class_weight",
    )
    schedule = settings["schedule"]
    l2_ratio, l1_ratio = settings["_shares"]
    return {key: settings[key] for key in unchanged_keys} | {
        "half_life": None,
        "l2": settings["alpha"] * l2_ratio,
        "l1": settings["alpha"] * l1_ratio,
        "schedule": None
        if schedule is None
        else (schedule.scale, schedule.offset, schedule.power),
    }


def _migrate_format_1_learner(learner: StoredState) -> StoredState:
    stream, prior_weight = learner["stream"].__getstate__(), learner["prior_weight"]
    if stream["arguments"]["step_size"] is None and stream["arrays"]["rows"]:
        # An adaptive stream's rows counted by their sample weights against the prior's.
        prior_weight *= learner["earlier_mean"] / stream["arrays"]["mean_weight"].item()
    return {
        "stream": stream,
        "prior": learner["prior"],
        "prior_weight": prior_weight,
        "earlier_steps": learner["earlier_steps"],
        "earlier_mean_weight": learner["earlier_mean"],
        "inherited_steps": learner["inherited"],
        "average_start": learner["average_at"],
    }


# MIGRATIONS[n][kind] converts format n to n + 1. A kind without an entry is unchanged.
# A format 1 EmpiricalRisk is a call of its public constructor, and has no state.
MIGRATIONS: dict[int, dict[Kind, Callable[[StoredState], StoredState]]] = {
    1: {"stream": _migrate_format_1_stream, "estimator": _migrate_format_1_estimator},
}
