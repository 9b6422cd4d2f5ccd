"""Writing into a folder without losing what is there."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# `Trainer` never uploads names that start with an underscore.
STAGING_PREFIX = "_gpt2b-partial-"
# Marks a staging folder as complete, and lists the older files that go when it moves in.
_OUTDATED = ".outdated"


def weight_files(variant: str | None = None) -> str:
    """A pattern for the names of a model's weight files: single or sharded, safetensors or pickled."""
    tag = re.escape(f".{variant}") if variant else ""
    shard = r"(-\d{5}-of-\d{5})?"
    return rf"(model|pytorch_model)({tag}{shard}\.(safetensors|bin)|\.(safetensors|bin)\.index{tag}\.json)"


# What Transformers reads from a model's folder. One left from another model would silently become part of the new one.
MODEL_FILES = (
    rf"{weight_files()}|(config|generation_config|adapter_config|tokenizer|tokenizer_config|special_tokens_map"
    r"|added_tokens|vocab|chat_template)\.json|adapter_model\.(safetensors|bin)"
    r"|(tokenizer|spiece)\.model|(merges|vocab)\.txt|chat_template\.jinja|additional_chat_templates"
)


def check_output_folder(folder: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Refuse a path that is a file, or a folder that holds anything unless `overwrite` is set."""
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Name a folder to write into.")
    if overwrite:  # before the folder is read as the source of its own conversion
        _finish_moves(path)
    held = sorted(entry.name for entry in path.glob("*") if not entry.name.startswith(STAGING_PREFIX))
    if held and not overwrite:
        raise FileExistsError(
            f"{path} is not empty (it holds {held[0]}). Name a new folder, or pass --overwrite (overwrite=True)."
        )
    return path


@contextmanager
def output_folder(folder: str | os.PathLike[str], overwrite: bool = False, stale: str = MODEL_FILES) -> Iterator[Path]:
    """`check_output_folder`, then `staged_folder`. Overwriting replaces the model's files and keeps all others."""
    path = check_output_folder(folder, overwrite)
    for abandoned in path.glob(f"{STAGING_PREFIX}*"):  # by a process that was killed
        shutil.rmtree(abandoned)
    # Where there is no model, a file such as vocab.txt is the user's own.
    weights = rf"{weight_files()}|adapter_model\..*"
    holds_model = any(re.fullmatch(weights, entry.name) for entry in path.glob("*"))
    with staged_folder(path, stale if holds_model else "") as staging:
        yield staging


@contextmanager
def staged_folder(folder: str | os.PathLike[str], stale: str = "") -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` only if the block finishes.

    Files arrive by renaming, so a model that has the old ones memory-mapped keeps its weights. Older files whose
    names match the pattern `stale` are removed.
    """
    path = Path(folder)
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    _finish_moves(path)
    staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=path))  # inside, to be on the same file system
    try:
        yield staging
        written = set(os.listdir(staging))
        outdated = [name for name in os.listdir(path) if name not in written and re.fullmatch(stale, name)]
        (staging / _OUTDATED).write_text("\n".join(outdated), encoding="utf-8")
        try:
            _move_in(staging)
        except KeyboardInterrupt:  # stopping now would leave a mixture of two models
            _move_in(staging)
            raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new and not any(path.iterdir()):
            path.rmdir()


def _finish_moves(folder: Path) -> None:
    """A process that was killed while its files moved in has left a mixture of two models, and the rest of the new."""
    for mark in list(folder.glob(f"{STAGING_PREFIX}*/{_OUTDATED}")):
        _move_in(mark.parent)
        shutil.rmtree(mark.parent)


def _move_in(staging: Path) -> None:
    folder = staging.parent
    for entry in [entry for entry in staging.iterdir() if entry.name != _OUTDATED]:
        if entry.is_dir():
            _remove(folder / entry.name)
        entry.replace(folder / entry.name)
    outdated = (staging / _OUTDATED).read_text(encoding="utf-8").splitlines()
    for entry in [entry for entry in folder.iterdir() if entry.name in outdated]:
        _remove(entry)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
