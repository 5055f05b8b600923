"""Prefill chunks and decodes on a paged cache, beside dense attention on contiguous keys."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig, reference
from sparge_rocm._core.options import EXACT_ROWS
from sparge_rocm._core.util import cdiv, relative_l1
from sparge_rocm.cli._bench import _chunk_peers
from sparge_rocm.cli._bench._contest import Referee, dtype_on
from sparge_rocm.cli._bench._machine import describe_machine
from sparge_rocm.cli._bench._measure import Row, stage_times
from sparge_rocm.cli._timing import alternate

_PAGE, _BLOCK = 16, 128
_CPU_SHRINKS = 16  # each count of tokens, heads or requests, down to a floor
_MASK: dict[str, Any] = {"is_causal": True, "align": "bottom_right"}


class Requests(NamedTuple):
    """Some of one size."""

    copies: int
    queries: int
    keys: int  # whole pages


@dataclasses.dataclass(frozen=True)
class Case:
    batch: Sequence[Requests]
    topks: Sequence[float | None] = (0.15,)  # None is the default, which on noise keeps everything
    cache: str = "paged"  # or "paged fp8", or "contiguous", which `attn` takes
    heads: tuple[int, int] = (32, 8)
    head_dims: tuple[int, int] = (128, 128)


_LAST_CHUNKS, _CHUNK = [Requests(4, 8192, 65536)], [Requests(1, 2048, 65536)]

CASES = [
    Case(_LAST_CHUNKS),
    Case(_LAST_CHUNKS, cache="paged fp8"),
    Case(_CHUNK),
    Case(_CHUNK, cache="contiguous"),
    *(Case([Requests(1, n, 2**26 // n)], (0.15, None, 1.0)) for n in (1024, 2048, 4096)),
    Case([Requests(1, 8192, 65536), Requests(2, 96, 4096), Requests(64, 1, 8192)]),
    Case([Requests(64, 1, 8192)]),
    Case([Requests(1, 8192, 65536)], cache="contiguous", heads=(32, 32), head_dims=(192, 128)),
]

_Operands = Sequence[torch.Tensor]  # [B, H, S, D] Q, K and V
_Method = Callable[[], Sequence[torch.Tensor]]  # an output for each of the batch's `Requests`


def measure(
    case: Case, device: torch.device, backend: str, rounds: int, referee: Referee
) -> list[Row]:
    """The rows of the right methods."""
    case = _shrunk(case) if device.type == "cpu" else case
    generator = torch.Generator(device).manual_seed(0)
    inputs = [_noise(case, requests, generator) for requests in case.batch]
    rows, methods, dense = [], [], None
    for row, method, patterns in _methods(case, inputs, backend):
        outs = method()
        row.kernel_error = _kernel_error(outs, inputs, patterns)
        if referee.admits(f"{row.name} on {row.case}", row.kernel_error):
            flat = torch.cat([out.flatten() for out in outs])
            dense = flat if row.method == "dense" else dense
            row.error = math.nan if dense is None else relative_l1(flat, dense)
            rows.append(row)
            methods.append(method)
    times = list(alternate(dict(enumerate(methods)), device, rounds).values())
    operations = 2 * sum(case.head_dims) * case.heads[0] * sum(map(_cells, case.batch))
    for row, method, ms in zip(rows, methods, times, strict=True):
        row.ms, row.speedup = ms, math.nan if dense is None else times[0] / ms
        row.tflops = operations * row.density / ms / 1e9
        if row.method == "sparge" and device.type == "cuda":
            vars(row).update(stage_times(method))
    return rows


def _shrunk(case: Case) -> Case:
    batch = [
        Requests(cdiv(copies, _CPU_SHRINKS), cdiv(queries, _CPU_SHRINKS), keys // _CPU_SHRINKS)
        for copies, queries, keys in case.batch
    ]
    heads_q, heads_k = (cdiv(heads, _CPU_SHRINKS) for heads in case.heads)
    return dataclasses.replace(case, batch=batch, heads=(heads_q, heads_k))


def _cells(requests: Requests) -> float:
    return requests.copies * requests.queries * (requests.keys - (requests.queries - 1) / 2)


def _noise(case: Case, requests: Requests, generator: torch.Generator) -> _Operands:
    """For an fp8 cache, K and V hold only what fp8 can, so that all methods get the same."""
    (copies, queries, keys), device = requests, generator.device
    (heads_q, heads_k), (dim, dim_v) = case.heads, case.head_dims
    q, k, v = (
        torch.randn(copies, *shape, generator=generator, device=device, dtype=dtype_on(device))
        for shape in ((heads_q, queries, dim), (heads_k, keys, dim), (heads_k, keys, dim_v))
    )
    return q, *(x.to(_cache_dtype(case, q)).to(q.dtype) for x in (k, v))


def _cache_dtype(case: Case, q: torch.Tensor) -> torch.dtype:
    native = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
    return native if case.cache == "paged fp8" else q.dtype


def _methods(
    case: Case, inputs: Sequence[_Operands], backend: str
) -> Iterator[tuple[Row, _Method, Sequence[BlockPattern | None]]]:
    """The dense one first. A pattern is that of the last request of its size."""
    common = _describe(case, inputs[0][0])
    names, peers = zip(*(_chunk_peers.fastest(*operands) for operands in inputs), strict=True)
    dense = dataclasses.replace(common, backend="+".join(dict.fromkeys(names)))
    yield dense, lambda: [peer() for peer in peers], [None] * len(inputs)
    arguments = None if case.cache == "contiguous" else _paged(case, inputs)
    for topk in case.topks:
        options: dict[str, Any] = {"topk": topk, "backend": backend}
        patterns = [
            sparge_rocm.predict(q[-1:], k[-1:], **_MASK, **options)
            if q.shape[2] > EXACT_ROWS
            else None
            for q, k, _ in inputs
        ]
        cells = list(map(_cells, case.batch))
        kept = sum(n * (x.density if x else 1) for n, x in zip(cells, patterns, strict=True))
        call = dict(zip("qkv", inputs[0], strict=True), **_MASK) if arguments is None else arguments
        row = dataclasses.replace(
            common,
            method="sparge",
            backend=sparge_rocm.backend_for(**call, **options),
            topk=topk,
            predictor="probe",
            fill=True,
            density=kept / sum(cells),
        )
        yield row, functools.partial(_attend, case, call | options), patterns


def _attend(case: Case, arguments: dict[str, Any]) -> Sequence[torch.Tensor]:
    if case.cache == "contiguous":
        return [sparge_rocm.attn(**arguments)]
    parts = sparge_rocm.attn_varlen(**arguments).split([x.copies * x.queries for x in case.batch])
    return [
        part.unflatten(0, requests[:2]).transpose(1, 2)
        for part, requests in zip(parts, case.batch, strict=True)
    ]


def _paged(case: Case, inputs: Sequence[_Operands]) -> dict[str, Any]:
    """`attn_varlen`'s arguments, with the pages in random order."""
    q, k, v = (
        torch.cat([x.transpose(1, 2).flatten(0, 1) for x in same])
        for same in zip(*inputs, strict=True)
    )
    lengths = torch.tensor([x[1:] for x in case.batch for _ in range(x.copies)])
    queries, keys = lengths.T
    places = torch.randperm(len(k) // _PAGE, generator=torch.Generator().manual_seed(0))
    table = torch.nn.utils.rnn.pad_sequence(list(places.split((keys // _PAGE).tolist())), True)
    k, v = (x.unflatten(0, (-1, _PAGE))[places.argsort()].to(_cache_dtype(case, q)) for x in (k, v))
    starts = torch.nn.functional.pad(queries.cumsum(0), (1, 0))
    tables = {"cu_seqlens_q": starts, "seqused_k": keys, "block_table": table}
    return {
        "q": q,
        "k": k,
        "v": v,
        "is_causal": True,
        "max_seqlen_q": int(queries.max()),
        "max_seqlen_k": int(keys.max()),
        **{name: x.to(q.device, torch.int32).contiguous() for name, x in tables.items()},
    }


def _kernel_error(
    outs: Sequence[torch.Tensor],
    inputs: Sequence[_Operands],
    patterns: Sequence[BlockPattern | None],
) -> float:
    """The worst against float64 over the same blocks, for the last request of each size.

    Its first and last blocks of queries are checked, on the last KV head.
    """
    errors = []
    for out, (q, k, v), pattern in zip(outs, inputs, patterns, strict=True):
        if not out.isfinite().all():
            return math.nan
        heads, old = slice(-(q.shape[1] // k.shape[1]), None), k.shape[2] - q.shape[2]
        for block in {0, (q.shape[2] - 1) // _BLOCK}:
            rows = slice(block * _BLOCK, (block + 1) * _BLOCK)
            keys, values = (x[-1:, -1:, : old + rows.stop] for x in (k, v))
            options = {"config": SpargeConfig(topk=1.0), **_MASK}
            if pattern is not None:
                kept = pattern.to_mask()[:, heads, block : block + 1, : cdiv(keys.shape[2], _BLOCK)]
                options["chosen"] = BlockPattern.from_mask(kept, pattern.block_size)
            expected, _ = reference.attn(q[-1:, heads, rows], keys, values, **options)
            errors.append(relative_l1(out[-1:, heads, rows], expected))
    return max(errors)


def _describe(case: Case, q: torch.Tensor) -> Row:
    sizes = " + ".join(f"{copies} x {queries} on {keys}" for copies, queries, keys in case.batch)
    machine: dict[str, Any] = describe_machine(q.device)
    return Row(
        suite="serving",
        data=f"{sizes}; {case.cache}; {case.heads[1]} KV heads; Dv={case.head_dims[1]}",
        batch=sum(x.copies for x in case.batch),
        heads=case.heads[0],
        tokens=max(x.keys for x in case.batch),
        head_dim=case.head_dims[0],
        dtype="bf16" if q.is_cuda else "fp32",
        layout="bhsd" if case.cache == "contiguous" else "thd",
        causal=True,
        **machine,
    )
