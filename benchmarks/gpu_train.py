"""The GPU report's timings of training: the plain `Trainer`, adapters, and a whole `gpt2b train` run."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from gpu_common import DEVICE, Figures, Subject, now, peak_gib
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from modeling_gpt2b.gpu_fp8 import enable_fp8

ROWS_PER_STEP = 32


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.times = [now()]

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())


def time_trainer(subject: Subject, model: Any, rows: int) -> Figures:
    """The plain `Trainer` with `bf16=True`, AdamW and clipping. Every optimizer step takes the same tokens."""
    rows, rows_per_step, steps = (1, 2, 2) if subject.dry else (rows, ROWS_PER_STEP, 4)
    length, clock = subject.config().max_position_embeddings, StepClock()
    data = [{"input_ids": row, "labels": row} for row in subject.random_ids(rows_per_step * steps, length)]
    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=rows_per_step // rows,
            bf16=True,
            use_cpu=DEVICE == "cpu",
            logging_first_step=True,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        peak_gib()
        trainer.train()
    first, *later = (end - start for start, end in itertools.pairwise(clock.times))
    return {
        "batch": rows,
        "tokens/s": round(rows_per_step * length / statistics.median(later)),
        "peak GiB": peak_gib(),
        "first step s": round(first, 1),
        "first loss": round(trainer.state.log_history[0]["loss"], 4),
    }


def _check_losses(subject: Subject, figures: Figures) -> Figures:
    losses = [run["first loss"] for run in figures.values()]
    # When it accumulates, stock GPT-2 counts one target too many in each row.
    allowed = 1.002 + 1 / subject.config().max_position_embeddings
    assert max(losses) / min(losses) < allowed, f"The models disagree: {figures}"
    return figures


def beside_stock(subject: Subject) -> Figures:
    """Float32 weights, in a batch that stock fits in 80 GB."""
    builders = {"stock": subject.stock, "ours": subject.ours}
    return _check_losses(
        subject, {name: time_trainer(subject, build(torch.float32), 4) for name, build in builders.items()}
    )


def larger_batch(subject: Subject) -> Figures:
    return time_trainer(subject, subject.ours(torch.float32), 8)


def fp8(subject: Subject) -> Figures:
    model = subject.ours(torch.float32)
    if not subject.dry:
        enable_fp8(model)
    return time_trainer(subject, model, 8)


def with_lora(model: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    is_gpt2 = model.config.model_type == "gpt2"
    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=is_gpt2))


def lora(subject: Subject) -> Figures:
    """PEFT's LoRA of rank 16 on every linear layer of a bf16 model."""
    builders = {"stock": subject.stock, "ours": subject.ours}
    return _check_losses(
        subject, {name: time_trainer(subject, with_lora(build(torch.bfloat16)), 4) for name, build in builders.items()}
    )


def qlora(subject: Subject) -> Figures:
    return time_trainer(subject, with_lora(subject.ours(torch.bfloat16, "int4")), 4)


def command(subject: Subject) -> Figures:
    """`gpt2b train` with default settings, from a text file to an exported model."""
    story = Path(__file__).parents[1] / "examples" / "lighthouse.txt"
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "text.txt")
        data.write_text(story.read_text() * (1 if subject.dry else 200))
        words = ["--preset", "tiny" if subject.dry else "2b", "--train-tokenizer", "512", "--data", str(data)]
        words += ["--split-on", r"\n\n", "--set", f"vocab_size={subject.config().vocab_size}", "--save-strategy", "no"]
        words += ["--max-steps", "2" if subject.dry else "12", "--cache-dir", f"{folder}/cache", "--json"]
        words += ["--output-dir", f"{folder}/model"]
        run = subprocess.run([sys.executable, "-m", "gpt2b_cli", "train", *words], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    plan = next(line for line in run.stderr.splitlines() if " GiB" in line)
    return {"plan": plan} | {name: value for name, value in json.loads(run.stdout).items() if name != "model"}
