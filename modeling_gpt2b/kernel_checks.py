"""The small comparisons that each family of kernels must pass; see `self_check.py`. Callers hand in the kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import RingCache
from .kernel_inputs import ACTIVATIONS, Norm, Projection
from .layout import Tokens
from .masks import Mask, Pattern
from .positions import Rotation
from .quantization_formats import dequantize_weight, quantize_weight
from .self_check import SelfCheck, assert_near, assert_same_function, exact, sample

Kernel = Callable[..., Any]
_SCALE = 0.1  # of attention scores


@SelfCheck
def inference_matmul(
    device: torch.device,
    project: Kernel,
    dtype: torch.dtype,
    format: str,
    rows: int,
    centered: bool | None = None,
    activation: str | None = None,
) -> None:
    """Two layers behind a norm, or one with a residual sum where there is neither norm nor activation."""
    width, outputs, is_last = 584, 72, centered is None and activation is None
    x, residual = sample(device, dtype, rows, width) + 0.5, sample(device, dtype, rows, outputs)
    gain, shift = (sample(device, dtype, width, seed=seed) for seed in range(2))
    norm, inputs = None, exact(x)
    if centered:
        norm, inputs = Norm(gain, shift, 1e-5, True), F.layer_norm(inputs, (width,), exact(gain), exact(shift))
    elif centered is not None:
        norm, inputs = Norm(gain, None, 1e-5, False), F.rms_norm(inputs, (width,), exact(gain), 1e-5)
    projections, expected = [], []
    for seed in range(1 if is_last else 2):
        weight = sample(device, dtype, outputs, width, seed=seed) * width**-0.5
        projection = Projection(weight, bias := sample(device, dtype, outputs, seed=seed))
        if format != "dense":
            codes, scales = quantize_weight(weight, format)
            projection = Projection(codes, bias, scales, format, outputs)
            weight = dequantize_weight(projection, width, torch.float32)
        projections.append(projection)
        expected.append(F.linear(inputs, exact(weight), exact(bias)) + is_last * exact(residual))
    if activation is not None:
        expected = [ACTIVATIONS[activation](expected[0]) * expected[1]]
    if (actual := project(x, projections, norm, activation, residual if is_last else None)) is None:
        return  # It declines such inputs.
    rounding = dtype if format in ("dense", "fp8") else torch.int8  # the integer kernels may round their inputs
    assert_near(torch.cat(tuple(actual)), torch.cat(expected), rounding)


@SelfCheck
def weight_only_matmul(device: torch.device, repack: Kernel, format: str) -> None:
    x = sample(device, torch.bfloat16, 2, 200)
    codes, scales = quantize_weight(sample("cpu", torch.float32, 70, 200), format)
    weight = dequantize_weight(Projection(codes, None, scales, format, 70), 200, torch.float64)
    multiply = repack(Projection(codes.to(device), None, scales.to(device), format, 70), 200)
    assert_near(multiply(x), exact(x) @ weight.T, x.dtype)


@SelfCheck
def expert_matmul(device: torch.device, mix: Kernel, dtype: torch.dtype, activation: str) -> None:
    x, up, down = (sample(device, dtype, *shape) / 2 for shape in [(2, 40), (3, 48, 40), (3, 40, 24)])
    chosen, shares = torch.tensor([[2, 0], [1, 2]]), sample(device, torch.float32, 2, 2).softmax(dim=1)
    gate, value = torch.einsum("tkoi,ti->tko", exact(up)[chosen], exact(x)).chunk(2, dim=-1)
    expected = torch.einsum(
        "tkoi,tki,tk->to", exact(down)[chosen], ACTIVATIONS[activation](gate) * value, exact(shares)
    )
    assert_near(mix(x, chosen, shares, Projection(up, None), Projection(down, None), activation), expected, dtype)


@SelfCheck
def training_matmul(device: torch.device, linear: Any, dtype: torch.dtype, weight_dtype: torch.dtype) -> None:
    inputs = [sample(device, dtype, 37, 70), sample(device, weight_dtype, 41, 70), sample(device, weight_dtype, 41)]
    leaves = [tensor.requires_grad_() for tensor in inputs]
    rounding = min(dtype, weight_dtype, key=lambda each: each.itemsize)
    assert_same_function(lambda x, *layer: linear.apply(x, [len(x)], None, *layer)[0], F.linear, leaves, rounding)


@SelfCheck
def dropout_kernel(device: torch.device, dropout: Any, dtype: torch.dtype, output_dtype: torch.dtype) -> None:
    x = sample(device, dtype, 8192)
    kept = (output := dropout.apply(x, None, (1, 0.25, 1.0), output_dtype)) != 0
    assert_near(output, exact(x) * kept / 0.75, dtype)
    assert_near(kept.double().mean(), torch.tensor(0.75), torch.bfloat16)


def _attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, visible, scale=_SCALE, enable_gqa=True).transpose(1, 2)


@SelfCheck
def decoding_attention(device: torch.device, store_and_attend: Kernel, dtype: torch.dtype, head_dim: int) -> None:
    """One rotated token, with grouped queries, behind a partly filled cache."""
    query, key, value = (sample(device, dtype, 1, heads, 1, head_dim, seed=at) for at, heads in enumerate((4, 2, 2)))
    held, angles = 300, sample(device, torch.float32, 1, 1, 1, head_dim // 2)
    cache, rotation = RingCache([320], 320, key), Rotation(angles.cos(), angles.sin())
    cache.slot.fill_(held)
    ring, cached = cache.layers[0], []
    for seed, (buffer, new) in enumerate(((ring.keys, rotation.apply(key)), (ring.values, value))):
        buffer.copy_(sample(device, dtype, *buffer.shape, seed=seed))
        cached.append(exact(torch.cat((buffer[:, :, :held], new), dim=2)))
    expected = _attention(exact(rotation.apply(query)), cached[0], cached[1])
    assert_near(store_and_attend(cache, 0, query, key, value, None, rotation, _SCALE), expected, dtype)
    assert_near(ring.keys[:, :, held], cached[0][:, :, held], dtype)


@SelfCheck
def masked_attention(device: torch.device, attend: Kernel, dtype: torch.dtype, head_dim: int, trains: bool) -> None:
    """Two packed documents under a sliding window, with grouped queries."""
    positions = torch.cat((torch.arange(45), torch.arange(27)))[None]
    tokens = Tokens(positions, (positions == 0).cumsum(dim=1)).to(device)
    mask = Mask(Pattern("sliding_attention", size=30), tokens, tokens, aligned=True)
    states = [sample(device, dtype, 1, heads, 72, head_dim, seed=at) for at, heads in enumerate((4, 2, 2))]
    reference = functools.partial(_attention, visible=mask.visible().cpu())
    leaves = [tensor.requires_grad_(trains) for tensor in states]
    assert_same_function(lambda *states: attend(*states, mask, _SCALE, 0.0), reference, leaves, dtype)


@SelfCheck
def cross_entropy_kernel(device: torch.device, cross_entropy_in_place: Kernel, dtype: torch.dtype) -> None:
    logits, targets = sample(device, dtype, 4, 256) * 3, torch.tensor([0, -100, 200, 5])
    leaf = exact(logits).requires_grad_()
    (expected := F.cross_entropy(leaf[:, :201], targets, reduction="sum")).backward()
    assert_near(cross_entropy_in_place(logits, targets.to(device), 201, 1.0), expected, dtype)
    assert_near(logits, leaf.grad, dtype)  # type: ignore[arg-type]


@SelfCheck
def chunked_loss(device: torch.device, head_and_loss: Any, dtype: torch.dtype) -> None:
    targets = torch.arange(40) * 3

    def kernel(hidden: Tensor, weight: Tensor) -> Tensor:
        return head_and_loss.apply(hidden, weight, weight.detach(), targets.to(device))

    def reference(hidden: Tensor, weight: Tensor) -> Tensor:
        return F.cross_entropy(hidden @ weight.T, targets, reduction="sum")

    leaves = [(sample(device, dtype, rows, 48) / 2).requires_grad_() for rows in (40, 128)]
    # A GPU may have been told to multiply float32 in TF32.
    assert_same_function(kernel, reference, leaves, dtype if device.type == "cpu" else torch.bfloat16)


@SelfCheck
def cuda_graph(device: torch.device, capture: Kernel) -> None:
    x = sample(device, torch.float32, 64)
    replay = capture(lambda: x * 2, device)
    x.add_(1)
    assert_near(replay(), 2 * exact(x), x.dtype)


@SelfCheck
def compiled_code(device: torch.device) -> None:
    """`torch.compile`, which needs a working compiler and Python's headers."""

    def function(x: Tensor) -> Tensor:
        return F.gelu(F.layer_norm(x, x.shape[-1:])) + x

    leaves = [sample(device, torch.float32, 8, 64).requires_grad_()]
    assert_same_function(torch.compile(function), function, leaves, torch.float32)
