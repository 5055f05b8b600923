"""The part of `codegen report` that shows the modelled cycles of whole calls, launch by launch."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from tqdm import tqdm

from sparge_rocm.cli._call_timing import CallTiming, contenders, time_call, time_trial
from sparge_rocm.cli._calls import CALLS
from sparge_rocm.cli._table import table
from sparge_rocm.cli._timing_cells import LOOP_LEGEND, SHARE_TITLES, hot_loop, shares
from sparge_rocm.codegen._spec import KernelSpec

_TITLES = ("resident", "cycles", *SHARE_TITLES, "findings")
_LEGEND = """\
Modelled, not measured: a compute unit's cycles in every launch of a kernel, though not in PyTorch's
own operations. The shares are those of a launch's longest workgroup, and "MFMA %" also counts
products of padding. "resident" counts workgroups. Cycles are not a time."""
_PEER_LEGEND = """\
AMD's assembly is dense, and only its main kernel counts. It leaves out some of the waits that the
emulator asks for, which are its findings."""


def of_calls(names: Sequence[str], backend: str | None, with_loop: bool) -> str:
    """Without a back end, both, and AMD's assembly where it has such a kernel."""
    sections: list[str] = []
    timed = functools.cache(time_call)
    for name in tqdm(names, "Modelling", unit="call", delay=10):
        results = {each: timed(name, each) for each in ([backend] if backend else contenders(name))}
        call = CALLS[name]
        heading = f"{name}: {call.description}. Cycles for each {call.unit}."
        wholes = {each: timed(call.against, each) for each in results if call.against}
        sections += _section(heading, "kernels", results, with_loop, call.against, wholes)
    has_peers = backend is None and any(CALLS[name].peers for name in names)
    return _joined([*sections, f"{_LEGEND}\n{_PEER_LEGEND}" if has_peers else _LEGEND], with_loop)


def of_instances(specs: Sequence[KernelSpec], with_loop: bool) -> str:
    results = {
        spec.name.removeprefix("sparge_"): time_trial(spec)
        for spec in tqdm(specs, "Modelling", unit="kernel", delay=10)
    }
    heading = "Cycles in a trial of `doctor --check`, which is short and ragged. See also --call."
    return _joined([*_section(heading, "instance", results, with_loop), _LEGEND], with_loop)


def _section(
    heading: str,
    title: str,
    results: Mapping[str, CallTiming | None],
    with_loop: bool,
    against: str | None = None,
    wholes: Mapping[str, CallTiming | None] = {},
) -> Iterator[str]:
    """`wholes` are the results of the call `against`."""

    def share(cycles: float, name: str) -> str:
        return f"{cycles / whole.cycles:.2%}" if (whole := wholes.get(name)) else ""

    rows = [[title, *_TITLES, f"of {against}" if against else ""]]
    for name, result in results.items():
        if result is None:
            rows.append([f"{name} has none", *[""] * len(_TITLES), ""])
            continue
        if with_loop:
            yield f"{name}\n{hot_loop(result.main)}"
        blank = [""] * len(SHARE_TITLES)
        total, findings = f"{result.cycles:.0f}", str(len(result.findings))
        rows.append([name, "", total, *blank, findings, share(result.cycles, name)])
        for kernel, timing in result.launches:
            cycles = timing.total_cycles / result.units
            label = f"  {kernel.removeprefix('sparge_')}"
            cells = str(timing.resident), f"{cycles:.0f}", *shares(timing)
            rows.append([label, *cells, "", share(cycles, name)])
    yield "\n".join([heading, *map(str.rstrip, table(rows).splitlines())])


def _joined(sections: Sequence[str], with_loop: bool) -> str:
    return "\n\n".join(sections) + (f"\n{LOOP_LEGEND}" if with_loop else "")
