"""The whole of `gpt2b train`: from data and a model's name to a folder that loads."""

import copy
import dataclasses
import hashlib
import math
import os
import sys
import tempfile
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from transformers import PreTrainedTokenizerBase, set_seed
from transformers.trainer_utils import HubStrategy, IntervalStrategy

from ..configuration_gpt2b import GPT2BConfig, check_settings
from ..data import PreparedData, ReadOptions, Source, prepare_data, train_tokenizer
from ..data.tokenizer import check_vocabulary, set_chat_template
from ..folders import check_output_folder
from ..modeling_gpt2b import GPT2BForCausalLM
from ..pretrained import load_tokenizer, model_name
from . import checkpoints
from .arguments import GPT2BTrainingArguments
from .export import export
from .heap import trimming_heap
from .job import GPT2_TOKENIZER, Job, token_count
from .memory import GIB, Setting, available_memory, check_fit, weight_shapes
from .planning import default_batch_size, stored_config, window_length
from .trainer import GPT2BTrainer
from .weights import add_lora, load_base, weights_fingerprint

EVALUATION_SHARE = 0.05  # of the tokens trained on: what one evaluation of a split made here may cost
LARGEST_BATCH = 10**6  # windows: `Trainer` holds a whole step's in memory


def train(job: Job, args: GPT2BTrainingArguments, given: Collection[str] = ()) -> dict[str, Any]:
    """Run `job`, or resume it, and return its results. The arguments named in `given` are never adjusted."""
    _check_folder(job, args)
    with _only_run_in(args.output_dir) if args.process_index == 0 else nullcontext():
        return _resume_or_replace(job, args, given)


def _only_run_in(folder: str) -> AbstractContextManager[object]:
    """A second run would resume from checkpoints that the first is removing. A killed run holds no lock."""
    name = hashlib.sha256(os.fsencode(Path(folder).resolve())).hexdigest()[:16]
    try:
        return FileLock(Path(tempfile.gettempdir(), f"gpt2b-{name}.lock")).acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another run is writing to {folder}. Stop it, or name another --output-dir.") from None


def _resume_or_replace(job: Job, args: GPT2BTrainingArguments, given: Collection[str]) -> dict[str, Any]:
    try:
        return _train(job, copy.copy(args), given)
    except checkpoints.OtherRunError:
        if not job.overwrite:
            raise
    args.distributed_state.wait_for_everyone()
    with args.distributed_state.main_process_first():
        for folder in checkpoints.list_checkpoints(args.output_dir):
            checkpoints.remove_checkpoint(folder)
    return _train(job, copy.copy(args), given)


def _train(job: Job, args: GPT2BTrainingArguments, given: Collection[str]) -> dict[str, Any]:
    def say(message: str) -> None:
        if args.process_index == 0:
            print(message, file=sys.stderr)

    options = ReadOptions(**{field.name: getattr(job, field.name) for field in dataclasses.fields(ReadOptions)})
    sources = [Source([name], options) for name in job.data] if job.weights else [Source(job.data, options)]
    config, tokenizer = _config_and_tokenizer(job, sources)
    length = window_length(config, job.max_length)
    held_out = Source(job.eval_data, options) if job.eval_data else job.held_out
    data = prepare_data(sources, tokenizer, length, weights=job.weights, held_out=held_out, cache_dir=job.cache_dir)
    say(data.summary)

    steps = _size_the_run(job, args, given, data)
    args.choose_precision(config.hidden_size)
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if args.device.type == "cpu" else 1
    available = math.inf if job.ignore_memory else available_memory(args.device) / sharing
    setting = Setting.of(
        args.__dict__, length, job.lora_rank * job.lora, args.mixed_precision != "no", args.device.type
    )
    needed = check_fit(config, setting, available)
    say(f"{steps:,} steps of {args.global_batch_size:,} × {length:,} tokens, in about {needed / GIB:.1f} GiB")

    def build_model() -> Any:
        set_seed(args.seed)
        dtype = torch.bfloat16 if args.bf16_weights else torch.float32
        if job.model:
            return load_base(model_name(job.model), config, dtype)
        return GPT2BForCausalLM._from_config(config, dtype=dtype)

    model = build_model()
    trainer = GPT2BTrainer(
        origin={"the base model": weights_fingerprint(model) if job.model else None},
        model=add_lora(model, job.lora_rank) if job.lora else model,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        processing_class=tokenizer,
    )
    del model
    if job.diagnose_every:
        from ..diagnostics import DiagnosticsCallback  # which imports this package

        trainer.add_callback(DiagnosticsCallback(trainer, job.diagnose_every))
    if checkpoint := trainer.find_checkpoint()[0]:
        is_finished = checkpoint.name == f"checkpoint-{steps}"
        say(f"This run is finished: exporting {checkpoint} again" if is_finished else f"Resuming from {checkpoint}")
    with trimming_heap(needed if args.device.type == "cpu" else math.inf):
        trainer.train()
    return export(trainer, job, data, build_model)


def _check_folder(job: Job, args: GPT2BTrainingArguments) -> None:
    folder = Path(args.output_dir)
    for name in filter(None, (job.model, job.tokenizer)):
        if Path(name).expanduser().exists() and Path(name).expanduser().resolve().is_relative_to(folder.resolve()):
            raise ValueError(
                f"{name} is in the output folder, where this run would replace it. Name another --output-dir."
            )
    if not checkpoints.list_checkpoints(folder):  # the trainer checks whose those are
        check_output_folder(folder, job.overwrite)
    for name in job.data + (job.eval_data or []):
        if folder.resolve().is_relative_to(Path(name).expanduser().resolve()):
            raise ValueError(f"The output folder is inside {name}, so a resumed run would read it as data. Move it.")


def _config_and_tokenizer(job: Job, sources: list[Source]) -> tuple[GPT2BConfig, PreTrainedTokenizerBase]:
    config = (
        GPT2BConfig.from_preset(job.preset, **job.overrides)
        if job.preset
        else stored_config(str(job.model), job.overrides)
    )
    check_settings(job.overrides, config)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{job.model} is quantized. Train the model that it was made from, then quantize the result.")
    if job.model and job.overrides and weight_shapes(config) != weight_shapes(stored_config(job.model, {})):
        raise ValueError(
            f"--set changes the shapes of {job.model}'s weights. Use --preset, or `gpt2b convert`'s surgery."
        )
    if job.train_tokenizer is not None:
        tokenizer = train_tokenizer(sources, job.train_tokenizer)
    else:
        tokenizer = load_tokenizer(job.tokenizer or job.model or GPT2_TOKENIZER)
    if job.chat_template:
        set_chat_template(tokenizer, job.chat_template)
    if job.preset:
        fields = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
        config = GPT2BConfig.from_preset(job.preset, **{"vocab_size": len(tokenizer), **fields, **job.overrides})
        tokenizer.model_max_length = config.max_position_embeddings
    check_vocabulary(tokenizer, config.vocab_size)
    return config, tokenizer


def _size_the_run(job: Job, args: GPT2BTrainingArguments, given: Collection[str], data: PreparedData) -> int:
    """Settle the batch, the length of the run and the evaluation, and return the number of steps."""
    length, processes = data.train.max_length, args.data_parallel_size
    if "per_device_train_batch_size" not in given:
        usual = default_batch_size(length, args.device.type, args.low_memory)
        args.per_device_train_batch_size = min(max(usual, args.pp_size), math.ceil(len(data.train) / processes))
    if job.batch_tokens:
        if "gradient_accumulation_steps" in given:
            raise ValueError("--batch-tokens sets the accumulation. Drop --gradient-accumulation-steps.")
        args.set_global_batch_size(max(round(token_count(job.batch_tokens) / length / processes), 1) * processes)
    if args.global_batch_size > LARGEST_BATCH:
        raise ValueError(
            f"One step would take {args.global_batch_size:,} windows, and the most is {LARGEST_BATCH:,}. Lower the "
            "batch. The length of the whole run is --train-tokens."
        )
    if existing := checkpoints.list_checkpoints(args.output_dir):  # on other processes, the batch stays as it was
        checkpoints.keep_global_batch(existing[-1], args)
    if job.train_tokens:
        if "max_steps" in given or "num_train_epochs" in given:
            raise ValueError("--train-tokens sets the length of the run. Drop --max-steps and --num-train-epochs.")
        args.max_steps = math.ceil(token_count(job.train_tokens) / length / args.global_batch_size)
    steps = args.max_steps
    if steps < 0:
        steps = math.ceil(args.num_train_epochs * math.ceil(len(data.train) / args.global_batch_size))

    if job.lora:  # an adapter's files in the repository would be loaded in place of the merged model
        args.hub_strategy = HubStrategy.END
    if "per_device_eval_batch_size" not in given:
        args.per_device_eval_batch_size = default_batch_size(length, args.device.type, args.low_memory)
    if "logging_steps" not in given:
        args.logging_steps = min(max(steps // 50, 1), 10)
    if data.held_out is not None:
        if not job.eval_data:
            data.held_out = data.held_out.thinned(max(round(EVALUATION_SHARE * steps * args.global_batch_size), 4))
        if "eval_strategy" not in given:
            args.eval_strategy = IntervalStrategy.STEPS
            args.eval_steps = args.eval_steps or (args.save_steps if steps > args.save_steps >= 1 else steps)
            args.eval_on_start = args.eval_on_start or "eval_on_start" not in given
    return steps
