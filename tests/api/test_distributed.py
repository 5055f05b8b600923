"""Ulysses and ring attention against one device. `check_` functions run on every rank."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import clustered_qkv, key_padding, random_pattern, random_qkv, relative_l1
from support.gradients import assert_differentiates
from support.ranks import LOOPBACK, Ranks
from support.runners import Runner
from torch.nn.attention.flex_attention import create_block_mask

from sparge_rocm import BlockPattern, SpargeConfig, attn, predict, reference
from sparge_rocm.distributed import _ring, _ulysses, kept_blocks, ring_attn, ulysses_attn
from sparge_rocm.distributed._balance import assign

FUNCTIONS = {"ulysses": ulysses_attn, "ring": ring_attn}
TOKENS = 512
SHARDS = {
    "even": {1: [512], 2: [256, 256], 4: [128] * 4},
    "uneven": {1: [512], 2: [211, 301], 4: [1, 300, 0, 211]},
}
EXACT = SpargeConfig(fill=False, block_m=64, block_n=64)


@pytest.fixture(scope="module", params=[2, 4], ids="{}-ranks".format)
def ranks(request, tmp_path_factory):
    ranks = Ranks(request.param, tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


def inputs(heads=(4, 2), seq_q=TOKENS, batch=1):
    return random_qkv(seq_q, TOKENS, batch=batch, heads=heads, dim=16, dtype=torch.float32)


def mine(x, split="even", group=None, zigzag=False):
    """This rank's tokens of a [B, H, S, ...] tensor."""
    rank, count = dist.get_rank(group), dist.get_world_size(group)
    if zigzag:
        chunks = x.chunk(2 * count, 2)
        return torch.cat([chunks[rank], chunks[-1 - rank]], 2)
    parts = x.split(SHARDS[split][count], 2) if x.shape[2] == TOKENS else x.tensor_split(count, 2)
    return parts[rank]


def results(function, tensors, upstream, options):
    """out, lse if it is asked for, and any gradients, all with the heads before the tokens."""
    leaves = [x.detach().requires_grad_(upstream is not None) for x in tensors]
    turn = (lambda x: x.transpose(1, 2)) if options.get("layout") == "bshd" else (lambda x: x)
    result = function(*map(turn, leaves), **options)
    out, *lse = result if options.get("return_lse") else [result]
    assert out.is_contiguous()
    outputs = [turn(out), *lse]
    if upstream is None:
        return outputs
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream[: len(outputs)])]


def compare(method, tensors, options, own=None, split="even", backward=False, **tolerance):
    own = own or {}
    options = {"return_lse": True, **options}

    def cut(values):
        return [mine(x, split, own.get("group"), own.get("zigzag", False)) for x in values]

    upstream = [tensors[0].cos(), tensors[0][..., 0].float().sin()] if backward else None
    expected = results(attn, tensors, upstream, options)
    actual = results(FUNCTIONS[method], cut(tensors), upstream and cut(upstream), options | own)
    torch.testing.assert_close(actual, cut(expected), **{"atol": 3e-5, "rtol": 1e-4} | tolerance)


def staircase(q):
    def seen(b, h, row, column):
        return (column <= row + 40 * h) & ((row - column) % 7 != b)

    return BlockPattern.from_flex(create_block_mask(seen, *q.shape[:3], TOKENS, q.device, 64))


MASKS = {
    "none": lambda q, k: {"topk": 1},
    "short": lambda q, k: {"is_causal": True, "return_lse": False},
    "causal": lambda q, k: {"topk": 1, "is_causal": True, "layout": "bshd", "scale": -0.2},
    "window": lambda q, k: {"topk": 1, "window": (140, 37)},
    "padding": lambda q, k: {"topk": 1, "attn_mask": key_padding(k, (150, 400), (0, 0))},
}


def check_masks(method, masks, split):
    q, k, v = inputs(batch=2)
    compare(method, (q, k, v), MASKS[masks](q, k), split=split, backward=True)


@pytest.mark.parametrize(("masks", "split"), [("causal", "even"), *((x, "uneven") for x in MASKS)])
@pytest.mark.parametrize("method", FUNCTIONS)
def test_with_everything_kept_outputs_and_gradients_are_one_devices(ranks, method, masks, split):
    ranks.run(check_masks, method, masks, split)


def check_regrouping(kind):
    q, k, v = clustered_qkv(TOKENS, batch=2, heads=(6, 3), dim=16, dtype=torch.float32)
    config = SpargeConfig(regroup=True, topk=0.3, fill=kind != "training", block_m=64, block_n=64)
    options = {"attn_mask": key_padding(k, (0, 450), (30, 512)), "config": config}
    pattern = predict(q, k, **options)
    kept = kept_blocks(mine(q, "uneven"), mine(k, "uneven"), **options)
    assert kept == pattern.to_mask().sum((0, 2, 3)).tolist()
    if kind == "pattern":
        options |= {"config": None, "pattern": pattern, "fill": True}
    compare("ulysses", (q, k, v), options, {"balance": True}, "uneven", kind == "training")
    with pytest.raises(NotImplementedError, match="use ulysses_attn"):
        ring_attn(*map(mine, (q, k, v)), **options)


@pytest.mark.parametrize("kind", ["predicted", "pattern", "training"])
def test_ulysses_regroups_as_one_device_does_and_a_ring_refuses(ranks, kind):
    ranks.run(check_regrouping, kind)


def check_a_long_default_call():
    q, k, v = clustered_qkv(6144, heads=(2, 2), dim=32, dtype=torch.float32)
    compare("ulysses", (q, k, v), {})
    shards = [mine(x) for x in (q, k, v)]
    in_order = ring_attn(*shards, config=SpargeConfig(regroup=False))
    assert torch.equal(ring_attn(*shards), in_order)


def test_by_default_ulysses_regroups_and_a_ring_does_not(ranks):
    ranks.run(check_a_long_default_call)


def check_a_nan_score(method, junk):
    q, k, v = inputs()
    q[..., 0], k[:, 0, 300, 0] = 1, junk
    out, lse = FUNCTIONS[method](*map(mine, (q, k, v)), topk=1, return_lse=True)
    for x in (out, lse):  # two query heads share the key
        assert x[:, :2].isnan().all() and x[:, 2:].isfinite().all()


@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
@pytest.mark.parametrize("method", FUNCTIONS)
def test_a_score_that_is_not_finite_on_one_rank_shows_on_all(ranks, method, junk):
    ranks.run(check_a_nan_score, method, junk)


def check_patterns(method):
    q, k, v = inputs()
    shared = BlockPattern.from_mask(torch.eye(4, dtype=torch.bool).flip(0)[None, None])
    for pattern in (random_pattern(q, k, 0.5, (128, 64)), shared, staircase(q)):
        compare(method, (q, k, v), {"pattern": pattern, "window": (300, 90)}, backward=True)


def check_unequal_lengths(method):
    for seq_q, align in ((3, "bottom_right"), (200, "top_left"), (600, "bottom_right")):
        options = {"topk": 1, "is_causal": True, "align": align}
        compare(method, inputs(seq_q=seq_q), options, backward=True)


def check_a_subgroup_with_stated_shards(method):
    count = dist.get_world_size()
    groups = [dist.new_group(list(range(first, count, 2))) for first in range(2)]
    own = {"group": groups[dist.get_rank() % 2], "shards": SHARDS["uneven"][count // 2]}
    with mock.patch.object(dist, "all_gather", side_effect=AssertionError("the host would wait")):
        compare(method, inputs(), {"topk": 1, "is_causal": True}, own, "uneven", backward=True)


def check_half_precision_under_autocast(method):
    with torch.autocast("cpu", torch.bfloat16):
        out = FUNCTIONS[method](*map(mine, inputs()), topk=1)
    q, k, v = (x.bfloat16() for x in inputs())
    assert out.dtype == torch.bfloat16
    error = (out - reference.attn(mine(q), k, v, topk=1)[0]).abs().max()
    assert error <= reference.tolerance(mine(q), k, v, topk=1)


def check_an_approximation_refuses_its_backward_on_every_rank(method):
    q, k, v = (mine(x).requires_grad_() for x in inputs((4, 4)))
    out = FUNCTIONS[method](q, k, v, topk=[1, 1, 1, 0.3])
    with pytest.raises(NotImplementedError, match="fill=False"):
        out.sum().backward()


def check_refusals_reach_every_rank(method):
    q, k, v = map(mine, inputs())
    last = dist.get_world_size() - 1
    for everyone, one, words in [
        ({}, {"k": k[..., :8]}, "head size 8"),
        ({}, {"v": None}, "v must be a torch.Tensor"),
        ({}, {"q": q[:, :2]}, rf"\(1, 4, 16\) on rank 0 but \(1, 2, 16\) on rank {last}"),
        ({"topk": 0.5}, {"topk": 0.25}, "topk is 0.5 on rank 0 but 0.25"),
        ({}, {"q": q.detach().requires_grad_()}, "q.requires_grad is False"),
        ({"attn_mask": key_padding(k, (0, 9))}, {}, r"key padding is bool \(1, 1, 1, 512\)"),
        ({"backend": "ck", "q": q[:, :1], "k": k[:, :1], "v": v[:, :1]}, {}, "backend='ck'"),
        ({"workspace": torch.empty(9, dtype=torch.uint8)}, {}, "workspace="),
        ({"shards": [TOKENS]}, {}, r"shards=\[512\]"),
        ({"causal": True}, {}, "causal"),
    ]:
        arguments = {"q": q, "k": k, "v": v} | everyone | (one if dist.get_rank() == last else {})
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=words):
            FUNCTIONS[method](**arguments)
    compare(method, inputs(), {})  # the group is still in step


@pytest.mark.parametrize("method", FUNCTIONS)
@pytest.mark.parametrize(
    "check",
    [
        check_patterns,
        check_unequal_lengths,
        check_a_subgroup_with_stated_shards,
        check_half_precision_under_autocast,
        check_an_approximation_refuses_its_backward_on_every_rank,
        check_refusals_reach_every_rank,
    ],
)
def test_both_methods(ranks, check, method):
    ranks.run(check, method)


def check_ulysses_selects_as_one_device_does():
    for heads, is_causal in itertools.product([(6, 3), (3, 1)], [False, True]):
        q, k, v = inputs(heads)
        config = SpargeConfig(
            cdf=torch.linspace(0.3, 1, heads[0]),
            sim_threshold=torch.linspace(0.05, -0.1, heads[0]),
            pv_skip="warp",
            pv_threshold=torch.linspace(8, 0, heads[0]),
            dense_tokens=[(-10, None)],
            block_m=64,
            block_n=64,
        )
        mask = key_padding(k, (70, 500))
        options = {"config": config, "is_causal": is_causal, "attn_mask": mask}
        compare("ulysses", (q, k, v), options, {"balance": is_causal}, "uneven")
        compare("ulysses", (q, k, v), {"config": EXACT, "topk": 0.4}, backward=True)


def check_ulysses_takes_general_masks():
    for heads in (1, 3):
        mask = torch.randn(1, heads, TOKENS, TOKENS, generator=torch.Generator().manual_seed(0))
        options = {"attn_mask": mask, "topk": 0.3, "return_lse": False}
        compare("ulysses", inputs((3, 1)), options, backward=True)
    with pytest.raises(NotImplementedError, match=r"attn_mask.*requires_grad"):
        ulysses_attn(*map(mine, inputs((3, 1))), mask.requires_grad_())


def check_ulysses_balances_kept_blocks():
    q, k, v = inputs((8, 8))
    options = {"config": EXACT, "topk": [0.9] * 4 + [0.1] * 4}
    costs = kept_blocks(mine(q), mine(k), **options)
    assert costs == predict(q, k, **options).to_mask().sum((0, 2, 3)).tolist()
    assert costs == kept_blocks(mine(q), mine(k), pattern=predict(q, k, **options))

    def heaviest_share(balance):
        with mock.patch.object(_ulysses, "execute", wraps=_ulysses.execute) as spy:
            compare("ulysses", (q, k, v), options, {"balance": balance})
        work = spy.call_args.args[0].problem
        load = predict(work.q, work.k, config=EXACT, topk=work.options.threshold).to_mask().sum()
        dist.all_reduce(load, dist.ReduceOp.MAX)
        return load * dist.get_world_size() / sum(costs)

    assert heaviest_share(True) == heaviest_share(costs) < 1.05 < 1.3 < heaviest_share(False)
    with pytest.raises(ValueError, match="each of 8 query heads"):
        ulysses_attn(mine(q), mine(k), mine(v), balance=[1, 2])


def check_ring_zigzag():
    q, k, v = inputs()
    for options in ({"topk": 1, "is_causal": True}, {"pattern": staircase(q)}):
        compare("ring", (q, k, v), options, {"zigzag": True}, backward=True)


def check_ring_selects_within_each_shard_and_differentiates_that():
    q, k, v = inputs()
    config = SpargeConfig(**vars(EXACT) | {"attention_sink": False, "keep_diagonal": False})
    shards = k.chunk(dist.get_world_size(), 2)
    table = torch.cat([predict(q, x, config=config, topk=0.5).to_mask() for x in shards], 3)
    own = {"pattern": None, "config": config, "topk": 0.5}
    compare("ring", (q, k, v), {"pattern": BlockPattern.from_mask(table, 64)}, own, backward=True)


def check_ring_keeps_dense_tokens_and_never_reads_the_future():
    q, k, v = inputs()
    config = SpargeConfig(topk=0.1, dense_tokens=[(-70, None)], block_m=64, block_n=64)
    out = ring_attn(*map(mine, (q, k, v)), is_causal=True, config=config)
    dense = mine(attn(q, k, v, is_causal=True))
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.testing.assert_close(out[:, :, -70:], dense[:, :, -70:])
    late = (torch.arange(TOKENS) >= 320)[None, None, :, None]
    changed = ring_attn(*(mine(x + 3 * late) for x in (q, k, v)), is_causal=True, config=config)
    assert torch.equal(changed * ~mine(late), out * ~mine(late))
    assert 0 < relative_l1(ring_attn(*map(mine, (q, k, v)), config=config), mine(attn(q, k, v))) < 1


def check_ring_starts_each_transfer_before_it_computes():
    spy = mock.Mock()
    spy.send.side_effect, spy.attend.side_effect = dist.batch_isend_irecv, _ring.execute
    with (
        mock.patch.object(dist, "batch_isend_irecv", spy.send),
        mock.patch.object(_ring, "execute", spy.attend),
    ):
        ring_attn(*map(mine, inputs()), topk=1)
    steps = ["send", "attend"] * (dist.get_world_size() - 1) + ["attend"]
    assert [name for name, *_ in spy.mock_calls] == steps


def check_ring_refusals():
    q, k, v = inputs()
    for options, words in [
        ({"dropout_p": 0.1}, "use ulysses_attn"),
        ({"pattern": random_pattern(q, k)}, "multiples of 128"),
        ({"zigzag": True}, "even shards"),
    ]:
        with pytest.raises((NotImplementedError, ValueError), match=words):
            ring_attn(*(mine(x, "uneven") for x in (q, k, v)), **options)


@pytest.mark.parametrize(
    "check",
    [
        check_ulysses_selects_as_one_device_does,
        check_ulysses_takes_general_masks,
        check_ulysses_balances_kept_blocks,
        check_ring_zigzag,
        check_ring_selects_within_each_shard_and_differentiates_that,
        check_ring_keeps_dense_tokens_and_never_reads_the_future,
        check_ring_starts_each_transfer_before_it_computes,
        check_ring_refusals,
    ],
)
def test_one_method(ranks, check):
    ranks.run(check)


def test_kv_groups_are_split_only_where_that_helps():
    assert assign([1] * 8, 4, 2, False) == ([[0, 1, 2, 3], [4, 5, 6, 7]], [[0], [1]])
    assert assign([1] * 8, 4, 4, False).kv == [[0], [0], [1], [1]]
    assert assign([1] * 8, 4, 4, True).kv == [[0], [1], [], []]
    assert assign([5, 4, 1, 2], 2, 2, False) == ([[0, 2], [1, 3]], [[0, 1], [0, 1]])


@pytest.mark.parametrize("method", FUNCTIONS)
def test_a_missing_process_group_is_named(method):
    with pytest.raises(ValueError, match="init_process_group"):
        FUNCTIONS[method](*inputs())


@pytest.fixture
def one_rank(runner, tmp_path, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", LOOPBACK)
    transport = "nccl" if runner.device == "cuda" else "gloo"
    dist.init_process_group(transport, (tmp_path / "store").as_uri(), world_size=1, rank=0)
    with runner.active():
        yield
    dist.destroy_process_group()


@pytest.mark.parametrize("runner", [Runner("torch", "cpu")], ids=str)
@pytest.mark.parametrize("method", FUNCTIONS)
def test_a_compiled_model_calls_them_eagerly(method, one_rank):
    def model(q, k, v):
        return FUNCTIONS[method](2 * q, k, v, topk=0.5) + 1

    assert torch.equal(torch.compile(model, backend="eager")(*inputs()), model(*inputs()))


def test_every_back_end_on_one_rank(runner, one_rank):
    """The second zigzag chunk meets the first as it would meet another rank's keys."""
    q, k, _ = tensors = runner.qkv(TOKENS)
    options = {"is_causal": True, "backend": runner.backend}
    functions = [functools.partial(ring_attn, zigzag=True)]
    if runner.device == "cuda":  # Ulysses asks nothing new of a kernel, but does of NCCL
        compare("ulysses", tensors, {"topk": 0.3, **options}, {"balance": True}, atol=0, rtol=0)
        functions.append(ulysses_attn)
    expected = ring_attn(*tensors, is_causal=True, topk=0.3, zigzag=True, backend="torch")
    assert relative_l1(ring_attn(*tensors, topk=0.3, zigzag=True, **options), expected) < 2e-3

    pattern = random_pattern(q, k, 0.6)
    options |= {"pattern": pattern, "shards": [TOKENS], "return_lse": True}
    counts = pattern.to_mask().repeat_interleave(128, 2).repeat_interleave(128, 3).tril()
    for function in functions:
        assert_differentiates(functools.partial(function, **options), *tensors, counts)
