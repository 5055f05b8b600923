"""Short calls: what a repeated one costs the host beside SDPA, and the speed-up that is left."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from sparge_rocm import attn, predict, reference
from sparge_rocm._core.util import relative_l1
from sparge_rocm.cli._bench._contest import Contest, Entrant, dtype_on
from sparge_rocm.cli._bench._peers import dense_entrant, dense_operations

_GROWTH = 256  # steps, after which the growing K starts again


def contests(device: torch.device) -> Iterator[Contest]:
    heads, tokens, dim = (24, 4608, 128) if device.type == "cuda" else (2, 1024, 64)
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(
        3, 1, heads, tokens, dim, generator=generator, device=device, dtype=dtype_on(device)
    )
    case = f"attn, {heads} heads, {tokens} tokens, d={dim}"
    dense = dense_entrant(q, k, v, causal=False, passes="forward")

    ours, density = _ours(q, k, v, topk=0.5)
    sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, q, k, v)
    caches = itertools.cycle([(k[:, :, :n], v[:, :, :n]) for n in range(tokens - _GROWTH, tokens)])
    growing = ours._replace(
        method=f"{ours.method}, K one longer each call",
        run=lambda: attn(q, *next(caches), topk=0.5),
    )
    for _ in range(_GROWTH):  # a model's first layer makes each plan, and its others find it
        growing.run()
    entrants = [ours, growing, dense._replace(method="dense sdpa", run=sdpa)]
    yield Contest(case, "host", density, entrants)

    ours, density = _ours(q, k, v, topk=0.2)
    yield Contest(case, "forward", density, [ours, dense])


def _ours(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, topk: float) -> tuple[Entrant, float]:
    """With the default predictor, fill and forced blocks. The first head is checked."""
    run = functools.partial(attn, q, k, v, topk=topk)
    head: list[Any] = [x[:, :1] for x in (q, k, v)]
    exact, _ = reference.attn(*head, topk=topk, chosen=predict(*head[:2], topk=topk))
    density = predict(q, k, topk=topk).density
    operations = dense_operations(q, k, causal=False) * density
    return Entrant(
        f"sparge, topk={topk}", run, operations, relative_l1(run()[:, :1], exact)
    ), density
