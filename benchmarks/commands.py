"""Each `gpt2b` command from start to exit, with its peak memory: a small job, and ten times the layers or text."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import untuned_checkpoint
from data_texts import docstrings, write_jsonl

COMMANDS = {
    "convert, in": "convert {stock} out",
    "convert, out": "convert {deep} out --to gpt2",
    "convert, int4": "convert {deep} out --quantize int4",
    "convert, GGUF int8": "convert {deep} out --to gguf --quantize int8",
    "convert, surgery": "convert {deep} out --context 2048 --key-value-heads 2 --experts 2",
    "inspect": "inspect {deep}",
    "diagnose": "diagnose {deep} --output report.html",
    "generate": "generate {model} --prompt The --temperature 1 --seed 0 --max-new-tokens {tokens}",
    "chat": "chat {model} --temperature 1 --seed 0 --max-new-tokens 20",
    "evaluate": "evaluate {model} --data {data}",
    "train": "train --model {model} --data {data} --output-dir out --max-length 200 --num_train_epochs 1",
    "train, LoRA": "train --model {model} --data {data} --output-dir out --max-length 200 --num_train_epochs 1 --lora",
}
# A child starts with its parent's peak memory, so a bare Python stands between.
MEASURE = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], stdout=s.DEVNULL, check=True); "
MEASURE += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"


def run(command: str, size: int, texts: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        values = {
            "model": untuned_checkpoint(),
            "deep": untuned_checkpoint(size),
            "stock": untuned_checkpoint(size, stock=True),
            "data": write_jsonl(Path(folder, "texts.jsonl"), texts[: 30 * size]),
            "tokens": 50 * size,
        }
        words = [sys.executable, "-m", "gpt2b_cli", *(word.format(**values) for word in shlex.split(command))]
        os.sync()
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", MEASURE, *words],
            input="Hello\n" * 2 * size,
            cwd=folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return f"{time.perf_counter() - began:.1f} s, {int(done.stdout) / 2**20:.1f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    names, texts = parser.parse_args().only, docstrings()
    print("| Command | Small | Ten times the size |\n|---|---|---|")
    for name in names:
        print(f"| {name} | {run(COMMANDS[name], 1, texts)} | {run(COMMANDS[name], 10, texts)} |", flush=True)


if __name__ == "__main__":
    main()
