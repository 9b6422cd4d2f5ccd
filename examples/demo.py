"""Converts DistilGPT2, fine-tunes it on a lighthouse keeper's log, and shows what it learned.

python examples/demo.py [FOLDER]      keeps the models in FOLDER, if one is given
"""

import contextlib
import io
import json
import shlex
import sys
import tempfile
from pathlib import Path

from gpt2b_cli import main

TEXT = Path(__file__).with_name("lighthouse.txt")
PROMPT = "Saturday. Wind from the"


def gpt2b(*words: object) -> str:
    """Run a command as the shell would, and return its standard output."""
    arguments = [str(word) for word in words]
    print(f"\n$ gpt2b {shlex.join(arguments)}", flush=True)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := main(arguments):
            sys.exit(status)
    return output.getvalue().strip()


def demo(folder: Path) -> None:
    base, tuned = folder / "base", folder / "tuned"
    sampling = ["--prompt", PROMPT, "--max-new-tokens", 70, "--temperature", 0.7, "--seed", 0]
    gpt2b("convert", "distilbert/distilgpt2", base, "--overwrite")
    before = gpt2b("generate", base, *sampling)
    data = ["--data", TEXT, "--split-on", r"\n\n", "--held-out", 0.15, "--max-length", 256]
    recipe = ["--batch-tokens", 512, "--max-steps", 24, "--learning-rate", 2e-4, "--logging-steps", 4]
    run = ["--output-dir", tuned, "--save-strategy", "no", "--overwrite", "--json"]
    results = json.loads(gpt2b("train", "--model", base, *data, *recipe, *run))
    after = gpt2b("generate", tuned, *sampling)

    print(f"\nBefore: held-out perplexity {results['eval_perplexity_before']:.1f}\n{before}")
    print(f"\nAfter: held-out perplexity {results['eval_perplexity']:.1f}\n{after}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        demo(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
