"""AMD's own attention kernels, where aiter is installed. These calls have never run on it."""

import dataclasses
from collections.abc import Iterator

import torch

from sparge_rocm import BlockPattern, predict
from sparge_rocm._core.util import warn_once
from sparge_rocm.cli._bench._cases import BARE, Inputs
from sparge_rocm.cli._bench._peers import Method

QUANT = "int8_fp8"
"""What both block-sparse kernels compute in."""

_ROWS = 128  # of our blocks; aiter's hold a multiple


def serves(q: torch.Tensor) -> bool:
    return torch.version.hip is not None and q.is_cuda


def dense(inputs: Inputs) -> Method | None:
    """Its causal mask is aligned bottom-right."""
    if not serves(inputs.q) or inputs.q.shape[2] != inputs.k.shape[2]:
        return None
    try:
        from aiter import flash_attn_func
    except ImportError:
        return None
    q, k, v = (x.transpose(1, 2).contiguous() for x in inputs[:3])
    options = {"causal": inputs.causal, "softmax_scale": inputs.scale}
    return lambda: flash_attn_func(q, k, v, **options).transpose(1, 2)


def block_sparse(inputs: Inputs, density: float) -> Iterator[tuple[str, Method, BlockPattern]]:
    """The kernels behind xDiT's Sparge back ends. Their times include no prediction."""
    if not serves(inputs.q) or inputs.causal:
        return
    for name, kernel in (("mha_v4", _assembly), ("sage", _sage)):
        try:
            method, pattern = kernel(inputs, density)
            method()
        except Exception as error:  # aiter builds on first use, and its releases differ
            if not (isinstance(error, ModuleNotFoundError) and error.name == "aiter"):
                warn_once(f"aiter's {name} was not timed: {type(error).__name__}: {error}")
        else:
            yield name, method, pattern


def _assembly(inputs: Inputs, density: float) -> tuple[Method, BlockPattern]:
    from aiter.ops.mha_v4 import AttentionFormat, mha_v4, mha_v4_kv_tile, native_fp8_format

    if inputs.k.shape[2] % (keys := mha_v4_kv_tile()):
        raise ValueError(f"it needs a multiple of {keys} keys")
    mask, pattern = _blocks(inputs, density, 256, keys)
    q, k, v = (x.transpose(1, 2).bfloat16().contiguous() for x in inputs[:3])
    formats = AttentionFormat.INT8, AttentionFormat.INT8, native_fp8_format()
    options = {"softmax_scale": inputs.scale, "block_mask": mask}
    return lambda: mha_v4(q, k, v, *formats, **options).transpose(1, 2), pattern


def _sage(inputs: Inputs, density: float) -> tuple[Method, BlockPattern]:
    from aiter.ops.triton.attention.fav3_sage import fav3_sage_wrapper_func, get_sage_fwd_configs
    from aiter.ops.triton.attention.utils import block_attn_mask_to_ragged_lut

    config = get_sage_fwd_configs()
    mask, pattern = _blocks(inputs, density, config["BLOCK_M"], config["BLOCK_N"])
    q, k, v = (x.contiguous() for x in inputs[:3])
    options = {"softmax_scale": inputs.scale, "layout": "bhsd", "config": config}
    options["block_lut"] = block_attn_mask_to_ragged_lut(mask, num_heads=q.shape[1])
    return lambda: fav3_sage_wrapper_func(q, k, v, **options), pattern


def _blocks(
    inputs: Inputs, density: float, rows: int, keys: int
) -> tuple[torch.Tensor, BlockPattern]:
    """A block mask of that density in blocks of this size, and the same cells as a pattern."""
    if rows % _ROWS:
        raise ValueError(f"its blocks hold {rows} queries, not a multiple of {_ROWS}")
    # topk rounds down, which must not cost a row one of its blocks.
    config = dataclasses.replace(BARE, topk=min(density + 1e-6, 1), block_m=_ROWS, block_n=keys)
    ours = predict(inputs.q, inputs.k, scale=inputs.scale, config=config).to_mask()
    mask = ours[:, :, :: rows // _ROWS].contiguous()
    same = mask.repeat_interleave(rows // _ROWS, 2)[:, :, : ours.shape[2]]
    return mask, BlockPattern.from_mask(same, (_ROWS, keys))
