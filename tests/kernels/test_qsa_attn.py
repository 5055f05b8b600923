"""`qsa_attn` against a dense table built straight from the indices."""

import functools
import itertools

import pytest
import torch
from support import relative_l1
from support.compiling import GFX942, assert_fit_gfx942, on_target
from support.gradients import assert_differentiates, results_of
from support.indices import counts_of, unruly_rows
from support.ops import union_of
from support.runners import Runner

from sparge_rocm import qsa_attn, qsa_select

TORCH, EMULATOR, CK = Runner("torch", "cpu"), Runner("triton", "emulator"), Runner("ck", "emulator")
GPU = pytest.param(Runner("triton", "gpu"), marks=pytest.mark.gpu)
on_every_runner = pytest.mark.parametrize("runner", [TORCH, EMULATOR, CK, GPU], ids=str)


def packed_qkv(runner, *lengths, heads=(2, 1), dim=32, **options):
    return [x[0].transpose(0, 1) for x in runner.qkv(*lengths, heads=heads, dim=dim, **options)]


def boundaries(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def first_and_third_blocks(lengths, size):
    """Blocks 0 and 2 of the document where they are complete, -1 where not, and then the tail."""
    rows = []
    for start, length in zip(boundaries(lengths).tolist(), lengths, strict=False):
        for count in range(1, length + 1):
            complete = count // size
            row = [b * size + i if b < complete else None for b in (0, 2) for i in range(size)]
            row += [j if j < count else None for j in range(complete * size, (complete + 1) * size)]
            rows.append([-1 if j is None else start + j for j in row])
    return torch.tensor(rows)


def table_of(indices, seq_k):
    return counts_of(indices, seq_k).clamp_max(1)


def check(runner, qkv, indices, block_size=4, scale=None, **options):
    attend = functools.partial(
        qsa_attn,
        indices=indices.to(runner.device),
        block_size=block_size,
        scale=scale,
        backend=runner.backend,
        return_lse=True,
        **options,
    )
    with runner.active():
        table = table_of(indices, len(qkv[1]))
        return assert_differentiates(attend, *qkv, table, packed=True, scale=scale)


@on_every_runner
@pytest.mark.parametrize("cu_seqlens", [None, boundaries([3, 20])], ids=["plain", "documents"])
def test_a_row_attends_its_five_keys_and_not_the_block_between_them(runner, cu_seqlens):
    q, k, v = packed_qkv(runner, 23)
    indices = torch.full((23, 5), -1, device=runner.device)
    indices[11] = torch.tensor([3, 4, 5, 6, 11])
    v.copy_(torch.eye(23, 32)[:, None])
    with runner.active():
        out = qsa_attn(
            q.zero_(), k, v, indices, block_size=4, cu_seqlens=cu_seqlens, backend=runner.backend
        )
    assert out[:, 0].nonzero().tolist() == [[11, key] for key in (3, 4, 5, 6, 11)]
    torch.testing.assert_close(out[out != 0], out.new_full((10,), 0.2))


@on_every_runner
@pytest.mark.parametrize(
    ("lengths", "size"),
    [([3, 20], 4), ([61, 128], 4), ([1, 3, 20, 37, 9], 8), ([5, 61, 6], 3), ([5, 61, 6], 5)],
    ids=str,
)
def test_blocks_that_start_at_each_document_and_straddle_tiles(runner, lengths, size):
    qkv, cu_seqlens = packed_qkv(runner, sum(lengths)), boundaries(lengths).to(runner.device)
    check(runner, qkv, first_and_third_blocks(lengths, size), size, cu_seqlens=cu_seqlens)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("runner", [TORCH, GPU], ids=str)
def test_any_rows_are_attended_as_sets(runner, seed):
    generator = torch.Generator().manual_seed(seed)
    seq_q, seq_k, listed, size = (
        int(torch.randint(2, most, (), generator=generator)) for most in (150, 300, 200, 9)
    )
    qkv = packed_qkv(runner, seq_q, seq_k, heads=[(2, 1), (6, 2)][seed % 2], seed=seed)
    dtype = (torch.int64, torch.int32)[seed // 2 % 2]
    indices = unruly_rows((seq_q, listed), seq_k, seed, dtype).to(runner.device)
    views = (indices, indices.T.contiguous().T, indices.repeat(1, 2)[:, :listed])
    check(runner, qkv, views[seed % 3], size, (None, 0.3, -0.2)[seed % 3])


@on_every_runner
def test_the_production_heads(runner):
    seq_q, seq_k, listed = (333, 5000, 700) if runner.device == "cuda" else (12, 50, 12)
    qkv = packed_qkv(runner, seq_q, seq_k, heads=(24, 2), dim=256, dtype=torch.bfloat16)
    indices = unruly_rows((seq_q, listed), seq_k, 0)
    indices[5:10] = -1  # a whole group
    check(runner, qkv, indices)


@pytest.mark.parametrize("runner", [TORCH, EMULATOR, GPU], ids=str)
@pytest.mark.parametrize("queries", [1, 5, 32])
def test_a_group_gets_each_of_its_keys_once_in_order_with_a_bit_for_each_query(runner, queries):
    seq_q, seq_k, listed = {1: (9, 40, 60), 5: (27, 40000, 450), 32: (70, 300, 9)}[queries]
    seq_q *= 150 if runner.device == "cuda" else 1  # so that a program takes several groups
    indices = unruly_rows((seq_q, listed), seq_k, queries)
    with runner.active():
        results = union_of(
            indices.to(runner.device).repeat(1, 2)[:, :listed], seq_k, queries, runner.backend
        )
    groups = zip(*(x.cpu() for x in results), table_of(indices, seq_k).split(queries), strict=True)
    for group, (keys, span, seen_by, table) in enumerate(groups):
        bits = (table << torch.arange(len(table))[:, None]).sum(0).int()
        union, first = bits.nonzero()[:, 0], group * queries
        assert span.tolist() == [first, first + len(table), 0, 0, len(union)]
        assert torch.equal(keys[: len(union)].long(), union)
        assert torch.equal(seen_by[: len(union)], bits[union])


@pytest.mark.parametrize("runner", [TORCH, GPU], ids=str)
def test_deterministic_results_depend_on_the_sets_alone(runner):
    tokens = 2000 if runner.device == "cuda" else 60
    qkv, indices = (
        packed_qkv(runner, tokens),
        unruly_rows((tokens, 50), tokens, 0).to(runner.device),
    )
    attend = functools.partial(qsa_attn, block_size=4, deterministic=True, return_lse=True)
    first = check(runner, qkv, indices, deterministic=True)
    second = results_of(functools.partial(attend, indices=indices.flip(1)), qkv)
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(("seq_q", "seq_k", "listed"), [(0, 0, 4), (0, 5, 4), (5, 0, 4), (5, 5, 0)])
def test_nothing_to_attend(seq_q, seq_k, listed):
    indices = torch.zeros(seq_q, listed, dtype=torch.int64)
    q, k = (torch.ones(n, 2, 8, requires_grad=True) for n in (seq_q, seq_k))
    out, lse = qsa_attn(q, k, k, indices, block_size=4, return_lse=True)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full((seq_q, 2), -torch.inf))
    assert not any(x.any() for x in torch.autograd.grad(out.sum(), (q, k)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": torch.zeros(8, 4)}, TypeError, "indices has dtype torch.float32"),
        ({"indices": torch.zeros(8, 1, 4).int()}, ValueError, r"indices has shape \(8, 1, 4\)"),
        ({"indices": torch.zeros(7, 4).int()}, ValueError, r"must be \[8, n\]"),
        ({"block_size": 0}, ValueError, "block_size=0"),
        ({"block_size": 4.0}, TypeError, "block_size=4.0"),
        ({"cu_seqlens": [0, 8]}, TypeError, "cu_seqlens must be a torch.Tensor"),
        ({"cu_seqlens": torch.tensor([0.0, 8])}, TypeError, "cu_seqlens has dtype"),
        ({"cu_seqlens": torch.tensor([[0, 8]])}, ValueError, "cu_seqlens has shape"),
        ({"cu_seqlens": torch.tensor([3, 8])}, ValueError, r"cu_seqlens is \[3 8\]"),
        ({"cu_seqlens": torch.tensor([0, 5, 3, 8])}, ValueError, "never fall"),
        ({"cu_seqlens": torch.tensor([0, 3, 7])}, ValueError, "number of tokens, 8"),
        ({"backend": "ck"}, NotImplementedError, "backend='ck'"),
        ({"backend": "triton"}, NotImplementedError, "backend='triton'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    q = torch.zeros(8, 2, 16)
    with pytest.raises(error, match=message):
        qsa_attn(q, q, q, **{"indices": torch.zeros(8, 4).int(), "block_size": 4, **change})


def select_and_attend(q, k, v, cu_seqlens):
    grid = {"block_size": 4, "cu_seqlens": cu_seqlens}
    indices = qsa_select(q, k[:, 0], budget=8, rope=1e4, **grid)
    return qsa_attn(q, k, v, indices, return_lse=True, **grid)


def test_one_compiled_graph_serves_every_length():
    compiled = torch.compile(select_and_attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, lengths in (("default", [3, 20]), ("fail_on_recompile", [9, 14, 30])):
        qkv = [x.contiguous() for x in packed_qkv(TORCH, sum(lengths), dtype=torch.float32)]
        with torch.compiler.set_stance(stance):
            results = [
                results_of(functools.partial(function, cu_seqlens=boundaries(lengths)), qkv)
                for function in (compiled, select_and_attend)
            ]
        torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_a_captured_graph_selects_anew():
    qkv = packed_qkv(Runner("triton", "gpu"), 300)
    cu_seqlens = boundaries([61, 239]).cuda()
    select_and_attend(*qkv, cu_seqlens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = select_and_attend(*qkv, cu_seqlens)
    qkv[0].normal_()
    cu_seqlens[1] = 130
    graph.replay()
    assert all(map(torch.equal, captured, select_and_attend(*qkv, cu_seqlens)))


@pytest.mark.default_cases("128")
@pytest.mark.parametrize(
    ("dim", "dtype"), [(32, torch.half), (128, torch.bfloat16), (256, torch.half)]
)
def test_gfx942_kernels_use_mfma_no_scratch_and_at_most_64_kib_of_lds(dim, dtype):
    q = torch.ones(40, 4, dim, dtype=dtype)
    with on_target(GFX942) as kernels:
        indices = qsa_select(q, q[:, 0], block_size=4, budget=8, backend="triton")
        union_of(indices, 40, 5, "triton")
    assert set(kernels) == {"score_blocks", "pick_blocks", "qsa_union"}
    assert_fit_gfx942(kernels)


@pytest.mark.gpu
def test_262144_tokens_take_memory_in_proportion_to_the_indices():
    tokens, lengths = 2**18, [61, 2**18 - 61]
    cu_seqlens = boundaries(lengths).cuda()
    q, k, v, indexer = (
        torch.randn(tokens, heads, dim, device="cuda", dtype=torch.bfloat16)
        for heads, dim in ((12, 64), (1, 64), (1, 64), (5, 128))
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    grid = {"block_size": 4, "cu_seqlens": cu_seqlens}
    indices = qsa_select(indexer[:, :4], indexer[:, 4], budget=2048, dtype=torch.int32, **grid)
    assert torch.cuda.max_memory_allocated() - before < indices.nbytes + 2**30
    out = qsa_attn(q.requires_grad_(), k, v, indices, **grid)
    (dq,) = torch.autograd.grad(out, q, out)
    # One byte for each query and block would be 16 GiB, which is eight times the indices.
    assert torch.cuda.max_memory_allocated() - before < 3 * indices.nbytes + 2 * q.nbytes + 2**30

    rows = torch.tensor([0, 60, 61, 64, 5000, 2**17 + 1, tokens - 1], device="cuda")
    table = table_of(indices[rows], tokens)
    assert table.sum(1).tolist() == [1, 61, 1, 4, 2048, 2049, 2051]
    sample = q[rows].detach().float().transpose(0, 1).requires_grad_()
    scores = (sample @ k[:, 0].float().T / 8).masked_fill(table == 0, -torch.inf)
    expected = scores.softmax(2) @ v[:, 0].float()
    expected = (expected, *torch.autograd.grad(expected, sample, expected))
    for ours, exact in zip((out, dq), expected, strict=True):
        assert relative_l1(ours[rows][4:].detach(), exact.transpose(0, 1)[4:].detach()) < 0.01
