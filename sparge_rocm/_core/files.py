"""Writing files so that a failure loses nothing. This module does not load torch."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

Data = bytes | memoryview


def write_files(contents: Mapping[Path, Data]) -> None:
    """Replace the files once all are written. Links are followed, and permissions are kept.

    What cannot be replaced, such as a pipe or a file in a read-only folder, is written in place.
    """
    drafts: dict[Path, Path] = {}
    try:
        for path, data in contents.items():
            if _is_replaceable(path):
                drafts[path] = _target(path).with_name(f".{uuid.uuid4().hex}.tmp")
                with blaming(path):
                    _write_draft(drafts[path], data, path)
        for path, data in contents.items():
            if path not in drafts:
                with blaming(path):
                    path.write_bytes(data)
        for path, draft in drafts.items():
            with blaming(path):
                draft.replace(_target(path))
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """The error of a failed write names no file, and that of a draft the wrong one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_replaceable(path: Path) -> bool:
    return not path.exists() or (path.is_file() and os.access(_target(path).parent, os.W_OK))


def _write_draft(draft: Path, data: Data, original: Path) -> None:
    with draft.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if original.exists():
        shutil.copymode(original, draft)
