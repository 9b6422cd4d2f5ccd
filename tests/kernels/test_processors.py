"""Every family of CPU kernels on the processor at hand, which `make test-arm` emulates, and compiled for others."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch
from helpers import VARIANTS, assert_near, gradients, random_ids, tiny_model

from modeling_gpt2b import cpu_linear, kernel_checks
from modeling_gpt2b.cpu_vectors import ARM, FEATURES

CPU = torch.device("cpu")


def test_arm_features_are_those_that_the_system_reports():
    if not (ARM and sys.platform == "linux"):
        pytest.skip("needs Linux on Arm")
    hardware_capabilities, has_dot_product = 16, 1 << 20  # AT_HWCAP and HWCAP_ASIMDDP
    assert ("dotprod" in FEATURES) == bool(ctypes.CDLL(None).getauxval(hardware_capabilities) & has_dot_product)


@pytest.mark.parametrize(
    ("format", "rows"), [("int4", 1), ("int8", 1), ("int6", 2), ("int4", 8), ("fp8", 1), ("dense", 4), ("dense", 32)]
)
def test_each_format_has_a_right_matmul(format, rows):
    def project(*arguments):
        outputs = cpu_linear.project(*arguments)
        assert outputs is not None
        return outputs

    kernel_checks.inference_matmul.check(CPU, project, torch.bfloat16, format, rows, True, "gelu")


def test_a_model_decodes_and_trains_as_in_float64():
    def results(model):
        text = model.generate(ids[:1, :8], max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
        learned = gradients(model.train(), input_ids=ids, labels=ids).values()
        return torch.stack(text.logits), torch.cat([part.flatten() for part in learned])

    ids, options = random_ids(2, 80), VARIANTS["sliding"] | {"intermediate_size": 1024}
    for ours, exact in zip(results(tiny_model(**options)), results(tiny_model(**options).double()), strict=True):
        assert_near(ours, exact.float(), slack=3)
    assert all(getattr(kernel_checks, name).passed for name in ("decoding_attention", "masked_attention"))


@pytest.mark.skipif(ARM, reason="compiles for x86")
def test_the_matmuls_compile_for_a_cpu_that_need_not_be_here():
    """LLVM's releases declare these instructions with different types."""
    script = """
import torch
from modeling_gpt2b import cpu_linear, cpu_products, cpu_runtime
from modeling_gpt2b.kernel_inputs import Projection
from modeling_gpt2b.quantization_formats import quantize_weight

cpu_runtime.run = lambda *_: None
x = torch.ones(1, 64, dtype=torch.bfloat16)
codes, scales = quantize_weight(x, "int4")
cpu_linear.project(x, [Projection(codes, None, scales, "int4", 1), Projection(x, None)])
print(len(cpu_products.integer_product.variants), len(cpu_products.dense_product.variants))
"""
    features = "+avx,+avx2,+fma,+f16c,+evex512,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni,+avx512bf16"
    masks = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": features}
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | masks).split() == [b"1", b"1"]
