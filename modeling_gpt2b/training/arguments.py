"""`TrainingArguments` with the GPT-2B recipe as its defaults."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainingArguments

from ..data.options import option
from ..saving import hide_hub_token

PRETRAINING_RATE, FINE_TUNING_RATE, ADAPTER_RATE = 6e-4, 5e-5, 3e-4
WARMUP_SHARE, MAX_WARMUP_STEPS = 0.05, 10_000
FLOOR = 0.1
# Checkpointing has the second name from Transformers 5.27 on.
LOW_MEMORY = {
    "bf16_weights": True,
    "optimizer_bits": 8,
    "gradient_checkpointing": True,
    "activation_checkpointing": True,
}


def check_counts(values: Mapping[str, Any]) -> None:
    """Of the settings in `values`, those that count something must be positive."""
    counts = "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps ema_every lora_rank"
    for name in [*counts.split(), "max_nonfinite_steps", "fsdp_size", "tp_size", "pp_size"]:
        if values.get(name, 1) < 1:
            raise ValueError(f"{name} must be at least 1, not {values[name]}.")


@dataclass(repr=False)  # Transformers' own repr hides the token
class GPT2BTrainingArguments(TrainingArguments):
    output_dir: str = option("trainer_output", "The folder for the model and its checkpoints.")
    learning_rate: float | None = option(None, "Peak rate. Default: 6e-4, or 5e-5 to fine-tune, or 3e-4 with LoRA.")
    lr_scheduler_type: str = option("cosine_with_min_lr", "The schedule. Default: cosine down to 0.1 of the peak.")
    warmup_steps: float = option(WARMUP_SHARE, "Steps of warm-up, or a share below 1. Default: 5%%, at most 10,000.")
    optim: str = option("adamw_torch_fused", "muon, or any optimizer that Transformers knows.")
    weight_decay: float = option(0.1, "Decay of matrices. Biases, norms and embeddings get none.")
    adam_beta2: float = option(0.95, "AdamW's second beta.")
    bf16: bool | None = option(None, "bf16 mixed precision. Default: wherever it is faster.")
    logging_steps: float = option(10, "Steps between log entries, or a share of the run below 1.")
    save_total_limit: int | None = option(2, "How many checkpoints to keep.")
    save_minutes: float = option(30, "Also save when the last checkpoint is this old. 0 switches that off.")
    max_nonfinite_steps: int = option(10, "Stop after this many steps in a row with a NaN or infinite loss.")

    ema: bool = option(False, "Keep an exponential moving average of the weights.")
    ema_decay: float = option(0.9999, "The average's decay per update.")
    ema_every: int = option(1, "Optimizer steps between updates of the average.")
    eval_with_ema: bool = option(False, "Evaluate the average and not the latest weights.")

    low_memory: bool = option(False, "bf16 weights, 8-bit optimizer state and activation checkpointing.")
    bf16_weights: bool = option(False, "Hold the weights in bf16, and update them with stochastic rounding.")
    optimizer_bits: int = option(32, "Bits per value of AdamW's state: 32 or 8.")
    compress_activations: bool = option(False, "Hold the activations saved for the backward pass in 8 bits.")
    offload: bool = option(False, "Keep weights, gradients and optimizer state in host memory. Needs a GPU.")
    fp8: bool = option(False, "Multiply in fp8. Needs an H100 or newer, and torchao.")

    fsdp_size: int = option(1, "Processes that share one copy of the weights by FSDP2. --fsdp means all of them.")
    tp_size: int = option(1, "Processes that split each layer (tensor parallelism).")
    pp_size: int = option(1, "Processes that each run a part of the layers (pipeline parallelism).")

    if TYPE_CHECKING:  # inherited fields that are set here, which mypy cannot see
        fp16: bool = False
        use_cpu: bool = False
        per_device_train_batch_size: int = 8
        ddp_find_unused_parameters: bool | None = None
        fsdp: str | None = None
        lr_scheduler_kwargs: dict[str, float] | None = None

    def __post_init__(self) -> None:
        # These two depend on the model, so the trainer has the last word on them.
        self.rate_is_default = self.learning_rate is None
        launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        self.precision_is_default = self.bf16 is None and not self.fp16 and launcher_precision == "no"
        self.learning_rate = PRETRAINING_RATE if self.learning_rate is None else self.learning_rate
        self.bf16 = bool(self.bf16)

        self.requested_batch_size: int | None = None  # set where resuming has overruled it
        self.muon = self.optim == "muon"
        self.optim = "adamw_torch_fused" if self.muon else self.optim
        self.ema = self.ema or self.eval_with_ema
        if self.low_memory:
            self.__dict__.update(LOW_MEMORY)
        # Without use_cpu, accelerate starts no process group on a machine that has no accelerator.
        self.use_cpu = self.use_cpu or not torch.accelerator.is_available()
        if self.ddp_find_unused_parameters is None:
            self.ddp_find_unused_parameters = False
        # accelerate's FSDP does not run on CPUs or beside a pipeline, so both ways of asking for it lead to ours.
        shard_over_all = bool(self.fsdp) or os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"
        self.fsdp = None
        self._check(shard_over_all)

        super().__post_init__()
        hide_hub_token(self)
        if shard_over_all and self.fsdp_size == 1:
            self.fsdp_size = self.data_parallel_size
        if self.n_gpu > 1:  # Trainer would fall back on nn.DataParallel, which multiplies the batch
            warnings.warn(f"Using 1 of {self.n_gpu} GPUs. Start with torchrun to use them all.", stacklevel=2)
            self._n_gpu = 1
        if self.lr_scheduler_type == "cosine_with_min_lr" and not self.lr_scheduler_kwargs:
            self.lr_scheduler_kwargs = {"min_lr_rate": FLOOR}

    def _check(self, shard_over_all: bool) -> None:
        check_counts(vars(self))
        compact = self.bf16_weights or self.optimizer_bits == 8
        problems = {
            f"learning_rate must be finite and not negative, not {self.learning_rate}.": (
                not 0 <= (self.learning_rate or 0) < math.inf
            ),
            "The run has no steps: max_steps or num_train_epochs must be above 0.": (
                self.max_steps == 0 or (self.max_steps < 0 and self.num_train_epochs <= 0)
            ),
            f"ema_decay must be at least 0 and below 1, not {self.ema_decay}.": not 0 <= self.ema_decay < 1,
            f"optimizer_bits must be 32 or 8, not {self.optimizer_bits}.": self.optimizer_bits not in (8, 32),
            "low_memory, bf16_weights and optimizer_bits=8 work with AdamW only. Leave optim at its default.": (
                compact and (self.muon or self.optim not in ("adamw_torch", "adamw_torch_fused"))
            ),
            "fp16 works with neither bf16 weights nor a sharded model. Use bf16.": (
                self.fp16 and (self.bf16_weights or self.is_sharded or shard_over_all)
            ),
            "fp16 needs a GPU, and this run has none. Use bf16, or neither.": self.fp16 and self.use_cpu,
            "Activation checkpointing, which low_memory includes, leaves nothing to compress. Drop one of them.": (
                self.compress_activations
                and (self.gradient_checkpointing or self.__dict__.get("activation_checkpointing"))
            ),
            "Checkpoints need one folder that all machines share. Drop save_on_each_node.": self.save_on_each_node,
            "ignore_data_skip would repeat data, and resuming costs nothing here. Drop it.": self.ignore_data_skip,
            "offload moves state from a GPU to the host, and this run has no GPU. Use low_memory.": (
                self.offload and self.use_cpu
            ),
            "GPT2BTrainer shards by fsdp, fsdp_size, tp_size, pp_size and offload. For deepspeed, fsdp_config or "
            "parallelism_config, use Transformers' Trainer.": bool(
                self.deepspeed or self.fsdp_config or self.parallelism_config
            ),
            "auto_find_batch_size would change the global batch. `gpt2b inspect` predicts what fits.": (
                self.auto_find_batch_size
            ),
        }
        for message, applies in problems.items():
            if applies:
                raise ValueError(message)

    def get_warmup_steps(self, num_training_steps: int) -> int:
        if self.warmup_steps == WARMUP_SHARE:  # rounded down, since warm-up starts with a step that learns nothing
            return min(int(num_training_steps * WARMUP_SHARE), MAX_WARMUP_STEPS)
        return super().get_warmup_steps(num_training_steps)

    @property
    def is_sharded(self) -> bool:
        """Whether a process holds less than the whole model. Plain data parallelism is `Trainer`'s own DDP."""
        return self.offload or self.tp_size * self.pp_size * self.fsdp_size > 1

    @property
    def place_model_on_device(self) -> bool | None:
        return False if self.is_sharded else None

    @property
    def data_parallel_size(self) -> int:
        """How many processes read different data."""
        if self.world_size % (self.tp_size * self.pp_size * self.fsdp_size):
            raise ValueError(
                f"tp_size × pp_size × fsdp_size is {self.tp_size * self.pp_size * self.fsdp_size}, which does not "
                f"divide the {self.world_size} processes. Start a multiple of it with torchrun or accelerate launch."
            )
        return self.world_size // (self.tp_size * self.pp_size)

    @property
    def global_batch_size(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.data_parallel_size

    def set_global_batch_size(self, sequences: int) -> None:
        """Accumulate up to `sequences` per step, with no more per device than now."""
        each, left_over = divmod(sequences, self.data_parallel_size)
        if left_over or not each:
            raise ValueError(
                f"A batch of {sequences} sequences cannot be shared evenly by {self.data_parallel_size} processes. "
                "Use a number of processes that divides it."
            )
        size = max(size for size in range(1, self.per_device_train_batch_size + 1) if each % size == 0)
        self.per_device_train_batch_size, self.gradient_accumulation_steps = size, each // size

    def choose_precision(self, width: int) -> None:
        if self.precision_is_default:
            self.mixed_precision = fastest_precision(self.device, width, not (self.bf16_weights or self.is_sharded))
            self.bf16, self.fp16 = self.mixed_precision == "bf16", self.mixed_precision == "fp16"


def fastest_precision(device: torch.device, width: int, allow_fp16: bool = True) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16" if allow_fp16 else "no"
    # In a narrow model the casts cost as much as the products save.
    return "bf16" if device.type == "cpu" and cpu_has_bf16() and width >= 256 else "no"


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
