"""Works out, from `attention_mask`, `position_ids` and the cache, which document each token is in and where.

A slot is a column of the batch, counted from the start of the cache. Slots hold real tokens or padding.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache

from .cache import RingCache, static_capacity
from .checks import can_read, wrong_mask_length

PADDING = -1


class Tokens(NamedTuple):
    """Per token, as [batch or 1, tokens]. Without `documents`, every row is one document with no padding."""

    positions: Tensor  # counted within the document and without its padding
    documents: Tensor | None  # PADDING where there is no token

    def take(self, slots: slice | Tensor) -> "Tokens":
        return Tokens(self.positions[:, slots], None if self.documents is None else self.documents[:, slots])

    def to(self, device: torch.device) -> "Tokens":
        return Tokens(self.positions.to(device), None if self.documents is None else self.documents.to(device))


class Layout(NamedTuple):
    tokens: Tokens  # every slot
    queries: Tokens  # the slots of this call
    position_ids: Tensor  # for the embeddings: the queries' positions, and 0 for padding
    past: int | Tensor  # slots in the cache; a tensor inside a compiled or captured step with a static cache
    left_padding: Tensor | None = None  # each row's count, where that is all that sets `documents`


def ready_masks(attention_mask: Any, kinds: list[str]) -> dict[str, Tensor]:
    """The caller's own [batch, 1 or heads, queries, keys] masks by kind of layer: one for all, or a dict of them."""
    if isinstance(attention_mask, dict):
        return attention_mask
    return dict.fromkeys(kinds, attention_mask) if attention_mask is not None and attention_mask.ndim == 4 else {}


def real_tokens(attention_mask: Tensor | None, length: int) -> Tensor | None:
    """Which of the last `length` slots are not padding, if a two-dimensional mask says."""
    return attention_mask[:, -length:] != 0 if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2 else None


def with_real_start(attention_mask: Tensor | None) -> Tensor | None:
    """Unmask a decoder's start token.

    Where it shares the padding's id, `EncoderDecoderModel` masks it in training but not in generation, which would
    shift every position. Left padding differs: it leaves some row's first slot real.
    """
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2 or attention_mask.shape[1] < 2:
        return attention_mask
    real = attention_mask != 0
    return torch.cat((real[:, :1] | (~real[:, 0].any() & real[:, 1].all()), real[:, 1:]), dim=1)


def document_starts(position_ids: Tensor, real: Tensor | None) -> Tensor:
    """Where a further document begins: at a real token whose position is not above the last real token's."""
    if real is not None:
        slots = torch.arange(real.shape[1], device=real.device)
        last_real = torch.where(real, slots, -1).cummax(dim=1).values
        position_ids = position_ids.expand_as(real).gather(1, last_real.clamp(min=0)).masked_fill(last_real < 0, -1)
    starts = F.pad(position_ids[:, 1:] <= position_ids[:, :-1], (1, 0))
    return starts if real is None else starts & real


def read_layout(
    hidden: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cache: Cache | None,
    ignores_right_padding: bool,
) -> Layout:
    """Lay out the batch `hidden`, [batch, tokens, width], behind whatever `cache` holds."""
    length, device = hidden.shape[1], hidden.device
    readable = can_read(hidden) and not isinstance(cache, RingCache)
    past = 0 if cache is None else cache.get_seq_length()
    capacity = static_capacity(cache)
    if readable:
        past = int(past)
        if 0 < capacity < past + length:
            raise ValueError(f"The static cache holds {capacity} tokens, but needs {past + length}. Make a larger one.")
    current: slice | Tensor
    if isinstance(past, Tensor):
        slots, current = capacity, past + torch.arange(length, device=device)
    else:
        slots, current = past + length, slice(past, past + length)

    custom = attention_mask is not None and attention_mask.ndim == 4
    real = None if attention_mask is None or custom else _fit_mask(attention_mask.to(device), length, past, capacity)
    starts = None
    if not custom and isinstance(past, int):
        starts = _find_documents(position_ids, real, length, past, cache, readable)

    left_padding, unpadded = None, None if real is None else real[:, current]
    if real is not None and starts is None and readable:
        if bool((real[:, 1:] <= real[:, :-1]).all() if ignores_right_padding else real.all()):
            real = None
        elif bool((real[:, 1:] >= real[:, :-1]).all()):
            left_padding = (~real).sum(dim=1)
    tokens = _count(real, starts, slots, device)
    queries = tokens.take(current)
    return Layout(
        tokens, queries, queries.positions if unpadded is None else queries.positions * unpadded, past, left_padding
    )


def _fit_mask(attention_mask: Tensor, length: int, past: int | Tensor, capacity: int) -> Tensor:
    real, given = attention_mask != 0, attention_mask.shape[1]
    if isinstance(past, Tensor):
        return F.pad(real, (0, capacity - given), value=True)
    slots = past + length
    if given == capacity:
        return real[:, :slots]
    if given == length:
        return F.pad(real, (past, 0), value=True)
    if given != slots:
        raise ValueError(wrong_mask_length(given, length, past))
    return real


def _find_documents(
    position_ids: Tensor | None, real: Tensor | None, length: int, past: int, cache: Cache | None, readable: bool
) -> Tensor | None:
    """Mark the slots where packed documents start, or return None if nothing is packed."""
    continues_packed = past > 0 and getattr(cache, "holds_packed_documents", False)
    if position_ids is None:
        if continues_packed:
            raise ValueError(
                "The cache holds packed documents. Pass `position_ids` to say where the new tokens belong."
            )
        return None
    if length == 1 and not continues_packed:
        return None
    starts = F.pad(document_starts(position_ids, None if real is None else real[:, past:]), (past, 0))
    if continues_packed:
        # The first new token's position tells how far back its document began.
        count = (torch.ones_like(starts) if real is None else real).cumsum(dim=1)
        begins = count == count[:, past, None] - position_ids[:, :1]
        return starts | (begins if real is None else begins & real)
    if readable:
        if not starts.any():
            starts = None  # type: ignore[assignment]
        if cache is not None:
            cache.holds_packed_documents = starts is not None
    return starts


def _count(real: Tensor | None, starts: Tensor | None, slots: int, device: torch.device) -> Tokens:
    positions = torch.arange(slots, device=device)[None] if real is None else (real.cumsum(dim=1) - 1).clamp(min=0)
    if starts is None:
        return Tokens(positions, None if real is None else torch.where(real, 0, PADDING))
    positions = positions - torch.where(starts, positions, 0).cummax(dim=1).values
    documents = starts.cumsum(dim=1)
    return Tokens(positions, documents if real is None else torch.where(real, documents, PADDING))
