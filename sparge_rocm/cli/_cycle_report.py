"""The part of `codegen report` that shows the modelled cycles of one row of blocks."""

import argparse
from collections.abc import Mapping, Sequence

from tqdm import tqdm

from sparge_rocm.cli._arguments import positive_integer
from sparge_rocm.cli._calls import CALLS
from sparge_rocm.cli._row_timing import Row, RowSpec, RowTiming, time_assembly, time_instance
from sparge_rocm.cli._table import table
from sparge_rocm.cli._timing_cells import LOOP_LEGEND, SHARE_TITLES, hot_loop, shares
from sparge_rocm.codegen._attention import StockDenseSpec
from sparge_rocm.codegen._spec import KernelSpec

_TITLES = ("instance", "resident", "cycles/tile", *SHARE_TITLES, "findings")
_LEGEND = """
Modelled, not measured: a compute unit's cycles for each 128 x 128 kept cells, over a row of {tiles}
tiles with its prologue and epilogue. The matrix pipes work in "MFMA %" of them, and the next
columns divide the rest by cause. "resident" counts workgroups. Cycles are not a time."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("modelled cycles")
    group.add_argument(
        "--cycles", action="store_true", help="show only the chosen instances' cycles: the quickest"
    )
    group.add_argument(
        "--loop", action="store_true", help="as --cycles, with the stalls of each hot instruction"
    )
    group.add_argument(
        "--backend",
        choices=("ck", "triton"),
        help="triton: as --cycles, for the Triton kernel that would serve the same call",
    )
    group.add_argument(
        "--call",
        nargs="+",
        choices=(*CALLS, "all"),
        metavar="CALL",
        help="in place of instances, every launch of these calls on CK and Triton or on --backend, "
        f"beside AMD's assembly: {', '.join(CALLS)}, or all",
    )
    group.add_argument(
        "--tiles",
        type=positive_integer,
        default=Row.tiles,
        help="kept blocks of 128 keys in the row (default: %(default)s)",
    )
    for name, meaning in (
        ("kept", "their share of all blocks; fill stands in for the others"),
        ("masked", "the share of them that have a padded key"),
        ("skipped", "the share of them that PV-skip may skip"),
    ):
        group.add_argument(
            f"--{name}",
            type=float,
            default=getattr(Row, name),
            metavar="SHARE",
            help=f"{meaning} (default: %(default)g)",
        )


def row_of(args: argparse.Namespace) -> Row:
    return Row(args.tiles, args.kept, args.masked, args.skipped)


def beside_others(specs: Sequence[KernelSpec], row: Row) -> str:
    """AMD's assembly, and then the attention kernels among `specs`."""
    return _summary({"amd_assembly_bf16_d128": time_assembly(row), **_time(specs, row, "ck")}, row)


def alone(attention: Sequence[RowSpec], row: Row, backend: str, with_loop: bool) -> str:
    results = _time(attention, row, backend)
    loops = [f"{name}\n{hot_loop(each.timing)}\n" for name, each in results.items() if with_loop]
    return "\n".join([*loops, _summary(results, row)]) + (f"\n{LOOP_LEGEND}" if loops else "")


def _time(specs: Sequence[KernelSpec], row: Row, backend: str) -> dict[str, RowTiming]:
    prefix = "" if backend == "ck" else f"{backend}_"
    return {
        prefix + spec.name.removeprefix("sparge_"): time_instance(spec, row, backend)
        for spec in tqdm(specs, "Modelling", unit="kernel", delay=10)
        if isinstance(spec, RowSpec | StockDenseSpec)
    }


def _summary(results: Mapping[str, RowTiming], row: Row) -> str:
    rows = [[name, *_cells(result)] for name, result in results.items()]
    return table([_TITLES, *rows]) + "\n" + _LEGEND.format(tiles=row.tiles)


def _cells(result: RowTiming) -> list[str]:
    timing, findings = result.timing, str(len(result.findings))
    return [str(timing.resident), f"{result.tile_cycles:.0f}", *shares(timing), findings]
