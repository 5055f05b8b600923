import pytest
import torch
from support import key_padding, random_qkv

from sparge_rocm import attn, merge_attn

Q, K, V = random_qkv(70, 200, batch=2, heads=(3, 1), dim=16, dtype=torch.float32)
MASK = key_padding(K, (0, 90), (0, 0))  # the last part is empty, and so is all of item 1
FORMS = {
    "bhsd": lambda out, lse: (out, lse),
    "bshd": lambda out, lse: (out.transpose(1, 2), lse),
    "packed": lambda out, lse: (out[0].transpose(0, 1), lse[0].T),
}


def over(keys):
    return attn(Q, K[:, :, keys], V[:, :, keys], MASK[..., keys], topk=1, return_lse=True)


def parts(form="bhsd"):
    results = [FORMS[form](*over(keys)) for keys in (slice(30), slice(30, 120), slice(120, None))]
    return [list(column) for column in zip(*results, strict=True)]


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_merged_parts_equal_one_call(form, stacked):
    arguments = [torch.stack(x) if stacked else x for x in parts(form)]
    merged = merge_attn(*arguments, layout="bshd" if form == "bshd" else "bhsd")
    torch.testing.assert_close(merged, FORMS[form](*over(slice(None))))
    assert merged[0].is_contiguous()


@pytest.mark.parametrize("mark", [-torch.inf, torch.inf])
def test_the_output_of_an_empty_part_is_never_read(mark):
    outs, lses = parts()
    expected = merge_attn(outs, lses)
    outs = [
        x.masked_fill(lse.isinf()[..., None], torch.nan) for x, lse in zip(outs, lses, strict=True)
    ]
    merged = merge_attn(outs, [lse.nan_to_num(neginf=mark) for lse in lses])
    torch.testing.assert_close(merged, expected, atol=0, rtol=0)


def test_half_precision_is_summed_in_fp32_and_huge_lses_do_not_overflow():
    outs = [torch.full((1, 1, 4), 6e4, dtype=torch.float16)] * 300
    out, lse = merge_attn(outs, [torch.full((1, 1), 1e30)] * 300)
    assert torch.equal(out, outs[0])
    assert torch.equal(lse, torch.full((1, 1), 1e30))


def test_gradients_are_right_and_zero_for_empty_parts():
    generator = torch.Generator().manual_seed(0)
    outs, lses = (
        torch.randn(3, 3, 2, *last, dtype=torch.float64, generator=generator) for last in ([4], [])
    )
    lses[0, 0] = lses[:, 1] = -torch.inf
    inputs = outs.requires_grad_(), lses.requires_grad_()

    def finite(outs, lses):
        out, lse = merge_attn(outs, lses)
        return out, lse.exp()

    assert torch.autograd.gradcheck(finite, inputs)
    merged = merge_attn(*inputs)
    for gradient in torch.autograd.grad(merged, inputs, [torch.ones_like(x) for x in merged]):
        assert not gradient[lses.isinf()].any()


def test_it_compiles_whole():
    compiled = torch.compile(merge_attn, backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*parts()), merge_attn(*parts()))


OUT, LSE = over(slice(None))


@pytest.mark.parametrize(
    ("outs", "lses", "layout", "error", "words"),
    [
        ([], [], "bhsd", ValueError, "outs is empty"),
        (None, [LSE], "bhsd", TypeError, "outs is a NoneType"),
        ([OUT, None], [LSE] * 2, "bhsd", TypeError, r"outs\[1\] must be"),
        ([OUT] * 2, [LSE], "bhsd", ValueError, "2 parts but lses has 1"),
        ([OUT, OUT.half()], [LSE] * 2, "bhsd", TypeError, r"outs\[1\] has dtype"),
        ([OUT] * 2, [LSE, LSE[:1]], "bhsd", ValueError, r"lses\[1\] is \(1, 3, 70\)"),
        ([OUT], [LSE.half()], "bhsd", TypeError, "lses has dtype"),
        ([OUT.int()], [LSE], "bhsd", TypeError, "outs has dtype"),
        ([OUT[0, 0]], [LSE[0, 0]], "bhsd", ValueError, "4 dimensions"),
        ([OUT], [LSE], "bshd", ValueError, r"\(2, 70, 3\).*layout='bshd'"),
        ([OUT], [LSE], "thd", ValueError, "layout='thd'"),
    ],
)
def test_refusals(outs, lses, layout, error, words):
    with pytest.raises(error, match=words):
        merge_attn(outs, lses, layout=layout)
