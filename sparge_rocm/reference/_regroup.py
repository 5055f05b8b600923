"""The orders of a regrouped call, one head and one cluster at a time."""

import math

import torch

from sparge_rocm._core.config import SpargeConfig

_SKETCH_SIZE, _SKETCH_SAMPLES, _SKETCH_STEPS = 16, 512, 2
_SPLIT_SAMPLES, _POWER_STEPS, _MEANS_STEPS = 256, 2, 2
_SMALLEST_CLUSTER = 32
_LOCAL_BAND, _LOCAL_SHARE = 32, 0.65


def find_orders(
    q: torch.Tensor, k: torch.Tensor, real_keys: torch.Tensor, scale: float, config: SpargeConfig
) -> tuple[torch.Tensor, torch.Tensor]:
    """Which query and key takes each place. `real_keys` is bool [B, Sk]."""
    device, group = q.device, q.shape[1] // k.shape[1]
    q, k = q.double().cpu(), k.double().cpu()
    q_order, k_order = (
        torch.arange(x.shape[2], device="cpu").repeat(*x.shape[:2], 1) for x in (q, k)
    )
    q_places = _movable(q.shape[2], config.block_m, config, False)
    k_places = _movable(k.shape[2], config.block_n, config, config.attention_sink)
    unit = max(config.block_m, config.block_n)
    for item, real in enumerate(real_keys.tolist()):
        queries = [r for r in q_places if q.shape[2] != k.shape[2] or real[r]]
        keys = [c for c in k_places if real[c]]
        q_padding, k_padding = sorted({*q_places} - {*queries}), sorted({*k_places} - {*keys})
        q_samples = [_sample(x[keys if q.shape[2] == k.shape[2] else queries]) for x in q[item]]
        for head, x in enumerate(k[item]):
            sample = _sample(x[keys])
            mixed = torch.stack(
                [q_samples[head * group + i % group][i] for i in range(_SKETCH_SAMPLES)]
            )
            moves = not _is_local(scale * mixed @ sample.T, len(keys))
            sketches = _sketch(x, sample, mixed) * moves
            _place(k_order[item, head], k_places, _sort(sketches, keys, unit) + k_padding)
            for member in range(head * group, (head + 1) * group):
                sketches = _sketch(q[item, member], q_samples[member], sample - sample.mean(0))
                tokens = _sort(sketches * moves, queries, unit) + q_padding
                _place(q_order[item, member], q_places, tokens)
    return q_order.to(device), k_order.to(device)


def _place(order: torch.Tensor, places: list[int], tokens: list[int]) -> None:
    order[places] = order.new_tensor(tokens)


def _movable(tokens: int, block: int, config: SpargeConfig, sink: bool) -> list[int]:
    """A block that is always kept stays as it is."""
    fixed = {t // block for start, stop in config.dense_tokens for t in range(tokens)[start:stop]}
    return [t for t in range(tokens) if t // block not in fixed and not (sink and t < block)]


def _scattered(parts: int, tokens: int) -> list[int]:
    return [math.floor((part + part * 159 / 256 % 1) * tokens / parts) for part in range(parts)]


def _sample(x: torch.Tensor) -> torch.Tensor:
    if len(x) == 0:
        return x.new_zeros(_SKETCH_SAMPLES, x.shape[1])
    return x[_scattered(_SKETCH_SAMPLES, len(x))].nan_to_num(0, 0, 0)


def _is_local(scores: torch.Tensor, keys: int) -> bool:
    """Each sampled key stands for many, but for the one at the query's own place."""
    places = torch.arange(_SKETCH_SAMPLES, device=scores.device)
    apart = (places[:, None] - places).abs()
    weights = scores.softmax(1) * torch.where(apart == 0, 1, max(keys / _SKETCH_SAMPLES, 1))
    return bool(
        (weights / weights.sum(1, keepdim=True))[apart <= _LOCAL_BAND].sum()
        >= _LOCAL_SHARE * _SKETCH_SAMPLES
    )


def _sketch(x: torch.Tensor, own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Subspace iteration finds the main singular vectors of the two samples' scores."""
    step = _SKETCH_SAMPLES // _SKETCH_SIZE
    directions = other[step // 2 :: step].T
    for _ in range(_SKETCH_STEPS):
        for sample in (own - own.mean(0), other):
            basis, sizes, _ = torch.linalg.svd(sample @ directions, full_matrices=False)
            directions = sample.T @ (basis * (sizes > 1e-12 * sizes[0]))
    sketches = (x - own.mean(0)) @ directions
    return (sketches / sketches.norm(dim=1, keepdim=True)).nan_to_num(0, 0, 0)


def _sort(sketches: torch.Tensor, tokens: list[int], unit: int) -> list[int]:
    units = math.ceil(len(tokens) / unit)

    def in_units(members: list[int], part: int, parts: int) -> list[int]:
        """`members` fill that part of so many nearly equal ones."""
        if len(members) <= unit:
            return in_halves(members, unit)
        left = (2 * part + 1) * units // (2 * parts) - part * units // parts
        low, high = _split(sketches, members, left * unit)
        return in_units(low, 2 * part, 2 * parts) + in_units(high, 2 * part + 1, 2 * parts)

    def in_halves(members: list[int], size: int) -> list[int]:
        if size == _SMALLEST_CLUSTER or not members:
            return members
        low, high = _split(sketches, members, min(size // 2, len(members)))
        return in_halves(low, size // 2) + in_halves(high, size // 2)

    return in_units(tokens, 0, 1)


def _split(sketches: torch.Tensor, members: list[int], left: int) -> tuple[list[int], list[int]]:
    """So many members go first. Each side keeps their order."""
    points = sketches[members]
    many = len(points) > _SPLIT_SAMPLES
    sample = points[_scattered(_SPLIT_SAMPLES, len(points))] if many else points
    sample = sample - sample.mean(0)
    axis = torch.linalg.matrix_power(sample.T @ sample, _POWER_STEPS) @ sample[0]
    for _ in range(_MEANS_STEPS):
        ranking = (sample @ axis).argsort(stable=True)
        axis = sample[ranking[left * len(sample) // len(points) :]].sum(0)
    ranking = (points @ axis).argsort(stable=True)
    low, high = ([members[i] for i in sorted(x.tolist())] for x in (ranking[:left], ranking[left:]))
    return low, high
