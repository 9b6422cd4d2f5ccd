"""`gpt2b train` beside a bare loop, and its time to a held-out loss beside stock GPT-2's.

python benchmarks/recipe_speed.py [overhead] [time-to-loss]
"""

import contextlib
import io
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from data_texts import docstrings, write_jsonl
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import gpt2b_cli
from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.conversion import convert
from modeling_gpt2b.data import Source, WindowCollator, prepare_data
from modeling_gpt2b.training import GPT2BTrainer, GPT2BTrainingArguments, evaluate
from modeling_gpt2b.training.arguments import fastest_precision

TOKENIZER = AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")


def command_rate(folder: Path, data: Path, preset: str, rows: int, length: int, steps: int) -> float:
    """By Trainer's clock around the whole loop, so with logging and the progress bar."""
    flags = f"--preset {preset} --max-length {length} --per-device-train-batch-size {rows} --max-steps {steps}"
    words = ["train", "--data", data, "--output-dir", folder / "run", "--cache-dir", folder, "--overwrite"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        status = gpt2b_cli.main([*map(str, words), *flags.split(), "--held-out", "0", "--save-strategy", "no"])
    assert status == 0, messages.getvalue()
    log = json.loads((folder / "run" / "training_results.json").read_text())["log"]
    return rows * length * steps / log[-1]["train_runtime"]


def bare_rate(folder: Path, data: Path, preset: str, rows: int, length: int, steps: int) -> float:
    windows = prepare_data([Source([data])], TOKENIZER, length, held_out=0, cache_dir=folder).train
    batches = [WindowCollator()([windows[step * rows + row] for row in range(rows)]) for step in range(steps)]
    model = AutoModelForCausalLM.from_config(GPT2BConfig.from_preset(preset)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
    mixed = fastest_precision(torch.device("cpu"), model.config.hidden_size) == "bf16"
    began = time.perf_counter()
    for batch in batches:
        with torch.autocast("cpu", enabled=mixed):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return rows * length * steps / (time.perf_counter() - began)


def overhead(folder: Path) -> None:
    data = write_jsonl(folder / "all.jsonl", docstrings())
    for preset, rows, length, steps in (("124m", 2, 1024, 4), ("tiny", 8, 256, 12)):
        bare_rate(folder, data, preset, rows, length, 1)  # loads the kernels
        sides = (command_rate, bare_rate, bare_rate, command_rate)
        rates = [side(folder, data, preset, rows, length, steps) for side in sides]
        ours, bare = statistics.mean(rates[::3]), statistics.mean(rates[1:3])
        print(f"{preset}, {rows} × {length}: {ours:.0f} tokens/s, bare loop {bare:.0f}: {ours / bare:.1%}", flush=True)


class Race(TrainerCallback):
    """Scores both sides the same way, off the clock, and stops at `goal`."""

    def __init__(self, held_out: Source, goal: float = 0.0) -> None:
        self.held_out, self.goal, self.began = held_out, goal, time.perf_counter()
        self.marks: list[tuple[float, float, int]] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % 5 == 0:
            seconds = time.perf_counter() - self.began
            loss = evaluate(kwargs["model"], TOKENIZER, self.held_out)["loss"]
            self.marks.append((loss, seconds, state.global_step))
            control.should_training_stop |= loss <= self.goal
            self.began = time.perf_counter() - seconds


def time_to_loss(folder: Path, name: str = "distilbert/distilgpt2", documents: int = 8, steps: int = 30) -> None:
    """The same weights, precision and optimizer, and as many real tokens in a step. Both clocks include tokenizing."""
    texts = docstrings()
    held_out, texts = Source([write_jsonl(folder / "held_out.jsonl", texts[:40])]), texts[40:]
    shared: dict[str, Any] = {
        "output_dir": str(folder / "race"),
        "learning_rate": 5e-5,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "bf16": fastest_precision(torch.device("cpu"), 768) == "bf16",
        "use_cpu": True,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
    }
    stock = AutoModelForCausalLM.from_pretrained(name)
    convert(name, folder / "converted")
    ours = AutoModelForCausalLM.from_pretrained(folder / "converted")
    start = [evaluate(model, TOKENIZER, held_out)["loss"] for model in (stock, ours)]
    assert abs(start[0] - start[1]) < 1e-3, start

    peer = Race(held_out)
    rows = [{"input_ids": ids} for ids in TOKENIZER(texts).input_ids]
    args = TrainingArguments(per_device_train_batch_size=documents, max_steps=steps, **shared)
    Trainer(stock, args, DataCollatorForLanguageModeling(TOKENIZER, mlm=False), rows, callbacks=[peer]).train()
    goal, peer_seconds, peer_steps = min(peer.marks)

    length = round(documents * statistics.mean(len(row["input_ids"]) + 1 for row in rows))
    source, race = Source([write_jsonl(folder / "train.jsonl", texts)]), Race(held_out, goal)
    windows = prepare_data([source], TOKENIZER, length, held_out=0, cache_dir=folder).train
    recipe = GPT2BTrainingArguments(per_device_train_batch_size=1, max_steps=3 * steps, **shared)
    GPT2BTrainer(ours, recipe, train_dataset=windows, callbacks=[race]).train()
    loss, seconds, our_steps = race.marks[-1]
    assert loss <= goal, (race.marks, peer.marks)
    print(
        f"held-out loss {start[0]:.3f} to {goal:.3f}, {length} real tokens a step: stock {peer_seconds:.1f} s "
        f"({peer_steps} steps), ours {seconds:.1f} s ({our_steps} steps): {peer_seconds / seconds:.2f}× sooner"
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["overhead", "time-to-loss"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"overhead": overhead, "time-to-loss": time_to_loss}[part](Path(scratch))
