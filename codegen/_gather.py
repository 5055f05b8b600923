"""The instances of the gather kernel, and of the one that combines its splits."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ._attention import PIPELINE_FLAGS
from ._spec import KernelSpec, labelled


class Channels(NamedTuple):
    """The most channels that an instance takes, which its waves divide."""

    dim: int
    pe_dim: int
    value_dim: int
    waves: int
    latent: bool = False  # v is k's first channels, and has exactly `value_dim`


CHANNELS = {
    64: Channels(64, 0, 64, 1),
    128: Channels(128, 0, 128, 1),
    192: Channels(128, 64, 128, 2),
    256: Channels(256, 0, 256, 2),
    576: Channels(512, 64, 512, 4, latent=True),
}
"""By the channels of a score, cheapest first."""

DTYPES = ("fp16", "bf16")
ROWS = (16, 32)


@dataclass(frozen=True)
class GatherSpec(KernelSpec):
    """Masks, soft-capping, splits and the index's dtype are run-time arguments."""

    family: ClassVar[str] = "gather"
    header: ClassVar[str] = "kernels/gather/gather_fwd.hpp"
    type_fields: ClassVar[tuple[str, ...]] = ("dtype",)

    dtype: str = "fp16"
    head_dim: int = labelled("d", 128)
    rows: int = labelled("r", 32)  # (query, head) pairs of a workgroup

    def __post_init__(self) -> None:
        for name, choices in (("dtype", DTYPES), ("head_dim", tuple(CHANNELS)), ("rows", ROWS)):
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"No gather kernel has {name}={value!r}: use one of {choices}")

    @property
    def channels(self) -> Channels:
        return CHANNELS[self.head_dim]

    @property
    def flags(self) -> tuple[str, ...]:
        return PIPELINE_FLAGS

    @property
    def kernel_type(self) -> str:
        dim, pe_dim, value_dim, waves, latent = self.channels
        choices = (
            f"ck_tile::{self.dtype}_t",
            f"/*Rows=*/{self.rows}",
            f"/*Waves=*/{waves}",
            f"/*Dim=*/{dim // waves}",
            f"/*PeDim=*/{pe_dim // waves}",
            f"/*ValueDim=*/{value_dim // waves}",
            f"/*Latent=*/{str(latent).lower()}",
        )
        space = "sparge::attention"
        return (
            f"{space}::GatherKernel<{space}::GatherConfig<\n    " + ",\n    ".join(choices) + ">>"
        )


@dataclass(frozen=True)
class CombineSpec(KernelSpec):
    family: ClassVar[str] = "combine"
    header: ClassVar[str] = "kernels/gather/combine.hpp"

    dtype: str = "fp16"

    @property
    def kernel_type(self) -> str:
        return f"sparge::attention::CombineKernel<ck_tile::{self.dtype}_t>"


def instances() -> Iterator[KernelSpec]:
    yield from itertools.starmap(GatherSpec, itertools.product(DTYPES, CHANNELS, ROWS))
    yield from map(CombineSpec, DTYPES)
