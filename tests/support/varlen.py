"""Ragged batches for `attn_varlen`, and each request's check against the reference."""

import itertools
import math

import torch

import sparge_rocm
from sparge_rocm import SpargeConfig, reference
from support.assertions import assert_attends, assert_selects
from support.inputs import random_qkv

EXACT = SpargeConfig(topk=1.0)


class Batch:
    """Requests of (queries, keys). Every slot that none uses holds NaN."""

    def __init__(self, lengths, *, heads=(2, 1), dim=64, dim_v=None, dtype=torch.float16, **more):
        self.requests = []
        for seed, (seq_q, seq_k) in enumerate(lengths):
            q, k, v = random_qkv(seq_q, seq_k, heads=heads, dim=dim, dtype=dtype, seed=seed, **more)
            self.requests.append([q, k, v[..., :dim_v]])
        self.scales = {}

    def to_fp8(self, dtype, k_scale, v_scale):
        self.scales = {"k_scale": k_scale, "v_scale": v_scale}
        for request in self.requests:
            for place, scale in ((1, k_scale), (2, v_scale)):
                request[place] = (request[place].float() / self._by_head(scale)).to(dtype)
        return self

    def _by_head(self, scale):
        return torch.as_tensor(scale, device=self.requests[0][0].device).reshape(-1, 1, 1)

    def _table(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.requests[0][0].device)

    def _lengths(self, place):
        return [request[place].shape[2] for request in self.requests]

    def _bounds(self, place):
        return [0, *itertools.accumulate(self._lengths(place))]

    def _joined(self, place):
        return torch.cat([request[place][0].transpose(0, 1) for request in self.requests])

    def _queries(self):
        return {
            "q": self._joined(0),
            "cu_seqlens_q": self._table(self._bounds(0)),
            "max_seqlen_q": max(self._lengths(0)),
            "max_seqlen_k": max(self._lengths(1)),
            **self.scales,
        }

    def packed(self):
        keys = {"k": self._joined(1), "v": self._joined(2)}
        return {**self._queries(), **keys, "cu_seqlens_k": self._table(self._bounds(1))}

    def paged(self, page=16, heads_first=False):
        """In shuffled pages, with K and V in one buffer. Unused entries of the table are wild."""
        counts = [-(-length // page) for length in self._lengths(1)]
        free = torch.randperm(sum(counts) + 3, generator=torch.Generator().manual_seed(0)).tolist()
        _, k, v = self.requests[0]
        inner = (k.shape[1], page) if heads_first else (page, k.shape[1])
        cache = torch.full((len(free), 2, *inner, k.shape[3]), math.nan, device=k.device)
        cache = cache.transpose(2, 3) if heads_first else cache
        table = []
        for (_, *cached), count in zip(self.requests, counts, strict=True):
            own = [free.pop() for _ in range(count)]
            table.append(own + [2**30, -7] * max(counts))
            for (side, x), (place, number) in itertools.product(enumerate(cached), enumerate(own)):
                tokens = x[0, :, place * page : (place + 1) * page].transpose(0, 1)
                cache[number, side, : len(tokens), :, : x.shape[3]] = tokens.float()
        cache = cache.to(k.dtype)
        return {
            **self._queries(),
            "k": cache[:, 0],
            "v": cache[:, 1, ..., : v.shape[3]],
            "seqused_k": self._table(self._lengths(1)),
            "block_table": self._table([row[: max(counts) + 1] for row in table]),
        }

    def rows(self, number):
        return slice(*self._bounds(0)[number : number + 2])

    def check(self, runner, result, **options):
        """Each request against the reference, over the blocks that the back end keeps for it."""
        out, lse = result
        assert lse.shape == out.shape[:2] == self._joined(0).shape[:2]
        for number, (q, k, v) in enumerate(self.requests):
            own = tuple(x[None, self.rows(number)].transpose(1, 2) for x in (out, lse))
            if q.shape[2] and k.shape[2]:
                _check_request(runner, own, q, *self._widened(q, k, v), options)
            else:
                assert not own[0].any() and (own[1] == -math.inf).all()

    def _widened(self, q, k, v):
        """Exactly, if the scales are powers of two."""
        scales = (self._by_head(self.scales.get(name, 1.0)) for name in ("k_scale", "v_scale"))
        return [(x.double() * s).to(q.dtype) for x, s in zip((k, v), scales, strict=True)]


def _check_request(runner, result, q, k, v, options):
    options = {**options, "align": "bottom_right"}
    if q.shape[2] <= 128:
        options |= {"topk": None, "cdf": None, "config": EXACT}
    pattern = reference.predict(q, k, **options)
    if pattern.density < 1 and "softcap" not in options:  # which `predict` lacks
        pattern = runner.predict(q, k, **options)
        assert_selects(pattern, q, k, **options)
    assert_attends(result, q, k, v, chosen=pattern, warp_rows=runner.warp_rows, **options)


def run(runner, arguments, **options):
    with runner.active():
        return sparge_rocm.attn_varlen(
            **{**arguments, **options}, backend=runner.backend, return_lse=True
        )
