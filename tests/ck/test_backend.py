"""The ck back end around its kernels: refusals, loading, the self-check and the extension."""

import ctypes
import math
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from hip_runtime import hip_runtime_library
from support import assert_attends, key_padding, random_pattern, random_qkv
from support.chip import ARCH, emulate

import sparge_rocm
from sparge_rocm import _C, SpargeConfig
from sparge_rocm._ops import block
from sparge_rocm._validate import parse
from sparge_rocm.backends.ck import block_fwd, hip
from sparge_rocm.backends.ck import device as ck_device
from sparge_rocm.backends.ck.launch import Launches
from sparge_rocm.backends.ck.trials.block_fwd import BlockTrial
from sparge_rocm.codegen import _build, _prediction
from sparge_rocm.codegen._errors import ToolchainError

MEAN = SpargeConfig(topk=0.5, predictor="mean", fill=False)
PROBE = SpargeConfig(predictor="probe", fill=True, min_tokens=0)
CAUSAL = {"is_causal": True, "config": MEAN}


def strided(strides, offset=0, shape=(1, 2, 3, 64)):
    size = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return torch.empty(size, dtype=torch.float16).as_strided(shape, strides, offset)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict.fromkeys("qkv", torch.zeros(1, 2, 3, 64)), "dtype torch.float32; use torch.float16"),
        (dict.fromkeys("qkv", torch.zeros(1, 2, 3, 80).half()), "head size 80; use 64 or 128"),
        ({"v": torch.zeros(1, 2, 3, 128).half()}, "v has head size 128"),
        (
            {"config": SpargeConfig(block_n=64)},
            r"is \(128, 64\); use .*\(128, 128\) or \(256, 64\)",
        ),
        ({"scale": 1e-40}, "scale=1e-40; use a magnitude from"),
        ({"k": strided((0, 0, 65, 1))}, "k has an odd stride"),
        ({"v": strided((0, 0, 64, 1), offset=1)}, "v has an odd stride or storage offset"),
        ({"q": strided((0, 0, 2**23, 1))}, "q has a token stride of 8388608"),
        ({"q": strided((0, 0, 0, 1), shape=(1, 2, 2**30, 64))}, "q has 1073741824 tokens"),
        ({"q": strided((0, 0, 0, 1), shape=(1, 64, 2**26, 64))}, "too large for one grid"),
    ],
)
def test_refusals_name_the_cause(change, message):
    arguments = dict.fromkeys("qkv", torch.zeros(1, 2, 3, 64).half()) | change
    with emulate(), pytest.raises(NotImplementedError, match=message):
        sparge_rocm.workspace_size(**arguments, topk=0.5, backend="ck")


def test_refuses_other_devices():
    problem = parse(*random_qkv(4), backend="ck").problem
    assert "q is on cpu, and CK needs an AMD GPU" in block_fwd.unsupported(problem)
    with emulate() as gpu:
        gpu.arch = "gfx90a"
        assert "q is on a gfx90a" in block_fwd.unsupported(problem)


def test_a_real_runtime_without_a_device_says_so():
    script = """if True:
        import ctypes, sys
        ctypes.CDLL(sys.argv[1])
        import torch, sparge_rocm
        from sparge_rocm import _C
        from sparge_rocm.backends.ck import hip
        from sparge_rocm.codegen import _build, _prediction

        q, spec = torch.zeros(1, 1, 4, 64).half(), _prediction.KeyBitsSpec()
        try:
            sparge_rocm.attn(q, q, q, topk=0.5, backend="ck")
        except NotImplementedError as error:
            print(error)
        try:
            _C.Kernel(_C.Runtime(hip.entry_points()), _build.build(spec), spec.name)
        except _C.HipError as error:
            print(error)
    """
    if torch.version.hip:
        pytest.skip("this torch brings its own runtime")
    command = ["env", "HIP_VISIBLE_DEVICES=-1", sys.executable, "-c", script, hip_runtime_library()]
    refusal, loading = subprocess.check_output(command, text=True).splitlines()
    assert "the HIP runtime finds no device (no ROCm-capable device is detected)" in refusal
    assert "could not load sparge_keybits: no ROCm-capable device is detected" in loading


def test_the_extension_reports_what_the_runtime_refuses():
    with pytest.raises(ValueError, match="no address for hipModuleLoadData"):
        _C.Runtime({})
    with emulate() as gpu:
        runtime = _C.Runtime(gpu.entry_points)
    with pytest.raises(_C.HipError, match="could not load name: device kernel image is invalid"):
        _C.Kernel(runtime, b"not a code object", "name")
    with pytest.raises(_C.HipError, match="could not find other: named symbol not found"):
        _C.Kernel(runtime, _build.build(_prediction.KeyBitsSpec(), ARCH), "other")
    assert ctypes.CFUNCTYPE(ctypes.c_int)(gpu.entry_points["hipPeekAtLastError"])() == 0


def test_the_workspace_holds_pooled_keys_and_the_block_table_only():
    q = strided((0, 0, 0, 1), shape=(1, 8, 2**20, 128))
    blocks = 2**20 // 128
    mean, probe = (
        Launches(parse(q, q, q, config=x).problem).workspace_bytes for x in (MEAN, PROBE)
    )
    assert mean == 8 * blocks * (128 * 4 + blocks * 5 + 12)
    assert probe == 8 * (blocks * (4 * (2 * 128 * 2 + 8) + blocks * 21 + 12) + 2 * 128 * 4)


def test_threads_share_one_build_of_each_kernel(monkeypatch):
    built = []

    def recorded(specs, arch, build_all=_build.build_all):
        built.extend(specs)
        return build_all(specs, arch)

    monkeypatch.setattr(_build, "build_all", recorded)
    q, k, _ = random_qkv(128, 512)
    with emulate(), ThreadPoolExecutor(4) as pool:
        device = ck_device.device_of(q.device)
        specs = Launches(parse(q, k, None, config=MEAN).problem).specs
        loaded = list(pool.map(device.kernels, [specs] * 4))
    assert built == specs
    assert all(kernels == loaded[0] for kernels in loaded)


def test_heads_that_never_skip_run_the_plain_instance():
    q, k, v = random_qkv(40, 500, batch=2, heads=(3, 1))
    config = SpargeConfig(pv_skip="warp", pv_threshold=(0.0, 1e30, 1.0))
    arguments = {"config": config, "pattern": random_pattern(q, k, 0.9), "window": (None, 460)}
    with emulate() as gpu:
        result = sparge_rocm.attn(q, k, v, backend="ck", return_lse=True, **arguments)
    assert gpu.findings == []
    assert [(launch.kernel, launch.grid[0]) for launch in gpu.launches[1:]] == [
        ("sparge_attention_vsa_fp16_d64_m128_masked_skipwarp", 4),
        ("sparge_attention_vsa_fp16_d64_m128_masked", 2),
    ]
    assert_attends(result, q, k, v, **arguments)


@pytest.mark.parametrize("attends", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"topk": 1.0, "quant": "int8_fp8", "smooth_k": False},
        {"cdf": (0.5, 1.0), "sim_threshold": (-1.0, 0.3), "pipeline": "jenga", "block_m": 64},
        {"topk": 0.2, "pv_skip": "block", "pv_threshold": (math.inf, 3.0), "quant": "int8"},
        {"topk": 0.2, "pv_skip": "warp", "pv_threshold": math.inf},
        {"predictor": "probe", "fill": True, "min_tokens": 0},
        {"topk": 1.0, "predictor": "probe", "fill": True},
        {"topk": 0.2, "predictor": "probe", "fill": False, "sim_threshold": 0.1},
        {"cdf": 0.5, "predictor": "mean", "fill": True, "quant": "int8_fp8"},
    ],
)
def test_the_self_check_runs_exactly_the_calls_instances(settings, attends):
    q, k, v = random_qkv(8, heads=(2, 1), dim=128, dtype=torch.bfloat16)
    for masks in ({}, {"is_causal": True}, {"attn_mask": key_padding(k, (0, 4))}):
        problem = parse(
            q, k, v if attends else None, config=SpargeConfig(**settings), **masks
        ).problem
        assert set(BlockTrial.like(problem).specs()) == set(Launches(problem).specs)


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("block_m", [64, 128, 256])
@pytest.mark.parametrize("padded", [False, True])
def test_the_causal_self_check_drops_and_fills_blocks(size, block_m, padded):
    """Although its last rows are exact."""
    rule = {"rule": "cdf", "predictor": "probe", "round_up": True, "fill": True, "size": size}
    trial = BlockTrial(torch.float16, 64, block_m, windowed=True, padded=padded, **rule)
    problem = trial._problem(trial._arguments(), torch.device("cpu"))
    unfilled = problem._replace(options=problem.options._replace(fill=False))
    (_, lse), (_, kept_lse) = (block.attn(x)[:2] for x in (problem, unfilled))
    filled = lse > kept_lse + 0.01
    assert filled[:, :, :block_m].float().mean() > 0.4
    assert not filled[:, :, -128:].any()


@pytest.mark.parametrize("config", [MEAN, PROBE], ids=["mean", "probe and fill"])
def test_auto_checks_an_instance_once(config):
    q, k, v = random_qkv(130)
    arguments = {"is_causal": True, "config": config}
    random_state = torch.get_rng_state()
    with emulate() as gpu:
        assert sparge_rocm.backend_for(q, k, v, **arguments) == "ck"
        checked = [launch.kernel for launch in gpu.launches]
        result = sparge_rocm.attn(q, k, v, return_lse=True, **arguments)
    assert [launch.kernel for launch in gpu.launches] == 2 * checked
    assert gpu.findings == []
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_attends(result, q, k, v, **arguments)


def with_a_wrong_constant(code_object):
    log2_e = struct.pack("<f", math.log2(math.e))
    assert log2_e in code_object
    return code_object.replace(log2_e, struct.pack("<f", 1.43))


def without_a_compiler(code_object):
    raise ToolchainError("Cannot fetch clang")


@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (with_a_wrong_constant, f"disagree with the reference on this {ARCH}"),
        (without_a_compiler, "cannot be built or run: Cannot fetch clang"),
        (lambda code_object: code_object[4:], "device kernel image is invalid"),
    ],
)
def test_auto_falls_back_from_a_bad_instance(damage, warning, monkeypatch, notices):
    def damaged(specs, arch, build_all=_build.build_all):
        *predictors, attention = build_all(specs, arch)
        return [*predictors, damage(attention)]

    monkeypatch.setattr(_build, "build_all", damaged)
    q, k, v = random_qkv(130)
    with emulate() as gpu:
        assert sparge_rocm.backend_for(q, k, v, **CAUSAL) == "triton"
        gpu.launches.clear()
        result = sparge_rocm.attn(q, k, v, return_lse=True, **CAUSAL)
    assert not any(launch.kernel.startswith("sparge_attention_vsa") for launch in gpu.launches)
    assert [warning in record.message for record in notices.records] == [True]
    assert_attends(result, q, k, v, **CAUSAL)


@pytest.mark.parametrize("backend", ["ck", "auto"])
def test_first_use_under_graph_capture_names_warmup(backend, monkeypatch):
    q, k, _ = random_qkv(130)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with emulate() as gpu:
        ck_device.device_of(q.device).memory = torch.device("cuda", 0)
        with pytest.raises(RuntimeError, match=r"sparge_rocm\.warmup"):
            sparge_rocm.predict(q, k, topk=0.5, backend=backend)
    assert gpu.launches == []


def test_a_rocm_device_gives_its_architecture_and_current_stream(monkeypatch):
    """Torch's side is mocked, as no test machine has the GPU."""
    properties = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=304)
    monkeypatch.setattr(ck_device, "_real", {})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(ck_device, "current_stream", lambda index: index)
    monkeypatch.setattr(torch.version, "hip", None)
    assert ck_device.device_of(torch.device("cuda", 1)) is None  # an NVIDIA GPU

    monkeypatch.setattr(torch.version, "hip", "6.4")
    with emulate() as gpu:
        monkeypatch.setattr(hip, "entry_points", lambda: gpu.entry_points)
    devices = [ck_device.device_of(torch.device("cuda", index)) for index in (1, 2, 1)]
    assert [(device.arch, device.stream) for device in devices[:2]] == [
        ("gfx942", 1),
        ("gfx942", 2),
    ]
    assert devices[0] is devices[2]
