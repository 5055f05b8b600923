"""Attention kernels that this project did not write, and how to launch them."""

import math
import struct

import torch

from sparge_rocm.cli._amd_assembly import HEAD_DIM, amd_assembly, amd_code_object
from sparge_rocm.codegen import _build, _sources
from sparge_rocm.codegen._attention import StockDenseSpec

__all__ = ["HEAD_DIM", "amd_assembly", "amd_code_object", "stock_ck_d64"]

_ROUNDING = "CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT"
_TRUNCATE = 2


def stock_ck_d64(gpu, q, k, v, causal=False):
    """CK's dense kernel as aiter builds it for bf16 at d = 64, on [1, 1, S, 64] tensors.

    A causal mask aligns bottom-right. It writes no lse, which CK would finish in fp64.
    """
    spec = StockDenseSpec()
    header = (_sources.HIP_CSRC / spec.header).read_text()
    for old, new in {
        "ck::fp16_t": "ck::bf16_t",
        "128, 32, 128, 32, 128": "64, 32, 64, 32, 64",
        "Mask<false>": f"Mask<{str(causal).lower()}>",
        "== 128": f"== {144 if causal else 128}",
    }.items():
        assert old in header
        header = header.replace(old, new)
    source = spec.source.replace(f'#include "{spec.header}"', header.replace("#pragma once", ""))
    flags = [f"-U{_ROUNDING}", f"-D{_ROUNDING}={_TRUNCATE}"]
    code = _build.compile_source("stock_ck_d64", source, flags=flags)
    out = torch.empty_like(q)
    arguments = struct.pack(
        "<4Q 6i f 4i 16x",
        *(tensor.data_ptr() for tensor in (q, k, v, out)),
        *(q.shape[2], k.shape[2], 64, 64, 1, 1, math.log2(math.e) / 8, 64, 64, 64, 64),
    )
    arguments += struct.pack("<4x 3i 36x", -1, 0, 2) if causal else bytes(36)
    with gpu.memory((q, k, v), (out,)):
        gpu.launch(code, spec.name, (1, q.shape[2] // spec.block_m, 1), 256, 0, [arguments])
    return out
