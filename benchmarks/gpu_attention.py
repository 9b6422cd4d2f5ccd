"""The GPU report's comparison of the attention back ends."""

import importlib.util
from pathlib import Path

import torch
from gpu_common import DEVICE, Figures, Subject, peak_gib, seconds


def backends(subject: Subject) -> Figures:
    """Forward and backward through a one-block model, so that each back end runs as users reach it."""
    lengths = (32, 64) if subject.dry else (512, 1024, 2048, 4096, 8192)
    model = subject.ours(torch.bfloat16, num_hidden_layers=1, intermediate_size=8, max_position_embeddings=8192).model
    has_flash = not subject.dry and importlib.util.find_spec("flash_attn")
    figures: Figures = {}
    for backend in ("eager", "sdpa", *(["flash_attention_2"] if has_flash else [])):
        model.set_attn_implementation(backend)
        for length in lengths:
            ids = subject.random_ids(1, length).to(DEVICE)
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
