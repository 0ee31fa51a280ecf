"""Plots of convergence and of regularisation paths, which need the `plot` extra."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastsgd._util.validation import (
    as_finite_array,
    check_finite,
    check_real,
    format_argument,
)
from fastsgd.result import Result

__all__ = ["plot", "plot_path"]

# Matplotlib's default cycle has this many colours, so more labels would be ambiguous.
MAX_LEGEND_ENTRIES = 10


def plot(
    *results: Result,
    optimum: float | None = None,
    labels: Sequence[str] | None = None,
    ax: Any = None,
) -> Any:
    """Draw convergence on log axes, with each run's bound and gap beside it.

    Parameters
    ----------
    *results : Result
        Runs made with `history=True`.
    optimum : float, optional
        F*, to draw the excess F - F*, to which a bound applies. Without it, the
        objective itself is drawn.
    labels : sequence of str, optional
        One for each run.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    _check_results(results)
    if optimum is not None:
        optimum = check_real("optimum", optimum)
        check_finite("optimum", np.array(optimum))
    if labels is None:
        has_several = len(results) > 1
        labels = [f"run {i + 1}" if has_several else "" for i in range(len(results))]
    labels = [labels] if isinstance(labels, str) else labels
    if len(labels) != len(results):
        raise ValueError(
            f"labels has {len(labels)} entries; pass one for each of the "
            f"{len(results)} results."
        )
    if ax is None:
        ax = _create_axes()
    quantity = "objective" if optimum is None else "excess"
    for result, label in zip(results, labels, strict=True):
        history, color = result.history, None
        for name, values, style in (
            (quantity, history["objective"] - (optimum or 0.0), "-"),
            ("bound", result.bound_history, "--"),
            ("gap", history["gap"], ":"),
        ):
            if np.isfinite(values).any():
                text = f"{label}: {name}" if label else name
                (line,) = ax.plot(history["steps"], values, style, c=color, label=text)
                color = line.get_color()
    ax.set(xscale="log", xlabel="steps", ylabel="F" if optimum is None else "F − F*")
    # An Oracle's values may be negative, which a log axis would silently drop.
    has_negative_values = optimum is None and any(
        (r.history["objective"] < 0).any() for r in results
    )
    if not has_negative_values and any(
        (line.get_ydata() > np.zeros(1)).any() for line in ax.lines
    ):
        ax.set_yscale("log", nonpositive="mask")
    ax.legend()
    return ax


def plot_path(
    results: Sequence[Result],
    penalties: ArrayLike,
    *,
    labels: Sequence[Any] | None = None,
    ax: Any = None,
) -> Any:
    """Draw each coefficient against the penalty, which decreases to the right.

    Coefficients that are 0 on the whole path are omitted. The legend names the first
    ten to become non-zero, or among equals, those that reach the largest magnitude.

    Parameters
    ----------
    results : sequence of Result
        What `path` returns.
    penalties : array-like
        The l1 or l2 of each result, in any order.
    labels : sequence, optional
        A name for each column of X, such as a data frame's `columns`.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, on a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    shape = _check_path_results(results)
    strengths = as_finite_array("penalties", penalties)
    if strengths.shape != (len(results),) or strengths.min() < 0:
        raise ValueError(
            f"{format_argument('penalties', penalties)} does not match results; pass "
            f"the l1 or l2, at least 0, of each of the {len(results)} results."
        )
    names = list(range(shape[-1]) if labels is None else labels)
    if len(names) != shape[-1]:
        raise ValueError(
            f"labels has {len(names)} entries; pass one for each of the {shape[-1]} "
            "columns."
        )
    order = np.argsort(-strengths, kind="stable")
    support = np.unique(np.concatenate([np.flatnonzero(r.x) for r in results]))
    curves = np.array([results[i].x.ravel()[support] for i in order]).T
    ranking = np.lexsort((-np.abs(curves).max(axis=1), (curves != 0).argmax(axis=1)))

    if ax is None:
        ax = _create_axes()
    lines = ax.plot(strengths[order], curves[ranking[:MAX_LEGEND_ENTRIES]].T)
    for line, index in zip(lines, support[ranking], strict=False):
        class_index, column = divmod(index, shape[-1])
        name = f"column {column}" if labels is None else str(names[column])
        line.set_label(f"{name}, class {class_index}" if len(shape) > 1 else name)
    other_curves = curves[ranking[MAX_LEGEND_ENTRIES:]].T
    ax.plot(strengths[order], other_curves, c="0.75", linewidth=0.75, zorder=1)
    if strengths.all():
        ax.set_xscale("log")
    elif strengths.any():  # A log axis would drop the unpenalised fit.
        ax.set_xscale("symlog", linthresh=strengths[strengths > 0].min())
    ax.set(xlabel="penalty", ylabel="coefficient")
    ax.xaxis.set_inverted(True)
    if lines:
        ax.legend(handles=lines, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _check_path_results(results: Sequence[Result]) -> tuple[int, ...]:
    """Return the shape of their coefficients."""
    if not (
        isinstance(results, Sequence) and all(isinstance(r, Result) for r in results)
    ):
        raise TypeError(
            f"{format_argument('results', results)} is not a sequence of Results; pass "
            "what path returns."
        )
    shapes = {result.x.shape for result in results}
    if len(shapes) != 1:
        raise ValueError(
            f"results has coefficients of the shapes {sorted(shapes)}; pass one or "
            "more results of the same risk."
        )
    return shapes.pop()


def _check_results(results: tuple[Result, ...]) -> None:
    for result in results or [None]:
        if not isinstance(result, Result):
            raise TypeError(
                f"{format_argument('result', result)} is not a Result; pass what a "
                "method returns, and other arguments by keyword."
            )
        curves = result.history["objective"], result.history["gap"]
        if not np.isfinite(np.concatenate([*curves, result.bound_history])).any():
            raise ValueError(
                "result has no history to draw; run with history=True, and give an "
                "Oracle its value function."
            )


def _create_axes() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plotting needs Matplotlib; run `pip install matplotlib`."
        ) from error
    return pyplot.subplots(layout="constrained")[1]
