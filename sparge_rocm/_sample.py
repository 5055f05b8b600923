"""A calibration sample: its dense output and block scores, against which thresholds are tried."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from sparge_rocm import _autocast, _ops
from sparge_rocm._api import attn
from sparge_rocm._call import PV_SKIP_OFF
from sparge_rocm._config import SpargeConfig
from sparge_rocm._request import parse
from sparge_rocm.backends.torch._predict import block_stats, select_blocks

Tensors = Sequence[torch.Tensor]
"""(q, k, v)"""

_ARGUMENTS = (
    "attn_mask",
    "is_causal",
    "scale",
    "enable_gqa",
    "window",
    "align",
    "layout",
    "backend",
)


class Sample:
    """Errors are relative L1 against dense attention, as [Hq] on the sample's device."""

    def __init__(
        self, tensors: Tensors, config: SpargeConfig, arguments: Mapping[str, Any]
    ) -> None:
        q, k, v = tensors = _autocast.cast(*tensors)
        self._tensors, self._arguments = tensors, arguments
        request = parse(q, k, v, config=config, **arguments)
        if request.general_mask is not None:
            raise ValueError(
                f"attn_mask is {request.general_mask.dtype} {tuple(request.general_mask.shape)}, "
                "with which attn runs dense; only key padding, bool [B, 1, 1, Sk], stays sparse"
            )
        if request.call.is_empty:
            raise ValueError(
                f"q is {tuple(q.shape)} and k is {tuple(k.shape)}; neither may be empty"
            )
        self._call = _ops.packed(request.call)
        self.heads = self._call.heads_q
        self.dense = self._attn(
            replace(config, topk=None, cdf=1.0, fill=False, pv_skip="none", quant="none")
        )
        self._size = _sum_per_head(self.dense)
        if not self._size.isfinite().all():
            raise ValueError("its dense attention holds NaN or infinity; check q, k and v")
        with torch.autocast(q.device.type, enabled=False):
            self._stats = block_stats(self._call)

    def select(self, amounts: list[float]) -> torch.Tensor:
        """The blocks, bool [B, Hq, Nq, Nk], that the config's rule keeps at these amounts."""
        call = replace(self._call, options=self._call.options._replace(amount=amounts))
        keep = call.q.new_empty(call.map_shape, dtype=torch.bool)
        select_blocks(call, self._stats, keep)
        return keep

    def errors_over(
        self, keep: torch.Tensor, pv_thresholds: list[float] | None = None
    ) -> torch.Tensor:
        """Attend over `keep`. Unlike `attn` with a pattern, this fills in if the config does."""
        call = self._call
        if pv_thresholds is None:
            options = call.options._replace(pv_skip="none")
        else:
            options = call.options._replace(
                pv_threshold=[min(value, 2 * PV_SKIP_OFF) for value in pv_thresholds]
            )
        tensors = (call.q, call.k, call.v, call.key_mask, keep)
        lists = 2 * _ops.NO_LISTS
        return self._errors(torch.ops.sparge_rocm.attn(*tensors, *lists, False, *options)[0])

    def errors_with(self, config: SpargeConfig) -> torch.Tensor:
        return self._errors(self._attn(config))

    def _attn(self, config: SpargeConfig) -> torch.Tensor:
        out: torch.Tensor = attn(*self._tensors, config=config, **self._arguments)
        return out.transpose(1, 2) if self._arguments.get("layout") == "bshd" else out

    def _errors(self, out: torch.Tensor) -> torch.Tensor:
        difference = out.to(self._size.dtype) - self.dense
        return _sum_per_head(difference) / self._size.clamp(min=torch.finfo(self._size.dtype).tiny)


def read_samples(
    tensors: Iterable[Tensors], config: SpargeConfig, arguments: Mapping[str, Any]
) -> list[Sample]:
    _check_arguments(arguments)
    if not isinstance(tensors, Iterable):
        raise TypeError(f"samples is a {type(tensors).__name__}; pass a list of (q, k, v) tuples")
    samples: list[Sample] = []
    for index, item in enumerate(tensors):
        _check_tensors(index, item)
        try:
            samples.append(Sample(item, config, arguments))
        except (TypeError, ValueError) as error:
            raise type(error)(f"samples[{index}]: {error}") from error
        if samples[-1].heads != samples[0].heads:
            raise ValueError(
                f"samples[{index}] has {samples[-1].heads} query heads but samples[0] has "
                f"{samples[0].heads}; calibrate one layer at a time"
            )
    if not samples:
        raise ValueError("samples is empty; pass at least one (q, k, v) tuple")
    return samples


def _check_arguments(arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        if name in ("topk", "cdf"):
            raise TypeError(
                f"{name}={arguments[name]!r} is what calibrate finds; "
                f"choose that rule with config=SpargeConfig({name}=1)"
            )
        if name not in _ARGUMENTS:
            raise TypeError(
                f"calibrate does not take {name}=; of attn's arguments it takes "
                f"{', '.join(_ARGUMENTS)}"
            )


def _check_tensors(index: int, item: object) -> None:
    if isinstance(item, list | tuple):
        if len(item) == 3 and all(isinstance(x, torch.Tensor) for x in item):
            return
        found = f"({', '.join(type(x).__name__ for x in item)})"
    else:
        found = f"a {type(item).__name__}"
    raise TypeError(
        f"samples[{index}] is {found}; samples must be a list of tensor tuples, [(q, k, v), ...]"
    )


def _sum_per_head(x: torch.Tensor) -> torch.Tensor:
    return x.abs().sum((0, 2, 3), dtype=torch.promote_types(x.dtype, torch.float32))
