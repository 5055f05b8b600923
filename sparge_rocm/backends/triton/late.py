"""Values that each run of a plan works out anew, and the straight-line function that does so."""

import functools
import operator
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch


class Late:
    """`function(*arguments)`, where the function, the arguments and their members may be `Late`.

    It has no arithmetic and no truth value, so that a plan cannot depend on one by accident.
    """

    __slots__ = ("arguments", "function")

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.function, self.arguments = function, arguments

    def __bool__(self) -> bool:
        raise TypeError("a Late value is not known while a plan is made")

    def item(self, index: int) -> "Late":
        return Late(operator.getitem, self, index)


PROBLEM, RESULTS, WORKSPACE, STREAM = _PARAMETERS = tuple(Late(None) for _ in range(4))
"""The arguments of a run."""

Replay = Callable[[Any, Sequence[torch.Tensor], torch.Tensor, Any], None]


def has_late(value: Any) -> bool:
    return isinstance(value, Late) or (isinstance(value, tuple) and any(map(has_late, value)))


def evaluate(value: Any, problem: Any) -> Any:
    """What a value that depends on `PROBLEM` alone is for this problem."""
    if value is PROBLEM:
        return problem
    if isinstance(value, Late):
        return value.function(*(evaluate(x, problem) for x in value.arguments))
    return value


def assemble(steps: Sequence[Late]) -> Replay:
    """One function that takes the steps in order, and works out each value that they share once.

    It is generated, since a loop over the steps would take longer than the launches among them.
    """
    names = {id(late): f"p{position}" for position, late in enumerate(_PARAMETERS)}
    variables: dict[str, str] = {}  # by the call that gives their value
    constants: dict[str, Any] = {}
    lines = ["def replay(p0, p1, p2, p3):"]

    def call(late: Late) -> str:
        if late.function is getattr:
            return f"{source(late.arguments[0])}.{late.arguments[1]}"
        arguments = list(map(source, late.arguments))
        if late.function is operator.add or late.function is operator.getitem:
            return ("{} + {}" if late.function is operator.add else "{}[{}]").format(*arguments)
        return f"{source(late.function)}({', '.join(arguments)})"

    def source(value: Any) -> str:
        if id(value) in names:
            return names[id(value)]
        if isinstance(value, Late):
            if (text := call(value)) not in variables:
                variables[text] = f"v{len(variables)}"
                lines.append(f"    {variables[text]} = {text}")
            return names.setdefault(id(value), variables[text])
        if has_late(value):
            return f"({', '.join(map(source, value))},)"
        constants[name := f"c{len(constants)}"] = value
        return names.setdefault(id(value), name)

    for step in steps:
        text = call(step)
        lines.append(f"    {text}")
    exec(_compile("\n".join([*lines, "    pass"])), constants)
    return constants.pop("replay")


@functools.lru_cache(maxsize=64)
def _compile(source: str) -> CodeType:
    """Plans for different lengths mostly differ in their constants alone."""
    return compile(source, "<sparge_rocm launches>", "exec")
