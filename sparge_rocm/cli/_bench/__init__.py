"""Time sparse attention beside the device's best dense kernel and FlexAttention, and write CSV.

Options that take several values are swept. Sparse times include prediction and quantisation.
"""

import argparse
import csv
import dataclasses
import importlib
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from sparge_rocm import SpargeConfig
from sparge_rocm._core.checks import BACKENDS
from sparge_rocm._core.files import write_files
from sparge_rocm.cli import _outputs
from sparge_rocm.cli._arguments import positive_integer
from sparge_rocm.cli._bench import _contest, _serving
from sparge_rocm.cli._bench._cases import BARE, DTYPES, SUITES, Case, sweep
from sparge_rocm.cli._bench._contest import Referee
from sparge_rocm.cli._bench._measure import SETTINGS, Row, measure

_SHAPES = {"cuda": (2, 32, 16384, 128), "cpu": (1, 8, 8192, 64)}
_SUITES: dict[str, Sequence[Case | _serving.Case]] = {**SUITES, "serving": _serving.CASES}
_PATTERNS = ("backward", "ranges", "mla", "qsa", "host")  # modules here that have `contests`


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--shape",
        type=positive_integer,
        nargs=4,
        metavar=("B", "H", "S", "D"),
        help="of Gaussian inputs (default: 2 32 16384 128 on a GPU, 1 8 8192 64 on a CPU)",
    )
    source.add_argument("--qkv", type=Path, metavar="FILE", help="saved tensors, as for demo")
    source.add_argument(
        "--suite",
        nargs="+",
        choices=[*_SUITES, "all"],
        help="fixed cases, those of docs/results/benchmarks.md, in place of a sweep",
    )
    source.add_argument(
        "--patterns",
        nargs="+",
        choices=[*_PATTERNS, "all"],
        help="fixed cases for training, given patterns and host time, in a CSV format of their own",
    )
    add("--dtype", choices=DTYPES, help="(default: fp16 on a GPU, fp32 on a CPU)")
    add("--layout", choices=("bhsd", "bshd"))
    add("--causal", action=argparse.BooleanOptionalAction)
    add("--repeat", type=positive_integer, help="copies of the batch, to fill the device")
    add(
        "--defaults",
        action="store_true",
        default=None,
        help="start from SpargeConfig(), not from the mean predictor with no fill or forced blocks",
    )
    rule = parser.add_mutually_exclusive_group()
    rule.add_argument("--topk", type=float, nargs="+", help="(default: 0.1 0.25 0.4 0.6 0.9)")
    rule.add_argument("--cdf", type=float, nargs="+")
    rule.add_argument("--default-rule", action="store_true", default=None, help="give no rule")
    add("--regroup", action=argparse.BooleanOptionalAction, help="(default: as in the config)")
    add("--quant", nargs="+", choices=("none", "int8", "int8_fp8"))
    add("--pv-skip", nargs="+", choices=("none", "warp", "block"))
    add("--pipeline", nargs="+", choices=("vsa", "jenga"))
    add("--block-m", type=int, nargs="+", choices=(64, 128, 256), help="256 has 64 keys a block")
    add("--backend", choices=BACKENDS, default="auto")
    add("--no-flex", action="store_true", help="leave out FlexAttention, which compiles slowly")
    add("--rounds", type=positive_integer, default=5, help="(default: %(default)s)")
    add("--out", type=Path, default=Path("bench.csv"), help="(default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _outputs.check([("--out", args.out)], [args.qkv] if args.qkv else [])
    rows: list[Any] = []
    referee = Referee()
    cases = _hold_contests if args.patterns else _measure_cases
    for measured, table in cases(args, device, referee):
        tqdm.write(table)
        rows += measured
        _write(rows, args.out)  # after every case, so that an interrupted run keeps its results
    if rows:
        print(f"Wrote {len(rows)} rows to {args.out}")
    if referee.wrong:
        raise RuntimeError(f"wrong results were left out: {'; '.join(referee.wrong)}")
    return 0


def _measure_cases(
    args: argparse.Namespace, device: torch.device, referee: Referee
) -> Iterator[tuple[Sequence[Any], str]]:
    if args.suite:
        _refuse_settings(args, "--suite")
        names = _SUITES if "all" in args.suite else args.suite
        cases = list(itertools.chain.from_iterable(_SUITES[name] for name in names))
    else:
        cases = [_from_arguments(args, device)]
    for case in tqdm(cases, desc="Measuring", unit="case", leave=False):
        if isinstance(case, _serving.Case):
            rows = _serving.measure(case, device, args.backend, args.rounds, referee)
        else:
            flex = case.flex and not args.no_flex and device.type != "cpu"
            case = dataclasses.replace(case, flex=flex)
            rows = measure(case, device, args.backend, args.rounds, referee)
        if rows:
            yield rows, _table(rows)


def _hold_contests(
    args: argparse.Namespace, device: torch.device, referee: Referee
) -> Iterator[tuple[Sequence[Any], str]]:
    _refuse_settings(args, "--patterns")
    if args.backend != "auto" or args.no_flex:
        raise ValueError("--patterns fixes its methods, so it cannot take --backend or --no-flex")
    names = _PATTERNS if "all" in args.patterns else args.patterns
    for name in tqdm(names, desc="Measuring", unit="suite", leave=False):
        for contest in importlib.import_module(f"{__name__}._{name}").contests(device):
            if results := _contest.hold(name, contest, device, args.rounds, referee):
                yield results, _contest.table(results)


def _refuse_settings(args: argparse.Namespace, flag: str) -> None:
    for name in (
        "dtype",
        "layout",
        "causal",
        "repeat",
        "defaults",
        "default_rule",
        "regroup",
        *SETTINGS,
    ):
        if getattr(args, name, None) is not None:
            raise ValueError(
                f"{flag} fixes its cases, so it cannot take --{name.replace('_', '-')}"
            )


def _from_arguments(args: argparse.Namespace, device: torch.device) -> Case:
    swept = {name: values for name in SETTINGS if (values := getattr(args, name, None))}
    if args.regroup is not None:
        swept["regroup"] = [args.regroup]
    if args.cdf is None and not args.default_rule:
        swept.setdefault("topk", (0.1, 0.25, 0.4, 0.6, 0.9))
    return Case(
        "sweep",
        args.qkv or tuple(args.shape or _SHAPES[device.type]),
        sweep(SpargeConfig() if args.defaults else BARE, **swept),
        dtype=args.dtype or ("fp32" if device.type == "cpu" else "fp16"),
        layout=args.layout or "bhsd",
        causal=args.causal,
        flex=True,
        repeat=args.repeat or 1,
    )


def _write(rows: list[Any], path: Path) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(field.name for field in dataclasses.fields(rows[0]))
    for row in rows:
        writer.writerow(f"{x:.5g}" if isinstance(x, float) else x for x in dataclasses.astuple(row))
    write_files({path: text.getvalue().encode(errors="surrogateescape")})


def _table(rows: list[Row]) -> str:
    first = rows[0]
    lines = [f"\n{first.suite}: {first.case}, {first.device}"]
    for row in rows:
        lines.append(
            f"  {row.name:58} density {row.density:5.3f}"
            f" {row.ms:9.3f} ms {row.speedup:6.2f}x {row.tflops:7.2f} TFLOP/s  L1 {row.error:.3f}"
        )
    return "\n".join(lines)
