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
BACKWARD_KEYS = 192  # of one workgroup
LATENT_DIM, LATENT_VALUE_DIM = 576, 512
LATENT_HEADS = (128, 16)

_KERNELS = "aiter_meta/hsa/gfx942"
_PEERS = _pins.Component(
    "peers",
    "AMD's assembly for the backward pass and MLA",
    tuple(
        wheel._replace(
            keep=(f"{_KERNELS}/fmha_v3_bwd/bwd_hd128_bf16_a*", f"{_KERNELS}/mla/mla_dec_stage1_*")
        )
        for wheel in _pins.CK.packages
    ),
)
_ROW_BYTES = 2 * HEAD_DIM

Value = torch.Tensor | int | float


def amd_code_object(name: str) -> bytes:
    """One of AMD's prebuilt forward kernels for the MI300X, which come with CK's headers."""
    return (_toolchain.ensure(_pins.CK) / _KERNELS / f"fmha_v3_fwd/MI300/{name}.co").read_bytes()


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
    _launch(gpu, amd_code_object(name), grid, 512, values, written=("R", "LSE"))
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
    """
    q, k, v = operands
    length = q.shape[2]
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
        "seq_len": length,
        "Ts": BACKWARD_KEYS * _ROW_BYTES,
        "ratio": 1,
        "head_dim": HEAD_DIM,
        **dict.fromkeys(("Hs", "BAs", "Hs_kv", "BAs_kv"), length * _ROW_BYTES),
        **dict.fromkeys(("Seqs", "Seqs_kv", "Seqs_dkv"), _ROW_BYTES),
    }
    code = _peer(f"fmha_v3_bwd/bwd_hd128_bf16_a{atomic_bits}_rtna")
    grid = (cdiv(length, BACKWARD_KEYS), 1, 1)
    _launch(gpu, code, grid, 256, values, written=("dQ", "dK", "dV"))
    return dq, dk, dv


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
    code = _peer(f"mla/mla_dec_stage1_bf16_a16w16_subQ{heads}_mqa{heads}")
    _launch(gpu, code, (1, batch, 1), 256, values, written=("O", "Q"))
    return out


def _peer(name: str) -> bytes:
    return (_toolchain.ensure(_PEERS) / _KERNELS / f"{name}.co").read_bytes()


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
