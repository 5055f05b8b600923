import pytest
import torch
from support import random_pattern, random_qkv
from torch.nn.attention.flex_attention import flex_attention

from sparge_rocm import BlockPattern, attn, predict

MASK = torch.tensor([[[[0, 1, 0, 0, 1, 1], [0] * 6, [1] * 6]]], dtype=torch.bool)
LUT = torch.tensor([[[[1, 3, 1, 0, 0, 0], [0] * 6, [0, 1, 1, 1, 1, 1]]]], dtype=torch.int32)
COUNTS = torch.tensor([[[3, 0, 6]]], dtype=torch.int32)


def test_the_map_and_the_list_forms_convert_both_ways():
    pattern = BlockPattern.from_mask(MASK)
    torch.testing.assert_close(pattern.to_lut(), (LUT, COUNTS))
    junk_past_the_count = LUT.masked_fill(torch.arange(6) >= COUNTS[..., None], -99)
    assert torch.equal(BlockPattern.from_lut(junk_past_the_count, COUNTS).to_mask(), MASK)
    assert (pattern.density, pattern.block_size) == (0.5, (128, 128))


def test_a_narrow_lut_takes_its_width_from_the_lengths():
    pattern = BlockPattern.from_lut(LUT[:, :, :1, :3], COUNTS[..., :1], 64, seq_lengths=(5, 380))
    assert torch.equal(pattern.to_mask(), MASK[:, :, :1])


def test_a_pattern_owns_its_memory():
    mask = MASK.clone()
    pattern = BlockPattern.from_mask(mask)
    mask.zero_()
    pattern.to_mask().zero_()
    assert torch.equal(pattern.to_mask(), MASK)


def test_a_predicted_pattern_outlives_later_calls(runner):
    q, k, _ = runner.qkv(256, 1024)
    pattern = runner.predict(q, k, topk=0.25)
    before = pattern.to_mask()
    assert not torch.equal(runner.predict(-q, k, topk=0.25).to_mask(), before)
    assert torch.equal(pattern.to_mask(), before)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: BlockPattern.from_mask(MASK[0]), r"mask has shape \(1, 3, 6\)"),
        (lambda: BlockPattern.from_mask(MASK.float()), "mask has dtype"),
        (lambda: BlockPattern.from_mask(MASK, (128, 100)), "block_size"),
        (lambda: BlockPattern.from_mask(MASK, seq_lengths=(768, 384)), r"need \(6, 3\)"),
        (lambda: BlockPattern.from_lut(LUT, COUNTS + 1), r"counts\[0, 0, 2\] = 7"),
        (lambda: BlockPattern.from_lut(LUT, COUNTS.clamp(min=4)), r"lut\[0, 0, 0, 3\] = 0"),
        (lambda: BlockPattern.from_lut(2 * LUT, COUNTS), "past the last block, 5"),
        (lambda: BlockPattern.from_lut(LUT, COUNTS[..., :2]), r"counts is \(1, 1, 2\)"),
        (lambda: BlockPattern.from_lut(LUT.float(), COUNTS), "lut has dtype"),
        (lambda: BlockPattern.from_flex(MASK), "BlockMask"),
    ],
)
def test_malformed_tables(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_agrees_on_an_exported_pattern():
    q, k, v = random_qkv(200, 300, heads=(2, 2), dtype=torch.float32)
    pattern = BlockPattern.from_mask(random_pattern(q, k, 0.7).to_mask(), seq_lengths=(200, 300))
    exported = pattern.to_flex()
    expected = flex_attention(q, k, v, block_mask=exported)
    torch.testing.assert_close(attn(q, k, v, pattern=pattern), expected)
    assert torch.equal(BlockPattern.from_flex(exported).to_mask(), pattern.to_mask())


def test_predict_refuses_a_general_mask():
    q, k, _ = random_qkv(9)
    with pytest.raises(NotImplementedError, match="key padding"):
        predict(q, k, torch.ones(9, 9, dtype=torch.bool), topk=0.5)
