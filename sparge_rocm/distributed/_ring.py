"""Ring attention: queries stay, while K and V pass from rank to rank during the computation."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from sparge_rocm._api import dense
from sparge_rocm._api.attn import execute, with_luts
from sparge_rocm._api.merge import merge
from sparge_rocm._core import checks
from sparge_rocm._core.block_mask import exact_queries, rows_holding
from sparge_rocm._core.config import SpargeConfig
from sparge_rocm._core.problem import Grads
from sparge_rocm._core.util import cdiv
from sparge_rocm._ops import block
from sparge_rocm._validate import Request
from sparge_rocm.distributed._joint import within
from sparge_rocm.distributed._shards import Shards, agree, eager, with_tables


@eager
def ring_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    group: dist.ProcessGroup | None = None,
    zigzag: bool = False,
    shards: Sequence[int] | None = None,
    **attn_arguments: Any,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention of this rank's queries over every rank's keys. Arguments are `ulysses_attn`'s.

    With everything kept, or with a pattern, it equals `attn` on one device. Otherwise it selects
    blocks within each shard of keys. It never regroups. Masks other than key padding, and dropout,
    are refused.

    Args:
        zigzag: The sequence is cut into 2n chunks, and rank r of n holds chunk r followed by chunk
            2n - 1 - r, of equal length. That evens out the work under a causal mask.
    """
    arguments = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
    arguments |= attn_arguments
    own = {"the function": "ring_attn", "zigzag": zigzag}
    arguments["config"] = _in_token_order(attn_arguments.get("config"))
    call = agree(checks.autocast(q, k, v), group, shards, arguments, own)
    checks.flag("zigzag", zigzag)
    if call.whole.problem.options.regroup:
        raise NotImplementedError(
            "regroup=True and regrouped patterns sort the whole sequence, which no rank of a ring "
            "holds; use ulysses_attn"
        )
    if cause := dense.only_sdpa_serves(call.whole):
        raise NotImplementedError(
            f"{cause} runs on dense SDPA, which gives no lse to merge; use ulysses_attn"
        )
    ring = _Ring(call, _chunks(call.tokens_q, zigzag), _chunks(call.tokens_k, zigzag))
    ring = ring.fitted_to_pattern()
    bshd = arguments.get("layout") == "bshd"
    out, lse = _Attend.apply(ring, bshd, *call.local)  # type: ignore[no-untyped-call]
    return (out, lse.float()) if arguments.get("return_lse") else out


def _in_token_order(config: object) -> Any:
    """With `regroup=None` as False. What is no config is left for the checks to refuse."""
    config = SpargeConfig() if config is None else config
    undecided = isinstance(config, SpargeConfig) and config.regroup is None
    return replace(cast(SpargeConfig, config), regroup=False) if undecided else config


class _Chunk(NamedTuple):
    """Consecutive tokens."""

    local: slice  # in their rank's tensors
    whole: slice  # in the sequence


def _chunks(tokens: list[int], zigzag: bool) -> list[list[_Chunk]]:
    """Each rank's chunks."""
    pieces = [(rank, 0, count) for rank, count in enumerate(tokens)]
    if zigzag:
        if any(count % 2 for count in tokens):
            raise ValueError(f"zigzag=True needs even shards, but the ranks hold {tokens} tokens")
        firsts = [(rank, 0, count // 2) for rank, _, count in pieces]
        pieces = firsts + [(rank, half, half) for rank, _, half in reversed(firsts)]
    chunks: list[list[_Chunk]] = [[] for _ in tokens]
    start = 0
    for rank, first, count in pieces:
        if count:
            chunks[rank].append(_Chunk(slice(first, first + count), slice(start, start + count)))
        start += count
    return chunks


class _Ring(NamedTuple):
    call: Shards
    queries: list[list[_Chunk]]
    keys: list[list[_Chunk]]

    def fitted_to_pattern(self) -> "_Ring":
        """Shards must start on tiles. One that starts in mid-block halves a tall pattern's."""
        whole = self.call.whole
        if (pattern := whole.pattern) is None:
            return self
        for chunks, size in zip((self.queries, self.keys), pattern._tile_size, strict=True):
            for chunk in itertools.chain(*chunks):
                if chunk.whole.start % size:
                    raise ValueError(
                        f"pattern has blocks of {pattern.block_size}, but a shard starts at token "
                        f"{chunk.whole.start}; split at multiples of {size}, or use ulysses_attn"
                    )
        (q, k), options, tile = whole.problem[:2], whole.problem.options, pattern._tile_size
        if any(chunk.whole.start % options.block_m for chunk in itertools.chain(*self.queries)):
            whole = whole.with_problem(
                block_mask=pattern._table_for(q, k, tile), options=options._replace(block_m=tile[0])
            )
        return self._replace(call=self.call._replace(whole=whole))

    def pairs(self, source: int) -> Iterator[tuple[_Chunk, _Chunk]]:
        """My queries and that rank's keys, where the window lets them meet."""
        low, high, _ = self.call.whole.problem.window
        for rows, columns in itertools.product(self.queries[self.call.rank], self.keys[source]):
            q, k = rows.whole, columns.whole
            if k.start - q.stop < high and k.stop - q.start > low:
                yield rows, columns

    def part(
        self, q: torch.Tensor, held: Sequence[torch.Tensor], rows: _Chunk, columns: _Chunk
    ) -> Request:
        """These rows and columns of the whole call."""
        whole, queries, keys = self.call.whole.problem, rows.whole, columns.whole
        options = whole.options
        tile_rows, tile_columns = (
            slice(span.start // tile, cdiv(span.stop, tile))
            for span, tile in ((queries, options.block_m), (keys, options.block_n))
        )
        request = with_tables(self.call.whole, lambda x: x[:, :, tile_rows][..., tile_columns])
        request = request.with_problem(
            q=q[:, :, rows.local],
            k=held[0][:, :, columns.local],
            v=held[1][:, :, columns.local],
            key_mask=None if whole.key_mask is None else whole.key_mask[:, keys],
            options=options._replace(
                bottom_right=False,
                is_part=True,
                shift=whole.window.diagonal + queries.start - keys.start,
                attention_sink=options.attention_sink and keys.start == 0,
                dense_tokens=_within(options.dense_tokens, whole.q.shape[2], queries)
                + _within(options.dense_tokens, whole.k.shape[2], keys),
            ),
        )
        predicts = whole.block_mask is None and not options.keeps_all
        may_hold_last = (
            whole.key_mask is not None or queries.stop > whole.seq_q - options.exact_rows
        )
        if predicts and options.exact_rows and may_hold_last and not whole.is_empty:
            last = rows_holding(exact_queries(whole)[:, queries], options.block_m)
            block_mask, _ = block.predict(request.problem._replace(v=None))
            return request.with_problem(block_mask=block_mask | last)
        return request

    def visits(
        self, k: torch.Tensor, v: torch.Tensor
    ) -> Iterator[tuple[int, Sequence[torch.Tensor]]]:
        """Each rank's K and V in turn, mine first. The next arrive while the caller computes."""
        held: Sequence[torch.Tensor] = (k, v)
        for step in range(self.call.ranks):
            source = (self.call.rank - step) % self.call.ranks
            arrival = self.pass_on(held, source) if step + 1 < self.call.ranks else None
            yield source, held
            if arrival:
                held = arrival()

    def pass_on(
        self, held: Sequence[torch.Tensor], source: int
    ) -> Callable[[], list[torch.Tensor]]:
        """Start sending that rank's tensors. The result waits for those of the rank before it."""
        group, rank, ranks = self.call.group, self.call.rank, self.call.ranks
        if ranks == 1:
            return lambda: list(held)
        tokens = self.call.tokens_k[(source - 1) % ranks]
        arriving = [x.new_empty(*x.shape[:2], tokens, x.shape[3]) for x in held]
        transfers = [
            dist.P2POp(move, x.contiguous(), group=group, group_peer=(rank + step) % ranks)
            for move, tensors, step in ((dist.isend, held, 1), (dist.irecv, arriving, -1))
            for x in tensors
            if x.numel()
        ]
        pending = dist.batch_isend_irecv(transfers) if transfers else []

        def arrival() -> list[torch.Tensor]:
            for work in pending:
                work.wait()
            transfers.clear()  # until here, it keeps the copies that are being sent alive
            return arriving

        return arrival


def _within(bounds: Sequence[int], tokens: int, chunk: slice) -> tuple[int, ...]:
    """`Options.dense_tokens` of a whole sequence, as positions in one of its chunks."""
    spans = zip(bounds[::2], bounds[1::2], strict=True)
    return tuple(itertools.chain(*within(spans, tokens, [range(chunk.start, chunk.stop)])))


class _Attend(torch.autograd.Function):
    """The backward pass goes round again, so no rank keeps the other ranks' K and V."""

    @staticmethod
    def forward(
        ctx: Any, ring: _Ring, bshd: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        wide = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros(*q.shape[:3], v.shape[3], dtype=wide)
        lse = q.new_full(q.shape[:3], -math.inf, dtype=wide)
        for source, held in ring.visits(k, v):
            for rows, columns in ring.pairs(source):
                part, part_lse = execute(ring.part(q, held, rows, columns))
                mine = (slice(None), slice(None), rows.local)
                out[mine], lse[mine] = merge([out[mine], part], [lse[mine], part_lse])
        out = (out.transpose(1, 2) if bshd else out).to(q.dtype).contiguous()
        ctx.ring, ctx.bshd = ring, bshd
        ctx.save_for_backward(q, k, v, out, lse)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: torch.Tensor, d_lse: torch.Tensor) -> tuple[Any, ...]:
        ring, (q, k, v, out, lse) = ctx.ring, ctx.saved_tensors
        block.require_exact(ring.call.whole.problem.options)
        if ctx.bshd:
            out, d_out = out.transpose(1, 2), d_out.transpose(1, 2)
        wide = torch.promote_types(q.dtype, torch.float32)
        dq = torch.zeros_like(q, dtype=wide)
        arrival = None  # of dK and dV, which follow K and V a step behind
        for source, held in ring.visits(k, v):
            sums = [x.new_zeros(x.shape, dtype=wide) for x in held]
            for rows, columns in ring.pairs(source):
                # Under the merged out and lse, the parts' gradients add up to the whole call's.
                gradients = block.differentiate(
                    with_luts(ring.part(q, held, rows, columns)),
                    Grads(*(x[:, :, rows.local] for x in (out, lse, d_out, d_lse))),
                )
                spans = (rows.local, columns.local, columns.local)
                for total, span, gradient in zip((dq, *sums), spans, gradients, strict=True):
                    total[:, :, span] += gradient
            if arrival:
                sums = [x.add_(earlier) for x, earlier in zip(sums, arrival(), strict=True)]
            arrival = ring.pass_on(sums, source)
        assert arrival is not None
        return None, None, *(x.to(q.dtype) for x in (dq, *arrival()))
