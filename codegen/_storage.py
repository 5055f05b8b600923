"""Where files are kept, and how they get there without ever being seen half-written."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

CACHE_VARIABLE = "SPARGE_ROCM_CACHE_DIR"
TOOLCHAIN_VARIABLE = "SPARGE_ROCM_TOOLCHAIN_DIR"

_STAGING_PREFIX = ".staging-"
_ABANDONED_AFTER_SECONDS = 24 * 3600


def path_from_environment(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser().absolute() if value else None


def cache_dir() -> Path:
    user_caches = path_from_environment("XDG_CACHE_HOME") or Path(os.path.expanduser("~/.cache"))
    return path_from_environment(CACHE_VARIABLE) or user_caches.absolute() / "sparge_rocm"


def toolchain_dir() -> Path:
    return path_from_environment(TOOLCHAIN_VARIABLE) or cache_dir() / "toolchain"


@contextlib.contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """A private directory inside `parent`, so that renaming out of it is atomic."""
    parent.mkdir(parents=True, exist_ok=True)
    _sweep(parent)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as directory:
        yield Path(directory)


def write_atomically(path: Path, data: bytes) -> None:
    with staging(path.parent) as directory:
        (directory / path.name).write_bytes(data)
        (directory / path.name).replace(path)


def _sweep(parent: Path) -> None:
    """Remove what killed processes left behind."""
    for directory in parent.glob(f"{_STAGING_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - directory.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(directory)
