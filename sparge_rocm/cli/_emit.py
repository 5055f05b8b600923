"""Write each instance's source stub, to read or to compile with another build system."""

import argparse
from pathlib import Path

from sparge_rocm.cli import _outputs, _selection
from sparge_rocm.codegen._sources import HIP_CSRC


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_filters(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("build/instances"),
        metavar="DIR",
        help="where to write NAME.hip (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    specs = _selection.selected(args)
    args.output.mkdir(parents=True, exist_ok=True)
    stubs = {f"{spec.name}.hip": spec.source.encode() for spec in specs}
    _outputs.write_folder("--output", args.output, stubs)
    print(f"Stubs written to {args.output}: {len(specs)}. Their headers are in {HIP_CSRC}.")
    return 0
