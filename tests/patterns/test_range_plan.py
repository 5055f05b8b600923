"""Which cells a plan keeps, what it refuses and what it chooses."""

import pickle

import numpy as np
import pytest
import torch
from support.ranges import attended, block_slices, counts_of, random_slices

from sparge_rocm import RangePlan

loops = pytest.mark.parametrize("loop", ["q", "k"])


def rows(counts):
    return " ".join("".join(map(str, row)) for row in counts.tolist())


@loops
@pytest.mark.parametrize(
    ("kind", "wide", "tall"),
    [
        ("full", "1111 1111", "11 11 11"),
        ("causal", "1110 1111", "00 10 11"),
        ("inverse_causal", "1111 0111", "11 01 00"),
        ("bi_causal", "1110 0111", "00 00 00"),
    ],
)
def test_the_four_mask_types(kind, wide, tall, loop):
    assert rows(attended(2, 4, plan=RangePlan([(0, 2)], [(0, 4)], kind, loop=loop))) == wide
    assert rows(attended(3, 2, plan=RangePlan([(0, 3)], [(0, 2)], [kind], loop=loop))) == tall


@loops
@pytest.mark.parametrize("seed", range(24))
def test_random_slices_keep_their_cells(seed, loop):
    seq_q, seq_k = 1 + seed * 97 % 400, 1 + seed * 61 % 400
    slices = random_slices(seq_q, seq_k, (1, 5, 40)[seed % 3], seed, (1, 1, 8, 64)[seed % 4])
    plan = RangePlan(*slices, loop=loop)
    assert plan.loop_for() == loop
    assert torch.equal(attended(seq_q, seq_k, plan=plan), counts_of(slices, seq_q, seq_k))


@loops
@pytest.mark.parametrize("block", [(64, 64), (32, 64), (16, 8), (128, 1), (1, 64), (None, None)])
def test_merging_keeps_repeated_blocks(block, loop):
    layers = (block_slices(260, 270, block, 0.7, seed) for seed in range(2))
    slices = [a + b for a, b in zip(*layers, strict=True)]
    plan = RangePlan(*slices, loop=loop)
    assert torch.equal(attended(260, 270, plan=plan), counts_of(slices, 260, 270))


@pytest.mark.parametrize("block", [(64, 64), (32, 64), (16, 8), (128, 1)])
def test_abutting_blocks_become_full_tiles(block):
    plan = RangePlan(*block_slices(256, 384, block, 1), loop="q")
    assert plan._on(torch.device("cpu")).q_to_kv.counts.tolist() == [[[[3, 3, 3]] * 2]]


def test_sparse_load_lists_each_key_once_for_a_group():
    plan = RangePlan([(8, 12), (0, 4), (8, 12)], [(0, 2), (6, 9), (5, 8)], loop="k")
    assert rows(attended(12, 9, plan=plan)[3:9:2]) == "000000111 000000000 000000000"
    assert sorted(plan._on(torch.device("cpu")).key_index.indices.tolist()) == [
        0,
        1,
        5,
        6,
        6,
        7,
        7,
        8,
    ]


@pytest.mark.parametrize(
    ("block", "alone", "packed"),
    [((128, 128), "q", "q"), ((64, 64), "q", "q"), ((1, 64), "q", "k"), ((128, 1), "k", "k")],
)
def test_auto_follows_the_pattern_and_the_heads(block, alone, packed):
    plan = RangePlan(*block_slices(512, 2048, block, 0.1))
    assert (plan.loop_for(1), plan.loop_for(16)) == (alone, packed)


def test_one_plan_serves_other_heads_and_lengths():
    slices = block_slices(40, 256, (1, 64), 0.3)
    plan = pickle.loads(pickle.dumps(RangePlan(*slices)))
    assert plan.loop_for(1) != plan.loop_for(32)
    for seq_q, seq_k, heads in ((40, 256, 1), (300, 400, 3), (41, 257, 32)):
        counts = attended(seq_q, seq_k, plan=plan, heads=heads)
        assert torch.equal(counts, counts_of(slices, seq_q, seq_k))


@loops
def test_many_slices_over_many_tokens(loop):
    """A table of all cells would have 4e12."""
    starts = torch.randperm(20_000, generator=torch.Generator().manual_seed(0)) * 100
    ranges = torch.stack([starts, starts + 3], 1)
    tables = RangePlan(ranges, ranges, "causal", loop=loop)._on(torch.device("cpu"))
    tensors = [x for table in tables if table for x in table if torch.is_tensor(x)]
    assert 20_000 < sum(x.numel() for x in tensors) < 2_000_000


@pytest.mark.parametrize(
    "form", [list, np.array, torch.tensor, lambda x: torch.tensor(x, dtype=torch.int32)]
)
def test_ranges_come_in_any_integer_form(form):
    slices = random_slices(30, 20, 6)
    assert torch.equal(attended(30, 20, *map(form, slices)), counts_of(slices, 30, 20))


@loops
def test_a_plan_owns_its_memory(loop):
    slices = random_slices(30, 20, 6)
    tensors = [torch.tensor(x) for x in slices]
    plan = RangePlan(*tensors, loop=loop).to("cpu")
    for x in tensors:
        x.zero_()
    assert torch.equal(attended(30, 20, plan=plan), counts_of(slices, 30, 20))


@loops
def test_lists_are_planned_while_a_model_is_built_on_the_meta_device(loop):
    slices = random_slices(30, 20, 6)
    with torch.device("meta"):
        plan = RangePlan(*slices, loop=loop)
    assert torch.equal(attended(30, 20, plan=plan), counts_of(slices, 30, 20))


def test_from_cu_seqlens():
    plan = RangePlan.from_cu_seqlens(torch.tensor([0, 2, 2, 3]), is_causal=True)
    assert rows(attended(4, 3, plan=plan)) == "100 110 001 000"
    plan = RangePlan.from_cu_seqlens([0, 1, 3], [0, 2, 5], is_causal=True)
    assert rows(attended(3, 5, plan=plan)) == "11000 00110 00111"
    assert rows(attended(2, 2, plan=RangePlan.from_cu_seqlens([0, 2]))) == "11 11"
    with pytest.raises(ValueError, match=r"cu_seqlens\[2\] = 1 must be at least"):
        RangePlan.from_cu_seqlens([0, 2, 1])
    with pytest.raises(ValueError, match="cu_seqlens_k has 2 entries but cu_seqlens has 3"):
        RangePlan.from_cu_seqlens([0, 2, 4], [0, 2])


def test_the_overlap_check_is_exact():
    outcomes = set()
    for seed in range(150):
        slices = random_slices(24, 20, 4, seed)
        counts = counts_of(slices, 24, 20)
        outcomes.add(overlaps := bool((counts > 1).any()))
        if overlaps:
            with pytest.raises(ValueError, match="overlap at query"):
                RangePlan(*slices, check_overlap=True)
        else:
            RangePlan(*slices, check_overlap=True, loop="q")
    assert outcomes == {False, True}
    with pytest.raises(ValueError, match="slices 1 and 2 overlap at query 0, key 2"):
        RangePlan([(3, 3), (0, 4), (0, 4)], [(0, 9), (0, 4), (2, 6)], [0, 2, 1], check_overlap=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([(0, 4), (5, 3)], [(0, 4)] * 2), ValueError, r"q_ranges\[1\] = \[5, 3\] must have 0 <="),
        (([(0, 4)], [(-1, 4)]), ValueError, r"k_ranges\[0\] = \[-1, 4\]"),
        (([(0, 4)], [(0, 2**32 + 4)]), ValueError, r"k_ranges\[0\] = \[0, 4294967300\]"),
        (([(0, 2**23)], [(0, 2**23)]), ValueError, "need a table of"),
        (([(0, 4)], [(0, 4)] * 2), ValueError, "q_ranges has 1 ranges and k_ranges has 2"),
        (([0, 4], [0, 4]), ValueError, r"q_ranges has shape \(2,\); it must be \[N, 2\]"),
        (([(0, 4), (1,)], [(0, 4)] * 2), ValueError, "q_ranges is a list that cannot be read"),
        (([(0, 4.5)], [(0, 4)]), TypeError, "q_ranges has dtype torch.float32"),
        (([(0, 4)], None), TypeError, "k_ranges is a NoneType"),
        (([(0, 4)], [(0, 4)], [4]), ValueError, r"mask_types\[0\] = 4 must be 0, 1, 2 or 3"),
        (([(0, 4)], [(0, 4)], [0, 1]), ValueError, r"mask_types has shape \(2,\)"),
        (([(0, 4)], [(0, 4)], ["lower"]), ValueError, "mask_types has 'lower'"),
        (([(0, 4)], [(0, 4)], True), TypeError, "mask_types has dtype torch.bool"),
    ],
)
def test_malformed_ranges_raise_when_planned(arguments, error, message):
    with pytest.raises(error, match=message):
        RangePlan(*arguments)


def test_an_unknown_loop_raises():
    with pytest.raises(ValueError, match="loop='v' is not one of 'auto', 'q', 'k'"):
        RangePlan([], [], loop="v")
