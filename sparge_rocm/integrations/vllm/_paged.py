"""One of vLLM's attention layers, and its cache, as arguments of `attn_varlen`."""

from typing import Any

import torch

from sparge_rocm._api.attn import predict
from sparge_rocm._api.varlen import attn_varlen
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.util import cdiv
from sparge_rocm.integrations.vllm._batch import Requests


class PagedLayer:
    """The cache is [pages, Hkv, page, D + Dv], with each key before its value, and any strides."""

    def __init__(self, layer: Any, fp8: torch.dtype | None) -> None:
        self.layer = layer
        self.fp8 = fp8  # what the cache's bytes are, if it is quantised
        self.window = None if layer.sliding_window is None else (layer.sliding_window - 1, 0)

    def keys_and_values(self, cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Views, as [pages, page, Hkv, D]."""
        layer = self.layer
        if cache.dim() != 4 or (cache.shape[1], cache.shape[3]) != self._heads_and_channels():
            raise NotImplementedError(
                f"the cache of {layer.layer_name} is {tuple(cache.shape)}; sparge_rocm reads "
                "[pages, {}, page, {}]".format(*self._heads_and_channels())
            )
        cache = (cache if self.fp8 is None else cache.view(self.fp8)).transpose(1, 2)
        return cache[..., : layer.head_size], cache[..., layer.head_size :]

    def _heads_and_channels(self) -> tuple[int, int]:
        return self.layer.num_kv_heads, self.layer.head_size + self.layer.head_size_v

    def no_queries(self) -> torch.Tensor:
        layer = self.layer
        return layer._k_scale.new_empty(0, layer.num_heads, layer.head_size, dtype=layer.dtype)

    def new_cache(self, page: int, device: torch.device) -> torch.Tensor:
        heads, channels = self._heads_and_channels()
        dtype = self.layer.kv_cache_torch_dtype
        return torch.zeros(2, heads, page, channels, dtype=dtype, device=device)

    def attend(
        self,
        q: torch.Tensor,
        cache: torch.Tensor,
        requests: Requests,
        out: torch.Tensor | None,
        *,
        is_causal: bool = True,
        **choice: Any,
    ) -> None:
        layer, impl = self.layer, self.layer.impl
        attn_varlen(
            q,
            *self.keys_and_values(cache),
            **requests._asdict(),
            is_causal=is_causal,
            window=self.window,
            scale=impl.scale,
            softcap=impl.logits_soft_cap,
            sink=impl.sinks,
            k_scale=None if self.fp8 is None else layer._k_scale,
            v_scale=None if self.fp8 is None else layer._v_scale,
            out=out,
            **choice,
        )

    def densities(
        self, q: torch.Tensor, cache: torch.Tensor, batch: Any, config: SpargeConfig, backend: str
    ) -> list[tuple[int, float]]:
        """Each request's queries and density, by predicting again on a copy of its keys."""
        keys, starts = self.keys_and_values(cache)[0], batch.query_start_loc_cpu.tolist()
        found = []
        for request, length in enumerate(batch.seq_lens_cpu_upper_bound.tolist()):
            pages = batch.block_table_tensor[request, : cdiv(length, keys.shape[1])]
            k = keys[pages.long()].flatten(0, 1)[:length].to(q.dtype)
            if self.fp8 is not None:
                k = k * self.layer._k_scale.reshape(-1, 1).to(q.dtype)
            own = q[starts[request] : starts[request + 1]]
            masks: dict[str, Any] = {"window": self.window, "align": "bottom_right"}
            choice: dict[str, Any] = {"config": config, "backend": backend, "layout": "bshd"}
            scale = self.layer.impl.scale
            pattern = predict(own[None], k[None], None, True, scale=scale, **masks, **choice)
            found.append((len(own), pattern.density))
        return found

    def check_layout(self, cache: torch.Tensor) -> None:
        """Have vLLM write one token to a new cache, and read it back."""
        layer, device = self.layer, cache.device
        heads, channels = self._heads_and_channels()
        signs = (torch.arange(heads * channels, device=device) ** 2 % 251 % 2 * 2 - 1).to(
            layer.dtype
        )
        written = signs.view(1, heads, channels).split([layer.head_size, layer.head_size_v], -1)
        scales = layer._k_scale, layer._v_scale
        key, value = (
            (x * scale.reshape(-1, 1)).to(x.dtype) for x, scale in zip(written, scales, strict=True)
        )
        slot = torch.full((1,), cache.shape[2] + 3, device=device)
        layer.impl.do_kv_cache_update(layer, key, value, cache, slot)
        for expected, read in zip(written, self.keys_and_values(cache), strict=True):
            if not torch.equal(read[1, 3].to(layer.dtype).sign(), expected[0]):
                raise NotImplementedError(
                    f"{layer.attn_backend.get_name()} lays its cache out in a way that sparge_rocm "
                    "cannot read; try --attention-backend TRITON_ATTN"
                )
