"""The backward pass over random blocks, beside FlexAttention and dense attention."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from sparge_rocm import BlockPattern, attn
from sparge_rocm.cli._bench._contest import Contest, Entrant, dtype_on, passes_of, worst_error
from sparge_rocm.cli._bench._exact import exact_head
from sparge_rocm.cli._bench._peers import compiled_flex, dense_entrant

_SHAPES = {"cuda": (2, 32, 16384, 128), "cpu": (1, 2, 1280, 64)}
_BLOCK = 128

Gradients = Callable[[], Sequence[torch.Tensor]]


def contests(device: torch.device) -> Iterator[Contest]:
    batch, heads, tokens, dim = shape = _SHAPES[device.type]
    dtype = dtype_on(device)
    generator = torch.Generator(device).manual_seed(0)
    *inputs, d_out = torch.randn(4, *shape, generator=generator, device=device, dtype=dtype)
    dense = dense_entrant(*inputs, causal=False, passes="backward")
    blocks = tokens // _BLOCK
    for kept in (0.4, 0.1):
        draws = torch.rand(batch, heads, blocks, blocks, generator=generator, device=device)
        table = draws.argsort(-1) < round(kept * blocks)
        pattern = BlockPattern.from_mask(table)
        ours = passes_of(functools.partial(attn, pattern=pattern), inputs, d_out, "backward")
        methods: dict[str, Gradients] = {"sparge": ours}
        methods["sparge deterministic"] = functools.partial(_repeatably, ours)
        if device.type == "cuda":  # FlexAttention has no backward pass on a CPU
            flex = functools.partial(compiled_flex(), block_mask=pattern.to_flex())
            methods["flex"] = passes_of(flex, inputs, d_out, "backward")
        last_table, *last_head = (x[-1, -1] for x in (table, *inputs, d_out))
        _, *exact = exact_head(functools.partial(_seen, last_table), last_head)
        operations = pattern.density * dense.operations
        entrants = [
            Entrant(name, run, operations, worst_error((x[-1, -1] for x in run()), exact))
            for name, run in methods.items()
        ]
        case = f"b={batch} h={heads} s={tokens} d={dim}, {kept:.0%} of blocks"
        yield Contest(case, "backward", pattern.density, [*entrants, dense])


def _repeatably(run: Gradients) -> Sequence[torch.Tensor]:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        return run()
    finally:
        torch.set_deterministic_debug_mode(before)


def _seen(table: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return table[queries // _BLOCK, keys // _BLOCK]
