from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from sparge_rocm.cli import _clip, _qkv

av = pytest.importorskip("av")


def write_clip(path, frames, height=48, width=80):
    """Frame i is grey level 2 i, with white margins beside its central square."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 25, width=width, height=height, pix_fmt="bgr0")
        for i in range(frames):
            picture = np.full((height, width, 3), 255, np.uint8)
            picture[:, (width - height) // 2 : (width + height) // 2] = min(2 * i, 255)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())


@pytest.fixture
def model(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 3}
    sizes |= {f"pred_{name}": value for name, value in sizes.items()}
    transformers.VJEPA2Model(transformers.VJEPA2Config(**sizes)).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.mark.parametrize(("frames", "step"), [(140, 2), (64, 1), (16, 0.25)])
def test_a_clip_of_any_length_gives_64_central_squares(tmp_path, frames, step):
    write_clip(tmp_path / "clip.mkv", frames)
    found = _clip.read(tmp_path / "clip.mkv", 32)
    assert found.shape == (1, 64, 3, 32, 32)
    red = 255 * (found[0, :, 0] * 0.229 + 0.485)
    expected = 2 * (step * torch.arange(64.0)).floor()
    torch.testing.assert_close(red, expected[:, None, None].expand_as(red), atol=0.01, rtol=0)


def test_demo_runs_a_video_encoder_and_regroups(cli, model):
    write_clip("a clip.mkv", 20)
    outcome = cli("demo", "--video", "a clip.mkv", "--model", model, "--save", "saved.pt")
    assert outcome.status == 0, outcome.err
    assert outcome.field("input").endswith("a clip.mkv, layer 1")
    assert "q [1, 2, 8192, 32], k [1, 2, 8192, 32], not causal" in outcome.field("shapes")
    assert outcome.field("density").endswith("fidelity=0.6, regrouped")
    assert _qkv.load(Path("saved.pt"))["causal"] is False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--video", "missing.mp4"], "No such file"),
        (["--video", "notes.mp4"], "Cannot read notes.mp4 as a video"),
        (["--video", "notes.mp4", "--save", "notes.mp4"], "notes.mp4"),
        (["--video", "notes.mp4", "--layer", 3], "has layers 0 to 2"),
        (["--video", "notes.mp4", "--tokens", 5], "at least 32"),
    ],
)
def test_a_bad_clip_or_request_is_named(cli, model, arguments, message):
    Path("notes.mp4").write_text("not a video")
    assert message in cli("demo", "--model", model, *arguments).error
    assert Path("notes.mp4").read_text() == "not a video"
