"""The part of `codegen report` that shows modelled cycles."""

import argparse
from collections.abc import Mapping, Sequence

from tqdm import tqdm

from sparge_rocm.cli._arguments import positive_integer
from sparge_rocm.cli._row_timing import Row, RowTiming, time_assembly, time_instance
from sparge_rocm.cli._table import table
from sparge_rocm.codegen import _build
from sparge_rocm.codegen._attention import AttentionSpec, StockDenseSpec
from sparge_rocm.codegen._spec import KernelSpec
from sparge_rocm.emulator._timing import CAUSES, Timing

_TITLES = ("instance", "resident", "cycles/tile", "MFMA %", *CAUSES, "LDS %", "findings")
_LEGEND = """
Modelled, not measured: a compute unit's cycles for each 128 x 128 kept cells, over a row of {tiles}
tiles with its prologue and epilogue. The matrix pipes work in "MFMA %" of them, and the next
columns divide the rest by cause. "resident" counts workgroups. Cycles are not a time."""

_LOOP_TITLES = ("address  instruction", "runs", "held", "banks", "idle %", "cause")
_LOOP_LEGEND = """
"runs" counts all waves. "held" is a wave's mean cycles at the instruction, of which 4 are the
least, and "banks" its cycles in LDS. "idle %" is the share of all cycles in which a matrix pipe
stands idle on its account."""
_HOT_SHARE = 0.2  # of the most executions that any instruction has
_TEXT_WIDTH = 72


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
        default="ck",
        help="triton: as --cycles, for the Triton kernel that would serve the same call",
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


def alone(
    specs: Sequence[KernelSpec], row: Row, backend: str, with_loop: bool, jobs: int | None
) -> str:
    attention = [spec for spec in specs if isinstance(spec, AttentionSpec)]
    if not attention:
        raise ValueError("the filters select no attention instance, and only those run over a row")
    if backend == "ck":
        _build.build_all(attention, jobs=jobs)
    results = _time(attention, row, backend)
    loops = [f"{name}\n{hot_loop(each.timing)}\n" for name, each in results.items() if with_loop]
    return "\n".join([*loops, _summary(results, row)]) + (f"\n{_LOOP_LEGEND}" if loops else "")


def hot_loop(timing: Timing) -> str:
    """The instructions that run most often, in order, each with its part of the stalls."""
    least = _HOT_SHARE * max(each.executions for each in timing._profile)
    rows, elsewhere = [], 0.0
    for instruction, executions, held, stalls, banks in timing._profile:
        idle = 100 * sum(stalls.values()) / timing.cycles
        if executions < least:
            elsewhere += idle
            continue
        blamed = [f"{idle:.2f}", max(stalls, key=stalls.__getitem__)] if idle >= 0.005 else ["", ""]
        text = f"{instruction.address:7x}  {instruction.text[:_TEXT_WIDTH]}"
        rows.append(
            [text, str(executions), f"{held:.0f}", f"{banks:.3g}" if banks else "", *blamed]
        )
    lines = table([_LOOP_TITLES, *rows, ["all others", "", "", "", f"{elsewhere:.2f}", ""]])
    return "\n".join(map(str.rstrip, lines.splitlines()))


def _time(specs: Sequence[KernelSpec], row: Row, backend: str) -> dict[str, RowTiming]:
    prefix = "" if backend == "ck" else f"{backend}_"
    return {
        prefix + spec.name.removeprefix("sparge_"): time_instance(spec, row, backend)
        for spec in tqdm(specs, "Modelling", unit="kernel", delay=10)
        if isinstance(spec, AttentionSpec | StockDenseSpec)
    }


def _summary(results: Mapping[str, RowTiming], row: Row) -> str:
    rows = [[name, *_cells(result)] for name, result in results.items()]
    return table([_TITLES, *rows]) + "\n" + _LEGEND.format(tiles=row.tiles)


def _cells(result: RowTiming) -> list[str]:
    timing = result.timing
    stalls = (timing.stalls[cause] / timing.cycles for cause in CAUSES)
    shares = (f"{100 * share:.1f}" for share in (timing.mfma_busy, *stalls, timing.lds_busy))
    return [str(timing.resident), f"{result.tile_cycles:.0f}", *shares, str(len(result.findings))]
