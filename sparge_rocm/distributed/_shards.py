"""One call, spread over a group. Whatever is wrong with it raises on every rank, so none hangs."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from sparge_rocm._api.attn import kernel_problem, prepare
from sparge_rocm._core import checks
from sparge_rocm._core.problem import BlockProblem
from sparge_rocm._patterns.block_pattern import BlockPattern
from sparge_rocm._validate import Request, parse
from sparge_rocm.backends import dispatch

_REFUSALS = (NotImplementedError, TypeError, ValueError)

_Function = TypeVar("_Function")


def eager(function: _Function) -> _Function:
    """Keep `torch.compile` out: lengths are read from tensors, and transfers outlive calls."""
    return torch.compiler.disable(function)


class Shards(NamedTuple):
    group: dist.ProcessGroup | None
    rank: int
    tokens_q: list[int]  # of each rank
    tokens_k: list[int]
    local: tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # [B, H, S, D] views
    whole: Request  # the call on one device; its q, k and v have the shapes but not the values

    @property
    def ranks(self) -> int:
        return len(self.tokens_q)


def agree(
    tensors: Sequence[torch.Tensor],
    group: dist.ProcessGroup | None,
    shards: Sequence[int] | None,
    arguments: Mapping[str, Any],
    own: Mapping[str, Any],
) -> Shards:
    """`arguments` are `attn`'s. `own` are the caller's other ones, which must agree too."""
    if not dist.is_initialized():
        raise ValueError("there is no process group; call torch.distributed.init_process_group")
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"group does not hold this process, rank {dist.get_rank()}")
    checks.tensor("q", tensors[0])
    if shards is None:
        local, tokens_q, tokens_k = _compare(tensors, group, arguments, own)
    else:
        local = _local(tensors, arguments)
        tokens_q = tokens_k = _stated(shards, local, rank, dist.get_world_size(group))

    assert local.v is not None
    operands = local.q, local.k, local.v
    q, k, v = map(stand_in, operands, map(sum, (tokens_q, tokens_k, tokens_k)))
    arguments = {**arguments, "scale": local.options.scale, "layout": "bhsd"}
    return Shards(group, rank, tokens_q, tokens_k, operands, whole_call(q, k, v, **arguments))


def stand_in(x: torch.Tensor, tokens: int) -> torch.Tensor:
    """A [B, H, S, D] tensor's shape at another length, without the memory."""
    return x.new_zeros(x.shape[3]).expand(*x.shape[:2], tokens, -1)


def whole_call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **arguments: Any) -> Request:
    """`attn`'s call on one device, checked alike on every rank."""
    whole = prepare(q, k, v, **arguments)
    if whole.problem.options.backend != "auto" and (problem := kernel_problem(whole)) is not None:
        dispatch.backend_for("block_fwd", problem)  # an idle rank would miss the refusal
    return whole


def with_tables(request: Request, cut: Callable[[torch.Tensor], torch.Tensor]) -> Request:
    """The request with part of its pattern. `cut` takes [B, H|1, query tiles, ..., key tiles]."""
    if (block_mask := request.problem.block_mask) is None:
        return request
    masks = request.element_masks
    masks = masks and masks.part(cut, request.problem)
    return request.with_problem(block_mask=cut(block_mask))._replace(
        element_masks=masks, pattern=None
    )


def _local(tensors: Sequence[torch.Tensor], arguments: Mapping[str, Any]) -> BlockProblem:
    if arguments.get("workspace") is not None:
        raise NotImplementedError("workspace= serves calls on one device only; leave it out")
    q, k, v = tensors
    checks.tensor("v", v)
    scale, layout = arguments.get("scale"), arguments.get("layout", "bhsd")
    return parse(q, k, v, scale=scale, layout=layout).problem


def _stated(shards: Sequence[int], local: BlockProblem, rank: int, ranks: int) -> list[int]:
    if not (
        isinstance(shards, Sequence)
        and len(shards) == ranks
        and all(checks.is_integer(tokens) and tokens >= 0 for tokens in shards)
        and shards[rank] == local.q.shape[2] == local.k.shape[2]
    ):
        raise ValueError(
            f"shards={shards!r} must count the tokens on each of {ranks} ranks; this one, {rank}, "
            f"has {local.q.shape[2]} queries and {local.k.shape[2]} keys"
        )
    return [int(tokens) for tokens in shards]


def _compare(
    tensors: Sequence[torch.Tensor],
    group: dist.ProcessGroup | None,
    arguments: Mapping[str, Any],
    own: Mapping[str, Any],
) -> tuple[BlockProblem, list[int], list[int]]:
    """Exchange the lengths, with a checksum of all that must be equal."""
    device, ranks = tensors[0].device, dist.get_world_size(group)
    local: BlockProblem | Exception
    try:
        local = _local(tensors, arguments)
    except _REFUSALS as error:
        local, facts, summary = error, {"error": str(error)}, [0, 0, -1]
    else:
        facts = _facts(local, {**arguments, **own})
        summary = [local.q.shape[2], local.k.shape[2], zlib.crc32(repr(facts).encode())]
    gathered = torch.empty(ranks, 3, dtype=torch.int64, device=device)
    dist.all_gather(list(gathered), torch.tensor(summary, device=device), group)
    tokens_q, tokens_k, checksums = gathered.T.tolist()

    everyone = [facts] * ranks
    if len(set(checksums)) > 1:
        dist.all_gather_object(everyone, facts, group)
    if isinstance(local, Exception):
        raise local
    for rank, theirs in enumerate(everyone):
        if "error" in theirs:
            raise ValueError(f"on rank {rank}, {theirs['error']}")
    for rank, theirs in enumerate(everyone):
        for name in everyone[0] | theirs:
            first, other = (x.get(name, "not given") for x in (everyone[0], theirs))
            if first != other:
                raise ValueError(
                    f"{name} is {first} on rank 0 but {other} on rank {rank}; "
                    "only the number of tokens may differ between ranks"
                )
    return local, tokens_q, tokens_k


def _facts(local: BlockProblem, arguments: Mapping[str, Any]) -> dict[str, str]:
    device = local.q.device

    def describe(name: str, x: Any) -> str:
        if isinstance(x, BlockPattern):
            return f"{describe('pattern', x._mask)} in blocks of {x.block_size}"
        if name in ("attn_mask", "pattern") and isinstance(x, torch.Tensor):
            return f"{x.dtype} {tuple(x.shape)}" + ("" if x.device == device else f" on {x.device}")
        return repr(x.tolist() if hasattr(x, "tolist") else x)

    facts = {name: describe(name, x) for name, x in sorted(arguments.items())}
    for name, x in zip("qkv", (local.q, local.k, local.v), strict=True):
        assert x is not None
        facts[f"{name}'s (batch, heads, head size)"] = str((*x.shape[:2], x.shape[3]))
        facts[f"{name}'s dtype"] = str(x.dtype)
        facts[f"{name}.requires_grad"] = str(x.requires_grad and torch.is_grad_enabled())
    return facts
