"""How a model's weights came about. It is stored in config.json, and the model card puts it into words.

Each step is a dict with an `event`:
    initialized   drawn at random
    unknown       loaded from a checkpoint without a record
    converted     with `source`, `layout`, and where known `base_model` and `license` (the source card's fields)
    edited        with a `note`: surgery, quantization or a new head
    trained       with `details`, the trainer's own rows
    changed       the weights differ, and nothing reported why
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .stored_files import check_format

FORMAT_VERSION = 1  # of the whole checkpoint: its config's fields and its tensors' names, as well as this record
_SAMPLE_SIZE = 64
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Step = dict[str, Any]
NamedTensors = Iterable[tuple[str, Tensor]]


def check_record(record: Any) -> None:
    """Refuse a config's `provenance` field if it is from a later format, or malformed."""
    if isinstance(record, Mapping):
        check_format("This model", record.get("version", 1), FORMAT_VERSION)
        steps = record.get("steps") or []
        if not isinstance(steps, list) or not all(isinstance(step, Mapping) and "event" in step for step in steps):
            raise ValueError("The `provenance` in config.json is damaged. Restore that field, or remove it.")


def stored_steps(record: Any) -> list[Step]:
    """The steps in a config's `provenance` field."""
    steps = record.get("steps") if isinstance(record, Mapping) else None
    return list(steps or [{"event": "unknown"}])


def as_record(steps: list[Step], parameters: int) -> dict[str, Any]:
    """The value of a config's `provenance` field."""
    return {"version": FORMAT_VERSION, "parameters": parameters, "steps": steps}


class History:
    """The steps so far, and a few values of each weight, by which any loop's training is noticed at no cost to it."""

    def __init__(self, steps: list[Step], weights: NamedTensors) -> None:
        self.steps = steps
        self.training: list[Step] = []
        self.samples = _sample(weights)

    def record_training(self, details: Mapping[str, Any], weights: NamedTensors) -> None:
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in details.items()}
        self.training = [{"event": "trained", "details": plain}]
        self.samples = _sample(weights)

    def steps_up_to(self, weights: NamedTensors, cause: Step | None = None) -> list[Step]:
        """The steps that led to `weights`. If these have changed since the last step, `cause` says why."""
        now = _sample(weights)
        shared = self.samples.keys() & now.keys()
        # Weights that were sharded since cannot be compared, and a model is sharded in order to be trained.
        changed = any(not _equal_but_for_type(self.samples[key], now[key]) for key in shared) or (
            not shared and bool(self.samples) and not self.training
        )
        steps = self.steps + self.training
        if changed and (cause or steps[-1]["event"] != "changed"):
            steps.append(cause or {"event": "changed"})
        return steps


def _sample(weights: NamedTensors) -> dict[tuple[str, int], Tensor]:
    samples = {}
    for name, weight in weights:
        weight = weight.detach()
        weight = weight.to_local() if hasattr(weight, "to_local") else weight
        if type(weight) is Tensor and weight.dtype in _FLOAT_TYPES and not weight.is_meta and weight.is_contiguous():
            # One run of values touches one page of a memory-mapped file.
            start = max(0, weight.numel() // 2 - _SAMPLE_SIZE)
            samples[name, weight.numel()] = weight.view(-1)[start : start + _SAMPLE_SIZE].to("cpu", copy=True)
    return samples


def _equal_but_for_type(before: Tensor, now: Tensor) -> bool:
    return any(torch.equal(before.to(dtype).to(now.dtype), now) for dtype in _FLOAT_TYPES)
