"""Token-level selection: the latent form beside dense attention, and a sweep of `sparse_mla`."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from sparge_rocm import index_attn, sparse_mla
from sparge_rocm._core.util import relative_l1
from sparge_rocm.cli._bench._contest import (
    PASSES,
    Contest,
    Entrant,
    dtype_on,
    passes_of,
    worst_error,
)
from sparge_rocm.cli._bench._peers import dense_entrant

_SAMPLED_ROWS = 16
_SCORED_ROWS = 512  # at a time, when the picks are drawn


def contests(device: torch.device) -> Iterator[Contest]:
    generator = torch.Generator(device).manual_seed(0)
    yield from _latent(generator)
    for topk in (64, 128, 256, 512, 1024, 2048) if device.type == "cuda" else (16, 32):
        yield _positional(topk, generator)


def _latent(generator: torch.Generator) -> Iterator[Contest]:
    on_gpu = generator.device.type == "cuda"
    heads, queries, keys, topk = (128, 4096, 32768, 2048) if on_gpu else (4, 32, 512, 32)
    q, kv = _normal(generator, queries, heads, 576), _normal(generator, keys, 1, 576)
    indices = _picks(generator, queries, keys, topk)
    run = functools.partial(index_attn, q, kv, kv[..., :512], indices)
    rows = slice(None, None, queries // _SAMPLED_ROWS)
    exact = _exact_latent(q[rows].double(), kv.double(), indices[rows])
    operations = 2.0 * queries * heads * topk * (576 + 512)
    ours = Entrant("sparge", run, operations, relative_l1(run()[rows], exact))
    dense = [_normal(generator, 1, heads // 4, keys // 2, 128) for _ in "qkv"]
    case = f"latent 576/512, {heads} heads, {queries} queries, top {topk} of {keys}; dense is d=128"
    yield Contest(
        case, "forward", topk / keys, [ours, dense_entrant(*dense, causal=False, passes="forward")]
    )
    d_out = _normal(generator, queries, heads, 512)
    backward = passes_of(
        lambda q, kv: index_attn(q, kv, kv[..., :512], indices), (q, kv), d_out, "backward"
    )
    error = _gradient_error(backward(), q, kv, indices, d_out)
    ours = Entrant("sparge", backward, operations * PASSES["backward"], error)
    peer = dense_entrant(*dense, causal=False, passes="backward")
    yield Contest(case, "backward", topk / keys, [ours, peer])


def _exact_latent(q: torch.Tensor, kv: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    listed = kv[indices[:, 0], 0]
    return (q @ listed.mT * 576**-0.5).softmax(2) @ listed[..., :512]


def _gradient_error(
    gradients: Sequence[torch.Tensor],
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    d_out: torch.Tensor,
) -> float:
    """On one key, and on all the queries that list it."""
    key = int(indices[0, 0, 0])
    rows = (indices[:, 0] == key).any(1).nonzero()[:, 0]
    exact_q, exact_kv = q[rows].double().requires_grad_(), kv.double().requires_grad_()
    for part in torch.arange(len(rows), device=q.device).split(_SAMPLED_ROWS):
        out = _exact_latent(exact_q[part], exact_kv, indices[rows[part]])
        out.backward(d_out[rows[part]].double())
    assert exact_q.grad is not None and exact_kv.grad is not None
    return worst_error((gradients[0][rows], gradients[1][key]), (exact_q.grad, exact_kv.grad[key]))


def _positional(topk: int, generator: torch.Generator) -> Contest:
    on_gpu = generator.device.type == "cuda"
    heads, (queries, keys) = 16, (256, 4096) if on_gpu else (16, 64)
    q, qpe = (_normal(generator, 1, heads, queries, dim) for dim in (128, 64))
    k, v, kpe = (_normal(generator, 1, 1, keys, dim) for dim in (128, 128, 64))
    inputs = (q, k, v, _picks(generator, queries, keys, topk)[None], qpe, kpe)
    ours = functools.partial(sparse_mla, *inputs, is_causal=False)
    peer = torch.compile(_gathered, dynamic=False) if on_gpu else _gathered
    methods: dict[str, Callable[[], torch.Tensor]] = {
        "sparge": ours,
        "sparge, TILE_H=1": functools.partial(
            ours, kernel_configs={"TILE_H": 1, "TILE_N": min(topk, 64)}
        ),
        "PyTorch gather": functools.partial(peer, *inputs),
    }
    if on_gpu:  # these calls are about as short as a launch, which a graph leaves out
        methods |= {f"{name}, in a graph": _captured(run) for name, run in methods.items()}
    exact = _gathered(*(x.double() if x.is_floating_point() else x for x in inputs))
    operations = 2.0 * queries * heads * topk * (128 + 64 + 128)
    entrants = [
        Entrant(name, run, operations, relative_l1(run(), exact)) for name, run in methods.items()
    ]
    case = f"sparse_mla 128+64, {heads} heads, {queries} queries, top {topk} of {keys}"
    return Contest(case, "forward", topk / keys, entrants)


def _gathered(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    indices: torch.Tensor,
    qpe: torch.Tensor,
    kpe: torch.Tensor,
) -> torch.Tensor:
    """Plain PyTorch for one sequence and KV head. It too gathers once for all the heads."""
    listed = indices[0, :, 0]
    queries = torch.cat((q, qpe), 3)[0].transpose(0, 1)
    keys = torch.cat((k, kpe), 3)[0, 0, listed]
    weights = (queries @ keys.mT * keys.shape[2] ** -0.5).softmax(2)
    return (weights @ v[0, 0, listed]).transpose(0, 1)[None]


def _captured(run: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()

    def replay() -> torch.Tensor:
        graph.replay()
        return out

    return replay


def _normal(generator: torch.Generator, *shape: int) -> torch.Tensor:
    dtype = dtype_on(generator.device)
    return torch.randn(shape, generator=generator, device=generator.device, dtype=dtype)


def _picks(generator: torch.Generator, queries: int, keys: int, topk: int) -> torch.Tensor:
    """int32 [queries, 1, topk]: distinct keys, uniform and in no order."""
    rows = [
        torch.rand(len(part), 1, keys, generator=generator, device=generator.device).topk(topk)
        for part in torch.arange(queries).split(_SCORED_ROWS)
    ]
    return torch.cat([row.indices for row in rows]).int()
