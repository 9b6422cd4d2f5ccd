"""What `gpt2b train` is told, apart from the trainer's own arguments."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..data.options import ReadOptions, option

GPT2_TOKENIZER = "openai-community/gpt2"


@dataclass
class Job(ReadOptions):
    data: list[str] = field(default_factory=list, metadata={"help": "Files, folders, globs or Hub datasets."})
    model: str | None = option(None, "A folder or a Hub name to fine-tune.")
    preset: str | None = option(None, "A shape to pretrain: 2b, 1.3b, 350m, 124m or tiny.")
    overrides: dict[str, Any] = field(default_factory=dict, metadata={"help": "Config fields, as --set gives them."})
    tokenizer: str | None = option(None, "A folder or a Hub name. Default: the model's own, or GPT-2's.")
    train_tokenizer: int | None = option(None, "Train a tokenizer of this size on the data.")
    chat_template: str | None = option(None, "A Jinja file, or 'plain', to render chats with.")
    weights: list[float] | None = field(
        default=None, metadata={"help": "One weight for each --data entry, to mix them by."}
    )
    eval_data: list[str] | None = field(default=None, metadata={"help": "Held-out data. Default: a share of --data."})
    held_out: float = option(0.05, "The share of --data to hold out, up to 250,000 tokens for each source.")
    max_length: int | None = option(None, "Tokens in a window. Default: the model's context, or 2048 if that is more.")
    batch_tokens: str | None = option(None, "Tokens in an optimizer step over all processes, such as 0.5M.")
    train_tokens: str | None = option(None, "Tokens in the whole run, such as 40B.")
    lora: bool = option(False, "Train a LoRA adapter, and merge it at the end.")
    lora_rank: int = option(16, "The adapter's rank. Its alpha is twice that.")
    diagnose_every: int | None = option(None, "Log each layer's statistics this often, and look into loss spikes.")
    cache_dir: str | None = option(None, "Where tokenized data is kept. Default: gpt2b/ in the Hugging Face cache.")
    overwrite: bool = option(False, "Replace another model or run that the output folder holds.")
    ignore_memory: bool = option(False, "Start even if the run is predicted not to fit.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.model is None) == (self.preset is None):
            raise ValueError("Give either --model, to fine-tune, or --preset, to pretrain.")
        if not self.data:
            raise ValueError("Give --data: files, folders, globs or Hub datasets.")
        if self.train_tokenizer is not None and (self.model or self.tokenizer):
            raise ValueError("--train-tokenizer goes with --preset and no --tokenizer: a model needs its own tokens.")
        if self.lora_rank < 1:
            raise ValueError(f"--lora-rank must be at least 1, not {self.lora_rank}.")
        for count in (self.batch_tokens, self.train_tokens):
            if count is not None:
                token_count(count)


def token_count(text: str | int) -> int:
    """A number such as 524288, 512k, 0.5M, 40B or 4e10."""
    digits = str(text).strip().lower().replace("_", "")
    unit = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}.get(digits[-1:])
    try:
        count = float(digits[:-1] if unit else digits) * (unit or 1)
    except ValueError:
        count = 0
    if not 1 <= count < math.inf:
        raise ValueError(f"{text!r} is not a number of tokens. Write it as 524288, 512k, 0.5M or 40B.")
    return round(count)
