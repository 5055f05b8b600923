"""The Gluon kernels over a LUT: their machine code, and what only many tiles can show."""

import functools
import re

import pytest
import torch
from support import cells_of, key_padding, random_pattern, random_qkv, relative_l1
from support.compiling import SM90, assert_fits_hopper, on_target
from support.gradients import assert_differentiates, results_of
from support.ops import attend_luts
from support.plans import planning_afresh
from support.runners import Runner

from sparge_rocm import attn
from sparge_rocm._core.block_lut import BlockLut, lut_from_pairs, pack_bits
from sparge_rocm.backends.triton.device import device_for

GPU = Runner("triton", "gpu")


@pytest.fixture
def set_programs(monkeypatch):
    """With few, each takes many rows and columns, and its rings go round many times."""
    device = device_for(torch.empty(0, device="cuda"))
    with planning_afresh():
        yield functools.partial(monkeypatch.setattr, device, "processors")


def random_luts(kind, seq_q, seq_k, device):
    """Rows, columns and each cell's count. Tiles repeat, and half have a random element mask."""
    torch.manual_seed(0)
    blocks_q, blocks_k = -(-seq_q // 128), -(-seq_k // 128)
    entries = blocks_q * blocks_k
    i, j = torch.randint(blocks_q, (entries,)), torch.randint(1, blocks_k, (entries,))
    full = (torch.rand(entries) < 0.5) & (i < seq_q // 128) & (j < seq_k // 128)
    queries, keys = (128 * x[:, None, None] + torch.arange(128) for x in (i, j))
    if kind == "bits":
        cells = torch.rand(entries, 128, 128) < 0.3
        masks = pack_bits(cells), pack_bits(cells.mT)
    else:
        ends = torch.randint(-40, 60, (entries, 6)) + torch.tensor([0, 100, 0, 100, -70, 20])
        ends += 128 * torch.stack([i, i, j, j, j - i, j - i], 1)
        top, bottom, left, right, low, high = ends.T[..., None, None]
        cells = (queries.mT >= top) & (queries.mT < bottom) & (keys >= left) & (keys < right)
        cells &= (keys - queries.mT >= low) & (keys - queries.mT <= high)
        masks = ends, torch.cat([ends[:, 2:4], ends[:, :2], -ends[:, 4:].flip(1)], 1)
    counts = torch.zeros(128 * blocks_q, 128 * blocks_k)
    counts.index_put_((queries.mT, keys), (cells | full[:, None, None]).float(), accumulate=True)
    mask_ids = torch.arange(entries).masked_fill(full, -1)
    rows = lut_from_pairs(i, j, mask_ids, blocks_q, masks[0])
    columns = lut_from_pairs(j, i, mask_ids, blocks_k, masks[1])
    if kind == "bits":
        rows, columns = (lut._replace(boxes=None, bitmasks=lut.boxes) for lut in (rows, columns))
    rows, columns = (
        BlockLut(*(x if x is None else x.to(device) for x in lut)) for lut in (rows, columns)
    )
    return rows, columns, counts[:seq_q, :seq_k]


def over_luts(kind, q, k, **options):
    rows, columns, counts = random_luts(kind, q.shape[2], k.shape[2], q.device)
    return functools.partial(attend_luts, q_to_kv=rows, kv_to_q=columns, **options), counts


def over_blocks(q, k, **options):
    pattern = random_pattern(q, k, 0.4)
    function = functools.partial(attn, pattern=pattern, return_lse=True, **options)
    return function, cells_of(pattern, q.shape[2], k.shape[2])


@pytest.mark.default_cases("blocks")
@pytest.mark.parametrize(
    ("kind", "dim", "softcap"), [("blocks", 128, 0), ("limits", 128, 5.0), ("bits", 64, 0)]
)
def test_the_backward_kernel_overlaps_its_products_and_spills_no_tile(kind, dim, softcap, tmp_path):
    q, k, v = random_qkv(300, dim=dim, dtype=torch.bfloat16)
    function, _ = over_blocks(q, k) if kind == "blocks" else over_luts(kind, q, k, softcap=softcap)
    with on_target(SM90, "block_bwd") as kernels:
        results_of(functools.partial(function, backend="triton"), (q, k, v))
    kernel = kernels["block_bwd_sm90"]
    report = assert_fits_hopper(kernel, tmp_path)
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 48  # a few scalars


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dim", "dtype", "softcap"),
    [
        ("limits", 128, torch.bfloat16, 0),
        ("limits", 80, torch.float16, 5.0),
        ("limits", 40, torch.float16, 5.0),
        ("bits", 64, torch.float16, 0),
    ],
    ids=str,
)
def test_random_element_masks(set_programs, kind, dim, dtype, softcap):
    set_programs(3)
    q, k, v = GPU.qkv(1100, 1300, batch=2, heads=(4, 2), dim=dim, dtype=dtype)
    function, counts = over_luts(kind, q, k, softcap=softcap)
    assert_differentiates(function, q, k, v, counts, softcap=softcap)


@pytest.mark.gpu
@pytest.mark.parametrize("programs", [3, 12, 100])  # a group's heads in 1, 2 and 4 shares
def test_each_head_has_its_own_lists_under_padding_and_a_causal_mask(set_programs, programs):
    set_programs(programs)
    q, k, v = GPU.qkv(1000, 1500, batch=2, heads=(8, 2))
    mask = key_padding(k, (0, 700), (333, 1500))
    function, seen = over_blocks(q, k, attn_mask=mask, is_causal=True)
    assert_differentiates(function, q, k, v, seen.tril() & mask)


@pytest.mark.gpu
@pytest.mark.parametrize("junk", [3e38, torch.nan])
def test_what_padding_holds_does_no_harm(set_programs, junk):
    set_programs(3)
    q, k, v = GPU.qkv(900, heads=(2, 2), dim=128, dtype=torch.bfloat16)
    real = (torch.rand(900) < 0.9).cuda()
    function, _ = over_blocks(q, k, attn_mask=real[None, None, None])
    expected = results_of(function, (q, k, v))
    k[:, :, ~real] = v[:, :, ~real] = junk
    torch.testing.assert_close(results_of(function, (q, k, v)), expected)


@pytest.mark.gpu
def test_an_output_gradient_that_the_copy_engine_cannot_read():
    q, k, v = (
        x.requires_grad_() for x in GPU.qkv(300, heads=(2, 2), dim=128, dtype=torch.bfloat16)
    )
    out, _ = over_blocks(q, k)[0](q, k, v)
    shifted = torch.randn(out.numel() + 1).to(out)[1:].view_as(out)
    for d_out in (shifted, torch.randn(128).to(out).expand_as(out)):
        actual, expected = (
            torch.autograd.grad(out, (q, k, v), x, retain_graph=True)
            for x in (d_out, d_out.clone(memory_format=torch.contiguous_format))
        )
        torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
def test_long_lists_on_a_busy_gpu_repeat_and_match_the_deterministic_kernels():
    q, k, v, d_out = torch.randn(4, 1, 8, 12345, 128, device="cuda", dtype=torch.bfloat16)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out = attn(*leaves, pattern=random_pattern(q, k, 0.6), is_causal=True)
    gradients = functools.partial(torch.autograd.grad, out, leaves, d_out, retain_graph=True)
    first = gradients()
    for _ in range(30):
        dq, *rest = gradients()
        assert all(map(torch.equal, rest, first[1:]))
        torch.testing.assert_close(dq, first[0])  # only the order of its fp32 sums may differ
    torch.use_deterministic_algorithms(True)
    try:
        assert max(map(relative_l1, first, gradients())) < 1e-3
    finally:
        torch.use_deterministic_algorithms(False)
