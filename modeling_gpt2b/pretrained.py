"""Loading a model and its tokenizer by name, as the command line does."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import is_offline_mode, try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import is_peft_available

from .adapters import MERGE_ADVICE
from .configuration_gpt2b import GPT2BConfig
from .file_names import VOCABULARY_FILES
from .folders import finish_save
from .hub_files import find_file
from .stored_files import naming_damaged_files, read_json, refuse_gguf

# Transformers loads a tokenizer without any of these that it fails to fetch.
_OPTIONAL_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_WEIGHT_SUFFIXES = (".bin", ".ckpt", ".gguf", ".pt", ".pth", ".safetensors")


def model_name(name: str | os.PathLike[str]) -> str:
    """A folder's path or a Hub name. What can only be a missing path is refused here, without asking the Hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        finish_save(path)
        if not (path / "config.json").is_file() and not any(path.glob("*.safetensors")):
            for file in path.glob("*.gguf"):
                refuse_gguf(file)
        return str(path)
    if path.exists():
        refuse_gguf(path)
        raise NotADirectoryError(f"{name} is a file, not a model's folder. `gpt2b convert` turns it into one.")
    # A Hub name is owner/model, or has no owner, such as gpt2.
    if not isinstance(name, str) or not name[:1].isalnum() or len(path.parts) > 2 or path.suffix in _WEIGHT_SUFFIXES:
        raise FileNotFoundError(
            f"There is no folder {name}, nor a file. Give a path, or a Hub name such as owner/model."
        )
    if not has_any_file(name, ("config.json", "adapter_config.json", *VOCABULARY_FILES)):
        raise FileNotFoundError(
            f"There is no folder {name}, and the Hub gave no model of that name. Check the spelling, "
            "and for a private model, log in with `hf auth login`."
        )
    return name


def has_file(name: str, file: str) -> bool:
    """Whether a folder or a Hub repository holds `file`. If that cannot be found out, this raises an error."""
    return find_file(name, file) is not None


def has_any_file(name: str, files: Sequence[str]) -> bool:
    """One that is in the cache settles it, also where the Hub cannot be asked about the others."""
    try:
        return any(has_file(name, file) for file in files)
    except OSError:
        if any(isinstance(try_to_load_from_cache(name, file), str) for file in files):
            return True
        raise


def fetch(name: str, file: str) -> Path:
    """The local path of a file in a folder or a Hub repository."""
    if (path := find_file(name, file)) is None:
        raise FileNotFoundError(f"{name} has no {file}. Download or save the model again.")
    return path


def has_tokenizer(name: str) -> bool:
    # Without any file, AutoTokenizer can return a tokenizer with an empty vocabulary.
    return has_any_file(name, VOCABULARY_FILES)


def fetch_tokenizer_files(name: str) -> None:
    """Bring a tokenizer's optional files into the cache, or fail."""
    for file in _OPTIONAL_TOKENIZER_FILES:
        find_file(name, file)


def _may_use(name: str, file: str) -> bool:
    """`has_file`, for running a model. With HF_HUB_OFFLINE, the user asks for what the cache holds and no more."""
    if is_offline_mode() and not Path(name).is_dir():
        return isinstance(try_to_load_from_cache(name, file), str)
    return has_file(name, file)


def adapter_base(name: str) -> str:
    """The model that an adapter is loaded on."""
    if Path(name, "config.json").is_file():  # as in Transformers, one in the same folder comes first
        return name
    base = read_json(fetch(name, "adapter_config.json")).get("base_model_name_or_path")
    remedy = "Set `base_model_name_or_path` in its adapter_config.json to that model's folder or Hub name."
    if not base:
        raise ValueError(f"The adapter {name} does not say which model it was trained on. {remedy}")
    # A relative path started at the trainer's working directory, which usually lies above the adapter.
    starts = [*Path(name).resolve().parents, Path.cwd()] if Path(name).is_dir() else []
    found = sorted({(start / base).resolve() for start in starts if (start / base / "config.json").is_file()})
    if len(found) > 1:
        raise ValueError(f"The adapter {name} was trained on {base}, which may be {found[0]} or {found[1]}. {remedy}")
    try:
        return model_name(found[0] if found else base)
    except OSError as error:
        raise FileNotFoundError(f"The adapter {name} needs its base model, {base}. {error} {remedy}") from error


def _is_adapter(name: str) -> bool:
    try:
        return _may_use(name, "adapter_config.json")
    except OSError:
        # Transformers asks about adapters only where PEFT is installed, so a sound cache may hold no answer.
        if not is_peft_available() and isinstance(try_to_load_from_cache(name, "config.json"), str):
            return False
        raise


def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """The tokenizer in a folder or on the Hub, or that of an adapter's base. No code from there is run."""
    name = model_name(name)
    if not any(_may_use(name, file) for file in VOCABULARY_FILES) and _is_adapter(name):
        name = adapter_base(name)
    if not has_tokenizer(name):
        raise FileNotFoundError(
            f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained, or name one with --tokenizer."
        )
    if not is_offline_mode():
        fetch_tokenizer_files(name)
    if _may_use(name, "config.json") and read_json(fetch(name, "config.json")).get("model_type") == "gpt2b":
        load_config(name)  # AutoTokenizer would hide the reason why it is refused behind an error of its own
    with naming_damaged_files(name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_config(name: str | os.PathLike[str]) -> GPT2BConfig:
    """The config of a GPT-2B model in a folder or on the Hub."""
    name = model_name(name)
    if not has_file(name, "config.json"):
        if has_file(name, "adapter_config.json"):
            raise ValueError(f"{name} holds an adapter. {MERGE_ADVICE}")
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
    base = adapter_base(name) if _is_adapter(name) else name
    load_config(base)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) and dtype != "auto" else dtype
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype or "auto", trust_remote_code=False)
    if base != name:
        model.load_adapter(name)
    return model.to(device)
