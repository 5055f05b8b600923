"""Patterns that come from FlexAttention, `mask_mod` included, and go back to it."""

import pytest
import torch
from support import assert_attends, cells_of, key_padding, random_pattern, random_qkv
from support.runners import Runner
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
    or_masks,
)

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig, attn

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

TORCH = Runner("torch", "cpu")


def causal(b, h, q, k):
    return q >= k


def mask_mod(name, seq_q, seq_k, device):
    document = torch.arange(max(seq_q, seq_k), device=device).sqrt().long() // 5
    return {
        "causal": lambda b, h, q, k: k <= q + seq_k - seq_q,
        "block-causal": lambda b, h, q, k: k // 96 <= q // 96,
        "block-diagonal": lambda b, h, q, k: k // 64 == q // 64,
        "window": lambda b, h, q, k: (q - k).abs() <= 128 * (h + 1),
        "documents": lambda b, h, q, k: document[q] == document[k],
        "scattered": lambda b, h, q, k: (q * 7 + k * 13 + b + h) % 5 == 0,
    }[name]


def listed(entries, full_entries=None, mask_mod=causal, seq_lengths=(128, 300)):
    """A mask with one row of blocks."""

    def tables(row):
        padded = torch.tensor([[[[*row, 0, 0, 0][:3]]]], dtype=torch.int32)
        return torch.tensor([[[len(row)]]], dtype=torch.int32), padded

    full = () if full_entries is None else tables(full_entries)
    return BlockMask.from_kv_blocks(
        *tables(entries), *full, mask_mod=mask_mod, seq_lengths=seq_lengths, compute_q_blocks=False
    )


@pytest.mark.default_cases(r"113.*scattered")
@pytest.mark.parametrize(
    "name", ["causal", "block-causal", "block-diagonal", "window", "documents", "scattered"]
)
@pytest.mark.parametrize("lengths", [(113, 203), (333, 444), (1023, 1024)], ids=str)
def test_masks_and_their_gradients(runner, name, lengths):
    if runner.place == "emulator" and (name, lengths) != ("scattered", (113, 203)):
        pytest.skip("the emulator takes one case")
    if runner.device == "cpu" and min(lengths) > 512:
        pytest.skip("too slow for a CPU")
    q, k, v = runner.qkv(*lengths, batch=2, heads=(2, 1), dim=128, dtype=torch.bfloat16)
    settings = (mask_mod(name, *lengths, q.device), 2, 2, *lengths, q.device)
    pattern = BlockPattern.from_flex(create_block_mask(*settings))
    runner.differentiates(q, k, v, create_mask(*settings), pattern=pattern)


@pytest.mark.parametrize("block_size", [64, 256, (192, 128)], ids=str)
def test_a_mask_mod_meets_the_calls_own_masks(runner, block_size):
    if runner.place == "emulator" and block_size != (192, 128):
        pytest.skip("the emulator takes one case")
    q, k, v = runner.qkv(300, batch=2)
    settings = (mask_mod("documents", 300, 300, q.device), None, None, 300, 300, q.device)
    pattern = BlockPattern.from_flex(create_block_mask(*settings, BLOCK_SIZE=block_size))
    padding = key_padding(k, (0, 280), (50, 300))
    seen = create_mask(*settings).tril() & padding
    runner.differentiates(q, k, v, seen, attn_mask=padding, pattern=pattern, is_causal=True)


@pytest.mark.parametrize("block_size", [1, 16, 32, (128, 112), (64, 24), (200, 90)], ids=str)
def test_blocks_of_any_size(runner, block_size):
    """Exported, the pattern keeps the same cells, and the reference reads it alike."""
    if runner.place == "emulator" and block_size != (128, 112):
        pytest.skip("the emulator takes one case")
    q, k, v = runner.qkv(210, 270, heads=(2, 1), dim=128, dtype=torch.bfloat16)
    settings = (lambda b, h, q, k: (k <= q + 60) & (q - k < 40 + 50 * h), 1, 2, 210, 270, q.device)
    flex, seen = create_block_mask(*settings, BLOCK_SIZE=block_size), create_mask(*settings)
    pattern = BlockPattern.from_flex(flex)
    assert_attends(
        runner.differentiates(q, k, v, seen, pattern=pattern)[:2], q, k, v, pattern=pattern
    )
    assert pattern.block_size == flex.BLOCK_SIZE == pattern.to_flex().BLOCK_SIZE
    assert torch.equal(pattern.to_mask(), flex.to_dense() != 0)
    assert pattern.density == pytest.approx(flex.to_dense().float().mean().item())
    assert torch.equal(pattern.to_lut()[1], flex.kv_num_blocks + flex.full_kv_num_blocks)
    assert torch.equal(create_mask(pattern.to_flex().mask_mod, *settings[1:]), seen)


def test_small_blocks_count_as_often_as_they_are_listed():
    q, k, v = random_qkv(40, 100, dtype=torch.float32)
    lists = torch.tensor([[[[1, 1, 4], [0, 6, 6], [2, 3, 5]]]], dtype=torch.int32)
    lengths = torch.tensor([[[3, 2, 0]]], dtype=torch.int32)
    pattern = BlockPattern.from_flex(
        BlockMask.from_kv_blocks(
            lengths, lists, BLOCK_SIZE=16, seq_lengths=(40, 100), compute_q_blocks=False
        )
    )
    counts = torch.zeros(40, 100)
    counts[:16, 16:32], counts[:16, 64:80], counts[16:32, :16], counts[16:32, 96:] = 2, 1, 1, 1
    results = TORCH.differentiates(q, k, v, counts, pattern=pattern)
    assert_attends(results[:2], q, k, v, pattern=pattern)


def test_the_lists_decide_before_the_mask_mod():
    q, k, v = random_qkv(128, 300, dtype=torch.float32)
    odd = torch.arange(300) % 2 == 1
    flex = listed([2], [0], lambda b, h, q, k: k % 2 == 1)
    block = torch.arange(300) // 128
    pattern = BlockPattern.from_flex(flex)
    TORCH.differentiates(q, k, v, (block == 0) | (odd & (block == 2)), pattern=pattern)
    exported = flex_attention(q, k, v, block_mask=pattern.to_flex())
    torch.testing.assert_close(attn(q, k, v, pattern=pattern), exported)


def test_a_block_listed_twice_counts_twice():
    q, k, v = random_qkv(128, 300, dtype=torch.float32)
    pattern = BlockPattern.from_flex(listed([2, 0], [0, 1, 1]))
    block = torch.arange(300) // 128
    counts = torch.ones(128, 300).tril() * (block == 0) + torch.tensor([1, 2, 0])[block]
    assert_attends(
        TORCH.differentiates(q, k, v, counts, pattern=pattern)[:2], q, k, v, pattern=pattern
    )
    with pytest.raises(NotImplementedError, match="twice"):
        pattern.to_flex()


def test_a_mask_mod_may_read_a_head_that_the_lists_broadcast_over():
    pattern = BlockPattern.from_flex(listed([0, 1, 2], None, mask_mod("scattered", 0, 0, "cpu")))
    for batch, heads in ((1, 3), (2, 2)):
        q, k, v = random_qkv(128, 300, batch=batch, heads=(heads, 1), dtype=torch.float32)
        seen = create_mask(mask_mod("scattered", 0, 0, "cpu"), batch, heads, 128, 300, "cpu")
        TORCH.differentiates(q, k, v, seen, pattern=pattern)


def test_a_pattern_keeps_what_the_mask_mod_read_at_import():
    q, k, v = random_qkv(128, 300, dtype=torch.float32)
    allowed = torch.arange(300) % 3 == 0
    pattern = BlockPattern.from_flex(listed([0, 1, 2], None, lambda b, h, q, k: allowed[k]))
    seen = allowed.clone()
    allowed.fill_(True)
    TORCH.differentiates(q, k, v, seen, pattern=pattern.to("cpu"))


def test_repeated_tiles_share_a_bitmask():
    pattern = BlockPattern.from_flex(create_block_mask(causal, None, None, 2048, 2048, "cpu"))
    assert [len(cells.by_query) for cells in pattern._element_masks.values()] == [2]


def test_a_flex_mask_of_whole_blocks_needs_no_element_masks():
    q, k, v = random_qkv(300)
    whole, cut = (
        BlockPattern.from_flex(create_block_mask(mod, None, None, 300, 300, "cpu"))
        for mod in (lambda b, h, q, k: q // 128 >= k // 128, causal)
    )
    small = BlockPattern.from_flex(
        create_block_mask(whole.to_flex().mask_mod, 1, 1, 300, 300, "cpu", 32)
    )
    assert torch.equal(whole.to_mask()[0, 0], torch.ones(3, 3, dtype=torch.bool).tril())
    options = {"config": SpargeConfig(quant="int8"), "backend": "ck"}  # for whole blocks only
    with sparge_rocm.emulator.emulate("gfx942"):
        assert sparge_rocm.backend_for(q, k, v, pattern=whole, **options) == "ck"
        assert sparge_rocm.backend_for(q, k, v, pattern=small, **options) == "ck"
        with pytest.raises(NotImplementedError, match="mask_mod"):
            attn(q, k, v, pattern=cut, **options)


def test_pv_skip_applies_under_a_mask_mod():
    q, k, v = random_qkv(400, dtype=torch.float32)
    flex = create_block_mask(mask_mod("window", 0, 0, "cpu"), None, 1, 400, 400, "cpu")
    pattern, config = BlockPattern.from_flex(flex), SpargeConfig(pv_skip="warp", pv_threshold=0)
    k[:, :, 256:] *= 0.01
    out, _ = TORCH.check(q, k, v, pattern=pattern, config=config)
    assert (out - attn(q, k, v, pattern=pattern)).abs().max() > 0.01


def test_an_imported_pattern_compiles():
    q, k, v = random_qkv(200, dtype=torch.float32)
    combined = and_masks(causal, or_masks(causal))  # these touch b, but do not read it
    pattern = BlockPattern.from_flex(create_block_mask(combined, None, None, 200, 200, "cpu"))
    pattern = BlockPattern.from_flex(pattern.to_flex())
    compiled = torch.compile(attn, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(q, k, v, pattern=pattern), attn(q, k, v, is_causal=True))


def test_large_blocks_export():
    q, k, _ = random_qkv(300, 600, dtype=torch.float32)
    table = random_pattern(q, k, 0.6, (256, 256)).to_mask()
    pattern = BlockPattern.from_mask(table, 256, seq_lengths=(300, 600))
    exported = pattern.to_flex()
    seen = create_mask(exported.mask_mod, 1, 1, 300, 600, "cpu")
    assert torch.equal(seen, cells_of(pattern, 300, 600))
    assert torch.equal(BlockPattern.from_flex(exported).to_mask(), table)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: listed([3]), "lists block 3"),
        (lambda: listed([0], [-1]), "full_kv_indices lists block -1"),
        (lambda: listed([0], None, lambda b, h, q, k: q - k), "must return one bool"),
    ],
)
def test_malformed_block_masks(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        BlockPattern.from_flex(make())
