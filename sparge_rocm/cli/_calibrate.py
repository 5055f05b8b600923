"""Find each layer's per-head thresholds for an error budget, and write them to a config file."""

import argparse
import ast
import dataclasses
import itertools
import math
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import sparge_rocm
from sparge_rocm._api.attn import used_pattern
from sparge_rocm._calibration import search
from sparge_rocm._calibration.budget import REPORTED_QUANTILES, ROW_QUANTILE, Budget
from sparge_rocm._core.config import RULES, SpargeConfig, rule_of, with_rule
from sparge_rocm.cli import _capture, _outputs, _qkv
from sparge_rocm.cli._arguments import positive_integer
from sparge_rocm.cli._capture import Activations

_DEFAULT_TOKENS = 8192
_SUFFIXES = (".pt", ".pth", ".safetensors")
_FOUND = (*RULES, "pv_threshold")
_SETTABLE = [field.name for field in dataclasses.fields(SpargeConfig) if field.name not in _FOUND]
_CONSTANTS = {"none": "None", "null": "None", "true": "True", "false": "False"}
_TITLES = {0.5: "row median", 1.0: "worst row"}

Layers = Iterator[tuple[str, list[Activations]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-l1",
        type=float,
        required=True,
        metavar="X",
        help="the relative L1 error allowed in each head, such as 0.05",
    )
    parser.add_argument(
        "--max-row-l1",
        type=float,
        metavar="X",
        help="also limit the relative L1 error of single rows, which a head's mean can hide",
    )
    parser.add_argument(
        "--row-quantile",
        type=float,
        default=ROW_QUANTILE,
        metavar="Q",
        help="the share of each head's rows that must meet --max-row-l1 (default: %(default)s)",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--qkv",
        nargs="+",
        action="extend",
        metavar="[LAYER=]PATH",
        help="saved [B, H, S, D] tensors, or folders of them; the layer's name defaults to that of "
        "the file or folder, and files with the same layer name are samples of one layer",
    )
    source.add_argument("--model", help="a Hugging Face language model, by name or folder")
    parser.add_argument(
        "--layers", type=int, nargs="+", metavar="N", help="the model's layers (default: all)"
    )
    parser.add_argument(
        "--tokens",
        type=positive_integer,
        help=f"how many tokens the model reads (default: up to {_DEFAULT_TOKENS})",
    )
    parser.add_argument(
        "--causal",
        action=argparse.BooleanOptionalAction,
        help="whether to mask causally, whatever the model or the files say",
    )
    parser.add_argument(
        "--rule",
        choices=RULES,
        help="the selection rule to calibrate (default: cdf, or fidelity with --set regroup=true)",
    )
    parser.add_argument(
        "--set",
        type=_setting,
        nargs="+",
        action="extend",
        default=[],
        metavar="FIELD=VALUE",
        help="other fields of SpargeConfig, such as pv_skip=warp block_m=64 fill=false",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("sparge_configs.json"),
        metavar="FILE",
        help="the config file to write (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    budget = Budget.checked(args.max_l1, args.max_row_l1, args.row_quantile)
    config = SpargeConfig(**dict(args.set))
    if args.rule:
        config = with_rule(config, args.rule, 1.0)
    files = _sample_files(args) if args.qkv else {}
    inputs = itertools.chain(*files.values()) if args.qkv else _capture.files_of(args.model)
    _outputs.check([("--output", args.output)], inputs)
    if args.output.exists() and not args.output.is_file():
        raise ValueError(f"--output {args.output} is not a regular file")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    names, layers = _from_files(files) if args.qkv else _from_model(args, device)

    width = max(map(len, ["layer", *names]))
    quantiles = sorted({*REPORTED_QUANTILES, budget.row_quantile})
    titles = (f"{_TITLES.get(x, f'row {100 * x:g}%'):>10}" for x in quantiles)
    print(f"{'layer':{width}}  samples  density  worst L1  dense heads", *titles, sep="  ")
    configs, densities = {}, []
    for name, saved in tqdm(layers, "Calibrating", len(names), leave=False, unit="layer"):
        try:
            result, density = _fit_layer(saved, config, budget, quantiles, args.causal, device)
        except (TypeError, ValueError) as error:
            raise ValueError(f"layer {name}: {error}") from error
        configs[name], errors, rows = result
        assert rows is not None
        densities.append(density)
        dense = f"{getattr(configs[name], str(rule_of(configs[name]))).count(1.0)} of {len(errors)}"
        line = f"{name:{width}}  {len(saved):7}  {density:7.1%}  {errors.max():8.4f}  {dense:>11}"
        tqdm.write("  ".join([line, *(f"{x:10.4f}" for x in rows.amax(1))]))
    sparge_rocm.save_configs(configs, args.output)
    print(f"\nWrote {args.output}. Mean density: {statistics.fmean(densities):.1%}.")
    return 0


def _setting(text: str) -> tuple[str, Any]:
    """A word, or a value as Python or JSON writes it."""
    field, equals, value = map(str.strip, text.partition("="))
    if not equals or field not in _SETTABLE:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not FIELD=VALUE with one of the fields {', '.join(_SETTABLE)}"
        )
    if isinstance(getattr(SpargeConfig, field), str):
        return field, value.strip("'\"").lower()
    python = re.sub("[a-z]+", lambda word: _CONSTANTS.get(word[0], word[0]), value.lower())
    try:
        return field, ast.literal_eval(python)
    except (SyntaxError, TypeError, ValueError):  # the config says what the field takes
        return field, value


def _fit_layer(
    saved: list[Activations],
    config: SpargeConfig,
    budget: Budget,
    quantiles: Sequence[float],
    causal: bool | None,
    device: str,
) -> tuple[search.Calibration, float]:
    """The calibration, and its mean density over the samples."""
    causal = _shared("causal", [x["causal"] if causal is None else causal for x in saved])
    scales = [x["q"].shape[3] ** -0.5 if x["scale"] is None else x["scale"] for x in saved]
    arguments = {"is_causal": causal, "scale": _shared("scale", scales)}
    samples = [_operands(x, device) for x in saved]
    result = search.fit(samples, budget, config, arguments, quantiles)
    sparse = dataclasses.replace(result.config, min_tokens=0)
    patterns = (used_pattern(*sample, config=sparse, **arguments) for sample in samples)
    return result, statistics.fmean(pattern.density for pattern in patterns)


def _shared(name: str, values: list[Any]) -> Any:
    if any(not math.isclose(value, values[0], rel_tol=1e-6) for value in values):
        raise ValueError(
            f"its samples disagree on {name}: {values}; give them separate layer names"
        )
    return values[0]


def _operands(saved: Activations, device: str) -> tuple[torch.Tensor, ...]:
    """Most CPUs have no fast 16-bit product, and the GPU kernels take nothing else."""
    dtype = saved["q"].dtype
    if device == "cpu" or dtype.itemsize != 2:
        dtype = torch.float32 if device == "cpu" else torch.float16
    return tuple(x.to(device, dtype) for x in (saved["q"], saved["k"], saved["v"]))


def _from_model(args: argparse.Namespace, device: str) -> tuple[list[str], Layers]:
    depth, longest = _capture.limits(args.model)
    tokens = args.tokens or min(_DEFAULT_TOKENS, longest)
    captured = _capture.capture_layers(args.model, args.layers or range(depth), tokens, device)
    return list(map(str, captured)), ((str(layer), [x]) for layer, x in captured.items())


def _from_files(files: dict[str, list[Path]]) -> tuple[list[str], Layers]:
    """Only one layer's samples are in memory at a time."""
    return list(files), ((name, list(map(_qkv.load, paths))) for name, paths in files.items())


def _sample_files(args: argparse.Namespace) -> dict[str, list[Path]]:
    for option in ("layers", "tokens"):
        if getattr(args, option) is not None:
            raise ValueError(f"--{option} applies to --model, not to --qkv files; drop it")
    files: dict[str, list[Path]] = {}
    for text in args.qkv:
        name, paths = _layer_files(text)
        files.setdefault(name, []).extend(paths)
    return files


def _layer_files(text: str) -> tuple[str, list[Path]]:
    name, equals, rest = text.partition("=")
    if not equals or Path(text).exists():
        name, rest = "", text
    path = Path(rest).expanduser()
    if path.is_file():
        return name or path.stem, [path]
    if not rest or not path.is_dir():
        raise ValueError(f"--qkv {text}: there is no such file or folder")
    entries = sorted(path.iterdir())
    paths = [x for x in entries if x.suffix in _SUFFIXES and x.name[0] != "."]
    if skipped := [x.name + "/" * x.is_dir() for x in entries if x not in paths]:
        _outputs.warn(
            f"skipping {', '.join(skipped)} in {path}; of a folder, only its own "
            f"{', '.join(_SUFFIXES)} files are read, and no hidden ones"
        )
    if not paths:
        raise ValueError(f"--qkv {text}: the folder holds no {', '.join(_SUFFIXES)} file")
    return name or Path(os.path.abspath(path)).name, paths
