"""Show the kernel instances, and which of them are built."""

import argparse
import sys

from sparge_rocm.cli import _selection
from sparge_rocm.codegen._build import is_built


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_filters(parser)
    _selection.add_arch(parser)


def run(args: argparse.Namespace) -> int:
    built = {spec.name: is_built(spec, args.arch) for spec in _selection.selected(args)}
    width = max(map(len, built))
    for name, ready in built.items():
        print(f"{name:{width}}  {'built' if ready else '-'}")
    sys.stdout.flush()
    print(f"{sum(built.values())} of {len(built)} built for {args.arch}", file=sys.stderr)
    return 0
