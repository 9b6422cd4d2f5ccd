"""Each Triton kernel against PyTorch in float32: on the GPU if there is one, else in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_near

from modeling_gpt2b import kernel_checks
from modeling_gpt2b.cache import RingCache
from modeling_gpt2b.kernel_inputs import Norm, Projection
from modeling_gpt2b.positions import Rotation
from modeling_gpt2b.quantization_formats import dequantize_weight, quantize_weight

pytest.importorskip("triton")
from modeling_gpt2b.gpu_linear import project
from modeling_gpt2b.gpu_loss import cross_entropy_in_place
from modeling_gpt2b.gpu_ring_attention import store_and_attend
from modeling_gpt2b.gpu_runtime import cache_folder

# The interpreter has no bfloat16 arithmetic.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
dtypes = pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
ACTIVATIONS = {"gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "relu": F.relu, "silu": F.silu}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def check_projection(dtype, format, rows, width, sizes, norm=None, activation=None, residual=False, bias=True):
    def draw(*shape):
        return torch.randn(shape).to(dtype).float()

    def place(tensor):
        return None if tensor is None else tensor.to(DEVICE, dtype)

    x, gain, shift, added = draw(rows, 1, width) + 1, draw(width), draw(width), draw(rows, 1, sizes[0])
    x = x.to(dtype).float()
    normed = {None: x, "layer": F.layer_norm(x, (width,), gain, shift), "rms": F.rms_norm(x, (width,), gain, 1e-5)}
    expected, projections = [], []
    for size in sizes:
        weight, offsets = draw(size, width) / 16, draw(size) if bias else None
        if format == "dense":
            projections.append(Projection(place(weight), place(offsets)))
        else:
            codes, scales = quantize_weight(weight, format)
            weight = dequantize_weight(Projection(codes, None, scales, format, size), width, torch.float32)
            projections.append(Projection(codes.to(DEVICE), place(offsets), scales.to(DEVICE), format, size))
        expected.append(F.linear(normed[norm], weight, offsets))
    if activation:
        expected = [ACTIVATIONS[activation](expected[0]) * (expected[1] if len(sizes) == 2 else 1)]
    plain_norm = norm and Norm(place(gain), place(shift) if norm == "layer" else None, 1e-5, norm == "layer")
    actual = project(place(x), projections, plain_norm, activation, place(added) if residual else None)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs + added if residual else theirs, dtype)


@dtypes
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "case",
    [
        {"width": 96, "sizes": [40, 12, 12], "norm": "layer"},
        {"width": 600, "sizes": [21], "residual": True},
        {"width": 70, "sizes": [20, 20], "norm": "rms", "activation": "silu", "bias": False},
        {"width": 64, "sizes": [20, 20]},
        *({"width": 64, "sizes": [16], "activation": name} for name in ("gelu", "gelu_tanh", "relu")),
    ],
    ids=str,
)
def test_dense_projection(dtype, rows, case):
    check_projection(dtype, "dense", rows, **case)


@dtypes
@pytest.mark.parametrize("format", ["int8", "int6", "int4", "fp8"])
@pytest.mark.parametrize("rows", [1, 70])
def test_quantized_projection(dtype, format, rows):
    check_projection(dtype, format, rows, 600, [37, 16, 16], norm="layer")
    check_projection(dtype, format, rows, 70, [20, 20], activation="silu")


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["dense", "int8", "int4", "fp8"])
@pytest.mark.parametrize("rows", [1, 32])
def test_projection_at_the_2b_shape(format, rows):
    check_projection(HALF, format, rows, 2560, [2560] * 3, norm="layer")
    check_projection(HALF, format, rows, 10240, [2560], residual=True)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize(("vocab", "width"), [(97, 128), (50257, 50304)])
def test_cross_entropy_and_its_gradient(dtype, vocab, width):
    logits, targets = (torch.randn(4, width) * 4).to(dtype), torch.tensor([0, -100, vocab - 1, 5])
    leaf = logits.float().clone().requires_grad_()
    expected = F.cross_entropy(leaf[:, :vocab], targets, reduction="sum")
    expected.backward()
    logits = logits.to(DEVICE)
    assert_near(cross_entropy_in_place(logits, targets.to(DEVICE), vocab, 8.0), expected.detach())
    assert_near(logits, leaf.grad * 8, dtype)


@dtypes
@pytest.mark.parametrize(
    ("batch", "heads", "groups", "head_dim", "size", "past", "rotated", "masked"),
    [
        (1, 2, 2, 16, 8, 0, 0, False),
        (2, 4, 2, 24, 700, 650, 6, True),
        (1, 2, 1, 16, 5, 13, 8, False),
        pytest.param(1, 20, 20, 128, 2048, 2047, 0, False, marks=pytest.mark.gpu),
        pytest.param(32, 20, 5, 128, 512, 300, 64, True, marks=pytest.mark.gpu),
    ],
)
def test_attention_over_the_ring(dtype, batch, heads, groups, head_dim, size, past, rotated, masked):
    query, key, value = (torch.randn(batch, count, 1, head_dim).to(dtype) for count in (heads, groups, groups))
    keys, values = torch.randn(2, batch, groups, size, head_dim).to(dtype)
    angles = torch.randn(batch, 1, 1, rotated)
    rotation, held = Rotation(angles.cos(), angles.sin()), min(past + 1, size)
    added = torch.randn(batch, heads, 1, size) * masked
    added[..., : past // 2 * masked] = torch.finfo(torch.float32).min
    cache = RingCache([size], size, key.to(DEVICE))
    cache.slot.fill_(past)
    ring = cache.layers[0]
    ring.keys.copy_(keys), ring.values.copy_(values)
    ring.keys[:, :, past:], ring.values[:, :, past:] = torch.nan, torch.nan

    keys[:, :, past % size], values[:, :, past % size] = rotation.apply(key)[:, :, 0], value[:, :, 0]
    tensors = (part.float() for part in (rotation.apply(query), keys[:, :, :held], values[:, :, :held]))
    expected = F.scaled_dot_product_attention(*tensors, added[..., :held], scale=0.3, enable_gqa=True).transpose(1, 2)
    rotation = Rotation(*(part.to(DEVICE) for part in rotation)) if rotated else None
    for _ in range(2):  # the second call needs the counters that the first one reset
        inputs = (part.to(DEVICE) for part in (query, key, value))
        actual = store_and_attend(cache, 0, *inputs, added.to(DEVICE) if masked else None, rotation, 0.3)
        assert_near(actual, expected, dtype)
    assert_near(ring.keys[:, :, :held], keys[:, :, :held].float(), dtype)


@dtypes
def test_the_self_checks_accept_these_kernels(dtype):
    """A check that asked for something else would turn them off on every GPU."""
    device = torch.device(DEVICE)
    for variant in (("dense", 1, True, "gelu"), ("dense", 2, False), ("int4", 2)):
        kernel_checks.inference_matmul.check(device, project, dtype, *variant)
    kernel_checks.decoding_attention.check(device, store_and_attend, dtype, 16)
    kernel_checks.cross_entropy_kernel.check(device, cross_entropy_in_place, dtype)
    assert cache_folder().is_absolute()


@pytest.mark.parametrize("capability", [pytest.param(86, marks=pytest.mark.slow), 90])
def test_the_kernels_compile_for_a_gpu(capability):
    """The interpreter accepts much that the compiler does not."""
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    *overlapping, loss = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    assert len(overlapping) >= 12 and {kernel["waits"] for kernel in overlapping} == {capability >= 90}
    assert max(kernel["shared"] for kernel in (*overlapping, loss)) <= 99 * 1024  # what the smallest such GPU has
