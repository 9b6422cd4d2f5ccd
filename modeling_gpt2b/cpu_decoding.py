"""Decoding on the CPU: the model's own `forward`, recorded once over the cache's buffers and then replayed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig
from transformers.cache_utils import Cache

from .cache import GrowingLayer, RingCache
from .cpu_experts import MAX_PICKS
from .cpu_graph import Graph
from .ops import is_inference
from .replaying import ModelChanged, Snapshot, is_replayable
from .versions import cache_field

FEWEST_STEPS = 4  # recording takes about as long as these would gain
MAX_TOKENS = 4  # in one step; more would no longer be hidden behind reading the weights
_ROOM = 512  # slots added to a full cache, at least


def can_replay(model: Any, config: GenerationConfig, cache: Cache, mask: Tensor | None, most: int) -> bool:
    if config.disable_compile or most < FEWEST_STEPS or not is_inference(torch.empty(0)):
        return False
    layers: Any = cache.layers
    # Without their kernel, a recording would run every expert.
    if model.config.num_experts and len(layers[0].keys) * model.config.num_experts_per_tok > MAX_PICKS:
        return False
    return (
        model.device.type == "cpu"
        and is_replayable(model, cache, mask)
        and all(not layer.record_past if layer.is_sliding else type(layer) is GrowingLayer for layer in layers)
        and all(layer.keys.dtype == model.dtype for layer in layers)
    )


class ReplayedSteps:
    """The twin of `decoding.Steps`. It can also take several tokens in a step, and take the last ones back."""

    def __init__(self, model: Any, cache: Cache, mask: Tensor | None, last_positions: Tensor, most: int) -> None:
        self.model, self.cache, self.layers, self.snapshot = model, cache, cache.layers, Snapshot(model)
        self.slot = cache.get_seq_length()
        self.end = self.slot + most
        self.offsets = last_positions + 1 - self.slot  # from a slot to each row's position
        self.padding = None if mask is None or bool(mask.all()) else mask != 0
        self._open(self.slot + FEWEST_STEPS)

    def advance(self, tokens: Tensor, unfinished: Tensor, streamer: Any) -> Tensor | None:
        if streamer is not None:
            streamer.put(tokens)
        if not unfinished.any():
            return None
        if not self.snapshot.is_current():
            raise ModelChanged
        return self.follow(tokens)

    def follow(self, tokens: Tensor) -> Tensor:
        """The logits after one more token in each row."""
        return self.run(tokens[:, None])[:, 0]

    def run(self, tokens: Tensor) -> Tensor:
        """The logits after each of `tokens`, [batch, tokens]. The next step of that size overwrites them."""
        count = tokens.shape[1]
        if self.slot + count > self.ring.capacity:
            self.finish()
            self._open(self.slot + count)
        self.ring.slot.fill_(self.slot)
        self.slot += count
        if count not in self.graphs:
            inputs, offsets = tokens.clone(), self.offsets + torch.arange(count)
            self.graphs[count] = inputs, Graph(lambda: self._forward(inputs, offsets))
            return self.graphs[count][1].result
        inputs, graph = self.graphs[count]
        inputs.copy_(tokens)
        return graph.replay()

    def rewind(self, count: int) -> None:
        self.slot -= count

    def finish(self) -> None:
        """Hand the new keys and values back to the cache."""
        rings: Any = self.ring.layers
        layer: Any
        for layer, ring in zip(self.layers, rings, strict=True):
            if layer.is_sliding:
                index = self._last_slots(layer.sliding_window - 1, ring.get_max_length())
                layer.keys, layer.values = ring.keys[:, :, index], ring.values[:, :, index]
                layer.cumulative_length = self.slot
            else:
                layer.hold(self.slot)
        self.graphs.clear()
        rings.clear()

    def hand_over(self) -> Cache:
        """Stop replaying, and return the cache for the plain steps."""
        self.finish()
        return self.cache

    def _forward(self, tokens: Tensor, offsets: Tensor) -> Tensor:
        inputs = {"attention_mask": self.mask, "position_ids": offsets + self.ring.slot, **cache_field(self.ring)}
        return self.model(input_ids=tokens, return_dict=True, **inputs).logits

    def _last_slots(self, count: int, size: int) -> Tensor:
        return torch.arange(max(0, self.slot - count), self.slot) % size

    def _open(self, needed: int) -> None:
        """Lay a ring over the cache: the growing layers' own buffers, and a window with room for a step."""
        layers: Any = self.layers
        wanted = max(needed, min(self.end, self.slot + max(_ROOM, self.slot // 2)))
        grown = {index: layer.reserve(needed, wanted) for index, layer in enumerate(layers) if not layer.is_sliding}
        capacity = min((keys.shape[2] for keys, _ in grown.values()), default=wanted)
        buffers = [
            tuple(part[:, :, :capacity] for part in grown[index]) if index in grown else self._window(layer, capacity)
            for index, layer in enumerate(layers)
        ]
        self.ring = RingCache.over(buffers, capacity)
        self.mask = (
            None if self.padding is None else F.pad(self.padding, (0, capacity - self.padding.shape[1]), value=1)
        )
        self.graphs: dict[int, tuple[Tensor, Graph]] = {}

    def _window(self, layer: Any, capacity: int) -> tuple[Tensor, ...]:
        batch, heads, held, width = layer.keys.shape
        size = min(layer.sliding_window + MAX_TOKENS, capacity)
        index = self._last_slots(min(held, size), size)
        return tuple(
            part.new_zeros(batch, heads, size, width).index_copy_(2, index, part[:, :, held - len(index) :])
            for part in (layer.keys, layer.values)
        )
