"""The calls that models make, in bf16 and small, against the float64 reference on the CPU.

Each takes a back end and a device. Lengths are ragged, heads are grouped, and the rule is fixed,
since on noise the default keeps every block and fills in none.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import sparge_rocm
from sparge_rocm import BlockPattern, RangePlan, SpargeConfig, reference
from sparge_rocm._api.attn import used_pattern
from sparge_rocm._core.util import relative_l1
from sparge_rocm.backends.ck.trials import judge
from sparge_rocm.backends.ck.trials.block_fwd import MAX_LSE_ERROR, NEAR_TIE
from sparge_rocm.cli._amd_assembly import LATENT_DIM, LATENT_VALUE_DIM
from sparge_rocm.cli._bench._contest import ERROR_LIMIT, passes_of
from sparge_rocm.cli._quick._steps import Result, State

HEAD_DIM = 128

_TOKENS, _PAGE = 1100, 16
_SPARSE, _EXACT = SpargeConfig(topk=0.4), SpargeConfig(topk=1.0)

_Measure = tuple[str, float, float]  # a name, a value and its limit
_Measures = Iterator[_Measure]


def _noise(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


def _operands(queries: int = _TOKENS, keys: int = _TOKENS) -> list[torch.Tensor]:
    return _noise((1, 2, queries, HEAD_DIM), *[(1, 1, keys, HEAD_DIM)] * 2)


def _moved(values: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in values.items()}


def _forward_errors(
    out: torch.Tensor, lse: torch.Tensor, operands: Sequence[torch.Tensor], **options: Any
) -> _Measures:
    q, k, v = operands
    exact, exact_lse = reference.attn(q, k, v, **options)
    allowed = reference.tolerance(q, k, v, **options)
    yield "the error of out", float((out.cpu() - exact).abs().max()), allowed
    yield "the error of lse", float((lse.cpu() - exact_lse).abs().max()), MAX_LSE_ERROR["none"]


def _wrong_blocks(
    pattern: BlockPattern, q: torch.Tensor, k: torch.Tensor, **options: Any
) -> _Measure:
    surely, possibly = (
        reference.predict(q, k, margin=margin, orders=pattern.orders, **options).to_mask()
        for margin in (-NEAR_TIE, NEAR_TIE)
    )
    kept = pattern.to_mask()
    return "the number of wrong blocks", int((surely & ~kept | kept & ~possibly).sum()), 0


def _attn(backend: str, device: torch.device, **options: Any) -> _Measures:
    q, k, v = operands = _operands()
    arguments = _moved({"q": q, "k": k, "v": v, **options, "backend": backend}, device)
    out, lse = sparge_rocm.attn(**arguments, return_lse=True)
    pattern = used_pattern(**arguments).to("cpu")
    for order in pattern.orders or ():
        missing = order.sort().values != torch.arange(_TOKENS)
        yield "the number of tokens that regrouping loses", int(missing.sum()), 0
    yield _wrong_blocks(pattern, q, k, **options)
    yield from _forward_errors(out, lse, operands, chosen=pattern, **options)


def _paged(backend: str, device: torch.device) -> _Measures:
    """A prefill chunk, and a decode that shares the first of its shuffled pages."""
    chunk, pages, shared = 300, 80, 700
    q, k, v = _operands(chunk + 1, pages * _PAGE)
    places = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
    cache = [x[0].transpose(0, 1).unflatten(0, (pages, _PAGE))[places.argsort()] for x in (k, v)]
    tensors = {
        "q": q[0].transpose(0, 1).contiguous(),
        **dict(zip("kv", cache, strict=True)),
        "cu_seqlens_q": torch.tensor([0, chunk, chunk + 1], dtype=torch.int32),
        "seqused_k": torch.tensor([k.shape[2], shared], dtype=torch.int32),
        "block_table": places.int().repeat(2, 1),
    }
    options: dict[str, Any] = {"is_causal": True, "config": _SPARSE}
    limits: dict[str, Any] = {"max_seqlen_q": chunk, "max_seqlen_k": k.shape[2]}
    results = sparge_rocm.attn_varlen(
        **_moved(tensors, device), **limits, **options, backend=backend, return_lse=True
    )
    out, lse = (x.transpose(0, 1)[None].split(chunk, 2) for x in results)
    new, last = q.split(chunk, 2)
    options["align"] = "bottom_right"
    chosen = sparge_rocm.predict(new.to(device), k.to(device), **options, backend=backend).to("cpu")
    yield _wrong_blocks(chosen, new, k, **options)
    yield from _forward_errors(out[0], lse[0], (new, k, v), chosen=chosen, **options)
    seen = last, k[:, :, :shared], v[:, :, :shared]
    yield from _forward_errors(out[1], lse[1], seen, config=_EXACT)


def _backward(backend: str, device: torch.device) -> _Measures:
    """Without fill, which has no gradient."""
    operands = _operands(700, 700)
    d_out = operands[0].flip(2)
    q, k, v = (x.to(device) for x in operands)
    options: dict[str, Any] = {"is_causal": True, "config": SpargeConfig(topk=0.4, fill=False)}
    ours = partial(sparge_rocm.attn, **options, backend=backend)
    gradients = passes_of(ours, (q, k, v), d_out.to(device), "both")()
    chosen = sparge_rocm.predict(q, k, **options, backend=backend).to("cpu")

    def exactly(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return reference.attn(q, k, v, chosen=chosen, **options)[0]

    exact = passes_of(exactly, [x.double() for x in operands], d_out.double(), "both")()
    for name, found, wanted in zip(("dq", "dk", "dv"), gradients, exact, strict=True):
        yield f"the relative L1 of {name}", relative_l1(found.cpu(), wanted), ERROR_LIMIT


def _ranges(backend: str, device: torch.device) -> _Measures:
    """Packed causal documents."""
    edges = [0, 333, 400, _TOKENS]
    operands = _operands()
    q, k, v = (x[0].transpose(0, 1).contiguous().to(device) for x in operands)
    plan = RangePlan.from_cu_seqlens(torch.tensor(edges, device=device), is_causal=True)
    results = sparge_rocm.range_attn(q, k, v, plan=plan, backend=backend, return_lse=True)
    for start, stop in itertools.pairwise(edges):
        out, lse = (x[start:stop].transpose(0, 1)[None] for x in results)
        document = [x[:, :, start:stop] for x in operands]
        yield from _forward_errors(out, lse, document, is_causal=True, config=_EXACT)


def _mla(backend: str, device: torch.device) -> _Measures:
    """DeepSeek's heads: those of one of eight ranks, and more than a tile holds."""
    queries, listed = 3, 256
    draws = torch.rand(queries, _TOKENS, generator=torch.Generator().manual_seed(0))
    indices = draws.topk(listed).indices
    for heads in (16, 64):
        whole, kv = _noise((1, heads, queries, LATENT_DIM), (1, 1, _TOKENS, LATENT_DIM))
        (q, qpe), (k, kpe) = (x.to(device).split(LATENT_VALUE_DIM, 3) for x in (whole, kv))
        lists = indices[None, :, None].int().to(device)
        results = sparge_rocm.sparse_mla(
            q, k, k, lists, qpe, kpe, False, backend=backend, return_lse=True
        )
        # To the reference, each query is a batch item whose rows are the heads.
        out, lse, rows = (x.transpose(0, 2).transpose(1, 2) for x in (*results, whole))
        keys = kv[0, 0, indices][:, None]
        operands = rows, keys, keys[..., :LATENT_VALUE_DIM]
        yield from _forward_errors(out, lse, operands, config=_EXACT)


_REAL_KEYS = (torch.arange(_TOKENS) < _TOKENS - 200).view(1, 1, 1, -1)

CALLS: dict[str, Callable[[str, torch.device], _Measures]] = {
    "causal attn": partial(_attn, is_causal=True, config=_SPARSE),
    "padded attn": partial(_attn, attn_mask=_REAL_KEYS, config=_SPARSE),
    "regrouped attn": partial(_attn, config=SpargeConfig(regroup=True, fidelity=0.3)),
    "paged attn_varlen": _paged,
    "backward pass": _backward,
    "range_attn": _ranges,
    "sparse_mla": _mla,
}


def check(name: str, backend: str, device: torch.device) -> Result:
    worst = 0.0
    for measure in CALLS[name](backend, device):  # a wrong order or block spoils all later ones
        error, fault = judge(measure)
        if fault:
            return Result(State.FAILED, fault)
        worst = max(worst, error)
    return Result(State.PASSED, f"{worst:.0%} of the allowed error")
