"""Loading a model and its tokenizer by name, as the command line does."""

import json
import os
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from .model_card import TOKENIZER_FILES

_WEIGHT_SUFFIXES = (".bin", ".ckpt", ".gguf", ".pt", ".pth", ".safetensors")


def model_name(name: str | os.PathLike[str]) -> str:
    """A folder's path or a Hub name. What can only be a missing path is refused here, without asking the Hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path)
    if path.exists():
        raise NotADirectoryError(f"{name} is a file, not a model's folder. `gpt2b convert` turns it into one.")
    # A Hub name is owner/model, or has no owner, such as gpt2.
    if not isinstance(name, str) or not name[:1].isalnum() or len(path.parts) > 2 or path.suffix in _WEIGHT_SUFFIXES:
        raise FileNotFoundError(
            f"There is no folder {name}, nor a file. Give a path, or a Hub name such as owner/model."
        )
    if not any(has_file(name, file) for file in ("config.json", "adapter_config.json", *TOKENIZER_FILES)):
        raise FileNotFoundError(
            f"There is no folder {name}, and the Hub gave no model of that name. Check the spelling and the connection."
        )
    return name


def has_file(name: str, file: str) -> bool:
    """Whether a folder or a Hub repository holds `file`."""
    found = cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return found is not None


def has_tokenizer(name: str) -> bool:
    # Without any file, AutoTokenizer can return a tokenizer with an empty vocabulary.
    return any(has_file(name, file) for file in TOKENIZER_FILES)


def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """The tokenizer in a folder or on the Hub, or that of an adapter's base. No code from there is run."""
    name = model_name(name)
    if not has_tokenizer(name) and has_file(name, "adapter_config.json"):
        adapter = json.loads(Path(cached_file(name, "adapter_config.json")).read_bytes())
        name = model_name(adapter.get("base_model_name_or_path") or name)
    if not has_tokenizer(name):
        raise FileNotFoundError(
            f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained, or name one with --tokenizer."
        )
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_model(
    name: str | os.PathLike[str], dtype: str | torch.dtype | None = None, device: str | torch.device | None = None
) -> PreTrainedModel:
    """A GPT-2B language model, or an adapter on one: in its stored dtype and on the accelerator, unless given."""
    name = model_name(name)
    if not has_file(name, "adapter_config.json"):
        if Path(name).is_dir() and not has_file(name, "config.json"):
            raise FileNotFoundError(f"{name} has no config.json, so it is not a model's folder.")
        model_type = AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
        if model_type != "gpt2b":
            raise ValueError(f"{name} is a {model_type} model. Convert it first: gpt2b convert {name} FOLDER")
    device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    dtype = getattr(torch, dtype) if isinstance(dtype, str) and dtype != "auto" else dtype
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto", trust_remote_code=False)
    return model.to(device)
