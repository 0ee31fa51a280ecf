"""Run a method in short calls, with callbacks, history and progress between them."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from threading import Event
from typing import Any, Protocol

import numpy as np

from fastsgd._util.validation import MAX_COUNT, check_bool, check_count, format_argument
from fastsgd.result import Result

type Callback = Callable[[Result], Any]

# Evenly spaced checkpoints keep a long run responsive, at one data pass each.
DEFAULT_CHECKPOINT_COUNT = 20


class Run(Protocol):
    """A method in progress. Its result does not depend on the calls to `advance`."""

    @property
    def steps(self) -> int:
        """The steps taken so far."""

    @property
    def finished(self) -> bool:
        """Whether the method has met its own stopping rule."""

    def advance(self, until: int) -> None:
        """Step towards `until`. Return promptly: Ctrl-C is handled between calls."""

    def get_result(self) -> Result:
        """Return the current Result, without changing the run."""


@dataclass(frozen=True)
class CancellationCheck:
    """A callback that reads no Result, so a path may still solve its points early."""

    cancel: Event

    def __call__(self, result: Result) -> None:
        if self.cancel.is_set():
            raise CancelledError


class Observers:
    """The history, the callback and the progress bar of one run."""

    def __init__(
        self,
        history: bool,
        callback: Callback | None,
        progress: bool,
        every: int | None,
    ) -> None:
        if not (callback is None or callable(callback)):
            raise TypeError(
                f"{format_argument('callback', callback)} is not callable; "
                "pass a function that takes a Result."
            )
        self.callback = callback
        self.keeps_history = check_bool("history", history)
        self.progress = check_bool("progress", progress)
        self.every = None if every is None else check_count("every", every)
        self._records: list[tuple[float | None, ...]] = []

    def get_next_checkpoint(self, completed_steps: int, steps: int) -> int:
        if not (self.keeps_history or self.callback is not None):
            return steps
        if self.every:
            return min(steps, (completed_steps // self.every + 1) * self.every)
        # The powers of two are for plots on a log axis.
        stride = -(-steps // DEFAULT_CHECKPOINT_COUNT)
        return min(
            steps,
            1 << completed_steps.bit_length(),
            (completed_steps // stride + 1) * stride,
        )

    def notify_checkpoint(self, result: Result) -> bool:
        """Record a checkpoint, and return whether the callback stops the run."""
        if self.keeps_history:
            record = result.steps, result.objective, result.gap, result.bound
            self._records.append(record)
        response = None if self.callback is None else self.callback(result)
        return isinstance(response, bool | np.bool_) and bool(response)

    def attach_history(self, result: Result) -> Result:
        if not self.keeps_history:
            return result
        steps, objective, gap, bound = zip(*self._records, strict=True)
        history = {
            "steps": np.array(steps, np.int64),
            "objective": np.array(objective, np.float64),
            "gap": np.array(gap, np.float64),
        }
        return replace(
            result, history=history, bound_history=np.array(bound, np.float64)
        )


def run_to_completion(run: Run, steps: int, observers: Observers) -> Result:
    progress_bar = None
    if observers.progress:
        progress_bar = _create_progress_bar(
            steps if steps < MAX_COUNT else None, "step"
        )
    try:
        while True:
            checkpoint = observers.get_next_checkpoint(run.steps, steps)
            while run.steps < checkpoint and not run.finished:
                run.advance(checkpoint)
                if progress_bar is not None:
                    progress_bar.update(run.steps - progress_bar.n)
            result = run.get_result()
            if (
                observers.notify_checkpoint(result)
                or checkpoint == steps
                or run.finished
            ):
                return observers.attach_history(result)
    finally:
        if progress_bar is not None:
            progress_bar.close()


def track_progress[T](items: Sequence[T], unit: str, progress: bool) -> Iterator[T]:
    """Yield the items, under a progress bar if `progress`."""
    if not check_bool("progress", progress):
        yield from items
        return
    with _create_progress_bar(len(items), unit) as progress_bar:
        for item in items:
            yield item
            progress_bar.update()


def _create_progress_bar(total: int | None, unit: str) -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError(
            "progress=True needs tqdm; run `pip install tqdm`."
        ) from error
    return tqdm(total=total, unit=unit, unit_scale=unit == "step")
