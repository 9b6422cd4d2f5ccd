"""On CUDA, training compiles one block and reuses it for every layer, which takes seconds and not minutes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .gpu_support import compiled, has_triton
from .ops import compute_dtype, has_grouped_product, is_ordinary, is_unhooked

# Below this many activations a step is too short to win back the time to compile.
SMALLEST_COMPILED = 2**19


def compiled_for_training(transform: Callable[..., Tensor], block: Any, hidden: Tensor) -> Callable[..., Tensor]:
    """`transform`, compiled if that pays and is safe. Compiled code would not notice a hook that is added later."""
    if not is_ordinary(hidden) or hidden.numel() < SMALLEST_COMPILED or not has_triton(hidden.device):
        return transform
    if getattr(block, "_is_replica", False) or not all(is_unhooked(part) for part in list(block.modules())[1:]):
        return transform
    experts = getattr(block.mlp, "experts", None)
    if experts is not None and not has_grouped_product(experts.down_proj, compute_dtype(hidden)):
        return transform
    return compiled(transform)
