"""What a command may write to, checked before long work, and what it says on the side."""

import os
import stat
import sys
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

from tqdm import tqdm

from sparge_rocm._core.files import write_files

_STANDARD_OUTPUT = 1


def check(outputs: Iterable[tuple[str, Path | None]], inputs: Iterable[Path] = ()) -> None:
    """Each (option, path) must be writable, and be a file that nothing else reads or writes."""
    taken = {_identity(path): f"the input {path}" for path in inputs}
    taken[_identity(_STANDARD_OUTPUT)] = "the standard output"
    for option, path in outputs:
        if path is None:
            continue
        _require_writable(option, path)
        identity = _identity(path) if path.exists() else os.path.realpath(path)
        if identity is not None and identity in taken:
            raise ValueError(
                f"{option} {path} is the same file as {taken[identity]}, which it would "
                "overwrite; choose another name"
            )
        taken[identity] = f"{option} {path}"


def write_folder(option: str, folder: Path, contents: Mapping[str, bytes]) -> None:
    files = {folder / name: data for name, data in contents.items()}
    check((option, path) for path in files)
    write_files(files)


def warn(message: str) -> None:
    tqdm.write(f"sparge-rocm: warning: {message}", sys.stderr)


def _require_writable(option: str, path: Path) -> None:
    folder = path.parent if path.exists() else Path(os.path.realpath(path)).parent
    if path.is_dir():
        problem = "it is a directory"
    elif not (path.parent.is_dir() and folder.is_dir()):
        problem = f"there is no directory {folder if path.is_symlink() else path.parent}"
    elif not os.access(path if path.exists() else folder, os.W_OK):
        problem = "it is read-only"
    else:
        return
    raise ValueError(f"{option} {path}: {problem}; name a writable file in a directory that exists")


def _identity(file: Path | int) -> Hashable:
    """The same under every link and spelling. None for a device or a pipe, which holds nothing."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
