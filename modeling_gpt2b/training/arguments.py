"""`TrainingArguments` with the GPT-2B recipe as its defaults.

The fields hold what the user set, so assignment, the setters and `dataclasses.replace` all keep it. What follows from
other fields or from the model is filled in by `resolved`, in a copy.
"""

import copy
import inspect
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import torch
from accelerate.state import AcceleratorState, is_initialized
from transformers import TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig

from ..data.options import option
from ..saving import hide_hub_token

PRETRAINING_RATE, FINE_TUNING_RATE, ADAPTER_RATE = 6e-4, 5e-5, 3e-4
WARMUP_SHARE, MAX_WARMUP_STEPS = 0.05, 10_000
FLOOR = 0.1
CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")  # the second name is from Transformers 5.27 on
LOW_MEMORY = {"bf16_weights": True, "optimizer_bits": 8, **dict.fromkeys(CHECKPOINTING, True)}
FULL_MEMORY = {"bf16_weights": False, "optimizer_bits": 32, **dict.fromkeys(CHECKPOINTING, False)}
# The parameters of Transformers' setters whose fields have other names.
_SETTER_FIELDS = {
    "batch_size": "per_device_train_batch_size",
    "num_epochs": "num_train_epochs",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "epsilon": "adam_epsilon",
    "args": "optim_args",
}


class DefaultFloat(float):
    """A default that may be adapted to the run. The same number from the user is a plain float, and stays."""


class DefaultInt(int):
    """As `DefaultFloat`."""


def check_counts(values: Mapping[str, Any]) -> None:
    """Of the settings in `values`, those that count something must be positive."""
    counts = "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps ema_every lora_rank"
    for name in [*counts.split(), "max_nonfinite_steps", "fsdp_size", "tp_size", "pp_size"]:
        if values.get(name, 1) < 1:
            raise ValueError(f"{name} must be at least 1, not {values[name]}.")


@dataclass(repr=False)  # Transformers' own repr hides the token
class GPT2BTrainingArguments(TrainingArguments):
    output_dir: str = option("trainer_output", "The folder for the model and its checkpoints.")
    per_device_train_batch_size: int = option(DefaultInt(8), "Sequences on each device at once.")
    learning_rate: float | None = option(None, "Peak rate. Default: 6e-4, or 5e-5 to fine-tune, or 3e-4 with LoRA.")
    lr_scheduler_type: str = option("cosine_with_min_lr", "The schedule. Default: cosine down to 0.1 of the peak.")
    warmup_steps: float = option(
        DefaultFloat(WARMUP_SHARE), "Steps of warm-up, or a share below 1. Default: 5%%, at most 10,000."
    )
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
    gradient_checkpointing: bool | None = option(None, "Compute each block again in the backward pass.")
    bf16_weights: bool | None = option(None, "Hold the weights in bf16, and update them with stochastic rounding.")
    optimizer_bits: int | None = option(None, "Bits per value of AdamW's state: 32, the default, or 8.")
    compress_activations: bool = option(False, "Hold the activations saved for the backward pass in 8 bits.")
    offload: bool = option(False, "Keep weights, gradients and optimizer state in host memory. Needs a GPU.")
    fp8: bool = option(False, "Multiply in fp8. Needs an H100 or newer, and torchao.")

    fsdp_size: int = option(1, "Processes that share one copy of the weights by FSDP2. --fsdp means all of them.")
    tp_size: int = option(1, "Processes that split each layer (tensor parallelism).")
    pp_size: int = option(1, "Processes that each run a part of the layers (pipeline parallelism).")

    if TYPE_CHECKING:  # inherited fields that are set here, which mypy cannot see
        fp16: bool = False
        use_cpu: bool = False
        ddp_find_unused_parameters: bool | None = None
        fsdp: str | None = None
        lr_scheduler_kwargs: dict[str, float] | None = None

    def __post_init__(self) -> None:
        if self.learning_rate is None:
            self.learning_rate = DefaultFloat(PRETRAINING_RATE)
        has_floor = "min_lr" in self.lr_scheduler_type
        if not has_floor and self.lr_scheduler_kwargs == {"min_lr_rate": FLOOR}:  # left from the default schedule
            self.lr_scheduler_kwargs = None
        if self.lr_scheduler_type == "cosine_with_min_lr":
            given = self.lr_scheduler_kwargs or {}
            if isinstance(given, dict) and not given.keys() & {"min_lr", "min_lr_rate"}:
                self.lr_scheduler_kwargs = given | {"min_lr_rate": FLOOR}
        # Without use_cpu, accelerate starts no process group on a machine that has no accelerator.
        self.use_cpu = self.use_cpu or not torch.accelerator.is_available()
        if self.ddp_find_unused_parameters is None:
            self.ddp_find_unused_parameters = False
        # accelerate's FSDP does not run on CPUs or beside a pipeline, so both ways of asking for it lead to ours.
        shard_over_all = bool(self.fsdp) or os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"
        self.fsdp = None
        self._with_implied()._check(shard_over_all)

        # Transformers knows no Muon, and would turn checkpointing that nobody set into False.
        kept: dict[str, Any] = {"optim": "muon"} if self.muon else {}
        if all(vars(self).get(name) is None for name in CHECKPOINTING):
            kept |= dict.fromkeys(vars(self).keys() & CHECKPOINTING)
        self.optim = "adamw_torch_fused" if self.muon else self.optim
        super().__post_init__()
        self.__dict__.update(kept)
        hide_hub_token(self)
        if shard_over_all and self.fsdp_size == 1:
            self.fsdp_size = self.data_parallel_size
        if self.n_gpu > 1:  # Trainer would fall back on nn.DataParallel, which multiplies the batch
            warnings.warn(f"Using 1 of {self.n_gpu} GPUs. Start with torchrun to use them all.", stacklevel=2)
            self._n_gpu = 1

    def __setattr__(self, name: str, value: Any) -> None:
        # Once built, Transformers would read only the newer of checkpointing's two names.
        if name in CHECKPOINTING and "mixed_precision" in vars(self):
            self.__dict__.update(dict.fromkeys(vars(self).keys() & CHECKPOINTING, value))
        if "_assigned" in vars(self):
            vars(self)["_assigned"].add(name)
        super().__setattr__(name, value)

    def take_assignments(self) -> set[str]:
        """The names that were assigned since the last call, even to the value that they had."""
        assigned, self.__dict__["_assigned"] = vars(self).get("_assigned", set()), set()
        return assigned

    def field_values(self) -> dict[str, Any]:
        """A snapshot, which shares no list or dict with these arguments."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.init}
        mutable = dict | list | AcceleratorConfig
        return {name: copy.deepcopy(value) if isinstance(value, mutable) else value for name, value in values.items()}

    def given_fields(self) -> set[str]:
        """The fields that are known to have been set."""
        defaults = {field.name: field.default for field in fields(self)}
        return {
            name
            for name, value in self.field_values().items()
            if not isinstance(value, DefaultFloat | DefaultInt)
            and (value != defaults[name] or isinstance(defaults[name], DefaultFloat | DefaultInt))
        }

    def _with_implied(self) -> Self:
        """A copy in which `low_memory` and `eval_with_ema` have set what they imply, unless the user has."""
        args = copy.copy(self)
        args.__dict__.pop("_assigned", None)
        args.__dict__.update(self.field_values())
        unset = [name for name in LOW_MEMORY if vars(args).get(name) is None]
        if any(vars(args).get(name) is not None for name in CHECKPOINTING):
            unset = [name for name in unset if name not in CHECKPOINTING]
        implied = LOW_MEMORY if args.low_memory else FULL_MEMORY
        args.__dict__.update({name: implied[name] for name in unset if name in vars(args)})
        args.ema = args.ema or args.eval_with_ema
        return args

    def resolved(self, width: int, default_rate: float = PRETRAINING_RATE) -> Self:
        """A checked copy with every default filled in, for a model of this `width`."""
        args = self._with_implied()
        if args.learning_rate is None or isinstance(args.learning_rate, DefaultFloat):
            args.learning_rate = default_rate
        args.per_device_train_batch_size = int(args.per_device_train_batch_size)
        if args.use_cpu != (self.device.type == "cpu"):
            del args._setup_devices  # a cached property
        if not args.names_precision:
            fastest = fastest_precision(args.device, width, not (args.bf16_weights or args.is_sharded))
            args.bf16, args.fp16 = fastest == "bf16", fastest == "fp16"
        args.bf16 = bool(args.bf16)
        args.__post_init__()  # for whatever was assigned since the first time
        if is_initialized() and AcceleratorState().mixed_precision != args.mixed_precision:
            # accelerate holds an earlier trainer's precision for the whole process, until the devices are set up again.
            del args._setup_devices
            args.__post_init__()
        return args

    @property
    def muon(self) -> bool:
        return self.optim == "muon"

    @property
    def names_precision(self) -> bool:
        """Whether the user or the launcher has chosen the precision."""
        return self.bf16 is not None or self.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"

    # Transformers' versions of these three put its own defaults into every field that the call leaves out.

    def set_training(self, *values: Any, **named: Any) -> Self:
        self.do_train = True
        return self._set_named(super().set_training, "", values, named)

    def set_optimizer(self, *values: Any, **named: Any) -> Self:
        return self._set_named(super().set_optimizer, "optim", values, named)

    def set_lr_scheduler(self, *values: Any, **named: Any) -> Self:
        return self._set_named(super().set_lr_scheduler, "lr_scheduler_type", values, named)

    def _set_named(self, setter: Any, name_field: str, values: tuple[Any, ...], named: dict[str, Any]) -> Self:
        for parameter, value in inspect.signature(setter).bind(*values, **named).arguments.items():
            setattr(self, name_field if parameter == "name" else _SETTER_FIELDS.get(parameter, parameter), value)
        return self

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
                compact and self.optim not in ("adamw_torch", "adamw_torch_fused")
            ),
            "fp16 works with neither bf16 weights nor a sharded model. Use bf16.": (
                self.fp16 and (self.bf16_weights or self.is_sharded or shard_over_all)
            ),
            "fp16 needs a GPU, and this run has none. Use bf16, or neither.": self.fp16 and self.use_cpu,
            "Activation checkpointing, which low_memory includes, leaves nothing to compress. Drop one of them.": (
                self.compress_activations and any(vars(self).get(name) for name in CHECKPOINTING)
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
            steps = int(num_training_steps * WARMUP_SHARE)
            return min(steps, MAX_WARMUP_STEPS) if isinstance(self.warmup_steps, DefaultFloat) else steps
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


def fastest_precision(device: torch.device, width: int, allow_fp16: bool = True) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16" if allow_fp16 else "no"
    # In a narrow model the casts cost as much as the products save.
    return "bf16" if device.type == "cpu" and cpu_has_bf16() and width >= 256 else "no"


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
