"""A calibration sample: its dense output and block scores, against which thresholds are tried."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from sparge_rocm._api.attn import attn
from sparge_rocm._calibration.budget import row_quantiles
from sparge_rocm._core import checks, regrouping
from sparge_rocm._core.config import RULES, SpargeConfig, with_rule
from sparge_rocm._core.options import PV_SKIP_OFF
from sparge_rocm._ops import block
from sparge_rocm._validate import parse
from sparge_rocm.backends.torch.predict import block_stats, select_blocks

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
    """Errors are relative L1 against dense attention, as [1 + quantiles, Hq] on its device.

    The first is that of the whole head, and the others are these quantiles of its rows'.
    """

    def __init__(
        self,
        tensors: Tensors,
        config: SpargeConfig,
        arguments: Mapping[str, Any],
        quantiles: Sequence[float] = (),
    ) -> None:
        q, k, v = tensors = checks.autocast(*tensors)
        self._tensors, self._arguments, self._quantiles = tensors, arguments, quantiles
        request = parse(q, k, v, config=config, **arguments)
        if request.general_mask is not None:
            raise ValueError(
                f"attn_mask is {request.general_mask.dtype} {tuple(request.general_mask.shape)}, "
                "with which attn runs dense; only key padding, bool [B, 1, 1, Sk], stays sparse"
            )
        if request.problem.is_empty:
            raise ValueError(
                f"q is {tuple(q.shape)} and k is {tuple(k.shape)}; neither may be empty"
            )
        problem = block.with_orders(request.problem._replace(bshd=False))
        self._orders = problem.orders
        self._problem = block.forward_problem(
            problem if problem.orders is None else regrouping.regrouped(problem)
        )
        self.heads = self._problem.heads_q
        exact = with_rule(config, "cdf", 1.0)
        self.dense = self._attn(
            replace(exact, fill=False, regroup=False, pv_skip="none", quant="none")
        )
        self._size = _sum_per_head(self.dense)
        if not self._size.isfinite().all():
            raise ValueError("its dense attention holds NaN or infinity; check q, k and v")
        with torch.autocast(q.device.type, enabled=False):
            self._stats = block_stats(self._problem)

    def select(self, thresholds: list[float]) -> torch.Tensor:
        """The block mask that the config's rule gives at these thresholds."""
        options = self._problem.options._replace(threshold=tuple(thresholds))
        problem = self._problem._replace(options=options)
        block_mask = problem.q.new_empty(problem.map_shape, dtype=torch.bool)
        select_blocks(problem, self._stats, block_mask)
        return block_mask

    def errors_over(
        self, block_mask: torch.Tensor, pv_thresholds: list[float] | None = None
    ) -> torch.Tensor:
        """It fills in if the config does."""
        problem = self._problem
        if pv_thresholds is None:
            options = problem.options._replace(pv_skip="none")
        else:
            options = problem.options._replace(
                pv_threshold=tuple(min(value, 2 * PV_SKIP_OFF) for value in pv_thresholds)
            )
        out, _ = block.attn(problem._replace(block_mask=block_mask, options=options))
        return self._errors(regrouping.put_back(out, self._orders.q) if self._orders else out)

    def errors_with(self, config: SpargeConfig) -> torch.Tensor:
        return self._errors(self._attn(config))

    def rows_with(self, config: SpargeConfig, quantiles: Sequence[float]) -> torch.Tensor:
        return row_quantiles(self._attn(config), self.dense, quantiles)

    def _attn(self, config: SpargeConfig) -> torch.Tensor:
        out: torch.Tensor = attn(*self._tensors, config=config, **self._arguments)
        return out.transpose(1, 2) if self._arguments.get("layout") == "bshd" else out

    def _errors(self, out: torch.Tensor) -> torch.Tensor:
        whole = self._head_errors(out)[None]
        if not self._quantiles:
            return whole
        return torch.cat([whole, row_quantiles(out, self.dense, self._quantiles)])

    def _head_errors(self, out: torch.Tensor) -> torch.Tensor:
        difference = out.to(self._size.dtype) - self.dense
        return _sum_per_head(difference) / self._size.clamp(min=torch.finfo(self._size.dtype).tiny)


def read_samples(
    tensors: Iterable[Tensors],
    config: SpargeConfig,
    arguments: Mapping[str, Any],
    quantiles: Sequence[float],
) -> list[Sample]:
    _check_arguments(arguments)
    if not isinstance(tensors, Iterable):
        raise TypeError(f"samples is a {type(tensors).__name__}; pass a list of (q, k, v) tuples")
    samples: list[Sample] = []
    for index, item in enumerate(tensors):
        _check_tensors(index, item)
        try:
            samples.append(Sample(item, config, arguments, quantiles))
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
        if name in RULES:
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
