"""What a pipeline generates, as frames: how far two results differ, and a picture of both."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING:
    from PIL import Image

_FIELDS = ("frames", "images", "videos", "video")
_CHANNELS = (1, 3, 4)
_SLACK = 0.1  # resampling can overshoot 0 and 1

_ROWS = 4
_PANEL = 256, 1024  # the least and the most pixels on a frame's longer side
_GAIN = 4
_GAP, _CAPTION = 6, 26


def frames_of(result: Any) -> torch.Tensor:
    """float32 [items, frames, channels, height, width] from 0 to 1. An image is one frame."""
    pixels = next((getattr(result, name) for name in _FIELDS if hasattr(result, name)), result)
    pixels = pixels[0] if isinstance(pixels, tuple) and pixels else pixels
    items = pixels if isinstance(pixels, list) else [pixels]
    if torch.distributed.is_initialized() and all(x is None for x in items):
        return torch.empty(0, 0, 3, 0, 0)  # another rank has them
    x = _stacked(pixels)
    channels = [dim for dim in (-3, -1, -4) if 3 <= x.dim() <= 5 and -dim <= x.dim()]
    channels = [dim for dim in channels if x.shape[dim] in _CHANNELS]
    if not channels or not x.numel():
        raise ValueError(
            f"the pipeline's output has shape {tuple(x.shape)}, which is no image or video; "
            'use output_type="pil", "np" or "pt"'
        )
    x = x.movedim(channels[0], -3)
    x = x / 255 if x.dtype == torch.uint8 else x.float()
    if x.min() < -_SLACK or x.max() > 1 + _SLACK:
        raise ValueError(
            f"the pipeline's output runs from {x.min():.3g} to {x.max():.3g}, where pixels run "
            'from 0 to 1; use output_type="pil", "np" or "pt"'
        )
    return x if x.dim() == 5 else x.reshape(-1, 1, *x.shape[-3:])


def _stacked(pixels: Any) -> torch.Tensor:
    if isinstance(pixels, torch.Tensor):
        return pixels.detach().to("cpu", copy=True)  # a pipeline may write there again
    if isinstance(pixels, np.ndarray):
        return torch.from_numpy(pixels.copy())
    if isinstance(pixels, list | tuple) and pixels:
        return torch.stack([_stacked(x) for x in pixels])
    if hasattr(pixels, "getbands"):
        return torch.from_numpy(np.array(pixels.convert("RGB"))).permute(2, 0, 1)
    raise TypeError(
        f"the pipeline returned a {type(pixels).__name__}; it must return images or frames, as "
        "PIL images, arrays or tensors"
    )


def squared_errors(dense: torch.Tensor, sparse: torch.Tensor) -> torch.Tensor:
    """The mean of each frame, as float64 [items, frames]."""
    pairs = zip(dense.flatten(0, 1), sparse.flatten(0, 1), strict=True)
    errors = [float((a.double() - b).square().mean()) for a, b in pairs]
    return torch.tensor(errors, dtype=torch.float64).view(dense.shape[:2])


def psnr(squared_error: torch.Tensor) -> float:
    return float(-10 * squared_error.log10())


def decibels(value: float) -> str:
    if math.isnan(value):
        return "undefined (NaN pixels)"
    return "infinite (identical)" if value == math.inf else f"{value:.1f} dB"


def side_by_side(dense: torch.Tensor, sparse: torch.Tensor) -> "Image.Image":
    """A row for the worst frame and for some evenly spread ones: dense, sparse and difference."""
    from PIL import Image, ImageDraw, ImageFont

    errors = squared_errors(dense, sparse).flatten()
    (items, frames), worst = dense.shape[:2], int(errors.argmax())
    shown = torch.linspace(0, len(errors) - 1, min(_ROWS, len(errors))).round().int().tolist()
    shown[min(range(len(shown)), key=lambda row: abs(shown[row] - worst))] = worst

    longer = max(dense.shape[-2:])
    zoom = min(max(longer, _PANEL[0]), _PANEL[1]) / longer
    height, width = (max(1, round(side * zoom)) for side in dense.shape[-2:])
    across, down = max(width, _PANEL[0]) + _GAP, height + _CAPTION + _GAP
    picture = Image.new("RGB", (3 * across + _GAP, len(shown) * down), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(14)
    resampling = Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.LANCZOS
    for row, number in enumerate(shown):
        item, frame = divmod(number, frames)
        a, b = (x[item, frame, :3].expand(3, -1, -1) for x in (dense, sparse))
        place = [f"item {item}"] * (items > 1) + [f"frame {frame}"] * (frames > 1)
        remark = ", the worst" * (number == worst and len(errors) > 1 and bool(errors[worst] > 0))
        panels = {
            ", ".join(["dense", *place]): a,
            f"sparse, PSNR {decibels(psnr(errors[number]))}{remark}": b,
            f"difference x {_GAIN}": (a - b).abs() * _GAIN,
        }
        for column, (caption, pixels) in enumerate(panels.items()):
            left, top = _GAP + column * across, row * down
            levels = (pixels.nan_to_num(1).clamp(0, 1) * 255).round().byte().permute(1, 2, 0)
            panel = Image.fromarray(levels.numpy()).resize((width, height), resampling)
            picture.paste(panel, (left, top + _CAPTION))
            draw.text((left, top + _GAP), caption, "black", font)
    return picture


def picture_format(path: Path) -> str:
    from PIL import Image

    name = Image.registered_extensions().get(path.suffix.lower())
    if name not in Image.SAVE:
        raise ValueError(f"{path} has no suffix that names a picture's format; use .png or .jpg")
    return str(name)
