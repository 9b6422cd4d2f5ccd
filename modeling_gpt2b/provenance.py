"""How a model's weights came about. It is stored in config.json, and the model card puts it into words.

Each step is a dict with an `event`:
    initialized   at random
    unknown       loaded from a checkpoint without a record
    converted     with `source`, `layout`, and where known `base_model` and `license` (the source card's fields)
    edited        with a `note`: surgery, quantization or a new head
    trained       with `details`, the trainer's own rows
    changed       the weights differ from the last step's checksums, and nothing reported why
    unchecked     saved again, with no checksums to compare
"""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .stored_files import WRAPPER_NAMES, check_format

try:
    import xxhash
except ImportError:  # remote code can do without, and its card then says that the weights were not checked
    xxhash = None  # type: ignore[assignment]

FORMAT_VERSION = 1  # of the whole checkpoint: its config's fields and its tensors' names, as well as this record
_CHUNK_SIZE = 2**18  # values that are converted and hashed at once, so that they stay in the CPU's cache

Step = dict[str, Any]
NamedTensors = Iterable[tuple[str, Tensor]]
Checksums = dict[str, str]  # of the "decoder" and of the "head", since either can be loaded without the other


def check_record(record: Any) -> None:
    """Refuse a config's `provenance` field if it is from a later format, or malformed."""
    if isinstance(record, Mapping):
        check_format("This model", record.get("version", 1), FORMAT_VERSION)
        steps = record.get("steps") or []
        has_steps = isinstance(steps, list) and all(isinstance(step, Mapping) and "event" in step for step in steps)
        if not has_steps or not isinstance(record.get("checksums", {}), Mapping):
            raise ValueError("The `provenance` in config.json is damaged. Restore that field, or remove it.")


def stored_steps(record: Any) -> list[Step]:
    """The steps in a config's `provenance` field."""
    steps = record.get("steps") if isinstance(record, Mapping) else None
    return list(steps or [{"event": "unknown"}])


def stored_checksums(record: Any) -> Checksums:
    """The checksums in a config's `provenance` field."""
    return dict(record.get("checksums", {})) if isinstance(record, Mapping) else {}


def as_record(steps: list[Step], parameters: int, checksums: Checksums) -> dict[str, Any]:
    """The value of a config's `provenance` field."""
    return {"version": FORMAT_VERSION, "parameters": parameters, "steps": steps, "checksums": checksums}


@dataclass
class History:
    """The steps so far, and the checksums of the weights that they led to. Any later change shows against those."""

    steps: list[Step]
    checksums: Checksums
    training: list[Step] = field(default_factory=list)

    def record_training(self, details: Mapping[str, Any], checksums: Checksums) -> None:
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in details.items()}
        self.training, self.checksums = [{"event": "trained", "details": plain}], checksums

    def steps_up_to(self, checksums: Checksums, cause: Step | None = None) -> list[Step]:
        """The steps that led to weights with these checksums. If they have changed, `cause` says why."""
        steps = self.steps + self.training
        if checksums and checksums.items() <= self.checksums.items():
            return steps
        if any(self.checksums.get(part, checksum) != checksum for part, checksum in checksums.items()):
            step = cause or {"event": "changed"}
        elif self.training:  # a trainer reported on a sharded model, and now saves it
            return steps
        else:
            step = cause or {"event": "unchecked"}
        last = steps[-1]["event"]
        is_implied = step == steps[-1] or (step["event"] == "unchecked" and last in ("unknown", "changed"))
        return steps if is_implied and not cause else [*steps, step]


def part_of(name: str) -> str:
    """Which checksum covers a weight, by its name in a model that has a head."""
    return "decoder" if name.startswith("model.") else "head"


def weight_hash(name: str, weight: Tensor) -> int:
    """XXH3 of a weight's name and values. Widening a half-precision weight changes no value, and so not the hash."""
    digest = xxhash.xxh3_64(".".join(part for part in name.split(".") if part not in WRAPPER_NAMES).encode())
    for chunk in weight.detach().reshape(-1).split(_CHUNK_SIZE):
        chunk = chunk.cpu()
        digest.update((chunk.float() if chunk.is_floating_point() else chunk).contiguous().numpy())
    return digest.intdigest()


def combine_hashes(hashes: Mapping[str, int]) -> Checksums:
    """A model's checksums, from the hash of each of its weights."""
    totals: dict[str, int] = {}
    for name, value in hashes.items():
        totals[part_of(name)] = totals.get(part_of(name), 0) ^ value
    return {part: f"{total:016x}" for part, total in totals.items()}


def checksums_of(weights: NamedTensors) -> Checksums:
    """Empty if the values are not all at hand: on the meta device, offloaded or sharded."""
    tensors = {name: weight.detach() for name, weight in weights}
    if xxhash is None or any(type(tensor) is not Tensor or tensor.is_meta for tensor in tensors.values()):
        return {}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return combine_hashes(dict(zip(tensors, pool.map(weight_hash, tensors, tensors.values()), strict=True)))
