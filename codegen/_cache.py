"""Build results on disk.

An entry is the result followed by a checksum. ELF tools ignore that tail.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from . import _storage
from ._errors import BuildError
from ._turns import taking_turns

PREBUILT_DIR = Path(__file__).resolve().parent / "prebuilt"
LIMIT_VARIABLE = "SPARGE_ROCM_CACHE_LIMIT_MB"

_DEFAULT_LIMIT_MB = 1024
# In this order. What timings chose stays, since another choice would change a result's last bits.
_EVICTED = ("*.pch", "*.hsaco")
_PATIENCE_SECONDS = 120  # several times the longest build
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
            with contextlib.suppress(OSError):
                os.utime(kernel_dir() / key)  # eviction goes by it
            return data
        _logger.warning("Ignoring the damaged cache entry %s", directory / key)
    return None


def find_or_make(key: str, make: Callable[[], bytes]) -> bytes:
    if (data := find(key)) is not None:
        return data
    most = limit()
    with taking_turns(kernel_dir() / key, _PATIENCE_SECONDS):
        if (data := find(key)) is not None:
            return data
        _logger.info("Compiling %s", key)
        data = make()
        try:
            write(kernel_dir(), key, data)
        except OSError as error:
            _logger.warning("%s was built but cannot be cached (%s). %s", key, error, _REMEDY)
    _evict(most)
    return data


def limit() -> int:
    """In bytes."""
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_MB)
    if not text.strip().isdecimal() or int(text) == 0:
        raise BuildError(f"{LIMIT_VARIABLE}={text!r} must be a whole number of MiB, at least 1")
    return int(text) << 20


def size() -> int:
    """Bytes in the cache, of current and outdated entries alike."""
    return sum(size for _, size, _ in _entries("*"))


def require_writable() -> None:
    try:
        with _storage.staging(kernel_dir()):
            pass
    except OSError as error:
        raise BuildError(f"Cannot write to {kernel_dir()}: {error.strerror}. {_REMEDY}") from error


def write(directory: Path, key: str, data: bytes) -> None:
    _storage.write_atomically(directory / key, data + _checksum(key, data))


def _entries(pattern: str) -> list[tuple[float, int, Path]]:
    """(last use, bytes, path), oldest first. Other processes may be evicting them."""
    found = []
    for path in kernel_dir().glob(f"[!.]{pattern}"):
        with contextlib.suppress(OSError):
            status = path.stat()
            found.append((status.st_mtime, status.st_size, path))
    return sorted(found)


def _evict(most: int) -> None:
    excess = size() - most
    for pattern in _EVICTED if excess > 0 else ():
        for _, entry_size, path in _entries(pattern):
            if excess > 0:
                with contextlib.suppress(OSError):
                    path.unlink()
                excess -= entry_size


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
