"""NaN and infinity in calls over lists of keys: they show in the rows that see them.

The oracle takes one row at a time, in float64, and indexes only the keys that the row sees.
"""

import contextlib
import math
import random
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from support.plans import planning_afresh
from support.runners import Runner

from sparge_rocm import RangePlan, index_attn, merge_attn, qsa_attn, range_attn, sparse_mla
from sparge_rocm.backends.triton.gather import dense_scan

TORCH, EMULATOR, CK = Runner("torch", "cpu"), Runner("triton", "emulator"), Runner("ck", "emulator")
GPUS = [pytest.param(Runner("triton", x), marks=pytest.mark.gpu) for x in ("gpu", "portable")]
JUNK = (math.nan, math.inf, -math.inf)
QUERIES, KEYS = 20, 48


class Case(NamedTuple):
    attend: Callable  # (q, k, v, backend) to (out, lse), all packed
    lists: list[list[int]]  # the keys that each query sees
    heads: int = 4
    softcap: float = 0.0
    sink: float = -math.inf
    context: Callable = contextlib.nullcontext
    shared: bool = False  # neighbouring queries share tiles in a kernel, and so may share a NaN


def random_lists(rng, width, queries=QUERIES):
    """Rows of entries. A third of the keys are in none, and every fifth row is empty."""
    keys = [key for key in range(KEYS) if key % 3]
    rows = [rng.sample(keys, rng.randint(1, 9)) if i % 5 != 2 else [] for i in range(queries)]
    padded = [rng.sample(row + [-1] * (width - len(row)), width) for row in rows]
    return torch.tensor(padded), rows


def indexed(rng, width=12, queries=QUERIES, deterministic=False, **settings):
    indices, lists = random_lists(rng, width, queries)

    def attend(q, k, v, backend):
        sink = q.new_full(q.shape[1:2], settings["sink"]) if "sink" in settings else None
        options = {"sink": sink, "deterministic": deterministic, "backend": backend}
        return index_attn(q, k, v, indices[:, None].to(q.device), return_lse=True, **options)

    return Case(attend, lists, **settings)


@contextlib.contextmanager
def scanning():
    with planning_afresh(), mock.patch.object(dense_scan, "_MIN_ENTRIES", 0):
        yield


def mla(rng):
    indices, lists = random_lists(rng, 12)

    def attend(q, k, v, backend):
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        (q, qpe), (k, kpe) = q.chunk(2, 3), k.chunk(2, 3)
        listed, options = indices[None, :, None].to(q.device), {"backend": backend}
        out, lse = sparse_mla(q, k, v, listed, qpe, kpe, return_lse=True, **options)
        return out[0].transpose(0, 1), lse[0].T

    return Case(attend, [[key for key in row if key <= i] for i, row in enumerate(lists)])


def qsa(rng):
    indices, lists = random_lists(rng, 12)

    def attend(q, k, v, backend):
        listed = indices.to(q.device)
        return qsa_attn(q, k, v, listed, block_size=4, backend=backend, return_lse=True)

    return Case(attend, lists, shared=True)


def ranges(rng, softcap=0.0):
    """Query 0 sees no key, and nobody sees those after the slices, over which runs hang."""
    slices = [
        ((0, 16), (0, 15), "causal"),
        ((rng.randint(1, 6), 17), (16, 39), "bi_causal"),
        ((17, 19), (40, 47), rng.choice(["full", "inverse_causal"])),
    ]
    lists = [[] for _ in range(QUERIES)]
    for (top, bottom), (left, right), kind in slices:
        for i in range(top, bottom):
            first = left + i - top if kind in ("inverse_causal", "bi_causal") else left
            lists[i] += range(
                first, right + i + 1 - bottom if kind in ("causal", "bi_causal") else right
            )
    plan = RangePlan(*map(list, zip(*slices, strict=True)), loop="k")

    def attend(q, k, v, backend):
        return range_attn(q, k, v, plan=plan, softcap=softcap, backend=backend, return_lse=True)

    return Case(attend, lists, softcap=softcap, shared=True)


def merged(rng):
    parts = [indexed(rng) for _ in range(2)]

    def attend(*arguments):
        return merge_attn(*zip(*(part.attend(*arguments) for part in parts), strict=True))

    return Case(attend, [a + b for a, b in zip(*(part.lists for part in parts), strict=True)])


CASES = {
    "index_attn": indexed,
    "deterministic": lambda rng: indexed(rng, deterministic=True),
    "sink": lambda rng: indexed(rng, sink=0.5),
    "split_kv": lambda rng: indexed(rng, width=512, queries=4),
    "dense_scan": lambda rng: indexed(rng, width=64, heads=8, context=scanning, shared=True),
    "sparse_mla": mla,
    "qsa_attn": qsa,
    "range_attn": ranges,
    "softcap": lambda rng: ranges(rng, softcap=4.0),
    "merge_attn": merged,
}


def oracle(case, q, k, v, d_out):
    """out, lse, dq, dk and dv, for the loss sum(out * d_out)."""
    q, k, v = (x.double().requires_grad_() for x in (q, k, v))
    out, lse = torch.zeros(d_out.shape).double(), torch.full(q.shape[:2], case.sink).double()
    for i, keys in enumerate(case.lists):
        if keys:
            scores = q[i] @ k[keys, 0].T / q.shape[2] ** 0.5
            scores = case.softcap * (scores / case.softcap).tanh() if case.softcap else scores
            total = scores.exp().sum(1) + math.exp(case.sink)
            out[i], lse[i] = scores.exp() / total[:, None] @ v[keys, 0], total.log()
    return out.detach(), lse.detach(), *torch.autograd.grad(out, (q, k, v), d_out.double())


def run(runner, case, q, k, v, d_out):
    q, k, v = (x.to(runner.device).requires_grad_() for x in (q.clone(), k.clone(), v.clone()))
    with case.context(), runner.active():
        out, lse = case.attend(q, k, v, runner.backend)
        gradients = torch.autograd.grad(out, (q, k, v), d_out.to(runner.device))
    return [x.detach().cpu().double() for x in (out, lse, *gradients)]


def trials(runner, name):
    """A case, and finite q, k, v and d_out with which every row that sees a key is sound."""
    for seed in range(1 if runner.place == "emulator" else 6):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        case = CASES[name](rng)
        # The Hopper kernels take wide heads, or many.
        wide = runner.place == "gpu" and name != "dense_scan"
        heads, dim = 32 if wide else case.heads, 128 if wide else 32
        rows, keys = (len(case.lists), heads, dim), (KEYS, 1, dim)
        tensors = [torch.randn(s, generator=generator).half() for s in (rows, keys, keys, rows)]
        yield rng, case, tensors


def assert_close(results, expected):
    torch.testing.assert_close(list(results), list(expected), atol=2e-2, rtol=4e-3)


def is_spoiled(x):
    """For each token, whether every head shows it."""
    return (~x.isfinite()).any(2).all(1)


@pytest.mark.parametrize("runner", [TORCH, EMULATOR, CK, *GPUS], ids=str)
@pytest.mark.parametrize("name", CASES)
class TestEveryFunction:
    @pytest.mark.default_cases(r"index_attn|split_kv|sparse_mla|qsa_attn|range_attn")
    def test_what_no_query_sees_may_hold_anything(self, runner, name):
        for rng, case, (q, k, v, d_out) in trials(runner, name):
            expected = oracle(case, q, k, v, d_out)
            unseen = set(range(KEYS)).difference(*case.lists)
            empty = [i for i, keys in enumerate(case.lists) if not keys]
            assert unseen and empty
            for x, tokens in ((q, empty), (d_out, empty), (k, unseen), (v, unseen)):
                for token in tokens:
                    x[token] = rng.choice(JUNK)
            assert_close(run(runner, case, q, k, v, d_out), expected)

    @pytest.mark.default_cases(r"index_attn|sparse_mla|range_attn")
    def test_what_a_row_sees_shows_and_all_that_stays_finite_is_right(self, runner, name):
        for rng, case, clean in trials(runner, name):
            expected = oracle(case, *clean)
            for where in ("q", "k", "v", "d_out", "every score"):
                q, k, v, d_out = (x.clone() for x in clean)
                row = rng.choice([i for i, keys in enumerate(case.lists) if keys])
                key, channel = rng.choice(case.lists[row]), rng.randrange(q.shape[2])
                rows, junk, right = [row], rng.choice(JUNK), expected
                if where == "every score":  # of the row is -inf
                    k[:, :, channel] = 1
                    right = oracle(case, q, k, v, d_out)
                    q[row, :, channel] = -math.inf
                elif where in ("q", "d_out"):
                    (q if where == "q" else d_out)[row, :, channel] = junk
                else:
                    rows = [i for i, keys in enumerate(case.lists) if key in keys]
                    (k if where == "k" else v)[key, :, channel] = junk
                if where == "k" and not math.isnan(junk):  # a score of -inf may weigh 0
                    q[:, :, channel] = math.copysign(1, junk)
                    right = oracle(case, q, *clean[1:])
                results = run(runner, case, q, k, v, d_out)
                out, lse, d_q, d_k, d_v = results
                keys = sorted({key for i in rows for key in case.lists[i]})
                assert is_spoiled(d_q)[rows].all() and is_spoiled(d_k)[keys].all(), where
                assert where == "d_out" or is_spoiled(out)[rows].all(), where
                assert where == "v" or is_spoiled(d_v)[keys].all(), where
                if where not in ("v", "d_out"):
                    assert out[rows].isnan().all() and lse[rows].isnan().all(), where
                for x, y, spoiled in zip(results, right, (rows,) * 3 + (keys,) * 2, strict=True):
                    x[spoiled] = y[spoiled]
                if case.shared and runner.backend != "torch":
                    seeing = [i for i, keys in enumerate(case.lists) if keys]
                    used = (seeing,) * 3 + (sorted(set().union(*case.lists)),) * 2
                    for x, y, tokens in zip(results, right, used, strict=True):
                        x[tokens] = x[tokens].where(x[tokens].isfinite(), y[tokens])
                assert_close(results, right)
