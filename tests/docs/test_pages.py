"""The manual works as written. `pytest tests/docs -s -k PAGE` shows what a reader would see, and what was not run."""

import re
import runpy
import subprocess
import sys

import pytest
from docs.checks import check_gpt2b
from docs.follow import NOT_CODE, follow
from docs.pages import PAGES, ROOT, blocks, commands, tokens

PAGES_WITH_CODE = [page for page in PAGES if any(block.language not in NOT_CODE for block in blocks(page))]


def each(paths):
    return pytest.mark.parametrize("page", paths, ids=[path.name for path in paths])


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or [] if child.type == kind]


@each(PAGES_WITH_CODE)
def test_the_blocks_run_in_order(page, desk, size):
    command = [sys.executable, "-m", "docs.follow", page, *(["--real-sizes"] if size == "real" else [])]
    assert subprocess.run(command, input=b"What is the capital of France?\n", timeout=900).returncode == 0


def test_the_demo(desk, capsys):
    runpy.run_path("examples/demo.py")["demo"](desk / "demo")
    before, after = map(float, re.findall(r"held-out perplexity ([\d.]+)", capsys.readouterr().out))
    assert after < before


@each(sorted(ROOT.glob("examples/launch/2b_*.yaml")))
def test_the_launch_files_and_their_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    comments = "\n".join(re.findall(r"^# (.*)", page.read_text("utf-8"), re.MULTILINE))
    (words,) = [words for _, words in commands(comments) if words[0] == "torchrun"]
    assert page.relative_to(ROOT).as_posix() in words
    check_gpt2b(words)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nprint(model)\n```", "model"),
        ("```bash\nfalse | cat\n```", "false"),
        ("```bash\nmake tests-gpu\n```", "tests-gpu"),
        ("```bash\npip install .[flesh]\n```", "flesh"),
        ("```\ngpt2b --help\n```", "Nothing tests"),
        ("<!-- not run: slow -->\n```bash\ngpt2b generate base --promt Hi\n```", "promt"),
        ("<!-- not run: slow -->\n```bash\ntorchrun -m gpt2b_cli train --lora-rnak 4\n```", "rnak"),
        ("<!-- not run: slow -->\n```python\n1 / 0\nfrom modeling_gpt2b import GPT3B\n```", "GPT3B"),
    ],
)
def test_a_wrong_block_is_noticed(text, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(Exception, match=complaint):
        follow(tmp_path / "page.md")


@each(PAGES)
def test_links_lead_somewhere(page):
    links = [link.attrs["href"] for link in inline(page, "link_open")]
    for link in links + [image.attrs["src"] for image in inline(page, "image")]:
        path, _, anchor = link.partition("#")
        if "://" not in link:
            target = page.parent / (path or page.name)
            assert target.exists(), link
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], link


@each(PAGES)
def test_files_named_in_the_text_exist(page):
    named = r"(?<![\w/])(?:benchmarks|conversion|docs|examples|gpt2b_cli|hub_card|modeling_gpt2b|tests)/[\w./*-]*"
    paths = [path for code in inline(page, "code_inline") for path in re.findall(named, code.content)]
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_links_every_page():
    links = {ROOT / link.attrs["href"].partition("#")[0] for link in inline(ROOT / "README.md", "link_open")}
    assert set(PAGES) - links == {ROOT / "README.md"}
