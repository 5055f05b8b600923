"""Every class that `patch` knows, and classes that the user describes."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import relative_l1

if torch.cuda.is_available():  # `make test` installs it, but a GPU machine may be offline
    pytest.importorskip("diffusers")

import tiny_diffusers as models
from tiny_diffusers import FAMILIES, IMAGE, SPARSE, TEXT, tiny

from sparge_rocm import SpargeConfig
from sparge_rocm.integrations import _sdpa, redirect_sdpa
from sparge_rocm.integrations._diffusion import families
from sparge_rocm.integrations.diffusers import patch, unpatch


@pytest.fixture
def calls(monkeypatch):
    """(ours, SDPA's) result of each call that runs sparse, as [B, H, S, D]."""
    found, sparse = [], _sdpa.sparse

    def spy(call, *rest):
        if (out := sparse(call, *rest)) is not None:
            found.append((out, torch.ops.aten.scaled_dot_product_attention(*call[:4])))
        return out

    monkeypatch.setattr(_sdpa, "sparse", spy)
    return found


def exact_rows(out, dense):
    """bool [B, S]"""
    return (out - dense).abs().amax((1, 3)) < 1e-5


def disguised(model):
    """With a class that `patch` has never heard of."""
    kind = type(model)
    model.__class__ = type("Unheard", kind.__bases__, dict(vars(kind)))
    return model


def test_every_row_of_the_table_is_tested():
    assert {type(tiny(family)[0]).__name__ for family in FAMILIES} == set(families.FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patch_is_exact_with_everything_kept_and_comes_off(family, notices, calls):
    model, run = tiny(family)
    dense, weights = run(), list(model.state_dict())
    patch(model, topk=1.0)
    torch.testing.assert_close(run(), dense)
    assert len(calls) >= 2 and all(exact_rows(*call).all() for call in calls)
    layers = patch(model, config=SPARSE, report=True)
    assert not torch.allclose(run(), dense, atol=1e-5)
    assert list(layers.densities) == FAMILIES[family].layers
    assert max(layers.densities.values()) < 0.85
    assert list(model.state_dict()) == weights and "sparge_rocm:" not in notices.text
    unpatch(model)
    assert torch.equal(run(), dense)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_and_audio_rows_are_exact_and_the_video_is_not(family, calls):
    model, run = tiny(family)
    with patch(model, config=SPARSE):
        run()
    assert len(calls) == len(FAMILIES[family].layers) * (2 if family is models.mochi else 1)
    for out, dense in calls:
        rows, wanted = exact_rows(out, dense), torch.zeros(out.shape[2], dtype=torch.bool)
        for span in FAMILIES[family].exact:
            wanted[span] = True
        in_their_blocks = F.max_pool1d(wanted[None].float(), 64, ceil_mode=True)[0] > 0
        assert rows[:, wanted].all()
        assert not rows[:, ~in_their_blocks.repeat_interleave(64)[: len(wanted)]].any()


@pytest.mark.parametrize("family", [models.hunyuan15, models.minimax, models.qwen, models.z_image])
def test_text_rows_are_exact_when_tokens_are_regrouped(family, calls):
    model, run = tiny(family)
    with patch(model, config=SpargeConfig(topk=0.1, block_m=64, block_n=64, regroup=True)):
        run()
    assert len(calls) == 2
    for rows in (exact_rows(*call) for call in calls):
        assert all(rows[:, span].all() for span in FAMILIES[family].exact) and not rows.all()


def test_z_images_of_different_sizes_each_keep_their_caption(calls):
    model, run = tiny(models.z_image)
    with patch(model, config=SPARSE):
        run(x=[torch.randn(4, 1, 24, 22), torch.randn(4, 1, 48, 32)])
    rows = exact_rows(*calls[0])
    assert rows[0, 160:192].all() and rows[1, IMAGE:].all() and not rows[1, :128].any()


def test_z_images_caption_comes_first_beside_several_images(calls):
    model, run = tiny(models.z_image)
    images = [[torch.randn(4, 1, 24, 32), torch.randn(4, 1, 24, 32)]] * 2
    captions = [[torch.randn(5, 8), torch.randn(TEXT, 8)]] * 2
    with patch(model, config=SPARSE):
        run(x=images, cap_feats=captions, image_noise_mask=[[0, 1]] * 2, siglip_feats=[None] * 2)
    rows = exact_rows(*calls[0])
    assert rows[:, :128].all() and not rows[:, 128:].any()


def test_flux2_is_sparse_beside_the_cached_keys_of_reference_images(calls):
    from diffusers.models.transformers import transformer_flux2 as flux2

    model, run = tiny(models.flux2)
    model.transformer_blocks[0].attn.set_processor(flux2.Flux2KVAttnProcessor())
    model.single_transformer_blocks[0].attn.set_processor(flux2.Flux2KVParallelSelfAttnProcessor())
    caches = []
    with model.register_forward_hook(lambda _, __, out: caches.append(out[1]) or out[:1]):
        run(kv_cache_mode="extract", num_ref_tokens=100)
    with patch(model, config=SPARSE):
        run(kv_cache_mode="cached", kv_cache=caches[0])
    assert len(calls) == 2
    for rows in (exact_rows(*call) for call in calls):
        assert rows[:, :TEXT].all() and not rows[:, 128:].any()


def test_a_causal_block_mask_runs_dense_and_says_so(notices):
    model, run = tiny(models.skyreels)
    model._set_ar_attention(2)
    frames = {"hidden_states": torch.randn(2, 4, 4, 16, 24)}
    dense = run(**frames)
    with patch(model, config=SPARSE, report=True) as layers:
        assert torch.equal(run(**frames), dense)
    assert set(layers.densities.values()) == {1.0} and "other than key padding" in notices.text


def test_guidance_may_skip_a_layers_attention():
    from diffusers.hooks import LayerSkipConfig, apply_layer_skip

    model, run = tiny(models.ltx2)
    dense = run(spatio_temporal_guidance_blocks=[1])
    with patch(model, topk=1.0):
        torch.testing.assert_close(run(spatio_temporal_guidance_blocks=[1]), dense)
    model, run = tiny(models.qwen)
    parts = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
    apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks", **parts))
    dense = run()
    with patch(model, topk=1.0):
        torch.testing.assert_close(run(), dense)


@pytest.mark.parametrize(
    ("family", "described"),
    [
        (models.wan, {"layers": "blocks.*.attn1", "text": None}),
        (models.wan, {"layers": re.compile(r"blocks\.\d+"), "text": None}),
        (models.flux, {"layers": "*transformer_blocks.*.attn", "text": "first"}),
        (models.hunyuan15, {"layers": ["transformer_blocks.*.attn"], "text": "last"}),
        (models.chroma_as_its_pipeline_calls_it, {"layers": "*.*.attn", "text": [(0, TEXT)]}),
        (models.sd35, {"layers": {"*.*.attn": "last", "*.*.attn2": None}}),
    ],
)
def test_the_user_can_describe_any_other_class(family, described):
    model, run = tiny(family)
    with patch(model, config=SPARSE):
        expected = run()
    with pytest.raises(NotImplementedError, match=r"Unheard.*layers=.*text="):
        patch(disguised(model))
    with patch(model, config=SPARSE, **described):
        for _ in range(2):
            assert torch.equal(run(), expected)


@pytest.mark.parametrize(
    ("error", "described", "message"),
    [
        (ValueError, {"layers": "blocks.*.attn1"}, 'text="first"'),
        (ValueError, {"layers": ["blocks.*.attn1", "blocks.*.atn"], "text": None}, r"\.atn'"),
        (ValueError, {"layers": "blocks.*.attn1", "text": "middle"}, "text='middle'"),
        (ValueError, {"layers": ["blocks.*", "blocks.*.attn1"], "text": None}, "only one"),
        (ValueError, {"layers": {"blocks.*.attn1": None}, "text": "last"}, "no effect"),
        (ValueError, {"layers": [], "text": None}, "names nothing"),
        (TypeError, {"layers": [0], "text": None}, "layers holds 0"),
    ],
)
def test_a_wrong_description_is_refused(error, described, message):
    with pytest.raises(error, match=message):
        patch(disguised(tiny(models.wan)[0]), **described)


def test_text_of_unknown_length_is_an_error():
    model, run = tiny(models.z_image)
    with patch(model, text="last"), pytest.raises(ValueError, match=r"layers\.0.*text=\["):
        run()


def test_a_name_covers_both_of_mochis_guidance_halves():
    model, run = tiny(models.mochi)
    first = "transformer_blocks.0.attn1"
    with redirect_sdpa(model, config=SPARSE, dense_layers=[first], report=True) as layers:
        run()
    sparse = [name for name, density in layers.densities.items() if density < 1]
    assert sparse == ["transformer_blocks.1.attn1", "transformer_blocks.1.attn1:1"]


def test_ltx2s_attention_between_video_and_audio_is_dense_under_a_redirect():
    model, run = tiny(models.ltx2)
    with redirect_sdpa(model, config=SPARSE, report=True) as layers:
        run()
    sparse = {name.rpartition(".")[2] for name, density in layers.densities.items() if density < 1}
    assert sparse == {"attn1", "audio_attn1"}


@pytest.mark.default_cases("chroma")
@pytest.mark.parametrize(
    "family", [models.chroma_as_its_pipeline_calls_it, models.sd35, models.qwen]
)
def test_a_whole_model_compiles_to_one_graph(family):
    torch.compiler.reset()
    model, run = tiny(family)
    with patch(model, config=SPARSE):
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(run(model=compiled), run())


@pytest.mark.default_cases("hunyuan15")
@pytest.mark.parametrize("family", [models.hunyuan15, models.minimax, models.z_image])
def test_compiled_blocks_share_one_graph(family):
    torch.compiler.reset()
    (model, run), graphs = tiny(family), []
    patch(model, config=SPARSE)
    expected = run()
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
    for block in model.layers if family is models.z_image else model.transformer_blocks:
        block.compile(**options)
    torch.testing.assert_close(run(), expected)
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu_a_patch_is_as_accurate_as_sdpa(family):
    exact = tiny(family, 64, "cuda")[1]()
    model, run = tiny(family, 64, "cuda", torch.bfloat16)
    sdpa = relative_l1(run(), exact)
    with patch(model, topk=1.0, backend="triton"):
        assert relative_l1(run(), exact) <= 2 * sdpa
