"""Preparing data beside the tokenizer alone, and its peak memory at 20 MB and at 200 MB.

python benchmarks/data_preparation.py [rate] [memory]
"""

import itertools
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common import alternate, peak_memory
from data_texts import docstrings, library_sources, write_jsonl
from transformers import AutoTokenizer

from modeling_gpt2b.data import Source, prepare_data

TOKENIZER = AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=2**40)
MB = 10**6


def repeated(texts: list[str], size: int) -> list[str]:
    totals = itertools.takewhile(lambda total: total < size, itertools.accumulate(map(len, itertools.cycle(texts))))
    return [text for text, _ in zip(itertools.cycle(texts), totals)]


def prepare(path: Path) -> int:
    with tempfile.TemporaryDirectory() as cache_dir:
        data = prepare_data([Source([path])], TOKENIZER, 1024, cache_dir=cache_dir)
        return data.train.parts[0][0].tally.scored_tokens


def memory_to_prepare(path: Path) -> int:
    prepare(path)
    return peak_memory()


def compare_rates(name: str, texts: list[str], path: Path) -> None:
    """The tokenizer's texts are already in memory. Ours are read, hashed, tokenized, written and packed."""
    batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]
    backend, counts = TOKENIZER.backend_tokenizer, {}

    def count(side: str, tokens: int) -> None:
        counts[side] = tokens

    seconds = alternate(
        {
            "tokenizer(batch)": lambda: count("peer", sum(len(ids) for b in batches for ids in TOKENIZER(b).input_ids)),
            "encode_batch_fast": lambda: sum(len(each.ids) for b in batches for each in backend.encode_batch_fast(b)),
            "ours": lambda: count("ours", prepare(path)),
        },
        rounds=3,
    )
    assert abs(counts["ours"] / counts["peer"] - 1) < 1e-3, counts  # files that are joined can share a token
    rates = ", ".join(f"{side} {counts['ours'] / taken / 1e6:.2f}" for side, taken in seconds.items())
    shares = [f"{seconds[side] / seconds['ours']:.0%}" for side in ("tokenizer(batch)", "encode_batch_fast")]
    print(f"{name}: million tokens/s: {rates}; ours is {' and '.join(shares)} of those", flush=True)


def main(folder: Path, parts: list[str]) -> None:
    short, long = docstrings(), library_sources()

    def write(name: str, size: int) -> tuple[list[str], Path]:
        texts = repeated(short if name.endswith(".jsonl") else long, size)
        if name.endswith(".jsonl"):
            return texts, write_jsonl(folder / name, texts)
        (folder / name).write_text("".join(texts), "utf-8")
        return texts, folder / name

    for name in ("short documents.jsonl", "one long file.txt"):
        if "rate" in parts:
            compare_rates(name, *write(name, 8 * MB))
        for size in (20, 200) if "memory" in parts else ():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                peak = fresh.submit(memory_to_prepare, write(name, size * MB)[1]).result()
            print(f"{name}: {size} MB takes a peak of {peak / 2**20:.0f} MiB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:] or ["rate", "memory"])
