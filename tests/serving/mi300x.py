"""Import this first, and vLLM takes the CPU for an MI300X with AITER.

Its platform, selector, layers, builders and back ends are its own, and its Triton kernels run in
Triton's interpreter. Plain PyTorch stands in for AITER's kernels and vLLM's compiled ones.
"""

import importlib.machinery
import itertools
import os
import sys
import types

os.environ.update(TRITON_INTERPRET="1", HIP_VISIBLE_DEVICES="")

import torch
import vllm.platforms


def attention(q, k, v, scale, *, causal=True, window=-1, softcap=0.0, sinks=None):
    """(out, lse) of one request in float64, from [S, H, D]. `window` counts keys to the left."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = ((behind < 0) & causal) | ((behind > window) & (window >= 0))
    scores = scores.masked_fill(hidden, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double()[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), v), lse


def _spans(starts):
    return [slice(*pair) for pair in itertools.pairwise(starts.tolist())]


def _flash(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size, **more):
    out, lse = more["out"], torch.empty(q.shape[1], len(q))
    out = torch.empty_like(q) if out is None else out
    masks = {"causal": causal, "window": window_size[0], "sinks": more["sink_ptr"]}
    for rows, keys in zip(_spans(cu_seqlens_q), _spans(cu_seqlens_k), strict=True):
        out[rows], lse[:, rows] = attention(q[rows], k[keys], v[keys], softmax_scale, **masks)
    return (out, lse) if more["return_lse"] else out


def _unified(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **more):
    masks = {"window": more["window_size"][0], "softcap": more["softcap"], "sinks": more["sinks"]}
    scales = [more[f"{x}_descale"].flatten()[0] if k.element_size() == 1 else 1 for x in "kv"]
    for rows, length, pages in zip(_spans(cu_seqlens_q), seqused_k, block_table, strict=True):
        own = [
            x[pages.long()].flatten(0, 1)[:length].double() * scale
            for x, scale in zip((k, v), scales, strict=True)
        ]
        out[rows] = attention(q[rows], *own, softmax_scale, **masks)[0]


def _paged_decode(out, _, q, k, v, scale, table, starts, lengths, *more):
    cap, k_scale, v_scale, window = *more[4:7], more[10] if len(more) > 10 else 0
    scales = {"k_descale": k_scale, "v_descale": v_scale}
    masks = {"window_size": (window - 1, 0), "softcap": cap, "sinks": None}
    _unified(q, k, v, out, torch.arange(len(q) + 1), lengths, table, scale, **masks, **scales)


def _write_cache(key, value, keys, values, slots, dtype, k_scale, v_scale):
    for new, cache, scale in ((key, keys, k_scale), (value, values, v_scale)):
        if dtype.startswith("fp8"):
            new, cache = (
                new.float() / scale,
                cache.view(vllm.platforms.current_platform.fp8_dtype()),
            )
        page = cache.shape[1]
        cache[slots // page, slots % page] = new[: len(slots)].to(cache.dtype)


def _merge(out, _, first, first_lse, second, second_lse, *more):
    share = (first_lse - second_lse).sigmoid().T[..., None]
    out.copy_(share * first + (1 - share) * second)


def _module(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __path__=[], __spec__=importlib.machinery.ModuleSpec(name, None))


class Unpinned(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, kinds, arguments=(), options=None):
        options = {name: x for name, x in (options or {}).items() if name != "pin_memory"}
        if function is torch.Tensor.pin_memory:
            return arguments[0]
        return function(*arguments, **options)


_module("aiter", flash_attn_varlen_func=_flash)
_module("aiter.ops")
_module("aiter.ops.triton")
_module("aiter.ops.triton.unified_attention", unified_attention=_unified)
torch.ops.aiter.paged_attention_v1 = _paged_decode
torch.ops._C.merge_attn_states = _merge
torch.ops._C_cache_ops.reshape_and_cache_flash = _write_cache
torch.cuda.get_device_properties = lambda _=None: types.SimpleNamespace(
    gcnArchName="gfx942", multi_processor_count=304, total_memory=192 * 2**30
)
vllm.platforms.vllm_version_matches_substr = lambda word: False

from vllm.platforms.rocm import RocmPlatform  # noqa: E402

vllm.platforms._current_platform = RocmPlatform()
