"""Assemble a few instructions into a kernel, and run it on given register values."""

import functools
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from sparge_rocm.codegen._toolchain import llvm_tool
from sparge_rocm.emulator._device import Controls, emulate_with

REGISTERS = 40
LDS_BYTES = 4096
SCRATCH_BYTES = 16
LANE = np.arange(64)

_KERNEL = """
.amdgcn_target "amdgcn-amd-amdhsa--{arch}"
.text
.globl snippet
.p2align 8
snippet:
{code}
.rodata
.p2align 6
.amdhsa_kernel snippet
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_group_segment_fixed_size {lds}
  .amdhsa_private_segment_fixed_size {scratch}
  .amdhsa_next_free_vgpr {registers}
  .amdhsa_next_free_sgpr 96
  .amdhsa_accum_offset {vgprs}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.kernels:
  - {{.name: snippet, .symbol: snippet.kd, .kernarg_segment_size: 16, .kernarg_segment_align: 8,
      .group_segment_fixed_size: {lds}, .private_segment_fixed_size: {scratch},
      .wavefront_size: 64, .sgpr_count: 96, .vgpr_count: {registers},
      .max_flat_workgroup_size: 256,
      .args: [{{.offset: 0, .size: 8, .value_kind: by_value}},
              {{.offset: 8, .size: 8, .value_kind: by_value}}]}}
.end_amdgpu_metadata
"""


@functools.cache
def assemble(code, arch="gfx942", vgprs=64):
    """A code object with the kernel `snippet(pointer, pointer)`. ";" also ends a line.

    It has `vgprs` and then 32 AGPRs.
    """
    source = _KERNEL.format(
        code=code.replace(";", "\n"),
        arch=arch,
        lds=LDS_BYTES,
        scratch=SCRATCH_BYTES,
        vgprs=vgprs,
        registers=vgprs + 32,
    )
    with tempfile.TemporaryDirectory() as directory:
        unlinked, linked = Path(directory, "snippet.o"), Path(directory, "snippet.co")
        target = ["-triple=amdgcn-amd-amdhsa", f"-mcpu={arch}", "-filetype=obj"]
        command = [llvm_tool("llvm-mc"), *target, "-o", unlinked]
        subprocess.run(command, input=source, text=True, check=True)
        subprocess.run([llvm_tool("ld.lld"), "-shared", unlinked, "-o", linked], check=True)
        return linked.read_bytes()


def pointer(tensor):
    return struct.pack("<Q", 0 if tensor is None else tensor.data_ptr())


def with_registers(body, threads):
    """Around `body`, load v1 to v39 from the first argument and store them back."""
    spans = [(f"v[{r}:{r + 3}]", 4 * r) for r in range(4, REGISTERS, 4)]
    spans += [(f"v{r}", 4 * r) for r in (1, 2, 3)]
    loads, stores = "", ""
    for name, offset in spans:
        width = "dwordx4" if ":" in name else "dword"
        loads += f"global_load_{width} {name}, v63, s[90:91] offset:{offset};"
        stores += f"global_store_{width} v63, {name}, s[90:91] offset:{offset};"
    return f"""
        s_load_dwordx2 s[90:91], s[0:1], 0; s_load_dwordx2 s[4:5], s[0:1], 8
        s_mul_i32 s92, s2, {threads}; v_add_u32 v63, s92, v0
        v_mul_u32_u24 v63, {4 * REGISTERS}, v63
        s_waitcnt lgkmcnt(0); {loads} s_waitcnt vmcnt(0)
        {body}
        s_nop 15; s_nop 3; s_waitcnt vmcnt(0) lgkmcnt(0); s_mov_b64 exec, -1
        {stores} s_endpgm"""


class Result(NamedTuple):
    v: np.ndarray  # uint32 [register, thread]
    findings: list

    @property
    def kinds(self):
        return [finding.kind for finding in self.findings]


def run(body, *, reads=None, writes=None, waves=1, groups=1, controls=None, **registers):
    """Run `body` with `v1=...` as given, v0 = thread, s2 = workgroup and s[4:5] = the tensor."""
    threads = 64 * waves
    state = np.zeros((groups * threads, REGISTERS), np.uint32)
    for name, values in registers.items():
        values = np.asarray(values)
        bits = values.astype(np.float32).view(np.uint32) if values.dtype.kind == "f" else values
        rows = np.atleast_2d(bits.astype(np.uint32))
        state[:, int(name[1:]) : int(name[1:]) + len(rows)] = rows.T
    tensor = torch.from_numpy(state.view(np.int32))
    arguments = [pointer(tensor), pointer(writes if reads is None else reads)]
    readable, writable = ([] if each is None else [each] for each in (reads, writes))
    with emulate_with(controls or Controls()) as gpu, gpu.memory(readable, [tensor, *writable]):
        code = assemble(with_registers(body, threads), gpu.arch)
        gpu.launch(code, "snippet", (groups, 1, 1), threads, 0, arguments)
    return Result(state.T.copy(), gpu.findings)


def run_clean(body, **arguments):
    """The registers after a snippet in which the emulator must find no fault."""
    result = run(body, **arguments)
    assert result.findings == []
    return result.v


def with_gap(first, gap, second):
    """Two instructions with that many wait states between them."""
    nops = [f"s_nop {min(16, gap - done) - 1}" for done in range(0, gap, 16)]
    return ";".join([first, *nops, second])


def descriptor(size):
    """Make s[4:7] a buffer of `size` bytes at the tensor."""
    return f"s_mov_b32 s6, {size}; s_mov_b32 s7, 0x20000;"
