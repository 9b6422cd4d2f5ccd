"""The manual's pages and their fenced blocks.

An HTML comment just above a block says what else to do with it than run it:

    <!-- file: tasks/log.yaml -->     save it under that name, for later blocks
    <!-- not run: needs a GPU -->     only check its syntax, imports, flags and files
"""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


class Block(NamedTuple):
    line: int  # of the opening fence
    language: str
    text: str
    file: str | None = None
    not_run: str | None = None


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def blocks(page):
    found, above = [], ""
    for token in tokens(page):
        if token.type == "fence":
            note = re.fullmatch(r"<!-- (file|not run): (.+) -->\s*", above)
            notes = {note[1].replace(" ", "_"): note[2]} if note else {}
            found.append(Block(token.map[0] + 1, token.info, token.content, **notes))
        above = token.content
    return found


def commands(text):
    """Each command of a shell block, as its line and its words."""
    lines = text.replace("\\\n", "").splitlines()
    return [(line, words) for line in lines if (words := shlex.split(line, comments=True))]
