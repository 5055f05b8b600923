"""The arguments with which the `codegen` commands choose instances."""

import argparse

from sparge_rocm.cli import _devices
from sparge_rocm.cli._arguments import positive_integer
from sparge_rocm.codegen import _catalog, _compiler, _sets
from sparge_rocm.codegen._spec import KernelSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Filters, --arch and --jobs."""
    add_filters(parser)
    add_arch(parser)
    add_jobs(parser)


def add_jobs(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "-j", "--jobs", type=positive_integer, help="compilers at a time (default: one per core)"
    )


def add_filters(parser: argparse._ActionsContainer) -> None:
    choices = _catalog.choices(_catalog.instances())
    fields = " ".join(f"{field}={','.join(values)}" for field, values in choices.items())
    parser.add_argument(
        "filters",
        nargs="*",
        metavar="FILTER",
        help=f"a set ({', '.join(_sets.NAMES)}), a part of a name, or a field with the values to "
        f"keep: {fields}",
    )


def add_arch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        type=_resolve_arch,
        choices=_compiler.ARCHITECTURES,
        default=_compiler.DEFAULT_ARCH,
        help="the target, or native for the first GPU here (default: %(default)s, the MI300X)",
    )


def selected(args: argparse.Namespace) -> list[KernelSpec]:
    return _catalog.select(args.filters)


def _resolve_arch(name: str) -> str:
    try:
        return _devices.native_arch() if name == "native" else name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
