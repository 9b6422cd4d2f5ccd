"""On CUDA, training compiles one block and reuses it for every layer, which takes seconds and not minutes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .gpu_support import can_compile, compiled
from .kernel_checks import compiled_code
from .ops import compute_dtype, has_grouped_product, is_ordinary, is_unhooked

# Below this many activations a step is too short to win back the time to compile.
SMALLEST_COMPILED = 2**19


def compiled_for_training(transform: Callable[..., Tensor], block: Any, hidden: Tensor) -> Callable[..., Tensor]:
    """`transform`, compiled if that pays and is safe. Compiled code would not notice a hook that is added later."""
    if not is_ordinary(hidden) or hidden.numel() < SMALLEST_COMPILED or not can_compile(hidden.device):
        return transform
    if getattr(block, "_is_replica", False) or not all(is_unhooked(part) for part in list(block.modules())[1:]):
        return transform
    experts = getattr(block.mlp, "experts", None)
    if experts is not None and not has_grouped_product(experts.down_proj, compute_dtype(hidden)):
        return transform
    return _compiled_or_plain(transform, hidden.device)


def _compiled_or_plain(transform: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    def call(*args: Any, **kwargs: Any) -> Tensor:
        try:
            return compiled(transform)(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            output = transform(*args, **kwargs)  # If the input is at fault, this raises the plain error.
            compiled_code.step_aside(device, error)
            return output

    return call
