"""From a spec to its code object, through the cache."""

import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tqdm import tqdm

from . import _cache, _compiler, _storage, _toolchain
from ._compiler import DEFAULT_ARCH, Unit
from ._spec import KernelSpec

SUFFIX = ".hsaco"


def cache_key(spec: KernelSpec, arch: str = DEFAULT_ARCH) -> str:
    """Changes with the stub, the headers that it includes, the toolchain and the flags."""
    return _key(_unit(spec, arch))


def is_built(spec: KernelSpec, arch: str = DEFAULT_ARCH) -> bool:
    return _cache.find(cache_key(spec, arch)) is not None


def build(spec: KernelSpec, arch: str = DEFAULT_ARCH) -> bytes:
    """The instance's code object: prebuilt, cached, or compiled now. Raises `BuildError`."""
    unit = _unit(spec, arch)
    return _cache.find_or_make(
        _key(unit), lambda: _compiler.compile_code_object(unit, _precompiled_libraries(unit))
    )


def compile_source(
    name: str, source: str, arch: str = DEFAULT_ARCH, flags: Sequence[str] = ()
) -> bytes:
    """Like `build`, for any HIP source. It may include CK's headers and those of hip_csrc/."""
    unit = Unit.of(name, source, arch, flags)
    return _cache.find_or_make(_key(unit), lambda: _compiler.compile_code_object(unit))


def build_all(
    specs: Sequence[KernelSpec], arch: str = DEFAULT_ARCH, jobs: int | None = None
) -> list[bytes]:
    """Build in parallel, with a progress bar. The first failure cancels what has not started."""
    pool = ThreadPoolExecutor(jobs or default_jobs())
    try:
        futures = [pool.submit(build, spec, arch) for spec in specs]
        title = f"Building for {arch}"
        for future in tqdm(as_completed(futures), title, len(futures), unit="kernel", delay=1):
            future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def ship(specs: Sequence[KernelSpec], arch: str, directory: Path) -> None:
    """Write the entries that an installed package finds in `_cache.PREBUILT_DIR`."""
    for spec, code_object in zip(specs, build_all(specs, arch), strict=True):
        _cache.write(directory, cache_key(spec, arch), code_object)


def default_jobs() -> int:
    """One compiler per usable core, as far as a gigabyte each fits in memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
    return max(1, min(cores or 1, gigabytes))


def _unit(spec: KernelSpec, arch: str) -> Unit:
    return Unit.of(spec.name, spec.source, arch, spec.flags)


def _key(unit: Unit, suffix: str = SUFFIX, context: str = "") -> str:
    inputs = json.dumps([unit, _compiler.flags(unit.arch), _compiler.identity(), context])
    return f"{unit.name}-{unit.arch}-{hashlib.sha256(inputs.encode()).hexdigest()[:24]}{suffix}"


def _precompiled_libraries(unit: Unit) -> bytes | None:
    """HIP's and CK's headers, parsed once for all instances that include the same ones."""
    if _toolchain.chosen_compiler() or _toolchain.chosen_ck_root():
        return None  # only the pinned toolchain is known to give the same code either way
    names = [name for name in unit.includes.libraries if name.startswith(("hip/", "ck_tile/"))]
    if not names:
        return None
    source = "".join(f"#include <{name}>\n" for name in names)
    libraries = Unit.of("libraries", source, unit.arch, unit.extra_flags)
    key = _key(libraries, ".pch", context=str(_storage.toolchain_dir()))  # it records their paths
    return _cache.find_or_make(key, lambda: _compiler.precompile(libraries))
