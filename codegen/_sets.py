"""Named sets of instances, to build ahead of time."""

import dataclasses

from ._spec import KernelSpec

NAMES = ("default-bf16", "default-fp16")
"""All that any function needs at that dtype, with a default config or just another rule."""

_DEFAULT_CONFIG = {"pipeline": "vsa", "pv_skip": "none", "quant": "none", "int8": False}
_DEFAULT_BLOCK = {"attention": {"block_m": 128}, "probe": {"block_n": 128}}
_ONLY_FOR_OTHER_CONFIGS = ("kstats", "kmean", "vstats", "vscale")


def holds(name: str, spec: KernelSpec) -> bool:
    wanted = {"dtype": name.removeprefix("default-"), **_DEFAULT_CONFIG}
    wanted |= _DEFAULT_BLOCK.get(spec.family, {})
    fields = dataclasses.asdict(spec)
    fits = all(fields.get(field, value) == value for field, value in wanted.items())
    return fits and spec.family not in _ONLY_FOR_OTHER_CONFIGS
