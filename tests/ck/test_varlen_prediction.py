"""Prediction on a ragged batch gives each long request what `attn` gives it alone."""

import math

import pytest
import torch
from support.chip import emulate_with
from support.varlen import Batch

import sparge_rocm
from sparge_rocm import SpargeConfig
from sparge_rocm._validate.varlen import parse_varlen
from sparge_rocm.backends.ck.varlen_launch import VarlenLaunches
from sparge_rocm.emulator._device import Controls

LENGTHS = [(300, 1500), (1, 90), (129, 1025), (40, 40), (500, 420)]
CAUSAL = {"is_causal": True}


def running(*families):
    return emulate_with(
        Controls(workgroups=lambda name, grid: range(grid[0] * (name.split("_")[1] in families)))
    )


def predict(arguments, families=("tilt", "groups", "probe", "kstats", "kmean", "blockmap")):
    problem = parse_varlen(**arguments)
    launches = VarlenLaunches(problem)
    workspace = torch.full([launches.workspace_bytes], 255, dtype=torch.uint8)
    results = torch.empty_like(problem.q), torch.empty(problem.q.shape[:2])
    with running("schedule", *families) as gpu:
        launches.run(problem, results, workspace)
    assert gpu.findings == []
    return launches, workspace


def assert_keeps_as_alone(batch, arguments, **options):
    launches, workspace = predict(arguments | options)
    expected = []
    for q, k, _ in (request for request in batch.requests if request[0].shape[2] > 128):
        k = (k.float() * batch.scales.get("k_scale", torch.ones(1)).view(-1, 1, 1)).to(q.dtype)
        with emulate_with(Controls()):
            alone = sparge_rocm.predict(q, k, align="bottom_right", backend="ck", **options)
        expected.append((alone.to_mask()[0], alone.density))
    found = launches.kept_blocks(workspace, [mask.shape[1:] for mask, _ in expected])
    assert all(torch.equal(own, mask) for own, (mask, _) in zip(found, expected, strict=True))
    assert expected[0][1] < 1


@pytest.mark.default_cases(r"default|spans")
@pytest.mark.parametrize(
    "options",
    [
        {"topk": 0.3, **CAUSAL},
        {"cdf": (0.5, 1.0, 0.9, 0.0, 0.7, 0.3), "window": (900, 30)},
        {"config": SpargeConfig(min_tokens=0), "scale": 1.0, **CAUSAL},
        {
            "config": SpargeConfig(
                topk=0.0, dense_tokens=[(200, 201), (-600, -599)], keep_diagonal=False
            )
        },
        {"config": SpargeConfig(topk=0.0, attention_sink=False), "window": (700, 0)},
        {"config": SpargeConfig(cdf=0.5, predictor="mean", sim_threshold=0.2), "window": (1100, 0)},
    ],
    ids=["topk", "per-head", "default", "spans", "no-sink", "mean"],
)
def test_each_long_request_keeps_its_own_blocks(options):
    batch = Batch(LENGTHS, heads=(6, 2))
    assert_keeps_as_alone(batch, batch.paged(48), **options)


@pytest.mark.default_cases(r"probe.*fn$")
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=str)
@pytest.mark.parametrize("predictor", ["probe", "mean"])
def test_each_heads_scale_reaches_its_scores(dtype, predictor):
    batch = Batch(LENGTHS[:3], heads=(2, 2)).to_fp8(dtype, torch.tensor([1 / 16, 2.0]), 1.0)
    assert_keeps_as_alone(batch, batch.packed(), config=SpargeConfig(cdf=0.6, predictor=predictor))


def test_a_key_that_is_not_finite_keeps_its_rows_whole():
    batch = Batch(LENGTHS[:3], heads=(2, 2))
    batch.requests[0][1][0, 1, 700, 3] = math.inf
    batch.requests[2][0][0, 0, 16] = math.nan
    assert_keeps_as_alone(batch, batch.paged(), topk=0.3)


def test_pages_beyond_4_gib_pool_and_probe_alike():
    """Only the touched pages of the buffer are ever backed by memory."""
    near = Batch(LENGTHS[2:3]).paged(256) | {"topk": 0.3}
    far = dict(near)
    for name in "kv":
        x = near[name]
        far[name] = torch.empty_strided(x.shape, (2**29 + 2, 2**20, 0, 1), dtype=x.dtype).copy_(x)
    assert torch.equal(predict(near)[1], predict(far)[1])


def test_a_wave_takes_several_groups_where_there_are_many():
    """Q has room for many more requests, so this one gets few workgroups."""
    arguments = Batch([(129, 130 * 32)], heads=(1, 1)).packed() | {"topk": 0.3, **CAUSAL}
    for name, tokens in (("q", 2**16), ("k", -1), ("v", -1)):
        arguments[name] = arguments[name][: 1 if name == "q" else None].expand(tokens, 2, -1)
    arguments["max_seqlen_q"] = 2**16
    launches, workspace = predict(arguments, ["groups"])
    for name in "kv":
        pooled = launches.buffers(workspace)[f"group_{name}"].view(torch.float16)
        means = arguments[name].float().unflatten(0, (-1, 32)).mean(1).transpose(0, 1)
        torch.testing.assert_close(pooled[: means.numel()].view(means.shape), means.half())
