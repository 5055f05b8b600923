"""The kernels of the backward pass over blocks. Masks and block sizes are run-time arguments."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ._attention import PIPELINE_FLAGS
from ._prediction import DTYPES, HEAD_DIMS, TemplateSpec
from ._spec import KernelSpec, labelled

_SPACE = "sparge::attention::backward"

FUSED_TILE = 256  # kFusedTile in hip_csrc/backward_args.hpp
TILES = (64, 128)  # of the other instances


@dataclass(frozen=True)
class BackwardSpec(KernelSpec):
    """A fused instance gives all three gradients, dQ by atomics. The others are deterministic."""

    family = "backward"
    header = "kernels/backward/block_bwd.hpp"
    type_fields = ("dtype",)

    gradients: str = "keys"  # or "queries" or "fused"
    dtype: str = "fp16"
    head_dim: int = labelled("d", 128)
    tile: int = labelled("t", 128)  # the keys, or else the queries, that a workgroup holds
    softcap: bool = False

    @property
    def flags(self) -> tuple[str, ...]:
        return PIPELINE_FLAGS

    @property
    def kernel_type(self) -> str:
        return (
            f"{_SPACE}::Kernel<{_SPACE}::Config<\n"
            f"    ck_tile::{self.dtype}_t, /*HeadDim=*/{self.head_dim}, /*Tile=*/{self.tile},\n"
            f"    {_SPACE}::Pass::{self.gradients}, /*Capped=*/{str(self.softcap).lower()}>>"
        )


@dataclass(frozen=True)
class _TokenPassSpec(TemplateSpec):
    header = "kernels/backward/token_passes.hpp"
    space = _SPACE

    dtype: str
    head_dim: int = labelled("d")


@dataclass(frozen=True)
class RowTermsSpec(_TokenPassSpec):
    family = "rowterms"
    template = "RowTermsKernel"


@dataclass(frozen=True)
class RoundSumsSpec(_TokenPassSpec):
    family = "roundsums"
    template = "RoundSumsKernel"


@dataclass(frozen=True)
class MergeListsSpec(KernelSpec):
    family = "mergelists"
    header = "kernels/backward/merge_lists.hpp"

    @property
    def kernel_type(self) -> str:
        return f"{_SPACE}::MergeListsKernel"


def instances() -> Iterator[KernelSpec]:
    yield MergeListsSpec()
    passes = [("fused", FUSED_TILE), *itertools.product(("keys", "queries"), TILES)]
    for dtype, head_dim in itertools.product(DTYPES, HEAD_DIMS):
        yield from (RowTermsSpec(dtype, head_dim), RoundSumsSpec(dtype, head_dim))
        for (gradients, tile), softcap in itertools.product(passes, (False, True)):
            yield BackwardSpec(gradients, dtype, head_dim, tile, softcap)
