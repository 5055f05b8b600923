"""The order of the attention kernel's workgroups, and the model of their dispatch."""

import ctypes
import math
from types import SimpleNamespace

import pytest
import torch
from support import assert_attends, random_pattern, random_qkv
from support.chip import emulate, emulate_with

import sparge_rocm
from plots._dispatch import ALONE, L2_TILES, UNITS, dispatch
from plots._row_orders import by_heads, by_length, walks
from sparge_rocm import BlockPattern, SpargeConfig
from sparge_rocm._core.device import Chip
from sparge_rocm._validate import parse
from sparge_rocm.backends.ck import device as ck_device
from sparge_rocm.backends.ck import hip
from sparge_rocm.backends.ck.launch import Launches
from sparge_rocm.backends.ck.trials.block_fwd import BlockTrial
from sparge_rocm.emulator._device import Controls

DENSITIES = [0.75, 0.16, 0.15, 0.09, 0.09, 0.62, 0.09, 0.09, 0.09]  # of SmolLM2's layer 19
ROW_ORDER = "sparge_roworder"


def uneven_mask(heads, blocks):
    generator = torch.Generator().manual_seed(heads)
    densities = torch.tensor(DENSITIES).repeat(5)[:heads, None, None]
    return torch.rand(heads, blocks, blocks, generator=generator) < densities


def run(problem, ordered, **controls):
    """out and lse, which are NaN where no workgroup wrote, and the last order of rows."""
    launches, shape = Launches(problem, ordered), problem.q.shape
    workspace = torch.full([launches.workspace_bytes], 255, dtype=torch.uint8)
    results = problem.q.new_full(shape, math.nan), torch.full(shape[:3], math.nan)
    with emulate_with(Controls(**controls)) as gpu:
        launches.run(problem, results, workspace)
    assert gpu.findings == []
    order = launches.buffers(problem, workspace).get("row_order")
    return results, None if order is None else order.view(torch.int32).tolist()


@pytest.mark.parametrize(
    ("heads", "xcds", "causal"), [(9, 8, True), (12, 8, False), (24, 6, True), (40, 8, False)]
)
def test_sorted_rows_balance_uneven_heads(heads, xcds, causal):
    mask = uneven_mask(heads, 48)
    rows, order = walks(mask, causal, 3), by_length(mask, causal, Chip(xcds, xcds * UNITS))
    assert sorted(order) == list(range(len(rows)))
    before, after = (
        dispatch([rows[row] for row in each], xcds) for each in (by_heads(heads, 48, xcds), order)
    )
    assert before.balance < 0.9 <= after.balance
    assert after.makespan < before.makespan
    assert after.l2_hits > 0.8 * before.l2_hits

    kept = (mask.tril() if causal else mask).sum(2).flatten()[order]
    lengths = kept + 3  # with two pooled tiles, the prologue and the epilogue
    assert (lengths < 1.25 * lengths.cummin(0).values).all()


@pytest.mark.parametrize("xcds", [1, 2, 4, 6, 8])
def test_rows_of_one_length_stay_with_their_heads(xcds):
    order = by_length(torch.ones(24, 3, 2, dtype=torch.bool), False, Chip(xcds, xcds * UNITS))
    assert [row for xcd in range(xcds) for row in order[xcd::xcds]] == list(range(72))


@pytest.mark.parametrize(("ordered", "xcds"), [(False, 8), (False, 6), (True, 6)])
def test_workgroups_compute_the_rows_that_the_model_takes_them_to(ordered, xcds):
    q, k, v = random_qkv(130, 300, batch=3, heads=(5, 1))
    problem = parse(q, k, v, window=(None, 200), pattern=random_pattern(q, k)).problem
    chosen = [1, 2, 11, 20, 29]

    def workgroups(kernel, grid):
        return chosen if "attention" in kernel else range(grid[0])

    (_, lse), order = run(problem, ordered, chip=Chip(xcds, xcds * UNITS), workgroups=workgroups)
    order = order if ordered else by_heads(15, 2, xcds)
    written = lse[..., ::128].isnan().logical_not().flatten().nonzero().flatten()
    assert written.tolist() == sorted(order[workgroup] for workgroup in chosen)


@pytest.mark.parametrize(
    "config",
    [
        SpargeConfig(pv_skip="warp", pv_threshold=(0.0, 1e30, 1.0)),
        SpargeConfig(pipeline="jenga", pv_skip="block", pv_threshold=1.0),
        SpargeConfig(block_m=64, topk=(0.2, 0.9, 0.5), predictor="probe", fill=True),
    ],
    ids=["groups of heads", "jenga", "short blocks and fill"],
)
def test_the_order_changes_no_bit_of_the_result(config):
    q, k, v = random_qkv(130, 500, batch=2, heads=(3, 1))
    arguments = {"config": config, "window": (None, 400)}
    if not config.fill:
        arguments["pattern"] = random_pattern(q, k)
    problem = parse(q, k, v, **arguments).problem
    plain, _ = run(problem, False)
    ordered, _ = run(problem, True, chip=Chip(2, 2 * UNITS))
    assert all(map(torch.equal, ordered, plain))


def test_auto_sorts_rows_that_outnumber_the_units_and_checks_that_kernel():
    q, k, v = random_qkv(8, 2048, heads=(3, 1))
    kept = torch.arange(16) < torch.tensor([1, 3, 0]).view(1, 3, 1, 1)
    arguments = {"pattern": BlockPattern.from_mask(kept, (128, 128)), "window": (None, 2040)}
    with emulate_with(Controls(chip=Chip(2, 2))) as gpu:
        result = sparge_rocm.attn(q, k, v, return_lse=True, **arguments)
    assert gpu.findings == []
    assert [launch.kernel for launch in gpu.launches].count(ROW_ORDER) == 2
    assert_attends(result, q, k, v, **arguments)


@pytest.mark.parametrize(
    ("heads", "tokens", "arguments", "sorts"),
    [
        (24, 4096, {"cdf": 0.9}, True),
        (24, 4096, {"topk": (0.2, 0.5) * 12}, True),
        (24, 4096, {"topk": 1.0, "is_causal": True}, True),
        (24, 4096, {"config": SpargeConfig(topk=0.3, dense_tokens=[(0, 200)])}, True),
        (24, 4096, {"topk": 0.3}, False),
        (24, 4096, {"topk": 1.0}, False),
        (9, 4096, {"cdf": 0.9}, False),
        (48, 1024, {"cdf": 0.9}, False),
    ],
)
def test_rows_are_sorted_only_where_that_can_pay(heads, tokens, arguments, sorts):
    q = torch.zeros(64).half().expand(1, heads, tokens, 64)
    with emulate_with(Controls(chip=Chip(xcds=8, compute_units=304))):
        problem = parse(q, q, q, backend="ck", **arguments).problem
        specs = Launches(problem).specs
        assert set(BlockTrial.like(problem).specs()) == set(specs)
    assert (ROW_ORDER in [spec.name for spec in specs]) == sorts


@pytest.mark.parametrize(
    ("version", "units", "xcds"),
    [("6.4.4", 304, 8), ("6.4.4", 228, 6), ("6.3.3", 38, 1), ("7.1.2", 80, 4)],
)
def test_a_device_says_how_many_xcds_it_has(version, units, xcds, monkeypatch):
    """Torch and HIP are mocked, as no test machine has the GPU."""

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
    def get_attribute(value, attribute, device):
        ctypes.c_int.from_address(value).value = xcds
        return 0 if (version[0], attribute, device) == ("7", 10018, 1) else 1

    properties = SimpleNamespace(gcnArchName="gfx942", multi_processor_count=units)
    with emulate() as gpu:
        monkeypatch.setattr(hip, "entry_points", lambda: gpu.entry_points)
    monkeypatch.setattr(hip, "_loaded_runtime", lambda: {"hipDeviceGetAttribute": get_attribute})
    monkeypatch.setattr(ck_device, "_real", {})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", version)
    assert ck_device.device_of(torch.device("cuda", 1)).chip == (xcds, units)


def test_the_model_gives_what_simple_grids_must():
    slots, short, long = 2 * UNITS, range(9), range(3 * L2_TILES - 1)
    even = dispatch([short] * 4 * slots, xcds=2)
    assert even.balance == 1 and 1 < even.makespan < 1.1
    assert even.l2_hits == pytest.approx(1 - 1 / (2 * slots))  # one workgroup of each XCD misses
    assert dispatch([short, range(29)] * slots, xcds=2).balance == pytest.approx(20 / 30)
    assert dispatch([[*long, *long]], xcds=1).l2_hits == 0
    straggler = dispatch([short] * 10 * slots + [long], xcds=1)
    assert straggler.makespan == pytest.approx(1 + 100 / (ALONE * (len(long) + 1)), rel=0.1)
