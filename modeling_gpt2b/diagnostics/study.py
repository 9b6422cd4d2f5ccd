"""The study runner: trains each variant with each seed, on the same batches in the same order."""

import hashlib
import itertools
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase, PrinterCallback, set_seed
from transformers.utils.logging import tqdm

from ..configuration_gpt2b import GPT2BConfig
from ..data import DataError, PackedDataset, Source, train_tokenizer
from ..data.corpus import Corpus
from ..data.encoding import Encoder
from ..data.packing import cut_windows, split_corpus
from ..data.tokenizer import check_vocabulary
from ..modeling_gpt2b import GPT2BForCausalLM
from ..pretrained import load_tokenizer
from ..training.arguments import GPT2BTrainingArguments
from ..training.evaluation import check_length
from ..training.trainer import GPT2BTrainer
from .study_results import Run, Study

Settings = Mapping[str, Any]
Name = str | os.PathLike[str]

HELD_OUT_SHARE = 0.05
_TRAINING_FIELDS = {field.name for field in fields(GPT2BTrainingArguments)} - {"use_cache"}
# Fields that would give two runs other batches, or another number of them.
_SET_BY_THE_RUNNER = {
    "seed": "seeds",
    "data_seed": "data_seed",
    "max_steps": "steps",
    "num_train_epochs": "steps",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "batch_size",
}


def run_study(
    data: Name | Sequence[Name] | Source,
    grid: Mapping[str, Sequence[Any]] | Sequence[Settings],
    *,
    widths: Sequence[int] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    preset: str = "tiny",
    base: Settings | None = None,
    tokenizer: int | Name | PreTrainedTokenizerBase = 1024,
    steps: int = 300,
    batch_size: int = 16,
    length: int = 64,
    longer_lengths: Sequence[int] = (),
    evaluations: int = 4,
    held_out_tokens: int = 16_384,
    data_seed: int = 0,
    results: Name | None = None,
    cache_dir: Name | None = None,
) -> Study:
    """Train every variant of `grid` at every width with every seed, and measure each on the same held-out text.

    `grid` maps fields to the values to cross, or lists the variants. Its fields, and those in `base`, which all runs
    share, are the config's or the training arguments'. `tokenizer` is a tokenizer, its name, or the size of one to
    train. A seed decides the weights and dropout, and never the data. `results` names a JSON file that is rewritten
    after each run; a run that it already holds is not repeated.
    """
    variants = _variants(grid, widths)
    for name, count in {"steps": steps, "batch_size": batch_size, "evaluations": evaluations}.items():
        if count < 1:
            raise ValueError(f"`{name}` must be at least 1, not {count}.")
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"`seeds` must hold at least one seed and none twice, but is {list(seeds)}.")
    lengths = list(dict.fromkeys([length, *longer_lengths]))
    shared = {"max_position_embeddings": max(lengths), **(base or {})}
    for variant in variants:  # a mistake in the last one should not cost the runs before it
        config = _config(preset, shared | variant)
        _arguments(shared | variant, tempfile.gettempdir())
        check_length(config, length, "`length`")
        check_length(config, max(lengths), "`longer_lengths`")
    known = (
        {run.key: run for run in Study.load(results).runs} if results and Path(results).expanduser().exists() else {}
    )

    source = data if isinstance(data, Source) else Source([data] if isinstance(data, str | os.PathLike) else data)
    if isinstance(tokenizer, int):
        tokenizer = train_tokenizer([source], tokenizer)
    elif isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer)
    shared = {"vocab_size": len(tokenizer), **shared}
    for variant in variants:
        check_vocabulary(tokenizer, (shared | variant)["vocab_size"])
    train, held_out = _split(source, tokenizer, lengths, held_out_tokens, cache_dir)
    schedule = {
        "max_steps": steps,
        "per_device_train_batch_size": batch_size,
        "data_seed": data_seed,
        "eval_steps": math.ceil(steps / evaluations),
    }

    runs = []
    for variant, seed in tqdm(list(itertools.product(variants, seeds)), desc="Training", unit=" runs"):
        settings = shared | variant
        facts = (train.fingerprint, [part.fingerprint for part in held_out.values()], preset, schedule, seed)
        key = hashlib.sha256(repr((facts, variant, sorted(settings.items()))).encode()).hexdigest()[:16]
        if key not in known:
            measured = _train(_config(preset, settings), settings | schedule | {"seed": seed}, train, held_out)
            known[key] = Run(key, variant, seed, *measured)
            if results:
                Study(list(known.values())).save(results)
        runs.append(known[key])
    return Study(runs)


def _variants(grid: Mapping[str, Sequence[Any]] | Sequence[Settings], widths: Sequence[int] | None) -> list[dict]:
    if isinstance(grid, Mapping):
        for name, values in grid.items():
            if isinstance(values, str) or not isinstance(values, Sequence):
                raise ValueError(f"The grid takes a list of values for each field, as in {{{name!r}: [{values!r}]}}.")
        grid = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    if widths and any("hidden_size" in variant for variant in grid):
        raise ValueError("Give the widths either as `widths` or as `hidden_size` in the grid, not as both.")
    sizes = [{}] if widths is None else [{"hidden_size": width} for width in widths]
    variants = [{**variant, **size} for size in sizes for variant in grid]
    if not variants:
        raise ValueError("The study has no variant. Give at least one value for each field, and at least one width.")
    return [variant for index, variant in enumerate(variants) if variant not in variants[:index]]


def _config(preset: str, settings: Settings) -> GPT2BConfig:
    for name in settings.keys() & _SET_BY_THE_RUNNER:
        raise ValueError(f"All runs get the same batches, so `{name}` cannot be set. Use `{_SET_BY_THE_RUNNER[name]}`.")
    return GPT2BConfig.from_preset(preset, **{name: settings[name] for name in settings.keys() - _TRAINING_FIELDS})


def _arguments(settings: Settings, folder: str) -> GPT2BTrainingArguments:
    given = {"logging_strategy": "no", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    given |= {"eval_strategy": "steps", "eval_steps": 1}
    given |= {name: settings[name] for name in settings.keys() & _TRAINING_FIELDS}
    args = GPT2BTrainingArguments(**given | {"output_dir": folder})  # type: ignore[arg-type]
    args.per_device_eval_batch_size = args.per_device_train_batch_size
    return args


def _split(
    source: Source, tokenizer: PreTrainedTokenizerBase, lengths: list[int], held_out_tokens: int, cache_dir: Name | None
) -> tuple[PackedDataset, dict[int, PackedDataset]]:
    """Training windows of the first length, and one held-out text cut into windows of each length."""
    corpus = Corpus.build(source, Encoder(tokenizer, lengths[0]), cache_dir)
    kept, spared = split_corpus(corpus, min(held_out_tokens / len(corpus.tokens), HELD_OUT_SHARE), max(lengths))

    def windows(spans: list[tuple[int, int]], length: int) -> PackedDataset:
        return PackedDataset([(corpus, cut_windows(corpus, spans, length))], length)

    held_out = {length: windows(spared, length) for length in lengths}
    if held_out[lengths[0]].tokens < max(lengths):
        raise DataError(
            f"{source} has {len(corpus.tokens):,} tokens, too few to hold out a window of {max(lengths):,}. "
            "Give more text, or shorter lengths."
        )
    return windows(kept, lengths[0]), held_out


def _train(
    config: GPT2BConfig, settings: Settings, train: PackedDataset, held_out: dict[int, PackedDataset]
) -> tuple[int, dict[int, float], dict[int, float]]:
    """The number of parameters, and the held-out loss by step and by length."""
    first, *longer = held_out
    with tempfile.TemporaryDirectory() as folder:
        args = _arguments(settings, folder)
        set_seed(args.seed)
        model = GPT2BForCausalLM(config)
        trainer = GPT2BTrainer(model, args, train_dataset=train, eval_dataset=held_out[first])
        trainer.remove_callback(PrinterCallback)
        try:
            trainer.train()
            diverged = False
        except FloatingPointError:  # a result, and no reason to stop the study
            diverged = True
        by_step = {entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry}
        if diverged:
            return model.num_parameters(), by_step | {args.max_steps: math.nan}, dict.fromkeys(held_out, math.nan)
        if args.max_steps not in by_step:
            by_step[args.max_steps] = trainer.evaluate()["eval_loss"]
        by_length = {length: trainer.evaluate(held_out[length])["eval_loss"] for length in longer}
    return model.num_parameters(), by_step, {first: by_step[args.max_steps], **by_length}
