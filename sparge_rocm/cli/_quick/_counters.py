"""Hardware counters, from rocprofv3. This follows its manual, and has never run on it."""

import csv
import os
import shutil
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

import sparge_rocm
from sparge_rocm.cli import _devices
from sparge_rocm.cli._bench._cases import make_inputs
from sparge_rocm.cli._quick._steps import Result, State, apart
from sparge_rocm.cli._quick._timings import Workload
from sparge_rocm.cli._table import table

# Few enough for one pass. The first two are percentages, and the last counts cycles.
COUNTERS = ("MfmaUtil", "LDSBankConflict", "TCC_HIT_sum", "TCC_MISS_sum", "GRBM_GUI_ACTIVE")

_CALLS = 3
_KERNELS_SHOWN = 8
_NAME_WIDTH = 60


def profiler() -> str | None:
    folders = [*os.get_exec_path(), str(_devices.rocm_root() / "bin")]
    return shutil.which("rocprofv3", path=os.pathsep.join(folders))


def collect(function: Callable[[], Result], seconds: float) -> Result:
    """The means over each kernel's launches, for the kernels that `function` spends most in."""
    program = profiler()
    assert program is not None
    with tempfile.TemporaryDirectory(prefix="sparge_rocm-") as folder:
        output = "--output-format", "csv", "--output-directory", folder
        result = apart(function, seconds, under=(program, "--pmc", *COUNTERS, *output, "--"))
        files = Path(folder).rglob("*counter_collection.csv")
        rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    if not rows:
        return Result(State.FAILED, f"{program} wrote no counters")
    try:
        return result._replace(details=[*_summary(rows).splitlines(), *result.details])
    except KeyError as error:
        return Result(State.FAILED, f"its CSV file has no column {error}", [",".join(rows[0])])


def attend(work: Workload, backend: str, device: torch.device) -> Result:
    q, k, v = (x.transpose(1, 2) for x in make_inputs(work.case, device)[:3])
    for _ in range(_CALLS):
        out = sparge_rocm.attn(
            q, k, v, is_causal=work.causal, topk=work.topk, layout="bshd", backend=backend
        )
    return Result(State.PASSED if out.isfinite().all() else State.FAILED, str(work))


def _summary(rows: Iterable[dict[str, str]]) -> str:
    """The file has a row for each launch and counter."""
    kernels: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        kernels[row["Kernel_Name"]][row["Counter_Name"]].append(float(row["Counter_Value"]))
    busiest = sorted(kernels, key=lambda name: -sum(kernels[name][COUNTERS[-1]]))
    lines = [["kernel", "launches", *COUNTERS]]
    for name in busiest[:_KERNELS_SHOWN]:
        values = [kernels[name][counter] for counter in COUNTERS]
        means = (f"{statistics.fmean(each):.4g}" if each else "-" for each in values)
        lines.append([name[:_NAME_WIDTH], str(max(map(len, values))), *means])
    return table(lines)
