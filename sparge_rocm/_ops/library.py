"""Define a `torch.library` op, with its schema, fake and autograd, from a NamedTuple of arguments.

Nested NamedTuples are flattened into the schema. An optional one must hold only tensors, and start
with one that it always has.
"""

import operator
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from sparge_rocm._core.problem import Grads, with_unit_stride
from sparge_rocm._core.torch_internals import can_skip_dispatcher, has_tangent
from sparge_rocm._core.util import SymInt

_Arguments = TypeVar("_Arguments", bound=tuple[Any, ...])
_Results = TypeVar("_Results")

_LIBRARY = torch.library.Library("sparge_rocm", "DEF")
_GRADS = ("grads.out", "grads.d_out", "grads.d_lse")
_SCHEMA_TYPES: dict[object, str] = {
    torch.Tensor: "Tensor",
    torch.dtype: "ScalarType",
    bool: "bool",
    int: "int",
    SymInt: "SymInt",
    float: "float",
    str: "str",
    tuple[int, ...]: "int[]",
    tuple[float, ...]: "float[]",
}


class _Field(NamedTuple):
    name: str
    kind: Any  # a key of _SCHEMA_TYPES, or a NamedTuple
    optional: bool
    members: tuple[Any, ...]  # a NamedTuple's own `_Field`s


def define_op(
    name: str,
    arguments: type[_Arguments],
    returns: str,
    run: Callable[[_Arguments], _Results],
    fake: Callable[[_Arguments], _Results],
    *,
    backward: Callable[[_Arguments, Grads], Sequence[torch.Tensor]] | None = None,
    saves: Callable[[_Arguments], _Arguments] = lambda arguments: arguments,
    mutates: Sequence[str] = (),
    also_reads: Sequence[str] = (),
    tags: Sequence[torch.Tag] = (),
) -> Callable[[_Arguments], _Results]:
    """The op `sparge_rocm::name`, as a function that calls `run` itself when nothing observes it.

    Args:
        returns: As a schema writes it.
        fake: Allocates the results without touching a value.
        backward: For an op that returns (out, lse): the gradients of its leading tensors.
        saves: The part of the arguments that `backward` needs.
        mutates: The names of the tensors that the op writes.
        also_reads: Tensors in an optional tuple that autograd or a mode may be following.
    """
    root = _describe("", arguments)
    declared = ", ".join(_declarations(root, mutates))
    _LIBRARY.define(f"{name}({declared}) -> {returns}", tags=tuple(tags))
    qualified = f"sparge_rocm::{name}"
    _LIBRARY.impl(name, lambda *flat: run(_rebuild(root, iter(flat))), "CompositeExplicitAutograd")
    torch.library.register_fake(
        qualified, lambda *flat: fake(_rebuild(root, iter(flat))), lib=_LIBRARY
    )
    if backward is not None:
        _register_autograd(qualified, root, backward, saves)
    overload = getattr(torch.ops.sparge_rocm, name).default
    tensors_of = operator.attrgetter(*_tensor_paths(root), *also_reads)
    carries_gradients = backward is not None or bool(mutates)

    def op(given: _Arguments) -> _Results:
        tracing = torch.compiler.is_compiling()
        tensors = _tensors_in(_flatten(root, given)) if tracing else tensors_of(given)
        if carries_gradients and has_tangent(tensors):  # an op would drop it without a word
            raise NotImplementedError(
                "an input has a forward-mode tangent, but sparse attention has a backward pass only"
            )
        if tracing or not can_skip_dispatcher(tensors):
            return overload(*_flatten(root, given))
        return run(given)

    return op


def define_backward_op(
    name: str,
    arguments: type[_Arguments],
    run: Callable[[_Arguments], list[torch.Tensor]],
    fake: Callable[[_Arguments], list[torch.Tensor]],
    tags: Sequence[torch.Tag] = (),
) -> Callable[[_Arguments], list[torch.Tensor]]:
    """An op that returns gradients. Its arguments have `grads`."""
    op = define_op(name, arguments, "Tensor[]", run, fake, tags=tags, also_reads=_GRADS)
    torch.library.register_autograd(f"sparge_rocm::{name}", _no_second_derivative, lib=_LIBRARY)
    return op


def lse_dtype(q: torch.Tensor) -> torch.dtype:
    """Public functions round lse to fp32, but merging float64 results needs all of it."""
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def as_kernels_read(grads: Grads) -> Grads:
    out, lse, d_out, d_lse = grads
    return Grads(
        with_unit_stride(out), lse.contiguous(), with_unit_stride(d_out), d_lse.contiguous()
    )


def empty_like_tokens(x: torch.Tensor, channels: int, bshd: bool) -> torch.Tensor:
    """A result for each token of a [B, H, S, D] tensor."""
    batch, heads, tokens, _ = x.shape
    if bshd:
        return x.new_empty(batch, tokens, heads, channels)
    return x.new_empty(batch, heads, tokens, channels)


def _no_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError("sparge_rocm's attention has no second derivative")


def _describe(name: str, annotation: Any) -> _Field:
    optional = type(None) in typing.get_args(annotation)
    kind = typing.get_args(annotation)[0] if optional else annotation
    if kind in _SCHEMA_TYPES:
        return _Field(name, kind, optional, ())
    hints = typing.get_type_hints(kind, include_extras=True)
    return _Field(name, kind, optional, tuple(_describe(*hint) for hint in hints.items()))


def _declarations(field: _Field, mutates: Sequence[str], optional: bool = False) -> Iterator[str]:
    for member in field.members:
        if member.members:
            for declaration in _declarations(member, (), optional or member.optional):
                yield declaration.replace(" ", f" {member.name}_")
        else:
            marks = f"({member.name}!)" * (member.name in mutates) + "?" * (
                optional or member.optional
            )
            yield f"{_SCHEMA_TYPES[member.kind]}{marks} {member.name}"


def _tensor_paths(field: _Field) -> Iterator[str]:
    """Optional tuples are left out: they hold integer tables, or are `Grads`."""
    for member in field.members:
        if member.kind is torch.Tensor:
            yield member.name
        elif not member.optional:
            yield from (f"{member.name}.{path}" for path in _tensor_paths(member))


def _tensors_in(flat: list[Any]) -> list[torch.Tensor]:
    return [x for x in flat if isinstance(x, torch.Tensor)]


def _flatten(field: _Field, value: Any) -> list[Any]:
    if value is None:
        return [None] * len(field.members)
    flat = []
    for member, item in zip(field.members, value, strict=True):
        flat += _flatten(member, item) if member.members else [item]
    return flat


def _rebuild(field: _Field, flat: Iterator[Any]) -> Any:
    items = []
    for member in field.members:
        item = _rebuild(member, flat) if member.members else next(flat)
        items.append(tuple(item) if type(item) is list else item)
    return None if field.optional and items[0] is None else field.kind._make(items)


def _register_autograd(
    qualified: str,
    root: _Field,
    backward: Callable[[Any, Grads], Sequence[torch.Tensor]],
    saves: Callable[[Any], Any],
) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        flat = _flatten(root, saves(_rebuild(root, iter(inputs))))
        tensors = {place: x for place, x in enumerate(flat) if isinstance(x, torch.Tensor)}
        ctx.places = list(tensors)
        ctx.settings = [None if place in tensors else x for place, x in enumerate(flat)]
        ctx.save_for_backward(*output, *tensors.values())

    def differentiate(ctx: Any, d_out: torch.Tensor, d_lse: torch.Tensor) -> tuple[Any, ...]:
        (out, lse, *tensors), flat = ctx.saved_tensors, list(ctx.settings)
        for place, x in zip(ctx.places, tensors, strict=True):
            flat[place] = x
        gradients = backward(_rebuild(root, iter(flat)), Grads(out, lse, d_out, d_lse))
        return *gradients, *[None] * (len(flat) - len(gradients))

    torch.library.register_autograd(qualified, differentiate, setup_context=save, lib=_LIBRARY)
