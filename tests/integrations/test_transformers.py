import pytest
import torch
import transformers
from support import relative_l1
from support.transformers_models import assert_close, batch, states, tiny
from torch.utils._python_dispatch import TorchDispatchMode

import sparge_rocm
from sparge_rocm import SpargeConfig, save_configs
from sparge_rocm.cli import _capture

register = sparge_rocm.integrations.transformers.register

SPARSE = SpargeConfig(topk=0.25, block_m=64, block_n=64)


@pytest.mark.parametrize(
    ("kind", "notice"),
    [
        *((kind, None) for kind in ("llama", "mistral", "gpt_oss", "gpt2", "bert", "modernbert")),
        ("gemma2", "softcap runs dense"),
        ("llama4_text", "custom, packed or read by the model runs dense"),
        ("t5", "position_bias runs dense"),
        ("bloom", "has its own attention"),
    ],
)
def test_with_everything_kept_a_model_equals_eager_attention(kind, notice, notices):
    register(topk=1.0)
    ours, eager = tiny(kind), tiny(kind, "eager")
    holes = batch((9, 300), (0, 280))
    holes["attention_mask"][:, 150:160] = 0
    for inputs in (batch((0, 300)), batch((0, 300), (170, 300), (170, 300), (0, 99)), holes):
        assert_close(states(ours, inputs), states(eager, inputs))
    assert notice in notices.text if notice else "dense" not in notices.text


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("chunk", [None, 100, 130])
def test_generate_gives_eager_attentions_logits(kind, cache, chunk, notices):
    register(topk=1.0)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options.update(cache_implementation=cache, prefill_chunk_size=chunk, disable_compile=True)
    ours, eager = (
        tiny(kind, name, transformers.AutoModelForCausalLM).generate(
            **batch((0, 300), (140, 300)), **options
        )
        for name in ("sparge", "eager")
    )
    assert_close(ours.logits, eager.logits)
    assert "attention with" not in notices.text


def test_register_needs_no_arguments_and_a_loaded_model_can_switch():
    register()
    model, inputs = tiny("llama", "sdpa"), batch((0, 700), (140, 700), (0, 600), tokens=700)
    dense = states(model, inputs)
    model.set_attn_implementation("sparge")
    assert_close(states(model, inputs), dense)
    register(config=SPARSE)
    assert relative_l1(states(model, inputs), dense) > 0.05


class Squares(TorchDispatchMode):
    """Finds tensors that hold a cell for every query and key."""

    found = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if isinstance(out, torch.Tensor) and out.dim() >= 2 and min(out.shape[-2:]) >= 300:
            self.found |= 0 not in out.stride()[-2:]
        return out


@pytest.mark.parametrize("kind", ["llama", "mistral", "bert"])
def test_padding_stays_sparse_and_builds_no_square_mask(kind):
    layers = register(config=SPARSE, report=True)
    inputs = batch((70, 1024), (0, 900), tokens=1024)
    for name, builds in (("sparge", False), ("sdpa", True)):
        model = tiny(kind, name, **({"sliding_window": 800} if kind == "mistral" else {}))
        with Squares() as squares:
            model(**inputs)
        assert squares.found == builds
    assert layers.densities.keys() == {"0", "1"} and max(layers.densities.values()) < 0.85


def test_a_left_padded_prompt_gets_the_blocks_that_it_would_get_alone():
    register(config=SPARSE)
    model, inputs = tiny("llama"), batch((0, 600), (150, 600), tokens=600)
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    together = model(**inputs, position_ids=positions).last_hidden_state[1, 150:]
    assert_close(together, model(inputs["input_ids"][1:, 150:]).last_hidden_state[0])


@pytest.mark.parametrize("causal", [True, False])
def test_the_first_real_token_is_kept_where_the_padding_cannot_be_cut_off(causal):
    register(config=SpargeConfig(topk=0.0, predictor="mean", fill=False, block_n=64))
    tokens, masks = 640, transformers.masking_utils
    queries = 100 if causal else tokens
    q, k, v = torch.ones(1, 1, queries, 8), torch.zeros(1, 1, tokens, 8), torch.randn(1, 1, 640, 8)
    k[:, :, 200], k[:, :, 201:270] = 9, -1  # a sink in a block that scores below all others
    mask = transformers.AttentionMaskInterface()["sparge"](
        batch_size=1,
        q_length=queries,
        kv_length=tokens,
        q_offset=tokens - queries,
        mask_function=masks.causal_mask_function if causal else masks.bidirectional_mask_function,
        attention_mask=torch.arange(tokens)[None] >= 200,
        device="cpu",
    )
    out, _ = transformers.AttentionInterface()["sparge"](torch.nn.Module(), q, k, v, mask)
    assert_close(out, v[0, 0, 200].expand_as(out))


def test_the_mask_reads_as_eager_attentions():
    register()
    mask = transformers.AttentionMaskInterface()
    arguments = {"batch_size": 2, "q_length": 5, "kv_length": 12, "q_offset": 4, "device": "cpu"}
    arguments["attention_mask"] = batch((2, 9), (0, 7), tokens=9)["attention_mask"].bool()
    ours, eager = mask["sparge"](**arguments), mask["eager"](**arguments)
    assert ours.contiguous().to("cpu").cells is None and ours.shape == eager.shape
    assert torch.equal(torch.cat([ours[:, :, 1:]]), eager[:, :, 1:])
    ours[0] = 7
    assert (ours + 0)[0].eq(7).all()


@pytest.mark.parametrize("case", ["packed", "float", "bool", "output_attentions", "dropout"])
def test_other_calls_take_a_visible_dense_path(case, notices):
    register(config=SPARSE)
    seen = (torch.rand(1, 1, 300, 300) < 0.5) | torch.eye(300, dtype=torch.bool)
    options = {
        "packed": {"position_ids": torch.arange(300)[None] % 120, "use_cache": False},
        "float": {"attention_mask": seen.log()},
        "bool": {"attention_mask": seen},
        "output_attentions": {"output_attentions": True},
    }.get(case, {})
    results = []
    for name in ("sparge", "eager" if case == "output_attentions" else "sdpa"):
        model = tiny("llama", name, attention_dropout=0.3).train(case == "dropout")
        out = model(batch((0, 300))["input_ids"], **options)
        results.append((out.last_hidden_state, *(out.attentions or ())))
    assert_close(*results)
    assert "runs dense" in notices.text


def test_keys_chosen_by_the_model_are_refused():
    register()
    q = torch.zeros(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match="indices"):
        transformers.AttentionInterface()["sparge"](torch.nn.Module(), q, q, q, None, indices=q)


def test_layers_take_their_configs_from_a_file(tmp_path):
    inputs = batch((0, 1024), tokens=1024)
    recording = register(config=SPARSE, record=True)
    model = tiny("llama", num_hidden_layers=3, initializer_range=0.5)
    model(**inputs)
    found = recording.calibrate(max_l1=0.4)
    assert list(found) == ["0", "1", "2"]
    save_configs({"0": found["0"], "layers.1": SPARSE}, tmp_path / "configs.json")
    layers = register(configs=tmp_path / "configs.json", topk=0.1, dense_layers=[2], report=True)
    model(**inputs)
    q, k, _ = recording.samples["0"][0]
    assert layers.densities["0"] == sparge_rocm.predict(q, k, None, True, config=found["0"]).density
    assert layers.densities["1"] < 0.8 and layers.densities["2"] == 1


def test_unknown_layers_and_reserved_names_are_refused():
    with pytest.raises(ValueError, match=r"'blocks\.0'"):
        register(configs={"blocks.0": SPARSE})
    with pytest.raises(ValueError, match="name='sparge_flash'"):
        register("sparge_flash")
    register(dense_layers=[2])
    with pytest.raises(ValueError, match=r"name '2'.*'0', '1'"):
        tiny("llama")(**batch((0, 9), tokens=9))


def test_a_compiled_model_is_one_graph_and_chooses_the_same_blocks(notices):
    torch.compiler.reset()
    register(config=SPARSE, dense_layers=[1])
    model, graphs = tiny("llama"), []
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
    )
    for inputs in (batch((0, 300), (0, 250)), batch((0, 500), (90, 500), tokens=500)):
        # Up to the last full block, which padding that moves to the end cannot reach.
        ours, eager = (states(x, inputs)[: 500 + 384] for x in (compiled, model))
        assert_close(ours, eager)
    assert len(graphs) == 1 and "dense" not in notices.text


def test_a_compiled_layer_takes_the_mask_without_building_it(notices):
    torch.compiler.reset()
    register(topk=1.0)
    model, inputs = tiny("llama", num_hidden_layers=1), batch((0, 300), (140, 300))
    expected = model(**inputs).last_hidden_state
    model.layers[0].self_attn.compile(fullgraph=True, backend="eager")
    assert_close(model(**inputs).last_hidden_state, expected)
    assert "dense" not in notices.text


def test_smollm2_generates_sdpas_tokens_with_everything_kept():
    layers = register(topk=1.0, backend="torch", report=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_capture.DEFAULT_MODEL)
    inputs = batch((0, 140), (90, 140), tokens=140)
    inputs["input_ids"] = _capture._tokenize(tokenizer, 280).view(2, 140)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        _capture.DEFAULT_MODEL, attn_implementation="sparge", dtype=torch.float32
    )
    ours = model.generate(**inputs, max_new_tokens=8)
    assert len(layers.densities) == 30
    model.set_attn_implementation("sdpa")
    assert torch.equal(ours, model.generate(**inputs, max_new_tokens=8))


def test_smollm2_recalls_a_fact_that_only_the_last_tokens_ask_for():
    layers = register(config=SpargeConfig(topk=0.1, block_n=64), report=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_capture.DEFAULT_MODEL)
    text = _capture._tokenize(tokenizer, 640)[0].tolist()
    fact, question = (
        tokenizer(f"\n\nThe password for Dublin is{end}").input_ids for end in (" castle.\n\n", "")
    )
    prompt = (text[:150] + fact + text[150:])[: 640 - len(question)] + question
    model = transformers.AutoModelForCausalLM.from_pretrained(
        _capture.DEFAULT_MODEL, attn_implementation="sparge", dtype=torch.float32
    )
    logits = model(torch.tensor([prompt]), logits_to_keep=1).logits
    assert tokenizer.decode(logits.argmax()) == " castle" and max(layers.densities.values()) < 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt_oss", "bert"])
def test_on_a_gpu_a_model_is_as_accurate_as_with_eager_attention(kind):
    register(topk=1.0, backend="triton")
    sizes = {"hidden_size": 128, "head_dim": 64, "initializer_range": 0.08}
    sizes.update({"num_experts_per_tok": 2} if kind == "gpt_oss" else {})  # routing cannot flip
    inputs = batch((0, 900), (300, 900), (0, 700), tokens=900, device="cuda")
    exact = states(tiny(kind, "eager", **sizes).cuda(), inputs)
    ours, eager = (
        relative_l1(states(tiny(kind, name, **sizes).to("cuda", torch.bfloat16), inputs), exact)
        for name in ("sparge", "eager")
    )
    assert ours <= 2 * eager


@pytest.mark.gpu
def test_on_a_gpu_generate_fills_a_static_cache_in_chunks():
    register(topk=1.0, backend="triton")
    sizes = {"hidden_size": 128, "head_dim": 64, "initializer_range": 0.08}
    inputs = batch((0, 900), (300, 900), tokens=900, device="cuda")
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    options.update(cache_implementation="static", prefill_chunk_size=256, disable_compile=True)
    exact, ours, sdpa = (
        tiny("llama", name, transformers.AutoModelForCausalLM, **sizes)
        .to("cuda", dtype)
        .generate(**inputs, **options)
        .logits[0]
        for name, dtype in (
            ("sdpa", torch.float32),
            ("sparge", torch.bfloat16),
            ("sdpa", torch.bfloat16),
        )
    )
    assert relative_l1(ours, exact) <= 2 * relative_l1(sdpa, exact)
