"""A plan's size, and the memory that planning takes, follow the work."""

import pickle
import random

import pytest
import torch
from support.ranges import attended, counts_of, random_slices
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sparge_rocm import RangePlan
from sparge_rocm._patterns import lowering, overlap


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        sizes = [x.numel() for x in tree_leaves(result) if torch.is_tensor(x)]
        self.elements = max([self.elements, *sizes])
        return result


def lines(shape, tokens, by_column=False):
    """One slice for each row, or for each column."""
    i = torch.arange(tokens)
    start, stop = {
        "causal": (0 * i, i + 1),
        "documents": (i // 700 * 700, i + 1),
        "window": ((i - 300).clamp(min=0), (i + 50).clamp(max=tokens)),
        "steep": (i // 3, (2 * i + 1).clamp(max=tokens)),
        "jagged": (i % 5, (i + 9 + i * i % 7).clamp(max=tokens)),
    }[shape]
    ranges = torch.stack([i, i + 1], 1), torch.stack([start, stop], 1)
    return ranges[::-1] if by_column else ranges


@pytest.mark.parametrize("loop", ["auto", "q", "k"])
def test_a_window_with_sinks_over_a_million_tokens(loop):
    tokens = 2**20
    q_ranges = [(0, 1024), (1024, tokens), (1024, tokens)]
    with LargestTensor() as largest:
        plan = RangePlan(q_ranges, [(0, 1024), (4, tokens), (0, 4)], [1, 3, 0], loop=loop)
    assert largest.elements < 2 * tokens
    assert len(pickle.dumps(plan)) < 16 * tokens


@pytest.mark.parametrize("loop", ["auto", "q", "k"])
@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("shape", ["causal", "steep"])
def test_a_slice_for_each_line_is_not_cut_at_each_tile(shape, by_column, loop):
    """That would make 128 pieces for each line."""
    tokens = 2**15
    with LargestTensor() as largest:
        RangePlan(*lines(shape, tokens, by_column), loop=loop, check_overlap=True)
    assert largest.elements < 32 * tokens


def test_causal_rows_give_the_plan_of_one_causal_slice():
    plans = RangePlan(*lines("causal", 1000)), RangePlan([(0, 1000)], [(0, 1000)], "causal")
    torch.testing.assert_close(*(x._on(torch.device("cpu")) for x in plans))


@pytest.mark.parametrize("loop", ["q", "k"])
@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("shape", ["documents", "window", "steep", "jagged"])
def test_fused_lines_keep_their_cells(shape, by_column, loop):
    """A run of lines is given twice, and every 97th is left out."""
    chosen = torch.cat([torch.arange(800), torch.arange(500, 640)])
    ranges = [x[chosen[chosen % 97 != 0]].tolist() for x in lines(shape, 800, by_column)]
    expected = counts_of((*ranges, [0] * len(ranges[0])), 800, 800)
    assert torch.equal(attended(800, 800, plan=RangePlan(*ranges, loop=loop)), expected)


@pytest.mark.parametrize("seed", range(6))
def test_stacked_slices_of_every_type_keep_their_cells(seed):
    rng, slices = random.Random(seed), ([], [], [])
    for top in range(0, 300, 5):
        pair = (top, top + rng.choice([5, 5, 5, 9])), (rng.randrange(140), rng.randrange(600, 800))
        for column, value in zip(
            slices, (*pair[:: 1 - seed % 2 * 2], rng.randrange(2) * (1 + seed % 2)), strict=True
        ):
            column.append(value)
    plan = RangePlan(*slices, loop="qk"[seed // 4])
    assert torch.equal(attended(800, 800, plan=plan), counts_of(slices, 800, 800))


def test_the_overlap_check_names_a_cell_that_both_slices_keep(monkeypatch):
    monkeypatch.setattr(overlap, "_STRIPS_AT_ONCE", 1)
    crossing = [(0, 50), (0, 50)], [(0, 52), (20, 23)], [3, 0]  # apart in the first and last rows
    for slices in (crossing, *(random_slices(60, 60, 3, seed) for seed in range(100))):
        if counts_of(slices, 60, 60).max() < 2:
            RangePlan(*slices, check_overlap=True, loop="q")
            continue
        with pytest.raises(ValueError, match="overlap at") as error:
            RangePlan(*slices, check_overlap=True)
        words = str(error.value).replace(",", "").replace(";", "").split()
        *pair, query, key = (int(word) for word in words if word.isdigit())
        assert counts_of([[x[i] for i in pair] for x in slices], 60, 60)[query, key] == 2


@pytest.mark.parametrize("loop", ["auto", "q", "k"])
@pytest.mark.parametrize("tokens", [2**21, 2**30])
def test_a_plan_past_the_limit_is_refused_before_it_takes_memory(tokens, loop):
    with LargestTensor() as largest, pytest.raises(ValueError, match="limit is 150,000,000"):
        RangePlan([(0, tokens)], [(0, tokens)], loop=loop, check_overlap=True)
    assert largest.elements < 100


def test_auto_takes_the_loop_that_is_within_the_limit(monkeypatch):
    monkeypatch.setattr(lowering, "MAX_ENTRIES", 3)
    assert RangePlan([(0, 256)], [(0, 256)]).loop_for() == "k"
    with pytest.raises(ValueError, match="at least 4 entries"):
        RangePlan([(0, 256)], [(0, 256)], loop="q")
