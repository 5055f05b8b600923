"""Which calls regroup, and how regrouping meets the rest of the API."""

import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import cells_of, clustered_qkv, key_padding, random_pattern, relative_l1
from torch.nn.attention.flex_attention import create_block_mask

from sparge_rocm import BlockPattern, SpargeConfig, attn, calibrate, predict, reference
from sparge_rocm.integrations import redirect_sdpa

EXACTLY = {"atol": 0, "rtol": 0}
CONFIG = SpargeConfig(regroup=True, topk=0.3)
SHORT = Q, K, V = clustered_qkv(600, batch=2, heads=(4, 2), dim=32, dtype=torch.float32)
LONG = clustered_qkv(6144, dim=32, dtype=torch.float32)


@pytest.mark.parametrize(
    ("tokens", "settings", "options", "regroups"),
    [
        (6144, {}, {}, True),
        (6144, {}, {"topk": 0.2}, True),
        (6143, {}, {}, False),
        (6144, {"fill": False}, {}, False),
        (6144, {"predictor": "mean"}, {}, False),
        (6144, {}, {"is_causal": True}, False),
        (6144, {}, {"window": (2000, 2000)}, False),
        (6144, {"quant": "int8"}, {"topk": 1}, False),
    ],
    ids=str,
)
def test_none_regroups_long_calls_that_probe_and_fill(tokens, settings, options, regroups):
    tensors, config = [x[:, :, :tokens] for x in LONG], SpargeConfig(**settings)
    expected = attn(*tensors, config=replace(config, regroup=regroups), **options)
    assert torch.equal(attn(*tensors, config=config, **options), expected)
    assert predict(*tensors[:2], config=config, **options).orders is None


def test_the_default_is_the_references_and_beats_token_order_on_clustered_tokens():
    dense, out = F.scaled_dot_product_attention(*LONG), attn(*LONG)
    pattern = predict(*LONG[:2], config=SpargeConfig(regroup=True))
    assert relative_l1(out, reference.attn(*LONG, chosen=pattern)[0]) < 1e-5
    error = relative_l1(out, dense)
    assert error == pytest.approx(relative_l1(reference.attn(*LONG)[0], dense), rel=0.2)
    in_order = attn(*LONG, config=SpargeConfig(regroup=False, topk=pattern.density))
    assert error < 0.2 * relative_l1(in_order, dense)


@pytest.mark.parametrize("given", [False, True])
def test_gradients_are_those_of_the_kept_cells(given):
    config, mask = replace(CONFIG, fill=False), key_padding(K, (0, 500), (70, 600))
    pattern = predict(Q, K, mask, config=config)
    rows, columns = (order.argsort() for order in pattern.orders)
    cells = cells_of(pattern, 600, 600).take_along_dim(rows[..., None], 2)
    cells = cells.take_along_dim(columns.repeat_interleave(2, 1)[:, :, None], 3)
    leaves = [x.detach().requires_grad_() for x in SHORT]
    options = {"pattern": pattern} if given else {"config": config}
    out = attn(*(x.transpose(1, 2) for x in leaves), mask, layout="bshd", **options).transpose(1, 2)
    expected = F.scaled_dot_product_attention(*leaves, cells & mask, enable_gqa=True)
    found, wanted = ([x, *torch.autograd.grad(x, leaves, Q)] for x in (out, expected))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_filled_pattern_has_no_backward_pass_whatever_the_configs_rule():
    q, config = Q.detach().requires_grad_(), SpargeConfig(topk=1)
    out = attn(q, K, V, pattern=random_pattern(Q, K), fill=True, config=config)
    with pytest.raises(NotImplementedError, match="fill=True"):
        out.sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_into_one_graph(dynamic):
    pattern = predict(Q, K, config=CONFIG)

    def function(q, k, v):
        return attn(q, k, v, config=CONFIG), attn(q, k, v, pattern=pattern, fill=True)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(compiled(*SHORT), function(*SHORT), **EXACTLY)
    default = torch.compile(attn, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert torch.equal(default(*LONG), attn(*LONG))


def test_a_pattern_keeps_its_orders_to_itself():
    pattern = predict(Q, K, config=CONFIG)
    expected = attn(*SHORT, pattern=pattern)
    pattern.orders[0].zero_()
    for copy in (pattern, pattern.to("cpu"), pickle.loads(pickle.dumps(pattern))):
        assert torch.equal(attn(*SHORT, pattern=copy), expected)


@pytest.mark.parametrize("shape", [(0, 4, 600), (2, 4, 0)])
def test_an_empty_call_has_an_empty_result(shape):
    q = torch.zeros(*shape, 32, requires_grad=True)
    k = K[: shape[0]]
    assert attn(q, k, k, config=replace(CONFIG, fill=False)).shape == q.shape
    assert predict(q, k, config=CONFIG).density == 0


def regrouped():
    return predict(Q, K, config=CONFIG)


def triangle():
    return BlockPattern.from_flex(
        create_block_mask(lambda b, h, r, c: c <= r, 1, 1, 600, 600, "cpu")
    )


PER_HEAD = SpargeConfig(pv_skip="warp", pv_threshold=[9, 8, 7, 6])
REFUSALS = {
    "regroup=True cannot go with is_causal": lambda: attn(*SHORT, is_causal=True, config=CONFIG),
    "regrouped pattern cannot go with": lambda: attn(*SHORT, window=(9, 9), pattern=regrouped()),
    "fidelity cannot go with": lambda: predict(Q, K, None, True, config=SpargeConfig(fidelity=0.5)),
    r"\(2, 4, 2\), but q and k have \(2, 4, 4\)": lambda: attn(Q, Q, Q, pattern=regrouped()),
    "pv_threshold has a value for each head": lambda: attn(
        *SHORT, key_padding(K, (0, 9)), pattern=regrouped(), config=PER_HEAD
    ),
    "predict it with regroup=False": lambda: regrouped().to_flex(),
    "hidden keys would come back": lambda: attn(*SHORT, pattern=triangle(), fill=True),
    "fill=True is for pattern=": lambda: attn(*SHORT, fill=True, config=SpargeConfig(fill=False)),
    "fill": lambda: attn(*SHORT, fill="yes"),
    "regroup": lambda: SpargeConfig(regroup="auto"),
    "two selection rules": lambda: SpargeConfig(cdf=0.9, fidelity=0.5),
    "fill=False; use topk or cdf": lambda: SpargeConfig(fidelity=0.5, fill=False),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_honoured_is_refused(message):
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        REFUSALS[message]()


@pytest.mark.parametrize(("settings", "rule"), [({}, "fidelity"), ({"cdf": 1}, "cdf")])
def test_calibrate_meets_its_budget_on_regrouped_blocks(settings, rule):
    tensors = clustered_qkv(2000, heads=(4, 2), dim=32, dtype=torch.float32)
    found = calibrate([tensors], max_l1=0.02, config=SpargeConfig(regroup=True, **settings))
    assert len(getattr(found, rule)) == 4 and found.regroup
    dense = F.scaled_dot_product_attention(*tensors, enable_gqa=True)
    errors = (attn(*tensors, config=found) - dense).abs().sum((0, 2, 3)) / dense.abs().sum(
        (0, 2, 3)
    )
    assert errors.min() > 0.015 and errors.max() <= 0.02
    assert predict(*tensors[:2], config=found).density < 0.7


def test_an_integration_reports_the_density_that_attn_used():
    with redirect_sdpa(report=True) as handle:
        out = F.scaled_dot_product_attention(*LONG)
    assert torch.equal(out, attn(*LONG))
    used = predict(*LONG[:2], config=SpargeConfig(regroup=True)).density
    assert list(handle.densities.values()) == [used] != [predict(*LONG[:2]).density]
