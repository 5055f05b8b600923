"""`sparse_mla` against a dense table built straight from the indices."""

import functools
import random
from unittest import mock

import pytest
import torch
from support.compiling import GFX942, assert_fit_gfx942, on_target
from support.gradients import assert_differentiates, results_of
from support.indices import assert_attends_densely, counts_of, unruly_rows
from support.runners import Runner

import sparge_rocm
from sparge_rocm import sparse_mla
from sparge_rocm.backends.triton.gather import autotune as tuning

TORCH, EMULATOR, CK = Runner("torch", "cpu"), Runner("triton", "emulator"), Runner("ck", "emulator")
ON_GPU = Runner("triton", "gpu")
GPU = pytest.param(ON_GPU, marks=pytest.mark.gpu)
DIM = 128  # and 64 positional channels


def problem(runner, batch=1, heads=4, seq_q=3, seq_k=50, kv_heads=1, topk=32, seed=0, **options):
    """q and k with their positional channels, v, and distinct picks."""
    options = {"dim": DIM + 64, "dtype": torch.bfloat16, **options}
    q, k, v = runner.qkv(seq_q, seq_k, batch=batch, heads=(heads, kv_heads), seed=seed, **options)
    k[..., DIM:] = k[:, :1, :, DIM:]
    draws = torch.rand(batch, seq_q, kv_heads, seq_k, generator=torch.Generator().manual_seed(seed))
    return q, k, v[..., :DIM], draws.argsort()[..., :topk].int().to(runner.device)


def arguments(q, k, v, indices, kpe_heads=1):
    return q[..., :DIM], k[..., :DIM], v, indices, q[..., DIM:], k[:, :kpe_heads, :, DIM:]


def table(q, k, indices, is_causal=True, align="top_left", **_):
    counts = counts_of(indices, k.shape[2]).transpose(1, 2)
    if is_causal:
        counts = counts.tril(k.shape[2] - q.shape[2] if align == "bottom_right" else 0)
    return counts.repeat_interleave(q.shape[1] // indices.shape[2], 1)


def check(runner, q, k, v, indices, **options):
    with runner.active():
        results = sparse_mla(
            *arguments(q, k, v, indices), backend=runner.backend, return_lse=True, **options
        )
    counts = table(q, k, indices, **options)
    assert_attends_densely(results, q, k, v, counts, scale=options.get("scaling"))
    return results


@pytest.mark.parametrize("runner", [TORCH, GPU], ids=str)
@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 16, 64, 128, 1, 64),
        (2, 32, 128, 256, 1, 128),
        (1, 64, 128, 256, 1, 256),
        (1, 16, 64, 128, 4, 64),
        (1, 32, 64, 128, 8, 64),
        (1, 16, 64, 64, 1, 64),
        (1, 16, 33, 77, 1, 64),
        (1, 16, 1, 128, 1, 64),
    ],
    ids=str,
)
def test_common_shapes(runner, sizes, is_causal):
    check(runner, *problem(runner, *sizes), is_causal=is_causal)


@pytest.mark.parametrize("runner", [TORCH, EMULATOR, CK, GPU], ids=str)
def test_entries_after_the_query_are_never_read(runner):
    q, k, v, _ = problem(runner)
    indices = torch.tensor([5, 0, 2, 7], dtype=torch.int32, device=q.device).repeat(1, 3, 1, 1)
    expected, _ = check(runner, q, k, v, indices)
    assert torch.equal(expected[0, :, 1], v[0, :, 0].expand(4, -1))
    k[:, :, 1] = v[:, :, 1] = k[:, :, 3:] = v[:, :, 3:] = torch.nan
    with runner.active():
        out = sparse_mla(*arguments(q, k, v, indices), backend=runner.backend)
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("runner", "seed"),
    [
        *((TORCH, seed) for seed in range(24)),
        *((EMULATOR, seed) for seed in range(3)),
        *((CK, seed) for seed in range(8)),
        *(pytest.param(ON_GPU, seed, marks=pytest.mark.gpu) for seed in range(24)),
    ],
    ids=str,
)
def test_random_calls(runner, seed):
    pick, small = random.Random(seed), runner.place == "emulator"
    batch, kv_heads = pick.choice([1, 2]), pick.choice([1, 2])
    group = pick.choice([1, 3, 6, 16] if small else [1, 3, 6, 16, 70])
    seq_q, seq_k = pick.randint(1, 3 if small else 150), pick.randint(1, 200)
    q, k, v, _ = problem(runner, batch, kv_heads * group, seq_q, seq_k, kv_heads, seed=seed)
    shape = (batch, seq_q, pick.choice([1, kv_heads]), pick.randint(1, 40 if small else 300))
    dtype = torch.int32 if runner == EMULATOR else pick.choice([torch.int32, torch.int64])
    options = {
        "is_causal": pick.random() < 0.6,
        "align": pick.choice(["top_left", "bottom_right"]),
        "scaling": pick.choice([None, None, 0.02, -0.05, 0]),
    }
    check(runner, q, k, v, unruly_rows(shape, seq_k, seed, dtype).to(q.device), **options)


@pytest.mark.parametrize("runner", [TORCH, EMULATOR, CK, GPU], ids=str)
def test_one_query_with_a_long_list(runner):
    """The list is split across programs."""
    check(runner, *problem(runner, seq_q=1, seq_k=300, topk=300), align="bottom_right")


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"seq_q": 0}, {"seq_k": 0}, {"topk": 0}], ids=str)
def test_empty_calls(sizes):
    q, k, v, indices = problem(TORCH, **sizes)
    out, lse = sparse_mla(*arguments(q, k, v, indices), return_lse=True)
    assert out.shape == (*q.shape[:3], DIM)
    assert not out.any()
    assert lse.isneginf().all()


@pytest.mark.parametrize("runner", [TORCH, EMULATOR, CK, GPU], ids=str)
def test_gradients_of_all_five_operands(runner):
    q, k, v, indices = problem(runner, kv_heads=2, seq_q=2)
    options = {"align": "bottom_right", "backend": runner.backend, "return_lse": True}

    def attend(q, k, v, kpe_heads=2):
        return sparse_mla(*arguments(q, k, v, indices, kpe_heads), **options)

    with runner.active():
        own = assert_differentiates(attend, q, k, v, table(q, k, indices, **options))
        shared = results_of(functools.partial(attend, kpe_heads=1), (q, k, v))
    summed = own[3][..., DIM:].float().sum(1)
    error = (shared[3][:, 0, :, DIM:] - summed).abs().max()
    assert error <= 2 * torch.finfo(q.dtype).eps * own[3].abs().max()


@pytest.mark.parametrize("runner", [TORCH, EMULATOR, GPU], ids=str)
@pytest.mark.parametrize(
    ("group", "tile_h", "tile_n"),
    [(1, 1, 16), (3, 1, 16), (4, 4, 4), (6, 2, 16), (16, 8, 16), (64, 64, 128)],
)
def test_explicit_tiles(runner, group, tile_h, tile_n):
    inputs = problem(runner, heads=group, seq_q=1, seq_k=150, topk=max(tile_n, 32))
    check(runner, *inputs, is_causal=False, kernel_configs={"TILE_H": tile_h, "TILE_N": tile_n})


def test_tile_h_sets_the_heads_of_a_program():
    inputs = arguments(*problem(EMULATOR, heads=4, seq_q=1))
    products = []
    for tile_h in (1, 4):
        with sparge_rocm.emulator.emulate("gfx942") as gpu:
            sparse_mla(*inputs, False, kernel_configs={"TILE_H": tile_h, "TILE_N": 16})
        products.append(
            sum(n for name, n in gpu.launches[0].instructions.items() if "mfma" in name)
        )
    assert products[0] == 4 * products[1] > 0


@pytest.mark.parametrize("runner", [EMULATOR, GPU], ids=str)
def test_a_tile_that_does_not_fit_is_refused(runner):
    inputs = arguments(*problem(runner, seq_k=4096, topk=4096))
    with runner.active(), pytest.raises(ValueError, match=r"TILE_N=4096 needs more .* smaller"):
        sparse_mla(*inputs, kernel_configs={"TILE_H": 1, "TILE_N": 4096}, backend="triton")


@pytest.mark.default_cases("64, 128")
@pytest.mark.parametrize("tile", [None, (16, 16), (16, 128), (64, 16), (64, 128)], ids=str)
def test_gfx942_tiles_use_mfma_no_scratch_and_at_most_64_kib_of_lds(tile):
    """The table's tile, and the corners of the autotuner's grid."""
    inputs = arguments(*problem(TORCH, heads=64, seq_q=1, seq_k=150, topk=128))
    configs = tile and {"TILE_H": tile[0], "TILE_N": tile[1]}
    with on_target(GFX942, "gather_fwd") as kernels:
        sparse_mla(*inputs, kernel_configs=configs, backend="triton")
    assert_fit_gfx942(kernels)


@pytest.mark.parametrize("runner", [TORCH, EMULATOR], ids=str)
def test_autotune_works_where_nothing_can_be_timed(runner):
    check(runner, *problem(runner), autotune=True)


@pytest.mark.gpu
def test_autotune_times_each_kind_once_and_never_under_capture():
    inputs = problem(ON_GPU, heads=6, seq_q=5)
    timer = mock.Mock(wraps=tuning.device_milliseconds)
    with mock.patch.object(tuning, "device_milliseconds", timer):
        expected, _ = check(ON_GPU, *inputs, autotune=True)
        assert timer.call_count == 3  # the table's tile, and 16 and 32 keys
        check(ON_GPU, *problem(ON_GPU, heads=6, seq_q=5, seq_k=60), autotune=True)
        graph, other = torch.cuda.CUDAGraph(), arguments(*problem(ON_GPU, heads=6, seq_q=7))
        with torch.cuda.graph(graph):
            out = sparse_mla(*arguments(*inputs), autotune=True)
            with pytest.raises(RuntimeError, match=r"autotune.*capture"):
                sparse_mla(*other, autotune=True)
    graph.replay()
    assert torch.equal(out, expected)
    assert timer.call_count == 3


def test_it_compiles_into_one_graph():
    options = {"align": "bottom_right", "kernel_configs": {"TILE_H": 2, "TILE_N": 16}}
    compiled = torch.compile(sparse_mla, fullgraph=True, dynamic=True, backend="aot_eager")
    for seq_q in (3, 9):
        inputs = arguments(*problem(TORCH, seq_q=seq_q))
        assert torch.equal(compiled(*inputs, **options), sparse_mla(*inputs, **options))


def test_autocast_casts_all_five_operands():
    q, k, v, indices = problem(TORCH)
    with torch.autocast("cpu"):
        out = sparse_mla(*arguments(q.float(), k.float(), v, indices))
    assert torch.equal(out, sparse_mla(*arguments(q, k, v, indices)))


def tiles(tile_h, tile_n):
    return {"kernel_configs": {"TILE_H": tile_h, "TILE_N": tile_n}}


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel_configs": {"TILE_H": 1}}, ValueError, "keys TILE_H and TILE_N"),
        ({"kernel_configs": {}}, ValueError, "keys TILE_H and TILE_N"),
        ({"kernel_configs": {"TILE_H": 1, "TILE_N": 16, "warps": 4}}, ValueError, "no others"),
        ({"kernel_configs": (1, 16)}, TypeError, "must be a dict"),
        (tiles(2.0, 16), TypeError, "TILE_H.*2.0 must be an integer"),
        (tiles(1, True), TypeError, "TILE_N.*True must be an integer"),
        (tiles(3, 16), ValueError, "TILE_H.*3 must be a power of two"),
        (tiles(0, 16), ValueError, "TILE_H.*0 must be a power of two"),
        (tiles(4, 16), ValueError, "TILE_H.*4 .* divides .* = 6; 2 would work"),
        (tiles(1, 24), ValueError, "TILE_N.*24 must be a power of two"),
        (tiles(1, 32), ValueError, "TILE_N.*32 .* divides topk = 48; 16 would work"),
        ({"q": zeros(6, 3, DIM)}, ValueError, "q has shape"),
        ({"k": zeros(1, 4, 50, DIM), "v": zeros(1, 4, 50, DIM)}, ValueError, "multiple of k's"),
        ({"v": zeros(1, 1, 49, DIM)}, ValueError, "v has"),
        ({"qpe": None}, TypeError, "qpe must be a torch.Tensor"),
        ({"qpe": zeros(1, 6, 3)}, ValueError, "qpe has shape"),
        ({"kpe": zeros(1, 1, 50, 32)}, ValueError, "kpe has shape"),
        ({"kpe": zeros(1, 1, 50, 64, dtype=torch.half)}, TypeError, "kpe has dtype"),
        ({"indices": zeros(1, 3, 1, 48)}, TypeError, "indices has dtype"),
        ({"indices": zeros(1, 1, 3, 48, dtype=torch.int32)}, ValueError, "indices has shape"),
        ({"scaling": float("nan")}, ValueError, "scaling=nan"),
        ({"align": "top"}, ValueError, "align='top'"),
        ({"is_causal": None}, TypeError, "is_causal=None"),
        ({"autotune": "yes"}, TypeError, "autotune='yes'"),
        ({"backend": "ck"}, NotImplementedError, "'ck'"),
    ],
)
def test_refusals(change, error, message):
    names = ("q", "k", "v", "indices", "qpe", "kpe")
    given = dict(zip(names, arguments(*problem(TORCH, heads=6, topk=48)), strict=True))
    with pytest.raises(error, match=message):
        sparse_mla(**given | change)
