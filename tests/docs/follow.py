"""Follows one page from top to bottom in the current folder: `python -m docs.follow PAGE [--real-sizes]`.

Python blocks share their variables. `gpt2b` runs in this process too, which saves importing PyTorch for each command.
"""

import ast
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import yaml
from docs.checks import check
from docs.pages import blocks, commands

from gpt2b_cli import main
from modeling_gpt2b.configuration_gpt2b import PRESETS

NOT_CODE = ("text", "mermaid")


def follow(page):
    variables = {"__name__": "__main__"}
    for block in blocks(page):
        print(f"--- {page}:{block.line}", flush=True)
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(block.text, "utf-8")
        only_check = block.file or block.not_run
        if block.language == "python":
            tree = ast.parse("\n" * block.line + block.text, page)  # so that a traceback shows the page's lines
            if only_check:
                tree.body = [node for node in tree.body if "modeling_gpt2b" in (getattr(node, "module", "") or "")]
            exec(compile(tree, page, "exec"), variables)
        elif block.language in ("bash", "sh"):
            for line, words in commands(block.text):
                if reason := check(words) or only_check:
                    print(f"NOT RUN ({reason}): {line}", flush=True)
                else:
                    run(line, words)
        elif block.language == "yaml":
            assert yaml.compose(block.text)
        elif block.language == "json":
            json.loads(block.text)
        elif block.language == "jsonl":
            assert [json.loads(line) for line in block.text.splitlines()]
        else:
            assert block.file or block.language in NOT_CODE, f"Nothing tests a block of {block.language!r}."


def run(line, words):
    print(f"$ {line}", flush=True)
    needs_shell = any(set(word) <= set("|&;<>") for word in shlex.shlex(line, punctuation_chars=True))
    if words[0] == "export":
        os.environ.update(word.split("=", 1) for word in words[1:])
    elif words[0] == "gpt2b" and not needs_shell:
        assert main(words[1:]) == 0
    else:
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", line], check=True)


if __name__ == "__main__":
    if "--real-sizes" not in sys.argv:
        PRESETS.update(dict.fromkeys(PRESETS, PRESETS["tiny"] | {"max_position_embeddings": 2048}))
    follow(Path(sys.argv[1]))
