"""`calibrate`'s limit on single rows."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from support import key_padding, random_qkv

from sparge_rocm import SpargeConfig, attn, calibrate
from sparge_rocm._calibration import sample
from sparge_rocm._calibration.budget import row_quantiles
from sparge_rocm.integrations import redirect_sdpa

SETTINGS = {"predictor": "mean", "fill": False, "block_m": 64, "block_n": 64}
CONFIG = SpargeConfig(**SETTINGS)
Q, K, V = random_qkv(640, heads=(2, 2), dim=32, dtype=torch.float32)
Q = 3 * Q


def quantile_of(config, quantile):
    dense = (Q.double() @ K.double().mT / math.sqrt(32)).softmax(3) @ V.double()
    errors = (attn(Q, K, V, config=config) - dense).abs().sum(3) / dense.abs().sum(3)
    return np.quantile(errors[0].numpy(), quantile, axis=1, method="higher")


@pytest.mark.parametrize(
    ("quantile", "limit", "pv_skip"), [(0.9, 0.2, "none"), (0.99, 0.2, "warp"), (1, 1.5, "none")]
)
def test_each_head_meets_the_limit_that_its_mean_alone_would_miss(quantile, limit, pv_skip):
    config = SpargeConfig(**SETTINGS, pv_skip=pv_skip)
    loose = calibrate([(Q, K, V)], max_l1=0.3, config=config)
    rows = {"max_row_l1": limit, "row_quantile": quantile}
    found = calibrate([(Q, K, V)], max_l1=0.3, config=config, **rows)
    assert quantile_of(found, quantile).max() <= limit < quantile_of(loose, quantile).min()
    assert max(found.cdf) < 1


def test_a_limit_that_no_row_reaches_changes_nothing():
    found = calibrate([(Q, K, V)], max_l1=0.05, max_row_l1=99, config=CONFIG)
    assert found == calibrate([(Q, K, V)], max_l1=0.05, config=CONFIG)


def test_the_check_with_attn_covers_the_rows():
    honest = sample.Sample.errors_over
    with mock.patch.object(
        sample.Sample, "errors_over", lambda *x: honest(*x) * torch.tensor([[1], [0.5]])
    ):
        found = calibrate([(Q, K, V)], max_l1=0.3, max_row_l1=0.2, config=CONFIG)
    assert quantile_of(found, 0.99).max() <= 0.2


def test_an_integration_passes_the_limit_on():
    with redirect_sdpa(config=SpargeConfig(**SETTINGS, min_tokens=0), record=True) as layers:
        torch.nn.functional.scaled_dot_product_attention(Q, K, V)
    budget = {"max_l1": 0.3, "max_row_l1": 0.2, "row_quantile": 0.9}
    (found,) = layers.calibrate(**budget).values()
    assert found.cdf == calibrate([(Q, K, V)], config=CONFIG, **budget).cdf


def test_empty_rows_do_not_dilute_a_quantile_and_nan_counts_as_the_worst():
    dense = torch.zeros(1, 3, 100, 2)
    dense[:, :2, :5] = 1
    out = dense * (1 + torch.arange(100.0)[:, None] / 4)
    out[0, 1, 0] = math.nan
    assert row_quantiles(out, dense, [0.5, 1]).tolist() == [[0.5, 0.75, 0], [1, math.inf, 0]]


def test_keys_that_no_query_sees_change_no_threshold():
    def found(junk):
        k, v = (x.where(key_padding(K, (0, 500)).mT, junk) for x in (K, V))
        return calibrate([(Q[:, :, :500], k, v)], max_l1=0.1, config=CONFIG, is_causal=True)

    assert found(math.nan) == found(0.0) and max(found(0.0).cdf) < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_row_l1": 0}, "max_row_l1=0 must be finite and above 0"),
        ({"max_row_l1": 0.1, "row_quantile": 99}, "row_quantile=99 must lie between 0 and 1"),
        ({"row_quantile": 0.9}, "without max_row_l1"),
        ({"max_row_l1": 1e-4, "config": SpargeConfig(quant="int8")}, "max_row_l1=0.0001 cannot"),
    ],
)
def test_a_bad_limit_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        calibrate([(Q, K, V)], max_l1=0.3, **arguments)
