"""The initialization methods and strategies: early loss, and activations and gradients by depth."""

import argparse
from typing import Any

from studies import VOCABULARY, parser, save, train

from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.data import Source
from modeling_gpt2b.diagnostics import diagnose_each, plot_depth, plot_study
from modeling_gpt2b.initialization import METHODS

VARIANTS = [{"init_method": name} for name in METHODS] + [{"init_strategy": s} for s in ("linear_decay", "sqrt_depth")]
SMALL = {"num_hidden_layers": 6}
# Each has the deviation of another method, so its figures by depth would be that one's again.
TWINS = ("uniform", "xavier_uniform", "kaiming_uniform", "small_init")


def by_depth(options: argparse.Namespace, preset: str, fields: dict[str, Any], dtype: str) -> None:
    configs = {
        name: GPT2BConfig.from_preset(preset, **fields, **variant)
        for variant in VARIANTS
        for name in variant.values()
        if name not in TWINS
    }
    diagnoses = diagnose_each(configs, Source(options.data), dtype=dtype, device="cpu")
    print("| Variant | First loss | Stream: first layer | last | Gradient: first ÷ last | Largest logit | Flagged |")
    print("|---" * 7 + "|")
    for name, diagnosis in diagnoses.items():
        first, last = diagnosis.layers[0].residual, diagnosis.layers[-1].residual
        assert first.gradient and last.gradient
        logit = max(layer.attention.largest_logit for layer in diagnosis.layers if layer.attention)
        figures = (f"{value:.3g}" for value in (first.size, last.size, first.gradient.std / last.gradient.std, logit))
        flagged = ", ".join(finding.kind for finding in diagnosis.findings)
        print(f"| {name} | {diagnosis.loss:.2f} | {' | '.join(figures)} | {flagged} |")
    save(options, f"initialization_{preset}", plot_depth(diagnoses, ["residual", "gradient", "entropy"]))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--parts", nargs="+", choices=["loss", "tiny", "2b"], default=["loss", "tiny", "2b"])
    options = arguments.parse_args()
    if "loss" in options.parts:
        study = train(options, "initialization", VARIANTS, SMALL, steps=300, batch_size=8)
        save(options, "initialization_loss", plot_study(study))
    if "tiny" in options.parts:
        by_depth(options, "tiny", SMALL | {"vocab_size": VOCABULARY}, "float32")
    if "2b" in options.parts:
        by_depth(options, "2b", {}, "bfloat16")


if __name__ == "__main__":
    main()
