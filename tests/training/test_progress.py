"""What a run shows on a terminal, and in a file."""

import io
import re
import sys

import pytest
from transformers.utils import logging

from gpt2b_cli import main


class Screen(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


@pytest.fixture
def shown(tmp_path, command, monkeypatch):
    def run(is_terminal):
        monkeypatch.setattr(sys, "stderr", screen := Screen(is_terminal))
        monkeypatch.setattr(logging, "_tqdm_active", True)
        assert main(command(tmp_path, "--disable-tqdm", "false", "--save-steps", 2, "--max-steps", 4)) == 0
        return screen.getvalue().partition("steps of")[2].partition("\n")[2]

    return run


def test_a_terminal_gets_one_bar(shown):
    text = shown(True)
    assert text.count("\n") == 1 and "{" not in text and "\x1b[A" not in text
    last = text.rpartition("\r")[2]
    assert re.search(r"100%.* 4/4, 00:00 left, loss \d\.\d+, [\d,]+ tokens/s, lr \S+, eval loss \d", last), last


def test_a_file_gets_plain_lines(shown):
    text = shown(False)
    assert "{" not in text and "\r" not in text
    assert len(re.findall(r"^step \d/4, \S+ left, loss \d\.\d+, [\d,]+ tokens/s, lr \S+$", text, re.M)) == 4
    assert "step 4/4, eval loss" in text
