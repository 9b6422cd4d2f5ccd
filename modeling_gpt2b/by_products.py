"""What `train` and `convert` write beside a model, and which of it goes when that model is replaced."""

import hashlib
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

from .file_names import MODEL_FILES
from .model_card import has_owners_text, read_card
from .stored_files import read_json

CURVE, RESULTS = "loss_curve.png", "training_results.json"
_SUBFOLDERS = ("adapter", "ema")
_SIGNATURE = "# Written by gpt2b: "


def signed(modelfile: str) -> str:
    """With a last line that tells an untouched Modelfile from one that its owner wrote or edited."""
    return f"{modelfile}{_SIGNATURE}{hashlib.sha256(' '.join(modelfile.split()).encode()).hexdigest()[:8]}\n"


def by_products(folder: Path) -> list[str]:
    """The names of the entries that were made from the folder's model, and that hold nothing of their owner's."""
    names = []
    if _has_run_results(folder):
        names += [RESULTS, CURVE, *(name for name in _SUBFOLDERS if is_untouched_export(folder / name))]
    if (folder / "Modelfile").is_file():
        text = (folder / "Modelfile").read_text("utf-8-sig", errors="replace")
        body, signature, _ = text.rpartition(_SIGNATURE)
        if signature and body.startswith("FROM ./model.gguf\n"):
            names += ["model.gguf", *["Modelfile"] * (signed(body) == text)]
    return sorted(name for name in names if (folder / name).exists())


def _has_run_results(folder: Path) -> bool:
    """A project of the user's may have a file of the same name."""
    try:
        return read_json(folder / RESULTS).keys() >= {"steps", "tokens", "log"}
    except OSError:
        return False


def is_untouched_export(folder: Path) -> bool:
    """Whether a trainer wrote all that is in this folder."""
    if not any(folder.rglob("training_args.bin")) or has_owners_text(read_card(folder)):
        return False
    known = {"README.md", "training_args.bin", "modeling_gpt2b.py"}
    with suppress(FileNotFoundError):  # the code of whichever release saved it
        known |= {Path(file).name for file in get_relative_import_files(folder / "modeling_gpt2b.py")}
    others = [path for path in folder.iterdir() if path.name not in known and not re.fullmatch(MODEL_FILES, path.name)]
    return all(path.name == "adapter" and is_untouched_export(path) for path in others)


def replacement_notes(folder: Path, removed: Collection[str], renewed: Collection[str]) -> list[str]:
    """For the user, once a model has been replaced: what went with it, and what stays though it may belong to it."""
    pattern = "|".join([*_SUBFOLDERS, r"checkpoint-\d+|.*\.gguf|Modelfile"])
    kept = [path.name for path in folder.iterdir() if re.fullmatch(pattern, path.name)]
    lists = {"Removed with the model that was replaced": removed, "Kept, though not made from the new model": kept}
    names = {label: sorted(set(entries) - set(renewed)) for label, entries in lists.items()}
    return [f"{label}: {', '.join(entries)}." for label, entries in names.items() if entries]
