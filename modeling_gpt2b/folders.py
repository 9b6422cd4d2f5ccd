"""Writing into a folder so that, whatever interrupts it, the folder holds the old model or the new one, or is refused.

A save works inside the folder, to be on the same file system:

    _gpt2b-partial-XXXX/
        new/        the files as they are written
        old/        the files that they displace, kept until all have moved
        outdated    the names of older files that have no successor

While the files move, config.json is a notice that no loader accepts. The real one arrives last.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .file_names import ADAPTER_FILES, MODEL_FILES, matching, weight_files

# `Trainer` never uploads names that start with an underscore.
STAGING_PREFIX = "_gpt2b-partial-"
UNSAVED_PREFIX = "_gpt2b-unsaved-"  # complete files that could not move in
# The file that a loader opens first.
_ENTRY_POINTS = r"(adapter_)?config\.json|(.*\.)?Modelfile"

UNFINISHED = "A save into this folder was interrupted. To finish it, run: gpt2b inspect FOLDER"
# Transformers and PEFT quote these fields when they refuse them, so the remedy shows without this package too.
_NOTICE = json.dumps(
    dict.fromkeys(("model_type", "transformers_weights", "peft_type", "base_model_name_or_path"), UNFINISHED), indent=2
).encode()


def check_output_folder(folder: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Refuse a path that is a file, or a folder that holds anything unless `overwrite` is set."""
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Name a folder to write into.")
    held = sorted(entry.name for entry in path.glob("*") if not entry.name.startswith((STAGING_PREFIX, UNSAVED_PREFIX)))
    if held and not overwrite:
        raise FileExistsError(
            f"{path} is not empty (it holds {held[0]}). Name a new folder, or pass --overwrite (overwrite=True)."
        )
    return path


@contextmanager
def output_folder(
    folder: str | os.PathLike[str], overwrite: bool = False, stale: str = MODEL_FILES, also: Collection[str] = ()
) -> Iterator[Path]:
    """`check_output_folder`, then `staged_folder`. Overwriting removes the model's files, and those named in `also`."""
    path = check_output_folder(folder, overwrite)
    remove_abandoned(path)
    # Where there is no model, a file such as vocab.txt is the user's own.
    holds_model = matching(f"{weight_files()}|{ADAPTER_FILES}", (entry.name for entry in path.glob("*")))
    with staged_folder(path, "|".join([stale if holds_model else "", *map(re.escape, also)]).strip("|")) as staging:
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
    with _workspace(path) as work:
        try:
            (work / "new").mkdir()
            yield work / "new"
            held = os.listdir(path)
            if matching(stale, held) or set(held) & set(os.listdir(work / "new")):
                _flush(work / "new")
        except BaseException:
            shutil.rmtree(work, ignore_errors=True)
            if is_new and not any(path.iterdir()):
                path.rmdir()
            raise
        finish_save(path)
        with _lock(path):
            _commit(work, stale)


def finish_save(folder: str | os.PathLike[str]) -> None:
    """Move in the rest of a save that was interrupted while its files moved, if there is one."""
    path = Path(folder)
    if is_unfinished(path):
        with _lock(path):  # waits for a save that is still at work
            for work in _half_moved(path):
                try:
                    _move_in(work, [])
                except OSError as error:
                    raise _unfinished_error(work, error) from error
                _discard(work)


def is_unfinished(folder: str | os.PathLike[str]) -> bool:
    """Whether the folder holds parts of two models."""
    return bool(_half_moved(Path(folder)))


def remove_abandoned(folder: str | os.PathLike[str]) -> None:
    """Free the space that killed saves hold. One that had begun to move in is finished, and a live one is spared."""
    path = Path(folder)
    finish_save(path)
    if any(path.glob(f"{STAGING_PREFIX}*")):
        with _lock(path):
            for work in set(path.glob(f"{STAGING_PREFIX}*")) - set(_half_moved(path)):
                with suppress(FileNotFoundError), _lock(work, wait=False) as is_abandoned:
                    if is_abandoned:
                        _discard(work)


@contextmanager
def _lock(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Yields False if the lock is taken and `wait` is off. The system releases the locks of a killed process."""
    if sys.platform == "win32":  # which cannot lock a folder
        yield True
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_free = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other than this one: the file system has no locks
            is_free = not isinstance(error, BlockingIOError)
        yield is_free
    finally:
        with suppress(OSError):  # closing is not enough if a child was forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextmanager
def _workspace(folder: Path) -> Iterator[Path]:
    """A new staging folder, locked for as long as it is in use."""
    with ExitStack() as held:
        with _lock(folder):  # or another save could find it before it is locked
            work = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=folder))
            held.enter_context(_lock(work))
        yield work


def _half_moved(folder: Path) -> list[Path]:
    marked = [mark.parent for mark in folder.glob(f"{STAGING_PREFIX}*/outdated")]
    has_notice = marked and any(_is_notice(folder / name) for name in matching(_ENTRY_POINTS, os.listdir(folder)))
    # Release 0.1.0 wrote no notice, and kept the new files beside their list, `.outdated`.
    return (marked if has_notice else []) + [mark.parent for mark in folder.glob(f"{STAGING_PREFIX}*/.outdated")]


def _is_notice(path: Path) -> bool:
    return path.is_file() and path.read_bytes() == _NOTICE


def _commit(work: Path, stale: str) -> None:
    folder, renames = work.parent, list[tuple[Path, Path]]()
    held, written = set(os.listdir(folder)), set(os.listdir(work / "new"))
    outdated = matching(stale, held - written)
    replaces_model = bool(matching(_ENTRY_POINTS, [*written, *outdated]))
    for mark in folder.glob(f"{STAGING_PREFIX}*/outdated") if replaces_model else ():
        mark.unlink()  # of a save that was killed before its notice, and could be mistaken for the owner of ours
    try:
        (work / "old").mkdir()
        if replaces_model:
            (work / "outdated").write_text("\n".join(outdated), encoding="utf-8")
        try:
            _move_in(work, renames, outdated)
        except KeyboardInterrupt:  # what is left takes only a moment
            _move_in(work, renames, outdated)
            _discard(work)
            raise
    except OSError as error:
        raise _roll_back(work, renames, error) from error
    _discard(work)
    for superseded in folder.glob(f"{UNSAVED_PREFIX}*") if replaces_model else ():
        shutil.rmtree(superseded, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Without this, a power cut could keep the removal of the old files and lose the contents of the new."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _move_in(work: Path, renames: list[tuple[Path, Path]], outdated: Collection[str] | None = None) -> None:
    """Can be repeated from wherever it stopped. `renames` collects the renames that would undo it."""
    folder, old = work.parent, work / "old"
    new, mark = (work / "new", work / "outdated") if (work / "new").is_dir() else (work, work / ".outdated")
    if outdated is None:
        outdated = set(mark.read_text(encoding="utf-8").splitlines()) & set(os.listdir(folder))
    arriving = sorted(entry.name for entry in new.iterdir() if entry not in (mark, old))
    entry_points = matching(_ENTRY_POINTS, [*arriving, *outdated])
    old.mkdir(exist_ok=True)

    def rename(source: Path, target: Path) -> None:
        source.replace(target)
        renames.append((target, source))

    for name in entry_points:
        if not _is_notice(folder / name):
            # Copied aside and not moved, so that the folder is never without either the file or the notice.
            was_held = (folder / name).exists()
            if was_held:
                shutil.copyfile(folder / name, old / name)
            (old / "notice").write_bytes(_NOTICE)
            (old / "notice").replace(folder / name)
            renames.append((old / name, folder / name) if was_held else (folder / name, old / "notice"))
    for name in [*outdated, *arriving]:
        # Without a notice, readers may be at work, and a file that is replaced in one step is never missing.
        is_in_the_way = entry_points or name in outdated or (folder / name).is_dir()
        if name not in entry_points and is_in_the_way and os.path.lexists(folder / name):
            rename(folder / name, old / name)
        if name not in entry_points and name in arriving:
            rename(new / name, folder / name)
    for name in sorted(entry_points, key=arriving.__contains__):
        if name in arriving:
            (new / name).replace(folder / name)
        else:
            rename(folder / name, old / f"{name}.notice")


def _roll_back(work: Path, renames: list[tuple[Path, Path]], cause: OSError) -> OSError:
    """Put the old files back and keep the new ones apart. Returns the error that says so."""
    try:
        for source, target in reversed(renames):
            source.replace(target)
    except OSError:
        return _unfinished_error(work, cause)
    kept = work / "new"
    with suppress(OSError):
        (work / "outdated").unlink(missing_ok=True)
        kept = kept.rename(work.with_name(work.name.replace(STAGING_PREFIX, UNSAVED_PREFIX)))
        _discard(work)
    return OSError(
        f"The new files could not move into {work.parent}, which is as it was: {cause}. They are complete, in {kept}. "
        "Close any program that has the old files open, or free some space, and save again."
    )


def _unfinished_error(work: Path, cause: OSError) -> OSError:
    return OSError(
        f"The save into {work.parent} is unfinished: {cause}. The rest of it is in {work.name}. Close any program that "
        f"has the old files open, or free some space, and run: gpt2b inspect {work.parent}"
    )


def _discard(work: Path) -> None:
    for mark in ("outdated", ".outdated"):  # first, so that what a kill leaves is never taken for a complete save
        (work / mark).unlink(missing_ok=True)
    shutil.rmtree(work, ignore_errors=True)
