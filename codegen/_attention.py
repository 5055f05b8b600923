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
    "head_dim": (64, 128, 192),
    "block_m": (64, 128, 256),
    "masked": (False, True),
    "pv_skip": ("none", "warp", "block"),
    "quant": ("none", "int8", "int8_fp8"),
    "fill": (False, True),
    "mfma16": (False, True),
}

# What patterns lower to: (element masks, block_m, block_n, softcap).
LUT_FORMS = (
    *(("boxes", size, size, softcap) for size in (64, 128) for softcap in (False, True)),
    *(("bitmasks", block_m, block_n, False) for block_m in (64, 128) for block_n in (64, 128)),
)

# The formats of a ragged batch's cache: Q's dtype, float8_e4m3fn and float8_e4m3fnuz.
CACHES = ("none", "fn", "fnuz")

_SPACE = "sparge::attention"

# Vector combining widens loads of neighbouring members, which then end up in scratch.
# SLP pairs up the products that should each become one rounding instruction.
# Structurising branches that all lanes take alike keeps both sides' scores in registers.
PIPELINE_FLAGS = (
    *("-mllvm", "-disable-vector-combine"),
    "-fno-slp-vectorize",
    *("-mllvm", "-structurizecfg-skip-uniform-regions"),
)
# Arguments that are loaded together stay in scalar registers together, and are spilled together.
_FLAGS = (*PIPELINE_FLAGS, "-mllvm", "-amdgpu-load-store-vectorizer=0")


@dataclass(frozen=True)
class AttentionSpec(KernelSpec):
    """An unmasked instance still handles a ragged last tile. 8-bit and fill ones are masked.

    With `head_dim=192`, V has 128 channels.
    """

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
        form = self.pipeline, self.block_m, self.pv_skip, self.quant
        if self.head_dim == 192 and form != ("vsa", 128, "none", "none"):
            raise ValueError(
                "head_dim=192 is for pipeline='vsa' and block_m=128, with no pv_skip or quant"
            )

    @property
    def block_n(self) -> int:
        return 64 if self.block_m == 256 else 128

    @property
    def flags(self) -> tuple[str, ...]:
        return _FLAGS

    @property
    def kernel_type(self) -> str:
        return f"{_SPACE}::Kernel<{_config(self, self.block_n)}>"


@dataclass(frozen=True)
class LutSpec(KernelSpec):
    """The same kernel over a given LUT with element masks: ranges, or a `mask_mod`."""

    family: ClassVar[str] = "lut_fwd"
    header: ClassVar[str] = AttentionSpec.header
    type_fields: ClassVar[tuple[str, ...]] = ("dtype", "block_m")

    element_masks: str = "boxes"
    dtype: str = "fp16"
    head_dim: int = labelled("d", 128)
    block_m: int = labelled("m", 128)
    block_n: int = labelled("n", 128)
    softcap: bool = False

    @property
    def flags(self) -> tuple[str, ...]:
        return _FLAGS

    @property
    def kernel_type(self) -> str:
        spec = AttentionSpec("vsa", self.dtype, self.head_dim, self.block_m, masked=True)
        return f"{_SPACE}::Kernel<{_config(spec, self.block_n, self.element_masks, self.softcap)}>"


@dataclass(frozen=True)
class VarlenSpec(KernelSpec):
    """The same kernel over a ragged batch, packed or paged. It masks, and fills if given a map."""

    family: ClassVar[str] = "varlen_fwd"
    header: ClassVar[str] = "kernels/attention/varlen_fwd.hpp"
    type_fields: ClassVar[tuple[str, ...]] = ("dtype",)

    dtype: str = "fp16"
    head_dim: int = labelled("d", 128)
    cache: str = "none"
    softcap: bool = False

    @property
    def flags(self) -> tuple[str, ...]:
        return _FLAGS

    @property
    def kernel_type(self) -> str:
        spec = AttentionSpec("vsa", self.dtype, self.head_dim, masked=True, fill=True)
        config = _config(spec, spec.block_n, softcap=self.softcap)
        return f"{_SPACE}::VarlenKernel<{config},\n    {_SPACE}::Fp8::{self.cache}>"


@dataclass(frozen=True)
class VarlenCombineSpec(KernelSpec):
    """Joins the results of a ragged batch's split blocks. `head_dim` is V's."""

    family: ClassVar[str] = "varlen_combine"
    header: ClassVar[str] = "kernels/attention/varlen_combine.hpp"

    dtype: str = "fp16"
    head_dim: int = labelled("d", 128)

    @property
    def kernel_type(self) -> str:
        return f"{_SPACE}::VarlenCombineKernel<ck_tile::{self.dtype}_t, {self.head_dim}>"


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


def _config(
    spec: AttentionSpec, block_n: int, element_masks: str = "none", softcap: bool = False
) -> str:
    choices = (
        f"ck_tile::{spec.dtype}_t",
        f"/*HeadDim=*/{spec.head_dim}",
        f"/*BlockM=*/{spec.block_m}",
        f"/*BlockN=*/{block_n}",
        f"/*MfmaSize=*/{16 if spec.mfma16 else 32}",
        f"{_SPACE}::Traversal::{spec.pipeline}",
        f"/*Masked=*/{str(spec.masked).lower()}",
        f"{_SPACE}::PvSkip::{spec.pv_skip}",
        f"{_SPACE}::Quant::{spec.quant}",
        f"/*Fill=*/{str(spec.fill).lower()}",
        f"{_SPACE}::ElementMasks::{element_masks}",
        f"/*Capped=*/{str(softcap).lower()}",
    )
    return f"{_SPACE}::Config<\n    " + ",\n    ".join(choices) + ">"


def has_mfma16(head_dim: int, quant: str) -> bool:
    """Elsewhere the softmax is the limit, and less of it fits behind a small MFMA."""
    return head_dim == 128 and quant == "none"


def instances() -> Iterator[AttentionSpec]:
    for values in itertools.product(*_CHOICES.values()):
        with contextlib.suppress(ValueError):  # choices that do not go together
            yield AttentionSpec(*values)  # type: ignore[arg-type]


def lut_instances() -> Iterator[LutSpec]:
    for dtype, head_dim in itertools.product(("fp16", "bf16"), (64, 128)):
        for element_masks, block_m, block_n, softcap in LUT_FORMS:
            yield LutSpec(element_masks, dtype, head_dim, block_m, block_n, softcap)


def varlen_instances() -> Iterator[VarlenSpec | VarlenCombineSpec]:
    for dtype in ("fp16", "bf16"):
        for head_dim, cache, softcap in itertools.product((64, 128, 192), CACHES, (False, True)):
            yield VarlenSpec(dtype, head_dim, cache, softcap)
        for head_dim in (64, 128):
            yield VarlenCombineSpec(dtype, head_dim)
