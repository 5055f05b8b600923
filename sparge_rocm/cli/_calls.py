"""The made-up calls whose cycles `codegen report --call` models. All are bf16."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

import sparge_rocm
from sparge_rocm import BlockPattern, RangePlan
from sparge_rocm._core.device import SimulatedDevice
from sparge_rocm.cli import _amd_assembly
from sparge_rocm.cli._amd_assembly import LATENT_DIM, LATENT_VALUE_DIM
from sparge_rocm.cli._bench import _qsa
from sparge_rocm.cli._row_timing import TILE

_LISTED, _CACHED = 2048, 4096  # keys of a list, and of the cache that it is drawn from
_QUERIES = 4  # that each have such a list
_CHUNK, _CONTEXT, _PAGE = 2048, 65536, 16  # the last queries of a prompt, and its keys
_DENSE_BLOCKS = 24  # a whole number of the workgroups of AMD's backward kernel


class Work(NamedTuple):
    """`run` makes the launches that count. Others, such as a forward pass, have been made."""

    run: Callable[[], object]
    units: float


class Call(NamedTuple):
    description: str
    unit: str  # what the cycles are divided among
    ours: Callable[[str], Work]  # given a back end
    peers: Mapping[str, Callable[[SimulatedDevice], Work]] = {}
    deterministic: bool = False
    alone: bool = False  # on a whole MI300X. Any other call stands for a part of one that fills it.
    against: str | None = (
        None  # a call with the same unit, of whose cycles each launch shows its share
    )


class _Forward(NamedTuple):
    attend: Callable[..., torch.Tensor]  # takes the operands and `backend`
    operands: tuple[torch.Tensor, ...]
    units: float


def _forward(make: Callable[[], _Forward]) -> Callable[[str], Work]:
    def prepare(backend: str) -> Work:
        attend, operands, units = make()
        return Work(partial(attend, *operands, backend=backend), units)

    return prepare


def _backward(make: Callable[[], _Forward]) -> Callable[[str], Work]:
    def prepare(backend: str) -> Work:
        attend, operands, units = make()
        out = attend(*(x.requires_grad_() for x in operands), backend=backend)
        return Work(partial(torch.autograd.grad, out, operands, *_noise(out.shape)), units)

    return prepare


def _noise(*shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).bfloat16() for shape in shapes)


def _choose(rows: int, count: int, among: int) -> torch.Tensor:
    """int32 [rows, count], each row drawn without replacement."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand(rows, among, generator=generator).topk(count).indices.int()


def _blocks(rows: int, kept: int, among: int, head_dim: int = 128) -> _Forward:
    mask = torch.zeros(rows, among, dtype=torch.bool)
    mask.scatter_(1, _choose(rows, kept, among).long(), True)
    pattern = BlockPattern.from_mask(mask[None, None], (TILE, TILE))
    operands = _noise(*((1, 1, blocks * TILE, head_dim) for blocks in (rows, among, among)))
    return _Forward(partial(sparge_rocm.attn, pattern=pattern), operands, rows * kept)


def _ranges(rows: int, columns: int, mask_type: str) -> _Forward:
    plan = RangePlan([(0, rows * TILE)], [(0, columns * TILE)], mask_type, loop="q")
    operands = _noise(*((blocks * TILE, 1, 128) for blocks in (rows, columns, columns)))
    hidden = rows * (rows - 1) // 2 if mask_type == "causal" else 0
    return _Forward(partial(sparge_rocm.range_attn, plan=plan), operands, rows * columns - hidden)


def _mla(heads: int, queries: int = _QUERIES) -> _Forward:
    indices = _choose(queries, _LISTED, _CACHED)[None, :, None]

    def attend(q: torch.Tensor, kv: torch.Tensor, backend: str) -> torch.Tensor:
        (q, qpe), (k, kpe) = (x.split(LATENT_VALUE_DIM, 3) for x in (q, kv))
        return sparge_rocm.sparse_mla(q, k, k, indices, qpe, kpe, False, backend=backend)

    operands = _noise((1, heads, queries, LATENT_DIM), (1, 1, _CACHED, LATENT_DIM))
    return _Forward(attend, operands, queries * _LISTED / TILE)


def _mla_fp8(heads: int, dtype: torch.dtype, rows: bool = False) -> _Forward:
    """`rows` are those of `fp8_ds_mla`."""
    indices = _choose(_QUERIES, _LISTED, _CACHED)[:, None]
    q, keys = _noise((_QUERIES, heads, LATENT_DIM), (_CACHED, 1, LATENT_DIM))
    k = keys.to(dtype)
    v = k[..., :LATENT_VALUE_DIM]
    if rows:
        parts = v, torch.ones(_CACHED, 1, 4), keys[..., LATENT_VALUE_DIM:]
        k = v = torch.cat([x.view(torch.uint8) for x in parts], 2).view(dtype)
    attend = partial(sparge_rocm.index_attn, indices=indices)
    return _Forward(attend, (q, k, v), _QUERIES * _LISTED / TILE)


def _block_picks() -> _Forward:
    queries, heads, block = 2 * _QUERIES, _qsa.HEADS // _qsa.KV_HEADS, _qsa.BLOCK
    picks = _choose(queries, _LISTED // block, _CACHED // block)
    indices = (block * picks[..., None] + torch.arange(block)).flatten(1)
    operands = _noise((queries, heads, _qsa.DIM), *[(_CACHED, 1, _qsa.DIM)] * 2)
    attend = partial(sparge_rocm.qsa_attn, indices=indices, block_size=block)
    return _Forward(attend, operands, queries * _LISTED / TILE)


def _sparse_load() -> _Forward:
    groups, run = 2, 8
    starts = run * _choose(groups, _LISTED // run, _CACHED // run).flatten()
    firsts = TILE * torch.arange(groups).repeat_interleave(_LISTED // run)
    q_ranges, k_ranges = (torch.stack([x, x + n], 1) for x, n in ((firsts, TILE), (starts, run)))
    attend = partial(sparge_rocm.range_attn, plan=RangePlan(q_ranges, k_ranges, loop="k"))
    operands = _noise((groups * TILE, 1, 128), *[(_CACHED, 1, 128)] * 2)
    return _Forward(attend, operands, groups * _LISTED / TILE)


def _chunk(heads: int, topk: float) -> _Forward:
    """One KV head, since all are alike. Its pages are shuffled."""
    pages = _CONTEXT // _PAGE
    tables = {
        "cu_seqlens_q": torch.tensor([0, _CHUNK], dtype=torch.int32),
        "seqused_k": torch.tensor([_CONTEXT], dtype=torch.int32),
        "block_table": _choose(1, pages, pages),
    }
    attend = partial(
        sparge_rocm.attn_varlen,
        **tables,
        max_seqlen_q=_CHUNK,
        max_seqlen_k=_CONTEXT,
        is_causal=True,
        topk=topk,
    )
    operands = _noise((_CHUNK, heads, 128), *[(pages, _PAGE, 1, 128)] * 2)
    rows = _CHUNK // TILE
    return _Forward(attend, operands, heads * (rows * _CONTEXT // TILE - rows * (rows - 1) // 2))


def _amd_backward(atomic_bits: int, gpu: SimulatedDevice) -> Work:
    """Its main kernel alone. lse and delta are made up, since no cycle depends on them."""
    q, k, v, d_out = _noise(*[(1, 1, _DENSE_BLOCKS * TILE, _amd_assembly.HEAD_DIM)] * 4)
    lse, delta = torch.full(q.shape[:3], 8.5), torch.zeros(q.shape[:3])
    run = partial(_amd_assembly.amd_backward, gpu, atomic_bits, (q, k, v), d_out, lse, delta)
    return Work(run, _DENSE_BLOCKS**2)


def _amd_mla(heads: int, gpu: SimulatedDevice) -> Work:
    """Dense decoding over pages of one token, which is a gather too."""
    q, kv = _noise((_QUERIES, heads, LATENT_DIM), (_CACHED, LATENT_DIM))
    pages = _choose(_QUERIES, _LISTED, _CACHED)
    run = partial(_amd_assembly.amd_mla, gpu, q, kv, pages, LATENT_DIM**-0.5)
    return Work(run, _QUERIES * _LISTED / TILE)


_SPARSE = partial(_blocks, 48, 19, 48)
_SPARSE_TEXT = "6144 tokens, with 19 of each row's 48 blocks kept at random"
_LIST_TEXT = f"{_LISTED} of {_CACHED} keys"
_CHUNK_TEXT = f"d=128, {_CHUNK} new queries on {_CONTEXT} keys in pages of {_PAGE}"
_KEPT_TILE, _VISIBLE_TILE, _LISTED_KEYS = "kept tile", "visible tile", "128 listed keys"
_BACKWARD_PEERS = {f"assembly_atomic{bits}": partial(_amd_backward, bits) for bits in (32, 16)}

CALLS: dict[str, Call] = {
    "backward": Call(f"d=128, {_SPARSE_TEXT}", _KEPT_TILE, _backward(_SPARSE), _BACKWARD_PEERS),
    "backward_dense": Call(
        f"d=128, {_DENSE_BLOCKS * TILE} tokens, with every block kept",
        _KEPT_TILE,
        _backward(partial(_blocks, *[_DENSE_BLOCKS] * 3)),
        _BACKWARD_PEERS,
    ),
    "backward_deterministic": Call(
        f"d=128, {_SPARSE_TEXT}", _KEPT_TILE, _backward(_SPARSE), deterministic=True
    ),
    "backward_d64": Call(_SPARSE_TEXT, _KEPT_TILE, _backward(partial(_SPARSE, head_dim=64))),
    "blocks": Call("d=128, a row of 64 blocks", _KEPT_TILE, _forward(partial(_blocks, 1, 64, 64))),
    "chunk": Call(
        f"{_CHUNK_TEXT}, topk=0.15, for one KV head of a model with 32/8",
        _VISIBLE_TILE,
        _forward(partial(_chunk, 4, 0.15)),
        against="chunk_dense",
    ),
    "chunk_dense": Call(
        f"{_CHUNK_TEXT}, with every block kept", _VISIBLE_TILE, _forward(partial(_chunk, 1, 1.0))
    ),
    "ranges": Call(
        "d=128, that row as one full slice", _KEPT_TILE, _forward(partial(_ranges, 1, 64, "full"))
    ),
    **{
        f"ranges_causal{suffix}": Call(
            "d=128, 4096 tokens", _KEPT_TILE, passes(partial(_ranges, 32, 32, "causal"))
        )
        for suffix, passes in (("", _forward), ("_backward", _backward))
    },
    **{
        f"mla_{heads}": Call(
            f"{heads} heads, {_LIST_TEXT}",
            _LISTED_KEYS,
            _forward(partial(_mla, heads)),
            {"assembly": partial(_amd_mla, heads)} if heads in _amd_assembly.LATENT_HEADS else {},
        )
        for heads in (128, 16, 8)
    },
    **{
        f"mla_{heads}_{name}": Call(
            f"{heads} heads, {_LIST_TEXT}, in {text}",
            _LISTED_KEYS,
            _forward(partial(_mla_fp8, heads, dtype, name == "rows")),
        )
        for heads, name, dtype, text in (
            (128, "fnuz", torch.float8_e4m3fnuz, "float8_e4m3fnuz"),
            (128, "rows", torch.float8_e4m3fnuz, "fp8_ds_mla rows"),
            (16, "fnuz", torch.float8_e4m3fnuz, "float8_e4m3fnuz"),
            (16, "fn", torch.float8_e4m3fn, "float8_e4m3fn"),
        )
    },
    "mla_decode": Call(
        f"one query, 16 heads, {_LIST_TEXT}, split by CK for 304 units and by Triton in two",
        _LISTED_KEYS,
        _forward(partial(_mla, 16, 1)),
        alone=True,
    ),
    **{
        f"mla_{heads}_backward": Call(
            f"{heads} heads, {_LIST_TEXT}", _LISTED_KEYS, _backward(partial(_mla, heads, 2))
        )
        for heads in (128, 16)
    },
    "qsa": Call(f"12 heads, d=256, {_LIST_TEXT}", _LISTED_KEYS, _forward(_block_picks)),
    **{
        f"sparse_load{suffix}": Call(
            f"d=128, {_LIST_TEXT} in runs of 8", _KEPT_TILE, passes(_sparse_load)
        )
        for suffix, passes in (("", _forward), ("_backward", _backward))
    },
}
