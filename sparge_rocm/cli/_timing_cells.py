"""A launch's modelled cycles, as `codegen report` prints them."""

from sparge_rocm.cli._table import table
from sparge_rocm.emulator._timing import CAUSES, Timing

SHARE_TITLES = ("MFMA %", *CAUSES, "LDS %")

_LOOP_TITLES = ("address  instruction", "runs", "held", "banks", "idle %", "cause")
LOOP_LEGEND = """
"runs" counts all waves. "held" is a wave's mean cycles at the instruction, of which 4 are the
least, and "banks" its cycles in LDS. "idle %" is the share of all cycles in which a matrix pipe
stands idle on its account."""
_HOT_SHARE = 0.2  # of the most executions that any instruction has
_TEXT_WIDTH = 72


def shares(timing: Timing) -> list[str]:
    stalls = (timing.stalls[cause] / timing.cycles for cause in CAUSES)
    return [f"{100 * share:.1f}" for share in (timing.mfma_busy, *stalls, timing.lds_busy)]


def hot_loop(timing: Timing) -> str:
    """The instructions that run most often, in order, each with its part of the stalls."""
    least = _HOT_SHARE * max(each.executions for each in timing._profile)
    rows, elsewhere = [], 0.0
    for instruction, executions, held, stalls, banks in timing._profile:
        idle = 100 * sum(stalls.values()) / timing.cycles
        if executions < least:
            elsewhere += idle
            continue
        blamed = [f"{idle:.2f}", max(stalls, key=stalls.__getitem__)] if idle >= 0.005 else ["", ""]
        text = f"{instruction.address:7x}  {instruction.text[:_TEXT_WIDTH]}"
        rows.append(
            [text, str(executions), f"{held:.0f}", f"{banks:.3g}" if banks else "", *blamed]
        )
    lines = table([_LOOP_TITLES, *rows, ["all others", "", "", "", f"{elsewhere:.2f}", ""]])
    return "\n".join(map(str.rstrip, lines.splitlines()))
