"""On a real GPU a trial runs in a child process, whose fault leaves this one working."""

import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from sparge_rocm._core.isolation import ChildError, run_isolated
from sparge_rocm.backends.ck import self_check
from sparge_rocm.backends.ck.trials import Outcome
from sparge_rocm.codegen import _storage


@dataclass(frozen=True)
class StandIn:
    """A trial without kernels."""

    does: str
    runs: str = os.devnull

    def specs(self):
        return []

    def run(self, device):
        with Path(self.runs).open("a") as file:
            print(os.getpid(), file=file)
        if self.does == "abort":
            os.write(2, b"Memory access fault by GPU\n")
            os.abort()
        if self.does == "stray":  # it spoils the process's context for good
            torch.zeros(1, device=device)[torch.tensor([2**40], device=device)].item()
        if self.does == "run out":
            raise torch.OutOfMemoryError("none left")
        return Outcome(0.0, "it is off" if self.does == "disagree" else None)


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    monkeypatch.setenv(_storage.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(self_check, "_run_here", self_check._run_apart)

    def ask(trial, memory="cpu"):
        return self_check._verdict(
            trial, SimpleNamespace(memory=torch.device(memory), arch="gfx942")
        )

    return ask


def test_a_pass_is_kept_for_later_processes(verdict, tmp_path):
    trial = StandIn("pass", str(tmp_path / "runs"))
    assert [verdict(trial), verdict(trial)] == [None, None]
    (child,) = (tmp_path / "runs").read_text().split()
    assert int(child) != os.getpid()


@pytest.mark.parametrize(
    ("does", "said"), [("abort", "(Aborted). Memory access fault"), ("disagree", "it is off")]
)
def test_a_failure_is_a_reason_and_is_not_kept(verdict, tmp_path, does, said):
    assert said in verdict(StandIn(does))
    assert list(tmp_path.rglob("*.check")) == []


def test_a_full_device_is_no_verdict(verdict):
    with pytest.raises(torch.OutOfMemoryError, match="none left"):
        verdict(StandIn("run out"))


def test_a_hang_ends():
    with pytest.raises(ChildError, match=r"did not finish in 0\.5 s"):
        run_isolated(partial(time.sleep, 600), 0.5)


@pytest.mark.gpu
def test_a_fault_on_the_gpu_leaves_it_usable(verdict):
    assert "cannot be built or run" in verdict(StandIn("stray"), "cuda:0")
    assert verdict(StandIn("pass"), "cuda:0") is None
    assert torch.ones(3, device="cuda").sum().item() == 3
