"""`generate()` on the CPU, beside the stock model or llama.cpp and the hardware's limit.

    python benchmarks/inference.py 2b bf16 int8 int4 --peer llama.cpp
    python benchmarks/inference.py HuggingFaceTB/SmolLM2-135M-Instruct fp32 --cases 1,8,64 8,8,64

A case is ROWS,PROMPT,NEW. With one new token it measures prefill, in prompt tokens a second. Otherwise it measures new
tokens a second over the whole call, or with `--peer none` over the part after the prompt's pass.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import (
    DTYPES,
    FOLDER,
    alternate,
    checkpoint,
    generate,
    operations,
    product_rate,
    random_text,
    read_memory,
    weight_bytes,
)
from transformers import AutoModelForCausalLM


def load_peer(options: argparse.Namespace, precision: str) -> Any:
    if options.peer == "llama.cpp":
        from llama_peer import LlamaCpp, gguf_file

        return LlamaCpp(gguf_file(checkpoint(options.folder, options.model, "bf16"), precision), 1, 16)
    if options.peer == "stock":
        dense = precision if precision in DTYPES else "bf16"
        return AutoModelForCausalLM.from_pretrained(checkpoint(options.folder, options.model, dense, stock=True))
    return None


@torch.no_grad()
def check_agreement(ours: Any, peer: Any, precision: str) -> None:
    ids = random_text(1, 8)
    theirs = peer(ids).logits[0, -1] if callable(peer) else peer.logits(ids)[0, -1]
    agreement = torch.corrcoef(torch.stack([ours(ids).logits[0, -1].float(), theirs.float()]))[0, 1]
    assert agreement > {"fp32": 0.9999, "int4": 0.85}.get(precision, 0.97), f"the logits correlate by {agreement}"


def measure(ours: Any, peer: Any, precision: str, case: list[int], options: argparse.Namespace) -> str:
    rows, prompt, new = case
    text, config, decoding = random_text(rows, prompt + new), ours.config, []
    jobs = {"ours": lambda: decoding.append(generate(ours, text, prompt, do_sample=options.sample))}
    if callable(peer):
        jobs["peer"] = partial(generate, peer, text, prompt, do_sample=options.sample)
    elif peer is not None:
        peer.resize(rows, prompt + new)
        jobs["peer"] = partial(peer.generate, text, prompt)
    # Compile the kernels for these sizes, which takes fewer steps.
    generate(ours, text[:, : min(prompt, 128) + min(new, 6)], min(prompt, 128))
    slot_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * ours.dtype.itemsize
    step_bytes = weight_bytes(ours) + rows * slot_bytes * (prompt + new // 2)
    read_memory(4)
    times = alternate(jobs | {"memory": partial(read_memory, 2**33)}, options.rounds)

    tokens, limit = rows * new, new * times["memory"] * step_bytes / 2**33
    if new == 1:
        tokens = rows * prompt
        limit = rows * operations(config, prompt) / product_rate(DTYPES[precision]) if precision in DTYPES else 0
    elif peer is None:
        tokens, limit, times["ours"] = rows * (new - 1), limit * (new - 1) / new, statistics.median(decoding)
    line = f"{options.model} {precision} rows {rows} prompt {prompt} new {new}: {tokens / times['ours']:.1f} tokens/s"
    if peer is not None:
        line += f", {times['peer'] / times['ours']:.2f}× {options.peer} ({tokens / times['peer']:.1f})"
    if limit:
        line += f", {limit / times['ours']:.0%} of the limit ({tokens / limit:.1f})"
    return f"{line}, memory {2**33 / times['memory'] / 1e9:.0f} GB/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a preset, or a model on the Hub")
    parser.add_argument("precisions", nargs="+", choices=[*DTYPES, "int8", "int4", "fp8"])
    parser.add_argument("--peer", choices=["stock", "llama.cpp", "none"], default="stock")
    parser.add_argument("--cases", nargs="*", default=["1,4,64", "8,4,64", "1,512,1"])
    parser.add_argument("--sample", action="store_true", help="sample in place of greedy search")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the checkpoints are kept")
    options = parser.parse_args()
    for precision in options.precisions:
        ours = AutoModelForCausalLM.from_pretrained(checkpoint(options.folder, options.model, precision))
        if (peer := load_peer(options, precision)) is not None:
            check_agreement(ours, peer, precision)
        for case in options.cases:
            print(measure(ours, peer, precision, list(map(int, case.split(","))), options), flush=True)
        del ours, peer


if __name__ == "__main__":
    main()
