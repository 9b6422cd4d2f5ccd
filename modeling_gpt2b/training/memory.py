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
from ..gpu_attention import FEWEST_FLEX_QUERIES
from ..gpu_support import has_triton
from ..loss import CHUNK_ROWS, has_chunked_loss
from ..modeling_gpt2b import GPT2BForCausalLM
from ..quantization import FORMATS, _replacement
from ..quantization_formats import empty_weight
from ..tiled_attention import FEWEST_GPU_SCORES
from .arguments import LOW_MEMORY, cpu_has_bf16

GIB = 2**30
# Python, PyTorch and the kernels; on a GPU, its context and workspaces.
RUNTIME = {"cpu": 0.7 * GIB, "cuda": 0.6 * GIB}
# PEFT's layers free many temporaries between the tensors that they save, which leaves holes in the heap.
LORA_HEAP_HOLES = 0.5  # as a share of what all blocks save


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

    @property
    def weight_bytes(self) -> int:
        return 2 if self.bf16_weights else 4

    @property
    def matmul_bytes(self) -> int:
        return 2 if self.bf16_weights or self.mixed_precision else 4

    @classmethod
    def of(cls, arguments: dict[str, Any], max_length: int, lora_rank: int, mixed: bool, device: str) -> "Setting":
        """From fields of `GPT2BTrainingArguments`, which need not be ones that this machine can run."""
        given = {name: value for name, value in arguments.items() if value is not None}
        arguments = (LOW_MEMORY if given.get("low_memory") else {}) | given
        checkpointing = given.get("gradient_checkpointing", arguments.get("activation_checkpointing", False))
        same = "bf16_weights optimizer_bits compress_activations ema offload fsdp_size tp_size pp_size"
        return cls(
            max_length,
            arguments["per_device_train_batch_size"],
            lora_rank,
            checkpointing=checkpointing,
            muon=arguments.get("optim") == "muon",
            mixed_precision=mixed,
            device=device,
            **{name: arguments[name] for name in same.split() if name in arguments},
        )


def weight_shapes(config: GPT2BConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in GPT2BForCausalLM(copy.deepcopy(config)).named_parameters()}


def parameters_by_part(config: GPT2BConfig) -> dict[str, int]:
    parts = dict.fromkeys(["token_embedding", "positions", "attention", "mlp", "norms", "head"], 0)
    keys = {"norm": "norms", "embed_tokens": "token_embedding", "_attn": "attention", "mlp": "mlp", "lm_head": "head"}
    for name, shape in weight_shapes(config).items():
        parts[next((part for key, part in keys.items() if key in name), "positions")] += shape.numel()
    return parts


def inference_memory(config: GPT2BConfig, length: int, batch_size: int = 1) -> dict[str, float]:
    """Bytes of weights plus a cache of `length` tokens, for each type of weight."""
    shapes = weight_shapes(config)
    total = sum(shape.numel() for shape in shapes.values())
    held = sum(
        min(length, config.sliding_window) if kind == "sliding_attention" else length for kind in config.layer_types
    )
    cache = 2 * batch_size * held * config.num_key_value_heads * config.head_dim
    quantized: dict[str, float] = {
        format: 2 * cache + sum(_quantized_bytes(name, shape, format) for name, shape in shapes.items())
        for format in FORMATS
    }
    return {"float32": 4 * (total + cache), "bfloat16": 2 * (total + cache), **quantized}


def _quantized_bytes(name: str, shape: torch.Size, format: str) -> int:
    """By the quantizer's own rules. What it leaves alone is counted as bf16."""
    module_name, _, leaf = name.rpartition(".")
    if leaf != "weight" or (replacement := _replacement(module_name, shape, format)) is None:
        return 2 * shape.numel()
    return sum(part.nbytes for part in empty_weight(shape[0], shape[1], replacement[1], torch.device("meta")))


def training_memory(config: GPT2BConfig, setting: Setting) -> dict[str, float]:
    """Bytes on each device at the peak, by use."""
    parts = parameters_by_part(config)
    width, layers = config.hidden_size, config.num_hidden_layers / setting.pp_size
    in_blocks = (parts["attention"] + parts["mlp"]) / setting.tp_size / setting.pp_size
    gathered = in_blocks + sum(parts.values()) - parts["attention"] - parts["mlp"]
    held = 0 if setting.offload else gathered / setting.fsdp_size
    size, narrow, on_cpu = setting.weight_bytes, setting.matmul_bytes, setting.device == "cpu"
    adapted = _adapted_layers(config)
    trained = setting.lora_rank * sum(map(sum, adapted)) * layers if setting.lora_rank else held
    trained_size = 4 if setting.lora_rank else size

    tokens = setting.batch_size * setting.max_length
    if setting.pp_size > 1:  # one row for each stage is under way at a time
        tokens = min(setting.batch_size, setting.pp_size) * setting.max_length
    per_block = tokens * (_saved_on_cpu if on_cpu else _saved_on_gpu)(config, setting)
    # Under autocast PyTorch's products keep a narrow copy of their weights for the backward pass. Our CPU ones do not.
    casts = 0.0
    if narrow < size and setting.fsdp_size == 1 and not on_cpu:
        casts = narrow * in_blocks / layers
    elif narrow < size and setting.fsdp_size == 1 and setting.lora_rank:
        casts = narrow * sum(inputs * outputs for inputs, outputs in adapted)
    if setting.checkpointing:
        activations = layers * tokens * width * size + 2 * (per_block + casts)
    else:
        activations = layers * (per_block * (0.5 if setting.compress_activations else 1) + casts) + per_block
    if on_cpu and setting.lora_rank:
        activations += LORA_HEAP_HOLES * layers * per_block
    head_and_loss = (_loss_on_cpu if on_cpu else _loss_on_gpu)(config, setting, tokens)
    if setting.fsdp_size > 1 or setting.offload:  # the embeddings and two blocks are whole at a time
        head_and_loss += (narrow + 4) * (gathered - in_blocks + 2 * in_blocks / layers)
    return {
        "weights": held * size + (trained * 4 if setting.lora_rank else 0),
        "gradients": trained * trained_size,
        "optimizer": trained * setting.optimizer_bits / 4 - (4 * in_blocks * held / gathered if setting.muon else 0),
        "moving_average": 4 * trained * setting.ema,
        "activations": activations,
        "head_and_loss": head_and_loss,
        "runtime": RUNTIME["cpu" if on_cpu else "cuda"],
    }


def _widths(config: GPT2BConfig) -> tuple[int, int, int, int]:
    """Values per token in the residual stream, the queries, the keys, and the MLP or its chosen experts."""
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    inner = config.intermediate_size * (config.num_experts_per_tok if config.num_experts else 1)
    return config.hidden_size, queries, keys, inner


def _adapted_layers(config: GPT2BConfig) -> list[tuple[int, int]]:
    """The inputs and outputs of each linear layer in a block that gets an adapter. Experts get none."""
    width, queries, keys, inner = _widths(config)
    mlp = [] if config.num_experts else [(width, inner)] * (1 + config.gated_mlp) + [(inner, width)]
    return [(width, queries), (width, keys), (width, keys), (queries, width), *mlp]


def _saved_on_cpu(config: GPT2BConfig, setting: Setting) -> float:
    """Bytes that one block saves for the backward pass, for each token."""
    width, queries, keys, inner = _widths(config)
    narrow, rank = setting.matmul_bytes, setting.lora_rank
    # RMSNorm computes in float32, and keeps its normalized input too if its weight is trained.
    norm = (4 if rank else 8) if config.norm_type == "rmsnorm" else setting.weight_bytes
    whole = 2 * norm * width
    split = narrow * (2 * queries + 2 * keys + (3 if config.gated_mlp else 1) * inner)
    split += norm * (queries + keys) * config.qk_norm
    if config.num_experts:  # the routed rows and their results; the inputs only where the experts are trained
        whole += narrow * (
            config.num_experts_per_tok * width + (config.num_experts_per_tok * width + inner) * (not rank)
        )
    if not rank:
        whole += 2 * narrow * width
    elif narrow == 4:  # adapters share their inputs
        whole += 4 * (width if config.num_experts else 2 * width + inner) + 4 * rank * len(_adapted_layers(config))
    else:  # each adapter casts its input, and saves that copy
        whole += (2 if setting.mixed_precision else 4) * sum(inputs + rank for inputs, _ in _adapted_layers(config))
    return whole + split / setting.tp_size


def _saved_on_gpu(config: GPT2BConfig, setting: Setting) -> float:
    """Bytes that one block saves for the backward pass, for each token."""
    width, queries, keys, inner = _widths(config)
    narrow = setting.matmul_bytes
    has_flash = setting.device == "cuda" and narrow == 2 and config.position_scheme.bias is None
    keys = keys if has_flash else queries  # other kernels get grouped keys repeated
    split = narrow * (2 * queries + 2 * keys + (2 + 2 * config.gated_mlp) * inner)
    split += inner * (config.activation_dropout > 0)  # a mask takes a byte for each value
    has_flex = setting.device == "cuda" and not config.attention_dropout and setting.max_length >= FEWEST_FLEX_QUERIES
    if config.position_scheme.bias and not has_flex and setting.max_length**2 < FEWEST_GPU_SCORES:
        split += narrow * config.num_attention_heads * setting.max_length  # the bias, as a dense mask
    whole = 2 * (setting.weight_bytes + narrow + (config.residual_dropout > 0)) * width
    adapter_inputs = narrow * (4 * width + queries + inner) if setting.lora_rank else 0
    return whole + split / setting.tp_size + adapter_inputs


def _loss_on_cpu(config: GPT2BConfig, setting: Setting, tokens: int) -> float:
    """The head's padded copy, its second gradient, and one chunk of logits."""
    head, logits = config.vocab_size * config.hidden_size, config.vocab_size * min(tokens, CHUNK_ROWS["cpu"])
    widened = 4 if setting.matmul_bytes == 2 and not cpu_has_bf16() else 0  # bf16 matmuls then run in float32
    return (setting.matmul_bytes + widened) * (head + logits) + (
        0 if setting.lora_rank else setting.weight_bytes * head
    )


def _loss_on_gpu(config: GPT2BConfig, setting: Setting, tokens: int) -> float:
    head, narrow = config.vocab_size * config.hidden_size, setting.matmul_bytes
    # A GPU that is not here is taken to have the kernels. One that is here is asked.
    chunks = in_place = setting.device == "cuda"
    if chunks and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
        chunks, in_place = (
            has_chunked_loss(device, torch.bfloat16 if narrow == 2 else torch.float32),
            has_triton(device),
        )
    if not chunks:  # all logits, their float32 log-softmax, and two gradients of that size
        return tokens * config.vocab_size * (narrow + 12) + head * narrow
    logits = config.vocab_size * min(tokens, CHUNK_ROWS["cuda"])
    return logits * (narrow + (0 if in_place else 4)) + head * (narrow + (0 if setting.lora_rank else 8))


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
