"""Opening what the user names as a source: a folder, a Hub repository or a single file."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers import AutoConfig, PreTrainedConfig
from yaml import YAMLError

from modeling_gpt2b.adapters import MERGE_ADVICE
from modeling_gpt2b.folders import finish_save
from modeling_gpt2b.pretrained import fetch, has_file, has_tokenizer, model_name
from modeling_gpt2b.provenance import Step, stored_steps
from modeling_gpt2b.stored_files import read_json, refuse_gguf

from .bare import has_gpt2_vocabulary, import_bare
from .configs import import_config, left_out_of_import
from .families import FAMILIES
from .lazy import LazyModel, with_fields
from .reading import Checkpoint, find_weight_files
from .tensors import import_tensors

_GPT2_TOKENIZER = "openai-community/gpt2"
_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_experts", "num_local_experts", "num_labels")


@dataclass(frozen=True)
class Source:
    """A checkpoint, seen as a GPT-2B model."""

    model: LazyModel
    layout: str
    checkpoint: Checkpoint
    folder: str | None = None  # or Hub name: where its config and other files are
    config: PreTrainedConfig | None = None  # its own
    tokenizer: str | None = None
    is_loadable: bool = False  # by `from_pretrained(folder)`
    notes: list[str] = field(default_factory=list)


def open_source(source: str | os.PathLike[str], num_heads: int | None = None) -> Source:
    """Check a source's config against its tensors' names and shapes. The tensors stay on disk."""
    path = Path(source).expanduser()
    file = path if path.is_file() else None
    if file:
        refuse_gguf(file)
        finish_save(file.parent)
    folder = str(path.parent) if file else model_name(source)
    if (file is None or file.stem == "adapter_model") and has_file(folder, "adapter_config.json"):
        raise ValueError(f"{folder} holds an adapter. {MERGE_ADVICE}")
    fields = _config_fields(folder)
    if "model_type" in fields:
        opened = open_weights(folder, fields, file)
        if num_heads not in (None, heads := opened.model.config.num_attention_heads):
            raise ValueError(f"--num-heads {num_heads} contradicts the config, which has {heads} heads.")
    else:
        opened = _open_bare(file or _only_checkpoint(folder), num_heads)

    if opened.layout == "gpt2b":
        steps = stored_steps(fields.get("provenance"))
    else:
        # A local path says something about its owner, and the card is meant to be published.
        name = path.resolve().name if path.exists() else folder
        steps = [{"event": "converted", "source": name, "layout": opened.layout, **_credit(opened.folder)}]
    # The first tensor is the embedding. A config's own word on the dtype is often wrong.
    config = with_fields(opened.model.config, dtype=next(iter(opened.model.weights.values()))().dtype)
    return replace(opened, model=replace(opened.model, config=config, steps=steps))


def _config_fields(folder: str) -> dict[str, Any]:
    if Path(folder).is_dir() and not has_file(folder, "config.json"):
        return {}
    return read_json(fetch(folder, "config.json"))


def open_weights(folder: str, fields: dict[str, Any], file: Path | None = None) -> Source:
    """The checkpoint in a folder whose config.json has these fields, or in one file beside that."""
    _check_model_type(fields["model_type"])
    if fields.get("quantization_config"):
        raise ValueError(f"{folder} is quantized (it has a quantization_config). Convert the original weights.")
    checkpoint = Checkpoint([file] if file else find_weight_files(folder))
    for name in _COUNTS:  # before anything is built that grows with them
        if isinstance(fields.get(name), int) and fields[name] > max(len(checkpoint.weights), 1024):
            raise ValueError(f"The config has {name}={fields[name]}, but there are {len(checkpoint.weights)} tensors.")

    fields = {name: value for name, value in fields.items() if name != "auto_map"}
    if fields["model_type"] == "mistral" and "layer_types" in fields:  # Transformers loads this as Ministral
        raise ValueError("GPT-2B cannot express this mistral model's layer_types, so it is not converted.")
    config: Any = AutoConfig.for_model(**fields)
    notes = []
    if family := FAMILIES.get(config.model_type):
        ours = import_config(family, config)
        family.before_import(checkpoint, ours)
        model = import_tensors(checkpoint, ours, family.modules, family.prefix)
        if left_out := left_out_of_import(family, config):
            notes.append(f"Training-only settings that were left out: {', '.join(left_out)}.")
    else:
        model = import_tensors(checkpoint, config)
    tokenizer = folder if has_tokenizer(folder) else None
    is_loadable = file is None and not checkpoint.was_wrapped
    return Source(model, config.model_type, checkpoint, folder, config, tokenizer, is_loadable, notes)


def _check_model_type(model_type: Any) -> None:
    if model_type not in ("gpt2b", *FAMILIES):
        raise ValueError(f"model_type {model_type!r} cannot be converted. These can: {', '.join(FAMILIES)}.")


def _open_bare(file: Path, num_heads: int | None) -> Source:
    checkpoint = Checkpoint([file])
    model, layout = import_bare(checkpoint, num_heads)
    if file.with_name("tokenizer_config.json").is_file() and has_tokenizer(str(file.parent)):
        return Source(model, layout, checkpoint, tokenizer=str(file.parent))
    if has_gpt2_vocabulary(model.config.vocab_size):
        return Source(model, layout, checkpoint, tokenizer=_GPT2_TOKENIZER)
    return Source(model, layout, checkpoint)


def _only_checkpoint(folder: str) -> Path:
    files = [path for path in Path(folder).glob("*") if path.suffix in (".pt", ".pth", ".bin", ".safetensors")]
    if len(files) != 1:
        raise FileNotFoundError(f"{folder} has no config.json and {len(files)} weight files. Name the file to convert.")
    return files[0]


def _credit(folder: str | None) -> Step:
    """The source's name on the Hub and the licence in its card, where it has them."""
    credit: Step = {}
    if folder and not Path(folder).exists():
        credit["base_model"] = folder
    if folder and has_file(folder, "README.md"):
        try:
            header = ModelCard(fetch(folder, "README.md").read_text("utf-8-sig", errors="replace")).data.to_dict()
        except (ValueError, YAMLError):
            return credit  # our card then says that the licence is not stated
        if license := {key: header[key] for key in ("license", "license_name", "license_link") if key in header}:
            credit["license"] = license
    return credit
