"""Attention back ends and sparse patterns: the time and memory of one layer's forward and backward pass, by length."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from common import alternate, peak_memory
from studies import parser, save

from modeling_gpt2b import GPT2BConfig, GPT2BModel
from modeling_gpt2b.configuration_gpt2b import DROPOUTS
from modeling_gpt2b.diagnostics.figures import grid, line_style

LENGTHS = (512, 1024, 2048, 4096, 8192, 16384)
LONGEST_EAGER = 4096  # its memory is four times as much at each further length
# Four heads of 64, and an MLP too small to matter. Windows and blocks have their default of 256.
LAYER = {"hidden_size": 256, "num_hidden_layers": 1, "intermediate_size": 16, "position_embedding_type": "rope"}
VARIANTS: dict[str, dict[str, Any]] = {
    "eager, full": {"attn_implementation": "eager"},
    "eager, full, dropout": {"attn_implementation": "eager", "attention_dropout": 0.1},
    "sdpa, full": {},
    "sdpa, full, dropout": {"attention_dropout": 0.1},
    "sdpa, sliding": {"layer_types": ["sliding_attention"]},
    "sdpa, block-sparse": {"layer_types": ["block_sparse_attention"]},
    "sdpa, axial": {"layer_types": ["axial_attention"]},
}


def build(fields: dict[str, Any]) -> GPT2BModel:
    torch.manual_seed(0)
    return GPT2BModel(GPT2BConfig.from_preset("tiny", vocab_size=256, **LAYER | dict.fromkeys(DROPOUTS, 0.0) | fields))


def step(model: GPT2BModel, ids: torch.Tensor) -> None:
    model(ids).last_hidden_state[..., 0].sum().backward()


def memory_of(job: Any) -> int:
    """How far `job` raises the resident memory. Linux with glibc only."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again from what is resident now
    before = peak_memory()
    job()
    return peak_memory() - before


def main() -> None:
    options = parser(__doc__).parse_args()
    models, ids = {name: build(fields) for name, fields in VARIANTS.items()}, torch.randint(256, (1, max(LENGTHS)))
    for name, fields in VARIANTS.items():
        twins = build(fields).eval(), build(fields | {"attn_implementation": "eager"}).eval()
        torch.testing.assert_close(*(twin(ids[:, :1024])[0] for twin in twins), atol=1e-4, rtol=0)
        step(models[name], ids[:, :512])  # kernels compile on first use

    measured: dict[str, dict[int, tuple[float, float]]] = {name: {} for name in models}
    for length in LENGTHS:
        names = [name for name in models if length <= LONGEST_EAGER or "eager" not in name]
        jobs = {name: functools.partial(step, models[name], ids[:, :length]) for name in names}
        memory = {name: memory_of(job) for name, job in jobs.items()}
        for name, seconds in alternate(jobs, rounds=3).items():
            measured[name][length] = 1000 * seconds, memory[name] / 2**20

    print(
        "| ms (MiB) | " + " | ".join(f"{length:,}" for length in LENGTHS) + " |\n" + "|---" * (len(LENGTHS) + 1) + "|"
    )
    figure, axes = grid(2, columns=2, scale=1.3, legend=list(measured))
    for number, (name, row) in enumerate(measured.items()):
        cells = ("{:,.0f} ({:,.0f})".format(*row[length]) if length in row else "" for length in LENGTHS)
        print(f"| {name} | {' | '.join(cells)} |")
        for axis, values in zip(axes, zip(*row.values(), strict=True), strict=True):
            axis.loglog(list(row), values, **line_style(number))
    for axis, title in zip(axes, ("Time, ms", "Peak memory, MiB"), strict=True):
        axis.set(title=title, xlabel="Tokens")
        axis.set_xticks(LENGTHS, map(str, LENGTHS))
        axis.minorticks_off()
    save(options, "attention", figure)


if __name__ == "__main__":
    main()
