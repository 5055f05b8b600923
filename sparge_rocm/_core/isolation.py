"""Call a function in a process of its own, since a GPU's memory fault aborts its process.

`multiprocessing` would run the user's script again, and is refused in a daemonic worker.
"""

import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")

_CHILD = """
import os, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
try:
    outcome = pickle.load(sys.stdin.buffer)(), None
except Exception as error:
    outcome = None, (type(error).__name__, str(error))
with open(sys.argv[1], "wb") as file:
    pickle.dump(outcome, file)
"""
# It skips the runtime's shutdown, which may hang after a fault. A profiler writes its files then.
_ABRUPT_END = "os._exit(0)"


class ChildError(RuntimeError):
    """The function raised, or its process crashed or hung."""

    def __init__(self, message: str, raised: str | None = None) -> None:
        super().__init__(message)
        self.raised = raised  # the name of the exception's type


def run_isolated(
    function: Callable[[], _Result], timeout_seconds: float, under: tuple[str, ...] = ()
) -> _Result:
    """The function and its result must pickle. `under` is a command that runs the interpreter."""
    with tempfile.TemporaryDirectory(prefix="sparge_rocm-") as directory:
        path = Path(directory, "outcome")
        try:
            child = subprocess.run(
                [*under, sys.executable, "-c", _CHILD + ("" if under else _ABRUPT_END), path],
                input=pickle.dumps(sys.path) + pickle.dumps(function),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=timeout_seconds,
            )
        except subprocess.TimeoutExpired:
            raise ChildError(f"its process did not finish in {timeout_seconds:g} s") from None
        if not path.exists():
            raise ChildError(_describe_end(child))
        result, error = pickle.loads(path.read_bytes())
    if error is not None:
        raise ChildError(": ".join(error), error[0])
    return result


def _describe_end(child: subprocess.CompletedProcess[bytes]) -> str:
    status = child.returncode
    end = signal.strsignal(-status) if status < 0 else f"status {status}"
    last_lines = child.stdout.decode(errors="replace").strip().splitlines()[-2:]
    return " ".join([f"its process ended ({end}).", *last_lines])
