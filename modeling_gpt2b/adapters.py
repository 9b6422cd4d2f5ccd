"""What an adapter records about its base, so that other weights under the same name are noticed.

The record is in the header of the adapter's weights file. PEFT ignores it, and drops it when it saves that file anew.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from .provenance import stored_checksums, stored_steps
from .stored_files import check_weights_file, read_json

MERGE_ADVICE = (
    "Give the merged model: `gpt2b train --lora` leaves it in its output folder. To merge by yourself, save "
    "`AutoPeftModelForCausalLM.from_pretrained(ADAPTER, dtype=torch.float32).merge_and_unload()`. In half precision, "
    "a merge rounds much of the training away."
)
_WEIGHTS, _KEY = "adapter_model.safetensors", "gpt2b_base"


def describe_base(model: Any) -> dict[str, Any]:
    """The checkpoint that `model` was loaded from, whatever dtype it was loaded in."""
    name, record = str(model.name_or_path), getattr(model.config, "provenance", None)
    path = Path(name, "config.json")
    stored = read_json(path) if name and path.is_file() else {"provenance": record}
    steps = [
        step for step in stored_steps(stored.get("provenance")) if not step.get("note", "").startswith("Quantized")
    ]
    return {
        "name": _digest(os.path.realpath(name) if os.path.isdir(name) else name),  # a path would name its owner
        "checksums": stored_checksums(stored.get("provenance")),
        "history": _digest(steps),
        "precision": _digest([stored.get("dtype"), stored.get("quantization_config")]),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def record_base(folder: Path, base: dict[str, Any]) -> None:
    """Add the result of `describe_base` to the adapter in `folder`."""
    path, rewritten = folder / _WEIGHTS, folder / f"_{_WEIGHTS}"
    if base["checksums"] and path.is_file():
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
            save_file(tensors, rewritten, (file.metadata() or {}) | {_KEY: json.dumps(base)})
        del tensors  # Windows replaces no file that is mapped
        rewritten.replace(path)


def check_base(folder: Path, model: Any) -> None:
    """Refuse a base that was replaced. A model of another name is the user's choice, as is a quantized or cast one."""
    if not (path := folder / _WEIGHTS).is_file():
        return
    check_weights_file(path)
    with safe_open(path, "pt") as file:
        then = json.loads((file.metadata() or {}).get(_KEY, "{}"))
    if not then or then["name"] != (now := describe_base(model))["name"]:
        return
    loaded = stored_checksums(getattr(model.config, "provenance", None))
    is_rounded = then["history"] == now["history"] and then["precision"] != now["precision"]
    if loaded and loaded != then["checksums"] and not is_rounded:
        raise ValueError(
            f"The adapter {folder} was trained on other weights than {model.name_or_path} holds now. Restore those, "
            "set `base_model_name_or_path` in its adapter_config.json to a copy of them, or use the merged model. "
            "To put it on these weights on purpose, use `PeftModel.from_pretrained(model, ADAPTER)`."
        )
