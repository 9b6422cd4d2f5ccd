"""Peak memory of `gpt2b train` beside what `gpt2b inspect` predicts, and what compressing activations costs.

python benchmarks/recipe_memory.py [2b] [2b-lora] [others] [compression-speed] [compression-loss]
"""

import contextlib
import json
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import alternate, random_text
from data_texts import docstrings, write_jsonl
from torch.profiler import ProfilerActivity, profile

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM
from modeling_gpt2b.training.compression import compressed_activations

LEAN_2B = "--preset 2b --max-length 512 --low-memory"
SETTINGS = {
    "2b": [LEAN_2B],
    "2b-lora": [f"{LEAN_2B} --lora"],
    "others": [
        "--preset 124m",
        "--preset 124m --bf16 false --ema --per-device-train-batch-size 1",
        "--preset 124m --compress-activations",
        "--preset 124m --gradient-checkpointing",
        "--preset 124m --lora",
        "--preset 350m --max-length 256 --low-memory",
        "--preset tiny",
    ],
}


def gpt2b(words: str) -> dict[str, Any]:
    """In a process of its own, whose peak is then the command's."""
    done = subprocess.run([sys.executable, "-m", "gpt2b_cli", *words.split(), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def train(folder: Path, flags: str) -> dict[str, Any]:
    shutil.rmtree(folder / "run", ignore_errors=True)  # or the run before would be resumed, or refuse this one
    return gpt2b(f"train --data {folder}/all.jsonl --cache-dir {folder} --output-dir {folder}/run {flags}")


def peaks(folder: Path, settings: list[str]) -> None:
    for flags in settings:
        predicted = gpt2b(f"inspect {flags}")["gib_to_train"]["peak"]
        steps = 4 if "2b" in flags else 2
        results = train(folder, f"{flags} --max-steps {steps} --learning-rate 5e-5 --held-out 0")
        log = json.loads((folder / "run" / "training_results.json").read_text())["log"]
        peak, losses = results["peak_memory_gib"], [f"{entry['loss']:.2f}" for entry in log if "loss" in entry]
        print(
            f"{flags}: {peak:.2f} GiB, predicted {predicted:.2f} ({predicted / peak - 1:+.0%}); "
            f"{results['tokens_per_second']:.0f} tokens/s; losses {' '.join(losses)}",
            flush=True,
        )


def compression_speed() -> None:
    model, ids = GPT2BForCausalLM(GPT2BConfig.from_preset("124m")).bfloat16().train(), random_text(1, 1024)
    modes: dict[str, Any] = {"bf16": contextlib.nullcontext, "compressed": lambda: compressed_activations(model.model)}

    def step(mode: str) -> None:
        with modes[mode]():
            model(ids, labels=ids).loss.backward()

    def saved_bytes(mode: str) -> int:
        """What the decoder's forward pass allocates and does not free."""
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler, modes[mode]():
            output = model.model(ids)
        assert output.last_hidden_state.requires_grad
        return sum(event.self_cpu_memory_usage for event in profiler.events())

    sizes = {mode: saved_bytes(mode) / 2**20 for mode in modes}
    seconds = alternate({mode: lambda mode=mode: step(mode) for mode in modes}, rounds=5)  # type: ignore[misc]
    for figures, unit in ((sizes, "MiB saved"), (seconds, "s a pass")):
        plain, compressed = figures.values()
        print(f"124m in bf16, 1 × 1024: {compressed:.4g} against {plain:.4g} {unit}: {compressed / plain:.1%}")


def compression_loss(folder: Path) -> None:
    shape = "--preset tiny --set hidden_size=256 --set num_hidden_layers=4 --train-tokenizer 2048"
    run = f"{shape} --bf16 --max-length 128 --batch-tokens 512 --max-steps 200 --learning-rate 2e-3"
    plain, compressed = (train(folder, f"{run} --compress-activations {flag}") for flag in ("false", "true"))
    start, change = math.log(plain["eval_perplexity_before"]), compressed["eval_loss"] / plain["eval_loss"] - 1
    print(
        f"held-out loss after 200 steps, from {start:.2f}: "
        f"{compressed['eval_loss']:.4f} against {plain['eval_loss']:.4f}: {change:+.2%}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_jsonl(Path(scratch, "all.jsonl"), docstrings())
        for part in sys.argv[1:] or [*SETTINGS, "compression-speed", "compression-loss"]:
            if part == "compression-speed":
                compression_speed()
            elif part == "compression-loss":
                compression_loss(Path(scratch))
            else:
                peaks(Path(scratch), SETTINGS[part])
