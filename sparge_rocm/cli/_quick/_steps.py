"""Steps that may crash or hang, and the report that outlives them."""

import enum
import logging
import logging.handlers
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from sparge_rocm._core.files import blaming
from sparge_rocm._core.isolation import run_isolated

_THREADS = 4  # of a step's reference, since several steps run at a time
_INDENT = " " * 9


class State(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "skipped"


class Result(NamedTuple):
    state: State
    summary: str
    details: Sequence[str] = ()
    value: Any = None  # for later steps


class Step(NamedTuple):
    name: str
    run: Callable[[], Result]
    skipped: str | None = None  # why it does not apply


class Report:
    """Each entry is in the file before the next step begins."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results: dict[str, Result] = {}
        self._lock = threading.Lock()

    def write(self, text: str, shown: bool = True) -> None:
        with self._lock:
            with blaming(self.path), self.path.open("a", encoding="utf-8") as file:
                print(text, file=file)
            if shown:
                tqdm.write(text)
                sys.stdout.flush()

    def take(self, step: Step) -> Result:
        if step.skipped:
            result = Result(State.SKIPPED, step.skipped)
        else:
            # If the machine goes down, this names the step.
            self.write(f"{'began':{len(_INDENT)}}{step.name}", shown=False)
            start = time.monotonic()
            try:
                result = step.run()
            except Exception as error:  # the other steps may still tell more
                summary, *details = str(error).splitlines() or [type(error).__name__]
                result = Result(State.FAILED, summary, details)
            seconds = time.monotonic() - start
            result = result._replace(summary=f"{result.summary} [step took {seconds:.0f} s]")
        self.results[step.name] = result
        heading = f"{result.state.value:{len(_INDENT)}}{step.name}: {result.summary}"
        self.write("\n".join([heading, *(_INDENT + line for line in result.details)]))
        return result

    def take_all(self, steps: Sequence[Step], at_a_time: int) -> None:
        pool = ThreadPoolExecutor(at_a_time)
        try:
            for future in [pool.submit(self.take, step) for step in steps]:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    @property
    def failed(self) -> list[str]:
        return [name for name, result in self.results.items() if result.state is State.FAILED]

    def tally(self) -> str:
        counts = Counter(result.state for result in self.results.values())
        return ", ".join(f"{counts[state]} {state.value.lower()}" for state in State)


def apart(function: Callable[[], Result], seconds: float, under: tuple[str, ...] = ()) -> Result:
    """In a process of its own. What the library logs there joins the details."""
    return run_isolated(partial(_with_notices, function), seconds, under)


def _with_notices(function: Callable[[], Result]) -> Result:
    torch.set_num_threads(min(torch.get_num_threads(), _THREADS))
    notices = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logging.getLogger("sparge_rocm").addHandler(notices)
    result = function()
    return result._replace(details=[*result.details, *(x.getMessage() for x in notices.buffer)])
