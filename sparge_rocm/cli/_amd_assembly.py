"""Run AMD's prebuilt attention kernels, from aiter, on a simulated device."""

import math
import struct

import torch

from sparge_rocm._core.device import SimulatedDevice
from sparge_rocm.codegen import _pins, _toolchain
from sparge_rocm.codegen._code_object import CodeObject

HEAD_DIM = 128
BLOCK_M = 256


def amd_code_object(name: str) -> bytes:
    """One of AMD's prebuilt attention kernels for the MI300X, which come with CK's headers."""
    directory = _toolchain.ensure(_pins.CK) / "aiter_meta/hsa/gfx942/fmha_v3_fwd/MI300"
    return (directory / f"{name}.co").read_bytes()


def amd_assembly(
    gpu: SimulatedDevice, name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run one of aiter's bf16 kernels on contiguous [1, H, S, 128] tensors; return (out, lse)."""
    code = amd_code_object(name)
    kernel = CodeObject.parse(code).kernel()
    _, heads, length, _ = q.shape
    causal = "causal" in name
    out, lse = torch.full_like(q, math.nan), torch.full(q.shape[:3], math.nan)
    row_bytes = 2 * HEAD_DIM
    values = {
        "R": out.data_ptr(),
        "Q": q.data_ptr(),
        "K": k.data_ptr(),
        "V": v.data_ptr(),
        "LSE": lse.data_ptr(),
        "scalar": int.from_bytes(struct.pack("<f", HEAD_DIM**-0.5), "little"),
        "seq_len": length,
        "kv_seq_len": k.shape[2],
        "Ts": BLOCK_M * row_bytes,
        "gqa": heads // k.shape[1],
        "msk_opt": 3 if causal else 5,
        "lse": 1,
        "qk_head_dim": HEAD_DIM,
        "v_head_dim": HEAD_DIM,
        "q_head_num": heads,
        "lse_Hs": 4 * length,
    }
    for prefix, tensor in (("", q), ("k_", k), ("v_", v), ("r_", out)):
        for suffix, stride in zip(("Bs", "Hs", "Seqs"), tensor.stride(), strict=False):
            values[prefix + suffix] = 2 * stride
    arguments = [
        values.get(argument[".name"], 0).to_bytes(argument[".size"], "little")
        for argument in kernel.metadata[".args"]
    ]
    # A causal workgroup takes a block from each end, so that all have equal work.
    grid = (-(-length // (BLOCK_M * (2 if causal else 1))), heads, 1)
    with gpu.memory([q, k, v], [out, lse]):
        gpu.launch(code, kernel.name, grid, 512, 0, arguments)
    return out, lse
