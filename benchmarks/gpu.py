"""GPT-2B beside stock GPT-2 on one GPU: `Trainer`, `generate()` and the attention back ends.

python benchmarks/gpu.py                       # the `2b` shape; needs 80 GB
python benchmarks/gpu.py --preset tiny --dry   # checks the script itself, on any device
"""

import argparse
import functools
import gc
import importlib.util
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from modeling_gpt2b import GPT2BConfig, GPT2BQuantizationConfig
from modeling_gpt2b.configuration_gpt2b import DROPOUTS
from modeling_gpt2b.conversion import convert
from modeling_gpt2b.gpu_fp8 import enable_fp8

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCRATCH = tempfile.TemporaryDirectory()
Figures = dict[str, Any]


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def peak_gib() -> float:
    """The most memory in use since the last call."""
    if DEVICE != "cuda":
        return 0.0
    peak = torch.cuda.max_memory_allocated()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return round(peak / 2**30, 2)


def build(preset: str, dtype: torch.dtype, **overrides: Any) -> Any:
    torch.manual_seed(0)
    config = GPT2BConfig.from_preset(preset, **dict.fromkeys(DROPOUTS, 0.0), **overrides)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@functools.cache
def checkpoint(preset: str, stock: bool) -> Path:
    """Random weights, as GPT-2B or as stock GPT-2."""
    folder = Path(SCRATCH.name, f"{preset}-{stock}")
    if stock:
        convert(checkpoint(preset, False), folder, to="gpt2", verify=False)
    else:
        build(preset, torch.bfloat16).save_pretrained(folder)
    return folder


def load(preset: str, dtype: torch.dtype, stock: bool = False, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(checkpoint(preset, stock), dtype=dtype, device_map=DEVICE, **options)


def random_ids(rows: int, length: int) -> torch.Tensor:
    return torch.randint(50_000, (rows, length), generator=torch.Generator().manual_seed(0))


def limits(dry: bool) -> Figures:
    side = 256 if dry else 8192
    matrix, block = (torch.randn(count, side, dtype=torch.bfloat16, device=DEVICE) for count in (side, 16 * side))
    products = [seconds(lambda: [(matrix @ matrix).shape for _ in range(200)]) for _ in range(3)]
    reads = [seconds(lambda: [block.sum() for _ in range(10)]) for _ in range(3)]
    return {
        "sustained bf16 TFLOP/s": round(400 * side**3 / products[-1] / 1e12),
        "read TB/s": round(10 * block.nbytes / min(reads) / 1e12, 2),
    }


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.times = [now()]

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())


def train(model: Any, rows: int, rows_per_step: int, steps: int) -> Figures:
    """The plain `Trainer` with `bf16=True`: float32 weights, AdamW and clipping."""
    length, clock = model.config.max_position_embeddings, StepClock()
    data = [{"input_ids": row, "labels": row} for row in random_ids(rows_per_step * steps, length)]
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
    first, *later = (end - start for start, end in zip(clock.times, clock.times[1:], strict=False))
    return {
        "tokens/s": round(rows_per_step * length / statistics.median(later)),
        "peak GiB": peak_gib(),
        "first step s": round(first, 1),
        "first loss": trainer.state.log_history[0]["loss"],
    }


def training(preset: str, dry: bool) -> Figures:
    """Every run takes the same tokens per optimizer step, in the batches named."""
    rows_per_step, steps = (2, 2) if dry else (32, 4)
    runs = [("stock", 1), ("ours", 2)] if dry else [("stock", 2), ("ours", 2), ("ours", 8)]
    if not dry and importlib.util.find_spec("torchao"):
        runs.append(("ours, fp8", 8))
    figures = {}
    for name, rows in runs:
        torch.compiler.reset()
        model = load(preset, torch.float32, stock=name == "stock")
        if "fp8" in name:
            enable_fp8(model)
        figures[f"{name}, batch {rows}"] = train(model, rows, rows_per_step, steps)
        del model
        peak_gib()
    losses = [run["first loss"] for run in figures.values()]
    # When it accumulates, stock GPT-2 counts one target too many in each row.
    assert max(losses) / min(losses) < 1.002 + 1 / GPT2BConfig.from_preset(preset).max_position_embeddings, (
        f"The models disagree: {figures}"
    )
    return figures


def decode(models: dict[str, Any], rows: int, length: int, new: int, **options: Any) -> Figures:
    """New tokens over the whole `generate()` call, prompt included. The models take turns; the best of three counts."""
    ids = random_ids(rows, length).to(DEVICE)
    # The check for the end of the text runs on every step, though these weights never reach that token.
    options |= {"max_new_tokens": new, "attention_mask": torch.ones_like(ids), "pad_token_id": 0, "eos_token_id": 0}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(3):
        for name, model in models.items():
            start = now()
            assert model.generate(ids, **options).shape[1] == length + new
            times[name].append(now() - start)
    return {
        name: {"tokens/s": round(rows * new / min(taken)), "first call s": round(taken[0], 2)}
        for name, taken in times.items()
    }


def decoding(preset: str, dry: bool) -> Figures:
    model, stock = load(preset, torch.bfloat16), load(preset, torch.bfloat16, stock=True)
    ours = model.generate(
        random_ids(1, 16).to(DEVICE), max_new_tokens=8, output_logits=True, return_dict_in_generate=True
    )
    theirs = stock(ours.sequences).logits[0, -2].detach().float()
    assert (ours.logits[-1][0] - theirs).norm() < 0.05 * theirs.norm(), "The models disagree."
    pair, new = {"stock": stock, "ours": model}, 8 if dry else 256
    figures = {f"batch {rows}": decode(pair, rows, 32, new) for rows in (1, 8, 32)}
    figures["batch 1, sampling"] = decode({"ours": model}, 1, 32, new, do_sample=True)
    figures["batch 1, long prompt"] = decode({"ours": model}, 1, model.config.max_position_embeddings - new, new)
    del stock, pair
    for format in ("int8", "int4", "fp8"):
        small = load(preset, torch.bfloat16, quantization_config=GPT2BQuantizationConfig(format))
        for rows in (1, 32):
            figures[f"batch {rows}"] |= decode({f"ours, {format}": small}, rows, 32, new)
    return figures


def attention(preset: str, dry: bool) -> Figures:
    """Forward and backward through a one-block model, so that each back end runs as users reach it."""
    lengths = (32, 64) if dry else (512, 1024, 2048, 4096, 8192)
    model = build(preset, torch.bfloat16, num_hidden_layers=1, intermediate_size=8, max_position_embeddings=8192).model
    backends = ["eager", "sdpa", *(["flash_attention_2"] if not dry and importlib.util.find_spec("flash_attn") else [])]
    figures: Figures = {}
    for backend in backends:
        model.set_attn_implementation(backend)
        for length in lengths:
            ids = random_ids(1, length).to(DEVICE)
            model.zero_grad()
            peak_gib()
            held = peak_gib()
            taken = min(seconds(lambda ids=ids: model(ids, use_cache=False)[0].sum().backward()) for _ in range(5))
            figures.setdefault(backend, {})[length] = {"ms": round(taken * 1e3, 2), "GiB": round(peak_gib() - held, 2)}
    return figures


def plot(figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, unit, title in zip(figure.subplots(1, 2), ("ms", "GiB"), ("Time", "Peak memory"), strict=True):
        for backend, by_length in figures.items():
            lengths = list(map(int, by_length))
            axes.plot(lengths, [run[unit] for run in by_length.values()], marker="o", label=backend)
        axes.set(xscale="log", xlabel="tokens", ylabel=unit, title=title)
        axes.set_xticks(lengths, list(map(str, lengths)))
        axes.minorticks_off()
        axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parts = {"training": training, "decoding": decoding, "attention": attention}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="2b")
    parser.add_argument("--dry", action="store_true", help="a few tokens only")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--output", type=Path, default=Path("runs/gpu.json"))
    arguments = parser.parse_args()
    if DEVICE == "cpu" and not arguments.dry:
        parser.error("There is no CUDA GPU here. For a dry run, add --preset tiny --dry.")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    figures: Figures = {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "limits": limits(arguments.dry),
    }
    for name in arguments.only:
        figures[name] = parts[name](arguments.preset, arguments.dry)
        print(name, json.dumps(figures[name]), flush=True)
        arguments.output.write_text(json.dumps(figures, indent=2) + "\n")
    if "attention" in figures:
        plot(figures["attention"], arguments.output.with_suffix(".png"))
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
