import time
from pathlib import Path

import numpy as np
import pytest
import torch

from sparge_rocm.cli import main
from sparge_rocm.integrations import compare
from sparge_rocm.integrations._diffusion import frames as _frames
from sparge_rocm.integrations.diffusers import patch

if torch.cuda.is_available():  # `make test` installs them, but a GPU machine may be offline
    pytest.importorskip("diffusers")
    pytest.importorskip("skimage")

import diffusers
import tiny_diffusers as models
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

LAYERS = ["transformer_blocks.0.attn", "single_transformer_blocks.0.attn"]


def flux():
    """An image pipeline with random weights, and a request for two images of 48 x 32 pixels."""
    torch.manual_seed(0)
    transformer, _ = models.tiny(models.flux)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4,), latent_channels=1, norm_num_groups=1, shift_factor=0.0
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer)
    pipeline.set_progress_bar_config(disable=True)
    text = {"prompt_embeds": torch.randn(2, 20, 8), "pooled_prompt_embeds": torch.randn(2, 8)}
    return pipeline, {**text, "height": 48, "width": 32, "num_inference_steps": 2}


def pixels(pipeline, request, seed):
    generator = torch.Generator().manual_seed(seed)
    return pipeline(**request, generator=generator, output_type="np").images


@pytest.mark.parametrize("output_type", ["pil", "np", "pt"])
def test_it_finds_what_two_runs_by_hand_do(output_type):
    pipeline, request = flux()
    settings = {"config": models.SPARSE, "dense_steps": 0.5}
    dense = pixels(pipeline, request, 3)
    with patch(pipeline, report=True, **settings) as layers:
        sparse = pixels(pipeline, request, 3)
    if output_type == "pil":
        dense, sparse = ((x * 255).round() / 255 for x in (dense, sparse))

    found = compare(pipeline, {**request, "output_type": output_type}, seed=3, **settings)
    expected = [peak_signal_noise_ratio(*x, data_range=1) for x in zip(dense, sparse, strict=True)]
    assert np.ravel(found.frame_psnr) == pytest.approx(expected, abs=0.01)
    assert found.psnr == pytest.approx(
        peak_signal_noise_ratio(dense, sparse, data_range=1), abs=0.01
    )
    assert found.densities == layers.densities and list(found.densities) == LAYERS
    assert all(0 < x.attention_seconds < x.seconds for x in (found.dense, found.sparse))
    assert f"PSNR {found.psnr:.1f} dB" in str(found)


@pytest.mark.parametrize("form", ["pil", "np", "pt", "uint8", "channels first"])
def test_videos_of_every_form_are_the_same_frames(form):
    levels = torch.randint(256, (2, 5, 3, 6, 8), dtype=torch.uint8)
    last = levels.permute(0, 1, 3, 4, 2).numpy()
    frames = {
        "pil": [[Image.fromarray(x) for x in video] for video in last],
        "np": last / 255,
        "pt": levels / 255,
        "uint8": last,
        "channels first": (levels / 255).transpose(1, 2),
    }[form]
    torch.testing.assert_close(_frames.frames_of((frames,)), levels / 255)


def test_warming_up_is_not_timed_and_the_chosen_dense_kernel_is(monkeypatch):
    backends, clock, calls = _AttentionBackendRegistry._backends, [0.0], []
    native = backends[AttentionBackendName.NATIVE]

    def slow(**arguments):
        clock[0] += 1 if calls else 1000
        calls.append(1)
        return native(**arguments)

    monkeypatch.setitem(backends, AttentionBackendName.NATIVE, slow)
    now = time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0] + now() / 1e6)
    found = compare(*flux(), topk=0.3)
    times = found.dense.attention_seconds, found.dense.seconds, found.sparse.attention_seconds
    assert times == pytest.approx((4, 4, 0), abs=0.01)


def test_a_pipeline_is_left_as_it_was():
    pipeline, request = flux()
    pipeline.transformer.compile(backend=lambda *_: pytest.fail("it compiled"), fullgraph=True)
    state = torch.get_rng_state()
    with patch(pipeline, config=models.SPARSE, report=True) as layers:
        own, exact = compare(pipeline, request), compare(pipeline, request, topk=1.0)
        assert torch.equal(torch.get_rng_state(), state) and not layers.densities
        with torch.compiler.set_stance("force_eager"):
            pixels(pipeline, request, 0)
    assert own.densities == layers.densities and max(own.densities.values()) < 0.6
    assert exact.psnr > 70 and "No block was dropped" in str(exact)


@pytest.mark.parametrize("nothing", [None, ([None],)], ids=str)
def test_a_rank_that_gets_no_frames_still_has_its_times(nothing, monkeypatch):
    pipeline, request = flux()
    call = type(pipeline).__call__
    monkeypatch.setattr(type(pipeline), "__call__", lambda *x, **y: call(*x, **y) and nothing)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    found = compare(pipeline, request, topk=0.3)
    assert "attention" in str(found) and "PSNR" not in str(found)
    with pytest.raises(ValueError, match="last rank"):
        found.picture()


def test_the_picture_shows_the_worst_frame_beside_its_original():
    dense = torch.rand(1, 9, 3, 256, 256)
    sparse = dense.clone()
    sparse[0, 4] = 0.5
    picture = torch.from_numpy(np.array(_frames.side_by_side(dense, sparse)))
    assert picture.shape == (4 * 288, 3 * 262 + 6, 3)
    panels = [picture[288 + 26 : 288 + 282, left : left + 256] / 255 for left in (6, 268)]
    expected = [x[0, 4].permute(1, 2, 0) for x in (dense, sparse)]
    torch.testing.assert_close(panels, expected, atol=1 / 255, rtol=0)


def test_the_picture_never_replaces_an_input(tmp_path):
    pipeline, request = flux()
    Image.new("RGB", (32, 48), "red").save(path := tmp_path / "cat.png")
    before, editor = path.read_bytes(), diffusers.FluxImg2ImgPipeline.from_pipe(pipeline)
    with Image.open(path) as image:
        found = compare(editor, {**request, "image": image, "strength": 1.0}, topk=0.3)
    (tmp_path / "link.png").symlink_to(path)
    with pytest.raises(ValueError, match="would overwrite"):
        found.save_picture(tmp_path / "link.png")
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        ({"generator": torch.Generator()}, {}, "seed="),
        ({"output_type": "latent"}, {}, "no pixels"),
        ({}, {"height": 64}, "put it in request"),
        ({}, {"seed": 0.5}, "seed=0.5"),
        ({}, {"record": True}, "record=True"),
        ({}, {"topk": 7}, "topk=7"),
    ],
)
def test_wrong_arguments_are_named(change, settings, words):
    pipeline, request = flux()
    with pytest.raises((TypeError, ValueError), match=words):
        compare(pipeline, {**request, **change}, **settings)


def test_the_command_compares_a_script_s_video(tmp_path, capsys):
    script, picture = Path(__file__).parents[2] / "examples" / "wan.py", tmp_path / "out.png"
    size = ["--height", "256", "--width", "128", "--steps", "2", "--set", "guidance_scale=1"]
    sparsity = ["--topk", "0.3", "--dense-layers", "0", "--picture", str(picture)]
    assert main(["compare", f"{script}:tiny", *size, *sparsity]) == 0
    out = capsys.readouterr().out
    assert "blocks.0.attn1    1.000" in out and "worst of 5 frames" in out
    with Image.open(picture) as image:
        assert image.height == 4 * 288


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["mine.py:make", "--image", "cat.png", "--picture", "./cat.png"], "would overwrite"),
        (["mine.py:make", "--picture", "out.txt"], "use .png"),
        (["mine.py"], "mine.py:FUNCTION"),
        (["mine.py:make", "--dtype", "fp16"], "--dtype"),
        (["mine.py:make", "--frames", "5"], "num_frames"),
        (["."], "cannot load ."),
    ],
)
def test_the_command_names_what_is_wrong(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("from test_compare import flux as make")
    Image.new("RGB", (8, 8)).save("cat.png")
    assert main(["compare", *arguments]) == 1
    assert words in capsys.readouterr().err
