"""Holds the activations that the backward pass needs as 8-bit integers, with one scale for every 32 of them."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..gpu_support import can_compile
from ..self_check import SelfCheck, assert_near, sample
from .optimizers import compiled

try:
    from .cpu_kernels import compress_groups, expand_groups
except ImportError:
    compress_groups = expand_groups = None  # type: ignore[assignment]

GROUP = 32
LEVELS = 126  # one short of int8's range, since a scale may round down


class Compressed(NamedTuple):
    codes: Tensor
    scales: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


@contextlib.contextmanager
def compressed_activations(decoder: nn.Module) -> Iterator[None]:
    """Applies while `decoder` runs, so not to the loss, which saves finished gradients."""
    packer, stack = _Packer(decoder), contextlib.ExitStack()
    hooks = torch.autograd.graph.saved_tensors_hooks(packer.pack, unpack)
    with (
        decoder.register_forward_pre_hook(lambda *_: stack.enter_context(hooks)),
        decoder.register_forward_hook(lambda *_: stack.close(), always_call=True),
    ):
        yield


class _Packer:
    def __init__(self, decoder: nn.Module) -> None:
        # A weight's low-precision copy is not an nn.Parameter, so weights are known by their shapes.
        self.weight_shapes = {tuple(sorted(weight.shape)) for weight in decoder.layers.parameters()}  # type: ignore[union-attr]
        # Several operations save the same tensor. A weak key lets that tensor go.
        self.done: weakref.WeakKeyDictionary[Any, dict[Any, tuple[Tensor, Tensor]]] = weakref.WeakKeyDictionary()

    def is_activation(self, tensor: Tensor) -> bool:
        if type(tensor) is not Tensor or not tensor.is_floating_point() or tensor.ndim < 2 or tensor.numel() % GROUP:
            return False
        is_statistic = not tensor.requires_grad and tensor.element_size() > 2  # such as a norm's mean
        is_mask = tensor.ndim == 4 and tensor.shape[2] == tensor.shape[3]
        owner = tensor if tensor._base is None else tensor._base
        is_weight = isinstance(owner, nn.Parameter) or tuple(sorted(owner.shape)) in self.weight_shapes
        return tensor.element_size() in (2, 4) and tensor.shape[-1] != 1 and not (is_statistic or is_mask or is_weight)

    def pack(self, tensor: Tensor) -> Tensor | Compressed:
        if not self.is_activation(tensor):
            return tensor.detach()  # a saved output would otherwise keep its own graph alive
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        stored = tensor.detach()
        if not stored.permute(order).is_contiguous():
            stored = stored.contiguous()
        done = self.done.setdefault(stored.untyped_storage(), {})
        key = stored.storage_offset(), stored.numel(), stored._version
        if key not in done:
            done[key] = compress(stored.as_strided((stored.numel() // GROUP, GROUP), (GROUP, 1)))
        return Compressed(*done[key], stored.shape, stored.stride(), stored.dtype)


def unpack(saved: Tensor | Compressed) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return expand(saved.codes, saved.scales, saved.dtype).as_strided(saved.shape, saved.strides)


def compress(groups: Tensor) -> tuple[Tensor, Tensor]:
    if not _has_kernels(groups.device, groups.dtype):
        return (compiled(compress_reference) if can_compile(groups.device) else compress_reference)(groups)
    codes, scales = torch.empty_like(groups, dtype=torch.int8), groups.new_empty(len(groups), 1, dtype=torch.bfloat16)
    compress_groups(groups, codes, scales, len(groups), GROUP, 1 / LEVELS)
    return codes, scales


def expand(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if not _has_kernels(codes.device, dtype):
        return (compiled(expand_reference) if can_compile(codes.device) else expand_reference)(codes, scales, dtype)
    values = torch.empty_like(codes, dtype=dtype)
    expand_groups(codes, scales, values, len(codes), GROUP)
    return values


def _has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and compress_groups is not None and _activation_compression.passes(device, dtype)


@SelfCheck
def _activation_compression(device: torch.device, dtype: torch.dtype) -> None:
    groups = sample(device, dtype, 9, GROUP)
    assert_near(expand(*compress(groups), dtype), expand_reference(*compress_reference(groups), dtype), torch.int8)


def compress_reference(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.float().abs().amax(dim=1, keepdim=True).clamp(min=1e-30) * (1 / LEVELS)).bfloat16()
    return (groups.float() * scales.float().reciprocal()).round().to(torch.int8), scales


def expand_reference(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes * scales.float()).to(dtype)
