"""Show the devices, the HIP runtime, the compiler and the kernel cache. Nothing is downloaded.

With --quick or --check, also test the GPU, and write a report to attach to a bug.
"""

import argparse
import importlib
import os
import platform
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

from sparge_rocm._core.files import write_files
from sparge_rocm._version import __version__
from sparge_rocm.cli import _devices, _outputs, _selection
from sparge_rocm.codegen import _build, _cache, _catalog, _compiler, _toolchain
from sparge_rocm.codegen._errors import BuildError

_CHECK_REPORT, _QUICK_REPORT = Path("sparge_rocm_check.txt"), Path("sparge_rocm_report.txt")

_MODULES = Path("/sys/module")
# They change which device or kernel runs. Others, such as a mirror's URL, may hold a password.
_VARIABLES = (
    "SPARGE_ROCM_BACKEND",
    "SPARGE_ROCM_MFMA",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "TRITON_INTERPRET",
)

Row = tuple[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("testing a GPU")
    kind = group.add_mutually_exclusive_group()
    kind.add_argument(
        "--quick",
        action="store_true",
        help="check and time the default calls, and compare the GPU with the emulator",
    )
    kind.add_argument("--check", action="store_true", help="run every CK kernel, or the filters'")
    group.add_argument(
        "--only",
        nargs="+",
        metavar="TEXT",
        help="run only the steps of --quick that have one of these in their name",
    )
    group.add_argument(
        "--emulate",
        nargs="?",
        const=_compiler.DEFAULT_ARCH,
        metavar="ARCH",
        help="test in the emulator instead, without timings (default: %(const)s)",
    )
    group.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help=f"where to write (default: {_QUICK_REPORT}, or {_CHECK_REPORT} for --check)",
    )
    _selection.add_jobs(group)
    _selection.add_filters(group)


def run(args: argparse.Namespace) -> int:
    tests = args.quick or args.check
    if not tests and (args.emulate or args.report or args.jobs):
        raise ValueError("--emulate, --report and --jobs only apply with --quick or --check")
    if args.filters and not args.check:
        raise ValueError("filters only apply with --check; --only narrows --quick")
    if args.only and not args.quick:
        raise ValueError("--only applies with --quick alone; filters narrow --check")
    specs = _selection.selected(args) if args.filters else None
    report = args.report or (_QUICK_REPORT if args.quick else _CHECK_REPORT)
    _outputs.check([("--report", report if tests else None)])
    text, healthy = _describe()
    print(text + "\n" * tests, flush=True)
    if args.quick:
        return _quick(args, report, text) or int(not healthy)
    if not args.check:
        return 0 if healthy else 1

    from sparge_rocm.cli._check import check_kernels  # it loads torch

    return check_kernels(report, emulate=args.emulate, specs=specs, jobs=args.jobs, preamble=text)


def _quick(args: argparse.Namespace, report: Path, preamble: str) -> int:
    try:
        from sparge_rocm.cli._quick import examine
    except (ImportError, OSError) as error:  # a torch that does not load
        write_files({report: f"{preamble}\n{'PROBLEM':12}{error}\n".encode()})
        raise
    return examine(report, preamble, args.emulate, args.only, args.jobs)


def _describe() -> tuple[str, bool]:
    """The findings, and whether nothing is broken. To have no GPU is not to be broken."""
    sections: list[Callable[[], Iterator[Row]]] = [
        _packages,
        _extension,
        _system,
        _hardware,
        _compilers,
        _kernels,
    ]
    rows: list[Row] = []
    for section in sections:
        try:
            rows.extend(section())
        except BuildError as error:
            if (problem := ("PROBLEM", str(error))) not in rows:
                rows.append(problem)
    healthy = all(label != "PROBLEM" for label, _ in rows)
    return "\n".join(f"{label:12}{text}" for label, text in rows), healthy


def _packages() -> Iterator[Row]:
    """Read from metadata: a torch that cannot be imported is a reason to run this command."""
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        versions.setdefault(re.sub(r"[_.]", "-", distribution.name or ""), distribution.version)
    place = Path(__file__).parents[1]
    yield "sparge-rocm", f"{__version__}, {place}"
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    yield "torch", versions.get("torch", "not installed")

    def named(pattern: str) -> str:
        names = [name for name in versions if re.fullmatch(pattern, name)]
        return ", ".join(f"{versions[name]} ({name})" for name in names)

    yield "triton", named(r"(pytorch-)?triton(-rocm)?") or "not installed"
    yield "aiter", named(r"(amd-)?aiter") or "not installed"
    root = _devices.rocm_root()
    release = _first_line(root / ".info/version")
    found = [named("rocm-sdk-core"), release and f"{release} ({root})"]
    yield "ROCm", ", ".join(filter(None, found)) or f"none in {root}; torch may bring its own"


def _system() -> Iterator[Row]:
    drivers = [
        f"{name} {_first_line(_MODULES / name / 'version') or f'of Linux {platform.release()}'}"
        for name in ("amdgpu", "nvidia")
        if (_MODULES / name).is_dir()
    ]
    yield "driver", ", ".join(drivers) or f"no amdgpu in {_MODULES}"
    if settings := [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]:
        yield "settings", " ".join(settings)


def _first_line(path: Path) -> str:
    try:
        return path.read_text(errors="replace").partition("\n")[0].strip()
    except OSError:
        return ""


def _extension() -> Iterator[Row]:
    try:
        yield "extension", str(importlib.import_module("sparge_rocm._C").__file__)
    except ImportError as error:
        raise BuildError(f"sparge_rocm._C does not load ({error}); reinstall with pip") from error


def _hardware() -> Iterator[Row]:
    found = _devices.survey()
    yield "runtime", found.runtime or "none found"
    if not found.devices:
        yield "devices", f"no AMD GPU: {found.problem}"
    for index, device in enumerate(found.devices):
        size = f"{device.compute_units} CUs, {device.memory_bytes / 2**30:.0f} GiB"
        served = device.arch in _compiler.ARCHITECTURES
        verdict = "CK kernels build for it" if served else "no CK kernels; Triton serves it"
        yield f"device {index}", f"{device.name}, {device.arch}, {size}: {verdict}"


def _compilers() -> Iterator[Row]:
    if compiler := _toolchain.chosen_compiler():
        version = _compiler.version(compiler).splitlines()[0]
        yield "compiler", f"{version}, {compiler} ({_toolchain.COMPILER_VARIABLE})"
    if root := _toolchain.chosen_ck_root():
        yield "CK", f"{root} ({_toolchain.CK_VARIABLE})"
    if _toolchain.untested_ck_digest():
        yield "warning", _compiler.UNTESTED_CK
    for component in _toolchain.components_in_use():
        place = _toolchain.location(component)
        state = place if place.is_dir() else "not fetched yet (`sparge-rocm codegen toolchain`)"
        yield "toolchain", f"{component.description}: {state}"


def _kernels() -> Iterator[Row]:
    specs = _catalog.instances()
    # A key takes the hash of every header, so only instances that have some entry are asked for.
    entries = (*_cache.PREBUILT_DIR.glob("*"), *_cache.kernel_dir().glob("*"))
    present = {path.name.rpartition("-")[0] for path in entries}
    for arch in _compiler.ARCHITECTURES:
        ready = sum(f"{x.name}-{arch}" in present and _build.is_built(x, arch) for x in specs)
        yield "kernels", f"{ready} of {len(specs)} built for {arch}"
    if shipped := len(list(_cache.PREBUILT_DIR.glob(f"*{_build.SUFFIX}"))):
        yield "prebuilt", f"{shipped} in {_cache.PREBUILT_DIR}"
    yield "cache", f"{_cache.kernel_dir()}, {_cache.size() >> 20} of {_cache.limit() >> 20} MiB"
    try:
        _cache.require_writable()
    except BuildError as error:  # kernels still work: each process compiles its own
        yield "warning", str(error)
