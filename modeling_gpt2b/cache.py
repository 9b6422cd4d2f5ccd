"""Two caches that spare decoding the copy of every key that Transformers' dynamic cache makes for each token."""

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
        if not self._has_room(total):
            shape = (*key_states.shape[:2], total + max(64, total // 8), key_states.shape[3])
            # Buffers made in inference mode could not be written outside it.
            with torch.inference_mode(False):
                self._buffers = (key_states.new_empty(shape), value_states.new_empty(shape))
            if held:
                self._buffers[0][:, :, :held], self._buffers[1][:, :, :held] = self.keys, self.values
        assert self._buffers is not None
        keys, values = self._buffers
        keys[:, :, held:total], values[:, :, held:total] = key_states, value_states
        self._views = self.keys, self.values = keys[:, :, :total], values[:, :, :total]
        return self.keys, self.values

    def crop(self, *args: Any, **kwargs: Any) -> None:
        in_place = self._has_room(0)
        super().crop(*args, **kwargs)
        if in_place:
            self._views = self.keys, self.values

    def _has_room(self, total: int) -> bool:
        """False also once something else, such as beam search, has replaced the views."""
        untouched = self.keys is self._views[0] and self.values is self._views[1]
        return untouched and self._buffers is not None and total <= self._buffers[0].shape[2]


def let_grow(cache: Cache | None) -> None:
    """Swap a plain dynamic cache's layers for growing ones, with their contents."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    if type(cache) is not DynamicCache or cache.offloading:
        return
    if cache.layer_class_to_replicate is DynamicLayer:
        cache.layer_class_to_replicate = GrowingLayer
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:
            cache.layers[index] = GrowingLayer()
            vars(cache.layers[index]).update(vars(layer))


def static_capacity(cache: Cache | None) -> int:
    """How many slots a static cache can take. 0 for any other, and for one that only slides."""
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache
    if cache is None or not cache.is_compileable or all(cache.is_sliding):
        return 0
    return cache.get_max_length()


class RingCache(Cache):
    """The static cache of a CUDA graph. A token's keys go to index `slot % size`, so a sliding layer holds its window.

    Nothing here moves in memory, and the attention kernel stores the new key itself.
    """

    def __init__(self, sizes: list[int], capacity: int, like: Tensor) -> None:
        super().__init__(layers=[StaticLayer(max_cache_len=size) for size in sizes])
        for layer in self.layers:
            layer.lazy_initialization(like, like)
        self.capacity = capacity
        self.slot = torch.zeros((), dtype=torch.long, device=like.device)

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:  # type: ignore[override]
        return self.slot

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.capacity

    def slots_held(self, layer: int) -> slice | Tensor:
        """The slot at each index of a layer, once the current token is stored. Indices not yet written are not read."""
        size = self.layers[layer].get_max_length()
        if size == self.capacity:
            return slice(None)
        return self.slot - (self.slot - torch.arange(size, device=self.slot.device)) % size
