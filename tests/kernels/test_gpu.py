"""What only a real GPU can show: scale, streams, graphs and repeatability."""

import pytest
import torch
from support import assert_attends, assert_selects, random_pattern, relative_l1

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig, reference


def noise(*shape, dtype=torch.bfloat16):
    return [torch.randn(*shape, device="cuda", dtype=dtype) for _ in range(3)]


def assert_last_block(result, q, k, v, pattern):
    rows = slice((q.shape[2] - 1) // 128 * 128, None)
    q, k, v, out, lse = (x[-1:, -1:] for x in (q, k, v, *result))
    last_row = BlockPattern.from_mask(pattern.to_mask()[-1:, -1:, -1:])
    assert_attends((out[:, :, rows], lse[:, :, rows]), q[:, :, rows], k, v, pattern=last_row)


@pytest.mark.parametrize(
    "settings", [{}, {"quant": "int8_fp8"}, {"pv_skip": "warp", "pv_threshold": 1.0}], ids=str
)
def test_repeated_runs_give_the_same_bits(gpu_runner, settings):
    q, k, v = gpu_runner.qkv(4173, heads=(24, 24), dim=128, dtype=torch.bfloat16)
    config = SpargeConfig(cdf=0.8, **settings)
    first = gpu_runner.attn(q, k, v, config=config)
    assert first[0].isfinite().all()
    for _ in range(50):
        torch.full((2**25,), torch.nan, device="cuda")  # what the next call is handed as workspace
        torch.testing.assert_close(gpu_runner.attn(q, k, v, config=config), first, atol=0, rtol=0)


@pytest.mark.parametrize("mode", ["none", "warp", "block"])
def test_many_rows_of_unequal_length(gpu_runner, mode):
    q, k, v = gpu_runner.qkv(3000, batch=2, heads=(16, 4), dim=128)
    config = SpargeConfig(pv_skip=mode, pv_threshold=12.0)
    pattern = random_pattern(q, k, 0.3)
    gpu_runner.check(q, k * 3, v, is_causal=True, pattern=pattern, config=config)


@pytest.mark.parametrize("predictor", ["mean", "probe"])
def test_a_million_tokens(gpu_runner, predictor):
    q, k, v = noise(1, 1, 2**20 + 77, 64)
    config = SpargeConfig(
        topk=0.01, predictor=predictor, fill=False, attention_sink=False, keep_diagonal=False
    )
    pattern = gpu_runner.predict(q, k, config=config)
    assert (pattern.to_mask().sum(-1) == 81).all()
    assert_last_block(gpu_runner.attn(q, k, v, config=config), q, k, v, pattern)


def test_packed_qkv_of_more_than_four_gibibytes(gpu_runner):
    packed = torch.randn(2, 75600, 3, 40, 128, device="cuda", dtype=torch.bfloat16)
    q, k, v = (x.transpose(1, 2) for x in packed.unbind(2))
    result = gpu_runner.attn(q, k, v, config=SpargeConfig(topk=0.02, fill=False))
    assert_last_block(result, q, k, v, gpu_runner.predict(q, k, topk=0.02))


def test_fp8_sums_stay_accurate_over_long_rows(gpu_runner):
    q, k, v = noise(1, 1, 2**18, 128)
    q, v = q[:, :, :128] * 0.1, v + 3
    out, _ = gpu_runner.attn(q, k, v, config=SpargeConfig(topk=1, quant="int8_fp8"))
    assert relative_l1(out, reference.attn(q, k, v, topk=1)[0]) < 0.01


def test_graph_replay_selects_blocks_anew(gpu_runner):
    old, new = (gpu_runner.qkv(8192, heads=(12, 12), dim=128, seed=seed) for seed in range(2))
    config = SpargeConfig(topk=[0.2, 0.3, 0.4, 0.5] * 3, dense_tokens=[(-10, None)])
    assert not torch.equal(
        *(gpu_runner.predict(*x[:2], config=config).to_mask() for x in (old, new))
    )
    with gpu_runner.active():
        sparge_rocm.warmup(*old, config=config, backend=gpu_runner.backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = gpu_runner.attn(*old, config=config)
    for target, source in zip(old, new, strict=True):
        target.copy_(source)
    graph.replay()
    torch.testing.assert_close(captured, gpu_runner.attn(*new, config=config), atol=0, rtol=0)


@pytest.mark.gpu
def test_a_first_call_under_capture_names_warmup():
    q, k, v = noise(1, 1, 300, 24)
    with pytest.raises(RuntimeError, match="warmup"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        sparge_rocm.attn(q, k, v + 0, topk=0.5)


def test_a_side_stream_behind_a_slow_producer(gpu_runner):
    q, k, v = gpu_runner.qkv(1024, dim=128)
    expected = gpu_runner.attn(q, k, v, topk=0.5)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        result = gpu_runner.attn(late.copy_(q), k, v, topk=0.5)
    torch.cuda.synchronize()
    torch.testing.assert_close(result, expected, atol=0, rtol=0)


def test_a_call_on_the_second_gpu_leaves_the_current_one_alone(gpu_runner):
    q, k, v = (x.transpose(1, 2) for x in noise(1, 29040, 10, 128))
    with pytest.raises(ValueError, match="k is on cpu but q is on cuda:0"):
        gpu_runner.attn(q, k.cpu(), v, topk=0.5)
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    expected = gpu_runner.attn(q, k, v, topk=0.5)
    result = gpu_runner.attn(*(x.to(1) for x in (q, k, v)), topk=0.5)
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(result, tuple(x.to(1) for x in expected), atol=0, rtol=0)


def test_a_graph_that_the_compiler_captures_selects_blocks_anew(gpu_runner):
    def call(q, k, v):
        return sparge_rocm.attn(q, k, v, topk=[0.21, 0.43], backend=gpu_runner.backend)

    torch.compiler.reset()
    compiled = torch.compile(call, mode="max-autotune", fullgraph=True)
    with gpu_runner.active():
        for seed in range(4):  # it warms up, captures, and then replays
            inputs = [x.contiguous() for x in gpu_runner.qkv(4096, heads=(2, 1), seed=seed)]
            assert torch.equal(compiled(*inputs), call(*inputs))


def test_with_a_workspace_a_call_allocates_two_outputs_and_never_waits(gpu_runner):
    q, k, v = gpu_runner.qkv(1024, dim=128)
    size = sparge_rocm.workspace_size(q, k, v, topk=0.5, backend=gpu_runner.backend)
    workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
    gpu_runner.attn(q, k, v, topk=0.5, workspace=workspace)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        gpu_runner.attn(q, k, v, topk=0.25, workspace=workspace)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == 2


@pytest.mark.gpu
def test_fp32_with_a_pattern_takes_the_torch_back_end_and_says_so(notices):
    q, k, v = noise(1, 2, 700, 64, dtype=torch.float32)
    pattern = random_pattern(q, k)
    out = sparge_rocm.attn(q, k, v, is_causal=True, pattern=pattern)
    assert relative_l1(out, reference.attn(q, k, v, is_causal=True, pattern=pattern)[0]) < 1e-5
    assert "float32" in notices.text


@pytest.mark.parametrize("quant", ["none", "int8_fp8"])
def test_a_repeated_kind_of_call_reads_its_own_tensors_and_keeps_none(gpu_runner, quant):
    config = SpargeConfig(topk=[0.3, 0.6], quant=quant)
    q, k, v = (x.contiguous() for x in gpu_runner.qkv(777, heads=(2, 2)))
    mask = torch.arange(777, device="cuda") < 700
    first = gpu_runner.attn(q, q, q, ~mask, config=config)
    before = torch.cuda.memory_allocated()
    repeated = gpu_runner.attn(q, k, v, mask, config=config)
    fresh = gpu_runner.attn(*gpu_runner.qkv(777, heads=(2, 2)), mask, config=config)
    torch.testing.assert_close(repeated, fresh, atol=0, rtol=0)
    assert not torch.equal(first[0], repeated[0])
    del repeated, fresh
    assert torch.cuda.memory_allocated() == before


def test_probe_and_fill_over_several_probe_batches_and_pooled_tiles(gpu_runner):
    q, k, v = gpu_runner.qkv(9000, 70000, heads=(24, 3))
    pattern = gpu_runner.predict(q, k, topk=0.1)
    assert_selects(pattern, q, k, topk=0.1)
    q, k, v = q[:, :2, :300], k[:, :1], v[:, :1]
    gpu_runner.check(q, k, v, topk=0.1, is_causal=True, align="bottom_right")
