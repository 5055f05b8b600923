"""A video clip as V-JEPA 2 takes it."""

import itertools
from pathlib import Path

import torch

FRAMES = 64

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def read(clip: Path, pixels: int) -> torch.Tensor:
    """[1, FRAMES, 3, pixels, pixels]: central squares, from twice as many first frames."""
    try:
        import av
    except ImportError as error:
        raise RuntimeError("Reading a clip needs PyAV: `pip install av`.") from error
    try:
        with clip.open("rb") as file, av.open(file, "r") as container:
            decoded = container.decode(video=0) if container.streams.video else ()
            frames = [
                _central_square(torch.from_numpy(frame.to_ndarray(format="rgb24")), pixels)
                for frame in itertools.islice(decoded, 2 * FRAMES)
            ]
    except (av.FFmpegError, OSError) as error:
        raise ValueError(f"Cannot read {clip} as a video: {error.strerror}") from error
    if not frames:
        raise ValueError(f"Cannot read {clip} as a video: it has no frames")
    chosen = torch.cat([frames[i * len(frames) // FRAMES] for i in range(FRAMES)])
    mean, std = (torch.tensor(x)[:, None, None] for x in (IMAGENET_MEAN, IMAGENET_STD))
    return ((chosen - mean) / std)[None]


def _central_square(frame: torch.Tensor, pixels: int) -> torch.Tensor:
    side = min(frame.shape[:2])
    top, left = ((length - side) // 2 for length in frame.shape[:2])
    square = frame[top : top + side, left : left + side].permute(2, 0, 1)[None] / 255
    return torch.nn.functional.interpolate(square, pixels, mode="bilinear", antialias=True)
