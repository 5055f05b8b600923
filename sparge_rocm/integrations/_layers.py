"""What all integrations share: which config a layer gets, and how one of its calls runs."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from sparge_rocm._api.attn import attn, prepare, used_pattern
from sparge_rocm._api.sinks import add_sinks
from sparge_rocm._calibration.budget import ROW_QUANTILE, Budget
from sparge_rocm._calibration.config_file import FilePath, load_configs
from sparge_rocm._core import checks
from sparge_rocm._core.checks import BACKENDS, Threshold
from sparge_rocm._core.config import Span, SpargeConfig
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm.integrations._log import Log, Masks, Tensors

if TYPE_CHECKING:
    from sparge_rocm.integrations._reuse import Reuse

KEEP_ALL = SpargeConfig(topk=1.0, predictor="mean", fill=False)


class Layer(NamedTuple):
    name: str
    config: SpargeConfig | None  # None stays dense
    backend: str
    log: Log | None
    text: Span | tuple[Span, ...] | None = None  # this call's text tokens, which stay dense
    reuse: "Reuse | None" = None

    def dense(self) -> "Layer":
        return self._replace(config=None)

    def full_config(self) -> SpargeConfig | None:
        if self.config is None or not self.text:
            return self.config
        spans: Any = self.text if isinstance(self.text[0], tuple) else (self.text,)
        return replace(self.config, dense_tokens=(*self.config.dense_tokens, *spans))

    def pattern(self, *operands: torch.Tensor, **options: Any) -> BlockPattern:
        """The blocks that `attn` with these arguments keeps in this layer."""
        return (used_pattern if self.reuse is None else self.reuse.pattern)(*operands, **options)

    def ran_dense(self) -> None:
        if self.log is not None:
            self.log.count(self.name, 1.0)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        *,
        tokens_first: bool,
        sinks: torch.Tensor | None = None,
        **masks: Any,
    ) -> torch.Tensor:
        """`attn` on [B, H, S, D] views. `tokens_first` lays the output out as [B, S, H, D].

        `sinks` holds a logit for each head that joins the softmax without a value.
        """
        config = self._observed(q, k, v, masks)
        if config is None and sinks is None and _suits_sdpa(q, k, masks):
            return torch.ops.aten.scaled_dot_product_attention.default(
                q,
                k,
                v,
                masks["attn_mask"],
                is_causal=masks["is_causal"],
                scale=masks["scale"],
                enable_gqa=bool(q.shape[1] != k.shape[1]),
            )
        out, lse = self.run(q, k, v, config, masks, tokens_first, return_lse=sinks is not None)
        if sinks is None or lse is None:
            return out
        return add_sinks(out, lse, sinks[None, None, :, None])[0]

    def sparse_config(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, masks: Masks
    ) -> SpargeConfig | None:
        """Note a call, and give the config to `run` it with. None leaves it to dense attention."""
        if (config := self._observed(q, k, v, masks)) is None:
            return None
        request = prepare(q, k, v, config=config, backend=self.backend, **masks)
        return None if request.by_sdpa or request.too_short else config

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        config: SpargeConfig | None,
        masks: Masks,
        tokens_first: bool = False,
        return_lse: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """(out, lse) from our kernels, for a call that has been noted. No config keeps all."""
        options = {"config": config or KEEP_ALL, "backend": self.backend, **masks}
        if tokens_first:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            options["layout"] = "bshd"
        attend: Any = attn if self.reuse is None else self.reuse.attn
        if return_lse:
            out, lse = attend(q, k, v, return_lse=True, **options)
        else:
            out, lse = attend(q, k, v, **options), None
        return out.transpose(1, 2) if tokens_first else out, lse

    def _observed(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, masks: Masks
    ) -> SpargeConfig | None:
        return self.full_config() if self.log is None else self.log.observe(self, q, k, v, masks)


class Layers:
    """The settings of a model's attention layers, and what has been seen of them.

    Every integration takes these keyword arguments, and returns this object.

    Args:
        topk: As in `attn`. It replaces the rule of `config`, and not those of `configs`.
        cdf: Likewise.
        config: For the layers that `configs` does not name.
        configs: {layer: SpargeConfig}, or the path of a file that `save_configs` wrote.
        dense_layers: These layers stay dense.
        backend: As in `attn`.
        report: Fill `densities`. Each call then predicts twice, and waits for the device.
        record: Fill `samples`, and run dense so that they are exact. True keeps every call of a
            layer; a collection such as range(0, 100, 20) keeps the calls with those numbers.
    """

    def __init__(
        self,
        *,
        topk: Threshold | None = None,
        cdf: Threshold | None = None,
        config: SpargeConfig | None = None,
        configs: Mapping[str, SpargeConfig] | Mapping[int, SpargeConfig] | FilePath | None = None,
        dense_layers: Iterable[str | int] = (),
        backend: str = "auto",
        report: bool = False,
        record: bool | Collection[int] = False,
    ) -> None:
        self._default = SpargeConfig() if config is None else _config("config", config)
        if topk is not None or cdf is not None:
            self._default = replace(self._default, topk=topk, cdf=cdf, fidelity=None)
        self._named = _named(configs, dense_layers)
        checks.choice("backend", backend, BACKENDS)
        self._backend = backend
        checks.flag("report", report)
        self._log = Log(report, record) if report or record is not False else None

    @property
    def densities(self) -> dict[str, float]:
        """{layer: kept blocks over visible blocks}, as the mean of its calls. Dense ones are 1."""
        if self._log is None or not self._log.reports:
            raise ValueError("densities were not measured; pass report=True")
        return self._log.densities()

    @property
    def samples(self) -> dict[str, list[Tensors]]:
        """{layer: [(q, k, v), ...]} as [B, H, S, D] on the CPU, which `calibrate` takes."""
        recorded = self._recording().samples
        return {name: [x.tensors for x in samples] for name, samples in recorded.items()}

    def calibrate(
        self, *, max_l1: float, max_row_l1: float | None = None, row_quantile: float = ROW_QUANTILE
    ) -> dict[str, SpargeConfig]:
        """`sparge_rocm.calibrate` for each recorded layer, with its own masks and device."""
        return self._recording().calibrate(Budget.checked(max_l1, max_row_l1, row_quantile))

    def save_samples(self, folder: FilePath) -> None:
        """Write a folder for each layer, to be read by `sparge-rocm calibrate --qkv FOLDER/*`."""
        self._recording().save(folder)

    def _recording(self) -> Log:
        if self._log is None or not self._log.samples:
            raise ValueError(
                "nothing was recorded; pass record=True, then run the model. Layers and calls "
                "that stay dense are left out."
            )
        return self._log

    def _layer(self, name: str, number: int | None = None) -> Layer:
        """A layer takes the config of its number, or else of the longest path that holds it."""
        config: SpargeConfig | None = self._default
        for key in _keys(name, number):
            if key in self._named:
                config = self._named[key]
                if config is None:
                    break
        # Layers that differ in nothing share one compiled graph.
        return Layer("" if self._log is None else name, config, self._backend, self._log)

    def _unknown(self, names: Iterable[str], numbers: int = 0) -> list[str]:
        """The keys of `configs` and `dense_layers` that reach none of these layers."""
        known = {key for name in names for key in _keys(name, None)} | set(map(str, range(numbers)))
        return [key for key in self._named if key not in known]

    def _require(self, names: Collection[str], numbers: int = 0) -> None:
        if unknown := self._unknown(names, numbers):
            numbered = f", or 0 to {numbers - 1} by number" if numbers else ""
            raise ValueError(
                f"configs or dense_layers name {_some(unknown)}, which the model does not have; "
                f"its layers are {_some(list(names))}{numbered}"
            )


def _keys(name: str, number: int | None) -> list[str]:
    """All that may stand for a layer, from the widest to the most exact."""
    path, _, call = name.partition(":")
    parts = path.split(".")
    paths = [".".join(parts[:count]) for count in range(1, len(parts))]
    return [*paths, *([] if number is None else [str(number)]), path, f"{path}:{call or 0}"]


def _some(names: list[str]) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown if len(shown) <= 6 else [*shown[:3], "...", *shown[-2:]]) or "none"


def _named(configs: object, dense_layers: object) -> dict[str, SpargeConfig | None]:
    if isinstance(configs, str | os.PathLike):
        configs = load_configs(configs)
    if not isinstance(configs, Mapping | None):
        raise TypeError(
            f"configs is a {type(configs).__name__}; it must be {{layer: SpargeConfig}} or the "
            "path of a config file. Pass one config for all layers as config=."
        )
    if isinstance(dense_layers, str) or not isinstance(dense_layers, Iterable):
        raise TypeError(f"dense_layers={dense_layers!r} must be a list of layers, such as [0, 1]")
    named: dict[str, SpargeConfig | None] = {
        _key("configs", key): _config(f"configs[{key!r}]", config)
        for key, config in (configs or {}).items()
    }
    return named | {_key("dense_layers", key): None for key in dense_layers}


def _key(argument: str, key: object) -> str:
    if not isinstance(key, str) and not checks.is_integer(key):
        raise TypeError(f"{argument} holds {key!r}; a layer is given by its name or its number")
    return str(key)


def _config(argument: str, config: object) -> SpargeConfig:
    if not isinstance(config, SpargeConfig):
        raise TypeError(f"{argument} must be a SpargeConfig, not {type(config).__name__}")
    return config


def _suits_sdpa(q: torch.Tensor, k: torch.Tensor, masks: Mapping[str, Any]) -> bool:
    """Whether SDPA takes these masks as they are, without building an Sq x Sk one."""
    if masks.get("window") is not None:
        return False
    top_left = masks.get("align") != "bottom_right" or q.shape[2] == k.shape[2]
    return not masks["is_causal"] or (top_left and masks["attn_mask"] is None)
