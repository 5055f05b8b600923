"""SpargeAttn's tuning module, on `calibrate`'s search."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from sparge_rocm._calibration import search
from sparge_rocm._calibration.budget import Budget
from sparge_rocm._calibration.sample import Sample
from sparge_rocm._core import checks
from sparge_rocm._core.causal_bias import is_causal_bias
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm.compat import _translate
from sparge_rocm.compat._translate import PV_OFF, Result

FIELDS = {
    "is_sparse": torch.bool,
    "cdfthreshd": torch.float32,
    "simthreshd1": torch.float32,
    "simthreshd2": torch.float32,  # SpargeAttn saves it and never reads it
    "pvthreshd": torch.float32,
}

_UNTUNED_PV = 20.0
_WORTHWHILE_SPARSITY = 0.1


class _RmseSample(Sample):
    def _head_errors(self, out: torch.Tensor) -> torch.Tensor:
        return (out.float() - self.dense).square().mean((0, 2, 3)).sqrt()


class _CosineSample(Sample):
    """Errors are distances between unit vectors, which are on the scale of relative errors."""

    def _head_errors(self, out: torch.Tensor) -> torch.Tensor:
        ours, dense = (
            torch.nn.functional.normalize(x.float().transpose(0, 1).flatten(1))
            for x in (out, self.dense)
        )
        return (ours - dense).norm(dim=1)


_SAMPLES = {"l1": Sample, "cosine": _CosineSample, "rmse": _RmseSample}


class SparseAttentionMeansim(torch.nn.Module):
    """One layer's attention, with per-head thresholds that are tuned or loaded.

    The thresholds are in the state dict. They stay in fp32 on the CPU wherever the model goes, so
    `model.to(torch.bfloat16)` does not round them and reading them never waits for a GPU.

    Args:
        sim_rule: What limits block selection: the budget `l1`, `cos_sim` ("cosine") or `rmse`.
        pv_l1: The limit on relative L1 with PV-skip as well.
        rearrange_kwargs: Has no effect in SpargeAttn, and must be empty.
        tune_pv: Tune `pvthreshd`, rather than leave it at 20.
    """

    is_sparse: torch.Tensor | None = None
    cdfthreshd: torch.Tensor | None = None
    simthreshd1: torch.Tensor | None = None
    simthreshd2: torch.Tensor | None = None
    pvthreshd: torch.Tensor | None = None

    def __init__(
        self,
        sim_rule: str = "l1",
        l1: float = 0.07,
        pv_l1: float = 0.08,
        cos_sim: float = 0.98,
        rmse: float = 0.07,
        rearrange_kwargs: Mapping[str, Any] = {},
        tune_pv: bool = True,
    ) -> None:
        super().__init__()
        checks.choice("sim_rule", sim_rule, tuple(_SAMPLES))
        checks.flag("tune_pv", tune_pv)
        if rearrange_kwargs:
            raise NotImplementedError(
                f"rearrange_kwargs={rearrange_kwargs!r} has no effect in SpargeAttn; leave it out, "
                "and reorder tokens with sparge_rocm.TokenOrder"
            )
        self.sim_rule, self.tune_pv = sim_rule, tune_pv
        self.l1, self.pv_l1 = checks.number("l1", l1, 0.0), checks.number("pv_l1", pv_l1)
        if self.pv_l1 <= self.l1:
            raise ValueError(f"pv_l1={pv_l1!r} includes the error of l1={l1!r}, and must exceed it")
        self.cos_sim = checks.number("cos_sim", cos_sim, -1.0, 1.0)
        self.rmse = checks.number("rmse", rmse, 0.0)
        self.tuning_sparsity: torch.Tensor | None = None
        self.num_data_passed = 0

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        tensor_layout: str = "HND",
        tune_mode: bool = False,
        smooth_k: bool = True,
        return_sparsity: bool = False,
    ) -> Result:
        """Sparse attention in q's dtype.

        With `tune_mode`, or TUNE_MODE set in the environment, it raises the thresholds until this
        input meets the budgets too, and returns dense attention.
        """
        checks.flag("tune_mode", tune_mode)
        tensors, layout = _translate.operands(q, k, v), _translate.layout(tensor_layout)
        arguments = {"attn_mask": mask, "is_causal": is_causal, "scale": scale, "layout": layout}
        is_causal = is_causal_bias(mask) or is_causal
        if tune_mode or os.environ.get("TUNE_MODE"):
            base = _config(-1.0, 1.0, PV_OFF, smooth_k, is_causal)
            self._tune(tensors, base, arguments)
            config = base
        else:
            config = replace(self.to_config(is_causal), smooth_k=smooth_k)
        return _translate.attend(tensors, 0.0, q.dtype, return_sparsity, config=config, **arguments)

    def to_config(self, is_causal: bool = False) -> SpargeConfig:
        """What `forward` passes to `attn`, for use with `save_configs` and the integrations."""
        if self.cdfthreshd is None:
            raise ValueError(
                "this SparseAttentionMeansim has no thresholds; call it with tune_mode=True first, "
                "or use load_sparse_attention_state_dict"
            )
        state = self._state()
        sparse = state["is_sparse"]
        cdf, pv = state["cdfthreshd"].where(sparse, 1.0), state["pvthreshd"].where(sparse, PV_OFF)
        return _config(state["simthreshd1"].where(sparse, -1.0), cdf, pv, True, is_causal)

    @torch.no_grad()
    def _tune(
        self, tensors: tuple[torch.Tensor, ...], base: SpargeConfig, arguments: Mapping[str, Any]
    ) -> None:
        base = replace(base, pv_threshold=math.inf)
        budgets = {"l1": self.l1, "cosine": math.sqrt(2 - 2 * self.cos_sim), "rmse": self.rmse}
        sample = _SAMPLES[self.sim_rule](tensors, base, arguments)
        before = self._state() or _blank(sample.heads)
        if len(before["is_sparse"]) != sample.heads:
            raise ValueError(
                f"q has {sample.heads} heads but the thresholds are for "
                f"{len(before['is_sparse'])}; use one SparseAttentionMeansim for each layer"
            )
        found = search.fit_samples([sample], base, "cdf", Budget(budgets[self.sim_rule])).config
        cdf = before["cdfthreshd"].maximum(before["cdfthreshd"].new_tensor(found.cdf))
        pv = torch.full_like(cdf, _UNTUNED_PV)
        if self.tune_pv:
            skipping = Sample(tensors, replace(base, pv_skip="block"), arguments)
            pv = cdf.new_tensor(search.fit_pv_thresholds(skipping, cdf.tolist(), self.pv_l1))

        kept, visible = (
            sample.select(amounts).sum((0, 2, 3)).cpu() for amounts in (cdf.tolist(), [1.0])
        )
        self.num_data_passed += 1
        sparsity = 1 - kept.float() / visible.clamp(min=1)
        if self.tuning_sparsity is not None:
            sparsity = self.tuning_sparsity.lerp(sparsity, 1 / self.num_data_passed)
        self.tuning_sparsity = sparsity
        self.is_sparse = sparse = before["is_sparse"] & (sparsity > _WORTHWHILE_SPARSITY)
        self.cdfthreshd = cdf.where(sparse, 1.0)
        self.simthreshd1 = before["simthreshd1"].where(sparse, 1.0)
        self.simthreshd2 = before["simthreshd2"]
        self.pvthreshd = before["pvthreshd"].maximum(pv).clamp(max=PV_OFF)

    def _state(self) -> dict[str, torch.Tensor]:
        return {name: x for name in FIELDS if (x := getattr(self, name)) is not None}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: x for name, x in self._state().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = read_fields(state_dict, prefix)
        if not state:
            missing_keys += [prefix + name for name in self._state()]
        unexpected_keys += [
            key for key in state_dict if key.startswith(prefix) and key[len(prefix) :] not in FIELDS
        ]
        vars(self).update(state)


def read_fields(saved: Mapping[str, Any], prefix: str) -> dict[str, torch.Tensor]:
    """Checked copies of the fields under exactly this prefix: all of them, or none."""
    found = {name: saved[prefix + name] for name in FIELDS if prefix + name in saved}
    if not found:
        return {}
    if missing := [prefix + name for name in FIELDS if name not in found]:
        raise ValueError(f"the state dict lacks {', '.join(missing)}; a layer needs all its fields")
    for name, x in found.items():
        checks.tensor(prefix + name, x)
        if x.dim() != 1 or x.shape != found["is_sparse"].shape:
            raise ValueError(
                f"{prefix}{name} has shape {tuple(x.shape)} and is_sparse has "
                f"{tuple(found['is_sparse'].shape)}; each field must have one value per head"
            )
    state = {name: x.detach().to("cpu", FIELDS[name], copy=True) for name, x in found.items()}
    try:
        _config(state["simthreshd1"], state["cdfthreshd"], state["pvthreshd"], True, False)
    except ValueError as error:
        raise ValueError(f"{prefix}{error}") from None
    return state


def _config(
    similarity: checks.Threshold,
    cdf: checks.Threshold,
    pv: checks.Threshold,
    smooth_k: bool,
    is_causal: bool,
) -> SpargeConfig:
    return _translate.config(
        similarity, cdf, None, pv, smooth_k=smooth_k, attention_sink=True, is_causal=is_causal
    )


def _blank(heads: int) -> dict[str, torch.Tensor]:
    """Thresholds that any sample raises. The similarity test stays off."""
    values = {"is_sparse": True, "simthreshd1": -1.0}
    return {
        name: torch.full((heads,), values.get(name, 0.0), dtype=dtype, device="cpu")
        for name, dtype in FIELDS.items()
    }
