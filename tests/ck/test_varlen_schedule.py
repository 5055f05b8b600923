"""The schedule of a ragged batch on CK, and the launches around it."""

import itertools
import math
import random

import pytest
import torch
from support.chip import emulate, emulate_with
from support.varlen import Batch

import sparge_rocm
from sparge_rocm import SpargeConfig
from sparge_rocm._validate.varlen import parse_varlen
from sparge_rocm.backends.ck import prediction
from sparge_rocm.backends.ck.trials.varlen_fwd import VarlenTrial
from sparge_rocm.backends.ck.varlen_launch import VarlenLaunches
from sparge_rocm.emulator._device import Controls

SMALL = [(1, 70), (260, 700), (5, 21)]
SPARSE = {"is_causal": True, "topk": 0.3}


def table(values):
    return torch.tensor(values, dtype=torch.int32)


def of_lengths(lengths, heads=(1, 1)):
    """Arguments in which only the tables are real. Every key is on page 0."""
    queries, keys = zip(*lengths, strict=True)
    zeros = torch.zeros(64, dtype=torch.float16)
    return {
        "q": zeros.expand(sum(queries), heads[0], -1),
        **dict.fromkeys("kv", zeros.expand(1, 256, heads[1], -1)),
        "cu_seqlens_q": table([0, *itertools.accumulate(queries)]),
        "seqused_k": table(keys),
        "block_table": table([0] * -(-max(keys) // 256)).expand(len(keys), -1),
        "max_seqlen_q": max(queries),
        "max_seqlen_k": max(keys),
    }


def schedule(arguments, **options):
    """The tables of blocks and of long ones, the room for partial results, and lse."""
    problem = parse_varlen(**arguments, **options)
    launches = VarlenLaunches(problem)
    workspace = torch.full([launches.workspace_bytes], 127, dtype=torch.uint8)
    results = torch.ones(problem.q.shape).half(), torch.ones(problem.q.shape[:2])
    alone = Controls(workgroups=lambda kernel, grid: range(grid[0] * ("schedule" in kernel)))
    with emulate_with(alone) as gpu:
        launches.run(problem, results, workspace)
    assert gpu.findings == []
    blocks, long_blocks, partials = (
        launches.buffers(workspace).get(name, table([])).view(torch.int32)
        for name in ("blocks", "long_blocks", "partial_lse")
    )
    return blocks.view(-1, 5).tolist(), long_blocks.tolist(), len(partials), results[1]


def drawn(count):
    draw = random.Random(count)
    queries, keys = [0, 1, 1, 1, 2, 128, 129, 255, 300], [0, 1, 130, 8191, 8192, 12288, 20000]
    return [(draw.choice(queries), draw.choice(keys)) for _ in range(count)]


@pytest.mark.parametrize(
    "lengths",
    [drawn(7), drawn(1300), [(1, 20000)] * 5, [(255, 20000)] * 3, [(129, 20000), (1, 20000)] * 3],
    ids=["few", "many", "decodes", "most partial results", "most entries"],
)
def test_each_block_is_listed_once_for_each_split_within_the_hosts_bounds(lengths):
    blocks, long_blocks, room, lse = schedule(of_lengths(lengths), **SPARSE)
    long = [number for number, (seq_q, seq_k) in enumerate(lengths) if seq_q > 128 and seq_k]
    owners = [number for number in long for _ in range(0, lengths[number][0], 128)]
    assert long_blocks == owners + [-1] * (len(long_blocks) - len(owners))
    expected = []
    for number, (seq_q, seq_k) in enumerate(lengths):
        for block in range(-(-seq_q // 128)):
            exact = seq_q == 1 or (number in long and seq_q - 128 * (block + 1) < 128)
            splits = min(max(seq_k // 4096, 1), 4) if exact else 1
            expected += ([number, block, split, splits] for split in range(splits))
    used = [entry for entry in blocks if entry[0] != -1]
    assert sorted(entry[:4] for entry in used) == expected
    assert (lse == 1).all()

    partials = []
    for number, block, split, splits, first in used:
        rows = min(lengths[number][0] - 128 * block, 128) * (splits > 1)
        partials += range(first + split * rows, first + (split + 1) * rows)
    assert len(set(partials)) == len(partials) and set(partials) <= set(range(room))


@pytest.mark.parametrize("entry", [0, 1023, 1024, 1171])
def test_every_page_of_a_long_row_is_checked(entry):
    arguments = of_lengths([(2, 5), (3, 300_000)])
    arguments["block_table"] = arguments["block_table"].clone()
    arguments["block_table"][1, entry] = 1
    blocks, _, _, lse = schedule(arguments)
    assert {number for number, *_ in blocks} == {0, -1}
    assert lse.isnan().flatten().tolist() == [False] * 2 + [True] * 3


@pytest.mark.parametrize(
    ("tables", "spoilt"),
    [
        ({"cu_seqlens_k": [-1, 10, 20, 30]}, [0]),
        ({"cu_seqlens_k": [0, 10, 20, 31]}, [2]),
        ({"cu_seqlens_k": [0, 20, 10, 30]}, [1]),
        ({"cu_seqlens_k": [2**31 - 1, -(2**31), 20, 30]}, [0, 1]),
        ({"seqused_k": [10, 11, 0]}, [1]),
        ({"cu_seqlens_q": [-1, 1, 2, 3]}, [0, 1, 2]),
        ({"cu_seqlens_q": [0, 2**31 - 1, -(2**31), 3]}, [0, 1, 2]),
    ],
    ids=str,
)
def test_packed_keys_that_leave_k_spoil_their_request(tables, spoilt):
    arguments = Batch([(1, 10)] * 3).packed() | {name: table(x) for name, x in tables.items()}
    blocks, _, _, lse = schedule(arguments | {"max_seqlen_k": 30})
    assert {number for number, *_ in blocks} - {-1} == {0, 1, 2} - set(spoilt)
    assert lse[:, 0].isnan().nonzero().flatten().tolist() == spoilt


@pytest.mark.parametrize("scale", [0.0, -1.0, math.inf, math.nan])
def test_a_bad_k_scale_spoils_every_row(scale):
    arguments = Batch(SMALL[::2], heads=(2, 2)).to_fp8(torch.float8_e4m3fn, 1.0, 1.0).paged()
    blocks, _, _, lse = schedule(arguments | {"k_scale": torch.tensor([1.0, scale])})
    assert {number for number, *_ in blocks} == {-1} and lse.isnan().all()


@pytest.mark.default_cases("causal")
@pytest.mark.parametrize(
    ("options", "families"),
    [
        ({"is_causal": True}, ["schedule", "varlen"]),
        ({"topk": 1.0}, ["schedule", "varlen"]),
        (SPARSE, ["schedule", "groups", "probe", "blockmap", "varlen"]),
        ({"topk": 0.3}, ["schedule", "tilt", "groups", "probe", "blockmap", "varlen"]),
    ],
    ids=["short", "exact", "causal", "full"],
)
def test_auto_picks_ck_after_one_trial_of_its_kernels(options, families, notices):
    batch = Batch(SMALL)
    random_state = torch.get_rng_state()
    with emulate() as gpu:
        assert sparge_rocm.backend_for(**batch.paged(), **options) == "ck"
        checked = {launch.kernel for launch in gpu.launches}
        gpu.launches.clear()
        sparge_rocm.attn_varlen(**Batch([(200, 500)]).paged(32), **options)
    assert {launch.kernel for launch in gpu.launches} < checked
    assert [launch.kernel.split("_")[1] for launch in gpu.launches] == families
    assert gpu.findings == []
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any("slower back end" in record.message for record in notices.records)


@pytest.mark.parametrize("lengths", [[(1, 300)], [(1, 9000)], [(300, 700)], [(30000, 30000)]])
@pytest.mark.parametrize(
    "options",
    [
        {"cdf": 0.9, "softcap": 30.0},
        {"window": (100, 0)},
        {"config": SpargeConfig(topk=0.5, predictor="mean", sim_threshold=0.1, fill=False)},
    ],
)
def test_the_self_check_runs_all_of_the_batchs_instances(lengths, options):
    with emulate():
        problem = parse_varlen(**of_lengths(lengths, heads=(4, 1)), **options)
        assert set(VarlenTrial.like(problem).specs()) >= set(VarlenLaunches(problem).specs)


@pytest.mark.default_cases("probe")
@pytest.mark.parametrize("stage", ["mean_query", "groups", "probe"])
def test_the_trial_notices_each_stage(stage, monkeypatch):
    passes = prediction.pre_passes
    monkeypatch.setattr(
        prediction, "pre_passes", lambda *x: (p for p in passes(*x) if p[0] != stage)
    )
    trial = VarlenTrial(torch.float16, 64, causal=False, predictor="probe", fill=True)
    with emulate():
        assert trial.run(torch.device("cpu")).fault


def test_the_row_order_puts_long_rows_first_and_changes_no_bit():
    batch = Batch([(1, 1000), (400, 1500), (0, 5), (70, 300)], heads=(4, 2))
    problem = parse_varlen(**batch.paged(), is_causal=True, topk=(0.1, 0.9, 0.1, 0.1))
    results = []
    for ordered in (False, True):
        launches = VarlenLaunches(problem, ordered)
        workspace = torch.full([launches.workspace_bytes], 255, dtype=torch.uint8)
        results.append((torch.empty_like(problem.q), torch.empty(problem.q.shape[:2])))
        with emulate() as gpu:
            launches.run(problem, results[-1], workspace)
        assert gpu.findings == []
    assert all(map(torch.equal, *results))

    order, blocks = (
        launches.buffers(workspace)[x].view(torch.int32) for x in ("row_order", "blocks")
    )
    assert sorted(order.tolist()) == list(range(4 * len(blocks) // 5))
    entries = blocks.view(-1, 5)[:, :2].tolist()
    place = {
        (row // len(entries), *entries[row % len(entries)]): i
        for i, row in enumerate(order.tolist())
    }
    exact, decode, sparse, short, idle = (0, 1, 3), (0, 0, 0), (0, 1, 0), (0, 3, 0), (1, 0, 0)
    assert place[exact] < place[decode] < place[sparse] < place[idle]
    assert place[1, 1, 0] < place[sparse] and place[decode] < place[short] < place[idle]


def odd(shape):
    return torch.zeros(math.prod(shape) + 1, dtype=torch.float16)[1:].view(shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": torch.zeros(1, 256, 1, 128).half()}, "v has head size 128; with q's 64"),
        ({"k": odd((1, 256, 1, 64))}, "k has an odd stride or storage offset"),
        ({"config": SpargeConfig(block_m=64)}, r"is \(64, 128\); for a ragged batch, use 128"),
        ({"config": SpargeConfig(pv_skip="warp", pv_threshold=5.0)}, "pv_skip='warp'; for a"),
        ({"config": SpargeConfig(predictor="mean"), "softcap": 9.0}, "use predictor='probe'"),
        ({"scale": 1e-40}, "scale=1e-40; use a magnitude from"),
        (of_lengths([(2**27, 5)], heads=(64, 1)), "too large for one grid"),
    ],
)
def test_refusals_name_the_cause(change, message):
    with emulate(), pytest.raises(NotImplementedError, match=message):
        sparge_rocm.workspace_size(**of_lengths([(1, 5)]) | change, topk=0.5, backend="ck")
