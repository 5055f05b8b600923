"""The emulator as a device: its HIP entry points, launches and refusals."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

import pytest
import torch
from snippets import LDS_BYTES, assemble, pointer

from sparge_rocm._core.device import simulated_device
from sparge_rocm.codegen._build import compile_source
from sparge_rocm.emulator import EmulationError, emulate
from sparge_rocm.emulator._device import Controls, emulate_with

SOURCE = """
#include <hip/hip_runtime.h>
__device__ const int kPrimes[] = {2, 3, 5, 7, 11, 13, 17, 19};
extern "C" __global__ __launch_bounds__(128) void number(int first, int* out) {
    extern __shared__ int shared[];
    const int threads = blockDim.x * blockDim.y * blockDim.z;
    const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const int group = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    shared[threads - 1 - thread] = group * threads + threads - 1 - thread;
    __syncthreads();
    out[group * threads + thread] = first + kPrimes[first % 8] * shared[thread];
}
"""
GRID, BLOCK, GROUPS, THREADS = (3, 2, 2), (5, 6, 3), 12, 90
EXPECTED = 10 + 5 * torch.arange(GROUPS * THREADS, dtype=torch.int32)


class Arguments(ctypes.Structure):
    _fields_ = (("first", c_int), ("out", c_void_p))


class Hip:
    """Calls the entry points as a C program would."""

    def __init__(self, gpu):
        def bind(name, result, *arguments):
            return ctypes.CFUNCTYPE(result, *arguments)(gpu.entry_points[name])

        self.load = bind("hipModuleLoadData", c_int, c_void_p, c_char_p)
        self.get_function = bind("hipModuleGetFunction", c_int, c_void_p, c_void_p, c_char_p)
        self.unload = bind("hipModuleUnload", c_int, c_void_p)
        self.error_string = bind("hipGetErrorString", c_char_p, c_int)
        self.last_error = bind("hipGetLastError", c_int)
        self.peek = bind("hipPeekAtLastError", c_int)
        self._launch = bind(
            "hipModuleLaunchKernel", c_int, c_void_p, *[c_uint] * 7, *[c_void_p] * 3
        )
        self.module, self.function = c_void_p(), c_void_p()
        assert self.load(byref(self.module), compile_source("number", SOURCE)) == 0
        assert self.get_function(byref(self.function), self.module, b"number") == 0

    def launch(self, out, form="extra", grid=GRID, block=BLOCK, shared=4 * THREADS, size=16):
        arguments, size = Arguments(10, out.data_ptr()), c_size_t(size)
        start = ctypes.addressof(arguments)
        parameters = (c_void_p * 2)(start, start + Arguments.out.offset)
        extra = (c_void_p * 5)(1, start, 2, ctypes.addressof(size), 3)
        forms = (None, extra) if form == "extra" else (parameters, None)
        return self._launch(self.function, *grid, *block, shared, None, *forms)


@pytest.fixture
def out():
    return torch.zeros_like(EXPECTED)


@pytest.mark.parametrize("form", ["extra", "kernelParams"])
def test_a_launch_through_the_entry_points(form, out):
    with emulate("gfx942") as gpu, gpu.memory([], [out]):
        hip = Hip(gpu)
        assert hip.launch(out, form) == 0
        assert hip.unload(hip.module) == 0
    assert torch.equal(out, EXPECTED)
    assert gpu.findings == []
    (launch,) = gpu.launches
    assert launch.kernel == "number"
    assert launch.instructions["s_barrier"] == launch.instructions["s_endpgm"] == 2 * GROUPS
    assert not [name for name in launch.instructions if name.endswith(("_e32", "_e64"))]


def test_handles_outlive_a_block_and_launch_on_the_current_device(out):
    with emulate("gfx942") as first:
        hip = Hip(first)
    assert hip.error_string(hip.launch(out)) == b"unspecified launch failure"
    with emulate("gfx942") as second, second.memory([], [out]):
        assert simulated_device.get() is second
        assert hip.launch(out) == 0
        assert Hip(second).function.value == hip.function.value
    assert simulated_device.get() is None
    assert (len(first.launches), len(second.launches)) == (0, 1)


def test_memory_is_valid_only_within_its_block(out):
    with emulate("gfx942") as gpu:
        with gpu.memory([], [out]):
            hip = Hip(gpu)
        hip.launch(out)
    assert [finding.kind for finding in gpu.findings] == ["out of bounds"]
    assert not out.any()


def test_chosen_workgroups_of_a_huge_launch(out):
    controls = Controls(workgroups=lambda kernel, grid: [7, 2])
    with emulate_with(controls) as gpu, gpu.memory([], [out]):
        Hip(gpu).launch(out, grid=(2**20, 2**10, 1))
    assert out.view(GROUPS, THREADS).any(dim=1).nonzero().flatten().tolist() == [2, 7]
    assert torch.equal(out[out != 0], EXPECTED[out != 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (0, 1, 1)}, "an empty grid"),
        ({"grid": (2**30, 1, 1)}, r"2\^32 threads"),
        ({"block": (129, 1, 1)}, "129 threads; it was compiled for 128"),
        ({"shared": 65537}, "65537 bytes of LDS"),
        ({"size": 12}, "12 bytes of arguments; it takes 16"),
    ],
)
def test_a_bad_launch_returns_a_code_and_raises_on_leaving(change, message, out):
    with emulate("gfx942") as gpu, pytest.raises(EmulationError, match=message):  # noqa: SIM117
        with gpu.memory([], [out]):
            code = Hip(gpu).launch(out, **change)
    assert code == 719


def test_a_bad_image_name_or_handle_returns_a_code():
    with emulate("gfx942") as gpu:
        hip = Hip(gpu)
        assert hip.load(byref(c_void_p()), b"not an ELF file") == 200
        assert hip.get_function(byref(c_void_p()), hip.module, b"missing") == 500
        assert hip.unload(hip.function) == 400


@pytest.mark.parametrize(("flag", "expected"), [("-fgpu", 0), ("-fno-gpu", 2.0**-140)])
def test_denormals_follow_the_kernels_mode_and_the_hosts_is_left_alone(flag, expected):
    source = 'extern "C" __attribute__((global)) void square(float* x) { *x *= *x; }'
    code = compile_source("square", source, flags=[f"{flag}-flush-denormals-to-zero"])
    x = torch.tensor([2.0**-70])
    with emulate("gfx942") as gpu, gpu.memory([], [x]):
        gpu.launch(code, "square", (1, 1, 1), 1, 0, [pointer(x)])
    assert x.item() == expected
    assert torch.tensor(2.0**-70).square().item() == 2.0**-140


def test_an_error_stays_the_threads_last_until_it_is_fetched(out):
    with emulate("gfx942") as gpu:
        hip = Hip(gpu)
        hip.last_error()
        assert hip.get_function(byref(c_void_p()), hip.module, b"missing") == 500
        with gpu.memory([], [out]):
            assert hip.launch(out) == 0
        with ThreadPoolExecutor(1) as other:
            assert other.submit(hip.last_error).result() == 0
        assert [hip.peek(), hip.last_error(), hip.last_error()] == [500, 500, 0]


def test_an_unknown_architecture_is_refused():
    with pytest.raises(ValueError, match=r"'gfx90a' cannot be emulated.*'gfx942' or 'gfx950'"):
        emulate("gfx90a")


@pytest.mark.parametrize(("arch", "other"), [("gfx942", "gfx950"), ("gfx950", "gfx942")])
def test_code_for_the_other_architecture_is_refused(arch, other):
    code = assemble("s_endpgm", other)
    with emulate(arch) as gpu:
        load = ctypes.CFUNCTYPE(c_int, c_void_p, c_char_p)(gpu.entry_points["hipModuleLoadData"])
        assert load(byref(c_void_p()), code) == 200
        with pytest.raises(ValueError, match=f"is for {other}; the emulator runs {arch}"):
            gpu.launch(code, "snippet", (1, 1, 1), 64, 0, [pointer(None)] * 2)


def test_gfx950_has_256_units_and_160_kib_of_lds():
    code, arguments = assemble("s_endpgm", "gfx950"), [pointer(None)] * 2
    with emulate("gfx950") as gpu:
        assert gpu.chip == (8, 256)
        gpu.launch(code, "snippet", (1, 1, 1), 64, 163840 - LDS_BYTES, arguments)
        with pytest.raises(EmulationError, match="163841 bytes of LDS"):
            gpu.launch(code, "snippet", (1, 1, 1), 64, 163841 - LDS_BYTES, arguments)


def test_arguments_of_the_wrong_size_are_refused():
    with emulate("gfx942") as gpu, pytest.raises(ValueError, match=r"\[8, 8\] bytes, got \[8, 4\]"):
        gpu.launch(assemble("s_endpgm"), "snippet", (1, 1, 1), 64, 0, [bytes(8), bytes(4)])


def test_a_tensor_that_is_not_on_the_cpu_is_refused():
    with emulate("gfx942") as gpu, pytest.raises(ValueError, match="needs CPU tensors"):
        gpu.memory([torch.empty(1, device="meta")], []).__enter__()
