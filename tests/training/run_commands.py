"""Runs the `gpt2b` commands in a JSON file one after the other, so that the processes start only once."""

import json
import sys
from pathlib import Path

from gpt2b_cli import main

for words in json.loads(Path(sys.argv[1]).read_text()):
    assert main(words) == 0, words
