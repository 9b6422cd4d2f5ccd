"""What the studies share: their text, their recipe, and where their results go."""

import argparse
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from modeling_gpt2b.configuration_gpt2b import DROPOUTS
from modeling_gpt2b.diagnostics import Study, run_study

ROOT = Path(__file__).parents[1]
# Python's documentation, from Debian's python3.11-doc. © Python Software Foundation, under the PSF License.
TEXT = [f"/usr/share/doc/python3.11/html/_sources/{part}" for part in ("tutorial", "howto", "reference", "faq")]
VOCABULARY = 512
# No run sees a token twice, so dropout has nothing to prevent. The recipe's rate is for models 40 times as wide.
RECIPE = {**dict.fromkeys(DROPOUTS, 0.0), "learning_rate": 3e-3}


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", nargs="+", default=TEXT, help="Default: the text of Debian's python3.11-doc.")
    parser.add_argument("--output", type=Path, default=ROOT / "build/studies", help="For results and plots.")
    return parser


def train(options: argparse.Namespace, name: str, grid: Any, base: dict[str, Any], **settings: Any) -> Study:
    results = options.output / f"{name}.json"
    study = run_study(options.data, grid, base=RECIPE | base, tokenizer=VOCABULARY, results=results, **settings)
    print(study.table(), end="\n\n")
    return study


def save(options: argparse.Namespace, name: str, figure: Figure) -> None:
    options.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.output / f"{name}.png", dpi=90)
    print(f"Wrote {options.output / name}.png")
