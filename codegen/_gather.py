"""The instances of the gather kernel, and of the one that combines its splits."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ._attention import CACHES, PIPELINE_FLAGS
from ._prediction import DTYPES
from ._spec import KernelSpec, labelled

TALL = 128
"""With so many rows the waves divide those, as in the block kernel, and not the channels."""

_FORMS = ("none", "pe16", "rows")
_UNUSED = ("rows", "fp16")  # the positions in such rows are bf16
_WAVE_ROWS = 32


class Channels(NamedTuple):
    """The most channels that an instance takes, and the rows that it exists with."""

    dim: int
    pe_dim: int
    value_dim: int
    rows: tuple[int, ...]
    slices: int = 1  # waves that divide them
    latent: bool = False  # v is k's first channels, and has exactly `value_dim`

    def choices(self, cache: str = "none", form: str = "none") -> tuple[int, ...]:
        """The rows that it exists with for a cache, as `GatherSpec` describes one."""
        if cache not in CACHES[1:]:
            return self.rows if cache == form == "none" else ()
        if not {"none": True, "pe16": self.pe_dim > 0, "rows": self.latent}.get(form):
            return ()
        return self.rows if self.latent else (_WAVE_ROWS,)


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
    cache: str = "none"  # the format of an fp8 k and v
    form: str = "none"  # beside those, "pe16": a 16-bit k_pe; "rows": that, and scales by token

    def __post_init__(self) -> None:
        channels = CHANNELS.get((self.head_dim, self.latent))
        rows = () if channels is None else channels.choices(self.cache, self.form)
        if self.dtype not in DTYPES or self.rows not in rows or (self.form, self.dtype) == _UNUSED:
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
            f"{space}::Fp8::{self.cache}",
            f"{space}::CacheForm::{self.form}",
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
    for dtype, cache, form, ((head_dim, latent), channels) in itertools.product(
        DTYPES, CACHES, _FORMS, CHANNELS.items()
    ):
        for rows in channels.choices(cache, form) if (form, dtype) != _UNUSED else ():
            yield GatherSpec(dtype, head_dim, rows, latent, cache, form)
    yield from map(CombineSpec, DTYPES)
