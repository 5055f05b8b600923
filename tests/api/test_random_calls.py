"""Seeded property tests over shapes, strides, masks, settings and extreme values.

Where each variant of a kernel costs a compile, the draws stay within a few variants.
"""

import random

import pytest
import torch
from support import key_padding, random_pattern
from support.runners import Runner
from torch.nn.functional import scaled_dot_product_attention as sdpa

from sparge_rocm import SpargeConfig, attn, reference


def seeds(runner, first, step, emulated, otherwise):
    return range(first, emulated if runner.place == "emulator" else otherwise, step)


def lengths(draw):
    return [draw.choice([draw.randint(1, 130), draw.randint(131, 900)]) for _ in "qk"]


def masks(draw, k):
    options = {"is_causal": draw.random() < 0.4, "align": draw.choice(["top_left", "bottom_right"])}
    if draw.random() < 0.4:
        options["window"] = (draw.randint(-1, 500), draw.randint(-1, 300))
    if draw.random() < 0.5:
        spans = [sorted(draw.randint(0, k.shape[2]) for _ in "ab") for _ in k]
        holes = torch.tensor([draw.random() < 0.05 for _ in range(k.shape[2])], device=k.device)
        options["attn_mask"] = key_padding(k, *spans) & ~holes
    return options


def settings(draw):
    return {
        draw.choice(["topk", "cdf"]): draw.random(),
        "predictor": draw.choice(["mean", "probe"]),
        "fill": draw.random() < 0.5,
        "attention_sink": draw.random() < 0.5,
        "keep_diagonal": draw.random() < 0.5,
    }


@pytest.mark.parametrize("first", range(10))
def test_random_calls(runner, first):
    for seed in seeds(runner, first, 10, 10, 60):
        draw = random.Random(seed)
        q, k, v = runner.qkv(
            *lengths(draw), batch=2, heads=draw.choice([(1, 1), (2, 1)]), seed=seed
        )
        options = masks(draw, k)
        if draw.random() < 0.5:
            q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
            options["layout"] = "bshd"
        runner.check(q, k, v, config=SpargeConfig(**settings(draw)), **options)


@pytest.mark.parametrize("seed", range(40))
def test_random_head_sizes_dtypes_and_whole_configs(seed):
    draw = random.Random(seed)
    heads_k, group = draw.randint(1, 2), draw.randint(1, 3)
    dim, dtype = draw.randint(1, 100), draw.choice([torch.bfloat16, torch.float32])
    runner = Runner("torch", "cpu")
    q, k, v = runner.qkv(
        *lengths(draw), heads=(heads_k * group, heads_k), dim=dim, dtype=dtype, seed=seed
    )

    def per_head(low, high):
        return [draw.uniform(low, high) for _ in range(draw.choice([1, q.shape[1]]))]

    config = settings(draw) | {
        "topk": None,
        "cdf": per_head(0, 1),
        "sim_threshold": draw.choice([None, per_head(-0.1, 0.3)]),
        "smooth_k": draw.random() < 0.5,
        "dense_tokens": [(draw.randint(-900, 900), draw.choice([None, draw.randint(-900, 900)]))],
        "block_m": draw.choice([64, 128]),
        "block_n": draw.choice([64, 128]),
        "min_tokens": draw.choice([0, 0, 0, 200]),
    }
    scale = draw.choice([None, draw.uniform(-0.3, 0.3)])
    runner.check(q, k, v, scale=scale, config=SpargeConfig(**config), **masks(draw, k))


def scattered(draw, x, unit):
    """The same values among NaN, with the dimensions in any order and gaps of `unit` elements."""
    order = [*draw.sample(range(3), 3), 3]
    shape = [x.shape[i] + draw.randint(0, 2) for i in order[:3]]
    step, start = draw.choice([1, 1, 1, 2]), unit * draw.randint(0, 2)
    stop = start + step * x.shape[3]
    buffer = x.new_full((*shape, stop + unit * draw.randint(0, 2)), torch.nan)
    view = buffer.permute(*map(order.index, range(4)))[..., start:stop:step]
    return view[: x.shape[0], : x.shape[1], : x.shape[2]].copy_(x)


@pytest.mark.parametrize("first", range(3))
def test_strides_change_no_bit(runner, first):
    for seed in seeds(runner, first, 3, 3, 18):
        draw = random.Random(seed)
        q, k, v = runner.qkv(*lengths(draw), batch=2, heads=(2, 2), seed=seed)
        options = {"topk": draw.random(), **masks(draw, k)}
        expected = runner.attn(*(x.contiguous() for x in (q, k, v)), **options)
        unit = 1 if runner.backend == "torch" else 16  # a less aligned view takes another kernel
        q, k, v = (scattered(draw, x, unit) for x in (q, k, v))
        if "attn_mask" in options:
            options["attn_mask"] = options["attn_mask"].repeat_interleave(2, -1)[..., ::2]
        torch.testing.assert_close(runner.attn(q, k, v, **options), expected, atol=0, rtol=0)


def test_views_at_odd_addresses_and_expanded_ones(runner):
    """On Hopper these take the portable kernel, which rounds in its own way."""
    draw = random.Random(0)
    q, k, v = (scattered(draw, x, 2 if runner.backend == "ck" else 1) for x in runner.qkv(140, 300))
    assert any(x.data_ptr() % 16 for x in (q, k, v))
    runner.check(q, k, v, pattern=random_pattern(q, k, 0.7))
    q, k, v = runner.qkv(61, 500, batch=2, heads=(2, 2))
    k, v = (x[:1, :1].expand_as(x) for x in (k, v))
    runner.check(q, k, v, topk=0.5, **masks(draw, k))


def extreme(draw, x, largest):
    """Huge, tiny, zero, constant or one-signed, in all of x or in a run of its tokens."""
    x, tokens = x.float(), x.shape[2]
    part = x[
        :, :, draw.choice([slice(None), slice(draw.randrange(tokens), None, draw.choice([1, 97]))])
    ]
    size = draw.choice([0, 1 / largest, 1, largest**0.5, largest])
    shape = draw.choice([torch.clone, torch.sign, torch.ones_like, lambda x: -x.abs()])
    part.copy_(shape(part) * size)
    return x.clamp(-largest, largest)


@pytest.mark.default_cases("int8_fp8")
@pytest.mark.parametrize("quant", ["none", "int8_fp8"])
def test_extreme_values_give_a_finite_average_of_values(runner, quant):
    for seed in seeds(runner, 0, 1, 4, 40):
        draw = random.Random(seed)
        wide = runner.place != "emulator" and seed % 2
        dtype, largest = (torch.bfloat16, 1e15) if wide else (torch.float16, 65504.0)
        tensors = runner.qkv(*lengths(draw), seed=seed)
        q, k, v = (extreme(draw, x, largest).to(dtype) for x in tensors)
        options = masks(draw, k)
        config = SpargeConfig(topk=draw.random(), quant=quant)
        out, lse = runner.attn(q, k, v, config=config, **options)
        assert out.isfinite().all(), seed
        assert out.abs().max() <= 1.15 * v.float().abs().max(), seed  # fp8 rounds the weights
        blind = reference.attn(q * 0, k * 0, v, topk=1, **options)[1].isinf()
        assert (lse[blind] == -torch.inf).all(), seed
        assert not out[blind].any(), seed
        assert (lse < torch.inf).all(), seed


@pytest.mark.parametrize("seed", range(30))
def test_with_everything_kept_any_call_of_sdpas_gives_its_output_and_gradients(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    batch, heads_k, group = (draw.randint(1, 2) for _ in range(3))
    seq_q, seq_k, dim = draw.randint(1, 200), draw.randint(1, 200), draw.choice([1, 40, 300])
    shapes = [(heads_k * group, seq_q, dim), (heads_k, seq_k, dim)]
    shapes.append((heads_k, seq_k, draw.choice([dim, 24])))
    leaves = [
        torch.randn(batch, *shape, generator=generator, dtype=torch.float64).requires_grad_()
        for shape in shapes
    ]
    cells = [draw.choice([1, size]) for size in (batch, heads_k * group, seq_q, seq_k)]
    noise = torch.randn(cells[draw.randint(0, 2) :], generator=generator, dtype=torch.float64)
    mask = draw.choice([None, noise > -0.5, noise, noise.where(noise > -0.5, -torch.inf)])
    arguments = (*leaves, mask, 0.0, mask is None and draw.random() < 0.5)
    options = {"scale": draw.choice([None, 0.1]), "enable_gqa": group > 1}
    results = [
        (out, *torch.autograd.grad(out.square().sum(), leaves))
        for out in (attn(*arguments, topk=1, **options), sdpa(*arguments, **options))
    ]
    torch.testing.assert_close(*results)
