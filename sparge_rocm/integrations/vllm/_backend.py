"""A back end of vLLM's, with its long prefills taken out of each batch."""

import functools
import json
import statistics
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from vllm.config import CUDAGraphMode, get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerBase

from sparge_rocm._core.break_even import BreakEven
from sparge_rocm._core.util import warn_once
from sparge_rocm.integrations.vllm import _batch
from sparge_rocm.integrations.vllm._engine import CACHES, FP8_CACHES
from sparge_rocm.integrations.vllm._paged import PagedLayer
from sparge_rocm.integrations.vllm._prefill import (
    Limits,
    SparsePrefill,
    break_even_of,
    is_capturing,
    too_short,
)
from sparge_rocm.integrations.vllm._settings import KEY, Settings, for_rank, layer_number

logger = init_logger("vllm.sparge_rocm")  # only vLLM's own loggers show what is not a warning

_WIDEST_HEAD = 256

Runs = list[tuple[_batch.Run, Any]]
"""With the stock metadata of each short run."""


@functools.cache
def with_sparse_prefill(stock: Any) -> Any:
    """It keeps the stock name, cache and kernels, since vLLM and its models act on those."""

    def derived(*bases: type, **members: Any) -> type:
        return type(f"Sparge{bases[-1].__name__}", bases, {"__module__": __name__, **members})

    impl: Any = derived(SparseImpl, stock.get_impl_cls())
    builder: Any = derived(SparseBuilder, stock.get_builder_cls())
    impl.sparse_backend = builder.sparse_backend = derived(
        stock,
        get_impl_cls=staticmethod(lambda: impl),
        get_builder_cls=staticmethod(lambda: builder),
    )
    WorkerBase.sparge_rocm_report = lambda worker: report(worker.vllm_config)
    return impl.sparse_backend


class SparseImpl:
    """A mixin for an AttentionImpl."""

    sparse_backend: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.supports_quant_query_input = False  # queries stay in 16 bits beside an fp8 cache
        self.vllm_config = get_current_vllm_config()
        # Whatever tags the model that is being built has imported this.
        tag = getattr(sys.modules.get("vllm.compilation.backends"), "model_tag", "")
        self._drafts = tag.endswith(("_head", "draft_model"))
        self._is_bound = False
        self._logs = False
        self.prefill: SparsePrefill | None = None

    def bind(self, layer: Any) -> SparsePrefill | None:
        """vLLM does not tell an implementation its layer until the model is loaded."""
        if not self._is_bound:
            self.prefill = self._prefill_of(layer)
            self._is_bound = True
        return self.prefill

    def _prefill_of(self, layer: Any) -> SparsePrefill | None:
        settings = _parsed(json.dumps(self.vllm_config.additional_config[KEY]))
        if self._drafts or getattr(layer, "attn_backend", None) is not self.sparse_backend:
            warn_once("draft models, and layers with their own back end, stay on vLLM's kernel")
            return None
        if (config := settings.config_for(layer.layer_name)) is None:
            return None
        ranks = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        try:
            config = for_rank(config, layer.num_heads, *ranks)
        except ValueError as error:
            raise ValueError(f"sparge_rocm: in the config of {layer.layer_name}, {error}") from None
        paged, limits = paged_layer(layer), Limits.of(self.vllm_config)
        break_even = break_even_of(paged, config)
        if cause := self.obstacle(layer) or too_short(break_even, limits, layer.sliding_window):
            warn_once(f"attention with {cause} stays on vLLM's kernel")
            return None
        choices = {"backend": settings.backend, "report": settings.report}
        return SparsePrefill(paged, config, break_even, limits, **choices)

    def obstacle(self, layer: Any) -> str | None:
        if layer.impl.alibi_slopes is not None:
            return "ALiBi"
        if getattr(self, "chunk_lookback", -1) > -1:
            return "chunk_lookback"
        stored = layer.kv_cache_dtype
        if stored not in CACHES or (
            stored not in FP8_CACHES and layer.kv_cache_torch_dtype != layer.dtype
        ):
            return f"a {stored} cache for {layer.dtype} queries"
        if current_platform.is_cpu():
            return super().obstacle(layer)  # type: ignore[misc]
        if layer.dtype == torch.float32:
            return "float32 on a GPU"
        return f"head_size={layer.head_size}" if layer.head_size > _WIDEST_HEAD else None

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
        **more: Any,
    ) -> Any:
        stock = super().forward  # type: ignore[misc]
        prefill, runs = self.bind(layer), None
        if prefill is not None and (
            output_scale is not None or not query.dtype == output.dtype == layer.dtype
        ):
            warn_once(
                "attention with a quantised query or output, as under fuse_attn_quant, stays on "
                "vLLM's kernel"
            )
        elif prefill is not None:
            prefill.rehearse(query, kv_cache, output)
            runs = getattr(attn_metadata, "sparge_runs", {}).get(prefill.break_even)
        if prefill is None or not runs or is_capturing(query):
            scales = output_scale, output_block_scale
            return stock(layer, query, key, value, kv_cache, attn_metadata, output, *scales, **more)
        for (is_long, tokens, batch), metadata in runs:
            if is_long:
                prefill.attend(query[tokens], kv_cache, batch, output[tokens])
            else:
                new = (None if x is None else x[tokens] for x in (key, value))
                stock(layer, query[tokens], *new, kv_cache, metadata, output[tokens])
        if self._logs:
            _log_progress(self.vllm_config, prefill)
        return output


class SparseBuilder:
    """A mixin for an AttentionMetadataBuilder."""

    sparse_backend: Any
    supports_update_block_table = False  # each run has a copy of its rows

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: Any,
        device: torch.device,
        **more: Any,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, **more)  # type: ignore[call-arg]
        layers = vllm_config.compilation_config.static_forward_context
        prefills = {name: _bind(layers[name]) for name in layer_names}
        sparse = {name: prefill for name, prefill in prefills.items() if prefill is not None}
        # A builder that vLLM derives from this one rewrites the batch.
        rewrites = type(self) is not self.sparse_backend.get_builder_cls()
        self._break_evens = set() if rewrites else {x.break_even for x in sparse.values()}
        if not self._break_evens:
            return
        if getattr(self, "reorder_batch_threshold", None) is None:
            self.reorder_batch_threshold = 1  # decodes come first, and so make one run
        for prefill in sparse.values():  # a CPU engine may have skipped its profiling run
            prefill.rehearse_unless_done()
        graphs, least = vllm_config.compilation_config, min(x.queries for x in self._break_evens)
        if (
            graphs.cudagraph_mode == CUDAGraphMode.FULL
            and graphs.max_cudagraph_capture_size >= least
        ):
            warn_once(
                "under cudagraph_mode=FULL, a long prefill that fits a graph may stay on vLLM's "
                "kernel; use FULL_AND_PIECEWISE"
            )
        layers[list(sparse)[-1]].impl._logs = True
        _log_start(sparse.values())

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, *more: Any, **options: Any
    ) -> Any:
        """The stock metadata, for the layers that stay dense, with the runs added."""
        stock = super().build  # type: ignore[misc]
        batch = common_attn_metadata
        metadata = stock(common_prefix_len, batch, *more, **options)
        runs: dict[BreakEven, Runs] = {}
        for break_even in self._break_evens:
            if not break_even.is_reached(batch.max_query_len, batch.max_seq_len):
                continue
            if cause := _batch.obstacle(batch):
                warn_once(f"a batch with {cause} stays on vLLM's kernel")
                continue
            runs[break_even] = [
                (run, None if run.is_long else stock(0, run.batch))
                for run in _batch.split(batch, break_even)
            ]
        metadata.sparge_runs = runs
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        """A graph is replayed for other batches, so it holds only vLLM's kernel."""
        metadata = super().build_for_cudagraph_capture(common_attn_metadata)  # type: ignore[misc]
        metadata.sparge_runs = {}
        return metadata


def paged_layer(layer: Any) -> PagedLayer:
    is_fp8 = layer.kv_cache_dtype in FP8_CACHES
    return PagedLayer(layer, current_platform.fp8_dtype() if is_fp8 else None)


def _bind(layer: Any) -> SparsePrefill | None:
    impl = getattr(layer, "impl", None)
    return impl.bind(layer) if isinstance(impl, SparseImpl) else None


@functools.lru_cache(maxsize=1)
def _parsed(option: str) -> Settings:
    return Settings(json.loads(option))


def report(config: Any) -> dict[str, dict[str, float | None]]:
    """For each of this worker's sparse layers, the prompt tokens that it ran and their density."""
    found = {}
    for path, layer in config.compilation_config.static_forward_context.items():
        if (prefill := _bind(layer)) is not None:
            number = layer_number(path)
            name = path if number is None else str(number)
            found[name] = {"tokens": prefill.tokens, "density": prefill.density}
    return found


def _log_start(prefills: Iterable[SparsePrefill]) -> None:
    for (queries, keys, work), layers in Counter(x.break_even for x in prefills).items():
        product = f", if queries x keys is at least {work}" if work else ""
        logger.info_once(
            f"sparge_rocm: {layers} layers go sparse from {queries} queries "
            f"and {max(keys, queries)} keys{product}"
        )


def _log_progress(config: Any, prefill: SparsePrefill) -> None:
    if prefill.density is None:
        logger.info_once("sparge_rocm: the first long prefill has run sparse")
        return
    densities = [x["density"] for x in report(config).values() if x["density"] is not None]
    logger.info(
        "sparge_rocm: %d prompt tokens have run sparse, and kept %.1f%% of their blocks",
        prefill.tokens,
        100 * statistics.fmean(densities),
    )
