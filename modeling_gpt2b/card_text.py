"""The parts of a model card, in Markdown: its title, the weights' history, and a snippet that runs."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .provenance import Step

# The ending of a model's class name -> its Auto class and its task on the Hub.
_TASKS = {
    "ForSequenceClassification": ("AutoModelForSequenceClassification", "text-classification"),
    "ForTokenClassification": ("AutoModelForTokenClassification", "token-classification"),
    "ForCausalLM": ("AutoModelForCausalLM", "text-generation"),
    "LMHeadModel": ("AutoModelForCausalLM", "text-generation"),
    "": ("AutoModel", "feature-extraction"),
}


def as_text(value: Any) -> str:
    """A value as one line of Markdown in which no character is markup."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    return re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", " ".join(str(value).split()))


def auto_class_and_task(config: Mapping[str, Any]) -> tuple[str, str]:
    architecture = (config.get("architectures") or [""])[0]
    return next(value for ending, value in _TASKS.items() if architecture.endswith(ending))


def title(name: str | None, steps: list[Step], parameters: int) -> str:
    """The repository's name. Without one, what the model was made from, or else its size."""
    if name:
        return as_text(name.split("/")[-1])
    if sources := [step["source"] for step in steps if step["event"] == "converted"]:
        return f"A model based on {as_text(sources[-1])}"
    return f"A model with {parameters:,} parameters"


def history(steps: list[Step]) -> str:
    events = {step.get("event") for step in steps}
    lines = [f"- {_sentence(step)}" for step in steps]
    if "initialized" in events and events <= {"initialized", "edited"}:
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
        case "unchecked":
            return "Whether the weights were changed after that is not known."
        case "edited":
            return as_text(step["note"])
    return "Loaded from a checkpoint that does not say how its weights came about."


def snippet(name: str | None, config: Mapping[str, Any], has_tokenizer: bool, is_chat: bool) -> str:
    auto_class, task = auto_class_and_task(config)
    is_ours, generates = config["model_type"] == "gpt2b", task == "text-generation"
    trust = ", trust_remote_code=True" if is_ours and "auto_map" in config else ""
    lines = [
        *["import modeling_gpt2b"] * (is_ours and not trust),
        f"from transformers import {auto_class}" + ", AutoTokenizer" * has_tokenizer,
        "",
        name_line(name),
        f"model = {auto_class}.from_pretrained(name{trust})",
    ]
    output = "model.generate(**inputs, max_new_tokens=20)[0]"
    if has_tokenizer:
        lines.append(f"tokenizer = AutoTokenizer.from_pretrained(name{trust})")
        output = f"tokenizer.decode({output})"
    if not has_tokenizer:  # which may yet be saved beside the model
        lines.insert(0, "import torch")
        lines.append('inputs = {"input_ids": torch.tensor([[1, 2, 3]])}  # token ids, from the model\'s tokenizer')
    elif is_chat and generates:
        lines.append('messages = [{"role": "user", "content": "What is a lighthouse for?"}]')
        lines.append(
            "inputs = tokenizer.apply_chat_template(\n"
            '    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"\n)'
        )
    else:
        lines.append('inputs = tokenizer("Once upon a time", return_tensors="pt")')
    lines.append(f"print({output if generates else 'model(**inputs)[0]'})")
    return "\n".join(["```python", *lines, "```"])


def name_line(name: str | None) -> str:
    return f"name = {json.dumps(name)}" if name else 'name = "."  # this folder, or its name on the Hub'
