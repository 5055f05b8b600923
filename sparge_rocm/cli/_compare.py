"""Run an image or video pipeline dense and sparse from one seed, and show what sparsity changes.

Prints each layer's density, the time in attention and the PSNR, and draws frames side by side.
"""

import argparse
import ast
import contextlib
import importlib.util
import inspect
import json
import runpy
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from sparge_rocm._core.checks import BACKENDS
from sparge_rocm.cli import _outputs
from sparge_rocm.cli._arguments import positive_integer
from sparge_rocm.cli._bench._cases import DTYPES
from sparge_rocm.cli._bench._machine import describe_machine
from sparge_rocm.integrations import Layers, compare
from sparge_rocm.integrations._diffusion import frames
from sparge_rocm.integrations.diffusers import _transformers

_REQUEST = {
    "prompt": "prompt",
    "steps": "num_inference_steps",
    "height": "height",
    "width": "width",
    "frames": "num_frames",
    "image": "image",
}
_SETTINGS = (
    *("topk", "cdf", "configs", "dense_steps", "dense_last_steps", "dense_layers"),
    *("reuse_patterns", "reuse_orders", "backend"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pipeline",
        help="a diffusers pipeline's folder or name on the hub, or FILE.py:FUNCTION for a function "
        "that returns a pipeline, alone or with a dict of its arguments",
    )
    add = parser.add_argument_group("what to generate").add_argument
    add("--prompt")
    for name in ("steps", "height", "width", "frames"):
        add(f"--{name}", type=positive_integer, metavar="N")
    add("--image", type=Path, metavar="FILE", help="to edit or animate")
    add(
        "--set",
        type=_argument,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="any other argument of the pipeline, such as guidance_scale=5",
    )
    add("--seed", type=int, default=0, help="(default: %(default)s)")

    group = parser.add_argument_group("sparsity, as for sparge_rocm.integrations.diffusers.patch")
    rule, add = group.add_mutually_exclusive_group(), group.add_argument
    rule.add_argument("--topk", type=float, help="keep this share of the blocks")
    rule.add_argument("--cdf", type=float, help="keep this share of the predicted mass")
    add("--configs", type=Path, metavar="FILE", help="a calibration")
    add(
        "--dense-steps", type=_steps, metavar="N", help="a count such as 10, or a share such as 0.2"
    )
    add("--dense-last-steps", type=_steps, metavar="N")
    add("--dense-layers", nargs="+", metavar="LAYER", help="by path or number")
    add("--reuse-patterns", type=int, metavar="STEPS")
    add("--reuse-orders", type=int, metavar="STEPS")
    add("--backend", choices=BACKENDS, help="of the sparse calls")

    add = parser.add_argument_group("loading a folder or a name").add_argument
    add("--dtype", choices=DTYPES, help="(default: bf16 on a GPU, fp32 on a CPU)")
    add("--offload", action="store_true", default=None, help="keep idle models on the CPU")
    add("--dense-backend", metavar="NAME", help="diffusers' attention back end, such as flash")
    parser.add_argument(
        "--picture", type=Path, default=Path("compare.png"), help="(default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    _outputs.check([("--picture", args.picture)], _inputs(args))
    frames.picture_format(args.picture)
    settings = {name: x for name in _SETTINGS if (x := getattr(args, name)) is not None}
    Layers(topk=args.topk, cdf=args.cdf, configs=args.configs)  # checked before the long load
    given = {to: x for name, to in _REQUEST.items() if (x := getattr(args, name)) is not None}
    if args.image is not None:
        from PIL import Image, ImageOps

        with Image.open(args.image) as image:
            given["image"] = ImageOps.exif_transpose(image).convert("RGB")
    pipeline, request = _from_script(args) if _script(args.pipeline) else (_pretrained(args), {})
    request = {**request, **given, **dict(args.set)}
    if callable(pipeline):
        try:
            inspect.signature(pipeline).bind(**request)
        except TypeError as error:
            raise ValueError(f"{type(pipeline).__name__} cannot be called so: {error}") from error

    comparison = compare(pipeline, request, seed=args.seed, **settings)
    if dist.is_initialized() and dist.get_rank() < dist.get_world_size() - 1:
        return 0
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    print(f"{args.pipeline}, seed {args.seed}, on {describe_machine(device)['device']}\n")
    print(comparison)
    comparison.save_picture(args.picture)
    print(f"Wrote {args.picture}")
    return 0


def _inputs(args: argparse.Namespace) -> list[Path]:
    source = Path(script[0] if (script := _script(args.pipeline)) else args.pipeline)
    named = [Path(x) for _, x in args.set if isinstance(x, str)]
    return [source, *named, *(x for x in (args.image, args.configs) if x is not None)]


def _script(pipeline: str) -> tuple[str, str] | None:
    file, _, function = (f"{pipeline}:" if pipeline.endswith(".py") else pipeline).rpartition(":")
    return (file, function) if file.endswith(".py") else None


def _from_script(args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    for name in ("dtype", "offload", "dense_backend"):
        if getattr(args, name) is not None:
            raise ValueError(
                f"--{name.replace('_', '-')} is for a folder or a name; set it in {args.pipeline}"
            )
    file, name = _script(args.pipeline) or ("", "")
    if not callable(function := runpy.run_path(file).get(name)):
        raise ValueError(f"{file} has no function {name!r}; name one as {file}:FUNCTION")
    made = function()
    return made if isinstance(made, tuple) and len(made) == 2 else (made, {})


def _pretrained(args: argparse.Namespace) -> Any:
    try:
        from diffusers import DiffusionPipeline
    except ImportError as error:
        raise ImportError(f"{args.pipeline} is loaded by diffusers; pip install it") from error

    on_gpu = torch.cuda.is_available()
    if args.offload and not on_gpu:
        raise ValueError("--offload moves models to and from a GPU, and there is none")
    dtype = DTYPES[args.dtype or ("bf16" if on_gpu else "fp32")]
    try:
        pipeline = DiffusionPipeline.from_pretrained(args.pipeline, dtype=dtype)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        if importlib.util.find_spec("accelerate") is None:
            reason += " (some models also need `pip install accelerate`)"
        raise ValueError(
            f"cannot load {args.pipeline} as a diffusers pipeline: {reason}"
        ) from error
    if args.dense_backend is not None:
        for transformer in _transformers(pipeline).values():
            transformer.set_attention_backend(args.dense_backend)  # type: ignore[operator]
    if args.offload:
        pipeline.enable_model_cpu_offload()
    return pipeline.to("cuda") if on_gpu and not args.offload else pipeline


def _argument(text: str) -> tuple[str, Any]:
    """A value as JSON or Python writes it, or else a string."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(SyntaxError, TypeError, ValueError):
            return name, parse(value)
    return name, value


def _steps(text: str) -> float:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a count nor a share") from None
