"""Show each instance's registers, LDS, scratch and occupancy, beside CK's own dense kernel.

Also count in the emulator the instructions that attention executes for each tile,
and model the cycles of one row of blocks, or of whole calls.
"""

import argparse

from tqdm import tqdm

from sparge_rocm.cli import _call_report, _cycle_report, _selection, _tile_cost
from sparge_rocm.cli._calls import CALLS
from sparge_rocm.cli._row_timing import Row, RowSpec
from sparge_rocm.cli._table import table
from sparge_rocm.cli._tile_cost import TileCost
from sparge_rocm.codegen import _build, _prediction
from sparge_rocm.codegen._attention import AttentionSpec, StockDenseSpec
from sparge_rocm.codegen._code_object import CodeObject
from sparge_rocm.codegen._spec import KernelSpec
from sparge_rocm.emulator import emulate
from sparge_rocm.emulator._assembly import Category

_BASELINE = StockDenseSpec()
_SHAPES_OF_64_ROWS = (StockDenseSpec(64, mfma=32), StockDenseSpec(64, mfma=16))

_RESOURCE_TITLES = ("instance", "VGPRs", "SGPRs", "LDS bytes", "scratch", "waves/SIMD")
_COST_TITLES = (*(kind.value for kind in Category), "total", "of stock", "overlap")
_LEGEND = """
Instructions are those that all waves execute for each further 128 x 128 kept cells, with 40% of
the blocks kept, no tile masked and none skipped. Stock CK is dense fp16 at d=128. "overlap" is the
fewest MFMAs between a K or V load and the wait for it. A count is not a time."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser)
    parser.add_argument(
        "--no-counts", action="store_true", help="show resources only, without running anything"
    )
    parser.add_argument(
        "--shapes", action="store_true", help="add stock CK at 64 rows, with both MFMA shapes"
    )
    _cycle_report.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with emulate(args.arch):  # whose architecture the emulators within take
        return _report(args)


def _report(args: argparse.Namespace) -> int:
    row_of_blocks, chosen = _cycle_report.row_of(args), _selection.selected(args)
    if args.cycles or args.loop or args.call or args.backend == "triton":
        if args.no_counts:
            raise ValueError("--cycles, --loop, --call and --backend run kernels; drop --no-counts")
        print(_calls(args, row_of_blocks) if args.call else _cycles(args, chosen, row_of_blocks))
        return 0

    specs = [_BASELINE, *(_SHAPES_OF_64_ROWS if args.shapes else ()), *chosen]
    code_objects = _build.build_all(specs, args.arch, args.jobs)
    rows = [_resources(spec, code) for spec, code in zip(specs, code_objects, strict=True)]
    if args.no_counts:
        print(table([_RESOURCE_TITLES, *rows]))
        return 0

    costs = {
        spec.name: _tile_cost.measure(spec)
        for spec in tqdm(specs, "Counting", unit="kernel", delay=1)
        if isinstance(spec, AttentionSpec | StockDenseSpec)
    }
    for spec, row in zip(specs, rows, strict=True):
        row += _counts(costs.get(spec.name), costs[_BASELINE.name])
    print(table([_RESOURCE_TITLES + _COST_TITLES, *rows]))
    print(_LEGEND, end="\n\n")
    print(_cycle_report.beside_others(specs, row_of_blocks))
    if others := _in_trials(chosen):
        print(f"\n{_call_report.of_instances(others, with_loop=False)}")
    return 0


def _calls(args: argparse.Namespace, row: Row) -> str:
    if args.filters or row != Row():
        raise ValueError(
            "--call fixes the instances and the shapes; "
            "drop the filters, --tiles, --kept, --masked and --skipped"
        )
    names = list(CALLS if "all" in args.call else dict.fromkeys(args.call))
    return _call_report.of_calls(names, args.backend, args.loop)


def _cycles(args: argparse.Namespace, chosen: list[KernelSpec], row: Row) -> str:
    attention = [spec for spec in chosen if isinstance(spec, RowSpec)]
    others = _in_trials(chosen)
    if args.backend == "triton" or row != Row():
        if not attention:
            raise ValueError(
                "the filters select no attention instance, and only those take --backend triton "
                "or the shape of a row; use --call"
            )
        others = []
    if args.backend != "triton":
        _build.build_all([*attention, *others], args.arch, args.jobs)
    parts = []
    if attention:
        parts.append(_cycle_report.alone(attention, row, args.backend or "ck", args.loop))
    if others:
        parts.append(_call_report.of_instances(others, args.loop))
    return "\n\n".join(parts)


def _in_trials(chosen: list[KernelSpec]) -> list[KernelSpec]:
    """Those that run over no row of blocks. Prediction's count only if nothing else is chosen."""
    pre_passes = set(_prediction.instances())
    main = [spec for spec in chosen if spec not in pre_passes] or chosen
    return [spec for spec in main if not isinstance(spec, RowSpec)]


def _resources(spec: KernelSpec, code_object: bytes) -> list[str]:
    kernel = CodeObject.parse(code_object).kernel(spec.name)
    sizes = (kernel.vgprs, kernel.sgprs, kernel.lds_bytes, kernel.scratch_bytes)
    return [spec.name.removeprefix("sparge_"), *map(str, sizes), f"{kernel.occupancy():g}"]


def _counts(cost: TileCost | None, baseline: TileCost) -> list[str]:
    if cost is None:
        return ["-"] * len(_COST_TITLES)
    counts = (*(cost.instructions[kind] for kind in Category), cost.total)
    ratio = f"{cost.total / baseline.total:.3f}"
    return [*(f"{count:.0f}" for count in counts), ratio, str(cost.least_overlap)]
