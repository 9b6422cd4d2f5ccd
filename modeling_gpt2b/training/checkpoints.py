"""Checkpoints that are whole or absent, know which run they belong to, and load on any number of processes.

checkpoint-N/
    config.json, model.safetensors ...    a normal model, or a normal adapter
    state/NAME.pt                         the optimizer's state and the average of one weight, unsharded
    schedule.pt, trainer_state.json, scaler.pt
    checkpoint.json                       the format's version, the run's settings, and a checksum of each file of state
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from ..folders import STAGING_PREFIX
from ..stored_files import check_format
from .arguments import GPT2BTrainingArguments
from .ema import WeightAverage
from .parallel import Parallelism
from .weights import has_adapter

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
DECIDING_ARGUMENTS = """
    seed data_seed train_sampling_strategy max_steps num_train_epochs learning_rate lr_scheduler_type
    lr_scheduler_kwargs warmup_steps optim optim_args muon weight_decay adam_beta1 adam_beta2 adam_epsilon
    max_grad_norm label_smoothing_factor neftune_noise_alpha ema ema_decay ema_every bf16_weights optimizer_bits
"""
INCIDENTAL_FIELDS = r"_.*|.*_token_id|transformers_version|architectures|auto_map|provenance|use_cache|dtype"
_STATE_SUFFIXES = (".safetensors", ".pt", ".json")  # the card, for one, may be edited
_REMEDY = "Delete that folder to resume from the checkpoint before it, or to start again if there is none."


class OtherRunError(ValueError):
    """The checkpoint was made with other data or settings."""


def list_checkpoints(folder: str | os.PathLike[str]) -> list[Path]:
    """Oldest first."""
    steps = {path: path.name.removeprefix("checkpoint-") for path in Path(folder).glob("checkpoint-*")}
    return sorted((path for path, step in steps.items() if step.isdigit()), key=lambda path: int(steps[path]))


def remove_checkpoint(folder: Path) -> None:
    if folder.exists():  # renamed first, so that a kill leaves no half of it
        doomed = folder.with_name(f"{STAGING_PREFIX}old-{folder.name}")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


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
def new_checkpoint(folder: Path, facts: dict[str, Any], parallel: Parallelism) -> Iterator[Path]:
    """Yields a folder for all processes to write into. It gets its real name once all of it is on the disk."""
    staging = folder.with_name(STAGING_PREFIX + folder.name)
    try:
        with naming_write_errors(folder):
            if parallel.rank == 0:
                for abandoned in folder.parent.glob(f"{STAGING_PREFIX}*"):
                    shutil.rmtree(abandoned)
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
                remove_checkpoint(folder)
                staging.rename(folder)
            parallel.wait()
    finally:
        if parallel.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Keep the last `limit` checkpoints up to `newest`, and the best one."""
    existing = list_checkpoints(newest.parent)
    for folder in existing[: existing.index(newest) + 1][: -limit if limit and limit > 0 else 0]:
        if str(folder) != best:
            remove_checkpoint(folder)


def deciding_settings(args: GPT2BTrainingArguments, model: Any) -> dict[str, Any]:
    """The arguments and config fields that a resumed run must share with the run before it."""
    settings = {name: getattr(args, name) for name in DECIDING_ARGUMENTS.split()}
    config = model.config.to_dict()
    settings |= {name: value for name, value in config.items() if not re.fullmatch(INCIDENTAL_FIELDS, name)}
    for adapter in getattr(model, "peft_config", {}).values():
        settings |= {f"adapter {name}": getattr(adapter, name, None) for name in ("r", "lora_alpha", "lora_dropout")}
    return json.loads(json.dumps(settings | {"adapter": has_adapter(model)}, default=str))


def _other_run(folder: Path, changes: dict[str, tuple[Any, Any]]) -> OtherRunError:
    listed = "; ".join(f"{key} was {str(old)[:20]} and is {str(new)[:20]}" for key, (old, new) in changes.items())
    return OtherRunError(
        f"{folder} belongs to another run: {listed}. To resume it, restore that. To go on from its weights, load "
        "it as the model and name a new output folder. To discard it, delete it or pass --overwrite."
    )


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["version"]
    except (OSError, ValueError, LookupError, TypeError):
        raise ValueError(f"{folder} is incomplete or not GPT2BTrainer's: no sound {MANIFEST}. {_REMEDY}") from None
    check_format(folder, version, FORMAT_VERSION)
    return manifest


def check_same_run(folder: Path, run: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest. A setting that only one release knows is not compared."""
    manifest = _read_manifest(folder)
    if changes := {key: (old, run[key]) for key, old in manifest["run"].items() if run.get(key, old) != old}:
        raise _other_run(folder, changes)
    return manifest


def keep_global_batch(folder: Path, args: GPT2BTrainingArguments) -> None:
    """Another number of processes changes the accumulation, and not the batch. Asking for another batch is refused."""
    manifest, requested = _read_manifest(folder), args.global_batch_size
    if requested != manifest["global_batch_size"]:
        if manifest["processes"] == args.data_parallel_size and requested != manifest["requested_batch_size"]:
            raise _other_run(folder, {"the global batch": (manifest["global_batch_size"], requested)})
        args.requested_batch_size = requested
        args.set_global_batch_size(manifest["global_batch_size"])


def check_resumable(folder: Path, manifest: dict[str, Any]) -> None:
    if "schedule.pt" not in manifest["files"]:
        raise OtherRunError(f"{folder} was saved with save_only_model, so it cannot be resumed. Use a new folder.")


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
