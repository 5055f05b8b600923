"""`attn_varlen`'s arguments, and the break-even that it shares with `attn`."""

import math

import pytest
import torch
from support import random_qkv
from support.varlen import Batch

import sparge_rocm
from sparge_rocm import SpargeConfig, attn, attn_varlen, backend_for, reference

BATCH = Batch([(1, 70), (260, 700), (5, 21)])
SPARSE = {"is_causal": True, "topk": 0.3}
BOTTOM_RIGHT = {"is_causal": True, "align": "bottom_right"}


@pytest.mark.parametrize(
    ("seq_q", "seq_k", "options", "is_long"),
    [
        (2048, 65536, BOTTOM_RIGHT, True),
        (2048, 65536, {}, True),
        (2048, 8192, BOTTOM_RIGHT, True),
        (2048, 8191, BOTTOM_RIGHT, False),
        (511, 2**17, BOTTOM_RIGHT, False),
        (2**16, 512, {}, False),  # cross-attention
        (2048, 65536, {"is_causal": True}, False),  # it sees 2048 keys
        (2048, 65536, {"config": SpargeConfig(min_tokens=4096)}, False),
    ],
)
def test_a_call_is_long_by_its_work(seq_q, seq_k, options, is_long, notices):
    q, k = (torch.zeros(1, 1, n, 8) for n in (seq_q, seq_k))
    backend_for(q, k, k, **options)
    assert ("run dense" not in notices.text) == is_long


def test_the_default_drops_blocks_of_a_chunk_as_attn_does():
    batch = Batch([(1024, 16384), (1024, 4096)], heads=(1, 1), dim=16, dtype=torch.float32)
    for q, _, _ in batch.requests:
        q *= 4
    out = attn_varlen(**batch.paged(), is_causal=True)
    for number, (q, k, v) in enumerate(batch.requests):
        assert torch.equal(out[batch.rows(number), 0], attn(q, k, v, **BOTTOM_RIGHT)[0, 0])
        for predict in (sparge_rocm.predict, reference.predict):
            assert (predict(q, k, **BOTTOM_RIGHT).density < 0.9) == (number == 0)


def test_the_shortcut_to_sdpa_leaves_a_long_call_alone():
    q, k, v = random_qkv(512, 32768, dim=16, dtype=torch.float32)
    sparse = attn(4 * q, k, v, config=SpargeConfig(min_tokens=0))
    assert torch.equal(attn(4 * q, k, v), sparse)
    assert not torch.allclose(attn(4 * q, k, v, topk=1.0), sparse, atol=1e-4)


def test_a_batch_that_runs_dense_says_so_once(notices):
    for _ in range(2):
        attn_varlen(**BATCH.paged(), **SPARSE)
    assert notices.text == ""
    for _ in range(2):
        attn_varlen(**BATCH.paged())
    assert notices.text.count("short requests and decodes dense") == 1


def _as(name, change):
    return lambda arguments: {name: change(arguments[name])}


def _caches(change):
    return lambda arguments: {name: change(arguments[name]) for name in "kv"}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"block_table": None}, ValueError, r"Without block_table it is \[Tk, Hkv, D\]"),
        ({"seqused_k": None}, ValueError, "block_table needs seqused_k"),
        ({"cu_seqlens_k": torch.arange(4)}, ValueError, "give the lengths as seqused_k"),
        ({"cu_seqlens_q": [0, 1, 261, 266]}, TypeError, "cu_seqlens_q must be a torch.Tensor"),
        ({"max_seqlen_q": torch.tensor(260)}, TypeError, "max_seqlen_q must be an integer"),
        ({"max_seqlen_k": -1}, ValueError, "max_seqlen_k=-1"),
        ({"k_scale": 0.5}, ValueError, "k_scale is for an fp8 cache"),
        ({"softcap": -1.0}, ValueError, "softcap=-1.0"),
        ({"topk": (0.1, 0.2, 0.3)}, ValueError, "topk has 3 values but q has 2 heads"),
        ({"sink": torch.zeros(3)}, ValueError, r"sink has shape \(3,\)"),
        ({"config": SpargeConfig(quant="int8")}, NotImplementedError, "quant='int8'"),
        ({"config": SpargeConfig(regroup=True)}, NotImplementedError, "regroup=True"),
        ({"config": SpargeConfig(fidelity=0.5)}, NotImplementedError, "fidelity"),
        ({"out": torch.empty(266, 2, 64)}, TypeError, "out has dtype torch.float32"),
        ({"out": torch.empty(9, 2, 64).half()}, ValueError, r"out has shape \(9, 2, 64\)"),
        (_as("seqused_k", lambda x: x[:2]), ValueError, r"seqused_k has shape \(2,\).*\[3\]"),
        (_as("block_table", lambda x: x[0]), ValueError, r"must be \[3, pages\]"),
        (_as("block_table", lambda x: x.float()), TypeError, "use int32 or int64"),
        (_as("q", lambda x: x.requires_grad_()), NotImplementedError, "train with range_attn"),
        (_as("v", lambda x: x[1:]), ValueError, "all but the last dimension must match"),
        (_caches(lambda x: x.transpose(1, 2)), ValueError, "1 tokens a page"),
        (_caches(lambda x: x.to(torch.uint8)), TypeError, r"\.view\(\)"),
        (_caches(lambda x: x.to(torch.float8_e5m2)), TypeError, "float8_e4m3fn"),
        (_caches(lambda x: x.repeat(1, 1, 1, 2)[..., ::2]), ValueError, "read in place"),
        (lambda arguments: {"out": arguments["q"]}, ValueError, "out shares memory with q"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = BATCH.paged()
    with pytest.raises(error, match=message):
        attn_varlen(**arguments | (change(arguments) if callable(change) else change))


@pytest.mark.parametrize(
    ("scale", "message"),
    [(0.0, "k_scale=0.0"), (torch.ones(3), "one for each of the 1"), (-torch.ones(1), "positive")],
)
def test_bad_scales_are_named(scale, message):
    arguments = Batch([(2, 20)]).to_fp8(torch.float8_e4m3fn, 1.0, 1.0).paged()
    with pytest.raises(ValueError, match=message):
        attn_varlen(**arguments | {"k_scale": scale})


def test_a_page_number_beyond_int32_does_not_wrap_round(notices):
    arguments = BATCH.paged()
    arguments["block_table"] = arguments["block_table"].long()
    arguments["block_table"][0, 0] += 2**32
    assert attn_varlen(**arguments).isnan().any(2).all(1).tolist() == [True] + [False] * 265
    assert "a page that the cache lacks" in notices.text


def test_out_may_be_a_view_beside_q():
    arguments = BATCH.paged() | SPARSE
    expected = attn_varlen(**arguments)
    q, out = torch.stack([arguments["q"]] * 2, 1).unbind(1)
    assert attn_varlen(**arguments | {"q": q, "out": out}) is out
    assert torch.equal(out, expected) and torch.equal(q, arguments["q"])


@pytest.mark.parametrize("lengths", [[(0, 0)], [(0, 30)], [(4, 0), (0, 0)]])
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_batches_without_work(lengths, layout):
    arguments = getattr(Batch(lengths), layout)()
    out, lse = attn_varlen(**arguments, return_lse=True)
    assert out.shape == arguments["q"].shape and not out.any() and (lse == -math.inf).all()
    assert sparge_rocm.workspace_size(**arguments) == 0


def test_a_bound_of_zero_does_not_pass_for_an_empty_batch():
    assert attn_varlen(**BATCH.paged() | {"max_seqlen_k": 0}).isnan().all()


def test_autocast_casts_q_and_leaves_a_paged_cache_alone():
    arguments = Batch([(3, 40)], dtype=torch.bfloat16).paged()
    with torch.autocast("cpu"):
        out = attn_varlen(**arguments | {"q": arguments["q"].float()})
    assert torch.equal(out, attn_varlen(**arguments))


def test_one_compiled_graph_serves_other_batches():
    def call(out, **arguments):
        return attn_varlen(**arguments, **SPARSE, out=out, return_lse=True)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    other = Batch([(300, 500), (2, 9), (1, 3), (7, 7), (1, 1), (1, 9)])
    for stance, batch in (("default", BATCH), ("fail_on_recompile", other)):
        arguments = batch.paged()
        out = torch.empty_like(arguments["q"])
        with torch.compiler.set_stance(stance):
            _, lse = compiled(out, **arguments)
        expected = call(None, **arguments)
        assert torch.equal(out, expected[0]) and torch.equal(lse, expected[1])
