"""`qsa_select` against the indexer written out query by query, and against transformers'."""

import itertools
from unittest import mock

import pytest
import torch
from support.runners import Runner

from sparge_rocm import qsa_select
from sparge_rocm._core.options import GatherOptions
from sparge_rocm._core.problem import IndexerProblem
from sparge_rocm.backends import dispatch

TORCH, EMULATOR = Runner("torch", "cpu"), Runner("triton", "emulator")
GPU = pytest.param(Runner("triton", "gpu"), marks=pytest.mark.gpu)
on_every_runner = pytest.mark.parametrize("runner", [TORCH, EMULATOR, GPU], ids=str)


def select(runner, q, k, lengths, **options):
    cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)])
    with runner.active():
        q, k = q.to(runner.device), k.to(runner.device)
        return qsa_select(q, k, cu_seqlens=cu_seqlens, backend=runner.backend, **options).cpu()


def embed(x, weight, position, theta, rotary_dim):
    x = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + weight.double())
    half = rotary_dim // 2
    angles = position[..., None] * theta ** -(torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:rotary_dim]) * (1j * angles).exp()
    return torch.cat((turned.real, turned.imag, x[..., rotary_dim:]), -1)


@pytest.mark.parametrize(
    ("runner", "dtype"),
    [
        (TORCH, torch.float32),
        (TORCH, torch.float16),
        (EMULATOR, torch.float16),
        pytest.param(*GPU.values, torch.float16, marks=GPU.marks),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("lengths", "size", "budget"),
    [([3, 0, 20], 4, 8), ([1, 3, 20, 37, 9], 8, 23), ([5, 61, 6], 3, 12), ([5, 61, 6], 5, 999)],
    ids=str,
)
def test_rows_hold_the_best_blocks_in_order_then_filler_then_the_tail(
    runner, dtype, lengths, size, budget
):
    generator, tokens = torch.Generator().manual_seed(size), sum(lengths)
    q, k = torch.randn(tokens, 5, 32, generator=generator).to(dtype).split(4, 1)
    weights = 0.3 * torch.randn(2, 32, generator=generator)
    gains = dict(zip(("q_weight", "k_weight"), weights.to(runner.device), strict=True))
    rows = select(
        runner, q, k, lengths, block_size=size, budget=budget, rope=100, rotary_dim=8, **gains
    )
    kept = min(budget, tokens) // size
    assert (rows.shape, rows.dtype) == ((tokens, kept * size + size), torch.int64)
    for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        for token in range(start, stop):
            complete = (token - start + 1) // size
            means = k[start : start + complete * size].double().view(complete, size, 32).mean(1)
            keys = embed(means, weights[1], torch.arange(complete) * size, 100, 8)
            query = embed(q[token].double(), weights[0], torch.tensor(token - start), 100, 8)
            scores = (query @ keys.T).relu().sum(0)
            picks = (rows[token, : min(complete, kept) * size : size] - start) // size
            expected = [start + b * size + i for b in picks.tolist() for i in range(size)]
            expected += [-1] * (kept * size - len(expected))
            expected += range(start + complete * size, token + 1)
            assert rows[token].tolist() == expected + [-1] * (rows.shape[1] - len(expected))
            assert len(picks.unique()) == len(picks)
            best = scores.sort(descending=True).values[:kept]
            rounding = 64 * torch.finfo(dtype).eps
            torch.testing.assert_close(scores[picks], best, atol=rounding, rtol=0)


@on_every_runner
def test_ties_go_to_the_earlier_block_and_a_querys_own_block_can_lose(runner):
    q, k = torch.ones(23, 4, 32).half(), torch.ones(23, 32).half()
    rows = select(runner, q, k, [3, 20], block_size=4, budget=4, dtype=torch.int32)
    assert rows.dtype == torch.int32
    assert rows[2].tolist() == [-1, -1, -1, -1, 0, 1, 2, -1]
    assert rows[10].tolist() == [3, 4, 5, 6, -1, -1, -1, -1]
    assert rows[11].tolist() == [3, 4, 5, 6, 11, -1, -1, -1]


@pytest.mark.parametrize("runner", [EMULATOR, GPU], ids=str)
@pytest.mark.parametrize("levels", [1, 40])
def test_the_kernels_rank_long_rows_as_a_stable_sort_does(runner, levels):
    generator = torch.Generator().manual_seed(levels)
    # Whole numbers make every score exact, and with few levels many of them tie.
    q, keys = (
        torch.randint(-levels, levels + 1, shape, generator=generator).half()
        for shape in ((4, 4, 32), (1300, 32))
    )
    q[3] = 0
    firsts, stops, kept = torch.tensor([0, 0, 130, 131]), torch.tensor([7, 1299, 1300, 1300]), 100
    tensors = (x.to(runner.device) for x in (q, keys, firsts, stops))
    ranks = torch.empty(4, kept, dtype=torch.int64, device=runner.device)
    with runner.active():
        dispatch.run("qsa_select", IndexerProblem(*tensors, GatherOptions("triton", 1.0)), [ranks])
    scores = (q.float() @ keys.float().T).relu().sum(1)
    for row, first, stop, ranked in zip(scores, firsts, stops, ranks.cpu(), strict=True):
        best = first + row[first:stop].argsort(descending=True, stable=True)[:kept]
        ranked = ranked[ranked >= 0].sort(descending=True).values
        assert (~ranked & 0x7FFFFFFF).tolist() == best.tolist()


def test_chunks_and_autocast_change_nothing_and_no_gradient_flows():
    q = torch.randn(90, 3, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    arguments = (TORCH, q.requires_grad_(), q[:, 0], [7, 50, 33])
    whole = select(*arguments, block_size=4, budget=16, rope=1e4)
    with (
        mock.patch.dict("sparge_rocm._ops.qsa._CELLS", cpu=350),
        torch.autocast("cpu", torch.bfloat16),
    ):
        assert torch.equal(select(*arguments, block_size=4, budget=16, rope=1e4), whole)
    assert not whole.requires_grad


@pytest.mark.parametrize(
    ("tokens", "budget", "expected"),
    [
        (0, 8, []),
        (3, 8, [[0, -1, -1, -1], [0, 1, -1, -1], [0, 1, 2, -1]]),
        (1, 0, [[0, -1, -1, -1]]),
    ],
)
def test_without_a_complete_block_a_row_is_its_tail(tokens, budget, expected):
    q = torch.ones(tokens, 1, 8)
    assert qsa_select(q, q, block_size=4, budget=budget).tolist() == expected


@pytest.mark.parametrize("tables", [False, True])
def test_it_selects_what_qwen4s_indexer_does(tables):
    qwen = pytest.importorskip("transformers.models.qwen4.modeling_qwen4")
    config = qwen.Qwen4TextConfig(
        hidden_size=48,
        head_dim=32,
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=16,
        indexer_budget=12,
        indexer_compress_ratio=4,
        rope_parameters={"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
    )
    torch.manual_seed(0)
    indexer, rotary = qwen.Qwen4TextQSAIndexer(config, 0), qwen.Qwen4TextRotaryEmbedding(config)
    gains = {"q_weight": indexer.q_layernorm.weight, "k_weight": indexer.k_layernorm.weight}
    for weight in gains.values():
        weight.data.normal_(std=0.3)
    lengths, theirs, angles = [3, 41, 30], [], []
    hidden = torch.randn(sum(lengths), 48)
    for states, start in zip(hidden.split(lengths), (0, 3, 44), strict=True):
        counts = torch.arange(len(states) + 1)[None]
        angles.append(rotary(states, counts[:, :-1]))
        rows = indexer(states[None], angles[-1], counts)[0]
        theirs += [[start + key for key in row if key >= 0] for row in rows.tolist()]
    rope = tuple(torch.cat(x, 1)[0] for x in zip(*angles, strict=True)) if tables else 1e3
    q, k = indexer.index_qk_proj(hidden).view(-1, 5, 16).split(4, 1)
    ours = select(TORCH, q, k, lengths, block_size=4, budget=12, rope=rope, rotary_dim=8, **gains)
    # Theirs breaks ties in no fixed order, and blocks that score 0 tie.
    assert [sorted(row[row >= 0].tolist()) for row in ours] == [sorted(row) for row in theirs]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": torch.ones(8, 2, 16)}, ValueError, r"k has \(8, 2, 16\)"),
        ({"k": torch.ones(7, 16)}, ValueError, r"k has \(7, 1, 16\)"),
        ({"budget": -1}, ValueError, "budget=-1"),
        ({"cu_seqlens": torch.tensor([0, 9])}, ValueError, r"cu_seqlens is \[0 9\]"),
        ({"q_weight": torch.ones(8)}, ValueError, r"q_weight has shape \(8,\)"),
        ({"eps": 0}, ValueError, "eps=0"),
        ({"rope": "yarn"}, TypeError, "rope='yarn'"),
        ({"rope": (torch.ones(8, 4),)}, TypeError, "rope's tables"),
        ({"rope": (torch.ones(8, 4), torch.ones(7, 4))}, ValueError, "rope's sin has shape"),
        ({"rotary_dim": 4}, ValueError, "rotary_dim=4 needs rope"),
        ({"rope": 1e4, "rotary_dim": 18}, ValueError, "rotary_dim=18"),
        ({"dtype": torch.int16}, TypeError, "dtype=torch.int16"),
        ({"backend": "triton"}, NotImplementedError, "backend='triton'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"k": torch.ones(8, 16), "block_size": 4, "budget": 4, **change}
    with pytest.raises(error, match=message):
        qsa_select(torch.ones(8, 2, 16), **arguments)
