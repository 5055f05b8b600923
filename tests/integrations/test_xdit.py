"""xDiT's own models, exchange and ring, on four gloo ranks. `check_` functions run on every one."""

import copy
import functools
import importlib
import pickle
import types
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import random_qkv, relative_l1, xdit
from support.ranks import Ranks
from torch.testing import assert_close

from sparge_rocm import SpargeConfig, attn, save_configs
from sparge_rocm.integrations import _layers, diffusers
from sparge_rocm.integrations.xdit import patch, unpatch

if torch.cuda.is_available():
    pytest.skip("these ranks compute on the CPU", allow_module_level=True)

import tiny_diffusers as models
from diffusers import AutoencoderKLCogVideoX, CogVideoXDDIMScheduler, CogVideoXPipeline

SMALL = SpargeConfig(block_m=64, block_n=64)
PER_HEAD = replace(SMALL, cdf=(0.7, 0.6, 0.2, 0.1))
ULYSSES = {"ulysses_degree": 2, "data_parallel_degree": 2}
HYBRID = {"ulysses_degree": 2, "ring_degree": 2}
WRAPPERS = {
    "wan": ("wan", "xFuserWanTransformer3DWrapper", {}),
    "hunyuan": ("hunyuan_video", "xFuserHunyuanVideoTransformer3DWrapper", {}),
    "hunyuan15": ("hunyuan_video15", "xFuserHunyuanVideo15Transformer3DWrapper", {}),
    "ltx2": ("ltx2", "xFuserLTX2VideoTransformer3DWrapper", {"rope_type": "split"}),
    "minimax": ("minimax_h3", "xFuserMiniMaxH3Transformer3DWrapper", {}),
    "flux": ("flux", "xFuserFlux1Transformer2DWrapper", {}),
    "flux2": ("flux2", "xFuserFlux2Transformer2DWrapper", {}),
    "qwen": ("qwen", "xFuserQwenImageTransformerWrapper", {}),
    "z_image": ("z_image", "xFuserZImageTransformer2DWrapper", {}),
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(4, tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


def tiny(name, heads=4):
    """xDiT's class for that family, and a function that runs it."""
    plain, run = models.tiny(getattr(models, name), heads=heads)
    module, kind, changes = WRAPPERS[name]
    module = importlib.import_module(
        f"xfuser.model_executor.models.transformers.transformer_{module}"
    )
    config = {name: x for name, x in plain.config.items() if name[0] != "_"} | changes
    kind = getattr(module, kind)
    model = kind(**config) if name == "z_image" else kind.from_config(config)
    model.load_state_dict(plain.state_dict())
    return model.eval(), functools.partial(run, model=model)


class Joint(torch.nn.Module):
    """One layer, whose output is that of `USP` itself. Its states hold q, k and v."""

    class Attention(torch.nn.Module):
        heads = 4

        def forward(self, hidden_states, encoder_hidden_states, first, split, **options):
            from xfuser.model_executor.layers.usp import USP

            image, text = (
                x.unflatten(2, (3, -1, 16)).permute(2, 0, 3, 1, 4)
                for x in (hidden_states, encoder_hidden_states)
            )
            if split:
                return USP(*torch.cat([text, image] if first else [image, text], 3), **options)
            joint = dict(zip(("joint_query", "joint_key", "joint_value"), text, strict=True))
            return USP(*image, **joint, joint_strategy="front" if first else "rear", **options)

    def __init__(self):
        super().__init__()
        self.attn = self.Attention()

    def forward(self, hidden_states, encoder_hidden_states, timestep=0, **options):
        return self.attn(hidden_states, encoder_hidden_states, **options)


TEXT, IMAGE = 88, 1000


def mine(x, first, split):
    """This rank's text and image of a [B, H, S, D] tensor."""
    from xfuser.core.distributed import get_sp_group

    ranks, rank = get_sp_group().world_size, get_sp_group().rank_in_group
    text, image = x.split([TEXT, IMAGE], 2) if first else x.split([IMAGE, TEXT], 2)[::-1]
    return text.chunk(ranks, 2)[rank] if split else text, image.chunk(ranks, 2)[rank]


def joint(first=True, split=True, heads=4, **options):
    """A model, its whole q, k and v, and a function that gives its text and image rows."""
    qkv = random_qkv(
        TEXT + IMAGE, TEXT + IMAGE, batch=1, heads=(heads, heads), dim=16, dtype=torch.float32
    )
    text, image = (
        torch.stack(parts).permute(1, 3, 0, 2, 4).flatten(2)
        for parts in zip(*(mine(x, first, split) for x in qkv), strict=True)
    )
    model, words = Joint(), text.shape[1]

    def run(timestep=0):
        out = model(image, text, timestep, first=first, split=split, **options)
        return (
            (out[:, :, :words], out[:, :, words:])
            if first
            else (out[:, :, -words:], out[:, :, :-words])
        )

    return model, qkv, run


def patched(model, first=True, **settings):
    return patch(model, layers="attn", text="first" if first else "last", **settings)


def check_a_model_gives_the_one_device_result(name):
    def results():
        model, run = tiny(name)
        with patch(model, config=replace(PER_HEAD, regroup=name in ("flux", "hunyuan"))):
            return run()

    xdit.start(**ULYSSES)
    with xdit.one_device():
        expected = results()
    assert_close(results(), expected)
    assert relative_l1(tiny(name)[1](), expected) > 5e-4


def check_diffusers_patch_does_too():
    xdit.start(**ULYSSES)
    plain, run = models.tiny(models.flux, heads=4)
    model, spread = tiny("flux")
    with diffusers.patch(plain, config=PER_HEAD), diffusers.patch(model, config=PER_HEAD):
        assert_close(spread(), run())


def check_text_that_the_ranks_do_not_divide():
    def result():
        model, run = tiny("hunyuan")
        with patch(model, config=PER_HEAD):
            return run(encoder_attention_mask=(torch.arange(models.TEXT) < 67).expand(2, -1))

    xdit.start(**ULYSSES)
    with xdit.one_device():
        expected = result()
    assert_close(result(), expected)


def check_a_pipeline_that_splits_each_frame():
    xdit.start(**ULYSSES)
    import xfuser
    from xfuser.core.distributed import runtime_state

    transformer, _ = models.tiny(models.cogvideox, heads=4)
    sizes = {"block_out_channels": (2,) * 4, "layers_per_block": 1, "norm_num_groups": 1}
    vae = AutoencoderKLCogVideoX(latent_channels=4, **sizes)
    pipeline = CogVideoXPipeline(None, None, vae, transformer, CogVideoXDDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    request = {"height": 256, "width": 192, "num_frames": 5, "num_inference_steps": 2}
    request["prompt_embeds"], request["negative_prompt_embeds"] = torch.randn(2, 1, models.TEXT, 8)
    request |= {"latents": torch.randn(1, 2, 4, 32, 24), "output_type": "latent"}

    def result(pipeline):
        with patch(pipeline, config=PER_HEAD, dense_steps=0.5, report=True) as layers:
            return pipeline(**request).frames, layers.densities

    expected = result(pipeline)
    config, _ = xfuser.xFuserArgs(model="", attention_backend="flash", **ULYSSES).create_config()
    with mock.patch.object(runtime_state, "_RUNTIME", None):
        latents, densities = result(xfuser.xFuserCogVideoXPipeline(pipeline, config))
    assert densities == expected[1] and max(densities.values()) < 0.9
    if isinstance(latents, torch.Tensor):  # the other ranks get none
        assert relative_l1(latents, expected[0]) < 3e-6


def check_a_calibration_carries_over(folder):
    xdit.start(**ULYSSES)
    plain, run = models.tiny(models.flux, heads=4)
    model, spread = tiny("flux")
    with patch(plain, config=SMALL, record=True) as alone:
        run()
    with patch(model, config=SMALL, record=True) as layers:
        spread()
    assert_close(layers.samples, alone.samples)
    path = folder / f"{dist.get_rank()}.json"
    save_configs(dict.fromkeys(layers.samples, PER_HEAD), path)
    with patch(plain, configs=path), patch(model, configs=path):
        assert_close(spread(), run())


def check_dense_calls_stay_on_the_chosen_back_end():
    dense = xdit.start(**ULYSSES)
    model, run = tiny("wan")
    expected, calls = run(9), []
    with patch(model, topk=0.2, dense_steps=1, dense_layers=[0]):
        for timestep in (9, 8, 9):
            dense.reset_mock()
            out = run(timestep)
            calls.append(dense.call_count)
    assert calls == [4, 3, 4]  # two of them are cross-attention
    assert torch.equal(out, expected)
    with patch(model):  # too short for the default rule
        assert torch.equal(run(9), expected)


def check_heads_are_dealt_by_density():
    xdit.start(**ULYSSES)
    model, _, run = joint()
    config = replace(SMALL, cdf=(0.9, 0.9, 0.1, 0.1))
    with patched(model, config=config), mock.patch.object(_layers, "attn", wraps=attn) as spy:
        run()
    assert sorted(spy.call_args.kwargs["config"].cdf) == [0.1, 0.9]


def check_padding_and_padded_heads():
    xdit.start(**ULYSSES)
    real = TEXT + IMAGE - 1
    model, qkv, run = joint(first=False, heads=6, attention_kwargs={"valid_kv_len": real})
    config = replace(PER_HEAD, dense_tokens=(IMAGE, None))
    expected = F.pad(attn(*(x[:, :4, :real] for x in qkv), config=config), (0, 0, 0, 1, 0, 2))
    with patched(model, first=False, config=PER_HEAD):
        assert_close(run(), mine(expected, False, True))


def check_a_copy_keeps_its_patch_and_unpatch_restores_xdit():
    xdit.start(**ULYSSES)
    from xfuser.model_executor.layers.usp import USP

    code, (model, run) = USP.__code__, tiny("wan")
    dense = run()
    loaded = types.SimpleNamespace(pipe=types.SimpleNamespace(transformer=model))
    with pytest.raises(ValueError, match="initialize"):
        patch(types.SimpleNamespace(model=loaded, is_initialized=False))
    patch(types.SimpleNamespace(model=loaded, is_initialized=True), config=PER_HEAD)  # a runner
    sparse, copies = run(), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for other in (model, *copies):
        assert torch.equal(run(model=other), sparse)
        unpatch(other)
    assert torch.equal(run(), dense) and not torch.equal(dense, sparse) and USP.__code__ is code


def check_a_compiled_model():
    xdit.start(**ULYSSES)
    model, _, run = joint()
    with patched(model, config=PER_HEAD, dense_steps=1):
        expected = [run(9), run(8)]
        model.compile(backend="eager")
        assert_close([run(9), run(8)], expected)


def check_key_padding_follows_its_tokens():
    xdit.start(**ULYSSES)
    real = torch.arange(TEXT + IMAGE).view(1, 1, 1, -1) % 5 > 0
    text, image = real.split([TEXT, IMAGE], 3)
    by_rank = [x for pair in zip(text.chunk(2, 3), image.chunk(2, 3), strict=True) for x in pair]
    model, qkv, run = joint(attention_kwargs={"attn_mask": torch.cat(by_rank, 3)})
    expected = attn(*qkv, real, config=replace(PER_HEAD, dense_tokens=(0, TEXT)))
    with patched(model, config=PER_HEAD):
        assert_close(run(), mine(expected, True, True))


def check_what_cannot_be_right_is_refused():
    xdit.start(**ULYSSES)
    from xfuser.core.distributed import get_runtime_state

    model, _, run = joint()
    with (
        patch(model, layers="attn", text=[(0, TEXT)]),
        pytest.raises(NotImplementedError, match="text="),
    ):
        run()
    exchanged = torch.ones(3, 1, 2, 256, 16)
    model.attn.forward = lambda *_, **__: F.scaled_dot_product_attention(*exchanged)
    with patched(model), pytest.raises(NotImplementedError, match="2 of 4 heads"):
        run()
    pipefusion = mock.patch.object(get_runtime_state(), "num_pipeline_patch", 2)
    with pipefusion, pytest.raises(NotImplementedError, match="pipefusion_parallel_degree"):
        patched(model)


def check_a_ring_merges_by_lse_and_keeps_the_text_exact(first, split):
    dense = xdit.start(**HYBRID)
    model, qkv, run = joint(first, split)
    text, image = mine(F.scaled_dot_product_attention(*qkv), first, split)
    with patched(model, first, topk=1.0):
        assert_close(run(), (text, image))
    config = replace(PER_HEAD, fill=False, regroup=split)
    with patched(model, first, config=config, reuse_patterns=1, report=True) as layers:
        out = run(9)
        assert_close(run(8), out)
    assert_close(out[0], text)
    assert relative_l1(out[1], image) > 0.1 and layers.densities["attn"] < 0.8
    assert not dense.called
    with (
        patched(model, first, record=True),
        pytest.raises(NotImplementedError, match="ring_degree=2"),
    ):
        run()


@pytest.mark.default_cases("wan")
@pytest.mark.parametrize("name", WRAPPERS)
def test_under_ulysses_a_model_gives_the_one_device_result(ranks, name):
    ranks.run(check_a_model_gives_the_one_device_result, name)


def test_a_calibration_carries_over(ranks, tmp_path):
    ranks.run(check_a_calibration_carries_over, tmp_path)


@pytest.mark.parametrize(
    "check",
    [
        check_diffusers_patch_does_too,
        check_text_that_the_ranks_do_not_divide,
        check_a_pipeline_that_splits_each_frame,
        check_dense_calls_stay_on_the_chosen_back_end,
        check_heads_are_dealt_by_density,
        check_padding_and_padded_heads,
        check_key_padding_follows_its_tokens,
        check_a_copy_keeps_its_patch_and_unpatch_restores_xdit,
        check_a_compiled_model,
        check_what_cannot_be_right_is_refused,
    ],
)
def test_under_ulysses(ranks, check):
    ranks.run(check)


@pytest.mark.parametrize("split", [True, False], ids=["split", "whole"])
@pytest.mark.parametrize("first", [True, False], ids=["first", "last"])
def test_in_a_ring(ranks, first, split):
    ranks.run(check_a_ring_merges_by_lse_and_keeps_the_text_exact, first, split)
