"""The whole of `gpt2b diagnose`: stored models and fresh configs, each built, diagnosed and let go in turn."""

import gc
import os
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.utils.logging import tqdm

from ..configuration_gpt2b import GPT2BConfig
from ..data import Source
from ..data.tokenizer import sample_text
from ..modeling_gpt2b import GPT2BForCausalLM, GPT2BModel
from ..pretrained import choose_device, load_model, load_tokenizer
from .examination import diagnose
from .results import Diagnosis

Subject = GPT2BConfig | str | os.PathLike[str]

_MOST_CHARACTERS_IN_A_TOKEN = 32


def diagnose_each(
    subjects: Mapping[str, Subject],
    text: str | Source | None = None,
    *,
    max_length: int = 256,
    tokenizer: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    seed: int = 0,
) -> dict[str, Diagnosis]:
    """Diagnose each subject, a model's folder or Hub name or a config to initialize, on the start of one text."""
    if max_length < 2:
        raise ValueError(f"The length must be at least 2 tokens, not {max_length}.")
    characters = max_length * _MOST_CHARACTERS_IN_A_TOKEN
    if text is None:  # without the file's line breaks, which no model has learned to expect
        text = re.sub(r"(?<=.)\n(?=.)", " ", (resources.files(__package__) / "sample.md").read_text("utf-8"))
    elif isinstance(text, Source):
        text = "".join(piece if piece.endswith("\n") else piece + "\n" for piece in sample_text(text, characters))
    # All of them first, so that a misspelt name does not wait for the models before it.
    tokenizers = {name: _tokenizer(subject, tokenizer) for name, subject in subjects.items()}

    diagnoses = {}
    for name, subject in tqdm(subjects.items(), desc="Diagnosing", unit=" models", leave=False, delay=1):
        if isinstance(subject, GPT2BConfig):
            model = _initialize(subject, dtype, device, seed)
        else:
            model = load_model(subject, dtype, device)
        length = max_length
        if model.config.position_scheme.is_limited:
            length = min(length, model.config.max_position_embeddings)
        diagnoses[name] = _diagnose_text(model, text[:characters], length, tokenizers[name])
        del model
        gc.collect()
    return diagnoses


def _tokenizer(subject: Subject, name: str | None) -> PreTrainedTokenizerBase | None:
    if isinstance(subject, GPT2BConfig):
        return load_tokenizer(name) if name else None
    return load_tokenizer(name or subject)


def _initialize(config: GPT2BConfig, dtype: str | None, device: str | None, seed: int) -> Any:
    kind = GPT2BForCausalLM if config.is_causal else GPT2BModel
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = kind._from_config(config, dtype=getattr(torch, dtype or "float32"))
    return model.to(choose_device(device))


def _diagnose_text(model: Any, text: str, length: int, tokenizer: PreTrainedTokenizerBase | None) -> Diagnosis:
    if tokenizer is not None:
        return diagnose(model, tokenizer(text, verbose=False)["input_ids"][:length], tokenizer)
    # To fresh weights one numbering of the words is as good as another, so no tokenizer has to be downloaded.
    words = re.findall(r" ?\w+| ?\S|\s+", text)[:length]
    numbers = {word: number % model.config.vocab_size for number, word in enumerate(dict.fromkeys(words))}
    diagnosis = diagnose(model, torch.tensor([numbers[word] for word in words], dtype=torch.long))
    diagnosis.tokens = words[: len(diagnosis.tokens)]
    return diagnosis
