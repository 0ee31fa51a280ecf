"""Run the baselines that have no build for this Python in a subprocess."""

import pickle
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from harness import TimedResult
from path_tasks import PathTask
from tasks import Task

WORKER_SCRIPT = Path(__file__).with_name("legacy_worker.py")
# adelie requires NumPy 1, which cannot read NumPy 2's arrays in protocol 5.
PICKLE_PROTOCOL = 4

# Fits one task at the given tolerance.
type Solver = Callable[[float], Any]


class LegacySolver(NamedTuple):
    """A package's solver in legacy_worker.py, and the Python that can import it."""

    python: Path | None
    package: str
    options: dict[str, Any]

    @contextmanager
    def start_worker(self, task: Task | PathTask) -> Iterator[Solver]:
        """Yield a Solver once the worker has the data. Exiting kills a running fit."""
        connection, worker_connection = Pipe()
        descriptor = worker_connection.fileno()
        command = [self.python, WORKER_SCRIPT, self.package, str(descriptor)]

        def fit_task(tol: float) -> TimedResult:
            connection.send(tol)
            return TimedResult(*connection.recv())

        with connection, subprocess.Popen(command, pass_fds=[descriptor]) as worker:
            worker_connection.close()
            try:
                options = task.objective_options | self.options
                problem = task.data.X, task.data.y, options
                connection.send_bytes(pickle.dumps(problem, PICKLE_PROTOCOL))
                connection.recv()
                yield fit_task
            finally:
                worker.kill()
