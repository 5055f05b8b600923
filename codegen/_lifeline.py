"""Run a compiler so that it and its children die with this process, even under SIGKILL."""

import os
import subprocess
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path

# The shell's standard input is the lifeline. When that ends, the process group is killed.
_GUARD = """
exec 3<&0
{ read _ <&3; kill -KILL 0; } >/dev/null 2>&1 &
"$@" <input 3<&-
status=$?
kill $!
exit $status
"""


class Lifeline:
    """A pipe that only this process holds open."""

    def __init__(self) -> None:
        reading, writing = os.pipe()
        self.reading, self._writing = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")

    def cut(self) -> None:
        """Kills the programs that run on it, and any that start later."""
        self._writing.close()

    def __del__(self) -> None:
        self.cut()
        self.reading.close()


shared: ContextVar[Lifeline | None] = ContextVar("lifeline", default=None)
"""That of a pool's threads, so that an interrupt need not wait for their compilers."""


def run(arguments: Sequence[str], directory: Path, text: str) -> subprocess.CompletedProcess[str]:
    """With `text` as the standard input, and the standard error in `stdout`."""
    (directory / "input").write_text(text, encoding="utf-8")
    lifeline = shared.get() or Lifeline()
    try:
        return subprocess.run(
            ["/bin/sh", "-c", _GUARD, "sh", *arguments],
            cwd=directory,
            stdin=lifeline.reading,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except KeyboardInterrupt:
        lifeline.cut()
        raise
