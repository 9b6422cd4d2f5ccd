"""How much memory a run will need, how much there is, and which setting would fit."""

import copy
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from ..configuration_gpt2b import GPT2BConfig
from ..modeling_gpt2b import GPT2BForCausalLM
from .arguments import LOW_MEMORY

GIB = 2**30
RUNTIME = 0.6 * GIB  # Python, PyTorch and the kernels; on a GPU, its context and workspaces
LOSS_ROWS = {"cpu": 512, "cuda": 4096}


@dataclass(frozen=True)
class Setting:
    """What decides a run's memory on each device."""

    max_length: int
    batch_size: int = 1
    lora_rank: int = 0
    bf16_weights: bool = False
    optimizer_bits: int = 32
    checkpointing: bool = False
    compress_activations: bool = False
    ema: bool = False
    muon: bool = False
    offload: bool = False
    mixed_precision: bool = False
    fsdp_size: int = 1
    tp_size: int = 1
    pp_size: int = 1
    device: str = "cpu"

    @classmethod
    def of(cls, arguments: dict[str, Any], max_length: int, lora_rank: int, mixed: bool, device: str) -> "Setting":
        """From fields of `GPT2BTrainingArguments`, which need not be ones that this machine can run."""
        arguments = arguments | (LOW_MEMORY if arguments.get("low_memory") else {})
        same = "bf16_weights optimizer_bits compress_activations ema muon offload fsdp_size tp_size pp_size"
        return cls(
            max_length,
            arguments["per_device_train_batch_size"],
            lora_rank,
            checkpointing=any(arguments.get(f"{name}_checkpointing") for name in ("gradient", "activation")),
            mixed_precision=mixed,
            device=device,
            **{name: arguments[name] for name in same.split() if name in arguments},
        )


def parameters_by_part(config: GPT2BConfig) -> dict[str, int]:
    with torch.device("meta"):
        model = GPT2BForCausalLM(copy.deepcopy(config))
    parts = dict.fromkeys(["token_embedding", "positions", "attention", "mlp", "norms", "head"], 0)
    keys = {"norm": "norms", "embed_tokens": "token_embedding", "_attn": "attention", "mlp": "mlp", "lm_head": "head"}
    for name, weight in model.named_parameters():
        parts[next((part for key, part in keys.items() if key in name), "positions")] += weight.numel()
    return parts


def inference_memory(config: GPT2BConfig, length: int, batch_size: int = 1) -> dict[str, float]:
    """Bytes of weights plus a cache of `length` tokens, for each type of weight."""
    parts = parameters_by_part(config)
    total, in_blocks = sum(parts.values()), parts["attention"] + parts["mlp"]
    held = sum(
        min(length, config.sliding_window) if kind == "sliding_attention" else length for kind in config.layer_types
    )
    cache = 2 * batch_size * held * config.num_key_value_heads * config.head_dim
    quantized = {
        name: size * in_blocks + 2 * (total - in_blocks + cache) for name, size in (("int8", 1.03), ("int4", 0.57))
    }
    return {"float32": 4 * (total + cache), "bfloat16": 2 * (total + cache)} | quantized


def training_memory(config: GPT2BConfig, setting: Setting) -> dict[str, float]:
    """Bytes on each device at the peak, by use."""
    parts = parameters_by_part(config)
    width, layers = config.hidden_size, config.num_hidden_layers / setting.pp_size
    in_blocks = (parts["attention"] + parts["mlp"]) / setting.tp_size / setting.pp_size
    gathered = in_blocks + sum(parts.values()) - parts["attention"] - parts["mlp"]
    held = 0 if setting.offload else gathered / setting.fsdp_size
    size = 2 if setting.bf16_weights else 4
    narrow = 2 if setting.bf16_weights or setting.mixed_precision else 4
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    inner = config.intermediate_size * (config.num_experts_per_tok if config.num_experts else 1)
    sides = 4 * width + 2 * queries + 2 * keys + (2 + config.gated_mlp) * (width + inner)
    trained = setting.lora_rank * sides * layers if setting.lora_rank else held
    trained_size = 4 if setting.lora_rank else size

    tokens = setting.batch_size * setting.max_length
    if setting.pp_size > 1:  # one row for each stage is under way at a time
        tokens = min(setting.batch_size, setting.pp_size) * setting.max_length
    split = narrow * (2 * queries + 2 * keys + (2 + 2 * config.gated_mlp) * inner) / setting.tp_size
    per_block = tokens * (2 * (size + narrow) * width + split)
    if setting.lora_rank:  # each adapter saves its own copy of its input
        per_block += tokens * narrow * (4 * width + queries + inner)
    # Under autocast PyTorch's products keep a narrow copy of their weights for the backward pass. Our CPU ones do not.
    keeps_casts = narrow < size and setting.fsdp_size == 1 and (setting.device != "cpu" or setting.lora_rank)
    casts = narrow * in_blocks / layers if keeps_casts else 0
    if setting.checkpointing:
        activations = layers * tokens * width * size + 2 * (per_block + casts)
    else:
        activations = layers * (per_block * (0.5 if setting.compress_activations else 1) + casts) + per_block
    head = config.vocab_size * width
    loss_rows = min(tokens, LOSS_ROWS.get(setting.device, tokens))
    head_and_loss: float = loss_rows * config.vocab_size * (narrow + 4) + head * (
        narrow + (0 if setting.lora_rank else 8)
    )
    if setting.fsdp_size > 1 or setting.offload:  # the embeddings and two blocks are whole at a time
        head_and_loss += (narrow + 4) * (gathered - in_blocks + 2 * in_blocks / layers)
    gradients = trained * trained_size
    return {
        "weights": held * size + (trained * 4 if setting.lora_rank else 0),
        "gradients": gradients,
        "optimizer": trained * setting.optimizer_bits / 4 - (4 * in_blocks * held / gathered if setting.muon else 0),
        "moving_average": 4 * trained * setting.ema,
        "activations": activations,
        "head_and_loss": head_and_loss,
        "runtime": RUNTIME,
    }


def check_fit(config: GPT2BConfig, setting: Setting, available: float) -> float:
    """The bytes that `setting` needs. If they are too many, the error names the nearest setting that fits."""
    needed = sum(training_memory(config, setting).values())
    if needed <= available:
        return needed
    advice = "Nothing smaller fits either: spread it over more devices with --fsdp, or choose a smaller model."
    for flags, smaller in _smaller_settings(setting):
        if (less := sum(training_memory(config, smaller).values())) <= 0.95 * available:
            advice = f"With {flags} it would need about {less / GIB:.1f} GiB."
            break
    raise MemoryError(
        f"This run needs about {needed / GIB:.1f} GiB, and {available / GIB:.1f} GiB is free. {advice} "
        "--ignore-memory starts it regardless."
    )


def _smaller_settings(setting: Setting) -> Iterator[tuple[str, Setting]]:
    """Each gives up one thing more than the one before it."""
    steps: list[tuple[str, dict[str, Any]]] = [
        ("--per-device-train-batch-size 1", {"batch_size": 1}),
        ("--gradient-checkpointing", {"checkpointing": True}),
        ("--low-memory", {"bf16_weights": True, "optimizer_bits": 8, "muon": False}),
        ("--ema false", {"ema": False}),
        ("--lora", {"lora_rank": setting.lora_rank or 16}),
        ("--max-length 512", {"max_length": min(setting.max_length, 512)}),
    ]
    flags: list[str] = []
    for flag, changes in steps:
        if (smaller := replace(setting, **changes)) != setting:
            setting = smaller
            flags = [each for each in flags if (each, flag) != ("--gradient-checkpointing", "--low-memory")] + [flag]
            yield " ".join(flags), setting


def available_memory(device: torch.device) -> float:
    """Bytes that this process can use in all, within a container's limit."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    available = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(path).is_file() and (limit := Path(path).read_text().strip()).isdigit():
            available = min(available, int(limit))
    return available


def peak_memory(device: torch.device) -> float:
    """The most bytes that this process has held."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # On Linux, `ru_maxrss` starts at the peak of the process that started this one, such as a notebook's.
    if sys.platform == "linux" and (own := re.search(rb"VmHWM:\s+(\d+)", Path("/proc/self/status").read_bytes())):
        return 1024 * int(own[1])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
