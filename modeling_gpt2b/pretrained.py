"""Loading a model and its tokenizer by name, as the command line does."""

import os
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .configuration_gpt2b import GPT2BConfig
from .model_card import TOKENIZER_FILES
from .stored_files import naming_damaged_files, read_json
from .uploading import hub_refusal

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
            f"There is no folder {name}, and the Hub gave no model of that name. Check the spelling and the "
            "connection, and for a private model, log in with `hf auth login`."
        )
    return name


def _find(name: str, file: str) -> Path | None:
    # Not Transformers' `cached_file`, which takes a file for absent when the Hub is merely failing.
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        return Path(hf_hub_download(name, file))
    except EntryNotFoundError as error:  # also raised for a file that is not in the cache, and cannot be asked for
        is_known_absent = try_to_load_from_cache(name, file) is not None
        if (
            isinstance(answer := error.__cause__, HfHubHTTPError)
            and answer.response.status_code != 404
            and not is_known_absent
        ):
            raise hub_refusal(answer, f"{file} of {name}") from error
    except HfHubHTTPError as error:
        if isinstance(error, GatedRepoError) or not isinstance(error, RepositoryNotFoundError):
            raise hub_refusal(error, f"{file} of {name}") from error
    return None


def has_file(name: str, file: str) -> bool:
    """Whether a folder or a Hub repository holds `file`."""
    return _find(name, file) is not None


def fetch(name: str, file: str) -> Path:
    """The local path of a file in a folder or a Hub repository."""
    if (path := _find(name, file)) is None:
        raise FileNotFoundError(f"{name} has no {file}. Download or save the model again.")
    return path


def has_tokenizer(name: str) -> bool:
    # Without any file, AutoTokenizer can return a tokenizer with an empty vocabulary.
    return any(has_file(name, file) for file in TOKENIZER_FILES)


def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """The tokenizer in a folder or on the Hub, or that of an adapter's base. No code from there is run."""
    name = model_name(name)
    if not has_tokenizer(name) and has_file(name, "adapter_config.json"):
        adapter = read_json(fetch(name, "adapter_config.json"))
        name = model_name(adapter.get("base_model_name_or_path") or name)
    if not has_tokenizer(name):
        raise FileNotFoundError(
            f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained, or name one with --tokenizer."
        )
    if has_file(name, "config.json") and read_json(fetch(name, "config.json")).get("model_type") == "gpt2b":
        load_config(name)  # AutoTokenizer would hide the reason why it is refused behind an error of its own
    with naming_damaged_files(name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_config(name: str | os.PathLike[str]) -> GPT2BConfig:
    """The config of a GPT-2B model in a folder or on the Hub."""
    name = model_name(name)
    if not has_file(name, "config.json"):
        if has_file(name, "adapter_config.json"):
            raise ValueError(f"{name} holds an adapter. Give the merged model, which PEFT's merge_and_unload() makes.")
        raise FileNotFoundError(f"{name} has no config.json, so it is not a model's folder.")
    model_type = read_json(fetch(name, "config.json")).get("model_type")
    if model_type != GPT2BConfig.model_type:
        raise ValueError(f"{name} is a {model_type or 'foreign'} model. Convert it first: gpt2b convert {name} FOLDER")
    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def default_device() -> torch.device:
    """The accelerator, if there is one."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def choose_device(name: str | torch.device | None) -> torch.device:
    """The device of that name if the machine has it, or the default."""
    device = torch.device(name) if name else default_device()
    if device.type not in ("cpu", "meta", default_device().type):
        raise ValueError(f"PyTorch finds no {device.type} device here. Leave --device out, or install a build for it.")
    return device


def load_model(
    name: str | os.PathLike[str], dtype: str | torch.dtype | None = None, device: str | torch.device | None = None
) -> PreTrainedModel:
    """A GPT-2B language model, or an adapter on one: in its stored dtype and on the accelerator, unless given."""
    name, device = model_name(name), choose_device(device)
    if not has_file(name, "adapter_config.json"):
        load_config(name)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) and dtype != "auto" else dtype
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto", trust_remote_code=False)
    return model.to(device)
