"""GPU attention over many queries, with no tokens × tokens tensor.

Flash kernels take padding and packed documents as segments. FlexAttention takes what they cannot express. Either needs
a plan, made once for all layers and outside the compiled blocks.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from .checks import can_read
from .configuration_gpt2b import GPT2BConfig
from .gpu_support import can_compile, compiled, has_flash_kernel
from .kernel_checks import masked_attention
from .layout import PADDING
from .masks import Mask

FLASH = "flash_attention_2"
# Compiled FlexAttention is off until its test has passed on a GPU. Then 1024 suits: a dense mask over fewer queries
# costs less than compiling does.
FEWEST_FLEX_QUERIES = math.inf


def flash_attn_kernel() -> Callable[..., Tensor]:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError as error:
        raise ImportError(
            f'`{FLASH}` needs a CUDA GPU and the flash-attn package ({error}). Install the "flash" extra, or use the '
            'default, `attn_implementation="sdpa"`, which reaches PyTorch\'s own flash kernels.'
        ) from None
    return flash_attn_varlen_func


def check_flash_attention(name: str, config: GPT2BConfig) -> None:
    if name != FLASH:
        raise ValueError(f"`attn_implementation`={name!r} is not supported. Choose sdpa, eager or {FLASH}.")
    flash_attn_kernel()
    if not torch.cuda.is_available():
        raise ValueError(f'`{FLASH}` needs a CUDA GPU, and there is none. Use `attn_implementation="sdpa"`.')
    if config.head_dim > 256:
        raise ValueError(f"`attn_implementation`={FLASH!r} takes a `head_dim` up to 256, not {config.head_dim}.")


class Segments(NamedTuple):
    """The documents of a batch, laid end to end without their padding."""

    query_ends: Tensor  # int32, starting with 0
    key_ends: Tensor
    query_index: Tensor | None  # the real tokens among [batch * tokens]; None if all are
    key_index: Tensor | None

    def to(self, device: torch.device) -> "Segments":
        return Segments(*(None if part is None else part.to(device) for part in self))  # type: ignore[arg-type]


def plan_attention(mask: Mask, config: GPT2BConfig, hidden: Tensor, dtype: torch.dtype, training: bool) -> None:
    """Set `mask.plan` if a kernel here should take this call."""
    backend, queries, half = config._attn_implementation, hidden.shape[1], dtype in (torch.float16, torch.bfloat16)
    if not mask.aligned or not (backend == FLASH or (backend == "sdpa" and hidden.is_cuda and can_read(hidden))):
        return
    if backend == FLASH:
        if hidden.is_cuda and not half:
            raise ValueError(f"`{FLASH}` needs bfloat16 or float16. Load with `dtype=torch.bfloat16`, or use autocast.")
        segmented = mask.bias is None or mask.bias.slopes is not None
    else:
        # Plain training is left to PyTorch's choice, cuDNN on new GPUs. That one builds a plan for each new length,
        # which is too slow for prompts.
        fits = has_flash_kernel(hidden, dtype, config.head_dim)
        segmented = fits and mask.bias is None and not (training and mask.is_simple)
        segmented = segmented and masked_attention.passes(hidden.device, _plan_and_attend, dtype, config.head_dim, True)
    if segmented and mask.pattern.is_banded:
        mask.plan = _segments(mask, len(hidden))
    elif not mask.is_simple and queries >= FEWEST_FLEX_QUERIES and config.head_dim >= 16:
        drops = training and config.attention_dropout > 0
        if not drops and dtype != torch.float64 and can_compile(hidden.device):
            mask.plan = _block_mask(mask, len(hidden))


def _plan_and_attend(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, dropout: float) -> Tensor:
    mask.plan = _segments(mask, len(query))
    return _attend_in_segments("sdpa", query, key, value, mask, scale, dropout)


def _segments(mask: Mask, batch: int) -> Segments | None:
    (_, queries), (_, keys), documents = mask.queries.positions.shape, mask.keys.positions.shape, mask.keys.documents
    rows = torch.arange(batch + 1, dtype=torch.int32, device=mask.keys.positions.device)
    if documents is None:
        return Segments(rows * queries, rows * keys, None, None)
    documents = documents.expand(batch, keys)
    real = documents != PADDING
    key_index, query_index = (part.flatten().nonzero()[:, 0] for part in (real, real[:, keys - queries :]))
    if len(query_index) == 0:
        return None
    labels = (documents * batch + rows[:-1, None]).flatten()[key_index]
    # With one query to a row, flash kernels take each segment to have one. So documents that have none are left out.
    asked = torch.isin(labels, labels[key_index % keys >= keys - queries])
    key_index = key_index[asked]
    key_ends = labels[asked].unique_consecutive(return_counts=True)[1].cumsum(0)
    query_ends = (key_index % keys >= keys - queries).cumsum(0)[key_ends - 1]
    ends = F.pad(query_ends, (1, 0)).int(), F.pad(key_ends, (1, 0)).int()
    return Segments(*ends, *((None, None) if len(key_index) == real.numel() else (query_index, key_index)))


def _block_mask(mask: Mask, batch: int) -> BlockMask:
    pattern = mask.pattern
    queries, keys = mask.queries.positions.expand(batch, -1), mask.keys.positions.expand(batch, -1)
    query_documents, key_documents = (
        torch.zeros_like(positions) if tokens.documents is None else tokens.documents.expand(batch, -1)
        for tokens, positions in ((mask.queries, queries), (mask.keys, keys))
    )

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        together = query_documents[row, query] == key_documents[row, key]
        return together & pattern.sees(queries[row, query], keys[row, key])

    return compiled(create_block_mask)(visible, batch, None, queries.shape[1], keys.shape[1], device=keys.device)


def planned_attention(
    backend: str | None, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, dropout: float
) -> Tensor | None:
    if isinstance(mask.plan, Segments):
        return _attend_in_segments(backend, query, key, value, mask, scale, dropout)
    return None if dropout else _attend_with_flex(query, key, value, mask, scale)


def _attend_in_segments(
    backend: str | None, query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float, dropout: float
) -> Tensor:
    """Both kernels align causality, windows and ALiBi to a segment's last key, which is right behind a cache."""
    plan, causal = mask.plan, mask.pattern.causal
    (batch, heads, queries, head_dim), keys = query.shape, key.shape[2]
    window = (-1, -1) if mask.pattern.window is None else (mask.pattern.window - 1, 0)
    tensors = [states.transpose(1, 2) for states in (query, key, value)]
    ends = (None, None)
    if backend == FLASH or mask.keys.documents is not None:
        ends = plan.query_ends, plan.key_ends
        tensors = [
            states.flatten(0, 1) if index is None else states[index // states.shape[1], index % states.shape[1]]
            for states, index in zip(tensors, (plan.query_index, plan.key_index, plan.key_index), strict=True)
        ]
    if backend == FLASH:
        slopes = None if mask.bias is None else mask.bias.slopes
        options = {"softmax_scale": scale, "causal": causal, "window_size": window, "alibi_slopes": slopes}
        output = flash_attn_kernel()(*tensors, *ends, queries, keys, dropout_p=dropout, **options)
    else:
        # The public `varlen_attn` wraps this operator, but leaves out its dropout.
        options = {"scale": scale, "window_size_left": window[0], "window_size_right": 0 if causal else -1}
        output = torch.ops.aten._flash_attention_forward(
            *tensors, *ends, queries, keys, dropout, causal, False, **options
        )[0]
    if plan.query_index is not None:
        output = output.new_zeros(batch * queries, heads, head_dim).index_copy(0, plan.query_index, output)
    return output.reshape(batch, queries, heads, head_dim)


def _attend_with_flex(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scale: float) -> Tensor:
    bias = mask.bias
    queries, keys = mask.queries.positions.expand(len(query), -1), mask.keys.positions.expand(len(query), -1)

    def add_bias(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if bias is None else score + bias(head, queries[row, query], keys[row, key])

    function: Any = flex_attention if torch.compiler.is_compiling() else compiled(flex_attention)
    output = function(query, key, value, add_bias, mask.plan, scale, enable_gqa=query.shape[1] != key.shape[1])
    return output.transpose(1, 2)
