import json
from pathlib import Path

import pytest
from helpers import random_ids, tiny_model

from gpt2b_cli import main
from modeling_gpt2b.data import Source, train_tokenizer
from modeling_gpt2b.training import GPT2BTrainer, GPT2BTrainingArguments


@pytest.fixture(scope="session")
def story():
    return Path(__file__).parents[2] / "examples" / "lighthouse.txt"


@pytest.fixture(scope="session")
def bpe(story):
    return train_tokenizer([Source([story])], 320)


@pytest.fixture(scope="module")
def base(bpe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_model(vocab_size=len(bpe)).save_pretrained(folder)
    bpe.save_pretrained(folder)
    return folder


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


@pytest.fixture
def build(tmp_path):
    """A trainer for four steps in `tmp_path`, which saves every second one."""

    def trainer(model=None, rows=None, folder=tmp_path, options=None, **arguments):
        usual = {"max_steps": 4, "per_device_train_batch_size": 2, "save_steps": 2, "disable_tqdm": True}
        args = GPT2BTrainingArguments(str(folder), **usual | arguments)
        rows = [{"input_ids": row, "labels": row} for row in random_ids(8, 6)] if rows is None else rows
        return GPT2BTrainer(model or tiny_model(num_hidden_layers=1), args, train_dataset=rows, **options or {})

    return trainer
