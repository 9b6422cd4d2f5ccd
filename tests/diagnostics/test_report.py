"""The plots, the page and the command."""

import base64
import html.parser
import io
import json
import math
import shutil
import subprocess

import numpy as np
import pytest
import torch
from checkpoints import saved, small_tokenizer, untrained_model
from helpers import random_ids, tiny_model
from matplotlib import colormaps
from matplotlib.text import Text
from PIL import Image

from gpt2b_cli import main
from modeling_gpt2b import diagnostics
from modeling_gpt2b.diagnostics import diagnose, plot_attention, plot_depth, render_report

TOKENS = ["<script>", "$x$", "</svg>", r"$\nosuch$", "{{ 7 * 7 }}", "&amp;", "\n", " "]
SHOWN = [*TOKENS[:-2], r"\n", "␣"]
NAMES = ['_<script>document.title = "ran"</script>', r'"><img src=x> $\nosuch$']
SMALL = ["--preset", "tiny", "--set", "vocab_size=300", "--max-length", "48"]


@pytest.fixture(scope="module")
def diagnoses():
    broken = tiny_model(num_hidden_layers=3)
    broken.model.layers[1].mlp.up_proj.weight.data[0, 0] = math.nan
    found = [diagnose(model, random_ids(1, len(TOKENS))) for model in (tiny_model(num_experts=4), broken)]
    for diagnosis in found:
        diagnosis.tokens = TOKENS
    return dict(zip(NAMES, found, strict=True))


@pytest.fixture(scope="module")
def page(diagnoses):
    return render_report(diagnoses)


class Parsed(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def assert_text_stayed_text(page):
    parsed = Parsed(page)
    assert not {"script", "link", "iframe"} & {tag for tag, _ in parsed.tags}
    addresses = [value for _, given in parsed.tags for name, value in given.items() if name in ("src", "href")]
    assert all(address.startswith(("data:image/png", "#")) for address in addresses)
    assert {*SHOWN, *NAMES} <= set(parsed.texts)


def test_the_page_is_self_contained_with_the_verdict_first(page):
    assert_text_stayed_text(page)
    order = ["Nothing flagged", "layers.1.mlp.up_proj.weight holds 1 NaN", "By depth", "Histograms", "Head 3"]
    assert sorted(order, key=page.index) == order


def test_the_pages_heat_maps_hold_the_attention(diagnoses, page):
    images = [given["href"] for tag, given in Parsed(page).tags if tag == "image"]
    assert len(images) == (2 + 3) * 4
    pixels = Image.open(io.BytesIO(base64.b64decode(images[4 + 2].partition(",")[2]))).convert("RGB")
    expected = colormaps["Blues"](diagnoses[NAMES[0]].layers[1].attention.maps[2] ** 0.5)[..., :3]
    np.testing.assert_allclose(np.asarray(pixels) / 255, expected, atol=0.04)


def drawn_texts(figure):
    """What reaches the renderer, which must be as plain text."""
    assert figure._repr_png_().startswith(b"\x89PNG")
    return {
        shown.strip() for t in figure.findobj(Text) for shown, math in [t._preprocess_math(t.get_text())] if not math
    }


def test_plots_show_the_data_and_keep_text_as_text(diagnoses):
    first = diagnoses[NAMES[0]]
    figure = plot_depth(diagnoses, ["residual"])
    assert list(figure.axes[0].lines[0].get_ydata()) == [layer.residual.size for layer in first.layers]
    assert set(NAMES) <= drawn_texts(figure)
    figure = plot_attention(first, -1, heads=[2])
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), first.layers[1].attention.maps[2])
    assert set(SHOWN) <= drawn_texts(figure)
    load = diagnostics.plot_expert_load(first).axes[0].images[0].get_array()
    assert load[:, 1].tolist() == first.layers[1].expert_load


def test_plots_name_what_is_not_there(diagnoses):
    first, dense = diagnoses.values()
    for message, call in {
        "layers are 0 to 1": lambda: plot_attention(first, 2),
        "heads are 0 to 3": lambda: plot_attention(first, 0, [4]),
        "Choose from residual": lambda: plot_depth(first, ["stream"]),
        "no experts": lambda: diagnostics.plot_expert_load(dense),
        "nothing to show": lambda: render_report({}),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")
def test_chromium_shows_the_page_with_no_network(page, tmp_path):
    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--window-size=1280,1200"]
    command += [f"--screenshot={tmp_path / 'page.png'}", "--dump-dom", (tmp_path / "report.html").as_uri()]
    document = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    assert_text_stayed_text(document)
    assert "<title>GPT-2B diagnosis" in document
    colors = {color for _, color in Image.open(tmp_path / "page.png").convert("RGB").getcolors(1 << 24)}
    assert {(0x1A, 0x7F, 0x37), (0xD1, 0x24, 0x2F), (0x00, 0x72, 0xB2)} <= colors  # both verdicts, and a plotted line


def test_the_command_compares_initializations(tmp_path, capsys):
    report = tmp_path / "new" / "report.html"
    before = torch.get_rng_state()
    assert main(["diagnose", *SMALL, "--vary", "initializer_range=0.02,2", "--json", "--output", str(report)]) == 3
    assert torch.equal(before, torch.get_rng_state())
    found = json.loads(capsys.readouterr().out)
    assert {name: entry["healthy"] for name, entry in found.items()} == {
        "tiny, initializer_range=0.02": True,
        "tiny, initializer_range=2": False,
    }
    assert found["tiny, initializer_range=2"]["tokens"][:2] == ["The", " ferry"]
    assert "tiny, initializer_range=0.02: Nothing flagged" in report.read_text("utf-8")
    diagnostics.report.check_report_path(report, overwrite=False)  # a report may be replaced
    assert main(["diagnose", *SMALL, "--set", "is_causal=false"]) == 0
    assert "No gradients" in capsys.readouterr().out


def test_the_command_reads_models_and_data(tmp_path, capsys):
    model = untrained_model()
    good = str(saved(model, tmp_path / "good", small_tokenizer()))
    model.model.layers[1].mlp.down_proj.bias.data[0] = math.nan
    bad = str(saved(model, tmp_path / "bad", small_tokenizer()))
    (tmp_path / "rows.jsonl").write_text('{"text": "The lazy dog rests."}\r\n' * 100, encoding="utf-8-sig")
    assert main(["diagnose", good, "--data", str(tmp_path / "rows.jsonl"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)[good]
    assert "".join(found["tokens"]).startswith("The lazy dog rests.\nThe") and found["token_count"] == 64
    assert main(["diagnose", good, bad, "--text", "The dog runs."]) == 3
    assert "Layer 1: model.layers.1.mlp.down_proj.bias holds 1 NaN value." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--preset"),
        (["./missing"], "no folder"),
        (["./missing", "--set", "qk_norm=true"], "change a --preset"),
        ([*SMALL, "--vary", "init_method"], "FIELD=A,B"),
        ([*SMALL, "--vary", "init_method=normal,nromal"], "nromal"),
        ([*SMALL, "--text", ""], "empty"),
        ([*SMALL, "--text", "a", "--data", "notes.txt"], "not both"),
        ([*SMALL, "--output", "."], "folder"),
        ([*SMALL, "--output", "notes.txt"], "not a report"),
    ],
)
def test_the_command_names_mistakes(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["diagnose", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
