"""Compile instances into the cache, fetching the toolchain if it is needed."""

import argparse
from pathlib import Path

from sparge_rocm.cli import _selection
from sparge_rocm.codegen import _build, _cache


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
        for spec, code_object in zip(specs, code_objects, strict=True):
            (args.output / f"{spec.name}{_build.SUFFIX}").write_bytes(code_object)
    place = args.output or _cache.kernel_dir()
    print(f"{args.arch}: {missing} compiled, {len(specs) - missing} up to date, in {place}")
    return 0
