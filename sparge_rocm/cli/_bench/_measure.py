"""Check every method's output on one case, then time them all in alternating rounds."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import sparge_rocm
from sparge_rocm import BlockPattern, SpargeConfig, reference
from sparge_rocm._api.attn import used_pattern
from sparge_rocm._core.util import relative_l1
from sparge_rocm.cli._bench import _aiter, _peers
from sparge_rocm.cli._bench._cases import BARE, Case, Inputs, given_pattern, make_inputs
from sparge_rocm.cli._bench._contest import ERROR_LIMIT, Referee
from sparge_rocm.cli._bench._machine import describe_machine
from sparge_rocm.cli._bench._peers import Method
from sparge_rocm.cli._timing import alternate

SETTINGS = ("topk", "cdf", "predictor", "fill", "quant", "pv_skip", "pipeline", "block_m")
"""The fields of a config that can be swept."""

_APPROXIMATE_LIMIT = 0.1  # in place of ERROR_LIMIT, for 8 bits

# A kernel belongs to the first stage that has one of these in its name.
_STAGES = {
    "ms_regroup": ("_tokens", "measure_bands", "find_directions", "split_clusters"),
    "ms_attend": ("block_fwd", "attention"),
    "ms_select": ("score_blocks", "choose_blocks", "build_lut", "blockmap", "probe", "survey"),
    "ms_pool": ("",),
}


@dataclass
class Row:
    """A line of the CSV file. docs/reference/cli.md describes the columns."""

    suite: str
    data: str
    batch: int
    heads: int
    tokens: int
    head_dim: int
    dtype: str
    layout: str
    causal: bool
    device: str
    torch: str
    triton: str
    method: str = "dense"
    backend: str = ""
    topk: float | None = None
    cdf: float | None = None
    predictor: str | None = None
    fill: bool | None = None
    quant: str | None = None
    pv_skip: str | None = None
    pipeline: str | None = None
    block_m: int | None = None
    density: float = 1.0
    skippable: float | None = None
    ms: float = 0.0
    speedup: float = 0.0
    tflops: float = 0.0
    ms_pool: float | None = None
    ms_select: float | None = None
    ms_attend: float | None = None
    workspace_share: float | None = None
    error: float = 0.0
    kernel_error: float = 0.0
    regroup: bool | None = None
    ms_regroup: float | None = None

    @property
    def name(self) -> str:
        plain = (None, "mean", False, "none", "vsa", 128)
        modes = [f"{n}={getattr(self, n)}" for n in SETTINGS if getattr(self, n) not in plain]
        return " ".join([self.method, self.backend, *modes, *["regroup"] * bool(self.regroup)])

    @property
    def case(self) -> str:
        shape = f"b={self.batch} h={self.heads} s={self.tokens} d={self.head_dim} {self.dtype}"
        return f"{self.data}, {shape}{' causal' * self.causal}"


def measure(
    case: Case, device: torch.device, backend: str, rounds: int, referee: Referee
) -> list[Row]:
    """The rows of the right methods. If no dense one is, their `error` and `speedup` are NaN."""
    inputs = make_inputs(case, device)
    rows, methods = [], []
    dense_out = None
    for row, method, pattern in _methods(case, inputs, backend):
        out = method()
        row.kernel_error = _kernel_error(row, out, inputs, pattern)
        limit = ERROR_LIMIT if row.quant in (None, "none") else _APPROXIMATE_LIMIT
        if not referee.admits(f"{row.name} on {row.case}", row.kernel_error, limit):
            continue
        if dense_out is None and row.method == "dense":
            dense_out = out
        row.error = math.nan if dense_out is None else relative_l1(out, dense_out)
        rows.append(row)
        methods.append(method)

    times = alternate(dict(enumerate(methods)), device, rounds)
    operations = _peers.dense_operations(inputs.q, inputs.k, inputs.causal)
    dense_times = (times[i] for i, row in enumerate(rows) if row.method == "dense")
    dense_ms = min(dense_times, default=math.nan)
    for row, method, ms in zip(rows, methods, times.values(), strict=True):
        row.ms, row.speedup = ms, dense_ms / ms
        row.tflops = operations * row.density / ms / 1e9
        if row.method == "sparge" and row.backend != "sdpa" and device.type == "cuda":
            vars(row).update(stage_times(method))
    return rows


def _methods(
    case: Case, inputs: Inputs, backend: str
) -> Iterator[tuple[Row, Method, BlockPattern | None]]:
    """The dense kernels first."""
    common = _describe(case, inputs)
    kernel, sdpa = _peers.best_sdpa(inputs)
    yield dataclasses.replace(common, backend=kernel), sdpa, None
    if aiter := _aiter.dense(inputs):
        yield dataclasses.replace(common, backend="aiter"), aiter, None
    densities = {}
    for config in case.configs:
        row, method, pattern = _ours(case, inputs, config, backend, common)
        yield row, method, pattern
        densities[round(row.density, 2)] = row.density
        plain = dataclasses.replace(config, topk=None) == BARE
        if case.flex and not inputs.causal and plain:
            same: dict[str, Any] = {"topk": row.topk, "density": row.density}
            peer = dataclasses.replace(common, method="flex", backend="inductor", **same)
            yield peer, _peers.flex(inputs, pattern), pattern
    for density in densities.values() if case.weak is None else ():
        for name, method, pattern in _aiter.block_sparse(inputs, density):
            same = {"density": pattern.density, "quant": _aiter.QUANT}
            yield dataclasses.replace(common, method="aiter", backend=name, **same), method, pattern


def _ours(
    case: Case, inputs: Inputs, config: SpargeConfig, backend: str, common: Row
) -> tuple[Row, Method, BlockPattern]:
    def laid_out(x: torch.Tensor) -> torch.Tensor:
        return x.transpose(1, 2) if case.layout == "bshd" else x

    q, k, v = map(laid_out, inputs[:3])
    options: dict[str, Any] = {"is_causal": inputs.causal, "scale": inputs.scale}
    options |= {"layout": case.layout, "backend": backend}
    if config != SpargeConfig():
        options["config"] = config
    skippable = None
    if case.weak is None:
        pattern = used_pattern(q, k, v, **options)
    else:
        pattern, skippable = given_pattern(inputs, case.weak, config)
        options["pattern"] = pattern
    row = dataclasses.replace(
        common,
        method="sparge",
        backend=sparge_rocm.backend_for(q, k, v, **options),
        density=pattern.density,
        skippable=skippable,
        regroup=pattern.orders is not None,
        workspace_share=sparge_rocm.workspace_size(q, k, v, **options)
        / (q.nbytes + k.nbytes + v.nbytes),
        **{name: getattr(config, name) for name in SETTINGS},
    )
    return row, lambda: laid_out(sparge_rocm.attn(q, k, v, **options)), pattern


def _describe(case: Case, inputs: Inputs) -> Row:
    batch, heads, tokens, head_dim = inputs.q.shape
    machine: dict[str, Any] = describe_machine(inputs.q.device)
    return Row(
        suite=case.suite,
        data=inputs.name,
        batch=batch,
        heads=heads,
        tokens=tokens,
        head_dim=head_dim,
        dtype=case.dtype,
        layout=case.layout,
        causal=inputs.causal,
        **machine,
    )


def _kernel_error(
    row: Row, out: torch.Tensor, inputs: Inputs, pattern: BlockPattern | None
) -> float:
    """The error against float64 over the same blocks, on the last KV head's queries.

    Without fill or regrouping, which depend on all of them, their last block is enough.
    """
    if not out.isfinite().all():
        return math.nan
    group = inputs.q.shape[1] // inputs.k.shape[1]
    q, out, k, v = inputs.q[-1:, -group:], out[-1:, -group:], inputs.k[-1:, -1:], inputs.v[-1:, -1:]
    orders = None
    if pattern is not None and pattern.orders is not None:
        orders = pattern.orders[0][-1:, -group:], pattern.orders[1][-1:, -1:]
    block_size = (128, 128) if pattern is None else pattern.block_size
    block = 0 if row.fill or orders else (q.shape[2] - 1) // block_size[0]
    first = block * block_size[0]
    options: dict[str, Any] = {"window": (None, first) if inputs.causal else None}
    options["config"] = SpargeConfig(
        topk=1.0, fill=bool(row.fill), block_m=block_size[0], block_n=block_size[1]
    )
    if pattern is not None:
        rows = pattern.to_mask()[-1:, -group:, block:]
        options["chosen"] = BlockPattern(rows, block_size, None, _orders=orders)
    expected, _ = reference.attn(q[:, :, first:], k, v, scale=inputs.scale, **options)
    return relative_l1(out[:, :, first:], expected)


def stage_times(method: Callable[[], object]) -> dict[str, float]:
    """The kernels' own times, from the profiler, in a run apart from the timed ones."""
    calls, times = 3, dict.fromkeys(_STAGES, 0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(calls):
                method()
            torch.cuda.synchronize()
    for event in profile.events() or ():
        stage = next(s for s, parts in _STAGES.items() if any(p in event.name for p in parts))
        times[stage] += event.device_time / 1e3 / calls
    return times
