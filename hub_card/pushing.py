"""`push`: check a folder, pick the model's files out of it, and upload them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HfHubHTTPError
from transformers.dynamic_module_utils import get_relative_import_files

import modeling_gpt2b
from modeling_gpt2b.conversion.lazy import finite, model_class
from modeling_gpt2b.conversion.reading import Checkpoint, find_weight_files
from modeling_gpt2b.conversion.sources import open_weights
from modeling_gpt2b.file_names import LEGAL_FILES, MODEL_FILES, weight_files
from modeling_gpt2b.folders import finish_save
from modeling_gpt2b.hub_files import hub_refusal
from modeling_gpt2b.loading import check_one_model
from modeling_gpt2b.pretrained import load_config
from modeling_gpt2b.quantization import METHOD
from modeling_gpt2b.saving import code_files
from modeling_gpt2b.stored_files import check_model_files, read_json
from modeling_gpt2b.uploading import upload_model

_DOCUMENTS = rf"README\.md|{LEGAL_FILES}|.*\.gguf|(.*\.)?Modelfile"


@dataclass
class Push:
    """What `push` did."""

    url: str
    files: list[str]


def push(
    folder: str | os.PathLike[str],
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | None = None,
    commit_message: str | None = None,
) -> Push:
    """Upload the model in `folder`, in one commit: its weights, config, code, tokenizer and card, and nothing else."""
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Give the folder that the model was saved in.")
    finish_save(path)
    check_model_files(path)
    check_one_model(path)
    files = _model_files(path)
    try:
        commit = upload_model(files, repo_id, private=private, token=token, commit_message=commit_message)
    except (HfHubHTTPError, RuntimeError) as error:
        answer = error.__cause__ if isinstance(error, RuntimeError) else error  # the client wraps a large file's error
        if not isinstance(answer, HfHubHTTPError):
            raise
        raise hub_refusal(answer, f"{repo_id}, and the model was not uploaded") from error
    return Push(commit.commit_url, sorted(files))


def _model_files(folder: Path) -> dict[str, Path]:
    wanted = [path for path in folder.iterdir() if re.fullmatch(f"{MODEL_FILES}|{_DOCUMENTS}", path.name)]
    files = {path.name: path for path in wanted if path.is_file() and not re.fullmatch(weight_files(), path.name)}
    files |= {path.relative_to(folder).as_posix(): path for path in folder.glob("additional_chat_templates/*.jinja")}
    weights = [path for name, path in files.items() if name.startswith("adapter_model.")]
    if "config.json" in files:
        config = read_json(files["config.json"])
        weights += (shards := find_weight_files(str(folder)))  # of one layout, should an older one lie beside it
        files |= {path.name: path for path in shards}
        if len(shards) > 1 or "-of-" in shards[0].name:
            index = re.sub(r"-\d+-of-\d+", "", shards[0].name) + ".index.json"
            files[index] = folder / index
        if config.get("model_type") == "gpt2b":
            files |= _code(folder, config.get("auto_map") or {})
            if hasattr(modeling_gpt2b, (config.get("architectures") or [""])[0]):  # not a user's subclass
                _check_weights_fit(folder, config)
    elif not weights and not any(name.endswith(".gguf") for name in files):
        raise FileNotFoundError(f"{folder} holds no model: it has no config.json, adapter or GGUF file.")
    for name, read in Checkpoint(weights).weights.items():
        finite(read(), name)
    return files


def _check_weights_fit(folder: Path, config: dict[str, Any]) -> None:
    if quantization := config.get("quantization_config"):
        if quantization.get("quant_method") == METHOD:  # loading maps the files, and reads only their headers
            model_class(load_config(folder)).from_pretrained(folder)
    elif open_weights(str(folder), config).checkpoint.was_wrapped:
        raise ValueError(f"The keys in {folder} carry a wrapper's prefix. `gpt2b convert SRC DST` strips it.")


def _code(folder: Path, auto_map: dict[str, str]) -> dict[str, Path]:
    """The code that was saved with the model. If part of it is missing, this release's."""
    entries = {folder / f"{name.split('.')[0]}.py" for name in auto_map.values()}
    try:
        found = entries | {Path(file) for entry in entries for file in get_relative_import_files(entry)}
    except FileNotFoundError:
        found = code_files()
    if not {path.name for path in found} >= {entry.name for entry in entries} or not entries:
        raise ValueError(f"{folder} lacks code or its auto_map. Save it again, or run: gpt2b convert {folder} DST")
    return {path.name: path for path in found}
