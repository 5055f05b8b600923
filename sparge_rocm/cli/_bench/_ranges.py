"""`range_attn`: packed documents beside FlexAttention, and fine blocks beside dense attention.

Plans and block masks are built beforehand, as a model builds them once for all its layers.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch.nn.attention.flex_attention import BlockMask

from sparge_rocm import RangePlan, range_attn
from sparge_rocm._core.block_mask import true_first
from sparge_rocm.cli._bench._contest import (
    PASSES,
    Attend,
    Contest,
    Entrant,
    dtype_on,
    passes_of,
    worst_error,
)
from sparge_rocm.cli._bench._exact import Seen, exact_head
from sparge_rocm.cli._bench._peers import compiled_flex, dense_entrant

_SHAPES = {"cuda": (16384, 16, 128), "cpu": (512, 2, 64)}  # documents take twice the tokens
_BLOCK = 128
_DOCUMENTS = 8
_KEPT = 0.1
_PASSES = ("forward", "both")


def contests(device: torch.device) -> Iterator[Contest]:
    yield from documents(device)
    yield from fine_blocks(device)


def documents(device: torch.device) -> Iterator[Contest]:
    """Causal documents whose ends fall anywhere."""
    tokens, heads, dim = _SHAPES[device.type]
    tokens *= 2
    ends = torch.randperm(tokens, generator=torch.Generator().manual_seed(0))[: _DOCUMENTS - 1]
    edges = torch.tensor([0, *sorted(ends.tolist()), tokens], device=device)
    lengths = edges.diff()
    document = torch.repeat_interleave(lengths).int()

    def seen(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (document[query] == document[key])

    tensors = _tensors((tokens, heads, dim), device)
    ours = functools.partial(range_attn, plan=RangePlan.from_cu_seqlens(edges, is_causal=True))
    methods: dict[str, tuple[Attend, Sequence[torch.Tensor]]] = {"sparge": (ours, tensors)}
    if device.type == "cuda":  # FlexAttention has no backward pass on a CPU
        flex = functools.partial(compiled_flex(), block_mask=_block_mask(document, seen))
        methods["flex"] = flex, _heads_first(tensors)
    exact = exact_head(seen, [x[:, -1] for x in tensors])
    cells = int((lengths * (lengths + 1) // 2).sum())
    case = f"{_DOCUMENTS} causal documents in {tokens} tokens, h={heads} d={dim}"
    for passes in _PASSES:
        entrants = [_entrant(name, *x, passes, cells, exact) for name, x in methods.items()]
        yield Contest(case, passes, cells / tokens**2, entrants)


def fine_blocks(device: torch.device) -> Iterator[Contest]:
    """Each block of 128 queries keeps a random tenth of the runs of 8 keys, or of the keys."""
    tokens, heads, dim = shape = _SHAPES[device.type]
    tensors = _tensors(shape, device)
    operands = _heads_first(tensors[:3])
    dense = {x: dense_entrant(*operands, causal=False, passes=x) for x in _PASSES}
    generator = torch.Generator(device).manual_seed(0)
    for width in (8, 1):
        draws = torch.rand(tokens // _BLOCK, tokens // width, generator=generator, device=device)
        table = draws.argsort() < round(_KEPT * tokens / width)
        rows, columns = table.nonzero().T[..., None]
        ends = torch.arange(2, device=device)
        plan = RangePlan((rows + ends) * _BLOCK, (columns + ends) * width)
        ours, cells = functools.partial(range_attn, plan=plan), len(rows) * _BLOCK * width
        exact = exact_head(functools.partial(_in_table, table, width), [x[:, -1] for x in tensors])
        case = f"{_BLOCK}x{width} blocks in {tokens} tokens, h={heads} d={dim}"
        for passes in _PASSES:
            entrants = [_entrant("sparge", ours, tensors, passes, cells, exact), dense[passes]]
            yield Contest(case, passes, cells / tokens**2, entrants)


def _tensors(shape: tuple[int, int, int], device: torch.device) -> Sequence[torch.Tensor]:
    """Q, K, V and dO."""
    dtype = dtype_on(device)
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(4, *shape, generator=generator, device=device, dtype=dtype).unbind()


def _heads_first(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies in the layout that the peers are made for."""
    return [x.transpose(0, 1)[None].contiguous() for x in tensors]


def _in_table(
    table: torch.Tensor, width: int, query: torch.Tensor, key: torch.Tensor
) -> torch.Tensor:
    return table[query // _BLOCK, key // width]


def _block_mask(document: torch.Tensor, seen: Seen) -> BlockMask:
    """What `create_block_mask` gives, without evaluating every cell."""
    first, last = document[::_BLOCK], document[_BLOCK - 1 :: _BLOCK]
    full = (last[:, None] == first).tril(-1)
    partial = (first[:, None] <= last).tril() & ~full
    tables = (x[None, None] for x in (partial, full))
    lists = [y.int() for x in tables for y in (x.sum(-1), true_first(x))]
    return BlockMask.from_kv_blocks(
        lists[0], lists[1], lists[2], lists[3], mask_mod=lambda _b, _h, query, key: seen(query, key)
    )


def _entrant(
    name: str,
    attend: Attend,
    tensors: Sequence[torch.Tensor],
    passes: str,
    cells: int,
    exact: Sequence[torch.Tensor],
) -> Entrant:
    """Tensors are [T, H, D] or [1, H, T, D]. The last head is checked."""
    run = passes_of(attend, tensors[:3], tensors[3], passes)
    last_head = (x[:, -1].squeeze(0) for x in run())
    error = worst_error(last_head, exact[:1] if passes == "forward" else exact[1:])
    heads, dim = tensors[0].shape[1], tensors[0].shape[-1]
    return Entrant(name, run, 4.0 * cells * heads * dim * PASSES[passes], error)
