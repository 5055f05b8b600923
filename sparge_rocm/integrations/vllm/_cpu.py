"""vLLM's CPU back end, with a cache that `attn_varlen` can read.

vLLM packs that cache for the processor, and its kernel reads no other layout. So a sparse layer
has the GPU's layout, and its decodes and short requests run on `attn_varlen`, keeping every block.
"""

from typing import Any

import torch
from vllm.v1.attention.backends import cpu_attn

from sparge_rocm.integrations._layers import KEEP_ALL
from sparge_rocm.integrations.vllm._backend import paged_layer
from sparge_rocm.integrations.vllm._batch import Requests


class CpuImpl(cpu_attn.CPUAttentionBackendImpl):  # type: ignore[misc]
    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        *scales: Any,
        **more: Any,
    ) -> Any:
        if (batch := attn_metadata) is None or not self.has_plain_cache(layer):
            return super().forward(
                layer, query, key, value, kv_cache, batch, output, *scales, **more
            )
        if batch.causal is not True:
            raise NotImplementedError("on a CPU, sparge_rocm serves only causal attention")
        tables = batch.query_start_loc, batch.seq_lens, batch.block_table
        requests = Requests(*tables, batch.max_query_len, batch.max_seq_len)
        tokens = slice(batch.num_actual_tokens)
        paged_layer(layer).attend(
            query[tokens], kv_cache, requests, output[tokens], config=KEEP_ALL
        )
        return output

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self.has_plain_cache(layer):
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        paged, page = paged_layer(layer), kv_cache.shape[2]
        real = (slot_mapping >= 0).nonzero()[:, 0]
        slots = slot_mapping[real]
        sides = paged.keys_and_values(kv_cache), (key, value), (layer._k_scale, layer._v_scale)
        for cache, new, scale in zip(*sides, strict=True):
            new = new[real]
            if paged.fp8 is not None:
                largest = torch.finfo(paged.fp8).max
                new = (new.float() / scale.reshape(-1, 1)).clamp(-largest, largest)
            cache[slots // page, slots % page] = new.to(cache.dtype)

    def has_plain_cache(self, layer: Any) -> bool:
        """The layer that writes a cache decides for those that share it."""
        while (target := layer.kv_sharing_target_layer_name) is not None:
            layer = self.vllm_config.compilation_config.static_forward_context[target]
        return isinstance(layer.impl, CpuImpl) and layer.impl.bind(layer) is not None

    def obstacle(self, layer: Any) -> str | None:
        shares = layer.kv_sharing_target_layer_name is not None
        return "a dense layer's cache" if shares and not self.has_plain_cache(layer) else None


class CpuBackend(cpu_attn.CPUAttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[CpuImpl]:
        return CpuImpl
