import json
from pathlib import Path

import pytest

from gpt2b_cli import main
from modeling_gpt2b.data import Source, train_tokenizer


@pytest.fixture(scope="session")
def story():
    return Path(__file__).parents[2] / "examples" / "lighthouse.txt"


@pytest.fixture(scope="session")
def bpe(story):
    return train_tokenizer([Source([story])], 320)


@pytest.fixture(scope="session")
def command(story, bpe, tmp_path_factory):
    """The words of a short pretraining run into `folder`. Later flags override earlier ones."""
    shared = tmp_path_factory.mktemp("shared")
    bpe.save_pretrained(shared / "tokenizer")

    def words(folder, *flags, data=story, model=None):
        start = ["--model", model] if model else ["--preset", "tiny", "--tokenizer", shared / "tokenizer"]
        reading = ["--data", data, "--split-on", r"\n\n", "--max-length", 32, "--cache-dir", shared / "cache"]
        run = ["--output-dir", folder, "--max-steps", 6, "--per-device-train-batch-size", 4, "--disable-tqdm", "--json"]
        return [str(word) for word in ("train", *start, *reading, *run, *flags)]

    return words


@pytest.fixture
def gpt2b(capsys):
    """Runs a command, and returns its JSON, or its message where it `fails`."""

    def run(words, fails=False):
        capsys.readouterr()
        status = main([str(word) for word in words])
        output, messages = capsys.readouterr()
        assert bool(status) == fails, messages
        return messages if fails else json.loads(output)

    return run
