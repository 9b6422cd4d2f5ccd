"""How a run's export joins what its output folder holds by then."""

import filecmp
import hashlib
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..by_products import by_products, is_untouched_export, replacement_notes
from ..file_names import ADAPTER_FILES, MODEL_FILES, matching, weight_files
from ..folders import output_folder, remove_abandoned, staged_folder
from ..model_card import read_card, with_generated_part
from ..saving import complete_checkpoint
from ..stored_files import read_json, some_of


def _weights_in(folder: Path) -> list[str]:
    return matching(f"{weight_files()}|{ADAPTER_FILES}", (path.name for path in folder.glob("*")))


def model_stamp(folder: Path) -> str:
    """Changes whenever the model in the folder is written again."""
    stats = {name: (folder / name).stat() for name in _weights_in(folder)}
    stamps = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]


@contextmanager
def export_folder(
    folder: Path, may_replace: bool, has_checkpoint: bool, files: dict[str, Path], say: Callable[[str], None]
) -> Iterator[Path]:
    """Yield a folder to export into, whose files then join `folder`, and are listed in `files`.

    Unless it `may_replace` the model there, another model is refused, and the same one gets only the files it lacks.
    """
    remove_abandoned(folder)
    replaces = may_replace or not _weights_in(folder)
    removed = by_products(folder) if may_replace else []
    with output_folder(folder, True, also=removed) if replaces else staged_folder(folder) as staging:
        yield staging
        if not replaces:
            _refuse_other_model(staging, folder, has_checkpoint)
        _keep_owners_files(staging, folder)
        written = [path.name for path in staging.iterdir()]
        names = ["README.md", *(name for name in written if (staging / name).is_file())]
        files |= {name: folder / name for name in names}
        for path in () if replaces else [staging / name for name in written if (folder / name).exists()]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    if not replaces:
        say(f"{folder} holds this run's model already, so its files stay as they are. --overwrite writes them anew.")
    elif may_replace:
        own_checkpoints = [path.name for path in folder.glob("checkpoint-*")]
        for note in replacement_notes(folder, removed, written + own_checkpoints):
            say(note)


def _refuse_other_model(staging: Path, folder: Path, has_checkpoint: bool) -> None:
    held = _weights_in(folder)
    if filecmp.cmpfiles(staging, folder, held, shallow=False)[0] == held:
        return
    remedy = "The run is safe in its last checkpoint. Move that model away and run this again, or pass --overwrite."
    if not has_checkpoint:
        remedy = f"This run's model is in {staging.rename(folder / f'export-{secrets.token_hex(4)}')}."
    raise ValueError(f"{folder} holds another model than this run's ({some_of(held)}), which stays. {remedy}")


def _keep_owners_files(staging: Path, folder: Path, is_subfolder: bool = False) -> None:
    """`staging` was written as if `folder` were empty. A subfolder replaces its namesake whole."""
    if not folder.is_dir():
        return
    card = staging / "README.md"
    generated = read_card(staging)
    card.unlink()
    if (staging / "config.json").is_file():
        complete_checkpoint(staging, folder, read_json(staging / "config.json")["provenance"], keeps_tokenizer=False)
    elif (text := with_generated_part(read_card(folder), generated)) != read_card(folder):
        card.write_text(text, encoding="utf-8", errors="surrogateescape")
    for name in ("adapter", "ema"):
        if (staging / name).is_dir():
            _keep_owners_files(staging / name, folder / name, is_subfolder=True)
    for path in folder.iterdir() if is_subfolder else ():
        is_outdated = re.fullmatch(MODEL_FILES, path.name) or (path.name == "adapter" and is_untouched_export(path))
        if not is_outdated and not (staging / path.name).exists():
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, staging / path.name)
