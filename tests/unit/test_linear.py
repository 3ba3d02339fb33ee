"""Every way of multiplying by a weight, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from explorer.model.kernels import linear, streaming

WIDTHS = st.sampled_from([1, 7, 16, 48, 50, 96, 320])


@pytest.mark.parametrize("rows", [(1,), (3, 7), (0,)])
def test_split_terms_keep_float32_precision(rows, monkeypatch):
    device, random = "cuda" if torch.cuda.is_available() else "cpu", torch.Generator().manual_seed(0)
    if device == "cpu":  # which has no `out_dtype`
        monkeypatch.setattr(torch, "mm", lambda left, right, out_dtype: left.to(out_dtype) @ right.to(out_dtype))
    weight, x = torch.randn(50, 320, generator=random).bfloat16(), torch.randn(*rows, 320, generator=random)
    actual = linear.multiply_split_terms(x.to(device), weight.to(device))
    torch.testing.assert_close(actual.cpu().double(), x.double() @ weight.double().T, atol=5e-5, rtol=0)


@pytest.mark.parametrize("streams", [True, False])
@given(
    rows=st.sampled_from([(1,), (2,), (5,), (3, 7), (128,), (129,), (0,)]),
    inputs=WIDTHS,
    outputs=WIDTHS,
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    by_input=st.booleans(),
)
def test_a_product_and_its_gradient_are_exact(streams, rows, inputs, outputs, dtype, by_input):
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(outputs, inputs, generator=random).to(dtype)
    weight = weight.t().contiguous().t() if by_input else weight
    bias, pull = torch.randn(2, outputs, generator=random)
    x = torch.randn(*rows, 2 * inputs, generator=random)[..., ::2].requires_grad_()
    expected = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "_CPU_BLOCK_SIZE", 2**12)
        if not streams:
            patch.setattr(streaming, "is_available", lambda: False)
        actual = linear.apply_linear(weight, bias, x)
        gradients = [torch.autograd.grad((y * pull).sum(), x)[0] for y in (actual, expected)]
    torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
