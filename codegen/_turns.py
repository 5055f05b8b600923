"""Let one thread of one process do a piece of work, while the others wait for its result.

Nothing depends on these locks: all results are published by an atomic rename. The kernel drops a
lock when its holder dies, and a forked child does not inherit it. Where the file system has no
locks, or a holder is stopped for too long, each does the work for itself.
"""

import contextlib
import fcntl
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

_POLL_SECONDS = 0.05
_logger = logging.getLogger("sparge_rocm")

# A file's lock belongs to the whole process.
_thread_locks: weakref.WeakValueDictionary[tuple[int, Path], "threading.RLock"]
_thread_locks = weakref.WeakValueDictionary()
_registering = threading.Lock()


@contextlib.contextmanager
def taking_turns(result: Path, patience_seconds: float) -> Iterator[None]:
    """Within this block, look for `result` again before making it."""
    with _registering:
        thread_lock = _thread_locks.setdefault((os.getpid(), result), threading.RLock())
    path = result.with_name(f".lock-{result.name}")
    with thread_lock, contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(path.open("ab"))
            if _lock(file.fileno(), patience_seconds):
                held.callback(_remove, path)
            else:
                _logger.warning("Another process is stuck on %s; not waiting for it", result.name)
        yield


def _lock(descriptor: int, patience_seconds: float) -> bool:
    deadline = time.monotonic() + patience_seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(_POLL_SECONDS)
    return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
