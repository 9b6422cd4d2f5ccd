"""Decoding on CUDA: the model's own one-token `forward`, captured as a graph over a static cache and replayed."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.cache_utils import Cache, DynamicCache

from .cache import RingCache
from .checks import reading_no_values
from .gpu_support import has_triton
from .kernel_checks import cuda_graph
from .moe import GPT2BExperts
from .ops import has_grouped_product
from .replaying import ADAPTER_MODULES, ModelChanged, Snapshot, is_replayable
from .versions import cache_field

FEWEST_STEPS = 4  # capturing takes about as long as these would
_ROOM = 1024  # slots set aside beyond the prompt, at least; a longer text is captured again with more
_KEPT_BYTES = 2**30  # a graph with a larger cache is freed when `generate()` returns

_idle: "weakref.WeakKeyDictionary[nn.Module, _Graph]" = weakref.WeakKeyDictionary()
capturing = threading.Lock()


def can_graph(
    model: Any, config: GenerationConfig, cache: Cache, mask: Tensor | None, keeps_cache: bool, most: int
) -> bool:
    if (
        config.disable_compile
        or most < FEWEST_STEPS
        or not has_triton(model.device)
        or torch.is_autocast_enabled("cuda")
    ):
        return False
    # Without the grouped matmul, a graph would have to run every expert for every token.
    stacks: Any = (module.down_proj for module in model.modules() if isinstance(module, GPT2BExperts))
    if not all(has_grouped_product(stack, model.dtype) for stack in stacks):
        return False
    # A ring forgets keys that the caller's cache should get back.
    forgets = keeps_cache and "sliding_attention" in model.config.layer_types
    return not forgets and is_replayable(model, cache, mask) and cuda_graph.passes(model.device, _capture)


def _fingerprint(model: Any) -> tuple[Any, ...] | None:
    """What a graph depends on. None with adapters, which can be switched and scaled without a trace."""
    parts: list[Any] = [model.dtype, torch.is_inference_mode_enabled()]
    for module in model.modules():
        if type(module).__module__.startswith(ADAPTER_MODULES):
            return None
        parts.append(id(module))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            parts.append(None if tensor is None else (tensor.data_ptr(), tensor.shape))
    return tuple(parts)


class _Graph:
    """One captured step with its inputs, cache and logits. Replaying it also moves on to the next slot."""

    def __init__(self, model: Any, like: Tensor, capacity: int, padded: bool) -> None:
        config, batch = model.config, len(like)
        window = min(config.sliding_window, capacity)
        sizes = [window if kind == "sliding_attention" else capacity for kind in config.layer_types]
        self.cache = RingCache(sizes, capacity, like)
        self.tokens = torch.zeros(batch, 1, dtype=torch.long, device=like.device)
        self.positions = torch.zeros_like(self.tokens)
        self.mask = torch.ones(batch, capacity, dtype=torch.bool, device=like.device) if padded else None
        self.fingerprint = _fingerprint(model)
        self.bytes = 2 * sum(layer.keys.nbytes for layer in self.cache.layers)
        # The graph reads these, and the model would let go of them if it ran on another device in between.
        self.frequencies = getattr(model.model.rotary_emb, "frequencies", None)

        @reading_no_values()
        def step() -> Tensor:
            inputs = {"attention_mask": self.mask, "position_ids": self.positions, **cache_field(self.cache)}
            logits = model(input_ids=self.tokens, return_dict=True, **inputs).logits[:, -1]
            torch._foreach_add_([self.cache.slot, self.positions], 1)
            return logits

        self.replay = _capture(step, like.device)


def _capture(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """A function that repeats `step`'s kernels, and returns the same tensor with new values."""
    graph = torch.cuda.CUDAGraph()
    with capturing, torch.cuda.device(device):
        caller, side = torch.cuda.current_stream(), _side_stream(device)
        side.wait_stream(caller)
        with torch.cuda.stream(side):
            step()  # compiles the kernels and starts cuBLAS, which capturing cannot
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        caller.wait_stream(side)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for every stream it has seen."""
    return torch.cuda.Stream(device)


class GraphedSteps:
    """The twin of `decoding.Steps`. It starts the next step before it reads whether to stop, so the GPU never idles."""

    def __init__(
        self, model: Any, cache: Cache, mask: Tensor | None, last_positions: Tensor, keeps_cache: bool, most: int
    ) -> None:
        self.model, self.kept = model, cache if keeps_cache else None
        self.snapshot = Snapshot(model)
        self.first = self.slot = cache.get_seq_length()
        self.end = self.first + most
        self._load([(layer.keys, layer.values) for layer in cache.layers], mask, last_positions + 1)
        if not keeps_cache:
            cache.layers.clear()
        self.report = torch.empty(2, len(self.graph.tokens), dtype=torch.long, pin_memory=last_positions.is_cuda)
        self.reported = torch.cuda.Event()

    def _load(self, held: list[tuple[Any, Any]], mask: Tensor | None, positions: Tensor) -> None:
        """Take a graph with room to spare, and fill it with each layer's latest keys and values."""
        like, needed = held[0][0], min(self.end, self.slot + max(self.slot // 2, _ROOM))
        graph = _idle.pop(self.model, None)
        if not (
            graph is not None
            and graph.cache.capacity >= needed
            and (len(graph.tokens), graph.mask is None) == (len(like), mask is None)
            and graph.fingerprint == _fingerprint(self.model)
        ):
            del graph
            graph = _Graph(self.model, like, -(-needed // 512) * 512, padded=mask is not None)
        for ring, (keys, values) in zip(graph.cache.layers, held, strict=True):
            size = ring.get_max_length()
            count = min(keys.shape[2], size)
            index = (
                slice(count)
                if count == self.slot
                else torch.arange(-count, 0, device=keys.device).add(self.slot) % size
            )
            start = keys.shape[2] - count
            ring.keys[:, :, index], ring.values[:, :, index] = keys[:, :, start:], values[:, :, start:]
        graph.cache.slot.fill_(self.slot)
        graph.positions.copy_(positions)
        if graph.mask is not None and mask is not None:
            graph.mask.fill_(True)[:, : mask.shape[1]] = mask != 0
        self.graph = graph

    def advance(self, tokens: Tensor, unfinished: Tensor, streamer: Any) -> Tensor | None:
        self.report.copy_(torch.stack((tokens, unfinished)), non_blocking=True)
        self.reported.record(torch.cuda.current_stream(tokens.device))
        # The check before the replay keeps it off freed memory. The one after it sees what the streamer did.
        if self.slot < self.end and (replays := self.snapshot.is_current()):
            if self.slot == self.graph.cache.capacity:
                self._grow()
            self.graph.tokens.copy_(tokens[:, None])
            logits = self.graph.replay()
        self.reported.synchronize()
        if streamer is not None:
            streamer.put(self.report[0].clone())
        if self.slot == self.end or not self.report[1].any():
            return None
        if not replays or (streamer is not None and not self.snapshot.is_current()):
            raise ModelChanged
        self.slot += 1
        return logits

    def _grow(self) -> None:
        old = self.graph
        held = [
            (layer.keys.roll(-self.slot, dims=2), layer.values.roll(-self.slot, dims=2))
            if layer.get_max_length() < self.slot
            else (layer.keys, layer.values)
            for layer in old.cache.layers
        ]
        self._load(held, old.mask, old.positions)

    def hand_over(self) -> Cache:
        """Stop replaying, and return a cache for the plain steps. A step that was started ahead is left out."""
        if self.kept is not None:
            self.finish()
            return self.kept
        cache = DynamicCache(config=self.model.config)
        for layer, ring in zip(cache.layers, self.graph.cache.layers, strict=True):
            size = ring.get_max_length()
            held = torch.arange(max(0, self.slot - size), self.slot, device=ring.keys.device) % size
            layer.update(ring.keys[:, :, held], ring.values[:, :, held])
            if layer.is_sliding:
                layer.cumulative_length = self.slot
        return cache

    def finish(self) -> None:
        if self.kept is not None and self.slot > self.first:
            new = slice(self.first, self.slot)
            for index, ring in enumerate(self.graph.cache.layers):
                self.kept.update(ring.keys[:, :, new], ring.values[:, :, new], index)
        if self.graph.fingerprint is not None and self.graph.bytes <= _KEPT_BYTES:
            _idle[self.model] = self.graph
