from pathlib import Path

import pytest

from modeling_gpt2b.data import ReadOptions, Source, prepare_data, train_tokenizer


@pytest.fixture(scope="session")
def story():
    return Path(__file__).parents[2] / "examples" / "lighthouse.txt"


@pytest.fixture
def bpe(story):
    return train_tokenizer([Source([story])], 400)


@pytest.fixture
def prepare(tmp_path, bpe):
    """Prepares the named data as one source, with nothing held out unless asked."""

    def run(*names, max_length=64, held_out=0.0, **options):
        source = Source(names, ReadOptions(**options))
        return prepare_data([source], bpe, max_length, held_out=held_out, cache_dir=tmp_path / ".cache")

    return run
