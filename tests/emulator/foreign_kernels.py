"""Attention kernels that this project did not write, and how to launch them."""

import math
import struct

import torch

from sparge_rocm.codegen import _pins, _toolchain
from sparge_rocm.codegen._code_object import CodeObject

HEAD_DIM = 128


def amd_code_object(name):
    """One of AMD's prebuilt attention kernels for the MI300X, which come with CK's headers."""
    directory = _toolchain.ensure(_pins.CK) / "aiter_meta/hsa/gfx942/fmha_v3_fwd/MI300"
    return (directory / f"{name}.co").read_bytes()


def amd_assembly(gpu, name, q, k, v):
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
        "kv_seq_len": length,
        "Ts": 256 * row_bytes,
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
    grid = (-(-length // (512 if causal else 256)), heads, 1)
    with gpu.memory([q, k, v], [out, lse]):
        gpu.launch(code, kernel.name, grid, 512, 0, arguments)
    return out, lse
