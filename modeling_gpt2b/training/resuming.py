"""Which checkpoint a run resumes from: only one with its own starting weights, data and settings."""

import inspect
import json
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import xxhash

from . import checkpoints
from .arguments import GPT2BTrainingArguments
from .batches import EpochBatches, seed_step
from .fingerprints import ADAPTER, WEIGHTS, data_fingerprint, describe, sampled_data_fingerprint, weights_fingerprints
from .streams import Stream, endless_rows
from .weights import has_adapter, holds_weights, is_pretrained, without_adapter

if TYPE_CHECKING:
    from .trainer import GPT2BTrainer

DECIDING_ARGUMENTS = """
    seed data_seed train_sampling_strategy dataloader_drop_last max_steps num_train_epochs learning_rate
    lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args optim_target_modules muon weight_decay
    adam_beta1 adam_beta2 adam_epsilon max_grad_norm label_smoothing_factor neftune_noise_alpha ema ema_decay ema_every
    bf16_weights optimizer_bits compress_activations fp8
"""
INCIDENTAL_FIELDS = r"_.*|.*_token_id|transformers_version|architectures|auto_map|provenance|use_cache|dtype"
INCIDENTAL_ADAPTER_FIELDS = r"base_model_name_or_path|revision|inference_mode|peft_version|auto_mapping|.*_modules"
# Not compared where either side has None. A classifier's first batch sets its `problem_type`.
MAY_BE_UNKNOWN = (WEIGHTS, ADAPTER, "problem_type")
# What to say where the stored value is a hash, which would tell the user nothing.
HASHED_FACTS = {
    "data": "its data was other tokens than this run's (changed rows or reading options cause that, and so does "
    "another tokenizer, chat template, window length, held-out share or collator)",
    "the base model": "the base model has other weights",
    "the set of trained weights": "the set of trained weights differs, since others are frozen",
}
# Above this, a dataset that is read row by row is compared in the rows that the run reads.
MAX_ROWS_READ_WHOLE = 10**6


class OtherRunError(ValueError):
    """The checkpoint was made with other weights, data or settings."""


class RunIdentity:
    """What a trainer's checkpoints record about their run, and the checks before one of them is resumed."""

    def __init__(self, trainer: "GPT2BTrainer", origin: dict[str, Any]) -> None:
        self.trainer, self.origin = trainer, origin
        self.stream: Stream | None = None
        self.first_step, self.is_finished = 0, False
        self._facts: dict[str, Any] = {}
        self._start: dict[str, Any] = {}
        self._requested_batch_size = 0
        self._versions_after_training: list[tuple[int, int, bool]] | None = None

    def note_starting_weights(self, model: Any, args: GPT2BTrainingArguments) -> None:
        trained = " ".join(name for name, weight in model.named_parameters() if weight.requires_grad)
        self._start = _from_first_process(args, lambda: weights_fingerprints(model))
        self._start["the set of trained weights"] = xxhash.xxh3_64_hexdigest(trained.encode())

    def note_end_of_training(self) -> None:
        self._versions_after_training = self._weight_versions()

    def _weight_versions(self) -> list[tuple[int, int, bool]]:
        return [(id(weight), weight._version, weight.requires_grad) for weight in self.trainer.model.parameters()]

    def open_stream(self) -> Stream:
        trainer = self.trainer
        return Stream(trainer.train_dataset, trainer.training_collator(), trainer.args, trainer.parallel.data_rank)

    def manifest(self, step: int) -> dict[str, Any]:
        args = self.trainer.args
        if not self._facts:  # a callback has asked for a checkpoint in a run that was to save none
            self._facts = dict.fromkeys([WEIGHTS, ADAPTER]) | self._data_and_settings()
        return {
            "run": self._facts,
            "global_batch_size": args.global_batch_size,
            "requested_batch_size": self._requested_batch_size,
            "processes": args.data_parallel_size,
        } | ({"stream": self.stream.hashes_up_to(step)} if self.stream else {})

    def find_checkpoint(self, wanted: str | bool | None, existing: list[Path]) -> Path | None:
        """The checkpoint to resume from, if there is one. Until it has passed every check, the model is not touched."""
        trainer, args, dataset = self.trainer, self.trainer.args, self.trainer.train_dataset
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        if dataset is None or (not is_stream and not len(dataset)):
            raise ValueError("The training dataset is empty or missing. Pass rows as train_dataset.")
        wanted = args.resume_from_checkpoint if wanted is None else wanted
        if wanted is False and existing:
            raise OtherRunError(f"{args.output_dir} holds checkpoints. To replace them, pass start_over=True.")
        if wanted is True and not existing:
            raise FileNotFoundError(f"{args.output_dir} holds no checkpoint to resume from.")
        checkpoint = Path(wanted) if isinstance(wanted, str | os.PathLike) else existing[-1] if existing else None

        self.first_step, self.is_finished, self._facts = 0, False, {}
        self._requested_batch_size = args.global_batch_size
        if checkpoint and (batch_size := resumed_batch_size(checkpoint, args)) != args.global_batch_size:
            trainer.live_arguments.set_global_batch_size(batch_size)
        self.stream = self.open_stream() if is_stream else None
        if checkpoint is None and args.save_strategy == "no":  # nothing will ever be compared
            return None
        continues = checkpoint is not None and self._start and self._versions_after_training == self._weight_versions()
        if not (args.is_sharded or continues):
            self.note_starting_weights(trainer.model, args)
        self._facts = self._start | self._data_and_settings()
        if checkpoint:
            # The others are about to be rotated out, so they too must be this run's.
            self._check([checkpoint, *(folder for folder in existing if folder != checkpoint)], bool(wanted))
        return checkpoint

    def _check(self, folders: list[Path], is_named: bool) -> None:
        """Of `folders`, the first is to be resumed."""
        checkpoint, manifests = folders[0], [checkpoints.read_manifest(folder) for folder in folders]
        for folder, manifest in zip(folders, manifests, strict=True):
            if changes := self._changes(manifest["run"], skipped=(WEIGHTS, ADAPTER)):
                raise _other_run(folder, changes)
        if "schedule.pt" not in manifests[0]["files"]:
            raise OtherRunError(
                f"{checkpoint} was saved with save_only_model, and cannot be resumed. Use a new folder."
            )
        checkpoints.check_contents(checkpoint, manifests[0])
        self._check_starting_weights(folders, [manifest["run"] for manifest in manifests], is_named)
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        if self.stream and (step := self.stream.replay(state["global_step"], manifests[0].get("stream", {}))):
            raise _other_run(checkpoint, [f"by step {step:,} the data stream has given other rows"])
        self.first_step, self.is_finished = state["global_step"], state["global_step"] >= state["max_steps"]

    def _changes(self, stored: dict[str, Any], skipped: Iterable[str]) -> list[str]:
        """A setting that only one release knows is not compared."""
        now = {key: value for key, value in self._facts.items() if key not in skipped}
        if WEIGHTS not in stored:  # from a release that sampled the data, and ignored dataloader_drop_last
            stored = {"dataloader_drop_last": False} | stored
            dataset = self.trainer.train_dataset
            seed_step(self.trainer.args.seed, 0, -2)
            now["data"] = sampled_data_fingerprint(dataset, endless_rows(dataset) if self.stream else None)
        if not self.trainer.live_arguments.names_precision:  # the default follows the machine
            del now["precision"]
        return [
            HASHED_FACTS.get(key) or f"{key} was {str(old)[:80]} and is {str(now[key])[:80]}"
            for key, old in stored.items()
            if now.get(key, old) != old and not (key in MAY_BE_UNKNOWN and None in (old, now[key]))
        ]

    def _check_starting_weights(self, folders: list[Path], runs: list[dict[str, Any]], is_named: bool) -> None:
        model, parallel = self.trainer.model, self.trainer.parallel
        replaced = ADAPTER if has_adapter(model) else WEIGHTS  # by the checkpoint; an adapter's base is not
        is_random = has_adapter(model) or not is_pretrained(model)

        def is_a_checkpoint() -> bool:
            return any(not parallel.total(not holds_weights(model, each, parallel.scatter))[0] for each in folders)

        for key in (WEIGHTS, ADAPTER):
            stored = runs[0].get(key)
            if stored not in (None, self._facts[key]) and not (
                key == replaced and ((is_named and is_random) or is_a_checkpoint())
            ):
                remedy = "pass resume_from_checkpoint=True" if is_random else "load the checkpoint as the model"
                hint = f" (if some are random, call set_seed first, or {remedy})" if key == replaced else ""
                raise _other_run(folders[0], [f"the base model or the starting weights differ{hint}"])
            for folder, run in zip(folders, runs, strict=True):
                if stored and run.get(key) not in (None, stored):
                    raise _other_run(folder, ["the base model or the starting weights differ"])
            self._facts[key] = self._start[key] = stored  # later checkpoints belong to the same run

    def _data_and_settings(self) -> dict[str, Any]:
        trainer, args, model = self.trainer, self.trainer.args, self.trainer.model
        facts = {"data": _from_first_process(args, self._data_fingerprint), **self.origin}
        facts |= {name: getattr(args, name) for name in DECIDING_ARGUMENTS.split()}
        facts |= {"optim": "adamw_torch_fused"} if args.muon else {}  # which is what Muon runs beside
        facts |= {"precision": args.mixed_precision, "adapter": has_adapter(model)}
        facts["the model's class"] = type(without_adapter(model)).__name__
        config = model.config.to_dict()
        facts |= {name: value for name, value in config.items() if not re.fullmatch(INCIDENTAL_FIELDS, name)}
        for adapter in getattr(model, "peft_config", {}).values():
            names = [name for name in vars(adapter) if not re.fullmatch(INCIDENTAL_ADAPTER_FIELDS, name)]
            facts |= {f"adapter {name}": getattr(adapter, name) for name in names}
        return json.loads(json.dumps(facts | _custom_parts(trainer), default=describe))

    def _data_fingerprint(self) -> str:
        trainer, args = self.trainer, self.trainer.args
        dataset: Any = trainer.train_dataset
        if self.stream:
            return "a stream"
        indices: Any = range(len(dataset))
        if len(dataset) > MAX_ROWS_READ_WHOLE and not hasattr(dataset, "fingerprint"):
            batches = EpochBatches(dataset, args, 0, lambda: 0)
            steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * batches.steps)
            indices = batches.order(0)[: steps * args.global_batch_size] if steps < batches.steps else indices
        seed_step(args.seed, 0, -2)  # for rows or a collator that draw random numbers
        return data_fingerprint(dataset, indices, trainer.training_collator())


def _custom_parts(trainer: "GPT2BTrainer") -> dict[str, Any]:
    """What the caller gave in place of the recipe."""
    parts = {"optimizer": trainer.optimizer_cls_and_kwargs, "schedule": None, "loss": trainer.compute_loss_func}
    if optimizer := trainer.custom_optimizer:
        # A schedule moves `lr`, and keeps where it began as `initial_lr`.
        groups = [
            {name: group.get("initial_lr" if name == "lr" else name, group[name]) for name in optimizer.defaults}
            for group in optimizer.param_groups
        ]
        parts["optimizer"] = type(optimizer).__name__, groups
    if scheduler := trainer.custom_scheduler:
        names = inspect.signature(type(scheduler)).parameters.keys() - {"optimizer", "last_epoch"}
        settings = {name: getattr(scheduler, name, None) for name in sorted(names)}
        steps = [0, *(2**power for power in range(max(trainer.args.max_steps, 1).bit_length()))]
        curves = [(curve, [f"{curve(step):.6g}" for step in steps]) for curve in getattr(scheduler, "lr_lambdas", ())]
        parts["schedule"] = type(scheduler).__name__, settings, curves
    return {f"the custom {name}": part for name, part in parts.items()}


def resumed_batch_size(folder: Path, args: GPT2BTrainingArguments) -> int:
    """Another number of processes changes the accumulation, and not the batch. Asking for another batch is refused."""
    manifest, requested = checkpoints.read_manifest(folder), args.global_batch_size
    same_request = requested in (manifest["global_batch_size"], manifest["requested_batch_size"])
    if not same_request and manifest["processes"] == args.data_parallel_size:
        raise _other_run(folder, [f"the global batch was {manifest['global_batch_size']} and is {requested}"])
    return manifest["global_batch_size"]


def _other_run(folder: Path, changes: list[str]) -> OtherRunError:
    return OtherRunError(
        f"{folder} belongs to another run: {'; '.join(changes)}. To resume it, restore that. To go on from its "
        "weights, load it as the model and name a new output folder. To replace it, pass --overwrite "
        "(`train(start_over=True)`)."
    )


def _from_first_process(args: GPT2BTrainingArguments, compute: Callable[[], Any]) -> Any:
    """The first process's weights are the ones that are trained, and one reading of the data is enough."""
    result = [compute() if args.process_index == 0 else None]
    if args.world_size > 1:
        dist.broadcast_object_list(result, src=0)
    return result[0]
