"""Real text that every Python installation has, so that the benchmarks download no dataset."""

import ast
import json
import random
import sysconfig
from collections.abc import Iterable
from pathlib import Path


def library_sources() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for path in root.rglob("*.py") if not {"site-packages", "test", "tests"} & set(path.parts))
    return [path.read_text("utf-8", "replace") for path in paths]


def docstrings() -> list[str]:
    """Short documents in English, of very uneven length, in a fixed random order."""
    found = set()
    for source in library_sources():
        for node in ast.walk(ast.parse(source)):
            if (
                isinstance(node, ast.FunctionDef | ast.ClassDef)
                and 30 < len(text := ast.get_docstring(node) or "") < 800
            ):
                found.add(text)
    return random.Random(0).sample(sorted(found), len(found))


def write_jsonl(path: Path, texts: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path
