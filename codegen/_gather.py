"""The instances of the gather kernel, and of the one that combines its splits."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ._attention import PIPELINE_FLAGS
from ._spec import KernelSpec, labelled

TALL = 128
"""With so many rows the waves divide those, as in the block kernel, and not the channels."""

DTYPES = ("fp16", "bf16")
_WAVE_ROWS = 32


class Channels(NamedTuple):
    """The most channels that an instance takes, and the rows that it exists with."""

    dim: int
    pe_dim: int
    value_dim: int
    rows: tuple[int, ...]
    slices: int = 1  # waves that divide them
    latent: bool = False  # v is k's first channels, and has exactly `value_dim`


CHANNELS = {
    (channels.dim + channels.pe_dim, channels.latent): channels
    for channels in (
        Channels(64, 0, 64, rows=(16, 32)),
        Channels(128, 0, 128, rows=(16, 32, TALL)),
        Channels(128, 64, 128, rows=(32,)),
        Channels(256, 0, 256, rows=(16, 32), slices=2),
        Channels(512, 64, 512, rows=(16, 32), slices=4, latent=True),
        Channels(512, 64, 512, rows=(32,), slices=4),
    )
}
"""By `head_dim` and `latent`, cheapest first. Other rows gain little in the model, or spill."""


@dataclass(frozen=True)
class GatherSpec(KernelSpec):
    """Masks, soft-capping, splits and the index's dtype are run-time arguments."""

    family: ClassVar[str] = "gather"
    header: ClassVar[str] = "kernels/gather/gather_fwd.hpp"
    type_fields: ClassVar[tuple[str, ...]] = ("dtype",)

    dtype: str = "fp16"
    head_dim: int = labelled("d", 128)  # of a score
    rows: int = labelled("r", 32)  # (query, head) pairs of a workgroup
    latent: bool = False

    def __post_init__(self) -> None:
        channels = CHANNELS.get((self.head_dim, self.latent))
        if self.dtype not in DTYPES or channels is None or self.rows not in channels.rows:
            raise ValueError(f"There is no {self}: `sparge-rocm codegen list` shows the instances")

    @property
    def waves(self) -> int:
        return TALL // _WAVE_ROWS if self.rows == TALL else self.channels.slices

    @property
    def channels(self) -> Channels:
        return CHANNELS[self.head_dim, self.latent]

    @property
    def flags(self) -> tuple[str, ...]:
        return PIPELINE_FLAGS

    @property
    def kernel_type(self) -> str:
        space = "sparge::attention"
        if self.rows == TALL:
            config = f"TallConfig<ck_tile::{self.dtype}_t, /*HeadDim=*/{self.head_dim}>"
            return f"{space}::GatherKernel<{space}::{config}>"
        dim, pe_dim, value_dim, _, waves, latent = self.channels
        choices = (
            f"ck_tile::{self.dtype}_t",
            f"/*Rows=*/{self.rows}",
            f"/*Waves=*/{waves}",
            f"/*Dim=*/{dim // waves}",
            f"/*PeDim=*/{pe_dim // waves}",
            f"/*ValueDim=*/{value_dim // waves}",
            f"/*Latent=*/{str(latent).lower()}",
        )
        return (
            f"{space}::GatherKernel<{space}::SlicedConfig<\n    " + ",\n    ".join(choices) + ">>"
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
    for dtype, ((head_dim, latent), channels) in itertools.product(DTYPES, CHANNELS.items()):
        yield from (GatherSpec(dtype, head_dim, rows, latent) for rows in channels.rows)
    yield from map(CombineSpec, DTYPES)
