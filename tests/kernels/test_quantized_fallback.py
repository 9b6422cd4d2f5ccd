"""Quantized decoding with our kernels masked, against the dequantized weights."""

import pytest
import torch
from helpers import DEVICE, assert_near, random_ids, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from modeling_gpt2b import GPT2BQuantizationConfig, backends, ops, quantization_fallback, quantization_layers
from modeling_gpt2b.kernel_inputs import Projection
from modeling_gpt2b.quantization_formats import BITS, dequantize_weight, quantize_weight

IDS = random_ids(1, 5).to(DEVICE)


@pytest.fixture
def load(monkeypatch, tmp_path):
    for name in ("cpu_project", "gpu_project"):
        monkeypatch.setattr(ops, name, None)
    for name in ("cpu_attend", "gpu_store_and_attend"):
        monkeypatch.setattr(backends, name, None)

    def quantized(format, seed=0):
        tiny_model(seed=seed).save_pretrained(tmp_path)
        config = GPT2BQuantizationConfig(format)
        return AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=DEVICE)

    return quantized


def assert_decodes_as(model, dense):
    output = model.generate(IDS, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    expected = dense(output.sequences).logits[:, 4:-1].detach().cpu()
    assert_near(torch.stack(output.logits, dim=1), expected, torch.bfloat16)


@given(st.sampled_from([*BITS, "fp8"]), st.sampled_from([1, 17, 128, 1100]), st.integers(1, 300), st.integers(1, 5))
def test_pytorchs_int4_matmul_takes_every_format_and_shape(format, outputs, width, rows):
    torch.manual_seed(width)
    x, (codes, scales) = torch.randn(rows, width).bfloat16(), quantize_weight(torch.randn(outputs, width), format)
    weight = dequantize_weight(Projection(codes, None, scales, format, outputs), width, torch.float32)
    multiply = quantization_fallback.as_int4(
        Projection(codes.to(DEVICE), None, scales.to(DEVICE), format, outputs), width
    )
    error = multiply(x.to(DEVICE)).cpu() - x.float() @ weight.T
    assert (error.abs() <= 0.02 * x.float().norm(dim=1, keepdim=True) * weight.norm(dim=1)).all()
    assert error.norm() <= 0.02 * (x.float().norm() * weight.norm() / width**0.5)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("machine", ["int4 matmul", "Windows", "little memory"])
def test_no_token_dequantizes_the_weights_unless_memory_is_short(load, monkeypatch, format, machine):
    model, dense, dequantized = load(format), load(format).dequantize(), []
    if machine == "Windows":
        monkeypatch.setattr(quantization_fallback, "_has_int4_matmul", lambda device: False)
    monkeypatch.setattr(quantization_fallback, "_has_room", lambda *_: machine != "little memory")
    product = quantization_layers._Product.apply
    monkeypatch.setattr(quantization_layers._Product, "apply", lambda *args: dequantized.append(1) or product(*args))
    assert_decodes_as(model, dense)
    assert bool(dequantized) == (machine == "little memory")


@pytest.mark.parametrize("assign", [False, True])
def test_the_copy_follows_new_weights(load, assign):
    model = load("int4")
    assert_decodes_as(model, load("int4").dequantize())
    model.load_state_dict(load("int4", seed=1).state_dict(), assign=assign)
    assert_decodes_as(model, load("int4", seed=1).dequantize())
    assert model.lm_head in quantization_layers._repacked
    assert model.cpu().lm_head not in quantization_layers._repacked
