"""The instructions of gfx942 and gfx950. Each module registers the mnemonics that it can decode."""

from . import _control, _lanes, _lds, _matrix, _narrow_floats, _packed, _scalar, _vector, _vmem
from ._decoder import Registers, Step, decode
from ._indexing import with_indexing
from ._matrix import is_wide, passes

__all__ = [
    "Registers",
    "Step",
    "_control",
    "_lanes",
    "_lds",
    "_matrix",
    "_narrow_floats",
    "_packed",
    "_scalar",
    "_vector",
    "_vmem",
    "decode",
    "is_wide",
    "passes",
    "with_indexing",
]
