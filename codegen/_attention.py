"""The instances of the attention kernel."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from ._code_object import WAVE_SIZE
from ._spec import KernelSpec, labelled

_CHOICES = {
    "pipeline": ("vsa", "jenga"),
    "dtype": ("fp16", "bf16"),
    "head_dim": (64, 128),
    "block_m": (64, 128, 256),
    "masked": (False, True),
    "pv_skip": ("none", "warp", "block"),
    "quant": ("none", "int8", "int8_fp8"),
    "fill": (False, True),
    "mfma16": (False, True),
}

# Vector combining widens loads of neighbouring members, which then end up in scratch.
# SLP pairs up the products that should each become one rounding instruction.
# Structurising branches that all lanes take alike keeps both sides' scores in registers.
PIPELINE_FLAGS = (
    *("-mllvm", "-disable-vector-combine"),
    "-fno-slp-vectorize",
    *("-mllvm", "-structurizecfg-skip-uniform-regions"),
)


@dataclass(frozen=True)
class AttentionSpec(KernelSpec):
    """An unmasked instance still handles a ragged last tile. 8-bit and fill ones are masked."""

    family: ClassVar[str] = "attention"
    header: ClassVar[str] = "kernels/attention/block_fwd.hpp"
    type_fields: ClassVar[tuple[str, ...]] = ("dtype", "block_m", "quant")

    pipeline: str = "vsa"
    dtype: str = "fp16"
    head_dim: int = labelled("d", 128)
    block_m: int = labelled("m", 128)
    masked: bool = False
    pv_skip: str = labelled("skip", "none")
    quant: str = "none"
    fill: bool = False
    mfma16: bool = False  # 16 x 16 MFMAs in place of 32 x 32

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"No attention kernel has {name}={value!r}: use one of {choices}")
        if self.quant != "none" and not self.masked:
            raise ValueError(f"quant={self.quant!r} has no unmasked kernel: use masked=True")
        if self.fill and not self.masked:
            raise ValueError("fill=True has no unmasked kernel: use masked=True")
        if self.mfma16 and not has_mfma16(self.head_dim, self.quant):
            raise ValueError("mfma16=True is for head_dim=128 and quant='none' only")

    @property
    def block_n(self) -> int:
        return 64 if self.block_m == 256 else 128

    @property
    def flags(self) -> tuple[str, ...]:
        return PIPELINE_FLAGS

    @property
    def kernel_type(self) -> str:
        space = "sparge::attention"
        choices = (
            f"ck_tile::{self.dtype}_t",
            f"/*HeadDim=*/{self.head_dim}",
            f"/*BlockM=*/{self.block_m}",
            f"/*BlockN=*/{self.block_n}",
            f"/*MfmaSize=*/{16 if self.mfma16 else 32}",
            f"{space}::Traversal::{self.pipeline}",
            f"/*Masked=*/{str(self.masked).lower()}",
            f"{space}::PvSkip::{self.pv_skip}",
            f"{space}::Quant::{self.quant}",
            f"/*Fill=*/{str(self.fill).lower()}",
        )
        return f"{space}::Kernel<{space}::Config<\n    " + ",\n    ".join(choices) + ">>"


@dataclass(frozen=True)
class StockDenseSpec(KernelSpec):
    """CK's own dense kernel (fp16, d = 128, qr_async). It serves only for comparison."""

    family: ClassVar[str] = "stock_ck_dense"
    header: ClassVar[str] = "kernels/attention/stock_dense.hpp"

    block_m: int = labelled("m", 128)
    mfma: int = labelled("mfma", 32)  # rows of the MFMA, and so of a wave

    @property
    def threads(self) -> int:
        return self.block_m // self.mfma * WAVE_SIZE

    @property
    def kernel_type(self) -> str:
        return f"sparge::stock::Kernel</*BlockM=*/{self.block_m}, /*Mfma=*/{self.mfma}>"


def has_mfma16(head_dim: int, quant: str) -> bool:
    """Elsewhere the softmax is the limit, and less of it fits behind a small MFMA."""
    return head_dim == 128 and quant == "none"


def instances() -> Iterator[AttentionSpec]:
    for values in itertools.product(*_CHOICES.values()):
        with contextlib.suppress(ValueError):  # choices that do not go together
            yield AttentionSpec(*values)  # type: ignore[arg-type]
