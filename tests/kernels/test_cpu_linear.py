"""The CPU's fused linear layers against the formulas, in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from modeling_gpt2b import cpu_linear
from modeling_gpt2b.cpu_linear import normalize, project
from modeling_gpt2b.kernel_inputs import Norm, Projection
from modeling_gpt2b.quantization_formats import BITS, dequantize_weight, quantize_weight

ACTIVATIONS = {"gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "relu": F.relu, "silu": F.silu}
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def layer(outputs, width, dtype, format, bias=True):
    weight = (torch.randn(outputs, width) / width**0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype) if bias else None
    if format == "dense":
        return Projection(weight, bias)
    weight, scales = quantize_weight(weight, format)
    return Projection(weight, bias, scales, format, outputs)


def reference(x, projections, norm, activation, residual):
    x = x.double()
    if norm:
        x = x - x.mean(-1, keepdim=True) if norm.centered else x
        x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
        x = x if norm.bias is None else x + norm.bias
    outputs = []
    for p in projections:
        weight = p.weight.double() if p.format == "dense" else dequantize_weight(p, x.shape[-1], torch.float64)
        outputs.append(x @ weight.T + (0 if p.bias is None else p.bias))
    if activation:
        outputs = [ACTIVATIONS[activation](outputs[0]) * (outputs[1] if outputs[1:] else 1)]
    return outputs if residual is None else [outputs[0] + residual]


@pytest.mark.parametrize(
    ("dtype", "format"),
    [(dtype, "dense") for dtype in TOLERANCES]
    + [(torch.float32, "int8"), (torch.float32, "int6"), (torch.bfloat16, "int4"), (torch.bfloat16, "fp8")],
    ids=str,
)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    rows=st.sampled_from([1, 2, 3, 7, 8, 9, 16, 17, 101]),
    width=st.integers(3, 150),
    outputs=st.integers(1, 230),
    count=st.integers(1, 2),
    centered=st.sampled_from([None, False, True]),
    activation=st.sampled_from([None, *ACTIVATIONS]),
    extras=st.booleans(),
)
def test_project_equals_the_formula(dtype, format, rows, width, outputs, count, centered, activation, extras):
    torch.manual_seed(rows * width)
    x = (torch.randn(width, rows) + 0.5).to(dtype).T
    x = x[None] if outputs % 2 else x
    projections = [layer(outputs, width, dtype, format, extras) for _ in range(count)]
    gain, shift = torch.randn(2, width).to(dtype)
    norm = None if centered is None else Norm(gain, shift if extras else None, 1e-5, centered)
    residual = torch.randn(*x.shape[:-1], outputs).to(dtype) if extras and (activation or count == 1) else None
    arguments = (x, projections, norm, activation, residual)
    for actual, expected in zip(project(*arguments), reference(*arguments), strict=True):
        assert actual.dtype == dtype
        tolerance = max(TOLERANCES[dtype], 4e-2 if format in BITS else 0) * max(1, expected.abs().max().item())
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("format", BITS)
@pytest.mark.parametrize("rows", [1, 8, 70])
def test_integer_products_are_exact_on_inputs_that_int8_holds(format, rows):
    torch.manual_seed(0)
    x = torch.randint(-127, 128, (rows, 96)).float()
    x[:, ::32], x[0] = -127, 127
    projection = layer(50, 96, torch.float32, format)
    projection.weight[0] = -1  # The largest codes against the largest inputs: nothing may saturate.
    expected = reference(x, [projection], None, None, None)[0].float()
    torch.testing.assert_close(project(x, [projection])[0], expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("library", [False, True])
def test_many_long_rows_by_either_route(dtype, library, monkeypatch):
    monkeypatch.setitem(cpu_linear._LIBRARY_DTYPES, dtype, library)
    torch.manual_seed(0)
    x, residual = torch.randn(40, 2700).to(dtype), torch.randn(40, 70).to(dtype)
    arguments = (x, [layer(70, 2700, dtype, "dense")], None, "relu", residual)
    tolerance = 2 * TOLERANCES[dtype]
    torch.testing.assert_close(
        project(*arguments)[0].double(), reference(*arguments)[0], rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_far_from_zero(activation):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e6, -200, 0, 200, 1e6, torch.nan])])
    (actual,) = project(torch.ones(1, 1), [Projection(x[:, None], None)], None, activation)
    torch.testing.assert_close(actual[0], ACTIVATIONS[activation](x), rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("format", ["dense", "int8"])
def test_nan_stays_in_its_row(format):
    x = torch.randn(3, 40)
    x[1, 0] = torch.nan
    (out,) = project(x, [layer(20, 40, torch.float32, format)])
    assert out[1].isnan().all() and out[::2].isfinite().all()


def test_normalize_keeps_its_precision_around_a_large_mean():
    x, weight = torch.randn(5, 70) + 1000, torch.randn(70)
    expected = F.layer_norm(x.double(), [70], weight.double()).float()
    torch.testing.assert_close(normalize(x, Norm(weight, None, 1e-5, True)), expected, rtol=0, atol=1e-3)


def test_what_would_be_read_out_of_bounds_is_declined():
    x, good = torch.randn(2, 64), layer(8, 64, torch.float32, "dense")
    assert project(x, [layer(8, 32, torch.float32, "dense")]) is None
    assert project(x, [layer(8, 32, torch.float32, "int8")]) is None
    assert project(x, [good._replace(bias=torch.ones(7))]) is None
    assert project(x, [good._replace(weight=torch.randn(64, 8).T)]) is None
    assert project(x, [good._replace(weight=good.weight.to("meta"))]) is None
    assert project(x, [good], Norm(torch.ones(8), None, 1e-5, True)) is None
    assert project(x, [good], residual=torch.ones(1, 8)) is None
    assert project(x.double(), [good]) is None
    assert project(x[:0], [good]) is None
