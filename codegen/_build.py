"""From a spec to its code object, through the cache."""

import contextlib
import functools
import hashlib
import json
import math
import os
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import cast

from tqdm import tqdm

from . import _cache, _compiler, _lifeline, _storage
from ._compiler import DEFAULT_ARCH, Unit
from ._spec import KernelSpec

SUFFIX = ".hsaco"

# Instantiating a batch's templates takes as long as one build, and then halves each of them.
_SMALLEST_SHARING_BATCH = 3


def cache_key(spec: KernelSpec, arch: str = DEFAULT_ARCH) -> str:
    """Changes with the stub, the headers that it includes, the toolchain and the flags."""
    return _key(_unit(spec, arch))


def is_built(spec: KernelSpec, arch: str = DEFAULT_ARCH) -> bool:
    return _cache.find(cache_key(spec, arch)) is not None


def build(spec: KernelSpec, arch: str = DEFAULT_ARCH) -> bytes:
    """The instance's code object: prebuilt, cached, or compiled now. Raises `BuildError`."""
    unit = _unit(spec, arch)
    return _cache.find_or_make(_key(unit), lambda: _compile(unit, _precompiled_libraries(unit)))


def compile_source(
    name: str, source: str, arch: str = DEFAULT_ARCH, flags: Sequence[str] = ()
) -> bytes:
    """Like `build`, for any HIP source. It may include CK's headers and those of hip_csrc/."""
    unit = Unit.of(name, source, arch, flags)
    return _cache.find_or_make(_key(unit), lambda: _compile(unit))


def build_all(
    specs: Sequence[KernelSpec], arch: str = DEFAULT_ARCH, jobs: int | None = None
) -> list[bytes]:
    """Build in parallel, with a progress bar. The first failure or interrupt stops all."""
    jobs = jobs or default_jobs()
    built = {spec: _cache.find(cache_key(spec, arch)) for spec in specs}
    missing = [spec for spec, code_object in built.items() if code_object is None]
    stop, lifeline = threading.Event(), _lifeline.Lifeline()

    def work(batch: list[KernelSpec]) -> None:
        with contextlib.closing(_build_batch(batch, arch)) as code_objects:
            for spec in batch:
                if stop.is_set():
                    return
                built[spec] = next(code_objects)
                progress.update()

    progress = tqdm(desc=f"Building for {arch}", total=len(missing), unit="kernel", delay=1)
    pool = ThreadPoolExecutor(jobs, initializer=_lifeline.shared.set, initargs=(lifeline,))
    with progress, pool:
        try:
            for future in as_completed(pool.submit(work, b) for b in _batches(missing, jobs)):
                future.result()
        finally:
            stop.set()
            lifeline.cut()
    return [cast(bytes, built[spec]) for spec in specs]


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


def _compile(unit: Unit, precompiled: bytes | None = None) -> bytes:
    with _compiler.workbench(unit) as bench:
        if precompiled:
            bench.use_precompiled(precompiled)
        return bench.compile(unit)


def _batches(specs: Sequence[KernelSpec], jobs: int) -> list[list[KernelSpec]]:
    """Instances that share their CK types, in pieces that leave no job idle. Longest first."""
    groups: dict[object, list[KernelSpec]] = {}
    for spec in specs:
        types = tuple(getattr(spec, field) for field in spec.type_fields)
        related = types and _compiler.can_precompile()
        groups.setdefault((type(spec), spec.flags, types) if related else spec, []).append(spec)
    batches: list[list[KernelSpec]] = []
    for group in groups.values():
        pieces = math.ceil(len(group) / math.ceil(len(specs) / jobs))
        if len(group) // pieces < _SMALLEST_SHARING_BATCH:
            pieces = len(group)
        batches += (group[start::pieces] for start in range(pieces))
    return sorted(batches, key=len, reverse=True)


def _build_batch(batch: list[KernelSpec], arch: str) -> Generator[bytes, None, None]:
    """The instantiated templates take 60 MB, so they are kept only as long as the batch."""
    first = batch[0]
    if len(batch) == 1:
        yield build(first, arch)
        return
    shared = Unit.of(first.name, first.instantiation, arch, first.flags)
    with _compiler.workbench(shared) as bench:
        # Not before it is needed: another rank may be building the same batch.
        prepare = functools.cache(lambda: bench.use_precompiled(bench.precompile(shared)))

        def make(unit: Unit) -> bytes:
            prepare()
            return bench.compile(unit)

        for spec in batch:
            unit = Unit(spec.name, spec.source, shared.includes, arch, spec.flags)
            yield _cache.find_or_make(_key(unit), functools.partial(make, unit))


def _precompiled_libraries(unit: Unit) -> bytes | None:
    """HIP's and CK's headers, parsed once for all instances that include the same ones."""
    names = [name for name in unit.includes.libraries if name.startswith(("hip/", "ck_tile/"))]
    if not (names and _compiler.can_precompile()):
        return None
    source = "".join(f"#include <{name}>\n" for name in names)
    libraries = Unit.of("libraries", source, unit.arch, unit.extra_flags)
    key = _key(libraries, ".pch", context=str(_storage.toolchain_dir()))  # it records their paths
    with _compiler.workbench(libraries) as bench:
        return _cache.find_or_make(key, lambda: bench.precompile(libraries))
