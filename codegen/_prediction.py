"""The kernels that run before attention. Lengths and rules are run-time arguments.

So are the block sizes, but for the keys in the probe's tile.
"""

import itertools
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from typing import ClassVar

from . import _attention
from ._attention import CACHES, PIPELINE_FLAGS
from ._spec import KernelSpec, labelled

DTYPES = ("fp16", "bf16")
HEAD_DIMS = (64, 128)
WIDE_HEAD_DIM = 192  # of Q and K in a forward pass in 16 bits
RAGGED_BLOCK = 128
TILES = {spec.block_m: spec.block_n for spec in _attention.instances()}


def value_dim(head_dim: int) -> int:
    return 128 if head_dim == WIDE_HEAD_DIM else head_dim


@dataclass(frozen=True)
class TemplateSpec(KernelSpec):
    """The fields are the arguments of a C++ template, in order."""

    space: ClassVar[str] = "sparge::prediction"
    template: ClassVar[str]

    @property
    def kernel_type(self) -> str:
        return self._type_with(astuple(self))

    def _type_with(self, values: tuple[str | int | bool, ...]) -> str:
        arguments = ", ".join(map(_in_cpp, values))
        return f"{self.space}::{self.template}" + (f"<{arguments}>" if arguments else "")


@dataclass(frozen=True)
class _RequestSpec(TemplateSpec):
    """A kernel that can also run on each long request of a ragged batch."""

    ragged: bool = field(default=False, kw_only=True)

    @property
    def kernel_type(self) -> str:
        kernel = self._type_with(astuple(self)[1:])
        if not self.ragged:
            return kernel
        return f"sparge::prediction::Ragged<{kernel}, /*HeadDim=*/{vars(self)['head_dim']}>"

    @property
    def source(self) -> str:
        return ('#include "kernels/predict/ragged.hpp"\n' if self.ragged else "") + super().source


def _in_cpp(value: str | int | bool) -> str:
    if value in CACHES:
        return f"sparge::attention::Fp8::{value}"
    return f"ck_tile::{value}_t" if value in DTYPES else str(value).lower()


@dataclass(frozen=True)
class KeyBitsSpec(TemplateSpec):
    family = "keybits"
    header = "kernels/predict/key_bits.hpp"
    template = "KeyBitsKernel"


@dataclass(frozen=True)
class KStatsSpec(_RequestSpec):
    family = "kstats"
    header = "kernels/predict/k_stats.hpp"
    template = "KStatsKernel"

    dtype: str
    head_dim: int = labelled("d")
    int8: bool = False


@dataclass(frozen=True)
class KMeanSpec(_RequestSpec):
    family = "kmean"
    header = "kernels/predict/k_mean.hpp"
    template = "KMeanKernel"

    head_dim: int = labelled("d")


@dataclass(frozen=True)
class VStatsSpec(TemplateSpec):
    family = "vstats"
    header = "kernels/predict/v_stats.hpp"
    template = "VStatsKernel"

    dtype: str
    head_dim: int = labelled("d")


@dataclass(frozen=True)
class VScaleSpec(TemplateSpec):
    family = "vscale"
    header = "kernels/predict/v_scale.hpp"
    template = "VScaleKernel"

    head_dim: int = labelled("d")


@dataclass(frozen=True)
class TiltSpec(_RequestSpec):
    family = "tilt"
    header = "kernels/predict/mean_query.hpp"
    template = "MeanQueryKernel"

    dtype: str
    head_dim: int = labelled("d")


@dataclass(frozen=True)
class GroupsSpec(_RequestSpec):
    family = "groups"
    header = "kernels/predict/groups.hpp"
    template = "GroupsKernel"

    dtype: str
    head_dim: int = labelled("d")


@dataclass(frozen=True)
class ProbeSpec(_RequestSpec):
    family = "probe"
    header = "kernels/predict/probe.hpp"
    template = "ProbeKernel"

    dtype: str
    head_dim: int = labelled("d")
    block_n: int = labelled("n")
    cache: str = "none"  # these two are for a ragged batch
    softcap: bool = False

    @property
    def flags(self) -> tuple[str, ...]:
        return PIPELINE_FLAGS


@dataclass(frozen=True)
class BlockMapSpec(_RequestSpec):
    family = "blockmap"
    header = "kernels/predict/block_map.hpp"
    template = "BlockMapKernel"

    dtype: str
    head_dim: int = labelled("d")
    int8: bool = False


@dataclass(frozen=True)
class RowOrderSpec(TemplateSpec):
    family = "roworder"
    header = "kernels/predict/row_order.hpp"
    template = "RowOrderKernel<>"


@dataclass(frozen=True)
class RaggedRowOrderSpec(TemplateSpec):
    family = "roworder_ragged"
    header = "kernels/varlen/row_order.hpp"
    template = "RowOrderKernel<sparge::varlen::RaggedRows>"


@dataclass(frozen=True)
class ScheduleSpec(KernelSpec):
    family = "schedule"
    header = "kernels/varlen/schedule.hpp"

    @property
    def kernel_type(self) -> str:
        return "sparge::varlen::ScheduleKernel"


def instances() -> Iterator[KernelSpec]:
    yield KeyBitsSpec()
    yield RowOrderSpec()
    for head_dim in HEAD_DIMS:
        yield KMeanSpec(head_dim)
        yield VScaleSpec(head_dim)
    for dtype, head_dim in itertools.product(DTYPES, HEAD_DIMS):
        for family in (VStatsSpec, TiltSpec, GroupsSpec):
            yield family(dtype, head_dim)
        for block_n in sorted(set(TILES.values())):
            yield ProbeSpec(dtype, head_dim, block_n)
        for int8 in (False, True):
            yield KStatsSpec(dtype, head_dim, int8)
            yield BlockMapSpec(dtype, head_dim, int8)
    yield KMeanSpec(WIDE_HEAD_DIM)
    for dtype in DTYPES:
        yield ProbeSpec(dtype, WIDE_HEAD_DIM, TILES[128])
        for kind in (TiltSpec, GroupsSpec, KStatsSpec, BlockMapSpec):
            yield kind(dtype, WIDE_HEAD_DIM)


def ragged_instances() -> Iterator[KernelSpec]:
    """Only the probe is compiled for a cache's format."""
    yield ScheduleSpec()
    yield RaggedRowOrderSpec()
    for head_dim in (*HEAD_DIMS, WIDE_HEAD_DIM):
        yield KMeanSpec(head_dim, ragged=True)
        for dtype in DTYPES:
            for kind in (TiltSpec, GroupsSpec, KStatsSpec, BlockMapSpec):
                yield kind(dtype, head_dim, ragged=True)
            for cache, softcap in itertools.product(CACHES, (False, True)):
                yield ProbeSpec(dtype, head_dim, RAGGED_BLOCK, cache, softcap, ragged=True)
