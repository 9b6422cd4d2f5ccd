"""What can be checked of a command without running it."""

import argparse
import contextlib
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import typer
from docs.pages import ROOT

from gpt2b_cli import app
from gpt2b_cli.flags import parse_flags


class Parsed(Exception):
    """Stops a script once it has read its flags."""


def check_gpt2b(words):
    name, *flags = words[words.index("gpt2b_cli" if "gpt2b_cli" in words else "gpt2b") + 1 :]
    left = typer.main.get_command(app).commands[name].make_context(name, flags).args
    if name in ("train", "inspect"):
        parse_flags(["--model", *left] if name == "inspect" and left and left[0][0] != "-" else left)


def check_make(words):
    subprocess.run(["make", "--dry-run", "-C", ROOT, *words[1:]], check=True, stdout=subprocess.DEVNULL)


def check_pip(words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    for word in words:
        if word.startswith(".["):
            assert set(word[2:-1].split(",")) <= extras.keys(), word


def check_pytest(words):
    for word in words:
        assert not word.startswith("tests/") or (ROOT / word).exists(), word


def check_benchmark(words):
    script, parse = ROOT / words[1], argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse(parser, words[2:])
        raise Parsed

    if "parse_args()" in script.read_text("utf-8"):
        with (
            mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
            mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
            contextlib.suppress(Parsed),
        ):
            runpy.run_path(str(script), run_name="__main__")


def check_ollama(words):
    assert "-f" not in words or Path(words[words.index("-f") + 1]).is_file()


# How a command starts, why no test runs it, and what is checked instead.
NEVER_RUN = {
    "make ": ("installs packages, or runs these tests again", check_make),
    "pip ": ("installs packages", check_pip),
    ".venv/bin/python -m pytest ": ("would run tests inside a test", check_pytest),
    "python benchmarks/": ("measures real models, for minutes", check_benchmark),
    "ollama ": ("needs Ollama's server", check_ollama),
}


def check(words):
    """Check the command, and return why it is never run, if it is such a one."""
    for start, (reason, check_instead) in NEVER_RUN.items():
        if " ".join(words).startswith(start):
            check_instead(words)
            return reason
    if words[0] == "gpt2b" or "gpt2b_cli" in words:
        check_gpt2b(words)
    return None
