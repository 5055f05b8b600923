"""Build results on disk.

An entry is the result followed by a checksum. ELF tools ignore that tail.
"""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from . import _storage
from ._errors import BuildError

PREBUILT_DIR = Path(__file__).resolve().parent / "prebuilt"

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_REMEDY = f"Set {_storage.CACHE_VARIABLE} to a writable directory."
_logger = logging.getLogger("sparge_rocm")


def kernel_dir() -> Path:
    return _storage.cache_dir() / "kernels"


def find(key: str) -> bytes | None:
    """What was shipped or cached under `key`. A damaged entry counts as absent."""
    for directory in (PREBUILT_DIR, kernel_dir()):
        try:
            entry = (directory / key).read_bytes()
        except OSError:
            continue
        data = entry[:-_CHECKSUM_BYTES]
        if entry[-_CHECKSUM_BYTES:] == _checksum(key, data):
            return data
        _logger.warning("Ignoring the damaged cache entry %s", directory / key)
    return None


def find_or_make(key: str, make: Callable[[], bytes]) -> bytes:
    if (data := find(key)) is not None:
        return data
    _logger.info("Compiling %s", key)
    data = make()
    try:
        write(kernel_dir(), key, data)
    except OSError as error:
        _logger.warning("%s was built but cannot be cached (%s). %s", key, error, _REMEDY)
    return data


def size() -> int:
    """Bytes in the cache, of current and outdated entries alike."""
    return sum(path.stat().st_size for path in kernel_dir().glob("[!.]*"))


def require_writable() -> None:
    try:
        with _storage.staging(kernel_dir()):
            pass
    except OSError as error:
        raise BuildError(f"Cannot write to {kernel_dir()}: {error.strerror}. {_REMEDY}") from error


def write(directory: Path, key: str, data: bytes) -> None:
    _storage.write_atomically(directory / key, data + _checksum(key, data))


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
