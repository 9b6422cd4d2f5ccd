"""The end of a run: the model, the average and the adapter as folders that load, with the results and a loss curve."""

import json
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.training_args import OptimizerNames

from ..by_products import CURVE, RESULTS
from ..data import PreparedData
from ..model_card import write_adapter_card
from ..uploading import upload_model
from .checkpoints import naming_write_errors
from .destination import export_folder, model_stamp
from .job import Job
from .progress import say
from .trainer import GPT2BTrainer
from .weights import merge_adapter, without_adapter


def export(trainer: GPT2BTrainer, job: Job, data: PreparedData, build_model: Callable[[], Any]) -> dict[str, Any]:
    args, folder = trainer.args, Path(trainer.args.output_dir)
    results = _results(trainer, data)
    # Far worse than guessing, and than the start.
    hopeless = max(trainer.model.config.vocab_size**2, results.get("eval_perplexity_before", 0))
    if not results.get("eval_perplexity", 0) < hopeless * 2 or not trainer.weights_are_finite():
        raise FloatingPointError("The run has diverged, so no model is exported. Lower the learning rate.")
    trainer.optimizer.state.clear()  # gathering and merging need the room

    rows = _card_rows(trainer, job, data.train.max_length, results)
    average_rows = rows | {"Weights": f"moving average, decay {args.ema_decay}"}
    # The held-out figures belong to the weights that were evaluated.
    for name in [name for name in rows if name.startswith("Held-out") and "before" not in name]:
        del (rows if args.eval_with_ema else average_rows)[name]
    # Every process takes part in gathering the weights, and only the first one writes.
    files: dict[str, Path] = {}
    staged: AbstractContextManager[Path] = nullcontext(folder)
    if args.should_save:
        has_checkpoint = (folder / f"checkpoint-{trainer.state.global_step}").is_dir()
        staged = export_folder(folder, _may_replace(trainer, job), has_checkpoint, files, partial(say, args))
    with naming_write_errors(folder), staged as staging:
        outputs = {staging: rows} | ({staging / "ema": average_rows} if args.ema else {})
        for target, details in outputs.items():
            if args.should_save:  # first, so that the card's example uses it
                trainer.processing_class.save_pretrained(target)
            with trainer.averaged_weights() if details is average_rows else nullcontext():
                without_adapter(trainer.model).record_training(details)
                trainer.save_model(str(target / "adapter" if job.lora else target), _internal_call=True)
        if args.should_save:
            for target, details in outputs.items() if job.lora else ():
                write_adapter_card(target / "adapter", [{"event": "trained", "details": details}])
                _merge_adapter(trainer, build_model, target, details)
            (staging / RESULTS).write_text(json.dumps(results | {"log": trainer.state.log_history}, indent=1))
            _draw_curve(trainer.state.log_history, staging / CURVE)
    if args.push_to_hub and args.should_save:
        upload_model(files, str(trainer.hub_model_id), token=args.hub_token, revision=args.hub_revision)
    trainer.parallel.wait()
    return results


def _may_replace(trainer: GPT2BTrainer, job: Job) -> bool:
    folder = Path(trainer.args.output_dir)
    # To push a checkpoint, `Trainer` copies its weights into the output folder.
    holds_pushed_copy = trainer.args.push_to_hub and (trainer.steps_trained > 0 or not (folder / RESULTS).exists())
    return job.overwrite or holds_pushed_copy or trainer.checkpoint_notes.get("replaces") == model_stamp(folder)


def _results(trainer: GPT2BTrainer, data: PreparedData) -> dict[str, Any]:
    args, state = trainer.args, trainer.state
    latest = [entry for entry in state.log_history if "eval_loss" in entry and entry["step"] == state.global_step]
    if data.held_out is not None and (not latest or args.load_best_model_at_end):
        latest = [trainer.evaluate()]
    logged = [entry for entry in state.log_history if math.isfinite(entry.get("loss", math.nan))]
    tokens = state.global_step * args.global_batch_size * data.train.tokens / len(data.train)
    results: dict[str, Any] = {"steps": state.global_step, "tokens": round(tokens)}
    if logged:
        results["train_loss"] = logged[-1]["loss"]
        results["tokens_per_second"] = sorted(entry["tokens_per_second"] for entry in logged)[len(logged) // 2]
        results["peak_memory_gib"] = max(entry["peak_memory_gib"] for entry in logged)
    for entry in state.log_history:
        if "eval_loss" in entry and entry["step"] == 0:
            results["eval_perplexity_before"] = entry["eval_perplexity"]
    return results | {name: entry[name] for entry in latest for name in ("eval_loss", "eval_perplexity", "eval_tokens")}


def _card_rows(trainer: GPT2BTrainer, job: Job, length: int, results: dict[str, Any]) -> dict[str, Any]:
    args = trainer.args
    names = [Path(name).name if Path(name).exists() or Path(name).is_absolute() else name for name in job.data]
    rows = {
        "Method": f"LoRA of rank {job.lora_rank}" if job.lora else "fine-tuning" if job.model else "pretraining",
        "Data": ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else ""),
        "Steps": results["steps"],
        "Tokens": results["tokens"],
        "Batch": f"{args.global_batch_size} × {length} tokens",
        "Optimizer": "Muon and AdamW" if args.muon else OptimizerNames(args.optim).value.removesuffix("_fused"),
        "Peak learning rate": args.learning_rate,
        "Seed": args.seed,
    }
    measured = {
        "Training loss": "train_loss",
        "Held-out perplexity before": "eval_perplexity_before",
        "Held-out loss": "eval_loss",
        "Held-out perplexity": "eval_perplexity",
        "Held-out tokens": "eval_tokens",
    }
    return rows | {label: round(results[key], 4) for label, key in measured.items() if key in results}


def _merge_adapter(trainer: GPT2BTrainer, build_model: Callable[[], Any], folder: Path, rows: dict[str, Any]) -> None:
    """Into a fresh copy of the base, since the trained one may be sharded, and two adapters may need it."""
    from peft import PeftModel

    for weight in () if trainer.args.is_sharded else trainer.model.parameters():
        weight.data = torch.empty(0, device=weight.device)  # both copies may not fit
    merged = merge_adapter(PeftModel.from_pretrained(build_model(), folder / "adapter", torch_device="cpu"))
    merged.generation_config = trainer.model.generation_config
    merged.record_training(rows)
    merged.save_pretrained(folder)


def _draw_curve(history: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # without pyplot, which would pick a window system

    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("loss", "training", ".-"), ("eval_loss", "held out", "o--")):
        if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
            axes.plot(*zip(*points, strict=True), style, label=label, markersize=3 if key == "loss" else 5)
            axes.legend()
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    figure.savefig(path)
