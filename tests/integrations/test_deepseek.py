"""transformers' DeepSeek models, with small random weights, against their own attention."""

import pytest
import torch
import transformers
from packaging.version import Version
from support.transformers_models import assert_close, batch, states, tiny

import sparge_rocm
from sparge_rocm.emulator import emulate

register = sparge_rocm.integrations.transformers.register

RECENT = Version(transformers.__version__) >= Version("5.27")
TOPK, RANK = 12, 16
PADDED = ((0, 40), (7, 40), (0, 29), (31, 37))
indexed = pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
recent = pytest.mark.skipif(not RECENT, reason="earlier releases cache the expanded keys")


def deepseek(kind, implementation="sparge", auto=transformers.AutoModel, **changes):
    sizes = {
        "num_key_value_heads": 2,
        "q_lora_rank": 16,
        "kv_lora_rank": RANK,
        "v_head_dim": 24,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "first_k_dense_replace": 2,
    }
    if kind in ("deepseek_v32", "glm_moe_dsa"):  # with few heads, many scores would tie at 0
        sizes.update(index_topk=TOPK, index_n_heads=24, index_head_dim=16)
    if kind == "glm_moe_dsa":
        sizes.update(indexer_types=["full", "shared"])
    return tiny(kind, implementation, auto, **{**sizes, **changes})


def both(kind, **options):
    register()
    return deepseek(kind, **options), deepseek(kind, "eager", **options)


@pytest.fixture
def gathers(monkeypatch):
    """The shape of k in each call of `sparse_mla`."""
    shapes, module = [], sparge_rocm.integrations._indexed_keys

    def noting(q, k, *arguments, **options):
        shapes.append(tuple(k.shape))
        return sparge_rocm.sparse_mla(q, k, *arguments, **options)

    monkeypatch.setattr(module, "sparse_mla", noting)
    return shapes


@indexed
@pytest.mark.parametrize("topk", [TOPK, 64])
def test_a_padded_batch_and_its_gradients(kind, topk, gathers, notices):
    """In float32, rounding alone moves these gradients by 3e-4. In float64, eager's are NaN."""
    register()
    inputs, results = batch(*PADDED, tokens=40), []
    for implementation in ("sparge", "sdpa"):
        model = deepseek(kind, implementation, index_topk=topk).double()
        with torch.enable_grad():
            out = states(model, inputs)
            out.sin().sum().backward()
        results.append((out, {name: x.grad for name, x in model.named_parameters()}))
    torch.testing.assert_close(*results)
    assert gathers == [(4, 1, 40, RANK) if RECENT else (4, 2, 40, 40)] * 2
    assert bool(notices.records) != RECENT


@indexed
def test_chunked_prefill(kind):
    (ours, eager), inputs = both(kind), batch((0, 40), (7, 40), tokens=40)
    cache, parts = transformers.DynamicCache(config=ours.config), []
    name = "cache" if RECENT else "past_key_values"
    for start, stop in ((0, 9), (9, 10), (10, 31), (31, 40)):
        ids, mask = inputs["input_ids"][:, start:stop], inputs["attention_mask"][:, :stop]
        parts.append(ours(ids, mask, use_cache=True, **{name: cache}).last_hidden_state)
    assert_close(torch.cat(parts, 1)[inputs["attention_mask"].bool()], states(eager, inputs))


@indexed
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_grows_past_the_budget(kind, cache, gathers):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    options.update(batch((0, 9), (4, 9), tokens=9), max_new_tokens=8, cache_implementation=cache)
    models = both(kind, auto=transformers.AutoModelForCausalLM)
    assert_close(*(model.generate(**options).logits for model in models))
    assert len(gathers) == 2 * 8


def test_the_implementation_changes_while_a_cache_lives():
    (model, eager), ids = both("deepseek_v32"), batch((0, 30), tokens=30)["input_ids"]
    cache, parts = (
        {"cache" if RECENT else "past_key_values": transformers.DynamicCache(config=model.config)},
        [],
    )
    for name, part in zip(("sparge", "sdpa", "sparge"), ids.split(10, 1), strict=True):
        model.set_attn_implementation(name)
        parts.append(model(part, use_cache=True, **cache).last_hidden_state)
    assert_close(torch.cat(parts, 1), eager(ids).last_hidden_state)


def test_a_wrapped_projection_is_not_absorbed(notices):
    models, inputs = both("deepseek_v32"), batch(*PADDED, tokens=40)
    for model in models:
        attention = model.layers[0].self_attn
        attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj, torch.nn.Tanh())
    assert_close(*(states(model, inputs) for model in models))
    assert "gathers keys for each head" in notices.text


def test_attention_weights_come_from_eager_attention(notices):
    ids = batch((0, 40), tokens=40)["input_ids"]
    assert_close(*(model(ids, output_attentions=True).attentions for model in both("glm_moe_dsa")))
    assert "output_attentions runs dense" in notices.text


@recent
def test_it_compiles_whole():
    (ours, eager), inputs = both("deepseek_v32"), batch(*PADDED, tokens=40)
    with torch.no_grad():
        compiled = torch.compile(ours, backend="eager", fullgraph=True)
        assert_close(states(compiled, inputs), states(eager, inputs))


@recent
def test_the_real_head_sizes_take_cks_latent_kernel(notices):
    sizes = {
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    models = both("deepseek_v32", num_hidden_layers=1, index_head_dim=128, **sizes)
    (ours, eager), inputs = models, batch((0, 10), tokens=10)
    with torch.no_grad(), emulate() as gpu:
        exact = states(eager, inputs)
        out, plain = (states(model.bfloat16(), inputs) for model in (ours, eager))
    assert gpu.launches[-1].kernel == "sparge_gather_bf16_d576_r16_latent"
    assert (out - exact).abs().mean() <= 2 * (plain - exact).abs().mean()
    assert gpu.findings == [] and not notices.records


def test_another_model_with_an_indexer_is_refused():
    register()
    model = deepseek("axk2", index_topk=TOPK, index_n_heads=2, index_head_dim=16)
    with pytest.raises(NotImplementedError, match="passed indices=, since the model chooses"):
        model(**batch((0, 20), tokens=20))


@pytest.mark.parametrize("kind", ["deepseek_v2", "deepseek_v3"])
def test_earlier_models_have_their_blocks_predicted(kind, notices):
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    model, inputs = deepseek(kind, "eager", **sizes), batch((0, 1024), (100, 1024), tokens=1024)
    with torch.no_grad():
        expected = states(model, inputs)
        register(config=sparge_rocm.SpargeConfig(topk=1.0, min_tokens=0))
        model.set_attn_implementation("sparge")
        assert_close(states(model, inputs), expected)
        layers = register(
            config=sparge_rocm.SpargeConfig(topk=0.2, block_m=64, block_n=64, min_tokens=0),
            report=True,
        )
        assert states(model, inputs).isfinite().all()
    assert len(layers.densities) == 2 and max(layers.densities.values()) < 0.7
    assert not notices.records
