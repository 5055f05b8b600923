"""Every instance that the library can use, and how to choose among them."""

import dataclasses
from collections.abc import Iterable
from fnmatch import fnmatchcase

from . import _attention, _backward, _gather, _prediction, _sets
from ._spec import KernelSpec


def instances() -> list[KernelSpec]:
    return [
        *_prediction.instances(),
        *_prediction.ragged_instances(),
        *_attention.instances(),
        *_attention.lut_instances(),
        *_attention.varlen_instances(),
        *_backward.instances(),
        *_gather.instances(),
    ]


def select(filters: Iterable[str]) -> list[KernelSpec]:
    """The instances that pass the filters; all, if there are none.

    `field=value,value` removes the instances that have that field with another value, so
    "dtype=fp16" leaves everything that fp16 calls need. Any other filter is the name of a set, or a
    part of an instance's, with shell wildcards. An instance must match one of those, if any.
    """
    filters, everything = list(filters), instances()
    chosen = everything
    for term in filters:
        if "=" in term:
            field, values = _parse(term, everything)
            chosen = [spec for spec in chosen if _fields(spec).get(field, values[0]) in values]
    if names := [term for term in filters if "=" not in term]:
        for name in names:
            if not any(_matches(spec, name) for spec in everything):
                raise ValueError(
                    f"No instance's name contains {name!r}; `sparge-rocm codegen list` shows the "
                    f"names, and the sets are {' and '.join(_sets.NAMES)}"
                )
        chosen = [spec for spec in chosen if any(_matches(spec, name) for name in names)]
    if not chosen:
        raise ValueError(f"No instance passes all of {' '.join(filters)}; drop one of the filters")
    return chosen


def choices(specs: Iterable[KernelSpec]) -> dict[str, list[str]]:
    """The values that each field takes, as filters spell them."""
    seen: dict[str, dict[str, None]] = {}
    for spec in specs:
        for field, value in _fields(spec).items():
            seen.setdefault(field, {})[value] = None
    return {field: list(values) for field, values in seen.items()}


def _matches(spec: KernelSpec, name: str) -> bool:
    return _sets.holds(name, spec) if name in _sets.NAMES else fnmatchcase(spec.name, f"*{name}*")


def _fields(spec: KernelSpec) -> dict[str, str]:
    fields = {"family": spec.family, **dataclasses.asdict(spec)}
    return {field: str(value).lower() for field, value in fields.items()}


def _parse(term: str, specs: list[KernelSpec]) -> tuple[str, list[str]]:
    field, _, text = term.partition("=")
    known, values = choices(specs), text.lower().split(",")
    if field not in known:
        raise ValueError(f"{term}: no instance has a field {field!r}; use {', '.join(known)}")
    for value in values:
        if value not in known[field]:
            raise ValueError(f"{term}: {field} is never {value!r}; use {', '.join(known[field])}")
    return field, values
