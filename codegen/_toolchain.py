"""Find the parts of the toolchain, and fetch the pinned ones on first need."""

import functools
import hashlib
import os
import platform
import shutil
from pathlib import Path

from . import _pins, _storage
from ._errors import ToolchainError
from ._pins import Component
from ._turns import taking_turns

COMPILER_VARIABLE = "SPARGE_ROCM_CXX"
CK_VARIABLE = "SPARGE_ROCM_CK_DIR"

CK_REMEDY = (
    f"check out commit {_pins.CK_COMMIT} of https://github.com/ROCm/composable_kernel "
    f"and set {CK_VARIABLE} to that directory"
)

_HEADER_SUFFIXES = (".hpp", ".h", ".inc")
_DOWNLOAD_PATIENCE_SECONDS = 1800
_LLVM_PROGRAMS = {
    "clang++": "clang-20",
    "ld.lld": "ld.lld",
    "llvm-mc": "llvm-mc-20",
    "llvm-objdump": "llvm-objdump-20",
}


def location(component: Component) -> Path:
    """The component's directory, which exists only once it is complete."""
    return _storage.toolchain_dir() / component.identity


def ensure(component: Component) -> Path:
    directory = location(component)
    if directory.is_dir():
        return directory
    try:
        _install(component, directory)
    except (OSError, ToolchainError) as error:
        other = f"install ROCm and set {COMPILER_VARIABLE} to its clang++"
        raise ToolchainError(
            f"Cannot fetch {component.description}: {error}. Run `sparge-rocm codegen toolchain` "
            f"where conda-forge and PyPI can be reached, with {_storage.TOOLCHAIN_VARIABLE} set to "
            f"a writable directory; or {CK_REMEDY if component is _pins.CK else other}."
        ) from error
    return directory


def llvm_tool(name: str) -> Path:
    """One of the pinned LLVM's programs, whichever compiler builds the kernels."""
    directory = ensure(_pins.LLVM)
    program = directory / "bin" / _LLVM_PROGRAMS[name]
    if not os.access(program, os.X_OK):
        raise ToolchainError(
            f"{program} is missing or may not be run. Delete {directory} to fetch it again, or, if "
            f"that file system is mounted noexec, set {_storage.TOOLCHAIN_VARIABLE} to another."
        )
    return program


def ck_root() -> Path:
    """The directory that holds include/ck_tile."""
    if root := chosen_ck_root():
        return root
    directory = ensure(_pins.CK)
    root = directory / "aiter_meta/3rdparty/composable_kernel"
    if ck_digest(root) != _pins.CK_HEADERS_SHA256:
        raise ToolchainError(
            f"The headers in {root} have changed since they were fetched. Delete {directory} to "
            f"fetch them again, or set {CK_VARIABLE} to use headers of your own."
        )
    return root


def untested_ck_digest() -> str | None:
    """That of the user's own CK, unless its headers are the pinned ones."""
    root = chosen_ck_root()
    return None if root is None or ck_digest(root) == _pins.CK_HEADERS_SHA256 else ck_digest(root)


@functools.cache
def ck_digest(root: Path) -> str:
    digest, headers = hashlib.sha256(), root / "include/ck_tile"
    paths = (path for path in headers.rglob("*") if path.suffix in _HEADER_SUFFIXES)
    for name in sorted(path.relative_to(headers).as_posix() for path in paths):
        digest.update(f"{name}\0".encode() + (headers / name).read_bytes())
    return digest.hexdigest()


def chosen_ck_root() -> Path | None:
    root = _storage.path_from_environment(CK_VARIABLE)
    if root and not (root / "include/ck_tile/core.hpp").is_file():
        raise ToolchainError(
            f"{CK_VARIABLE}={root} has no include/ck_tile/core.hpp. Name a Composable Kernel "
            "checkout or a ROCm installation, or unset it to use the pinned headers."
        )
    return root


def chosen_compiler() -> Path | None:
    name = os.environ.get(COMPILER_VARIABLE)
    if not name:
        return None
    if program := shutil.which(os.path.expanduser(name)):
        return Path(program).absolute()
    raise ToolchainError(
        f"{COMPILER_VARIABLE}={name} is not a program. Name ROCm's compiler, such as "
        "/opt/rocm/llvm/bin/clang++, or unset it to use the pinned one."
    )


def components_in_use() -> list[Component]:
    """The pinned components that a build needs, given what the user has chosen instead."""
    compiler = [] if chosen_compiler() else [_pins.LLVM, _pins.HIP_HEADERS]
    return compiler if chosen_ck_root() else [*compiler, _pins.CK]


def _install(component: Component, directory: Path) -> None:
    from . import _fetch

    host = f"{platform.system()} {platform.machine()}"
    if component is _pins.LLVM and host != "Linux x86_64":
        raise ToolchainError(f"it runs on Linux x86_64, and this is {host}")
    turn = taking_turns(directory, _DOWNLOAD_PATIENCE_SECONDS)
    with _storage.staging(directory.parent) as scratch, turn:
        if directory.is_dir():
            return
        _fetch.unpack(component, scratch / "contents")
        try:
            (scratch / "contents").rename(directory)
        except OSError:
            if not directory.is_dir():  # otherwise another process was first
                raise
