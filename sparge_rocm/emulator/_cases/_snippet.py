"""Assemble a few instructions into a kernel, and run it on given register values."""

import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ...codegen._toolchain import llvm_tool
from ._case import Array, Case, Job, Launcher

REGISTERS = 40
LDS_BYTES = 4096
SCRATCH_BYTES = 16
LANE = np.arange(64)
SATURATE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1;"
WAIT = "s_waitcnt vmcnt(0) lgkmcnt(0);"

_KERNEL = """
.amdgcn_target "amdgcn-amd-amdhsa--{arch}"
.amdhsa_code_object_version 5
.text
.globl snippet
.type snippet, @function
.p2align 8
snippet:
{code}
.rodata
.p2align 6
.amdhsa_kernel snippet
  .amdhsa_user_sgpr_kernarg_segment_ptr 1
  .amdhsa_enable_private_segment 1
  .amdhsa_group_segment_fixed_size {lds}
  .amdhsa_private_segment_fixed_size {scratch}
  .amdhsa_next_free_vgpr {registers}
  .amdhsa_next_free_sgpr 96
  .amdhsa_accum_offset {vgprs}
.end_amdhsa_kernel
.amdgpu_metadata
amdhsa.version: [1, 2]
amdhsa.target: amdgcn-amd-amdhsa--{arch}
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
def assemble(code: str, arch: str = "gfx942", vgprs: int = 64) -> bytes:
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
        command = [str(llvm_tool("llvm-mc")), *target, "-o", str(unlinked)]
        subprocess.run(command, input=source, text=True, check=True)
        subprocess.run([llvm_tool("ld.lld"), "-shared", unlinked, "-o", linked], check=True)
        return linked.read_bytes()


def _with_registers(body: str, threads: int) -> str:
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


def execute(
    body: str,
    arch: str,
    launch: Launcher,
    *,
    reads: torch.Tensor | None = None,
    writes: torch.Tensor | None = None,
    waves: int = 1,
    groups: int = 1,
    **registers: ArrayLike,
) -> Array:
    """Run `body` with `v1=...` as given, v0 = thread, s2 = workgroup and s[4:5] = the tensor.

    Returns uint32 [register, thread].
    """
    threads = 64 * waves
    state = np.zeros((groups * threads, REGISTERS), np.uint32)
    for name, given in registers.items():
        values = np.asarray(given)
        bits = values.astype(np.float32).view(np.uint32) if values.dtype.kind == "f" else values
        rows = np.atleast_2d(bits.astype(np.uint32))
        state[:, int(name[1:]) : int(name[1:]) + len(rows)] = rows.T
    tensors = torch.from_numpy(state.view(np.int32)), writes if reads is None else reads
    code = assemble(_with_registers(body, threads), arch)
    launch(Job(code, "snippet", groups, threads, tensors, (True, reads is None)))
    return state.T.copy()


def leaves(
    body: str,
    place: int | slice | list[int] | Callable[[Array], Array],
    expected: ArrayLike,
    exact: bool = True,
    **arguments: Any,
) -> Case:
    """`body` leaves `expected` in those registers, or in what a function makes of them all."""

    def observe(arch: str, launch: Launcher) -> Array:
        fresh = {"writes": arguments["writes"].clone()} if "writes" in arguments else {}
        v = execute(body, arch, launch, **arguments | fresh)
        return place(v) if callable(place) else v[place]

    return Case(_name_of(body), observe, expected, exact)


def stores(body: str, before: torch.Tensor, expected: ArrayLike, **arguments: Any) -> Case:
    """`body` turns a tensor that holds `before` into `expected`."""

    def observe(arch: str, launch: Launcher) -> Array:
        execute(body, arch, launch, writes=(tensor := before.clone()), **arguments)
        return np.array(tensor.tolist())

    return Case(_name_of(body), observe, expected)


def _name_of(body: str) -> str:
    lines = body.replace(";", "\n").splitlines()
    return "; ".join(line.strip() for line in lines if line.strip())


def descriptor(size: int) -> str:
    """Make s[4:7] a buffer of `size` bytes at the tensor."""
    return f"s_mov_b32 s6, {size}; s_mov_b32 s7, 0x20000;"


def words(count: int = 256) -> torch.Tensor:
    return torch.arange(1, count + 1, dtype=torch.int32)
