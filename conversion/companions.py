"""What travels with the weights: the tokenizer with its chat template, the generation config, and licence files."""

import json
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from transformers import GenerationConfig, PreTrainedTokenizerBase

from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.file_names import LEGAL_FILES, matching
from modeling_gpt2b.hub_files import cached_listing, find_file, hub_failure
from modeling_gpt2b.pretrained import fetch, fetch_tokenizer_files, load_tokenizer, model_name
from modeling_gpt2b.stored_files import read_json

from .compare import tokenizer_differences
from .sources import Source


def fitting_tokenizer(name: str | None, config: GPT2BConfig, is_given: bool) -> PreTrainedTokenizerBase | None:
    """The named tokenizer, with all of its files. One that the user chose must fit the model's vocabulary."""
    if name is None:
        return None
    name = model_name(name)
    fetch_tokenizer_files(name)  # also offline, where loading makes do with what the cache holds
    others = [fetch(name, file) for file in matching(r"additional_chat_templates/.*\.jinja", list_files(name))]
    tokenizer = load_tokenizer(name)
    if others and not isinstance(default := tokenizer.chat_template, dict):  # Transformers failed to list them
        templates = {path.stem: path.read_text(encoding="utf-8") for path in others}
        tokenizer.chat_template = ({"default": default} if default else {}) | templates
    if is_given and len(tokenizer) > config.vocab_size:
        raise ValueError(f"The tokenizer {name} has {len(tokenizer)} tokens, but the model has {config.vocab_size}.")
    return tokenizer


def write_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save a tokenizer beside a config."""
    tokenizer.save_pretrained(folder)
    path, original = folder / "tokenizer.json", find_file(tokenizer.name_or_path, "tokenizer.json")
    if original and path.is_file():
        # Transformers rebuilds this file from the tokenizer's class, which can drop steps that other programs read.
        # So the original's steps are kept, and only what the tokenizer's other files add to it is taken over.
        rebuilt = path.read_bytes()
        added = {part: json.loads(rebuilt)[part] for part in ("added_tokens", "post_processor")}
        path.write_text(json.dumps(read_json(original) | added, ensure_ascii=False), encoding="utf-8")
        if tokenizer_differences(tokenizer, load_tokenizer(folder)):
            path.write_bytes(rebuilt)


def check_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path, must_agree: bool) -> list[str]:
    """Load the tokenizer in `folder` as its users will, and compare. Returns notes for the user."""
    again = load_tokenizer(folder)
    if not (differences := tokenizer_differences(tokenizer, again)):
        return []
    problem = f"The converted tokenizer differs from the source's in its {', '.join(differences)}."
    remedy = "Please report this."
    if type(again) is not type(tokenizer):
        problem += f" AutoTokenizer imposes {type(again).__name__} on this architecture."
        remedy = f"Choose another, or load the tokenizer with {type(tokenizer).__name__}.from_pretrained."
    if must_agree:
        raise RuntimeError(f"{problem} Nothing was written. {remedy} --no-verify writes it regardless.")
    return [f"{problem} {remedy}"]


def generation_fields(source: Source) -> dict[str, Any]:
    """The source's generation config, as it was stored, or as Transformers derives it from the model's config."""
    if source.folder and (path := find_file(source.folder, "generation_config.json")):
        fields = read_json(path)
    else:
        # From the file: older models keep their sampling settings there, and a config object drops those.
        stored = read_json(fetch(source.folder, "config.json")) if source.folder else source.model.config
        fields = GenerationConfig.from_model_config(stored).to_diff_dict()
    return {name: value for name, value in fields.items() if name != "use_cache"}  # MPT and Trainer turn it off


def list_files(name: str) -> list[str]:
    """The files of a folder or a Hub repository, without those in a local folder's subfolders."""
    if Path(name).is_dir():
        return [path.name for path in Path(name).iterdir() if path.is_file()]
    try:
        snapshot_download(name, allow_patterns="config.json")  # records the listing, for later runs that are offline
        return cached_listing(name) or HfApi().list_repo_files(name)
    except Exception as error:  # the class of a connection's errors differs between the client's releases
        if listing := cached_listing(name):
            return listing
        raise hub_failure(error, f"the list of {name}'s files") from error


def legal_files(source: Source) -> dict[str, Path]:
    """The source's licence, notices and use policy."""
    folder = source.folder
    return {file: fetch(folder, file) for file in matching(LEGAL_FILES, list_files(folder))} if folder else {}


def copy_legal_files(files: dict[str, Path], staging: Path, folder: Path, prefix: str = "") -> None:
    """Where `folder` has another text under the same name, that stays, and the copy's name starts with `model.`."""
    for name, path in files.items():
        held = folder / f"{prefix}{name}"
        is_taken = not prefix and held.is_file() and held.read_bytes() != path.read_bytes()
        shutil.copyfile(path, staging / (f"model.{name}" if is_taken else held.name))
