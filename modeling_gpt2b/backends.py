"""The attention back ends. Each takes [batch, heads, tokens, head_dim] and gives [batch, tokens, heads, head_dim]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .cache import RingCache
from .gpu_attention import FLASH, planned_attention
from .gpu_support import has_flash_kernel, has_triton
from .kernel_checks import decoding_attention
from .kernel_inputs import FLOAT_DTYPES
from .masks import Mask
from .ops import compute_dtype, is_inference, is_ordinary
from .positions import Rotation
from .tiled_attention import tiled_attention

try:
    from .gpu_ring_attention import store_and_attend as gpu_store_and_attend
except ImportError:
    gpu_store_and_attend = None  # type: ignore[assignment]

try:
    from .cpu_attention import MAX_HEAD_DIM, MAX_QUERIES
    from .cpu_attention import attend as cpu_attend
    from .cpu_attention import store_and_attend as cpu_store_and_attend
except ImportError:
    cpu_attend = None  # type: ignore[assignment]


def attend(
    backend: str | None,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: float,
    dropout: float,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the attention weights where the back end forms them."""
    if backend in ("sdpa", FLASH):
        output = None if mask.plan is None else planned_attention(backend, query, key, value, mask, scale, dropout)
        return sdpa_attention(query, key, value, mask, scale, dropout) if output is None else output, None
    if backend in ("eager", None):
        return eager_attention(query, key, value, mask, scale, dropout)
    # Any other comes from Transformers' registry, and gets the pattern and the bias as one additive mask.
    function = ALL_ATTENTION_FUNCTIONS[backend]
    return function(module, query, key, value, mask.dense(query.dtype), dropout=dropout, scaling=scale, **kwargs)


def _repeat_heads(states: Tensor, heads: int) -> Tensor:
    """Grouped keys or values, with a copy for each query head."""
    return states if states.shape[1] == heads else states.repeat_interleave(heads // states.shape[1], dim=1)


def eager_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, dropout: float
) -> tuple[Tensor, Tensor]:
    """The reference. Scores are formed in float32, since half precision overflows on real weights."""
    key, value = _repeat_heads(key, query.shape[1]), _repeat_heads(value, query.shape[1])
    wide = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast("cpu" if query.is_meta else query.device.type, enabled=False):
        scores = (query.to(wide) * scale) @ key.to(wide).mT + mask.dense(wide)
    weights = F.dropout(scores.softmax(dim=-1).to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2), weights


def sdpa_attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
    """The default: the fastest kernel that this device has for the mask."""
    if not dropout and (output := _few_queries_on_cpu(query, key, value, mask, scale)) is not None:
        return output
    tiles = is_ordinary(query) and (query.is_cpu or query.is_cuda)
    if tiles and (output := tiled_attention(query, key, value, mask, scale, dropout)) is not None:
        return output
    queries, keys = query.shape[2], key.shape[2]
    # PyTorch aligns `is_causal` to the first key, which is wrong for several queries behind a cache.
    unmasked = mask.is_simple and (not mask.pattern.causal or queries == 1 or queries == keys)
    # On a GPU only the flash kernel takes grouped queries. The fallback would hold every score in float32.
    if not query.is_cpu and not (unmasked and has_flash_kernel(query, compute_dtype(query), query.shape[3])):
        key, value = _repeat_heads(key, query.shape[1]), _repeat_heads(value, query.shape[1])
    return F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=None if unmasked else mask.dense(query.dtype),
        dropout_p=dropout,
        is_causal=True if unmasked and mask.pattern.causal and queries > 1 else False,  # noqa: SIM210 (a SymBool)
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    ).transpose(1, 2)


def _few_queries_on_cpu(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float) -> Tensor | None:
    if cpu_attend is None or not (query.is_cpu and is_inference(query) and query.shape[2] <= MAX_QUERIES):
        return None
    if not has_decoding_kernel(query.device, query.dtype, query.shape[3]):
        return None
    return cpu_attend(
        query, key, value, None if mask.is_simple and mask.pattern.causal else mask.dense(torch.float32), scale
    )


def attend_in_ring(
    cache: RingCache,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    rotation: Rotation | None,
    scale: float,
) -> Tensor:
    """Attention inside a replayed step. The ring itself stands for causality and the window."""
    needs_mask = mask.bias is not None or mask.keys.documents is not None or not mask.pattern.is_banded
    if query.is_cpu and mask.pattern.window:  # There a sliding layer's ring holds more than its window.
        needs_mask = True
    kernel = cpu_store_and_attend if query.is_cpu else gpu_store_and_attend
    return kernel(cache, layer, query, key, value, mask.dense(torch.float32) if needs_mask else None, rotation, scale)


def has_decoding_kernel(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether `attend_in_ring` can run."""
    kernel: Any = gpu_store_and_attend if has_triton(device) else None
    if device.type == "cpu" and cpu_attend is not None and head_dim <= MAX_HEAD_DIM:
        kernel = cpu_store_and_attend
    return kernel is not None and dtype in FLOAT_DTYPES and decoding_attention.passes(device, kernel, dtype, head_dim)
