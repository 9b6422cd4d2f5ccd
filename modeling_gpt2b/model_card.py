"""The cards of models and adapters, and how they share README.md with their owner's text.

The full template is in `hub_card/`. Remote code has no such folder, and writes the essentials alone.
"""

import hashlib
import importlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers.utils import logging

from .card_text import as_text, auto_class_and_task, history, name_line, snippet, title
from .file_names import VOCABULARY_FILES
from .provenance import Step, stored_steps
from .stored_files import read_json

logger = logging.get_logger("transformers.gpt2b")

_GENERATED = re.compile(r"<!-- gpt2b:begin (?P<sum>\w+) (?P<fields>[\w ]*)-->(?P<body>.*?)<!-- gpt2b:end -->", re.S)
_BRIEF = "# {title}\n\nA decoder with {parameters:,} parameters.\n\n{history}\n\n{snippet}"
# The header fields that Transformers and PEFT fill in on their blank form.
_FORM_FIELDS = ("library_name", "pipeline_tag", "tags", "base_model")


def model_card(
    config: Mapping[str, Any], name: str | None, has_tokenizer: bool, existing: str = "", is_chat: bool = False
) -> str:
    """The text of README.md for a saved config. `name` is the Hub repository, where known."""
    steps, parameters = stored_steps(config.get("provenance")), config["provenance"].get("parameters", 0)
    essentials = {
        "title": title(name, steps, parameters),
        "parameters": parameters,
        "history": history(steps),
        "snippet": snippet(name, config, has_tokenizer, is_chat),
    }
    try:
        body = importlib.import_module(".hub_card.card", __package__).fill_template(config, essentials)
    except ModuleNotFoundError:
        body = _BRIEF.format(**essentials)
    task = auto_class_and_task(config)[1]
    metadata = {"library_name": "transformers", "pipeline_tag": task, "tags": ["gpt2b"]}
    for step in steps:
        metadata |= step.get("license", {})
        metadata |= {"base_model": step["base_model"]} if "base_model" in step else {}
    return _renewed(existing, body, metadata)


def adapter_card(config: Mapping[str, Any], training: list[Step], existing: str = "") -> str:
    """The text of README.md for an adapter_config.json, and for the steps that trained the adapter, where known."""
    base = config.get("base_model_name_or_path") or ""
    subject = as_text(public_name(base)) if base else "a model that it does not name"
    settings = {"Rank": config.get("r"), "Alpha": config.get("lora_alpha"), "Modules": config.get("target_modules")}
    settings["Modules"] = ", ".join(sorted(names)) if isinstance(names := settings["Modules"], list) else names
    code = [
        "import modeling_gpt2b",
        "from peft import AutoPeftModel",
        "",
        name_line(None),
        "model = AutoPeftModel.from_pretrained(name)",
    ]
    sections = [
        f"# An adapter for {subject}",
        f"A PEFT adapter ({as_text(config.get('peft_type'))}). It loads only together with that model, which it finds "
        "by `base_model_name_or_path` in `adapter_config.json`.",
        "\n".join(f"- {label}: {as_text(value)}" for label, value in settings.items() if value),
        history(training) if training else "",
        "\n".join(["```python", *code, "```"]).replace("AutoPeftModel", _peft_class(config.get("task_type"))),
    ]
    metadata = {"library_name": "peft", "tags": ["gpt2b"]} | ({"base_model": base} if is_hub_name(base) else {})
    return _renewed(existing, "\n\n".join(filter(None, sections)), metadata)


def _peft_class(task: str | None) -> str:
    heads = {"CAUSAL_LM": "ForCausalLM", "SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
    return "AutoPeftModel" + (heads | {"FEATURE_EXTRACTION": "ForFeatureExtraction"}).get(task or "", "")


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not os.path.exists(name)


def public_name(name: str) -> str:
    """A Hub name as it is. Of a local path, which says something about its owner, only the last part."""
    return name if is_hub_name(name) else PureWindowsPath(name).name  # which splits at either kind of slash


def has_owners_text(card: str) -> bool:
    """Whether a person has added anything to a card."""
    found = _GENERATED.search(card)
    if not found:
        return bool(card.strip()) and not (is_blank_form(card) and not _owners_fields(card, None))
    is_edited = found["sum"] != _checksum(found["body"]) or _parsed(card).text.strip() != found[0]
    return is_edited or bool(_owners_fields(card, found))


def is_blank_form(card: str) -> bool:
    """Whether this is the form that PEFT saves, or that pushing a tokenizer leaves, with nothing filled in."""
    description = "This is the model card of a 🤗 transformers model that has been pushed on the Hub. "
    description += "This model card has been automatically generated."
    if "[More Information Needed]" not in card:
        return False
    text = re.sub(r"### Framework versions(\s*- PEFT \S+)+", "", _parsed(card).text.replace(description, ""))
    return text.split() == ModelCard.from_template(ModelCardData()).text.split()


def with_generated_part(existing: str, card: str) -> str:
    """`existing`, renewed with what was generated in another card."""
    found = _GENERATED.search(card)
    return _renewed(existing, found["body"].strip(), _parsed(card).data.to_dict()) if found else card


def _renewed(existing: str, body: str, metadata: dict[str, Any]) -> str:
    """Of an `existing` card, only a generated part that nobody edited is replaced."""
    found = _GENERATED.search(existing)
    if found and found["sum"] != _checksum(found["body"]):
        logger.warning("README.md was edited, so it is kept as it is. Check that it still describes the weights.")
        return existing
    if not found and existing.strip() and not is_blank_form(existing):
        return existing
    # The comment lists the header fields that were generated, which tells them from the owner's later.
    fields = " ".join(_checksum(json.dumps(item)) for item in metadata.items())
    block = f"<!-- gpt2b:begin {_checksum(body)} {fields} -->\n{body}\n<!-- gpt2b:end -->"
    header = ModelCardData(**metadata | (_owners_fields(existing, found) if existing.strip() else {}))
    if not found:
        return f"---\n{header.to_yaml()}\n---\n\n{block}\n"
    card = _parsed(existing[: found.start()] + block + existing[found.end() :])
    card.data = header
    return str(card)


def _owners_fields(card: str, generated: re.Match[str] | None) -> dict[str, Any]:
    header = _parsed(card).data.to_dict().items()
    if generated is None:
        return {key: value for key, value in header if key not in _FORM_FIELDS}
    return dict(item for item in header if _checksum(json.dumps(item, default=str)) not in generated["fields"])


def _parsed(card: str) -> ModelCard:
    return ModelCard(card.removeprefix("\ufeff"))


def _checksum(text: str) -> str:
    return hashlib.sha256(" ".join(text.split()).encode(errors="replace")).hexdigest()[:8]


def read_card(folder: Path) -> str:
    """The text of a folder's README.md, if it has one."""
    path = folder / "README.md"
    return path.read_text(encoding="utf-8", errors="surrogateescape") if path.is_file() else ""


def has_chat_template(folder: Path) -> bool:
    """Whether the tokenizer in a folder has one, in a file of its own or, as older ones do, in its config."""
    settings = folder / "tokenizer_config.json"
    return (folder / "chat_template.jinja").is_file() or (
        settings.is_file() and bool(read_json(settings).get("chat_template"))
    )


def write_card(staging: Path, folder: Path, config: Mapping[str, Any], keeps_tokenizer: bool = True) -> None:
    """Put the card into `staging`, whose files are about to join those of `folder`, and perhaps its tokenizer."""
    places = [staging, folder] if keeps_tokenizer else [staging]
    tokenizer = next((place for place in places for file in VOCABULARY_FILES if (place / file).is_file()), None)
    existing = read_card(folder)
    card = model_card(config, None, bool(tokenizer), existing, is_chat=bool(tokenizer and has_chat_template(tokenizer)))
    _write_if_changed(staging, card, existing)


def write_adapter_card(staging: Path, training: list[Step], folder: Path | None = None) -> None:
    """Give the adapter in `staging` its card. `folder` is where it is bound for, if it is to move."""
    existing = read_card(folder or staging)
    _write_if_changed(staging, adapter_card(read_json(staging / "adapter_config.json"), training, existing), existing)


def _write_if_changed(folder: Path, card: str, existing: str) -> None:
    if card != existing:
        (folder / "README.md").write_text(card, encoding="utf-8", errors="surrogateescape")
