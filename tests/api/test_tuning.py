"""Timings choose the kernel and the break-even, and a deployment may override the back end."""

import functools
import json

import pytest
import torch
from support import assert_attends, random_qkv
from support.plans import planning_afresh
from support.varlen import Batch

import sparge_rocm
from sparge_rocm import SpargeConfig, attn, backend_for, cli, predict, warmup
from sparge_rocm._api import tune
from sparge_rocm._core import tuning
from sparge_rocm._validate import parse
from sparge_rocm.backends import dispatch
from sparge_rocm.emulator import emulate

CAUSAL = {"is_causal": True}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_root", lambda: tmp_path)
    tuning.forget()
    with planning_afresh():
        yield tmp_path
    tuning.forget()


@pytest.fixture
def clock(monkeypatch):
    """A stand-in, which gives a kernel the time under its name and sparse calls theirs in turn."""
    times = {"sparse": [], "asked": []}

    def seconds(runs, device):
        times["asked"].append(list(runs))
        if "sparse" in runs:
            return {"dense": 1.0, "sparse": times["sparse"].pop(0)}
        return {name: times.get(name, 1.0) for name in runs}

    monkeypatch.setattr(tune, "_seconds", seconds)
    monkeypatch.setattr(tune, "_KERNEL_TOKENS", 256)
    monkeypatch.setattr(tune, "_LENGTHS", (256, 512, 1024, 2048))
    return times


def qkv(tokens, dim=16):
    return random_qkv(tokens, dim=dim, dtype=torch.float32)


@pytest.mark.parametrize(
    ("sparse", "side"), [([0.9, 1.2, 0.9, 0.5], 1024), ([0.5, 0.5], 256), ([2, 2, 1, 0.99], 65536)]
)
def test_the_default_goes_sparse_from_the_length_that_always_gains(clock, sparse, side):
    clock["sparse"] += sparse
    warmup(*qkv(10), **CAUSAL, tune=True)
    assert clock["sparse"] == []
    assert [backend_for(*qkv(n), **CAUSAL) for n in (side - 1, side)] == ["sdpa", "torch"]
    for others, options in ((qkv(4095), {}), (qkv(4095, dim=8), CAUSAL)):
        assert backend_for(*others, **options) == "sdpa"


def test_every_route_follows_it_and_a_later_process_times_nothing(clock, notices):
    clock["sparse"] += [2, 2, 0.5, 0.5]
    q, k, v = qkv(2048)
    q, always = 6 * q, SpargeConfig(min_tokens=0)
    dense = attn(q, k, v, **CAUSAL)
    batch = Batch([(1, 1)], heads=(1, 1), dim=16, dtype=torch.float32)
    batch.requests = [[q, k, v]]
    warmup(**batch.paged(), **CAUSAL, tune=True)
    tuning.forget()
    warmup(q, k, v, **CAUSAL, tune=True)
    assert len(clock["asked"]) == 5

    sparse = attn(q, k, v, **CAUSAL, config=always)
    assert not torch.allclose(sparse, dense, atol=1e-4)
    assert torch.equal(attn(q, k, v, **CAUSAL), sparse)
    assert torch.equal(sparge_rocm.attn_varlen(**batch.paged(), **CAUSAL)[:, 0], sparse[0, 0])
    call = functools.partial(attn, **CAUSAL)
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(q, k, v), sparse)


@pytest.mark.default_cases(r"block_fwd|fill")
@pytest.mark.parametrize(
    ("times", "kernel"),
    [
        ({"ck.block_fwd_mfma16": 0.9}, "mfma16"),
        ({"triton.block.fwd": 0.9}, "block_fwd"),
        ({"triton.block.fwd": 0.99}, "fill"),
    ],
)
def test_a_clear_winner_attends_over_the_blocks_that_ck_chose(clock, times, kernel):
    clock |= times | {"sparse": [0.5, 0.5]}
    q, k, v = random_qkv(40, 600, dim=128, dtype=torch.bfloat16)
    with emulate() as gpu:
        before = predict(q, k, topk=0.4)
        warmup(q, k, v, topk=0.4, tune=True)
        start = len(gpu.launches)
        result = attn(q, k, v, topk=0.4, return_lse=True)
        launched = [launch.kernel for launch in gpu.launches[start:]]
        assert backend_for(q, k, v, topk=0.4, backend="ck") == "ck"
    assert clock["asked"][0] == ["ck.block_fwd", "ck.block_fwd_mfma16", "triton.block.fwd"]
    assert launched[-1].endswith(kernel) and any("sparge_blockmap" in x for x in launched)
    assert before.density < 1 and gpu.findings == []
    assert_attends(result, q, k, v, topk=0.4, chosen=before)


def test_an_interrupted_timing_keeps_nothing(clock, folder):
    with pytest.raises(IndexError):
        warmup(*qkv(10), tune=True)
    assert list(folder.rglob("*.json")) == []


def test_other_processes_see_the_earlier_outcome_until_a_new_one_is_whole(
    clock, folder, monkeypatch
):
    clock["sparse"] += [0.5, 0.5]
    warmup(*qkv(10), tune=True)
    (path,) = folder.rglob("*.json")
    before = path.read_text()

    def interrupted(problem):
        assert path.read_text() == before
        raise KeyboardInterrupt

    monkeypatch.setattr(tune, "_time_lengths", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune.tune(parse(*qkv(10), config=SpargeConfig(min_tokens=0)).problem)
    assert path.read_text() == before
    assert backend_for(*qkv(256)) == "torch"


@pytest.mark.parametrize("text", ["", "[]", '{"kernel": "x", "break_even": "8k"}'])
def test_a_damaged_outcome_is_named_and_ignored(clock, folder, notices, text):
    clock["sparse"] += [0.5, 0.5]
    warmup(*qkv(10), tune=True)
    (path,) = folder.rglob("*.json")
    path.write_text(text)
    tuning.forget()
    assert backend_for(*qkv(1024)) == "sdpa"
    assert str(path) in notices.text


def test_what_cannot_be_timed_is_refused():
    with pytest.raises(ValueError, match="keeps every block"):
        warmup(*qkv(10), topk=1.0, tune=True)


def test_the_environment_says_where_auto_begins(monkeypatch):
    q, k, v = random_qkv(40, 140)
    for name in ("triton", "torch"):
        monkeypatch.setenv(dispatch.BACKEND_VARIABLE, name)
        with emulate():
            assert backend_for(q, k, v, topk=0.5) == name
            assert backend_for(q, k, v, topk=0.5, backend="ck") == "ck"
    monkeypatch.setenv(dispatch.BACKEND_VARIABLE, "hip")
    with pytest.raises(ValueError, match="SPARGE_ROCM_BACKEND='hip' is not one of"):
        attn(q, k, v, topk=0.5)


@pytest.mark.gpu
def test_the_command_times_a_gpu_and_changes_no_block(folder, capsys):
    q, k, v = random_qkv(2048, dim=128, dtype=torch.bfloat16, device="cuda")
    before = predict(q, k, topk=0.3, **CAUSAL)
    assert cli.main(["tune", "--mask", "causal", "--heads", "8"]) == 0
    (path,) = folder.rglob("*.json")
    choice = json.loads(path.read_text())
    assert f"sparse from {choice['break_even']} tokens" in capsys.readouterr().out
    result = attn(q, k, v, topk=0.3, **CAUSAL, return_lse=True)
    assert_attends(result, q, k, v, topk=0.3, **CAUSAL, chosen=before)


@pytest.mark.gpu
def test_nothing_is_timed_in_a_capture():
    q, k, v = random_qkv(256, device="cuda")
    with pytest.raises(RuntimeError, match="time its kernels"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            warmup(q.clone(), k, v, tune=True)
