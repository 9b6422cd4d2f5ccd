"""The whole of `gpt2b train`: from data and a model's name to a folder that loads."""

import copy
import dataclasses
import gc
import hashlib
import math
import os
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
from ..loss import CHUNK_ROWS
from ..modeling_gpt2b import GPT2BForCausalLM
from ..pretrained import load_tokenizer, model_name
from . import checkpoints
from .arguments import GPT2BTrainingArguments
from .batches import steps_in_epoch
from .destination import model_stamp
from .export import export
from .fingerprints import sampled_weights_fingerprint
from .heap import trimming_heap
from .job import GPT2_TOKENIZER, Job, token_count
from .memory import GIB, Setting, available_memory, check_fit, weight_shapes
from .planning import default_batch_size, stored_config, window_length
from .progress import say, without_library_bars
from .resuming import OtherRunError, resumed_batch_size
from .trainer import GPT2BTrainer
from .weights import add_lora, load_base

EVALUATION_SHARE = 0.05  # of the tokens trained on: what one evaluation of a split made here may cost
LARGEST_BATCH = 10**6  # windows: `Trainer` holds a whole step's in memory


def train(job: Job, args: GPT2BTrainingArguments, given: Collection[str] = ()) -> dict[str, Any]:
    """Run `job`, or resume it, and return its results. Arguments that were set, or are in `given`, stay."""
    _check_folder(job, args)
    with _only_run_in(args.output_dir) if args.process_index == 0 else nullcontext():
        return _resume_or_replace(job, args, args.given_fields() | set(given))


def _only_run_in(folder: str) -> AbstractContextManager[object]:
    """A second run would resume from checkpoints that the first is removing. A killed run holds no lock."""
    name = hashlib.sha256(os.fsencode(Path(folder).resolve())).hexdigest()[:16]
    try:
        return FileLock(Path(tempfile.gettempdir(), f"gpt2b-{name}.lock")).acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another run is writing to {folder}. Stop it, or name another --output-dir.") from None


def _resume_or_replace(job: Job, args: GPT2BTrainingArguments, given: Collection[str]) -> dict[str, Any]:
    options = ReadOptions(**{field.name: getattr(job, field.name) for field in dataclasses.fields(ReadOptions)})
    sources = [Source([name], options) for name in job.data] if job.weights else [Source(job.data, options)]
    config, tokenizer = _config_and_tokenizer(job, sources)
    length = window_length(config, job.max_length)
    held_out = Source(job.eval_data, options) if job.eval_data else job.held_out
    data = prepare_data(sources, tokenizer, length, weights=job.weights, held_out=held_out, cache_dir=job.cache_dir)
    say(args, data.summary)

    with without_library_bars():
        try:
            return _train(job, args, given, config, tokenizer, data, start_over=False)
        except OtherRunError:
            if not job.overwrite:
                raise
        gc.collect()  # the first attempt's model
        say(args, f"{args.output_dir} holds another run, which stays until this one has saved.")
        return _train(job, args, given, config, tokenizer, data, start_over=True)


def _train(
    job: Job,
    args: GPT2BTrainingArguments,
    given: Collection[str],
    config: GPT2BConfig,
    tokenizer: PreTrainedTokenizerBase,
    data: PreparedData,
    start_over: bool,
) -> dict[str, Any]:
    args, config, data, length = copy.copy(args), copy.deepcopy(config), copy.copy(data), data.train.max_length
    existing = [] if start_over else checkpoints.list_checkpoints(args.output_dir)
    steps, batch_size = _size_the_run(job, args, given, data, existing)
    resolved = args.resolved(config.hidden_size)
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if args.device.type == "cpu" else 1
    available = math.inf if job.ignore_memory else available_memory(args.device) / sharing
    setting = Setting.of(
        resolved.field_values(), length, job.lora_rank * job.lora, resolved.mixed_precision != "no", args.device.type
    )
    needed = check_fit(config, setting, available)
    say(args, f"{steps:,} steps of {batch_size:,} × {length:,} tokens, in about {needed / GIB:.1f} GiB")

    def build_model() -> Any:
        set_seed(args.seed)
        dtype = torch.bfloat16 if resolved.bf16_weights else torch.float32
        if job.model:
            return load_base(model_name(job.model), config, dtype)
        return GPT2BForCausalLM._from_config(config, dtype=dtype)

    model = build_model()
    trainer = GPT2BTrainer(
        origin={"the base model": sampled_weights_fingerprint(model) if job.model else None},
        model=add_lora(model, job.lora_rank) if job.lora else model,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        processing_class=tokenizer,
    )
    del model
    # Leave to replace the folder's model lasts through resuming, for as long as it is the same model.
    if job.overwrite and args.process_index == 0:
        trainer.checkpoint_notes["replaces"] = model_stamp(Path(args.output_dir))
    elif existing:
        trainer.checkpoint_notes["replaces"] = checkpoints.read_manifest(existing[-1]).get("replaces")
    if job.diagnose_every:
        from ..diagnostics import DiagnosticsCallback  # which imports this package

        trainer.add_callback(DiagnosticsCallback(trainer, job.diagnose_every))
    # A preset's initial weights follow from the seed, though another machine may generate others from it.
    resumes = True if existing and job.preset and args.resume_from_checkpoint is None else None
    with trimming_heap(needed if args.device.type == "cpu" else math.inf):
        trainer.train(resumes, start_over=start_over)
    results = export(trainer, job, data, build_model)
    if args.process_index == 0:  # of a run that saved no checkpoint, the export is what takes their place
        checkpoints.remove_checkpoints(trainer.replaced_checkpoints)
    return results | {"steps_trained_now": trainer.steps_trained}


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


def _size_the_run(
    job: Job, args: GPT2BTrainingArguments, given: Collection[str], data: PreparedData, existing: list[Path]
) -> tuple[int, int]:
    """Settle the batch, the length of the run and the evaluation. Returns the steps, and the windows in each."""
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
    batch_size = resumed_batch_size(existing[-1], args) if existing else args.global_batch_size
    if job.train_tokens:
        if "max_steps" in given or "num_train_epochs" in given:
            raise ValueError("--train-tokens sets the length of the run. Drop --max-steps and --num-train-epochs.")
        args.max_steps = math.ceil(token_count(job.train_tokens) / length / batch_size)
    steps = args.max_steps
    if steps < 0:
        steps = math.ceil(args.num_train_epochs * steps_in_epoch(len(data.train), batch_size, args))

    if job.lora:  # an adapter's files in the repository would be loaded in place of the merged model
        if args.push_to_hub and "hub_strategy" in given and args.hub_strategy != HubStrategy.END:
            raise ValueError("With --lora, only the merged model is pushed, at the end. Drop --hub-strategy.")
        args.hub_strategy = HubStrategy.END
    if "per_device_eval_batch_size" not in given:
        # Evaluation holds all of a batch's logits, where training holds a chunk of them.
        usual = default_batch_size(length, args.device.type, args.low_memory)
        args.per_device_eval_batch_size = min(usual, max(CHUNK_ROWS.get(args.device.type, length) // length, 1))
    if "logging_steps" not in given:
        args.logging_steps = min(max(steps // 50, 1), 10)
    if data.held_out is not None:
        if not job.eval_data:
            data.held_out = data.held_out.thinned(max(round(EVALUATION_SHARE * steps * batch_size), 4))
        if "eval_strategy" not in given:
            args.eval_strategy = IntervalStrategy.STEPS
            args.eval_steps = args.eval_steps or (args.save_steps if steps > args.save_steps >= 1 else steps)
            args.eval_on_start = args.eval_on_start or "eval_on_start" not in given
    return steps, batch_size
