"""Run sparse attention on a real model's Q, K and V, and compare it with PyTorch's dense SDPA."""

import argparse
import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import sparge_rocm
from sparge_rocm._api.attn import used_pattern
from sparge_rocm._calibration.budget import REPORTED_QUANTILES, ROW_QUANTILE, row_quantiles
from sparge_rocm._core.config import DEFAULT_FIDELITY, default_cdf
from sparge_rocm._core.files import Data, write_files
from sparge_rocm._core.util import relative_l1
from sparge_rocm.cli import _block_map, _capture, _outputs, _qkv, _timing
from sparge_rocm.cli._arguments import positive_integer
from sparge_rocm.cli._capture import Activations

_DEFAULT_TOKENS = 8192
_EMULATED_TOKENS = 1024
_EMULATED_HEADS = 3
_NOT_DRAWN = "not drawn; it needs `pip install matplotlib`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model",
        help=f"a Hugging Face model, by name or folder (default: {_capture.DEFAULT_MODEL}, or with "
        f"--video {_capture.DEFAULT_VIDEO_MODEL})",
    )
    source.add_argument(
        "--qkv", type=Path, metavar="FILE", help="saved [B, H, S, D] tensors, in place of a model"
    )
    parser.add_argument(
        "--video",
        type=Path,
        metavar="CLIP",
        help="run a video encoder on this file, such as an mp4",
    )
    parser.add_argument("--layer", type=int, help="the model's layer (default: the middle one)")
    parser.add_argument(
        "--tokens",
        type=positive_integer,
        help=f"how many tokens (default: up to {_DEFAULT_TOKENS} for a model, all of a file)",
    )
    parser.add_argument(
        "--causal",
        action=argparse.BooleanOptionalAction,
        help="whether to mask causally, whatever the model or the file says",
    )
    rule = parser.add_mutually_exclusive_group()
    rule.add_argument("--topk", type=float, help="keep this fraction of each row's blocks")
    rule.add_argument("--cdf", type=float, help="keep blocks up to this predicted mass")
    parser.add_argument(
        "--picture",
        type=Path,
        default=Path("block_map.png"),
        metavar="FILE",
        help="where to draw the block map (default: %(default)s)",
    )
    parser.add_argument(
        "--save", type=Path, metavar="FILE", help="also save the tensors, for a later --qkv"
    )
    parser.add_argument(
        "--emulate",
        action="store_true",
        help="also run a slice through the gfx942 CK kernels in the emulator",
    )


def run(args: argparse.Namespace) -> int:
    config = sparge_rocm.SpargeConfig(topk=args.topk, cdf=args.cdf, min_tokens=0)
    picture = args.picture
    if not picture.suffix and (picture.is_file() or not picture.exists()):
        picture = picture.with_suffix(".png")
    if args.qkv and args.video:
        raise ValueError("--video goes through a model, but --qkv takes its place; give only one")
    model = args.model or (_capture.DEFAULT_VIDEO_MODEL if args.video else _capture.DEFAULT_MODEL)
    inputs = [args.qkv] if args.qkv else [*_capture.files_of(model), *filter(None, [args.video])]
    _outputs.check([("--picture", picture), ("--save", args.save)], inputs)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    title, saved = _from_file(args) if args.qkv else _from_model(model, args, device)
    causal = saved["causal"] if args.causal is None else args.causal
    files: dict[Path, Data] = {}
    if args.save:
        files[args.save] = _qkv.encode({**saved, "causal": causal}, args.save)
    options: dict[str, Any] = {"is_causal": causal, "scale": saved["scale"], "config": config}
    # Most CPUs have no fast 16-bit product, which would make SDPA an unfairly slow peer.
    dtype = torch.float32 if device == "cpu" else _half_dtype(saved["q"])
    q, k, v = (x.to(device, dtype) for x in (saved["q"], saved["k"], saved["v"]))

    backend = sparge_rocm.backend_for(q, k, v, **options)
    pattern = used_pattern(q, k, v, **options)
    rule = _rule(args, causal, pattern.orders is not None)
    kept = pattern.to_mask().cpu()
    visible = sparge_rocm.predict(q, k, **options, topk=1.0).to_mask().cpu()
    print(_block_map.as_text(kept, visible), end="\n\n")
    _show("input", title)
    _show("shapes", f"q {list(q.shape)}, k {list(k.shape)}, {'' if causal else 'not '}causal")
    _show("back end", f"{backend}, {str(dtype).removeprefix('torch.')} on {_device_name(device)}")
    _show("density", f"{pattern.density:.1%} of the visible blocks, at {rule}")
    _compare_with_sdpa(q, k, v, options)
    title, kind = f"{title}, {rule}", picture.suffix[1:] or "png"
    with contextlib.suppress(ImportError):
        files[picture] = _block_map.as_picture(kept, visible, title, kind)
    write_files(files)
    _show("picture", str(picture) if picture in files else _NOT_DRAWN)
    options["config"] = dataclasses.replace(config, regroup=pattern.orders is not None)
    return _emulate(saved, options) if args.emulate else 0


def _from_model(model: str, args: argparse.Namespace, device: str) -> tuple[str, Activations]:
    if args.video:
        tokens = args.tokens or _DEFAULT_TOKENS
        layer, saved = _capture.capture_video(model, args.video, args.layer, tokens, device)
        return f"{model} on {args.video.name}, layer {layer}", saved
    depth, longest = _capture.limits(model)
    layer = (depth - 1) // 2 if args.layer is None else args.layer
    tokens = args.tokens or min(_DEFAULT_TOKENS, longest)
    layers = _capture.capture_layers(model, [layer], tokens, device)
    return f"{model}, layer {layer}", layers[layer]


def _from_file(args: argparse.Namespace) -> tuple[str, Activations]:
    if args.layer is not None:
        raise ValueError("--layer chooses within a model, but a --qkv file is one layer; drop it")
    saved = _qkv.load(args.qkv)
    longest = max(saved["q"].shape[2], saved["k"].shape[2])
    if args.tokens and args.tokens > longest:
        raise ValueError(f"--tokens {args.tokens} is more than the {longest} in {args.qkv}")
    for name in ("q", "k", "v"):
        saved[name] = saved[name][:, :, : args.tokens]
    return str(args.qkv), saved


def _compare_with_sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]
) -> None:
    sparse = functools.partial(sparge_rocm.attn, q, k, v, **options)
    # Some of SDPA's fast kernels do not take grouped heads, so it gets them repeated in advance.
    keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    shared = {name: options[name] for name in ("is_causal", "scale")}
    dense = functools.partial(F.scaled_dot_product_attention, q, keys, values, **shared)

    _show_errors(sparse(), dense())
    ours, theirs = _timing.alternate({"sparse": sparse, "dense": dense}, q.device).values()
    times = f"{ours:.2f} ms with prediction, against SDPA's {theirs:.2f} ms"
    _show("speed-up", f"{theirs / ours:.2f}x: {times}")
    if q.is_cuda and theirs < 1:
        _show("note", "a layer this small is bound by launching; try `sparge-rocm bench`")


def _show_errors(out: torch.Tensor, dense: torch.Tensor) -> None:
    _show("error", f"{relative_l1(out, dense):.4f} relative L1 against SDPA")
    ours, theirs = (x.flatten(0, 1)[:, None] for x in (out, dense))  # all rows, as one head
    median, tail, worst = row_quantiles(ours, theirs, REPORTED_QUANTILES)[:, 0].tolist()
    _show("rows", f"{median:.4f} median, {tail:.4f} at the 99th percentile, {worst:.4f} at worst")
    tails = row_quantiles(out, dense, [ROW_QUANTILE])[0]
    _show("heads", f"{tails.max():.4f} at the 99th percentile in the worst, head {tails.argmax()}")


def _emulate(saved: Activations, options: dict[str, Any]) -> int:
    """Run the start of the first KV head's group. The status is 1 if anything is wrong."""
    from sparge_rocm import emulator, reference

    heads = min(saved["q"].shape[1] // saved["k"].shape[1], _EMULATED_HEADS)
    dtype = _half_dtype(saved["q"])
    q = saved["q"][:1, :heads, :_EMULATED_TOKENS].to(dtype)
    k, v = (x[:1, :1, :_EMULATED_TOKENS].to(dtype) for x in (saved["k"], saved["v"]))
    print(f"\nEmulating gfx942 on q {list(q.shape)}; a first run compiles the kernels.", flush=True)
    with emulator.emulate("gfx942") as gpu:
        out = sparge_rocm.attn(q, k, v, backend="ck", **options)
        launches = list(gpu.launches)
        pattern = sparge_rocm.predict(q, k, backend="ck", **options)
    for launch in launches:
        _show("kernel", f"{launch.kernel}: {launch.instructions.total():,} instructions")

    kept = pattern.to_mask()
    agreed = (kept & reference.predict(q, k, orders=pattern.orders, **options).to_mask()).sum()
    _show("blocks", f"{kept.sum()} kept, of which the float64 reference keeps {agreed}")
    expected, _ = reference.attn(q, k, v, chosen=pattern, **options)
    error = float((out - expected).abs().max())
    allowed = reference.tolerance(q, k, v, chosen=pattern, **options)
    _show("error", f"{error:.2e} at most against the reference; {allowed:.2e} is allowed")
    for finding in [*map(str, gpu.findings)] or ["none"]:
        _show("findings", finding)
    return 0 if error <= allowed and not gpu.findings else 1


def _half_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float16


def _device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return f"the CPU (threads: {torch.get_num_threads()})"


def _rule(args: argparse.Namespace, causal: bool, regrouped: bool) -> str:
    if args.topk is not None:
        rule = f"topk={args.topk:g}"
    elif args.cdf is None and regrouped:
        rule = f"fidelity={DEFAULT_FIDELITY:g}"
    else:
        rule = f"cdf={default_cdf(causal) if args.cdf is None else args.cdf:g}"
    return f"{rule}, regrouped" if regrouped else rule


def _show(label: str, text: str) -> None:
    print(f"{label:10}{text}", flush=True)
