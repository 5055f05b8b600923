"""The trial of a ragged batch: its schedule, prediction and attention."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from sparge_rocm import reference
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.problem import Stages
from sparge_rocm._core.util import cdiv
from sparge_rocm._core.varlen import PAGE_MULTIPLE, VarlenProblem
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._validate.varlen import parse_varlen
from sparge_rocm.backends.ck.limits import CACHE_NAMES, DTYPES
from sparge_rocm.backends.ck.trials import Outcome, Size, judge, poisoned_workspace
from sparge_rocm.backends.ck.trials.block_fwd import MAX_LSE_ERROR, NEAR_TIE
from sparge_rocm.backends.ck.varlen_launch import VarlenLaunches, longest_call
from sparge_rocm.codegen import _attention, _prediction
from sparge_rocm.codegen._attention import VarlenSpec
from sparge_rocm.codegen._prediction import RAGGED_BLOCK, value_dim
from sparge_rocm.codegen._spec import KernelSpec

_LONG = 200  # queries and keys from which a request drops blocks
_SPLIT_KEYS = 8200  # enough for a decode, or a long request's last rows, to be split
_PAGE = 3 * PAGE_MULTIPLE
_SOFTCAP = 3.0
_SCALES = (1 / 16, 1 / 4)  # powers of two, so that the reference's K and V are exact

_Request = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # q, k and v as [1, H, S, D]


@dataclass(frozen=True)
class VarlenTrial:
    """The choices that decide which instances a batch runs, and which paths within them."""

    dtype: torch.dtype
    head_dim: int
    cache: torch.dtype | None = None  # if it is fp8
    paged: bool = True
    softcap: bool = False
    causal: bool = True
    predictor: str | None = None  # None keeps every block
    rule: str = "topk"
    fill: bool = False
    tests_similarity: bool = False
    smooth_k: bool = False
    size: Size = "small"

    @classmethod
    def like(cls, problem: VarlenProblem) -> "VarlenTrial":
        """It sorts rows and splits blocks even if the batch does not, as a server's next may."""
        options, stages = problem.options, Stages.of(longest_call(problem))
        return cls(
            dtype=problem.q.dtype,
            head_dim=problem.head_dim,
            cache=problem.k.dtype if problem.k.dtype in CACHE_NAMES else None,
            paged=problem.block_table is not None,
            softcap=options.softcap != 0,
            causal=options.right == 0,
            predictor=options.predictor if stages.selects else None,
            rule=options.rule if stages.selects else "topk",
            fill=stages.fills,
            tests_similarity=stages.tests_similarity,
            smooth_k=stages.centres_k,
        )

    def specs(self) -> list[KernelSpec]:
        with torch.device("meta"):
            requests = list(self._requests(None))
        return VarlenLaunches(
            self._problem(requests, torch.device("meta")), ordered=self.predictor is not None
        ).specs

    def run(self, device: torch.device) -> Outcome:
        with torch.device("cpu"):
            requests = list(self._requests(torch.Generator().manual_seed(0)))
        problem = self._problem(requests, device)
        launches = VarlenLaunches(problem, ordered=self.predictor is not None)
        workspace = poisoned_workspace(launches.workspace_bytes, device)
        out = problem.q.new_full((*problem.q.shape[:2], problem.v.shape[-1]), math.nan)
        lse = problem.q.new_full(problem.q.shape[:2], math.nan, dtype=torch.float32)
        launches.run(problem, (out, lse), workspace)

        shapes = [
            (cdiv(q.shape[2], RAGGED_BLOCK), cdiv(k.shape[2], RAGGED_BLOCK))
            for q, k, _ in requests
            if self._is_long(q)
        ]
        masks = iter(launches.kept_blocks(workspace.cpu(), shapes))
        *results, (spare, _) = zip(
            *(x.cpu().split([*(q.shape[2] for q, *_ in requests), 1]) for x in (out, lse)),
            strict=True,
        )
        measures = [("the row of no request", float(spare.abs().max()), 0.0)]
        for request, result in zip(requests, results, strict=True):
            if request[0].shape[2]:
                kept = next(masks)[None] if self._is_long(request[0]) else None
                measures += self._measures(request, kept, *(x.transpose(0, 1) for x in result))
        return judge(*measures)

    def _is_long(self, q: torch.Tensor) -> bool:
        return self.predictor is not None and q.shape[2] >= _LONG

    def _measures(
        self, request: _Request, kept: torch.Tensor | None, out: torch.Tensor, lse: torch.Tensor
    ) -> Iterator[tuple[str, float, float]]:
        q, k, v = request
        k, v = ((x.float() * self._scales(x)).to(self.dtype) for x in (k, v))
        arguments = {**self._settings(q.shape[1]), "align": "bottom_right"}
        if kept is not None:
            surely, possibly = (
                reference.predict(q, k, **arguments, margin=margin).to_mask()
                for margin in (-NEAR_TIE, NEAR_TIE)
            )
            wrong = (surely & ~kept) | (kept & ~possibly)
            yield "the number of wrong blocks", float(wrong.sum()), 0.0
            arguments["chosen"] = BlockPattern.from_mask(kept, (RAGGED_BLOCK, RAGGED_BLOCK))
        else:
            arguments["config"] = SpargeConfig(topk=1.0)
        expected, expected_lse = reference.attn(q, k, v, **arguments)
        limit = reference.tolerance(q, k, v, **arguments)
        yield "the output's error", float((out - expected).abs().max()), limit
        yield "the error of lse", float((lse - expected_lse).abs().max()), MAX_LSE_ERROR["none"]

    def _settings(self, heads: int) -> dict[str, Any]:
        """Those that `attn_varlen` and the reference share."""
        config = SpargeConfig(
            topk=(0.35 if self.predictor else 1.0) if self.rule == "topk" else None,
            cdf=[0.4, 0.7] * (heads // 2) if self.rule == "cdf" else None,
            predictor="mean" if self.predictor == "mean" else "probe",
            fill=self.fill,
            sim_threshold=0.18 if self.tests_similarity else None,
            smooth_k=self.smooth_k,
            min_tokens=_LONG,
            regroup=False,
        )
        return {"config": config, "is_causal": self.causal, "softcap": _SOFTCAP * self.softcap}

    def _scales(self, x: torch.Tensor) -> torch.Tensor:
        """[Hk, 1, 1], for K or V."""
        return x.new_tensor(
            (_SCALES if self.cache else (1, 1))[: x.shape[1]], dtype=torch.float32
        ).view(-1, 1, 1)

    def _requests(self, generator: torch.Generator | None) -> Iterator[_Request]:
        """GQA, with ragged last blocks: a short chunk, a long one, no queries and a decode."""
        lengths = [(17, 90), (270, 1100), (0, 20), (1, _SPLIT_KEYS)]
        heads = 1
        if self.size == "large":
            heads, last = 2, (390, _SPLIT_KEYS)
            lengths = [(520, 520), *lengths, (150, 700), last]

        def tokens(heads: int, count: int, channels: int) -> torch.Tensor:
            noise, offsets = (
                torch.randn(1, heads, n, channels, generator=generator, dtype=torch.float32)
                for n in (count, cdiv(count, RAGGED_BLOCK))
            )
            offsets[:, :, 1:2] = 0.0  # a block that fails the similarity test
            return noise + 0.7 * offsets.repeat_interleave(RAGGED_BLOCK, 2)[:, :, :count]

        sizes = self.head_dim, value_dim(self.head_dim)
        for seq_q, seq_k in lengths:
            q = tokens(2 * heads, seq_q, self.head_dim).to(self.dtype)
            cached = (tokens(heads, seq_k, channels) for channels in sizes)
            k, v = ((x / self._scales(x)).to(self.cache or self.dtype) for x in cached)
            yield q, k, v

    def _problem(self, requests: Sequence[_Request], device: torch.device) -> VarlenProblem:
        """Q has one row too many. Pages run backwards, and their unused slots hold NaN."""
        queries, keys = ([request[place].shape[2] for request in requests] for place in (0, 1))
        slots = [cdiv(count, _PAGE) * _PAGE if self.paged else count for count in keys]

        def table(values: Sequence[Any]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        def joined(place: int, sizes: Sequence[int]) -> torch.Tensor:
            tokens = [request[place][0].transpose(0, 1) for request in requests]
            result = tokens[0].new_full((sum(sizes), *tokens[0].shape[1:]), math.nan)
            for part, x in zip(result.split(list(sizes)), tokens, strict=True):
                part[: len(x)] = x
            if self.paged and place > 0:
                result = result.view(torch.uint8).unflatten(0, (-1, _PAGE)).flip(0).view(x.dtype)
            return result.to(device)

        starts = [0, *itertools.accumulate(slots)]
        arguments = self._settings(requests[0][0].shape[1])
        if self.paged:
            firsts = ((starts[-1] - start) // _PAGE - 1 for start in starts[:-1])
            pages = [range(first, first - max(slots) // _PAGE, -1) for first in firsts]
            arguments |= {"block_table": table(pages), "seqused_k": table(keys)}
        else:
            arguments["cu_seqlens_k"] = table(starts)
        if self.cache:
            scales = self._scales(requests[0][1]).flatten().to(device)
            arguments |= {"k_scale": scales, "v_scale": scales}
        return parse_varlen(
            joined(0, [*queries[:-1], queries[-1] + 1]),
            joined(1, slots),
            joined(2, slots),
            table([0, *itertools.accumulate(queries)]),
            max_seqlen_q=max(queries),
            max_seqlen_k=max(keys),
            **arguments,
        )


def trials_for(specs: Sequence[KernelSpec]) -> list[VarlenTrial]:
    """One trial for each attention instance, and more only if other instances are left over."""
    trials = [_trial_of(spec) for spec in specs if isinstance(spec, VarlenSpec)]
    left = set(specs) & {*_prediction.ragged_instances(), *_attention.varlen_instances()}
    left.difference_update(*(trial.specs() for trial in trials))
    for spec in _attention.varlen_instances():
        if left and isinstance(spec, VarlenSpec):
            trial = replace(
                _trial_of(spec), causal=False, fill=True, tests_similarity=True, smooth_k=True
            )
            if not left.isdisjoint(covered := trial.specs()):
                trials.append(trial)
                left.difference_update(covered)
    return trials


def _trial_of(spec: VarlenSpec) -> VarlenTrial:
    """What the instance leaves open is drawn at random, but the same way in every run."""
    draw = random.Random(spec.name)
    caches = {name: dtype for dtype, name in CACHE_NAMES.items()}
    return VarlenTrial(
        dtype=DTYPES[spec.dtype],
        head_dim=spec.head_dim,
        cache=caches.get(spec.cache),
        paged=draw.random() < 0.7,
        softcap=spec.softcap,
        causal=draw.random() < 0.7,
        predictor="probe",
        rule=draw.choice(("topk", "cdf")),
        fill=draw.random() < 0.8,
    )
