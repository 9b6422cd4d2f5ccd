"""A plain `Trainer` step, and initialization, beside stock GPT-2. Each side runs in a process of its own.

python benchmarks/training.py step --precision bf16
python benchmarks/training.py initialize
"""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import DTYPES, FOLDER, checkpoint, operations, peak_memory, product_rate, random_text
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM


class Steps(NamedTuple):
    first: float  # seconds, compilation included
    median: float
    peak: int
    loss: float  # of the untouched weights, without dropout
    training_loss: float


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def train(path: Path, compiles: bool, steps: int, options: argparse.Namespace) -> Steps:
    model, clock = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), Clock()
    text = random_text(options.batch * steps, options.length)
    with torch.no_grad():
        loss = model(text[:1, :64], labels=text[:1, :64]).loss.item()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch,
            max_steps=steps,
            bf16=options.precision == "bf16",
            torch_compile=compiles,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in text]
        trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        training_loss = trainer.train().training_loss
    first, *later = (after - before for before, after in itertools.pairwise(clock.times))
    return Steps(first, statistics.median(later), peak_memory(), loss, training_loss)


def step(options: argparse.Namespace) -> None:
    config, tokens = GPT2BConfig.from_preset(options.preset), options.batch * options.length
    head = 2 * config.hidden_size * config.vocab_size
    work = 3 * options.batch * (operations(config, options.length) + head * (options.length - 1))
    # Where bfloat16 has no instructions, the best product at that precision is the float32 one.
    rate = max(product_rate(DTYPES[precision]) for precision in ("fp32", options.precision))
    print(f"limit: {tokens * rate / work:.0f} tokens/s at {rate / 1e9:.0f} GFLOP/s")
    print("| Side | Tokens/s | Of the limit | Peak GiB | First step, s |\n|---|---|---|---|---|")
    results = []
    for side in options.sides:
        path = apart(checkpoint, options.folder, options.preset, "fp32", side != "ours")
        result = apart(train, path, side == "tuned", 1 + options.steps * (2 if side == "ours" else 1), options)
        results.append(result)
        assert abs(result.loss - results[0].loss) < 1e-3 and abs(result.training_loss - results[0].training_loss) < 0.1
        speed = f"{tokens / result.median:.0f} | {work / rate / result.median:.0%}"
        print(f"| {side} | {speed} | {result.peak / 2**30:.2f} | {result.first:.1f} |", flush=True)


def build(preset: str, stock: bool, precision: str | None) -> float:
    """The seconds that the constructor takes or, with a precision, `from_config`."""
    config: Any = GPT2BConfig.from_preset(preset)
    if stock:
        shape = {"n_embd": config.hidden_size, "n_layer": config.num_hidden_layers}
        config = GPT2Config(n_positions=config.max_position_embeddings, n_head=config.num_attention_heads, **shape)
    began = time.perf_counter()
    if precision is None:
        model = (GPT2LMHeadModel if stock else GPT2BForCausalLM)(config)
    else:
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPES[precision])
    seconds = time.perf_counter() - began
    assert all(0 < weight[-64:].float().std() < 0.03 for weight in model.parameters() if weight.ndim == 2)
    return seconds


def initialize(options: argparse.Namespace) -> None:
    print("| Call | Ours, s | Stock, s | Share |\n|---|---|---|---|")
    for name, precision in {"constructor, fp32": None, "`from_config`, bf16": "bf16"}.items():
        ours, stock = (apart(build, options.preset, stock, precision) for stock in (False, True))
        print(f"| {name} | {ours:.1f} | {stock:.1f} | {ours / stock:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for function, preset in ((initialize, "2b"), (step, "124m")):
        command = commands.add_parser(function.__name__)
        command.add_argument("--preset", default=preset)
        command.set_defaults(function=function)
    command.add_argument("--precision", choices=DTYPES, default="fp32", help="bf16 is autocast over fp32 weights")
    command.add_argument("--sides", nargs="+", choices=["ours", "stock", "tuned"], default=["ours", "stock", "tuned"])
    command.add_argument("--batch", type=int, default=2)
    command.add_argument("--length", type=int, default=1024)
    command.add_argument("--steps", type=int, default=2, help="timed steps of a stock side; ours takes twice as many")
    command.add_argument("--folder", type=Path, default=FOLDER, help="where the checkpoints are kept")
    options = parser.parse_args()
    options.function(options)


if __name__ == "__main__":
    main()
