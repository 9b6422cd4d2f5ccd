"""Who attends to whom. Each pattern is written once here, as a function of two positions, for every back end.

A padding token sees itself, so that no row of scores is empty. Its output is finite and means nothing.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from .cache import RingCache
from .configuration_gpt2b import GPT2BConfig
from .layout import PADDING, Layout, Tokens
from .positions import ScoreBias


class Run(NamedTuple):
    """The positions from `first`, or the document's start, to `last` that are whole steps away from the query's."""

    first: Tensor | None
    last: Tensor
    step: int = 1


class Pattern(NamedTuple):
    kind: str = "full_attention"
    causal: bool = True
    size: int = 0  # the window, the block or the row length
    global_tokens: int = 0

    @classmethod
    def of(cls, config: GPT2BConfig, kind: str) -> "Pattern":
        size = config.sliding_window if kind == "sliding_attention" else config.attention_block_size
        return cls(kind, config.is_causal, size, config.num_global_tokens)

    def runs(self, query: Tensor) -> list[Run]:
        """The keys that the query at this position of a document attends to. The runs do not overlap."""
        if self.kind == "sliding_attention":
            return [Run(query - self.size + 1, query)]
        if self.kind == "block_sparse_attention":
            near = (query // self.size - 1) * self.size
            far = [Run(None, near.clamp(max=self.global_tokens) - 1)] if self.global_tokens else []
            return [Run(near, query), *far]
        if self.kind == "axial_attention":
            return [Run(query - query % self.size, query), Run(None, query - self.size, step=self.size)]
        return [Run(None, query if self.causal else torch.full_like(query, 2**31 - 1))]

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether the query at one position of a document attends to the key at another. The two broadcast."""
        seen = None
        for first, last, step in self.runs(query):
            inside = key <= last if first is None else (first <= key) & (key <= last)
            inside = inside if step == 1 else inside & (query % step == key % step)
            seen = inside if seen is None else seen | inside
        assert seen is not None
        return seen

    @property
    def window(self) -> int | None:
        return self.size if self.kind == "sliding_attention" else None

    @property
    def is_banded(self) -> bool:
        """Whether `causal` and `window` say it all, which is as much as flash kernels can be told."""
        return self.kind in ("full_attention", "sliding_attention")


class Mask:
    """Everything that decides one kind of layer's attention in one call. It is never a tokens × tokens tensor."""

    def __init__(
        self,
        pattern: Pattern,
        queries: Tokens,
        keys: Tokens,
        bias: ScoreBias | None = None,
        custom: Tensor | None = None,
        aligned: bool = False,
        left_padding: Tensor | None = None,
        cached_keys: int | None = None,
    ) -> None:
        self.pattern, self.queries, self.keys, self.bias = pattern, queries, keys, bias
        self.custom = custom  # the caller's own [batch, 1 or heads, queries, keys] mask, in place of causality
        self.aligned = aligned  # the keys are in order and end with the queries, and `custom` is not set
        self.left_padding = left_padding  # padding keys per row, where that is all that sets `keys.documents`
        self.cached_keys = cached_keys  # how many keys the cache returns, a static cache's empty slots included
        self.plan: Any = None  # what a GPU kernel wants worked out once for all layers
        self.spans: Any = None  # the same for tiled attention
        self._dense: dict[torch.dtype, Tensor] = {}

    @property
    def is_simple(self) -> bool:
        """Whether a kernel needs to know no more than `pattern.causal`."""
        unpatterned = self.pattern.kind == "full_attention" and self.bias is None
        return unpatterned and self.aligned and self.keys.documents is None

    def visible(self, queries: slice | Tensor | None = None) -> Tensor:
        """Which keys each of these queries sees, or each query, as [batch or 1, 1 or heads, queries, keys]."""
        queries = slice(None) if queries is None else queries  # PyTorch 2.11 cannot compile a slice as a default
        query, key = self.queries.take(queries), self.keys
        seen = self.pattern.sees(query.positions[:, None, :, None], key.positions[:, None, None, :])
        if query.documents is not None and key.documents is not None:
            seen = seen & (query.documents[:, None, :, None] == key.documents[:, None, None, :])
        if self.custom is not None:
            custom = self.custom[:, :, queries]
            seen = seen & (custom > torch.finfo(custom.dtype).min if custom.is_floating_point() else custom != 0)
        return seen

    def additive(self, dtype: torch.dtype, queries: slice | Tensor | None = None) -> Tensor:
        """What to add to these scores: the bias where a key is visible, and the lowest finite number elsewhere."""
        queries = slice(None) if queries is None else queries
        added = self.queries.positions.new_zeros((), dtype=torch.float32)
        if self.bias is not None:
            heads = torch.arange(len(self.bias.values), device=added.device)[:, None, None]
            query, key = self.queries.positions[:, queries], self.keys.positions
            added = self.bias(heads, query[:, None, :, None], key[:, None, None, :])
        if self.custom is not None and self.custom.is_floating_point():
            added = added + self.custom[:, :, queries]
        lowest = torch.finfo(dtype).min
        return torch.where(self.visible(queries), added.to(dtype).clamp(min=lowest), lowest)

    def dense(self, dtype: torch.dtype) -> Tensor:
        """`additive` for all scores, made once for the layers that share this mask."""
        if torch.compiler.is_compiling() or (torch.is_grad_enabled() and self.bias is not None):
            return self.additive(dtype)
        if dtype not in self._dense:
            self._dense[dtype] = self.additive(dtype)
        return self._dense[dtype]

    def trim(self, cached: Tensor) -> Tensor:
        """Cut what a cache returned, [batch, heads, slots, head_dim], to the keys that this mask describes."""
        count = self.keys.positions.shape[1]
        return cached if cached.shape[2] == count else cached[:, :, -(self.cached_keys or 0) :][:, :, :count]

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Mask":
        """Accelerate calls this when `device_map` puts layers on different devices."""
        device = torch.device(device)
        if self.keys.positions.device == device:
            return self
        moved = copy.copy(self)
        moved._dense, moved.spans = {}, None
        for name in ("queries", "keys", "bias", "custom", "left_padding", "plan"):
            if (part := getattr(self, name)) is not None:
                setattr(moved, name, part.to(device))
        return moved


def self_attention_mask(
    pattern: Pattern, layout: Layout, bias: ScoreBias | None, custom: Tensor | None, cache: Cache | None, layer: int
) -> Mask:
    """The mask for `layer`, and for every other layer with the same pattern."""
    length = layout.queries.positions.shape[1]
    if isinstance(cache, RingCache):
        return Mask(pattern, layout.queries, layout.tokens.take(cache.slots_held(layer, length)), bias)
    cached_keys, first = (length, 0) if cache is None else cache.get_mask_sizes(length, layer)
    keys = layout.tokens.take(slice(first, first + cached_keys))
    if custom is not None:
        if pattern.kind == "full_attention":
            pattern = pattern._replace(causal=False)
        if custom.shape[-1] == first + cached_keys:
            custom = custom[..., first:]
        if custom.shape[-2] not in (1, length) or custom.shape[-1] not in (cached_keys, keys.positions.shape[1]):
            raise ValueError(
                f"`attention_mask` covers {custom.shape[-2]} queries and {custom.shape[-1]} keys, but the input has "
                f"{length} tokens and attends to {keys.positions.shape[1]}. Give a mask of that shape."
            )
        custom = custom[..., : keys.positions.shape[1]].expand(-1, -1, length, -1)
        return Mask(pattern, layout.queries, keys, bias, custom, cached_keys=cached_keys)

    left_padding = None if layout.left_padding is None else (layout.left_padding - first).clamp(min=0)
    if first and left_padding is None:
        _refuse_forgotten_keys(pattern, layout, first)
    return Mask(pattern, layout.queries, keys, bias, None, isinstance(layout.past, int), left_padding, cached_keys)


def _refuse_forgotten_keys(pattern: Pattern, layout: Layout, first: int) -> None:
    """A sliding cache keeps a window of slots, which is too few tokens once padding lies between them."""
    if layout.tokens.documents is None or torch.compiler.is_compiling():
        return
    assert layout.queries.documents is not None
    forgotten = layout.tokens.take(slice(first))
    near = slice(pattern.size)
    wanted = Mask(pattern, layout.queries, forgotten).visible(queries=near).any(dim=-1)[:, 0]
    if (wanted & (layout.queries.documents[:, near] != PADDING)).any():
        raise ValueError(
            "Padding between real tokens has pushed keys out of the sliding layers' cache that are still within "
            "`sliding_window`. Pad on the left, or pass `DynamicCache()` with no config, which keeps every key."
        )


def cross_attention_mask(hidden: Tensor, encoder_states: Tensor, encoder_mask: Tensor | None) -> Mask:
    """Every query sees every real token of its row of the encoder's states."""
    queries, keys = (
        torch.zeros(1, states.shape[1], dtype=torch.long, device=hidden.device) for states in (hidden, encoder_states)
    )
    pattern = Pattern(causal=False)
    if encoder_mask is None:
        return Mask(pattern, Tokens(queries, None), Tokens(keys, None), aligned=True)
    if encoder_mask.shape != encoder_states.shape[:2]:
        raise ValueError(
            f"`encoder_attention_mask` has shape {tuple(encoder_mask.shape)}, but `encoder_hidden_states` needs "
            f"{tuple(encoder_states.shape[:2])}."
        )
    documents = torch.where(encoder_mask.to(hidden.device) != 0, 0, PADDING)
    return Mask(pattern, Tokens(queries, queries), Tokens(keys, documents))
