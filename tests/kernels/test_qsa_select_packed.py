"""`qsa_select` over packed documents: what it costs, and where a NaN goes."""

import itertools
import math
from unittest import mock

import pytest
import torch
from support.compiling import GFX942, assert_fit_gfx942, on_target
from support.runners import Runner

from sparge_rocm import qsa_select
from sparge_rocm._core.options import GatherOptions
from sparge_rocm._core.problem import IndexerProblem
from sparge_rocm._ops import qsa
from sparge_rocm.backends import dispatch
from sparge_rocm.backends.triton import qsa_select as kernels

TORCH, EMULATOR = Runner("torch", "cpu"), Runner("triton", "emulator")
GPU = pytest.param(Runner("triton", "gpu"), marks=pytest.mark.gpu)
GRID = {"block_size": 4, "budget": 8}


def boundaries(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)])


def scores_held(lengths):
    """In each launch. Nothing is ranked."""
    held, q = [], torch.zeros(sum(lengths), 1, 2)

    def count(_, problem, results):
        held.append(len(problem.q) * len(problem.keys))
        results[0].fill_(-1)

    with mock.patch.object(dispatch, "run", count):
        qsa_select(q, q, cu_seqlens=boundaries(lengths), **GRID)
    return held


@pytest.mark.parametrize(
    "lengths", [[256] * 128, [9000, 0, 3, *[100] * 200]], ids=["even", "skewed"]
)
def test_ten_times_the_documents_cost_ten_times_as_much(lengths):
    few, many = scores_held(lengths), scores_held(lengths * 10)
    assert sum(many) < 11 * sum(few)
    assert len(many) < 11 * len(few)
    assert max(many) <= 2**21
    assert sum(few) <= 3 * sum(n * (n // 4) for n in lengths)


@pytest.mark.parametrize("length", [256, 2**17])
def test_so_do_tritons_launches_where_only_the_device_knows_the_boundaries(length):
    def launches(tokens):
        q, cu_seqlens = (torch.empty(n, device="meta") for n in (tokens, tokens // length + 1))
        given = mock.Mock(q=q, block_size=4, cu_seqlens=cu_seqlens)
        return len(list(qsa._chunks(given, "triton", 2048)))

    assert launches(10 * 2**21) == 10 * launches(2**21)


@pytest.mark.parametrize("cells", [12, 100, 2**21])
def test_each_document_gets_the_picks_that_it_gets_alone(cells):
    lengths = [3, 0, 41, 2, 2, 2, 2, 17, 0, 30, 1]
    q = torch.randn(sum(lengths), 2, 4, generator=torch.Generator().manual_seed(0))
    with mock.patch.dict("sparge_rocm._ops.qsa._CELLS", cpu=cells):
        rows = qsa_select(q, q[:, 0], cu_seqlens=boundaries(lengths), **GRID)
    for start, stop in itertools.pairwise(boundaries(lengths).tolist()):
        alone = qsa_select(q[start:stop], q[start:stop, 0], **GRID)
        for row, own in zip(rows[start:stop], alone, strict=True):
            assert torch.equal(row[row >= 0], own[own >= 0] + start)


@pytest.mark.parametrize("runner", [TORCH, EMULATOR, GPU], ids=str)
@pytest.mark.parametrize("junk", [math.nan, -math.inf])
def test_a_score_that_is_not_finite_ranks_first_and_moves_no_other_pick(runner, junk, notices):
    generator = torch.Generator().manual_seed(0)
    q, k = (x.clone() for x in torch.randn(70, 5, 32, generator=generator).half().split(4, 1))

    def select():
        with runner.active():
            options = {"cu_seqlens": boundaries([23, 30, 17]), "backend": runner.backend, **GRID}
            return qsa_select(q.to(runner.device), k.to(runner.device), **options).cpu()

    expected = select()
    k[20:23] = k[51:53] = k[69] = q[23:26] = junk  # tails, and queries with no block to choose
    assert torch.equal(select(), expected)
    assert "not finite" not in notices.text
    k[36, 0, 5] = junk  # in the block from 35 on
    expected[38:53, 4:8] = expected[38:53, :4].where(
        expected[38:53, :1] != 35, expected[38:53, 4:8]
    )
    expected[38:53, :4] = torch.arange(35, 39)
    assert torch.equal(select(), expected)
    assert ("not finite" in notices.text) == (runner.device == "cpu")


def ranked(runner, q, keys, firsts, stops):
    tensors = (x.to(runner.device) for x in (q, keys, firsts, stops))
    ranks = torch.empty(len(q), 3, dtype=torch.int64, device=runner.device)
    dispatch.run(
        "qsa_select", IndexerProblem(*tensors, GatherOptions(runner.backend, 1.0)), [ranks]
    )
    return ranks.cpu().sort(descending=True).values


@pytest.mark.parametrize("runner", [EMULATOR, GPU], ids=str)
def test_ranges_whose_scores_do_not_fit_at_once(runner, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    q, keys = (
        torch.randint(-9, 9, s, generator=generator).half() for s in ((70, 4, 32), (200, 32))
    )
    firsts = torch.tensor([0] * 60 + [30] * 10)
    stops = torch.tensor([i // 2 for i in range(60)] + [30, 31, *range(193, 201)])
    monkeypatch.setattr(kernels, "MAX_SCORES", 2000)
    with runner.active():
        ranks = ranked(runner, q, keys, firsts, stops)
    scores = (q.float() @ keys.float().T).relu().sum(1)
    for row, first, stop, found in zip(scores, firsts, stops, ranks, strict=True):
        best = first + row[first:stop].argsort(descending=True, stable=True)[:3]
        assert (~found[found >= 0] & 0x7FFFFFFF).tolist() == best.tolist()


def test_the_kernel_for_them_fits_gfx942(monkeypatch):
    monkeypatch.setattr(kernels, "MAX_SCORES", 100)
    q, ends = torch.zeros(64, 4, 128).half(), torch.zeros(64).long()
    with on_target(GFX942) as compiled:
        ranked(EMULATOR, q, q[:, 0].contiguous(), ends, ends)
    assert list(compiled) == ["rank_blocks"]
    assert_fit_gfx942(compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_boundaries_on_the_gpu_give_the_same_picks_and_triton_does_not_wait(backend):
    cu_seqlens = boundaries([20000, 0, 3, *[250] * 100])
    generator = torch.Generator("cuda").manual_seed(0)
    signs = torch.randint(2, (int(cu_seqlens[-1]), 5, 64), generator=generator, device="cuda")
    q, k = (signs * 2 - 1).half().split(4, 1)
    options = {"block_size": 1, "budget": 8, "backend": backend}  # so that every score is exact
    expected, on_gpu = qsa_select(q, k, cu_seqlens=cu_seqlens, **options), cu_seqlens.cuda()
    torch.cuda.set_sync_debug_mode("error" if backend == "triton" else "default")
    try:
        rows = qsa_select(q, k, cu_seqlens=on_gpu, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(rows, expected)
