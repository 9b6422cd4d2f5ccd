"""What every model card says, and how it shares README.md with its owner's text.

The full template is in `hub_card/`. Remote code has no such folder, and writes these essentials alone.
"""

import hashlib
import importlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers.utils import logging

from .provenance import Step, stored_steps

logger = logging.get_logger("transformers.gpt2b")

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_GENERATED = re.compile(r"<!-- gpt2b:begin (?P<sum>\w+) (?P<fields>[\w ]*)-->(?P<body>.*?)<!-- gpt2b:end -->", re.S)
_BRIEF = "# {title}\n\nA GPT-2B model with {parameters:,} parameters.\n\n{history}\n\n{snippet}"
# The ending of a model's class name -> its Auto class and its task on the Hub.
_TASKS = {
    "ForSequenceClassification": ("AutoModelForSequenceClassification", "text-classification"),
    "ForTokenClassification": ("AutoModelForTokenClassification", "token-classification"),
    "ForCausalLM": ("AutoModelForCausalLM", "text-generation"),
    "LMHeadModel": ("AutoModelForCausalLM", "text-generation"),
    "": ("AutoModel", "feature-extraction"),
}


def model_card(config: Mapping[str, Any], name: str | None, has_tokenizer: bool, existing: str = "") -> str:
    """The text of README.md for a saved config. `name` is the Hub repository, where known.

    Of an `existing` card, only a generated part that nobody edited is renewed.
    """
    found = _GENERATED.search(existing)
    if found and found["sum"] != _checksum(found["body"]):
        logger.warning("README.md was edited, so it is kept as it is. Check that it still describes the weights.")
        return existing
    if not found and existing.strip() and not _is_placeholder(existing):
        return existing

    steps = stored_steps(config.get("provenance"))
    architecture = (config.get("architectures") or [""])[0]
    auto_class, task = next(value for ending, value in _TASKS.items() if architecture.endswith(ending))
    essentials = {
        "title": as_text(name.split("/")[-1]) if name else "GPT-2B",
        "parameters": config["provenance"].get("parameters", 0),
        "history": _history(steps),
        "snippet": _snippet(name, auto_class, has_tokenizer, config),
    }
    try:
        body = importlib.import_module(".hub_card.card", __package__).fill_template(config, essentials)
    except ModuleNotFoundError:
        body = _BRIEF.format(**essentials)
    metadata = _metadata(steps, task)
    # The comment lists the header fields that were generated, which tells them from the owner's later.
    fields = " ".join(_checksum(json.dumps(item)) for item in metadata.items())
    block = f"<!-- gpt2b:begin {_checksum(body)} {fields} -->\n{body}\n<!-- gpt2b:end -->"
    if not found:
        return f"---\n{ModelCardData(**metadata).to_yaml()}\n---\n\n{block}\n"
    card = ModelCard(existing[: found.start()].removeprefix("\ufeff") + block + existing[found.end() :])
    header = card.data.to_dict().items()
    owners = dict(item for item in header if _checksum(json.dumps(item, default=str)) not in found["fields"])
    card.data = ModelCardData(**metadata | owners)
    return str(card)


def read_card(folder: Path) -> str:
    """The text of a folder's README.md, if it has one."""
    path = folder / "README.md"
    return path.read_text(encoding="utf-8", errors="surrogateescape") if path.is_file() else ""


def write_card(staging: Path, folder: Path, config: Mapping[str, Any]) -> None:
    """Put the card into `staging`, whose files are about to join those of `folder`."""
    has_tokenizer = any((place / file).is_file() for place in (staging, folder) for file in TOKENIZER_FILES)
    existing = read_card(folder)
    if (card := model_card(config, None, has_tokenizer, existing)) != existing:
        (staging / "README.md").write_text(card, encoding="utf-8", errors="surrogateescape")


def as_text(value: Any) -> str:
    """A value as one line of Markdown in which no character is markup."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    return re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", " ".join(str(value).split()))


def _checksum(text: str) -> str:
    return hashlib.sha256(" ".join(text.split()).encode(errors="replace")).hexdigest()[:8]


def _is_placeholder(card: str) -> bool:
    """Whether this is the blank form that pushing a tokenizer leaves in a new repository."""
    description = "This is the model card of a 🤗 transformers model that has been pushed on the Hub. "
    description += "This model card has been automatically generated."
    return ModelCard.from_template(ModelCardData(), model_description=description).text.strip() in card


def _metadata(steps: list[Step], task: str) -> dict[str, Any]:
    metadata = {"library_name": "transformers", "pipeline_tag": task, "tags": ["gpt2b"]}
    for step in steps:
        metadata |= step.get("license", {})
        metadata |= {"base_model": step["base_model"]} if "base_model" in step else {}
    return metadata


def _history(steps: list[Step]) -> str:
    events = {step.get("event") for step in steps}
    lines = [f"- {_sentence(step)}" for step in steps]
    if "initialized" in events and not events & {"trained", "changed"}:
        lines.insert(0, "**These weights are untrained.** The model's output is noise until you train it.\n")
    return "\n".join(lines)


def _sentence(step: Step) -> str:
    match step.get("event"):
        case "initialized":
            return "Initialized at random."
        case "converted":
            license = step.get("license", {})
            named = license.get("license_name") or license.get("license")
            terms = f"Its licence is {as_text(named)}." if named else "Its licence is not stated: check before sharing."
            return f"Converted from {as_text(step['source'])} ({as_text(step['layout'])} layout). {terms}"
        case "trained":
            rows = "".join(f"\n  - {as_text(key)}: {as_text(value)}" for key, value in step["details"].items())
            return f"Trained.{rows}"
        case "changed":
            return "The weights were then changed, by training or by other code that left no details."
        case "edited":
            return as_text(step["note"])
    return "Loaded from a checkpoint that does not say how its weights came about."


def _snippet(name: str | None, auto_class: str, has_tokenizer: bool, config: Mapping[str, Any]) -> str:
    is_ours = config["model_type"] == "gpt2b"
    trust = ", trust_remote_code=True" if is_ours and "auto_map" in config else ""
    lines = [
        *["import modeling_gpt2b"] * (is_ours and not trust),
        f"from transformers import {auto_class}" + ", AutoTokenizer" * has_tokenizer,
        "",
        f"name = {json.dumps(name)}" if name else 'name = "."  # this folder, or its name on the Hub',
        f"model = {auto_class}.from_pretrained(name{trust})",
    ]
    generate = "model.generate(**inputs, max_new_tokens=20)[0]"
    if has_tokenizer:
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained(name{trust})")
        lines.append('inputs = tokenizer("Once upon a time", return_tensors="pt")')
        generate = f"tokenizer.decode({generate})"
    else:
        lines.insert(0, "import torch")
        lines.append('inputs = {"input_ids": torch.tensor([[1, 2, 3]])}  # no tokenizer was saved with the model')
    lines.append(f"print({generate if auto_class.endswith('CausalLM') else 'model(**inputs)[0]'})")
    return "\n".join(["```python", *lines, "```"])
