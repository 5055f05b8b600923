import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import key_padding, random_qkv, real_qkv

from sparge_rocm import SpargeConfig, attn, calibrate, predict, reference
from sparge_rocm._calibration import sample as sampling
from sparge_rocm._calibration import search

MEAN = SpargeConfig(predictor="mean", fill=False, block_m=64, block_n=64)
PROBE = replace(MEAN, predictor="probe", fill=True)


def layer(tokens=640, seed=0, *, heads=(4, 2), dtype=torch.float32, **options):
    """The heads' attention goes from flat to sharp."""
    q, k, v = random_qkv(tokens, heads=heads, seed=seed, dtype=dtype, **options)
    return q * torch.linspace(0.5, 3, heads[0]).to(q)[:, None, None], k, v


def worst_errors(samples, config, backend="auto", **masks):
    """Each head's relative L1 against float64 dense attention, on its worst sample."""
    errors = []
    for sample in samples:
        dense, _ = reference.attn(*sample, config=replace(MEAN, topk=1.0), **masks)
        out = attn(*sample, config=config, backend=backend, **masks)
        errors.append((out - dense).abs().sum((0, 2, 3)) / dense.abs().sum((0, 2, 3)))
    return torch.stack(errors).amax(0)


@pytest.mark.default_cases("probe")
@pytest.mark.parametrize("config", [MEAN, PROBE], ids=["mean", "probe"])
def test_each_head_of_a_real_layer_uses_its_budget_and_no_more(config):
    samples = [real_qkv(1024, torch.float32)]
    found = calibrate(samples, max_l1=0.03, config=config, is_causal=True)
    errors = worst_errors(samples, found, is_causal=True)
    assert errors.max() <= 0.03 and errors.median() > 0.027
    assert len(set(found.cdf)) > 4
    assert replace(found, cdf=None) == config


@pytest.mark.parametrize("rule", ["cdf", "topk"])
def test_the_budget_holds_on_every_sample_and_the_next_rung_down_would_not(rule):
    samples = [layer(640, 0), layer(517, 1, batch=2)]
    found = calibrate(iter(samples), max_l1=0.05, config=replace(PROBE, **{rule: 1.0}))
    assert worst_errors(samples, found).max() <= 0.05
    ladder = search._LADDERS[rule]
    lower = [ladder[ladder.index(amount) - 1] for amount in getattr(found, rule)]
    assert worst_errors(samples, replace(found, **{rule: lower})).min() > 0.049


def test_masks_scale_and_layout_are_honoured():
    q, k, v = layer(batch=2)
    mask = key_padding(k, (0, 640), (70, 500))
    k, v = (x.where(mask.mT, torch.nan) for x in (k, v))
    sample = q[:, :, -400:], k, v
    masks = {"attn_mask": mask, "window": (450, 0), "align": "bottom_right", "scale": 0.2}
    found = calibrate([sample], max_l1=0.05, config=PROBE, **masks)
    assert 0.04 < worst_errors([sample], found, **masks).max() <= 0.05
    transposed = [x.transpose(1, 2) for x in sample]
    assert calibrate([transposed], max_l1=0.05, config=PROBE, layout="bshd", **masks) == found


@pytest.mark.parametrize(("pv_skip", "quant"), [("warp", "none"), ("block", "int8")])
def test_pv_skip_takes_what_selection_leaves(pv_skip, quant):
    samples = [layer()]
    found = calibrate(samples, max_l1=0.05, config=replace(PROBE, pv_skip=pv_skip, quant=quant))
    errors = worst_errors(samples, found)
    assert errors.max() <= 0.05
    assert len(found.pv_threshold) == 4 and max(found.pv_threshold) < 20
    assert (errors > worst_errors(samples, replace(found, pv_skip="none"))).any()


def test_a_head_that_can_drop_nothing_stays_dense_beside_one_that_can():
    q, k, v = layer(heads=(3, 3))
    q[:, 0] = 0  # uniform attention
    v[:, 1] = 0  # no error whatever is dropped
    found = calibrate([(q, k, v)], max_l1=0.01, config=MEAN)
    kept = predict(q, k, config=found).to_mask()[0]
    assert kept[0].all() and not kept[2].all()
    assert found.cdf[1] == 0


def test_a_budget_below_rounding_gives_a_dense_config():
    found = calibrate([layer(320)], max_l1=1e-12, config=replace(PROBE, pv_skip="warp"))
    assert found.cdf == (1.0,) * 4 and found.pv_threshold == (math.inf,) * 4


def test_quantisation_beyond_the_budget_is_an_error():
    with pytest.raises(ValueError, match=r"every block kept, quant='int8'.*heads \[0, 1, 2, 3\]"):
        calibrate([layer(320)], max_l1=1e-4, config=replace(MEAN, quant="int8"))


def test_samples_that_test_nothing_do_not_pass_for_sparse(notices):
    assert calibrate([layer(128)], max_l1=0.05, is_causal=True).cdf == (1.0,) * 4
    assert "as long as the real input" in notices.text


def test_min_tokens_is_kept_but_does_not_hide_the_error():
    samples = [layer()]
    found = calibrate(samples, max_l1=0.05, config=replace(MEAN, min_tokens=4096))
    assert found == replace(calibrate(samples, max_l1=0.05, config=MEAN), min_tokens=4096)


def test_the_check_with_attn_corrects_a_search_that_was_wrong():
    samples = [layer()]
    honest = sampling.Sample.errors_over

    def misleading(*arguments):
        return honest(*arguments) * torch.tensor([1, 1, 0, 0.8])

    with mock.patch.object(sampling.Sample, "errors_over", misleading):
        found = calibrate(samples, max_l1=0.05, config=MEAN)
    assert worst_errors(samples, found).max() <= 0.05
    assert found.cdf[:2] == calibrate(samples, max_l1=0.05, config=MEAN).cdf[:2]
    assert found.cdf[2] == 1 and found.cdf[3] < 1


def test_the_search_returns_only_rungs_that_passed_however_the_error_jumps():
    ladder, heads = search._LADDERS["topk"], torch.arange(64)
    errors = torch.rand(len(ladder), 64, generator=torch.Generator().manual_seed(0))
    errors[-1] = 0

    def measure(values):
        return errors[[ladder.index(value) for value in values], heads]

    rungs = search._bisect("topk", measure, torch.full((64,), 0.5))
    assert (errors[rungs, heads] <= 0.5).all() and rungs.median() < 400


def test_blocks_are_scored_once_a_sample_and_tensors_may_need_gradients():
    samples = [[x.clone().requires_grad_() for x in layer(320, seed)] for seed in (0, 1)]
    with mock.patch.object(sampling, "block_stats", wraps=sampling.block_stats) as scoring:
        calibrate(samples, max_l1=0.05, config=PROBE)
    assert scoring.call_count == 2


Q, K, V = SAMPLE = layer(64)


@pytest.mark.parametrize(
    ("samples", "arguments", "message"),
    [
        ([], {}, "samples is empty"),
        (None, {}, "samples is a NoneType"),
        (SAMPLE, {}, r"samples\[0\] is a Tensor.*\[\(q, k, v\)"),
        ([(Q, K, None)], {}, r"\(Tensor, Tensor, NoneType\)"),
        ([SAMPLE, (Q[:, :2], K, V)], {}, r"samples\[1\] has 2 query heads"),
        ([SAMPLE, (Q, K.half(), V)], {}, r"samples\[1\]: k has dtype"),
        ([(Q[:, :, :0], K, V)], {}, "neither may be empty"),
        ([(Q, K, V * math.nan)], {}, "NaN"),
        ([SAMPLE], {"max_l1": 0}, "max_l1=0 must"),
        ([SAMPLE], {"max_l1": math.nan}, "max_l1=nan must"),
        ([SAMPLE], {"max_l1": "5%"}, "must be a number"),
        ([SAMPLE], {"config": {}}, "must be a SpargeConfig"),
        ([SAMPLE], {"topk": 0.5}, r"SpargeConfig\(topk=1\)"),
        ([SAMPLE], {"dropout_p": 0.1}, "does not take dropout_p="),
        ([SAMPLE], {"attn_mask": torch.zeros(64, 64)}, "only key padding"),
    ],
)
def test_bad_arguments_are_named(samples, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        calibrate(samples, **{"max_l1": 0.05, **arguments})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("extra", [{}, {"pv_skip": "warp", "quant": "int8"}], ids=["plain", "int8"])
def test_the_budget_holds_on_a_gpu(dtype, extra):
    samples = [layer(n, n, heads=(8, 2), dim=128, dtype=dtype, device="cuda") for n in (4096, 3001)]
    config = SpargeConfig(predictor="probe", fill=True, **extra)
    found = calibrate(samples, max_l1=0.06, config=config, is_causal=True)
    assert 0.05 < worst_errors(samples, found, is_causal=True).max() <= 0.06
    assert predict(*samples[0][:2], config=found, is_causal=True).density < 0.95
