"""The kernels that run before attention. Lengths and rules are run-time arguments.

So are the block sizes, but for the keys in the probe's tile.
"""

import itertools
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import ClassVar

from . import _attention
from ._attention import PIPELINE_FLAGS
from ._spec import KernelSpec, labelled

DTYPES = ("fp16", "bf16")
HEAD_DIMS = (64, 128)
TILES = {spec.block_m: spec.block_n for spec in _attention.instances()}


@dataclass(frozen=True)
class _PredictionSpec(KernelSpec):
    """The fields are the arguments of a C++ template, in order."""

    template: ClassVar[str]

    @property
    def kernel_type(self) -> str:
        arguments = ", ".join(map(_in_cpp, astuple(self)))
        return f"sparge::prediction::{self.template}" + (f"<{arguments}>" if arguments else "")


def _in_cpp(value: str | int | bool) -> str:
    return f"ck_tile::{value}_t" if value in DTYPES else str(value).lower()


@dataclass(frozen=True)
class KeyBitsSpec(_PredictionSpec):
    family = "keybits"
    header = "kernels/predict/key_bits.hpp"
    template = "KeyBitsKernel"


@dataclass(frozen=True)
class KStatsSpec(_PredictionSpec):
    family = "kstats"
    header = "kernels/predict/k_stats.hpp"
    template = "KStatsKernel"

    dtype: str
    head_dim: int = labelled("d")
    int8: bool = False


@dataclass(frozen=True)
class KMeanSpec(_PredictionSpec):
    family = "kmean"
    header = "kernels/predict/k_mean.hpp"
    template = "KMeanKernel"

    head_dim: int = labelled("d")


@dataclass(frozen=True)
class VStatsSpec(_PredictionSpec):
    family = "vstats"
    header = "kernels/predict/v_stats.hpp"
    template = "VStatsKernel"

    dtype: str
    head_dim: int = labelled("d")


@dataclass(frozen=True)
class VScaleSpec(_PredictionSpec):
    family = "vscale"
    header = "kernels/predict/v_scale.hpp"
    template = "VScaleKernel"

    head_dim: int = labelled("d")


@dataclass(frozen=True)
class TiltSpec(_PredictionSpec):
    family = "tilt"
    header = "kernels/predict/mean_query.hpp"
    template = "MeanQueryKernel"

    dtype: str
    head_dim: int = labelled("d")


@dataclass(frozen=True)
class GroupsSpec(_PredictionSpec):
    family = "groups"
    header = "kernels/predict/groups.hpp"
    template = "GroupsKernel"

    dtype: str
    head_dim: int = labelled("d")


@dataclass(frozen=True)
class ProbeSpec(_PredictionSpec):
    family = "probe"
    header = "kernels/predict/probe.hpp"
    template = "ProbeKernel"

    dtype: str
    head_dim: int = labelled("d")
    block_n: int = labelled("n")

    @property
    def flags(self) -> tuple[str, ...]:
        return PIPELINE_FLAGS


@dataclass(frozen=True)
class BlockMapSpec(_PredictionSpec):
    family = "blockmap"
    header = "kernels/predict/block_map.hpp"
    template = "BlockMapKernel"

    dtype: str
    head_dim: int = labelled("d")
    int8: bool = False


@dataclass(frozen=True)
class RowOrderSpec(_PredictionSpec):
    family = "roworder"
    header = "kernels/predict/row_order.hpp"
    template = "RowOrderKernel"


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
