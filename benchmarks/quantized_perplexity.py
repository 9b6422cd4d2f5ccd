"""Perplexity and size of each quantized format on real weights, beside fp32 and llama.cpp's Q4_0.

The default text is prose from the Python language reference, which comes with Python. No format is calibrated.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from common import FOLDER, checkpoint
from llama_peer import LlamaCpp, gguf_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 256


@torch.no_grad()
def perplexity(logits: Callable[[Tensor], Tensor], windows: Tensor) -> float:
    losses = [F.cross_entropy(logits(ids[None])[0, :-1].float(), ids[1:]).item() for ids in windows]
    return math.exp(sum(losses) / len(losses))


def report(folder: Path, name: str, text: str, count: int) -> None:
    dense = checkpoint(folder, name, "fp32")
    ids = AutoTokenizer.from_pretrained(dense)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids.unfold(0, WINDOW, WINDOW)
    windows = windows[:: max(1, len(windows) // count)][:count]
    results = {}
    for precision in ("fp32", "int8", "fp8", "int4"):
        model = AutoModelForCausalLM.from_pretrained(checkpoint(folder, name, precision))
        size = sum(parameter.nbytes for parameter in model.parameters())
        results[precision] = perplexity(lambda ids, model=model: model(ids).logits, windows), size  # type: ignore[misc]
    peer = LlamaCpp(gguf_file(dense, "int4"), 1, WINDOW)
    results["llama.cpp Q4_0"] = perplexity(lambda ids: peer.logits(ids, keep=WINDOW), windows), peer.bytes
    for precision, (value, size) in results.items():
        print(
            f"{name} {precision}: {value:.2f} ({value / results['fp32'][0] - 1:+.1%}), {size / 1e6:.1f} MB", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=24, help=f"of {WINDOW} tokens, spread over the text")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8-sig") if options.text else " ".join(" ".join(topics.values()).split())
    for name in options.models:
        report(options.folder, name, text, options.windows)


if __name__ == "__main__":
    main()
