"""`qsa_select`: QSA's indexer, which scores pooled blocks of keys and lists the best."""

from typing import Any

import torch

from sparge_rocm import _checks, _packed
from sparge_rocm._ops import library, on_device
from sparge_rocm._qsa._documents import Grid, check_boundaries, check_count, check_grid, grid_of
from sparge_rocm._stream_ops import kernels

_CELLS = {"cpu": 2**21, "gpu": 2**26}
"""The most scores, or entries of q or of the result, that are worked on at a time."""

library.define(
    "qsa_select(Tensor q, Tensor k, SymInt block_size, SymInt budget, ScalarType dtype, "
    "Tensor? cu_seqlens, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, "
    "float? rope_theta, SymInt rotary_dim, float eps, str backend) -> Tensor"
)


@torch.no_grad()
def qsa_select(
    q: torch.Tensor,
    k: torch.Tensor,
    *,
    block_size: int,
    budget: int,
    cu_seqlens: torch.Tensor | None = None,
    q_weight: torch.Tensor | None = None,
    k_weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    rope: float | tuple[torch.Tensor, torch.Tensor] | None = None,
    rotary_dim: int | None = None,
    dtype: torch.dtype = torch.int64,
    backend: str = "auto",
) -> torch.Tensor:
    """The rows of `indices` for `qsa_attn`, from the indexer's raw q [T, H, d] and k [T, 1, d].

    A row holds the tokens of the query's `budget // block_size` best complete blocks, best first,
    then -1 for blocks that its document does not have yet, then `block_size` slots for the tokens
    from its last complete block up to itself. Blocks start at each document of `cu_seqlens`.

    Queries and the blocks' mean keys are RMS-normalised with the gains 1 + `q_weight` and
    1 + `k_weight`, then rotated. `rope` is None for no rotation; or the base of the frequencies,
    for the first `rotary_dim` channels (by default all) at positions within the document; or the
    (cos, sin) tables of every token, each [T, rotary_dim], as transformers makes them.
    """
    _checks.tensor("k", k)
    k = k[:, None] if k.dim() == 2 else k
    q, k, _ = _packed.check_packed(q, k, k, backend=backend)
    tokens, heads, channels = q.shape
    if heads == 0 or k.shape[0] != tokens or k.shape[1] != 1:
        raise ValueError(
            f"q has shape {tuple(q.shape)} and k has {tuple(k.shape)}; "
            "they must be [T, H, d] with H of at least 1, and [T, 1, d]"
        )
    check_grid(block_size, cu_seqlens, q)
    check_count("budget", budget, 0)
    if dtype not in (torch.int32, torch.int64):
        raise TypeError(f"dtype={dtype!r} must be torch.int32 or torch.int64")
    for name, weight in (("q_weight", q_weight), ("k_weight", k_weight)):
        if weight is not None:
            _check_table(name, weight, (channels,), q)
    rotation = _rotation(rope, rotary_dim, q)
    eps = _checks.number("eps", eps, 1e-30, 1e30)
    return torch.ops.sparge_rocm.qsa_select.default(
        q, k, block_size, budget, dtype, cu_seqlens, q_weight, k_weight, *rotation, eps, backend
    )


def _check_table(name: str, x: torch.Tensor, shape: tuple[int, ...], q: torch.Tensor) -> None:
    _checks.tensor(name, x)
    if not x.is_floating_point():
        raise TypeError(f"{name} has dtype {x.dtype}; use a floating-point one")
    if x.shape != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be {shape}")
    _checks.beside_q(name, x, q)


def _rotation(
    rope: Any, rotary_dim: int | None, q: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor | None, float | None, int]:
    """cos, sin, the base and the number of rotated channels."""
    if rope is None:
        if rotary_dim is not None:
            raise ValueError(f"rotary_dim={rotary_dim!r} needs rope, a base such as 1e7")
        return None, None, None, 0
    tables = isinstance(rope, tuple | list)
    if tables and (len(rope) != 2 or not all(torch.is_tensor(x) and x.dim() == 2 for x in rope)):
        raise TypeError("rope's tables must be two tensors, (cos, sin), each [T, rotary_dim]")
    if rotary_dim is None:
        rotary_dim = rope[0].shape[1] if tables else q.shape[2]
    check_count("rotary_dim", rotary_dim, 2)
    if rotary_dim % 2 or rotary_dim > q.shape[2]:
        raise ValueError(f"rotary_dim={rotary_dim} must be even and at most d, {q.shape[2]}")
    if not tables:
        return None, None, _checks.number("rope", rope, 1, 1e30), rotary_dim
    for name, table in zip(("rope's cos", "rope's sin"), rope, strict=True):
        _check_table(name, table, (q.shape[0], rotary_dim), q)
    return rope[0], rope[1], None, rotary_dim


def _rows(
    q: torch.Tensor, k: torch.Tensor, block_size: int, budget: int, dtype: torch.dtype, *_: Any
) -> torch.Tensor:
    kept = torch.sym_min(budget, q.shape[0]) // block_size
    return q.new_empty(q.shape[0], (kept + 1) * block_size, dtype=dtype)


def _select(
    q: torch.Tensor,
    k: torch.Tensor,
    block_size: int,
    budget: int,
    dtype: torch.dtype,
    cu_seqlens: torch.Tensor | None,
    q_weight: torch.Tensor | None,
    k_weight: torch.Tensor | None,
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    rope_theta: float | None,
    rotary_dim: int,
    eps: float,
    backend: str,
) -> torch.Tensor:
    tokens, device = len(q), q.device
    module = kernels(backend, "_rank", q, q)
    if cu_seqlens is not None:
        check_boundaries(cu_seqlens, tokens)
    rows = _rows(q, k, block_size, budget, dtype).fill_(-1)
    slots = rows.unflatten(1, (-1, block_size))
    kept = slots.shape[1] - 1
    grid = grid_of(tokens, block_size, cu_seqlens, device)
    within = torch.arange(block_size, device=device)
    slots[:, kept] = _tails(grid, within)
    if kept == 0:
        return rows

    def embed(x: torch.Tensor, weight: torch.Tensor | None, at: Any) -> torch.Tensor:
        """[n, H, d] normalised, and rotated as the tokens `at` are."""
        gain = None if weight is None else 1 + weight.float()
        x = torch.nn.functional.rms_norm(x.float(), x.shape[2:], gain, eps)
        if cos is not None and sin is not None:
            x = _rotate(x, cos[at], sin[at])
        elif rope_theta is not None:
            x = _rotate(x, *_rope_tables(grid.positions[at], rope_theta, rotary_dim))
        return x.to(q.dtype).contiguous()

    with on_device(device), torch.autocast(device.type, enabled=False):
        # Tails leave fewer blocks than this. The spare ones repeat the last tokens, unseen.
        numbers = torch.arange(1, tokens // block_size + 1, device=device)
        starts = torch.searchsorted(grid.stops, numbers).clamp_max(tokens - 1) - (block_size - 1)
        means = k[starts[:, None] + within].mean(1, dtype=torch.float32)
        keys = embed(means, k_weight, starts)[:, 0]
        widest = max(len(keys), q[0].numel(), rows.shape[1])
        step = max(1, _CELLS["cpu" if q.is_cpu else "gpu"] // widest)
        for first in range(0, tokens, step):
            chunk = slice(first, first + step)
            visible = keys[: max(kept, chunk.stop // block_size)]
            queries = embed(q[chunk], q_weight, chunk)
            ranks = module.rank_blocks(
                queries, visible, grid.firsts[chunk], grid.stops[chunk], kept
            )
            ranks = ranks.sort(descending=True).values
            blocks = ~ranks & 0x7FFFFFFF
            slots[chunk, :kept] = (starts[blocks, None] + within).where(ranks[..., None] >= 0, -1)
    return rows


def _tails(grid: Grid, within: torch.Tensor) -> torch.Tensor:
    """[T, block_size]: the tokens after each one's last complete block, up to itself, then -1."""
    length = (grid.positions[:, None] + 1) % len(within)
    after = torch.arange(1, len(length) + 1, device=within.device)[:, None]
    return (after - length + within).where(within < length, -1)


def _rope_tables(
    positions: torch.Tensor, theta: float, channels: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """In fp32, as the models are trained: at far positions its rounding is part of the angle."""
    exponents = torch.arange(0, channels, 2, device=positions.device).float() / channels
    angles = (positions[:, None].float() * (1 / theta**exponents)).repeat(1, 2)
    return angles.cos(), angles.sin()


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Channel i pairs with channel i + r / 2, for the first r channels. x is changed in place."""
    rotary = x[..., : cos.shape[1]]
    front, back = rotary.chunk(2, -1)
    rotary.copy_(rotary * cos[:, None] + torch.cat((-back, front), -1) * sin[:, None])
    return x


library.impl("qsa_select", _select, "CompositeExplicitAutograd")
torch.library.register_fake("sparge_rocm::qsa_select", _rows, lib=library)
