"""Two caches that spare decoding the copy of every key that Transformers' dynamic cache makes for each token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, StaticLayer


class GrowingLayer(DynamicLayer):
    """A dynamic layer whose `keys` and `values` are views of buffers with room to spare."""

    _buffers: tuple[Tensor, Tensor] | None = None
    _views: tuple[Tensor | None, Tensor | None] = (None, None)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        held = self.get_seq_length()
        total = held + key_states.shape[2]
        keys, values = self.reserve(total, total + max(64, total // 8), key_states)
        keys[:, :, held:total], values[:, :, held:total] = key_states, value_states
        return self.hold(total)

    def reserve(self, needed: int, wanted: int, like: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The buffers, moved to new ones of `wanted` slots if they have fewer than `needed`."""
        if not self._has_room(needed):
            held, source = self.get_seq_length(), self.keys if like is None else like
            assert source is not None
            shape = (*source.shape[:2], wanted, source.shape[3])
            # Buffers made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                self._buffers = (source.new_empty(shape), source.new_empty(shape))
            if held:
                self._buffers[0][:, :, :held], self._buffers[1][:, :, :held] = self.keys, self.values
            self.hold(held)
        assert self._buffers is not None
        return self._buffers

    def hold(self, total: int) -> tuple[Tensor, Tensor]:
        """Make the buffers' first `total` slots the layer's contents."""
        assert self._buffers is not None
        self._views = self.keys, self.values = self._buffers[0][:, :, :total], self._buffers[1][:, :, :total]
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beam search. The room goes along, or the next token would copy every key a second time."""
        if self._buffers is None or not self._has_room(held := self.get_seq_length()):
            return super().reorder_cache(beam_idx)
        with torch.inference_mode(False):
            keys, values = (buffer.index_select(0, beam_idx.to(buffer.device)) for buffer in self._buffers)
        self._buffers = keys, values
        self.hold(held)

    def __copy__(self) -> "GrowingLayer":
        """A fork shares what is held, and never the room behind it."""
        fork = GrowingLayer()
        fork.__dict__ = self.__dict__ | {"_buffers": None}
        return fork

    def _has_room(self, total: int) -> bool:
        """False also once a crop has replaced the views: others may still hold the old ones."""
        untouched = self.keys is self._views[0] and self.values is self._views[1]
        return untouched and self._buffers is not None and total <= self._buffers[0].shape[2]


def let_grow(cache: Cache | None) -> None:
    """Swap a plain dynamic cache's layers for growing ones, with their contents."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    if cache is None or type(cache) is not DynamicCache or cache.offloading:
        return
    if cache.layer_class_to_replicate is DynamicLayer:
        cache.layer_class_to_replicate = GrowingLayer
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:
            cache.layers[index] = GrowingLayer()
            cache.layers[index].__dict__ |= layer.__dict__


def static_capacity(cache: Cache | None) -> int:
    """How many slots a static cache can take. 0 for any other, and for one that only slides."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    if cache is None or not cache.is_compileable or all(cache.is_sliding):
        return 0
    return cache.get_max_length()


class RingCache(Cache):
    """The static cache of a replayed step. Keys go to index `slot % size`, so a sliding layer holds only its window.

    Nothing here moves in memory, and the attention kernel stores the new key itself.
    """

    def __init__(self, sizes: list[int], capacity: int, like: Tensor) -> None:
        super().__init__(layers=[StaticLayer(max_cache_len=size) for size in sizes])
        for layer in self.layers:
            layer.lazy_initialization(like, like)
        self.capacity = capacity
        self.slot = torch.zeros((), dtype=torch.long, device=like.device)
        self.counters: Tensor | None = None  # the GPU kernel's, zero between calls

    @classmethod
    def over(cls, buffers: Sequence[Sequence[Tensor]], capacity: int) -> "RingCache":
        """A ring over each layer's existing keys and values."""
        cache = cls([], capacity, buffers[0][0])
        for keys, values in buffers:
            cache.layers.append(layer := StaticLayer(max_cache_len=keys.shape[2]))
            layer.keys, layer.values, layer.is_initialized = keys, values, True
        return cache

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.slot

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.capacity

    def slots_held(self, layer: int, tokens: int = 1) -> slice | Tensor:
        """The slot at each index of a layer, once this step's tokens are stored. Unwritten indices are not read."""
        size = self.layers[layer].get_max_length()
        if size == self.capacity:
            return slice(None)
        last = self.slot if tokens == 1 else self.slot + (tokens - 1)
        return last - (last - torch.arange(size, device=self.slot.device)) % size
