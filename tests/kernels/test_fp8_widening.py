"""Every byte of both fp8 formats becomes the 16-bit number that torch says it is."""

import itertools
import struct
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from support.compiling import SM90
from support.runners import GPU_RUNNERS, Runner

from sparge_rocm.backends.triton import fp8
from sparge_rocm.backends.triton.device import Device, device_for
from sparge_rocm.backends.triton.internals import compile_for
from sparge_rocm.backends.triton.launch import Launches, Recorder
from sparge_rocm.codegen._build import compile_source
from sparge_rocm.emulator import emulate

FORMATS = {"fn": torch.float8_e4m3fn, "fnuz": torch.float8_e4m3fnuz}
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
each_conversion = pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(FORMATS, DTYPES))
)

# Four bytes are converted at once, so each stands in every place, between the awkward ones.
BYTES = torch.cat(
    [
        torch.full((256, 4), other).index_copy(1, torch.tensor(place), torch.arange(256)[:, None])
        for other in (0x00, 0x7F, 0x80, 0xFF)
        for place in range(4)
    ]
).to(torch.uint8)

_KERNEL = """
extern "C" __global__ void {name}(const int* bytes, Words<2>* wide, float* factor) {{
    using Widener = Fp8Widener<ck_tile::{target}_t, Fp8::{source}{hardware}>;
    const int i = blockIdx.x * 64 + threadIdx.x;
    wide[i] = Widener::widen<1>(Words<1>{{bytes[i]}});
    *factor = Widener::kFactor;
}}"""
# The emulator runs only gfx942's code, in which gfx950's way to widen fnuz can be asked for.
CK_CASES = {
    f"{source}_{target}{way}": {"source": source, "target": target, "hardware": hardware}
    for source, way, hardware in (("fn", "", ""), ("fnuz", "", ""), ("fnuz", "_950", ", Fp8::fn"))
    for target in DTYPES
}


def assert_widened(wide, source):
    expected = BYTES.view(FORMATS[source]).float()
    torch.testing.assert_close(wide.float().cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module")
def ck_code():
    kernels = [_KERNEL.format(name=name, **case) for name, case in CK_CASES.items()]
    head = '#include "pipelines/fp8.hpp"\nusing namespace sparge::attention;'
    return compile_source("widening", "\n".join([head, *kernels]))


@pytest.mark.parametrize("name", CK_CASES)
def test_ck_widens_every_byte(ck_code, name):
    case = CK_CASES[name]
    wide, factor = torch.zeros(BYTES.shape, dtype=DTYPES[case["target"]]), torch.zeros(1)
    with emulate() as gpu, gpu.memory([BYTES], [wide, factor]):
        arguments = [struct.pack("<Q", x.data_ptr()) for x in (BYTES, wide, factor)]
        gpu.launch(ck_code, name, (len(BYTES) // 64, 1, 1), 64, 0, arguments)
    assert gpu.findings == []
    assert_widened(wide.float() * factor, case["source"])


@triton.jit
def widen_all(cache, wide, count):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(wide + i, fp8.widen(tl.load(cache + i, i < count, 0.0), wide.dtype.element_ty))


class Problem(NamedTuple):
    cache: torch.Tensor


@pytest.mark.default_cases("emulator")
@each_conversion
@pytest.mark.parametrize("runner", [Runner("triton", "emulator"), GPU_RUNNERS[0]], ids=str)
def test_triton_widens_every_byte(runner, source, target):
    def describe(recorder):
        cache = recorder.view(recorder.problem.cache, lambda x: fp8.loadable(x, recorder.device))
        recorder.launch(widen_all, BYTES.numel() // 1024, cache, wide, BYTES.numel())

    cache = BYTES.to(runner.device).view(FORMATS[source])
    wide = torch.zeros(BYTES.shape, dtype=DTYPES[target], device=runner.device)
    with runner.active():
        launches = Launches(device_for(wide), {}, describe, Recorder)
        launches.run(Problem(cache), [wide], cache.new_empty(0, dtype=torch.uint8))
    assert_widened(wide, source)


@each_conversion
def test_hopper_converts_its_own_format_in_hardware(source, target):
    cache = fp8.loadable(BYTES.view(FORMATS[source]), Device(SM90))
    kernel = compile_for(SM90, widen_all, cache, torch.zeros(1, dtype=DTYPES[target]), 1024)
    assert ("e4m3x2" in kernel.asm["ptx"]) == (source == "fn")
