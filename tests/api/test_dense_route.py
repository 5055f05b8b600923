"""What SDPA is handed, and what is made of its result."""

import math
from unittest import mock

import pytest
import torch

import sparge_rocm
from sparge_rocm import compat

SEQ_Q, SEQ_K = 20, 50
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
OFFSETS = torch.arange(SEQ_K) - torch.arange(SEQ_Q)[:, None]


def operands(seq_q=SEQ_Q, seq_k=SEQ_K, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = ((2, 4, seq_q, 16), (2, 2, seq_k, 16), (2, 2, seq_k, 16))
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def exact(q, k, v, bias):
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    empty = (bias == -math.inf).all(-1, keepdim=True)
    weights = (q.double() @ k.mT / 4 + bias.masked_fill(empty, 0)).softmax(-1)
    return (weights @ v).masked_fill(empty, 0)


def bias_of(cells):
    return torch.zeros(cells.shape).masked_fill(~cells, -math.inf)


def holes(*shape):
    """A mask with hidden columns and empty rows, which differ between batch items and heads."""
    generator = torch.Generator().manual_seed(1)
    sizes = ((SEQ_Q, SEQ_K), (1, SEQ_K), (SEQ_Q, 1))
    cells, columns, rows = (torch.rand(*shape, *x, generator=generator) < 0.6 for x in sizes)
    return cells & columns & rows


BAND = (OFFSETS >= 25) & (OFFSETS <= 32)
CALLS = {
    "shortcut": ({"is_causal": True}, OFFSETS <= 0),
    "causal": ({"is_causal": True, "config": sparge_rocm.SpargeConfig()}, OFFSETS <= 0),
    "bool": ({"attn_mask": holes()}, holes()),
    "heads": ({"attn_mask": holes(2, 4)}, holes(2, 4)),
    "additive": ({"attn_mask": bias_of(holes(2, 1))}, holes(2, 1)),
    "causal mask": ({"attn_mask": holes(), "is_causal": True}, holes() & (OFFSETS <= 0)),
    "window": (
        {"attn_mask": torch.zeros(SEQ_Q, 1), "window": (5, 2), "align": "bottom_right"},
        BAND,
    ),
}


def with_gradients(attend, tensors):
    leaves = [x.clone().requires_grad_() for x in tensors]
    out = attend(*leaves)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


def spoiled(tensors, cells, junk):
    cells = cells.expand(2, 4, SEQ_Q, SEQ_K).to(tensors[0].device)
    keys = cells.unflatten(1, (2, 2)).any((2, 3))
    assert not keys.all()
    used = (cells.any(3), keys, keys)
    return [x.where(kept[..., None], junk) for x, kept in zip(tensors, used, strict=True)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("junk", [math.nan, math.inf, 3e38])
@pytest.mark.parametrize("name", CALLS)
def test_what_no_query_sees_changes_nothing_in_either_pass(name, junk, device):
    arguments, cells = CALLS[name]
    arguments = {n: x.to(device) if torch.is_tensor(x) else x for n, x in arguments.items()}
    clean = operands(device=device)
    tensors = spoiled(clean, cells, junk)
    assert sparge_rocm.backend_for(*tensors, **arguments) == "sdpa"
    expected = with_gradients(lambda *x: exact(*x, bias_of(cells).to(device)).float(), clean)
    found = with_gradients(lambda *x: sparge_rocm.attn(*x, **arguments), tensors)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sparge_rocm.attn(*tensors, **arguments), found[0])


def test_unused_cache_slots_change_nothing_under_dropout_or_in_compat():
    def attend(q, k, v):
        torch.manual_seed(0)
        return (
            compat.spas_sage2_attn_meansim_cuda(q, k, v, dropout_p=0.3, is_causal=True),
            sparge_rocm.attn(q, k, v, dropout_p=0.3, window=(3, 0)),
        )

    clean = operands()
    torch.testing.assert_close(attend(*spoiled(clean, OFFSETS <= 0, math.nan)), attend(*clean))


@pytest.mark.parametrize("mask", [None, OFFSETS % 3 == 0])
def test_a_call_that_hides_no_key_copies_nothing(mask):
    tensors, functional = operands(), torch.nn.functional
    sdpa = functional.scaled_dot_product_attention
    with mock.patch.object(functional, "scaled_dot_product_attention", wraps=sdpa) as spy:
        sparge_rocm.attn(*tensors, mask)
    assert [x.data_ptr() for x in spy.call_args.args[:3]] == [x.data_ptr() for x in tensors]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [1, 5, 64])
@pytest.mark.parametrize("masked", [False, True])
def test_a_row_with_a_bad_score_is_not_taken_for_an_empty_one(dtype, tokens, masked):
    masks = {"attn_mask": torch.ones(tokens, tokens).bool().tril()} if masked else {}
    for junk in (math.nan, math.inf, -math.inf):
        for operand, row in ((0, tokens - 1), (1, 0)):
            tensors = [x.abs() for x in operands(tokens, tokens, dtype)]
            tensors[operand][0, 0, row, 0] = junk
            out = sparge_rocm.attn(*tensors, is_causal=not masked, **masks)
            assert out[0, 0, row].isnan().all(), (junk, operand)
            assert out[1].isfinite().all() and out[:, 2:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("mask", [None, torch.ones(64, 64).bool().tril()])
def test_neither_is_one_whose_scores_overflow(dtype, sign, mask):
    q, k, v = (x.abs() for x in operands(64, 64, dtype))
    assert sparge_rocm.attn(sign * 1e30 * q, 1e30 * k, v, mask).isnan().all()


@pytest.mark.parametrize("junk", [math.nan, math.inf])
@pytest.mark.parametrize("operand", [1, 2])
@pytest.mark.parametrize("name", CALLS)
def test_a_bad_key_spoils_just_the_rows_that_see_it(name, operand, junk):
    arguments, cells = CALLS[name]
    cells = cells.expand(2, 4, SEQ_Q, SEQ_K)
    tensors = [x.abs() for x in operands()]
    expected = exact(*tensors, bias_of(cells)).float()
    key = cells[1, 2].any(0).nonzero().max()
    tensors[operand][1, 1, key] = junk
    sees = torch.zeros(2, 4, SEQ_Q, dtype=torch.bool)
    sees[1, 2:] = cells[1, 2:, :, key]
    out = sparge_rocm.attn(*tensors, **arguments)
    assert not out[sees].isfinite().any()
    torch.testing.assert_close(out[~sees], expected[~sees])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_a_gpu_shows_a_nan_score_without_waiting(dtype, masked):
    q, k, v = operands(64, 64, dtype, "cuda")
    q[0, 0, 9, 0] = k[1, 0, 0, 0] = math.nan
    mask = q.new_ones(64, 64).bool().tril() if masked else None
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = sparge_rocm.attn(q, k, v, mask, is_causal=not masked)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out[0, 0, 9].isnan().all() and out[1, :2].isnan().all() and out[:, 2:].isfinite().all()


@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_a_bad_bias_spoils_its_row_alone_and_true_zeros_stay(junk):
    q, k, v = operands(64, 64, torch.bfloat16)
    bias = torch.zeros(64, 64)
    bias[3, 7] = junk
    out = sparge_rocm.attn(q, k, v * 0, bias)
    assert out[:, :, 3].isnan().all() and out.count_nonzero() == out[:, :, 3].numel()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["shortcut", "additive"])
def test_it_traces_whole_and_maps(name):
    arguments, cells = CALLS[name]

    def attend(q, k, v):
        return sparge_rocm.attn(q, k, v, **arguments)

    tensors = spoiled(operands(), cells, math.nan)
    expected = exact(*operands(), bias_of(cells)).float()
    compiled = torch.compile(attend, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*tensors), expected)

    torch.testing.assert_close(torch.vmap(attend)(*(x[None] for x in tensors))[0], expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("own_dtype", [False, True])
def test_an_additive_mask_is_read_rightly_beside_every_dtype(dtype, own_dtype, device):
    tensors = operands(dtype=dtype, device=device)
    bias = torch.randn(SEQ_Q, SEQ_K, generator=torch.Generator().manual_seed(0))
    bias = bias.to(device, dtype if own_dtype else torch.float32)
    found = with_gradients(lambda *x: sparge_rocm.attn(*x, bias), tensors)
    expected = with_gradients(lambda *x: exact(*x, bias), [x.double() for x in tensors])
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        assert (ours - theirs).abs().sum() <= 8 * torch.finfo(dtype).eps * theirs.abs().sum()
