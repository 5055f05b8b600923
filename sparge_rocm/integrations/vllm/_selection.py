"""Which of vLLM's attention back ends to build on."""

from collections.abc import Callable
from typing import Any

from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations.vllm._backend import logger, with_sparse_prefill

# Each keeps a token's key and value whole. ROCM_ATTN, ROCm's default, cuts them into pieces.
READABLE = ("ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN")


def choose(
    stock_choice: Callable[..., Any],
    backend: Any,
    attn_selector_config: Any,
    num_heads: int | None = None,
    **more: Any,
) -> Any:
    """In place of `stock_choice`, with its arguments. `backend` is the user's, or None."""
    layer = attn_selector_config

    def ask(backend: Any) -> Any:
        return stock_choice(backend, layer, num_heads, **more)

    stock = ask(backend)
    if layer.use_mla or layer.use_sparse:
        warn_once("MLA, and layers that choose their own keys, stay on vLLM's kernel")
        return stock
    if layer.attn_type != AttentionType.DECODER or layer.use_non_causal:
        warn_once("attention that is not causal stays on vLLM's kernel")
        return stock
    if current_platform.is_cpu():
        from sparge_rocm.integrations.vllm._cpu import CpuBackend

        return with_sparse_prefill(CpuBackend)
    if (name := _name(stock)) not in READABLE:
        if backend is not None:
            raise NotImplementedError(
                f"sparge_rocm cannot read the cache of the attention backend {name}; leave "
                f"--attention-backend out, or make it one of {', '.join(READABLE)}"
            )
        stock = ask(_next_best(layer, num_heads, name))
        logger.info_once(
            "sparge_rocm: %s replaces %s, whose cache it cannot read", _name(stock), name
        )
    if "AITER" in _name(stock):
        from vllm._aiter_ops import rocm_aiter_ops

        if rocm_aiter_ops.is_shuffle_kv_cache_enabled():
            raise NotImplementedError(
                "sparge_rocm cannot read the cache under VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT=1; "
                "make that 0"
            )
    return with_sparse_prefill(stock)


def _name(backend: Any) -> str:
    """`get_name` would call AITER's back end FLASH_ATTN."""
    path = ".".join(backend.full_cls_name())
    return next((x.name for x in AttentionBackendEnum if x.value == path), path)


def _next_best(layer: Any, num_heads: int | None, default: str) -> Any:
    """The readable back end that the platform ranks highest for this layer."""
    if current_platform.is_cuda_alike():
        capability = current_platform.get_device_capability()
        valid, _ = current_platform.get_valid_backends(capability, layer, num_heads)
        for *_, backend, _ in sorted(valid, key=lambda candidate: candidate[-1]):
            if backend.name in READABLE:
                return backend
    raise NotImplementedError(
        f"sparge_rocm cannot read the cache of the attention backend {default}, and none of "
        f"{', '.join(READABLE)} takes {layer}"
    )
