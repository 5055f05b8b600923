"""Turn HIP source into a code object."""

import contextlib
import functools
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import _lifeline, _pins, _sources, _toolchain
from ._errata import refuse_unsafe_shifts
from ._errors import BuildError, ToolchainError

ARCHITECTURES = ("gfx942", "gfx950")
DEFAULT_ARCH = ARCHITECTURES[0]

UNTESTED_CK = (
    f"{_toolchain.CK_VARIABLE} names other headers than the tested ones, of November 2025. Those "
    f"of August 2025 are too old, and later ones may not fit: unset it, or {_toolchain.CK_REMEDY}"
)

# CK's own build also passes -amdgpu-early-inline-all=true, with which clang 20 never finishes.
_FLAGS = (
    *("-x", "hip", "-std=c++20", "-O3", "--offload-device-only", "--no-gpu-bundle-output"),
    "-mcode-object-version=5",
    "-fuse-cuid=none",  # it hashes paths, which would make the bytes differ between machines
    # With modules on, reading a precompiled header merges __host__ and __device__ overloads.
    *("-Xclang", "-fno-cxx-modules"),
    "-fno-offload-uniform-block",
    "-fgpu-flush-denormals-to-zero",
    *("-mllvm", "--lsr-drop-solution=1"),
    *("-mllvm", "-enable-post-misched=0"),
    *("-mllvm", "-amdgpu-function-calls=false"),
    "-DCK_TILE_FMHA_FWD_FAST_EXP2=1",
    "-DCK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=0",  # round to nearest even; CK truncates by default
)


class Unit(NamedTuple):
    """Everything, bar the toolchain, that decides what the compiler writes."""

    name: str
    source: str
    includes: _sources.Includes
    arch: str
    extra_flags: tuple[str, ...]

    @classmethod
    def of(cls, name: str, source: str, arch: str, extra_flags: Sequence[str]) -> "Unit":
        return cls(name, source, _sources.scan(source), arch, tuple(extra_flags))


def flags(arch: str) -> list[str]:
    """The flags that hold no path."""
    if arch not in ARCHITECTURES:
        raise ValueError(f"arch={arch!r} is not supported: use {' or '.join(ARCHITECTURES)}")
    return [*_FLAGS, f"--offload-arch={arch}"]


def identity() -> list[str]:
    """What tells one toolchain from another. The pinned one need not be present."""
    parts = [_pins.LLVM.identity, _pins.HIP_HEADERS.identity]
    if compiler := _toolchain.chosen_compiler():
        parts = [str(compiler.resolve()), version(compiler)]
    return [*parts, _toolchain.untested_ck_digest() or _pins.CK.identity]


@functools.cache
def version(compiler: Path) -> str:
    with tempfile.TemporaryDirectory(prefix="sparge_rocm-") as directory:
        result = _lifeline.run([str(compiler), "--version"], Path(directory), "")
    if result.returncode or not result.stdout.strip():
        raise ToolchainError(f"`{compiler} --version` failed: {result.stdout.strip()}")
    return result.stdout.strip()


class Workbench:
    """A private copy of our headers, so that what is compiled is the text that was hashed.

    A precompiled header in it is used by every later compilation. That changes no byte.
    """

    def __init__(self, directory: Path, headers: Mapping[str, str]) -> None:
        self._directory = directory
        self._precompiled = directory / "headers.pch"
        for name, text in headers.items():
            path = directory / "hip_csrc" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        self._ck = _toolchain.ck_root() / "include"
        if _toolchain.chosen_ck_root():  # beside ck_tile, ROCm has HIP headers that no key covers
            (directory / "ck").mkdir()
            (directory / "ck/ck_tile").symlink_to(self._ck / "ck_tile")
            self._ck = Path("ck")

    def precompile(self, unit: Unit) -> bytes:
        options = ["-Xclang", "-emit-pch", "-Xclang", "-fno-pch-timestamp"]
        return self._invoke(unit, ["-S", "-fpch-instantiate-templates", *options])

    def use_precompiled(self, header: bytes) -> None:
        self._precompiled.write_bytes(header)

    def compile(self, unit: Unit) -> bytes:
        precompiled = ["-include-pch", self._precompiled.name] if self._precompiled.exists() else []
        return refuse_unsafe_shifts(self._invoke(unit, ["-c", *precompiled]))

    def _invoke(self, unit: Unit, action: list[str]) -> bytes:
        includes = "-Ihip_csrc", f"-I{self._ck}"
        options = [*driver(), *flags(unit.arch), *includes, *unit.extra_flags, *action]
        # Nobody reads the warnings, and analysing CK's templates for them takes seconds.
        result = _lifeline.run([*options, "-w", "-o", "output", "-"], self._directory, unit.source)
        if result.returncode:
            summary = f"{unit.name} did not compile for {unit.arch}: {_first_error(result)}"
            if _toolchain.untested_ck_digest():
                summary += f". {UNTESTED_CK}"
            raise BuildError(f"{summary}\n{result.stdout}")
        return (self._directory / "output").read_bytes()


@contextlib.contextmanager
def workbench(unit: Unit) -> Iterator[Workbench]:
    with tempfile.TemporaryDirectory(prefix="sparge_rocm-") as directory:
        yield Workbench(Path(directory), unit.includes.headers)


def can_precompile() -> bool:
    """Only the pinned toolchain is known to give the same code with a precompiled header."""
    return not (_toolchain.chosen_compiler() or _toolchain.chosen_ck_root())


def driver() -> list[str]:
    """The compiler, with what tells it where its own parts lie."""
    if compiler := _toolchain.chosen_compiler():
        return [str(compiler)]
    llvm = _toolchain.ensure(_pins.LLVM)
    hip = _toolchain.ensure(_pins.HIP_HEADERS) / "triton/backends/amd"
    return [
        str(_toolchain.llvm_tool("clang++")),
        "--driver-mode=g++",
        f"--sysroot={llvm}/x86_64-conda-linux-gnu/sysroot",
        f"--rocm-device-lib-path={llvm}/lib/amdgcn/bitcode",
        f"--hip-path={hip}",
        "--hip-version=6.2.41134",
        f"-isystem{hip}/include",
    ]


def _first_error(result: subprocess.CompletedProcess[str]) -> str:
    errors = (line for line in result.stdout.splitlines() if "error" in line)
    return next(errors, f"the compiler ended with status {result.returncode}")
