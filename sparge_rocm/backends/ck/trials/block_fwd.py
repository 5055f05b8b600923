"""The trial of prediction and of the forward pass over whole blocks."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from sparge_rocm import reference
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.options import EXACT_ROWS, PV_SKIP_OFF, rounds_up
from sparge_rocm._core.problem import BlockProblem, Orders, Stages
from sparge_rocm._core.regrouping import within_blocks
from sparge_rocm._core.util import cdiv, relative_l1
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._validate import parse
from sparge_rocm.backends.ck.launch import Launches
from sparge_rocm.backends.ck.limits import DTYPES
from sparge_rocm.backends.ck.placement import orders_rows
from sparge_rocm.backends.ck.prediction import tilts
from sparge_rocm.backends.ck.trials import Outcome, Size, judge, poisoned_workspace
from sparge_rocm.codegen import _attention, _prediction
from sparge_rocm.codegen._attention import AttentionSpec
from sparge_rocm.codegen._prediction import TILES, value_dim
from sparge_rocm.codegen._spec import KernelSpec

NEAR_TIE = 1e-3
MAX_LSE_ERROR = {"none": 1e-3, "int8": 0.05, "int8_fp8": 0.05}
_MAX_RELATIVE_L1 = {"int8": 0.035, "int8_fp8": 0.05}

# In 16 bits, a skipped tile weighs enough to be missed. In 8 bits it must not, since quantising can
# tip a close vote either way.
_PV_THRESHOLD = {"none": 2.0, "int8": 8.0, "int8_fp8": 8.0}
_FAINT_KEYS = slice(512, 640)  # a block that most rows weigh far less than that threshold allows
_FAINT_MARGIN = 6.0  # log2 units
_DIVERSE_KEYS = slice(128, 256)  # a block that fails the similarity test
_PADDED_KEYS = slice(20, 70)


@dataclass(frozen=True)
class BlockTrial:
    """The choices that decide which instances a call runs, and which paths within them."""

    dtype: torch.dtype
    head_dim: int
    block_m: int = 128
    pipeline: str = "vsa"
    pv_skip: str = "none"
    quant: str = "none"
    remaps: bool = False  # every other head never skips
    windowed: bool = False
    padded: bool = False
    rule: str = "topk"  # or "cdf" or "fidelity", or "pattern" for a given one
    predictor: str = "mean"
    round_up: bool = False
    fill: bool = False
    clustered: bool = False  # as after regrouping, though the tokens keep their order
    tests_similarity: bool = False
    smooth_k: bool = True
    attends: bool = True
    mfma16: bool = False
    ordered: bool = False  # the rows are sorted by length, though they are too few to gain by it
    size: Size = "small"

    @classmethod
    def like(cls, problem: BlockProblem, mfma16: bool = False) -> "BlockTrial":
        """The trial that runs exactly the call's instances."""
        options, stages = problem.options, Stages.of(problem)
        skips = {threshold < PV_SKIP_OFF for threshold in options.pv_threshold}
        pv_skip = options.pv_skip if True in skips else "none"
        return cls(
            dtype=problem.q.dtype,
            head_dim=problem.head_dim,
            block_m=options.block_m,
            pipeline=options.pipeline,
            pv_skip=pv_skip,
            quant=options.quant,
            remaps=pv_skip != "none" and False in skips,
            windowed=problem.masked and not tilts(problem, stages),
            padded=problem.key_mask is not None,
            rule=options.rule if stages.selects else "pattern",
            predictor="probe" if stages.probes else "mean",
            round_up=stages.selects and options.round_up,
            fill=stages.fills,
            clustered=stages.spreads,
            tests_similarity=stages.tests_similarity,
            smooth_k=options.smooth_k,
            attends=problem.v is not None,
            mfma16=mfma16,
            ordered=orders_rows(problem),
        )

    @property
    def block_n(self) -> int:
        return TILES[self.block_m]

    def specs(self) -> list[KernelSpec]:
        problem = self._problem(self._arguments(), torch.device("cpu"))
        return Launches(problem, self.ordered, self.mfma16).specs

    def run(self, device: torch.device) -> Outcome:
        arguments = self._arguments()
        problem = self._problem(arguments, device)
        launches = Launches(problem, self.ordered, self.mfma16)
        workspace = poisoned_workspace(launches.workspace_bytes, device)
        out = problem.q.new_full((*problem.q.shape[:3], value_dim(self.head_dim)), math.nan)
        lse = problem.q.new_full(problem.q.shape[:3], math.nan, dtype=torch.float32)
        block_mask = problem.q.new_empty(problem.map_shape, dtype=torch.bool)
        launches.run(problem, (out, lse) if self.attends else (block_mask,), workspace)

        kept = launches.kept_blocks(problem, workspace).cpu()
        if wrong := self._count_wrong_blocks(kept, arguments):
            return Outcome(math.inf, f"{wrong} of the map's {kept.numel()} blocks are wrong")
        if not self.attends:
            return Outcome(0.0, None)
        chosen = BlockPattern(
            kept, (self.block_m, self.block_n), None, _orders=self._orders(arguments)
        )
        return self._compare(out.cpu(), lse.cpu(), {**arguments, "pattern": None, "chosen": chosen})

    @property
    def _drops_many(self) -> bool:
        """Short rows would all be rounded up, or leave nothing to fill in."""
        return self.round_up or self.fill

    def _orders(self, arguments: dict[str, Any]) -> Orders | None:
        shapes = [arguments[name].shape[:3] for name in "qk"]
        orders = (torch.arange(x[2], device="cpu").expand(x) for x in shapes)
        return Orders(*orders) if self.clustered else None

    def _count_wrong_blocks(self, kept: torch.Tensor, arguments: dict[str, Any]) -> int:
        def expected(**changes: Any) -> torch.Tensor:
            without_v = {name: value for name, value in arguments.items() if name != "v"}
            return reference.predict(
                **without_v | changes, orders=self._orders(arguments)
            ).to_mask()

        surely, possibly = expected(margin=-NEAR_TIE), expected(margin=NEAR_TIE)
        if self.round_up:
            visible = expected(topk=1.0)
            for mask in (surely, possibly):
                mask |= visible & rounds_up(mask.sum(-1), visible.sum(-1))[..., None]
        return int(((surely & ~kept) | (kept & ~possibly)).sum())

    def _compare(self, out: torch.Tensor, lse: torch.Tensor, arguments: dict[str, Any]) -> Outcome:
        expected, expected_lse = reference.attn(**arguments)
        if self.quant == "none":
            measure, error = "error", float((out - expected).abs().max())
            limit = reference.tolerance(**arguments)
        else:
            measure, error = "relative L1 error", relative_l1(out, expected)
            limit = _MAX_RELATIVE_L1[self.quant]
        lse_error = float((lse - expected_lse).abs().max())
        return judge(
            (f"the output's {measure}", error, limit),
            ("the error of lse", lse_error, MAX_LSE_ERROR[self.quant]),
        )

    def _problem(self, arguments: dict[str, Any], device: torch.device) -> BlockProblem:
        moved: dict[str, Any] = {
            name: value.to(device) if isinstance(value, torch.Tensor | BlockPattern) else value
            for name, value in arguments.items()
        }
        problem = parse(**{**moved, "v": moved["v"] if self.attends else None}).problem
        # No config rounds up at a threshold low enough to drop blocks here, or fills a pattern in.
        options = problem.options._replace(round_up=self.round_up, fill=self.fill)
        return problem._replace(options=within_blocks(options) if self.clustered else options)

    def _arguments(self) -> dict[str, Any]:
        """Those of `attn`, on the CPU."""
        generator = torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            q, k, v = self._tensors(generator)
            arguments: dict[str, Any] = {"q": q, "k": k, "v": v, "config": self._config(q, k)}
            if self.windowed:
                left = k.shape[2] - q.shape[2]  # any less would turn the first keys into padding
                arguments.update(is_causal=True, align="bottom_right", window=(left, None))
            if self.padded:
                mask = torch.ones(k.shape[2], dtype=torch.bool)
                mask[_PADDED_KEYS], k[:, :, _PADDED_KEYS] = False, math.nan
                arguments["attn_mask"] = mask
            if self.rule == "pattern":
                blocks = (cdiv(q.shape[2], self.block_m), cdiv(k.shape[2], self.block_n))
                kept = torch.rand(*q.shape[:2], *blocks, generator=generator) < 0.4
                kept[..., 1::2] = True  # no row is empty, so lse is finite
                arguments["pattern"] = BlockPattern.from_mask(kept, (self.block_m, self.block_n))
        return arguments

    def _tensors(self, generator: torch.Generator) -> tuple[torch.Tensor, ...]:
        """GQA, with a ragged last block on both sides."""
        large = self.size == "large"
        copies, seq_q, seq_k = (2, 900, 1460) if large else (1, self.block_m + 40, 690)
        if large and self.fill:
            seq_q, seq_k = 270, 4300  # two pooled tiles
        elif self._drops_many:
            seq_k = 1460
        if self.windowed and self.predictor == "probe":  # these last queries drop nothing
            seq_q, seq_k = seq_q + EXACT_ROWS, seq_k + EXACT_ROWS

        def noise(heads: int, tokens: int) -> torch.Tensor:
            shape = (copies, copies * heads, tokens, self.head_dim)
            return torch.randn(shape, generator=generator, dtype=torch.float32)

        def block_offsets(heads: int, tokens: int) -> torch.Tensor:
            offsets = noise(heads, cdiv(tokens, 128))
            return 0.7 * offsets.repeat_interleave(128, 2)[:, :, :tokens]

        k_offsets = block_offsets(1, seq_k)
        k_offsets[:, :, _DIVERSE_KEYS] = 0.0
        q, k = noise(2, seq_q) + block_offsets(2, seq_q), noise(1, seq_k) + k_offsets
        # Channel 0 makes a block faint, except to one wave, so that the two ways to skip differ.
        q[..., 0], k[..., 0] = 6.0, 0.0
        q[:, :, 32:64, 0] = 0.0
        logit = -(_PV_THRESHOLD[self.quant] + _FAINT_MARGIN) * math.log(2)
        k[:, :, _FAINT_KEYS, 0] = logit * math.sqrt(self.head_dim) / 6.0
        v = (noise(1, seq_k) + block_offsets(1, seq_k))[..., : value_dim(self.head_dim)]
        return tuple(x.to(self.dtype) for x in (q, k, v))

    def _config(self, q: torch.Tensor, k: torch.Tensor) -> SpargeConfig:
        threshold = _PV_THRESHOLD[self.quant]
        thresholds = [threshold, math.inf if self.remaps else threshold]
        masses = [0.3, 0.85] if self.round_up else [0.5, 0.5]
        names = ("block_m", "pipeline", "pv_skip", "quant", "smooth_k", "predictor", "fill")
        choices: dict[str, Any] = {name: getattr(self, name) for name in names}
        return SpargeConfig(
            cdf=masses * (q.shape[1] // 2) if self.rule == "cdf" else None,
            fidelity=[0.5, 0.0] * (q.shape[1] // 2) if self.rule == "fidelity" else None,
            topk=None if self.rule in ("cdf", "fidelity") else 0.35,
            sim_threshold=0.18 if self.tests_similarity else None,
            attention_sink=False,
            keep_diagonal=self.windowed,
            dense_tokens=[(key, key + 1) for key in (_FAINT_KEYS.start, k.shape[2] - 1)],
            pv_threshold=thresholds * (q.shape[1] // 2),
            block_n=self.block_n,
            regroup=self.clustered and self.rule != "pattern",
            **choices,
        )


def trials_for(specs: Sequence[KernelSpec]) -> list[BlockTrial]:
    """One trial for each attention instance, and more only if other instances are left over."""
    trials = [_trial_of(spec) for spec in specs if isinstance(spec, AttentionSpec)]
    pre_passes = set(specs).intersection(_prediction.instances())
    left = pre_passes.difference(*(trial.specs() for trial in trials))
    for spec in _attention.instances():
        if not any(vars(x).get("head_dim", spec.head_dim) == spec.head_dim for x in left):
            continue
        trial = _trial_of(spec)
        if spec.fill:  # with every stage that the instance allows
            trial = replace(
                trial, windowed=False, padded=True, tests_similarity=True, smooth_k=True
            )
            trial = replace(trial, rule="topk", round_up=False, predictor="probe", ordered=True)
        if not left.isdisjoint(covered := trial.specs()):
            trials.append(trial)
            left.difference_update(covered)
    return trials


def _trial_of(spec: AttentionSpec) -> BlockTrial:
    """What the instance leaves open is drawn at random, but the same way in every run."""
    draw = random.Random(spec.name)
    needs_mask = spec.quant == "none" and not spec.fill  # or the call runs an unmasked instance

    def chance(probability: float) -> bool:
        return draw.random() < probability

    trial = BlockTrial(
        dtype=DTYPES[spec.dtype],
        head_dim=spec.head_dim,
        block_m=spec.block_m,
        pipeline=spec.pipeline,
        pv_skip=spec.pv_skip,
        quant=spec.quant,
        remaps=spec.pv_skip != "none" and chance(0.3),
        windowed=spec.masked and (needs_mask or chance(0.7)),
        padded=spec.masked and chance(0.5),
        rule="pattern" if chance(0.2) else "cdf" if chance(0.5) else "topk",
        tests_similarity=chance(0.5),
        smooth_k=chance(0.8),
        predictor="probe" if chance(0.7 if spec.fill else 0.3) else "mean",
        fill=spec.fill,
        mfma16=spec.mfma16,
    )
    round_up = trial.rule == "cdf" and chance(0.4)
    trial = replace(trial, round_up=round_up, ordered=chance(0.5))
    probes_and_fills = trial.fill and trial.predictor == "probe" and trial.rule != "pattern"
    if probes_and_fills and chance(0.5):
        return replace(trial, rule="fidelity", windowed=False, clustered=chance(0.7))
    return trial
