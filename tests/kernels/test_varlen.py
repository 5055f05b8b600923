"""`attn_varlen` on every back end."""

import math

import pytest
import torch
from support.varlen import Batch, run

import sparge_rocm
from sparge_rocm import SpargeConfig

# A prefill, a decode, an empty request, a continued chunk, no keys, no queries and a short chunk.
MIXED = [(300, 300), (1, 333), (0, 0), (384, 901), (3, 0), (0, 40), (17, 150)]
SMALL = [(1, 70), (260, 700), (5, 21)]
SPARSE = {"is_causal": True, "topk": 0.3}


def same(a, b):
    return all(torch.equal(x, y) for x, y in zip(a, b, strict=True))


def rows_of(result, rows):
    return [x[rows] for x in result]


@pytest.mark.default_cases(r"triton.*paged|ck-emulator")
@pytest.mark.parametrize("layout", ["packed", "paged"])
def test_each_request_of_a_mixed_batch_is_right(runner, layout):
    batch = Batch(MIXED, device=runner.device)
    result = run(runner, getattr(batch, layout)(), **SPARSE)
    batch.check(runner, result, **SPARSE)
    q, k, _ = batch.requests[3]
    assert runner.predict(q, k, align="bottom_right", **SPARSE).density < 0.9


@pytest.mark.default_cases("ck-emulator")
def test_neither_the_batch_nor_the_pages_nor_the_bounds_change_a_bit(runner):
    batch = Batch(SMALL, heads=(4, 2), device=runner.device)
    together = run(runner, batch.paged(), **SPARSE)
    wide = batch.paged(48, heads_first=True)
    assert same(together, run(runner, wide, max_seqlen_q=5000, max_seqlen_k=10**6, **SPARSE))
    for number, request in enumerate(list(batch.requests)):
        alone = Batch(SMALL[:1], heads=(4, 2), device=runner.device)
        alone.requests = [request]
        assert same(rows_of(together, batch.rows(number)), run(runner, alone.paged(), **SPARSE))


@pytest.mark.default_cases(r"default|ck-emulator.*(softcap|exact-window)")
@pytest.mark.parametrize(
    "options",
    [
        {"topk": 0.3},
        {"cdf": (0.5, 1.0), "is_causal": True},
        {"topk": 0.2, "window": (450, 0)},
        {"topk": 1.0, "window": (20, 7), "scale": -0.2},
        {"is_causal": True},
        {"topk": 0.3, "softcap": 1.5},
        {"config": SpargeConfig(topk=0.2, fill=False, dense_tokens=[(-300, -290)])},
    ],
    ids=["full", "per-head", "window", "exact-window", "default", "softcap", "no-fill"],
)
def test_masks_and_rules(runner, options):
    batch = Batch([*SMALL, (140, 100)], device=runner.device)
    batch.check(runner, run(runner, batch.paged(), **options), **options)


@pytest.mark.default_cases(r"ck-emulator.*mean")
@pytest.mark.parametrize(
    "config",
    [
        SpargeConfig(topk=0.3, predictor="mean", sim_threshold=0.05),
        SpargeConfig(topk=0.3, block_m=64, block_n=64),
    ],
    ids=["mean", "small-blocks"],
)
def test_other_configs_are_honoured_or_declined(runner, config):
    batch = Batch(SMALL, device=runner.device)
    if runner.backend == "ck" and config.block_m != 128:
        with pytest.raises(NotImplementedError, match="backend='ck' cannot serve"):
            run(runner, batch.paged(), config=config)
    else:
        batch.check(runner, run(runner, batch.paged(), config=config), config=config)


@pytest.mark.default_cases("triton")
def test_deepseeks_head_sizes(runner):
    batch = Batch(
        SMALL, heads=(1, 1), dim=192, dim_v=128, dtype=torch.bfloat16, device=runner.device
    )
    batch.check(runner, run(runner, batch.packed(), **SPARSE), **SPARSE)


@pytest.mark.default_cases(r"ck-emulator.*fn$")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
def test_an_fp8_cache_with_scales(runner, dtype):
    k_scale = torch.tensor([1 / 16, 1 / 4], device=runner.device)
    batch = Batch(SMALL, heads=(2, 2), device=runner.device).to_fp8(dtype, k_scale, 1 / 8)
    batch.check(runner, run(runner, batch.paged(), **SPARSE), **SPARSE)


def test_sinks_join_the_denominator(runner):
    batch = Batch([(1, 70), (2, 0), (40, 40)], device=runner.device)
    sink = torch.tensor([3.0, -math.inf], device=runner.device)
    out, lse = run(runner, batch.paged(), is_causal=True)
    sunk, sunk_lse = run(runner, batch.paged(), is_causal=True, sink=sink)
    total = lse.double().exp() + sink.double().exp()
    expected = out * (lse.double().exp() / total).nan_to_num()[..., None]
    torch.testing.assert_close(sunk_lse, total.log().float())
    torch.testing.assert_close(sunk, expected.to(out.dtype))


def test_requests_may_share_pages(runner):
    batch = Batch([(260, 700), (200, 600)], device=runner.device)
    for place in (1, 2):
        batch.requests[1][place][:, :, :400] = batch.requests[0][place][:, :, :400]
    arguments = batch.paged()
    apart = run(runner, arguments, **SPARSE)
    table = arguments["block_table"]
    arguments["k"][table[1, :25]] = math.nan
    table[1, :25] = table[0, :25]
    assert same(apart, run(runner, arguments, **SPARSE))


def test_what_lies_before_every_window_may_be_anything(runner):
    batch, options = Batch([(260, 1100), (1, 700)], device=runner.device), {"window": (500, 0)}
    clean = run(runner, batch.paged(), topk=0.2, **options)
    for q, k, v in batch.requests:
        first = k.shape[2] - q.shape[2] - 500
        k[:, :, :first], v[:, :, :first] = math.nan, math.inf
    arguments = batch.paged()
    arguments["block_table"][0, : 340 // 16] = -1
    arguments["block_table"][1, : 199 // 16] = 2**31 - 1
    assert same(clean, run(runner, arguments, topk=0.2, **options))


@pytest.mark.parametrize("page", [-1, 2**31 - 1, "one past the end"])
def test_a_bad_page_spoils_its_own_request_and_no_other(runner, page):
    batch = Batch(SMALL, device=runner.device)
    arguments = batch.paged()
    good = run(runner, arguments, **SPARSE)
    arguments["block_table"][:2, 2] = len(arguments["k"]) if isinstance(page, str) else page
    bad = run(runner, arguments, **SPARSE)
    assert all(x[: batch.rows(1).stop].isnan().all() for x in bad)
    assert same(rows_of(good, batch.rows(2)), rows_of(bad, batch.rows(2)))


@pytest.mark.default_cases("emulator")
@pytest.mark.parametrize(
    ("change", "message", "spoilt"),
    [
        ({"max_seqlen_q": 259}, "request 1 has 260 queries, but max_seqlen_q is 259", [1]),
        ({"max_seqlen_k": 699}, "request 1 has 700 keys, but max_seqlen_k", [1]),
        ({"seqused_k": [70, 700, 2**31 - 1]}, "request 2 has 2147483647 keys", [2]),
        ({"seqused_k": [-1, 700, 21]}, r"seqused_k\[0\] = -1", [0]),
        ({"cu_seqlens_q": [0, 262, 261, 266]}, r"cu_seqlens_q\[2\] = 261", [0, 1, 2]),
        ({"cu_seqlens_q": [0, 1, 261, 267]}, r"cu_seqlens_q\[3\] = 267", [0, 1, 2]),
    ],
    ids=["max-q", "max-k", "past-the-table", "negative", "falling", "past-q"],
)
def test_wrong_lengths_raise_or_give_nan(runner, change, message, spoilt):
    batch = Batch(SMALL, device=runner.device)
    arguments = batch.paged()
    for name, value in change.items():
        arguments[name] = arguments[name].new_tensor(value) if isinstance(value, list) else value
    if runner.backend == "torch":
        with pytest.raises(ValueError, match=message):
            run(runner, arguments, **SPARSE)
        return
    result = run(runner, arguments, **SPARSE)
    for number in range(3):
        for x in rows_of(result, batch.rows(number)):
            assert (x.isnan() if number in spoilt else x.isfinite()).all()


def test_rows_of_no_request_are_zero_and_packed_keys_may_have_gaps(runner):
    batch = Batch([(3, 9), (20, 50), (4, 30), (6, 9)], device=runner.device)
    arguments = batch.packed()
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        arguments[name] = arguments[name][1:-1].long()
    arguments["k"][9 + 33 : 59] = math.nan
    arguments["seqused_k"] = torch.tensor([33, 30], device=runner.device)
    out = torch.full_like(arguments["q"], math.nan)
    result = run(runner, arguments, is_causal=True, out=out)
    assert result[0] is out
    for request, keys in zip(batch.requests, (0, 33, 30, 0), strict=True):
        request[1:] = [x[:, :, :keys] for x in request[1:]]
    batch.check(runner, result, is_causal=True)


def test_more_requests_than_a_workgroup_has_lanes(runner):
    lengths = [(int(n % 97 == 0), 1 + n % 40) for n in range(1100)]
    batch = Batch(lengths, device=runner.device)
    batch.check(runner, run(runner, batch.paged()))


def test_a_dirty_workspace_of_the_stated_size_changes_nothing(runner):
    arguments = Batch(SMALL, device=runner.device).paged() | SPARSE
    with runner.active():
        size = sparge_rocm.workspace_size(**arguments, backend=runner.backend)
    workspace = torch.full((size + 1,), 0xFF, dtype=torch.uint8, device=runner.device)[1:]
    assert same(run(runner, arguments), run(runner, arguments, workspace=workspace))


def test_decodes_add_next_to_nothing_to_the_workspace(runner):
    def size(decodes):
        q = torch.empty(2048 + decodes, 8, 64, dtype=torch.float16, device=runner.device)
        tables = q.new_zeros(decodes + 2, 4096, dtype=torch.int32)
        k = q.new_empty(4, 16, 2, 64)
        paging = {"block_table": tables[1:], "seqused_k": tables[0, : decodes + 1]}
        lengths = {"max_seqlen_q": 2048, "max_seqlen_k": 65536}
        config = SpargeConfig(topk=0.1, min_tokens=2048)
        with runner.active():
            return sparge_rocm.workspace_size(
                *(q, k, k, tables[0, : decodes + 2]),
                **paging | lengths | {"config": config, "backend": runner.backend},
            )

    partial_results = 4 * 1000 * 8 * (64 * 2 + 4)  # of split-KV
    assert size(1000) <= 1.1 * size(0) + partial_results + 2**18


def test_one_graph_serves_changing_batches(gpu_runner):
    first = Batch([(900, 2000), (1, 500), (1, 30)], device="cuda")
    second = Batch([(1, 1700), (0, 0), (600, 800)], device="cuda")
    static = first.paged() | SPARSE
    run(gpu_runner, static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run(gpu_runner, static)
    for batch in (second, first):
        for name, x in batch.paged().items():
            if isinstance(x, torch.Tensor):
                static[name][tuple(map(slice, x.shape))] = x
        graph.replay()
        used = batch.rows(2).stop
        batch.check(gpu_runner, rows_of(result, slice(used)), **SPARSE)
        assert not result[0][used:].any()


def test_pages_beyond_4_gib(gpu_runner):
    batch = Batch(SMALL, device="cuda")
    arguments = batch.paged()
    near, skipped = run(gpu_runner, arguments, **SPARSE), 2**31 // (16 * 64) + 5
    for name in "kv":
        cache = arguments[name].new_empty(skipped + len(arguments[name]), 16, 1, 64)
        cache[skipped:] = arguments[name]
        arguments[name] = cache
    arguments["block_table"] += skipped
    assert same(near, run(gpu_runner, arguments, **SPARSE))
