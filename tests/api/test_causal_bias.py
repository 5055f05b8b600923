"""torch's causal biases, which are tensors of meaningless shape and values, as `attn_mask`."""

import pytest
import torch
import torch.nn.functional as F
from support import random_qkv
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import sparge_rocm
from sparge_rocm import attn, compat, reference

EACH_BIAS = pytest.mark.parametrize(
    ("bias", "align"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)


def qkv(seq_q=300, seq_k=900):
    """With two heads, the biases' own shapes would broadcast."""
    return random_qkv(seq_q, seq_k, heads=(2, 2), dtype=torch.float32)


@EACH_BIAS
@pytest.mark.parametrize("seq_q", [1, 300, 900])
@pytest.mark.parametrize("rule", [{}, {"topk": 1.0, "backend": "torch"}], ids=["sdpa", "torch"])
def test_it_means_what_it_means_to_sdpa(bias, align, seq_q, rule):
    q, k, v = qkv(seq_q)
    visible = torch.ones(seq_q, 900, dtype=torch.bool).tril(
        0 if align == "top_left" else 900 - seq_q
    )
    expected = F.scaled_dot_product_attention(q, k, v, visible)
    torch.testing.assert_close(attn(q, k, v, bias(seq_q, 900), **rule), expected)


@EACH_BIAS
@pytest.mark.parametrize("autocast", [False, True])
def test_it_stays_sparse(bias, align, autocast):
    q, k, v = qkv(896)
    causal = {"is_causal": True, "align": align, "topk": 0.3}
    with torch.autocast("cpu", enabled=autocast):
        assert torch.equal(attn(q, k, v, bias(896, 900), topk=0.3), attn(q, k, v, **causal))
        pattern = sparge_rocm.predict(q, k, bias(896, 900), topk=0.3)
        assert torch.equal(pattern.to_mask(), sparge_rocm.predict(q, k, **causal).to_mask())
    assert pattern.density < 1


def test_compat_keeps_the_diagonal():
    q, k, v = qkv(900)
    attend = compat.spas_sage2_attn_meansim_topk_cuda
    out = attend(q, k, v, causal_upper_left(900, 900), topk=0.2)
    assert torch.equal(out, attend(q, k, v, is_causal=True, topk=0.2))


@EACH_BIAS
def test_it_compiles(bias, align):
    q, k, v = qkv()
    out = torch.compile(attn, backend="aot_eager")(q, k, v, bias(300, 900), topk=0.5)
    assert torch.equal(out, attn(q, k, v, is_causal=True, align=align, topk=0.5))


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ((300, 899), {}, "for 300 queries and 899 keys, but the call has 300 and 900"),
        ((300, 900), {"is_causal": True}, "also has is_causal=True"),
        ((300, 900), {"align": "bottom_right"}, "also has .* align='bottom_right'"),
    ],
)
def test_one_that_contradicts_the_call_is_refused(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        attn(*qkv(), causal_upper_left(*lengths), **options)


def test_the_reference_refuses_it():
    with pytest.raises(NotImplementedError, match="must be key padding"):
        reference.attn(*qkv(), causal_upper_left(300, 900))
