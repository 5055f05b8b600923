"""The plug-in on vLLM's own ROCm platform, layers and back ends, one forward pass at a time."""

import mi300x  # isort: skip

import dataclasses
import itertools
import pickle
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import tiny
import torch
from vllm import EngineArgs, __version__
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config import replace, set_current_vllm_config
from vllm.config.utils import hash_factors
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.selector import _cached_get_attn_backend, get_attn_backend
from vllm.v1.kv_cache_interface import AttentionSpec

import sparge_rocm
from sparge_rocm._core import util
from sparge_rocm.integrations.vllm import _backend, _paged

HEADS, KV_HEADS, DIM, PAGE, PAGES = 4, 2, 64, 16, 256
SCALE = 0.11
DTYPE = torch.float16  # Triton's interpreter has no bf16
READABLE = ["ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"]

# (new tokens, all tokens) in vLLM's order: decodes, continued prompts, new prompts.
MIXED = [(1, 70), (1, 33), (20, 52), (260, 700), (9, 40), (650, 650), (30, 30)]
LONG = [260, 650]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    rank = type("Group", (), {"rank_in_group": 0, "world_size": 1})
    monkeypatch.setattr(parallel_state, "_TP", rank)
    util._warned.clear()
    torch.manual_seed(0)
    with mi300x.Unpinned(), torch.no_grad():
        yield
    monkeypatch.undo()
    rocm_aiter_ops.refresh_env_variables()
    _cached_get_attn_backend.cache_clear()


@pytest.fixture
def calls(monkeypatch):
    """Each call of `attn_varlen`: its arguments, and the lengths of its requests."""
    seen = []

    def watched(q, k, v, **options):
        seen.append({"q": q, "k": k, "lengths": options["cu_seqlens_q"].diff().tolist(), **options})
        return sparge_rocm.attn_varlen(q, k, v, **options)

    monkeypatch.setattr(_paged, "attn_varlen", watched)
    return seen


def configured(model, option, **arguments):
    sizes = {"max_model_len": 1024, "max_num_batched_tokens": 1024, "max_num_seqs": 8}
    plain = {"skip_tokenizer_init": True, "dtype": "float16", "enforce_eager": True}
    extra = {} if option is None else {"sparge_rocm": option}
    arguments = {**plain, **sizes, "block_size": PAGE, **arguments}
    return EngineArgs(model, additional_config=extra, **arguments).create_engine_config()


class Request(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor  # all of its keys, as the cache holds them
    v: torch.Tensor
    out: torch.Tensor


class Layer:
    """An `Attention` with its builder and cache, made in the order of a worker's start."""

    def __init__(self, config, number=1, **options):
        self.config, self.name = config, f"model.layers.{number}.self_attn.attn"
        with set_current_vllm_config(config), set_default_torch_dtype(DTYPE):
            options.update(cache_config=config.cache_config, prefix=self.name)
            self.module = module = Attention(HEADS, DIM, SCALE, KV_HEADS, **options)
            if module.kv_cache_dtype == "fp8":
                module._k_scale.fill_(2**-4), module._v_scale.fill_(2**-5)
            self.run(
                None, *(torch.zeros(1024, x, DIM, dtype=DTYPE) for x in (HEADS, *[KV_HEADS] * 2))
            )
            dtype = module.kv_cache_torch_dtype
            shape = {"num_kv_heads": KV_HEADS, "head_size": DIM, "dtype": dtype}
            spec, builder = AttentionSpec(block_size=PAGE, **shape), module.attn_backend
            self.builder = builder.get_builder_cls()(spec, [self.name], config, torch.device("cpu"))
        module.kv_cache = torch.zeros(PAGES, KV_HEADS, PAGE, 2 * DIM, dtype=dtype)

    def run(self, metadata, q, k, v, slots=None):
        slots = {} if slots is None else {self.name: slots}
        metadata = metadata and {self.name: metadata}
        self.module.use_direct_call = True  # its custom ops are registered only for a GPU
        with set_forward_context(metadata, self.config, slot_mapping=slots):
            return self.module(q.flatten(1), k.flatten(1), v.flatten(1)).view_as(q)

    def step(self, lengths=MIXED, capture=False, **changes):
        """Fill each request's context, on scattered pages, and then run its new tokens."""
        new, whole = torch.tensor(lengths, dtype=torch.int32).T.contiguous()
        table, free = torch.zeros(len(new), 64, dtype=torch.int32), torch.randperm(PAGES - 1) + 1
        qs, ks, vs, slots = [], [], [], []
        for row, (queries, keys) in enumerate(lengths):
            count = util.cdiv(keys, PAGE)
            table[row, :count], free = free[:count], free[count:]
            own = (table[row, :count, None].long() * PAGE + torch.arange(PAGE)).flatten()[:keys]
            k, v = self.storable(keys)
            module, old = self.module, keys - queries
            if old:
                module.impl.do_kv_cache_update(module, k[:old], v[:old], module.kv_cache, own[:old])
            qs.append(2 * torch.randn(queries, HEADS, DIM, dtype=DTYPE))
            ks.append(k), vs.append(v), slots.append(own[old:])
        starts = torch.cat([new[:1] * 0, new.cumsum(0).int()])
        batch = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts.clone(),
            seq_lens=whole,
            seq_lens_cpu_upper_bound=whole.clone(),
            num_reqs=len(new),
            num_actual_tokens=int(new.sum()),
            max_query_len=int(new.max()),
            max_seq_len=int(whole.max()),
            block_table_tensor=table,
            slot_mapping=torch.cat(slots),
        )
        batch = dataclasses.replace(batch, **changes)
        build = self.builder.build_for_cudagraph_capture
        metadata = build(batch) if capture else self.builder.build(0, batch)
        fresh = ([x[-len(q) :] for q, x in zip(qs, xs, strict=True)] for xs in (ks, vs))
        out = self.run(metadata, torch.cat(qs), *map(torch.cat, fresh), batch.slot_mapping)
        return [Request(*x) for x in zip(qs, ks, vs, out.split(new.tolist()), strict=True)]

    def storable(self, keys):
        for scale in (self.module._k_scale, self.module._v_scale):
            x = torch.randn(keys, KV_HEADS, DIM)
            if self.module.kv_cache_dtype == "fp8":
                x = (x / scale).to(current_platform.fp8_dtype()).float() * scale
            yield x.to(DTYPE)


def assert_exact(requests, **masks):
    for q, k, v, out in requests:
        expected = mi300x.attention(q, k, v, SCALE, **masks)[0]
        assert util.relative_l1(out, expected) < 3e-3, (len(q), len(k))


def sparse_lengths(calls):
    return [length for call in calls for length in call["lengths"] if length]


def chosen(config, **layer):
    with set_current_vllm_config(config):
        return get_attn_backend(128, torch.bfloat16, "auto", **layer)


def test_without_the_option_vllm_chooses_as_ever(model):
    assert chosen(configured(model, None)).__name__ == "RocmAttentionBackend"
    assert chosen(configured(model, False)).__name__ == "RocmAttentionBackend"


@pytest.mark.parametrize(
    ("aiter", "expected"),
    [
        ("on", "AiterFlashAttentionBackend"),
        ("installed", "RocmAiterUnifiedAttentionBackend"),
        ("absent", "TritonAttentionBackend"),
    ],
)
def test_the_next_best_back_end_replaces_rocms_default(model, monkeypatch, aiter, expected):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", str(int(aiter == "on")))
    monkeypatch.setattr("vllm._aiter_ops.IS_AITER_FOUND", aiter != "absent")
    rocm_aiter_ops.refresh_env_variables()
    backend = chosen(configured(model, {}))
    assert backend.__name__ == f"Sparge{expected}"
    assert backend.get_name() == backend.__base__.get_name()


def test_mla_and_encoders_keep_their_back_end(model, caplog):
    on, off = configured(model, {}), configured(model, None)
    for layer in ({"attn_type": "encoder_only"}, {"attn_type": "encoder_decoder"}):
        assert chosen(on, **layer) is chosen(off, **layer)
    with set_current_vllm_config(on):
        mla = get_attn_backend(576, torch.bfloat16, "auto", use_mla=True)
    assert mla.__name__ == "TritonMLABackend"
    assert "MLA" in caplog.text and "not causal" in caplog.text


def test_a_cache_that_cannot_be_read_is_refused(model, monkeypatch):
    with pytest.raises(NotImplementedError, match=r"ROCM_ATTN.*TRITON_ATTN"):
        chosen(configured(model, {}, attention_backend="ROCM_ATTN"))
    with pytest.raises(NotImplementedError, match="kv_cache_dtype='fp8_e5m2'"):
        configured(model, {}, kv_cache_dtype="fp8_e5m2")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    monkeypatch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1")
    rocm_aiter_ops.refresh_env_variables()
    with pytest.raises(NotImplementedError, match="VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"):
        chosen(configured(model, {}))


def test_the_settings_are_not_held_against_a_draft_model(model, tmp_path):
    config = configured(model, {"dense_layers": [2], "config": sparge_rocm.SpargeConfig(topk=0.5)})
    draft = configured(tiny.save(tmp_path, num_hidden_layers=1), None).model_config
    copy = replace(pickle.loads(pickle.dumps(config)), model_config=draft)
    assert copy.additional_config["sparge_rocm"]["dense_layers"] == [2]


def test_the_settings_enter_the_key_of_vllms_compile_cache(model):
    def key(option):
        config = configured(model, option)
        is_old = hasattr(config, "compute_hash")
        return config.compute_hash() if is_old else hash_factors(config.compile_factors())

    assert key({"config": sparge_rocm.SpargeConfig(topk=0.5)}) == key({"topk": 0.5}) != key(None)


def test_a_changed_layout_is_found_at_start_up(model, monkeypatch):
    def swapped(key, value, keys, values, *more):
        mi300x._write_cache(key, value, values, keys, *more)

    monkeypatch.setattr(torch.ops._C_cache_ops, "reshape_and_cache_flash", swapped)
    with pytest.raises(NotImplementedError, match="lays its cache out"):
        Layer(configured(model, {"min_tokens": 0}))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"top_k": 0.5}, "'top_k'; did you mean 'topk'"),
        ({"dense_layers": [3]}, r"\[3\].*0 to 2"),
        ({"topk": [0.5] * 3}, "topk has 3 values.*4 query heads"),
        ({"backend": "ck"}, "backend='ck' cannot serve"),
    ],
)
def test_bad_settings_are_refused_at_start_up(model, option, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        Layer(configured(model, {"min_tokens": 0, **option}))


FEATURES = list(itertools.product(READABLE, ["plain", "fp8", "window", "sinks", "softcap"]))
FEATURES.remove(("ROCM_AITER_FA", "softcap"))  # its own prefill takes no cap


@pytest.mark.parametrize(("stock", "feature"), FEATURES)
def test_only_the_long_requests_of_a_mixed_batch_are_ours(
    model, calls, monkeypatch, stock, feature
):
    if (stock, feature) == ("ROCM_AITER_FA", "sinks") and __version__.startswith("0.32"):
        pytest.skip("this vLLM counts a sink twice in a continued prompt")
    if stock != "ROCM_AITER_UNIFIED_ATTN":  # Triton's interpreter knows only the MI350X's fp8
        monkeypatch.setattr(current_platform, "fp8_dtype", lambda: torch.float8_e4m3fn)
    sinks = torch.tensor([3.0, 5.0, -1.0, 4.0])
    options, masks = {
        "window": ({"per_layer_sliding_window": 300}, {"window": 299}),
        "sinks": ({"sinks": sinks}, {"sinks": sinks}),
        "softcap": ({"logits_soft_cap": 2.0}, {"softcap": 2.0}),
    }.get(feature, ({}, {}))
    cache = "fp8" if feature == "fp8" else "auto"
    option = {"topk": 1.0, "min_tokens": 200}
    layer = Layer(
        configured(model, option, attention_backend=stock, kv_cache_dtype=cache), **options
    )
    assert_exact(layer.step(), **masks)
    assert sparse_lengths(calls) == LONG
    assert calls[-1]["k"].data_ptr() == layer.module.kv_cache.data_ptr()


@pytest.mark.parametrize("stock", READABLE[:2])
def test_a_layer_may_share_the_cache_of_a_dense_one(model, calls, stock):
    option = {"topk": 1.0, "min_tokens": 200, "dense_layers": [1]}
    config = configured(model, option, attention_backend=stock)
    owner = Layer(config)
    sharer = Layer(config, 2, kv_sharing_target_layer_name=owner.name)
    sharer.module.kv_cache = owner.module.kv_cache
    for layer, expected in ((owner, []), (sharer, LONG)):
        torch.manual_seed(0)  # the same keys on the same pages
        assert_exact(layer.step())
        assert sparse_lengths(calls) == expected


def test_long_requests_drop_the_blocks_that_attn_drops(model):
    option = {"topk": 0.3, "min_tokens": 200, "report": True}
    config = configured(model, option)
    requests = Layer(config).step()
    assert_exact([x for x in requests if len(x.q) not in LONG])
    kept = 0
    for q, k, v, out in (x for x in requests if len(x.q) in LONG):
        options = {"is_causal": True, "align": "bottom_right", "layout": "bshd", "scale": SCALE}
        alone = sparge_rocm.attn(q[None], k[None], v[None], topk=0.3, **options)[0]
        assert util.relative_l1(out, alone) < 3e-3
        assert util.relative_l1(out, mi300x.attention(q, k, v, SCALE)[0]) > 0.02
        kept += len(q) * sparge_rocm.predict(q[None], k[None], topk=0.3, **options).density
    density = pytest.approx(kept / sum(LONG))
    assert _backend.report(config) == {"1": {"tokens": sum(LONG), "density": density}}


def test_the_profiling_run_makes_the_largest_call_and_the_first_step_one_on_the_cache(model, calls):
    layer = Layer(configured(model, {"min_tokens": 200}))
    (profiled,) = calls
    assert len(profiled["q"]) == profiled["max_seqlen_q"] == profiled["max_seqlen_k"] == 1024
    assert profiled["lengths"] == [0] * (1024 // 200)
    for _ in range(2):
        assert_exact(layer.step([(1, 20), (1, 40)]))
    assert len(calls) == 2 and len(calls[1]["k"]) == PAGES


@pytest.mark.parametrize(
    ("option", "layer", "step", "notice"),
    [
        ({"dense_layers": [1]}, {}, {}, ""),
        ({}, {}, {"capture": True}, ""),
        ({"min_tokens": None}, {}, {}, "max_model_len=1024"),
        ({}, {"alibi_slopes": [0.0] * HEADS}, {}, "ALiBi"),
        ({}, {"per_layer_sliding_window": 128}, {}, "sliding window of 128"),
        ({}, {}, {"mm_req_doc_ranges": {3: [(450, 460)]}}, "image tokens"),
    ],
)
def test_what_cannot_gain_stays_on_vllms_kernel(model, calls, caplog, option, layer, step, notice):
    option = {"topk": 0.3, "min_tokens": 200, **option}
    requests = Layer(configured(model, option), **layer).step(**step)
    assert sparse_lengths(calls) == [] and notice in caplog.text
    if "capture" not in step:  # which sets every length to 1
        assert_exact(requests, window=layer.get("per_layer_sliding_window", 0) - 1)


def test_a_draft_model_stays_on_vllms_kernel(model, calls, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.compilation.backends", mock.Mock(model_tag="eagle_head"))
    assert_exact(Layer(configured(model, {"topk": 0.3, "min_tokens": 0})).step())
    assert calls == [] and "draft models" in caplog.text


def test_fused_output_quantisation_stays_on_vllms_kernel(model, calls, caplog, monkeypatch):
    layer = Layer(configured(model, {"min_tokens": 200}))
    impl, scales = layer.module.impl, []
    forward, scale = impl.forward, torch.tensor(0.5)
    monkeypatch.setattr(impl, "forward", lambda *x, **y: forward(*x, **y | {"output_scale": scale}))
    monkeypatch.setattr(impl, "unified_attention", lambda **x: scales.append(x["output_scale"]))
    layer.step()
    assert sparse_lengths(calls) == [] and scales == [scale] and "fuse_attn_quant" in caplog.text
