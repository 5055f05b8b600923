"""Compile instances into the cache, fetching the toolchain if it is needed."""

import argparse
from pathlib import Path

from sparge_rocm.cli import _outputs, _selection
from sparge_rocm.codegen import _build, _cache, _storage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="also write each one to DIR/NAME.hsaco"
    )


def run(args: argparse.Namespace) -> int:
    specs = _selection.selected(args)
    missing = sum(not _build.is_built(spec, args.arch) for spec in specs)
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    elif missing:
        _cache.require_writable()
    code_objects = _build.build_all(specs, args.arch, args.jobs)
    if args.output:
        names = (f"{spec.name}{_build.SUFFIX}" for spec in specs)
        _outputs.write_folder("--output", args.output, dict(zip(names, code_objects, strict=True)))
    elif lost := sum(not _build.is_built(spec, args.arch) for spec in specs):
        raise OSError(
            f"{lost} of {len(specs)} instances were compiled but could not be stored in "
            f"{_cache.kernel_dir()}; make room there, raise {_cache.LIMIT_VARIABLE}, "
            f"or set {_storage.CACHE_VARIABLE}"
        )
    place = args.output or _cache.kernel_dir()
    print(f"{args.arch}: {missing} compiled, {len(specs) - missing} up to date, in {place}")
    return 0
