"""Run AMD's prebuilt attention kernels, from aiter, on a simulated device."""

import math
import struct
from collections.abc import Mapping

import torch

from sparge_rocm._core.device import SimulatedDevice
from sparge_rocm._core.util import cdiv
from sparge_rocm.codegen import _pins, _toolchain
from sparge_rocm.codegen._code_object import CodeObject

HEAD_DIM = 128
BLOCK_M = 256
BACKWARD_KEYS = {"gfx942": 192, "gfx950": 256}  # of one workgroup
LATENT_DIM, LATENT_VALUE_DIM = 576, 512
LATENT_HEADS = (128, 16)

_ROOT = "aiter_meta/hsa"


def _from_the_wheel(name: str, description: str, *patterns: str) -> _pins.Component:
    """More of the wheel that has CK's headers, fetched only when one of these kernels runs."""
    keep = tuple(f"{_ROOT}/{pattern}" for pattern in patterns)
    wheels = tuple(wheel._replace(keep=keep) for wheel in _pins.CK.packages)
    return _pins.Component(name, description, wheels)


_PEERS = {
    "gfx942": _from_the_wheel(
        "peers",
        "AMD's assembly for the backward pass and MLA",
        "gfx942/fmha_v3_bwd/bwd_hd128_bf16_a*",
        "gfx942/mla/mla_dec_stage1_*",
    ),
    "gfx950": _from_the_wheel(
        "peers-gfx950",
        "AMD's assembly for gfx950",
        "gfx950/fmha_v3_fwd/fwd_hd128_bf16*",
        "gfx950/fmha_v3_bwd/bwd_hd128_bf16_a*",
        "gfx950/fmha_v3_bwd/bwd_hd128_dq_shuffle.co",
        "gfx950/mla/mla_dec_stage1_*",
    ),
}
_ROW_BYTES = 2 * HEAD_DIM

Value = torch.Tensor | int | float


def amd_code_object(name: str, arch: str = "gfx942") -> bytes:
    """One of AMD's prebuilt forward kernels. The MI300X's come with CK's headers."""
    if arch == "gfx950":  # It rounds to bf16 in hardware, so its kernels name no rounding.
        return _peer(arch, f"fmha_v3_fwd/{name.removesuffix('_rtna').removesuffix('_rtne')}")
    kernels = _toolchain.ensure(_pins.CK) / _ROOT / arch
    return (kernels / f"fmha_v3_fwd/MI300/{name}.co").read_bytes()


def amd_assembly(
    gpu: SimulatedDevice, name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run one of aiter's bf16 kernels on contiguous [1, H, S, 128] tensors; return (out, lse)."""
    _, heads, length, _ = q.shape
    causal = "causal" in name
    out, lse = torch.full_like(q, math.nan), torch.full(q.shape[:3], math.nan)
    values: dict[str, Value] = {
        "R": out,
        "Q": q,
        "K": k,
        "V": v,
        "LSE": lse,
        "scalar": HEAD_DIM**-0.5,
        "seq_len": length,
        "kv_seq_len": k.shape[2],
        "Ts": BLOCK_M * _ROW_BYTES,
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
    # A causal workgroup takes a block from each end, so that all have equal work.
    grid = (cdiv(length, BLOCK_M * (2 if causal else 1)), heads, 1)
    _launch(gpu, amd_code_object(name, gpu.arch), grid, 512, values, written=("R", "LSE"))
    return out, lse


def amd_backward(
    gpu: SimulatedDevice,
    atomic_bits: int,
    operands: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    d_out: torch.Tensor,
    lse: torch.Tensor,
    delta: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """dq, dk and dv of dense attention over contiguous bf16 [1, 1, 64 n, 128].

    `delta` is the fp32 sum of out * d_out over a row. dq is added up in bf16, or left in fp32.
    In bf16 on gfx950 it is left in an order of its own, for `amd_ordered_dq`.
    """
    q, k, v = operands
    length, keys = q.shape[2], BACKWARD_KEYS[gpu.arch]
    dq = torch.zeros_like(q, dtype=torch.float32 if atomic_bits == 32 else q.dtype)
    dk, dv = torch.full_like(k, math.nan), torch.full_like(v, math.nan)
    values: dict[str, Value] = {
        "dQ": dq,
        "dK": dk,
        "dV": dv,
        "Q": q,
        "K": k,
        "V": v,
        "dO": d_out,
        "Lse": lse,
        "D": delta,
        "scalar": HEAD_DIM**-0.5,
        "log2e": math.log2(math.e),
        "Ts": keys * _ROW_BYTES,
        "ratio": 1,
        "nhead_q": 1,
        "Hs_lsed": 4 * length,
        **dict.fromkeys(("seq_len", "seqlen_q", "seqlen_k", "max_seq_len_dq"), length),
        **dict.fromkeys(("head_dim", "head_dim_q", "head_dim_k"), HEAD_DIM),
        **_strides(length, "", "_kv", "_dkv"),  # gfx942's names
        **_strides(length, "_q", "_k", "_v", "_do", "_dk", "_dv"),  # gfx950's
    }
    variant = "psskddv" if gpu.arch == "gfx950" else "rtna"
    code = _peer(gpu.arch, f"fmha_v3_bwd/bwd_hd128_bf16_a{atomic_bits}_{variant}")
    grid = (cdiv(length, keys), 1, 1)
    _launch(gpu, code, grid, 256, values, written=("dQ", "dK", "dV"))
    return dq, dk, dv


def amd_ordered_dq(gpu: SimulatedDevice, shuffled: torch.Tensor) -> torch.Tensor:
    """The pass that ends gfx950's backward pass with 16-bit atomics."""
    dq, length, rows = torch.full_like(shuffled, math.nan), shuffled.shape[2], 64
    values: dict[str, Value] = {
        "dQ_acc": shuffled,
        "dQ": dq,
        "Ts": rows * _ROW_BYTES,
        "head_dim": HEAD_DIM,
        **dict.fromkeys(("seqlen_q", "max_seqlen_dq"), length),
        **_strides(length, "_dq_acc", "_dq"),
    }
    code = _peer(gpu.arch, "fmha_v3_bwd/bwd_hd128_dq_shuffle")
    _launch(gpu, code, (cdiv(length, rows), 1, 1), 256, values, written=("dQ",))
    return dq


def _strides(length: int, *suffixes: str) -> dict[str, Value]:
    """In bytes, of contiguous tensors with one head."""
    strides = {"BAs": length * _ROW_BYTES, "Hs": length * _ROW_BYTES, "Seqs": _ROW_BYTES}
    return {name + suffix: stride for name, stride in strides.items() for suffix in suffixes}


def amd_mla(
    gpu: SimulatedDevice, q: torch.Tensor, kv: torch.Tensor, pages: torch.Tensor, scale: float
) -> torch.Tensor:
    """The output of one step of decoding, in one split, with pages of one token.

    q is bf16 [B, H, 576], kv [S, 576] and pages int32 [B, n]. All are contiguous.
    """
    (batch, heads, _), keys = q.shape, pages.shape[1]
    dtype = q.dtype if heads == 128 else torch.float32  # the other always writes a partial result
    out = torch.full((batch, heads, LATENT_VALUE_DIM), math.nan, dtype=dtype)
    lse = torch.full((batch, heads), math.nan)
    starts = torch.arange(batch + 1, dtype=torch.int32)
    # The metadata names these after another kernel's. In order: out, lse, q, the cache, each
    # sequence's first page, the pages, the last pages' lengths, the scale, heads, splits, the
    # strides of q and of a page, log2 of a page's length, and each sequence's first query.
    values: dict[str, Value] = {
        "O": out,
        "Q": lse,
        "K": q,
        "V": kv,
        "BT": starts * keys,
        "CL": pages,
        "KQ": torch.ones_like(starts),
        "sclg": scale,
        "mblk": heads,
        "batch": 1,
        "Qs": 2 * q.stride(0),
        "Bs": 2 * kv.stride(0),
        "Cs": 0,
        "QT": starts,
    }
    code = _peer(gpu.arch, f"mla/mla_dec_stage1_bf16_a16w16_subQ{heads}_mqa{heads}")
    _launch(gpu, code, (1, batch, 1), 256, values, written=("O", "Q"))
    return out


def _peer(arch: str, name: str) -> bytes:
    return (_toolchain.ensure(_PEERS[arch]) / _ROOT / arch / f"{name}.co").read_bytes()


def _launch(
    gpu: SimulatedDevice,
    code: bytes,
    grid: tuple[int, int, int],
    threads: int,
    values: Mapping[str, Value],
    written: tuple[str, ...],
) -> None:
    """`values` has the arguments by name. All others are zero."""
    kernel = CodeObject.parse(code).kernel()
    arguments = [
        _encode(values.get(argument[".name"], 0), argument[".size"])
        for argument in kernel.metadata[".args"]
    ]
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    with gpu.memory(tensors.values(), [tensors[name] for name in written]):
        gpu.launch(code, kernel.name, grid, threads, 0, arguments)


def _encode(value: Value, size: int) -> bytes:
    if isinstance(value, float):
        return struct.pack("<f", value)
    return (value if isinstance(value, int) else value.data_ptr()).to_bytes(size, "little")
