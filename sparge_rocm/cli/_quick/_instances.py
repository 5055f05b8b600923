"""The CK instances behind the default calls, which are built together and run in their trials."""

import dataclasses
import functools
from collections.abc import Sequence

import torch

from sparge_rocm.backends.ck.trials import Trial
from sparge_rocm.cli import _check
from sparge_rocm.cli._quick._calls import HEAD_DIM
from sparge_rocm.cli._quick._steps import Result, State
from sparge_rocm.codegen import _build, _catalog
from sparge_rocm.codegen._spec import KernelSpec

_PLAIN = {"softcap": False, "cache": "none", "mfma16": False}


@functools.cache
def trials() -> dict[str, list[Trial]]:
    """By family. The large ones have batches and long rows, which the calls' checks lack."""
    found: dict[str, list[Trial]] = {}
    for trial in _check.trials_for(list(filter(_is_used, _catalog.select(["default-bf16"])))):
        family = type(trial).__module__.rpartition(".")[2]
        found.setdefault(family, []).append(dataclasses.replace(trial, size="large"))
    return found


def build(arch: str, jobs: int | None) -> Result:
    used = (spec for family in trials().values() for trial in family for spec in trial.specs())
    specs = list(dict.fromkeys(used))
    new = sum(not _build.is_built(spec, arch) for spec in specs)
    _build.build_all(specs, arch, jobs)
    return Result(State.PASSED, f"{len(specs)} instances for {arch}, of which {new} were new")


def run(family: Sequence[Trial], memory: torch.device) -> Result:
    outcomes = {trial: trial.run(memory) for trial in family}
    if faults := [f"{trial}: {fault}" for trial, (_, fault) in outcomes.items() if fault]:
        return Result(State.FAILED, f"{len(faults)} of {len(family)} trials", faults)
    worst = max(outcome.error for outcome in outcomes.values())
    return Result(State.PASSED, f"{len(family)} trials, {worst:.0%} of the allowed error")


def _is_used(spec: KernelSpec) -> bool:
    wanted = _PLAIN | ({"latent": True} if spec.family == "gather" else {"head_dim": HEAD_DIM})
    return all(getattr(spec, field, value) == value for field, value in wanted.items())
