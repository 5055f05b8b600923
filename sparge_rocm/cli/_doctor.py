"""Show the devices, the HIP runtime, the compiler and the kernel cache. Nothing is downloaded.

With --check, also run the kernels against the reference and write a report to attach to a bug.
"""

import argparse
import importlib
import platform
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

from sparge_rocm.cli import _devices, _outputs, _selection
from sparge_rocm.codegen import _build, _cache, _catalog, _compiler, _toolchain
from sparge_rocm.codegen._errors import BuildError

_DEFAULT_REPORT = Path("sparge_rocm_check.txt")

Row = tuple[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    check = parser.add_argument_group("checking the kernels")
    check.add_argument("--check", action="store_true", help="run every kernel on the GPU")
    check.add_argument(
        "--emulate",
        nargs="?",
        const=_compiler.DEFAULT_ARCH,
        metavar="ARCH",
        help="check in the emulator instead (default: %(const)s)",
    )
    check.add_argument(
        "--report", type=Path, metavar="FILE", help=f"where to write (default: {_DEFAULT_REPORT})"
    )
    _selection.add_jobs(check)
    _selection.add_filters(check)


def run(args: argparse.Namespace) -> int:
    if not args.check and (args.emulate or args.report or args.jobs or args.filters):
        raise ValueError("--emulate, --report, --jobs and filters only apply with --check")
    specs = _selection.selected(args) if args.filters else None
    text, healthy = _describe()
    print(text, flush=True)
    if not args.check:
        return 0 if healthy else 1

    from sparge_rocm.cli._check import check_kernels  # it loads torch

    print()
    report = args.report or _DEFAULT_REPORT
    _outputs.check([("--report", report)])
    return check_kernels(report, emulate=args.emulate, specs=specs, jobs=args.jobs, preamble=text)


def _describe() -> tuple[str, bool]:
    """The findings, and whether nothing is broken. To have no GPU is not to be broken."""
    sections: list[Callable[[], Iterator[Row]]] = [
        _packages,
        _extension,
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
    yield "sparge-rocm", f"{versions.get('sparge-rocm', 'not installed')}, {place}"
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    yield "torch", versions.get("torch", "not installed")
    # ROCm's Triton is distributed as pytorch-triton-rocm or triton-rocm.
    names = [name for name in versions if re.fullmatch(r"(pytorch-)?triton(-rocm)?", name)]
    yield "triton", ", ".join(f"{versions[name]} ({name})" for name in names) or "not installed"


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
    for arch in _compiler.ARCHITECTURES:
        ready = sum(_build.is_built(spec, arch) for spec in specs)
        yield "kernels", f"{ready} of {len(specs)} built for {arch}"
    if shipped := len(list(_cache.PREBUILT_DIR.glob(f"*{_build.SUFFIX}"))):
        yield "prebuilt", f"{shipped} in {_cache.PREBUILT_DIR}"
    yield "cache", f"{_cache.kernel_dir()}, {_cache.size() >> 20} of {_cache.limit() >> 20} MiB"
    try:
        _cache.require_writable()
    except BuildError as error:  # kernels still work: each process compiles its own
        yield "warning", str(error)
