"""The trial of the gather kernels: a made-up index, and the dense table that it stands for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from sparge_rocm._core.block_lut import within_boxes
from sparge_rocm._core.key_index import KeyIndex
from sparge_rocm._core.options import GatherOptions, TileConfig
from sparge_rocm._core.problem import SCALE_GROUP, GatherProblem
from sparge_rocm.backends.ck.gather_launch import GatherLaunches
from sparge_rocm.backends.ck.limits import CACHE_NAMES, DTYPES
from sparge_rocm.backends.ck.trials import Outcome, Size, judge, poisoned_workspace
from sparge_rocm.codegen._gather import CombineSpec, GatherSpec
from sparge_rocm.codegen._spec import KernelSpec
from sparge_rocm.reference._attend import attend

Masks = Literal["none", "bits", "boxes"]

_KEYS, _LISTED = 400, 200  # a list ends inside a tile
_GROUP_SIZE, _RUN_LENGTH = 4, 8
_SOFTCAP = 3.0
_MAX_LSE_ERROR = 1e-3
_FP8_DTYPES = {name: dtype for dtype, name in CACHE_NAMES.items()}
_CACHE_SCALE = 2**-6  # so the keys of an fp8 cache reach from subnormals to its largest number


@dataclass(frozen=True)
class GatherTrial:
    spec: GatherSpec
    masks: Masks = "none"
    capped: bool = False
    split: bool = False
    size: Size = "small"

    @classmethod
    def like(cls, problem: GatherProblem) -> "GatherTrial":
        """The trial that runs exactly the call's instances."""
        launches, index = GatherLaunches(problem), problem.key_index
        masks: Masks = "none" if index.groups is None else "boxes"
        return cls(
            launches.spec,
            masks="bits" if index.query_bits is not None else masks,
            capped=problem.options.softcap > 0,
            split=launches.splits > 1,
        )

    def specs(self) -> list[KernelSpec]:
        return [self.spec, CombineSpec(self.spec.dtype)] if self.split else [self.spec]

    def run(self, device: torch.device) -> Outcome:
        generator = torch.Generator().manual_seed(0)
        with torch.device("cpu"):
            index, counts = self._index(generator)
            q, k, v = self._tensors(generator, len(counts))
            scales = self._scales(generator, k)
        k, v = self._storable(k, v, scales)
        problem = self._problem(q, k, v, index, counts.any(0), device)
        problem = problem if scales is None else self._in_fp8(problem, scales.to(device))
        launches = GatherLaunches(problem)
        out = problem.q.new_full((*q.shape[:3], v.shape[3]), math.nan)
        lse = problem.q.new_full(q.shape[:3], math.nan, dtype=torch.float32)
        launches.run(problem, (out, lse), poisoned_workspace(launches.workspace_bytes, device))

        k, v = (x.repeat_interleave(problem.group, 1) for x in (k, v))
        expected, expected_lse = self._attend(q, k, v, counts, torch.float64)
        plain, _ = self._attend(q, k, v, counts, q.dtype)
        error, plain_error, largest = (  # of each head
            x.abs().amax((0, 2, 3)) for x in (out.cpu() - expected, plain - expected, expected)
        )
        limit = 2 * plain_error + torch.finfo(q.dtype).eps * largest
        worst = (error / limit).argmax()
        lse_error = (lse.cpu() - expected_lse).where(lse.cpu() != expected_lse, 0).abs().max()
        return judge(
            ("the output's error", float(error[worst]), float(limit[worst])),
            ("the error of lse", float(lse_error), _MAX_LSE_ERROR),
        )

    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        counts: torch.Tensor,
        dtype: torch.dtype,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """In float64, but with the products and the output rounded to `dtype`."""
        scores = (q.double() @ k.double().mT).to(dtype).double() * q.shape[3] ** -0.5
        if self.capped:
            scores = _SOFTCAP * (scores / _SOFTCAP).tanh()
        out, lse = attend(scores, counts.double().log(), v.double())
        return out.to(dtype), lse

    def _tensors(self, generator: torch.Generator, queries: int) -> tuple[torch.Tensor, ...]:
        """With their positional channels. A group's rows end inside a tile."""
        channels, copies = self.spec.channels, 2 if self.size == "large" else 1
        rows = {16: 12, 32: 52, 128: 116}[self.spec.rows]
        group = rows if self.masks == "none" else rows // _GROUP_SIZE

        def noise(heads: int, tokens: int, dim: int) -> torch.Tensor:
            shape = (copies, copies * heads, tokens, dim)
            return torch.randn(shape, generator=generator, dtype=torch.float32)

        q, k = noise(group, queries, self.spec.head_dim), noise(1, _KEYS, self.spec.head_dim)
        q[:, ::5] *= 8  # so that these heads rescale
        v = k[..., : channels.value_dim] if channels.latent else noise(1, _KEYS, channels.value_dim)
        return tuple(x.to(DTYPES[self.spec.dtype]) for x in (q, k, v))

    def _scales(self, generator: torch.Generator, k: torch.Tensor) -> torch.Tensor | None:
        """Of an fp8 cache. They are powers of two, so that scaling rounds nothing."""
        if self.spec.cache == "none":
            return None
        by_token = (*k.shape[:3], self.spec.channels.dim // SCALE_GROUP)
        shape = by_token if self.spec.form == "rows" else (1, k.shape[1], 1, 1)
        return _CACHE_SCALE * 2.0 ** torch.randint(-1, 2, shape, generator=generator).float()

    def _storable(
        self, k: torch.Tensor, v: torch.Tensor, scales: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The nearest numbers that the instance's cache holds."""
        if scales is None:
            return k, v
        k = k.clone()
        for x in (k[..., : self.spec.channels.dim] if self.spec.form != "none" else k, v):
            x.copy_(self._stored(x, scales).float() * _by_channel(scales, x))
        return k, v

    def _stored(self, x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        dtype = _FP8_DTYPES[self.spec.cache]
        largest = torch.finfo(dtype).max
        return (x.cpu() / _by_channel(scales.cpu(), x)).clamp(-largest, largest).to(dtype)

    def _in_fp8(self, problem: GatherProblem, scales: torch.Tensor) -> GatherProblem:
        if self.spec.form != "none":
            (q, q_pe), (k, k_pe) = (x.split(self.spec.channels.dim, 3) for x in problem[:2])
            problem = problem._replace(q=q, k=k, q_pe=q_pe, k_pe=k_pe)
        k, v = (self._stored(x, scales).to(x.device) for x in (problem.k, problem.v))
        v = k[..., : v.shape[3]] if self.spec.latent else v
        return problem._replace(k=k, v=v, k_scale=scales, v_scale=scales)

    def _problem(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        index: KeyIndex,
        seen: torch.Tensor,
        device: torch.device,
    ) -> GatherProblem:
        k, v = (x.where(seen[:, None], math.nan).to(device) for x in (k, v))
        v = k[..., : v.shape[3]] if self.spec.channels.latent else v
        index = KeyIndex._make(x.to(device) if torch.is_tensor(x) else x for x in index)
        tile = TileConfig(num_splits=3 if self.split else 1)
        options = GatherOptions("ck", q.shape[3] ** -0.5, _SOFTCAP * self.capped, tile=tile)
        return GatherProblem(q.to(device), k, v, None, None, index, options)

    def _index(self, generator: torch.Generator) -> tuple[KeyIndex, torch.Tensor]:
        """And how often each query sees each key. The second list is empty."""
        groups = 9 if self.size == "large" else 3
        size = 1 if self.masks == "none" else _GROUP_SIZE
        run = _RUN_LENGTH if self.masks == "boxes" else 1
        width = _LISTED // run

        def draw(low: int, high: int) -> torch.Tensor:
            return torch.randint(low, high, (groups, width), generator=generator, dtype=torch.int32)

        starts = draw(-20, _KEYS + 20) if self.masks == "none" else draw(0, _KEYS - run)
        keys = (starts[..., None] + torch.arange(run))[:, None]  # [groups, 1, width, run]
        queries = torch.arange(groups * size).view(groups, size, 1, 1)
        first, full = queries[:, 0, 0, 0], width // 2 if self.masks == "boxes" else 0
        table = torch.stack([first, first + size, *(first * 0 + n for n in (0, full, width))], 1)
        table[1, 3:] = 0
        if self.masks == "none":
            starts[1], diagonal = -1, _KEYS - 40
            index = KeyIndex(starts[:, None].long(), diagonal=diagonal)
            seen = (keys >= 0) & (keys <= queries + diagonal)
        elif self.masks == "bits":
            bits = draw(0, 2**size)
            index = KeyIndex(starts[:, None], table.int(), bits[:, None], group_size=size)
            seen = (bits[:, None, :, None] >> queries % size & 1).bool()
        else:
            top, left = first[:, None] + draw(-1, 2), starts + draw(-2, 4)
            sides = top, top + 3, left, left + 5, left - top - 1, left - top + 2
            boxes, ids = torch.stack(sides, 2).int(), torch.arange(starts.numel()).int()
            tables = starts[:, None], table.int(), None, ids.view(groups, 1, width)
            index = KeyIndex(*tables, boxes.flatten(0, 1), size, run)
            seen = within_boxes(boxes[:, None, :, None], queries, keys)
            seen[:, :, :full] = True
        seen[1] = False
        keys = keys.clamp(0, _KEYS - 1).expand(seen.shape).flatten(2).flatten(0, 1)
        counts = keys.new_zeros(groups * size, _KEYS)
        return index, counts.scatter_add_(1, keys, seen.reshape(keys.shape).long())


def _by_channel(scales: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return scales.repeat_interleave(x.shape[3] // scales.shape[3], 3)


def trials_for(specs: Sequence[KernelSpec]) -> list[GatherTrial]:
    """Each instance takes one of the kinds of index, in turn."""
    kinds: tuple[Masks, ...] = ("none", "bits", "boxes")
    gathers = [spec for spec in specs if isinstance(spec, GatherSpec)]
    trials = [
        GatherTrial(spec, kinds[number % 3], capped=number % 6 == 5 and spec.cache == "none")
        for number, spec in enumerate(gathers)
    ]
    combined = [spec.dtype for spec in specs if isinstance(spec, CombineSpec)]
    return trials + [GatherTrial(GatherSpec(dtype, 64, 16), split=True) for dtype in combined]
