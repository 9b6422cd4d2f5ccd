"""Checkpoints that are whole or absent, and that load on any number of processes.

checkpoint-N/
    config.json, model.safetensors ...    a normal model, or a normal adapter
    state/NAME.pt                         the optimizer's state and the average of one weight, unsharded
    schedule.pt, trainer_state.json, scaler.pt
    checkpoint.json                       the format's version, the run's settings, and a checksum of each file of state
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from ..folders import STAGING_PREFIX, remove_abandoned
from ..stored_files import check_format
from .ema import WeightAverage
from .parallel import Parallelism

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_STATE_SUFFIXES = (".safetensors", ".pt", ".json")  # the card, for one, may be edited
_REMEDY = "Delete that folder to resume from the checkpoint before it, or to start again if there is none."


def list_checkpoints(folder: str | os.PathLike[str]) -> list[Path]:
    """Oldest first."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in Path(folder).glob("checkpoint-*")}
    return sorted((path for path, step in steps.items() if step.isdigit()), key=lambda path: int(steps[path]))


def remove_checkpoints(folders: Sequence[Path]) -> None:
    """All are renamed first, so that a kill leaves no half of one, and no mixture of two runs."""
    for folder in [_set_aside(folder) for folder in folders if folder.exists()]:
        shutil.rmtree(folder)


def _set_aside(folder: Path) -> Path:
    aside = folder.with_name(f"{STAGING_PREFIX}old-{folder.name}")
    shutil.rmtree(aside, ignore_errors=True)
    return folder.rename(aside)


@contextmanager
def naming_write_errors(folder: Path) -> Iterator[None]:
    """torch and safetensors report a full disk in terms of their own formats."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if isinstance(error, RuntimeError) and "inline_container" not in str(error):
            raise
        reason = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            f"Cannot write {folder}: {reason}. If the disk is full, free some space and run the same command "
            "again. Earlier checkpoints are unharmed."
        ) from error


@contextmanager
def new_checkpoint(
    folder: Path, facts: dict[str, Any], parallel: Parallelism, replaces: Sequence[Path] = ()
) -> Iterator[Path]:
    """Yields a folder for all processes to write into. It gets its real name once all of it is on the disk.

    Only then do the checkpoints that it `replaces` go.
    """
    staging = folder.with_name(STAGING_PREFIX + folder.name)
    try:
        with naming_write_errors(folder):
            if parallel.rank == 0:
                remove_abandoned(folder.parent)
                (staging / "state").mkdir(parents=True)
            parallel.wait()
            yield staging
            parallel.wait()
            if parallel.rank == 0:
                files = [path for path in sorted(staging.rglob("*")) if path.is_file()]
                state = [path for path in files if path.suffix in _STATE_SUFFIXES]
                checksums = {path.relative_to(staging).as_posix(): _checksum(path) for path in state}
                manifest = {"version": FORMAT_VERSION, **facts, "files": checksums}
                (staging / MANIFEST).write_text(json.dumps(manifest, indent=1))
                for path in [*files, staging / MANIFEST]:
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                _move_in(staging, folder, [other for other in replaces if other != folder])
            parallel.wait()
    finally:
        if parallel.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _move_in(staging: Path, folder: Path, replaces: list[Path]) -> None:
    namesake = _set_aside(folder) if folder.exists() else None
    try:
        staging.rename(folder)
    except BaseException:
        if namesake and not folder.exists():
            namesake.rename(folder)
        raise
    remove_checkpoints([*replaces, *filter(None, [namesake])])


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Keep the last `limit` checkpoints up to `newest`, and the best one."""
    existing = list_checkpoints(newest.parent)
    older = existing[: existing.index(newest) + 1][: -limit if limit and limit > 0 else 0]
    remove_checkpoints([folder for folder in older if str(folder) != best])


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["version"]
    except (OSError, ValueError, LookupError, TypeError):
        raise ValueError(f"{folder} is incomplete or not GPT2BTrainer's: no sound {MANIFEST}. {_REMEDY}") from None
    check_format(folder, version, FORMAT_VERSION)
    return manifest


def check_contents(folder: Path, manifest: dict[str, Any]) -> None:
    """Neither torch nor safetensors notices changed bytes within a tensor."""
    for name, checksum in manifest["files"].items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            raise ValueError(f"{folder} is incomplete or damaged: {name} is missing or has changed. {_REMEDY}")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:  # XXH3 is faster than a disk
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def save_state(
    folder: Path, weights: dict[str, Tensor], optimizer: Any, ema: WeightAverage | None, parallel: Parallelism
) -> None:
    """One weight at a time, so that gathering needs little memory."""
    for name, weight in weights.items():
        state = dict(optimizer.state.get(weight, {})) | ({"ema": ema.averages[name]} if ema else {})
        state = {key: parallel.gather(value) for key, value in state.items()}
        if parallel.writes(name):
            _save(state, folder / "state" / f"{name}.pt")


def load_state(
    folder: Path, weights: dict[str, Tensor], optimizer: Any, ema: WeightAverage | None, parallel: Parallelism
) -> None:
    # Not through load_state_dict, which would cast the state to the weights' dtype.
    fused = {id(weight) for group in optimizer.param_groups if group.get("fused") for weight in group["params"]}
    for name, weight in weights.items():
        state = torch.load(folder / "state" / f"{name}.pt", map_location="cpu", weights_only=True)
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == weight.shape:
                state[key] = parallel.scatter(value, weight)
            elif isinstance(value, Tensor) and (value.ndim or id(weight) in fused):
                state[key] = value.to(weight.device)
        if ema:
            ema.averages[name] = state.pop("ema")
        optimizer.state[weight] = state


def save_schedule(folder: Path, optimizer: Any, scheduler: Any) -> None:
    groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
    _save({"groups": groups, "scheduler": scheduler.state_dict()}, folder / "schedule.pt")


def load_schedule(folder: Path, optimizer: Any, scheduler: Any) -> None:
    saved = torch.load(folder / "schedule.pt", map_location="cpu", weights_only=True)
    scheduler.load_state_dict(saved["scheduler"])
    for group, settings in zip(optimizer.param_groups, saved["groups"], strict=True):
        group.update(settings)


def _save(state: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:  # given a path, torch would hide the system's reason for a failure
        torch.save(state, file)
