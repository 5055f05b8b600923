"""A pickle names the module of each class, so modules that a release had stay as aliases.

They load nothing until a pickle asks for a class.
"""

import pkgutil
import sys
from types import ModuleType

_MOVED = {
    "_call": {"Band": "_core.options:Window"},
    "_cells": {
        "Cells": "_patterns.migrations:OldElementMasks",
        "Listing": "_patterns.flex:FlexBlocks",
    },
    "_config": {"SpargeConfig": "_core.config:SpargeConfig"},
    "_pattern": {"BlockPattern": "_patterns.migrations:OldBlockPattern"},
    "_ranges": {},
    "_ranges._plan": {
        "RangePlan": "_patterns.migrations:OldRangePlan",
        "Tables": "_patterns.range_plan:Tables",
    },
    "_streams": {"Streams": "_patterns.migrations:OldKeyIndex"},
    "_tiles": {"Lists": "_patterns.migrations:OldBlockLut"},
    "_token_order": {"TokenOrder": "_patterns.token_order:TokenOrder"},
}


class _Alias(ModuleType):
    def __getattr__(self, name: str) -> object:
        moved = _MOVED[self.__name__.removeprefix("sparge_rocm.")]
        if name not in moved:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"sparge_rocm.{moved[name]}")


def register() -> None:
    for old in _MOVED:
        sys.modules[f"sparge_rocm.{old}"] = _Alias(f"sparge_rocm.{old}")
