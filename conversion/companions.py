"""What travels with the weights: the tokenizer with its chat template, the generation config, and licence files."""

import shutil
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.pretrained import fetch, has_file, load_tokenizer
from modeling_gpt2b.stored_files import read_json

from .sources import Source

SAMPLE_TEXT = "It's 2048 o'clock:  DON'T panic!\n\n\tnaïve cafe\u0301 $3.50 (日本語) 🙂 x=12345;"
_LEGAL_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")


def fitting_tokenizer(name: str | None, config: GPT2BConfig, is_given: bool) -> PreTrainedTokenizerBase | None:
    """The named tokenizer. One that the user chose must fit the model's vocabulary."""
    if name is None:
        return None
    tokenizer = load_tokenizer(name)
    if is_given and len(tokenizer) > config.vocab_size:
        raise ValueError(f"The tokenizer {name} has {len(tokenizer)} tokens, but the model has {config.vocab_size}.")
    return tokenizer


def write_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> list[str]:
    """Save a tokenizer beside a config, and return a warning if Transformers would then treat it differently."""
    tokenizer.save_pretrained(folder)
    # Transformers rebuilds this file from the tokenizer's class, which can drop steps that other programs read.
    if has_file(tokenizer.name_or_path, "tokenizer.json"):
        shutil.copyfile(fetch(tokenizer.name_or_path, "tokenizer.json"), folder / "tokenizer.json")
    # For some model types, AutoTokenizer overrules the saved class, and with it the way that text is split.
    if load_tokenizer(folder)(SAMPLE_TEXT)["input_ids"] == tokenizer(SAMPLE_TEXT)["input_ids"]:
        return []
    return [
        "AutoTokenizer imposes this architecture's own tokenizer class, which splits text differently. "
        f"Load the tokenizer with {type(tokenizer).__name__}.from_pretrained instead."
    ]


def generation_fields(source: Source) -> dict[str, Any]:
    """The source's generation config, as it was stored, or as Transformers derives it from the model's config."""
    if source.folder and has_file(source.folder, "generation_config.json"):
        fields = read_json(fetch(source.folder, "generation_config.json"))
    else:
        fields = GenerationConfig.from_model_config(source.config or source.model.config).to_diff_dict()
    return {name: value for name, value in fields.items() if name != "use_cache"}  # MPT and Trainer turn it off


def copy_legal_files(source: Source, staging: Path, folder: Path) -> None:
    """Copy the source's licence, without replacing one that `folder` has."""
    for file in _LEGAL_FILES:
        if source.folder and not (folder / file).exists() and has_file(source.folder, file):
            shutil.copyfile(fetch(source.folder, file), staging / file)
