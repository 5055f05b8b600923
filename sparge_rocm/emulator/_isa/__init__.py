"""The gfx942 instruction set. Each module registers the mnemonics that it can decode."""

from . import _control, _lanes, _lds, _matrix, _packed, _scalar, _vector, _vmem
from ._decoder import Registers, Step, decode
from ._indexing import with_indexing

__all__ = [
    "Registers",
    "Step",
    "_control",
    "_lanes",
    "_lds",
    "_matrix",
    "_packed",
    "_scalar",
    "_vector",
    "_vmem",
    "decode",
    "with_indexing",
]
