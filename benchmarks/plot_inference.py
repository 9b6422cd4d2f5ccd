"""Plots the output of inference.py: `python benchmarks/plot_inference.py IMAGE < figures.txt`."""

import re
import sys

import matplotlib.pyplot as plt

LINE = re.compile(r"(\S+ \S+) rows (\d+) prompt (\d+) new (\d+): ([\d.]+) tokens/s, ([\d.]+)× (\S+) \(([\d.]+)\)")


def main() -> None:
    panels: dict[str, list[tuple[str, float, float, str]]] = {}
    for model, rows, prompt, new, ours, ratio, peer, theirs in LINE.findall(sys.stdin.read()):
        title = f"Prefill of {prompt} tokens" if new == "1" else f"Decoding, batch {rows}"
        panels.setdefault(title, []).append((f"{model}\nvs {peer}", float(ours), float(theirs), f"{float(ratio):.1f}×"))
    figure, axes = plt.subplots(1, len(panels), figsize=(11, 4), sharey=True, squeeze=False, layout="constrained")
    for axis, (title, bars) in zip(axes[0], panels.items(), strict=True):
        labels, ours, theirs, ratios = zip(*bars, strict=True)
        places = range(len(bars))
        axis.bar_label(axis.barh([p - 0.2 for p in places], ours, 0.4, label="GPT-2B"), ratios, padding=3)
        axis.barh([p + 0.2 for p in places], theirs, 0.4, label="peer", color="darkgray")
        axis.set(title=title, xlabel="tokens/s", yticks=places, yticklabels=labels, ylim=(len(bars) - 0.5, -0.5))
        axis.margins(x=0.15)
    axes[0, 0].legend()
    figure.savefig(sys.argv[1], dpi=100)


if __name__ == "__main__":
    main()
