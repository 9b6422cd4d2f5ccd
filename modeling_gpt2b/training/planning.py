"""Defaults that follow from the model and the machine, and the report of `gpt2b inspect`."""

from typing import Any

import torch

from ..configuration_gpt2b import GPT2BConfig
from ..pretrained import default_device, load_config
from .arguments import fastest_precision
from .evaluation import DEFAULT_CONTEXT, check_length
from .memory import GIB, Setting, inference_memory, parameters_by_part, training_memory

BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}  # on each device at once


def stored_config(name: str, overrides: dict[str, Any]) -> GPT2BConfig:
    config = load_config(name)
    for field, value in overrides.items():
        if not hasattr(config, field):
            raise ValueError(f"--set: the config has no field {field!r}. docs/model.md lists the fields.")
        setattr(config, field, value)
    config.validate()
    return config


def window_length(config: GPT2BConfig, wanted: int | None) -> int:
    """Pretraining takes the whole context by default, or the later positions would stay random."""
    context = config.max_position_embeddings
    length = wanted if wanted is not None else min(context, DEFAULT_CONTEXT) if config.name_or_path else context
    check_length(config, length, "--max-length")
    return length


def default_batch_size(length: int, device: str, low_memory: bool) -> int:
    return 1 if low_memory else min(max(BATCH_TOKENS.get(device, 2048) // length, 1), 8)


def describe(
    config: GPT2BConfig,
    max_length: int | None = None,
    lora_rank: int = 0,
    arguments: dict[str, Any] | None = None,
    processes: int = 1,
    device: str | None = None,
) -> dict[str, Any]:
    """Parameters by part, and GiB to run and to train. `arguments` are fields of `GPT2BTrainingArguments`."""
    arguments = arguments or {}
    kind, length = torch.device(device or default_device()).type, window_length(config, max_length)
    mixed = arguments.get("fp16") or arguments.get("bf16")
    if mixed is None:
        mixed = kind == "cuda" or fastest_precision(torch.device(kind), config.hidden_size) != "no"

    def setting(given: dict[str, Any], rank: int) -> Setting:
        batch = default_batch_size(length, kind, given.get("low_memory", False))
        sharing = processes // given.get("tp_size", 1) // given.get("pp_size", 1) if given.get("fsdp") else 1
        usual = {"per_device_train_batch_size": batch, "fsdp_size": max(sharing, 1)}
        return Setting.of(usual | given, length, rank, mixed, kind)

    def in_gib(sizes: dict[str, float]) -> dict[str, float]:
        return {name: round(size / GIB, 2) for name, size in sizes.items()}

    chosen, parts = setting(arguments, lora_rank), parameters_by_part(config)
    uses = training_memory(config, chosen)
    lean = arguments | {"low_memory": True}
    others = {"low_memory": setting(lean, 0), "lora_and_low_memory": setting(lean, lora_rank or 16)}
    return {
        "parameters": sum(parts.values()),
        "parameters_by_part": parts,
        "gib_to_run": in_gib(inference_memory(config, length)),
        "training_batch": f"{chosen.batch_size} × {length} tokens on each {kind}",
        "gib_to_train": in_gib({"peak": sum(uses.values())} | uses),
        "gib_to_train_with": in_gib(
            {name: sum(training_memory(config, each).values()) for name, each in others.items()}
        ),
    }
