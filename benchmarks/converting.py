"""Time and peak memory of `gpt2b convert` on random weights, and the time of `gpt2b --help`.

    python benchmarks/converting.py [--preset 2b] [CASE ...]

The `2b` shape needs 17 GB of disk in the temporary folder. The peer, `stock`, loads and saves the same checkpoint with
Transformers, which is the least that a converter without streaming does.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GPT2B = [sys.executable, "-m", "gpt2b_cli"]
CASES = {
    "import": [],
    "export": ["--to", "opt"],
    "bfloat16": ["--dtype", "bfloat16"],
    "int8": ["--quantize", "int8"],
    "int4": ["--quantize", "int4"],
    "gguf-bf16": ["--to", "gguf", "--dtype", "bfloat16", "--tokenizer", "openai-community/gpt2"],
    "gguf-q8": ["--to", "gguf", "--quantize", "int8", "--tokenizer", "openai-community/gpt2"],
}
# Both run in children, because a child's peak memory starts from its parent's.
MAKE_SOURCE = """
import sys, functools, pathlib, torch
from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.conversion import configs, lazy, tensors, writing
from modeling_gpt2b.conversion.families import GPT2

stock, config = configs.export_config(GPT2, GPT2BConfig.from_preset(sys.argv[1]))
draw = functools.cache(lambda shape: torch.randn(shape) * 0.02)
weights = {name: functools.partial(draw, shape) for name, shape in lazy.stored_shapes(config).items()}
stock.save_pretrained(sys.argv[2])
exported = tensors.export_tensors(lazy.LazyModel(config, weights), config, GPT2)
writing.write_weights(exported, pathlib.Path(sys.argv[2]), torch.float32)
"""
STOCK = "import sys, transformers as t; t.GPT2LMHeadModel.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"


def measure(command: list[str]) -> tuple[float, float]:
    """A command's seconds and its peak resident GiB, mapped files included."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return time.perf_counter() - start, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="2b")
    parser.add_argument("cases", nargs="*", default=["stock", *CASES])
    arguments = parser.parse_args()
    print(f"gpt2b --help: {statistics.median(measure([*GPT2B, '--help'])[0] for _ in range(9)):.3f} s")
    with tempfile.TemporaryDirectory() as folder:
        source, output = str(Path(folder, "source")), str(Path(folder, "output"))
        measure([sys.executable, "-c", MAKE_SOURCE, arguments.preset, source])
        for case in arguments.cases:
            os.sync()  # or this case would wait for the last one's writes
            if case == "stock":
                seconds, peak = measure([sys.executable, "-c", STOCK, source, output])
            else:
                seconds, peak = measure([*GPT2B, "convert", source, output, "--no-verify", *CASES[case]])
            print(f"{case:<10} {seconds:6.1f} s {peak:6.2f} GiB", flush=True)
            shutil.rmtree(output)


if __name__ == "__main__":
    main()
