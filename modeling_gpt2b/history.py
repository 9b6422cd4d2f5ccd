"""Keeps a model's `History` true through initializing, loading, casting and training."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .provenance import Checksums, History, Step, as_record, checksums_of, part_of, stored_checksums, stored_steps
from .stored_files import some_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel as Base
else:
    Base = object


class HistoryMixin(Base):
    """A model with a head shares one history with its decoder, which can be saved by itself."""

    _history: History

    def post_init(self) -> None:
        super().post_init()
        if self.base_model is not self and isinstance(self.base_model, HistoryMixin):
            self._history = self.base_model._history
        else:
            is_empty = any(parameter.is_meta for parameter in self.parameters())
            self._history = History([{"event": "unknown" if is_empty else "initialized"}], {})
        self._history.checksums |= self._own_checksum()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        record, notes = getattr(model.config, "provenance", None), []
        if new := getattr(model, "_newly_initialized", None):
            notes.append(f"Added, with untrained weights: {some_of(new)}.")
        if (quantizer := getattr(model, "hf_quantizer", None)) and not quantizer.pre_quantized:
            settings = quantizer.quantization_config
            notes.append(f"Quantized to {settings.format}." if hasattr(settings, "format") else "Quantized.")
        model._history.steps = stored_steps(record) + [{"event": "edited", "note": note} for note in notes]
        # Weights that are as stored stay unread, so that loading only maps the files.
        is_as_stored = not notes and not getattr(model, "_was_rounded", False)
        model._history.checksums = stored_checksums(record) if is_as_stored else checksums_of(model._weights().items())
        return loaded

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """PyTorch's route for `to`, `half` and the like. Rounding changes the checksums, and not the history."""
        dtype = self.dtype
        target = fn(torch.empty(0, dtype=dtype)).dtype
        before = self._own_checksum() if target != dtype and target.itemsize < 4 else {}
        result = super()._apply(fn, *args, **kwargs)
        if before and before.items() <= self._history.checksums.items():
            self._history.checksums |= self._own_checksum()
        return result

    def record_training(self, details: Mapping[str, Any]) -> None:
        """Give the card rows about the training that led to the present weights. A later call replaces them."""
        self._history.record_training(details, checksums_of(self._weights().items()))

    def provenance(self, state_dict: dict[str, Tensor] | None = None, cause: Step | None = None) -> dict[str, Any]:
        """How the present weights came about, as config.json will have it. `cause` explains a change, if any."""
        checksums = checksums_of(self._weights(state_dict).items())
        counted = self
        if getattr(self.config, "quantization_config", None) is not None:
            with torch.device("meta"):  # packed weights hide their number
                counted = type(self)(copy.deepcopy(self.config))
        return as_record(self._history.steps_up_to(checksums, cause), counted.num_parameters(), checksums)

    def _weights(self, state_dict: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """By their names in a model with a head. A sharded model's are whole only in the `state_dict` being saved."""
        prefix = "model." if self.base_model is self else ""
        return {prefix + name: (state_dict or {}).get(name, weight) for name, weight in self.named_parameters()}

    def _own_checksum(self) -> Checksums:
        """The decoder answers for its weights, and the model around it for the head's."""
        own = "decoder" if self.base_model is self else "head"
        return checksums_of((name, weight) for name, weight in self._weights().items() if part_of(name) == own)
