"""The frame, and the convert, generate and chat commands."""

import io
import json
import subprocess
import sys

import pytest
from checkpoints import CHAT_TEMPLATE, loaded, our_model, saved, small_tokenizer, stock_model

from gpt2b_cli import main
from gpt2b_cli.options import parse_settings
from modeling_gpt2b.text import Conversation


@pytest.fixture
def folder(tmp_path):
    return str(saved(our_model(), tmp_path / "model", small_tokenizer(CHAT_TEMPLATE)))


def test_help_imports_nothing_heavy():
    code = "import sys, gpt2b_cli; gpt2b_cli.main([]); print({'torch', 'transformers', 'rich'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "convert" in output and output.endswith("set()\n")


def test_settings_are_json_or_text():
    given = ["a=1", "b = 1e-3", "c=False", "d=none", "e=None", "f=rope", 'g={"x": [1]}']
    assert parse_settings(given) == {
        "a": 1,
        "b": 0.001,
        "c": False,
        "d": "none",
        "e": None,
        "f": "rope",
        "g": {"x": [1]},
    }
    with pytest.raises(ValueError, match="FIELD=VALUE"):
        parse_settings(["rope"])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("nope", 2, "No such command"),
        ("generate model", 2, "--prompt"),
        ("generate model --prompt a --dtype int3", 2, "bfloat16"),
        ("generate ./missing --prompt a", 1, "no folder ./missing"),
        ("convert out/missing.pt new", 1, "no folder out/missing.pt"),
        ("convert missing new.gguf", 1, "Add --to gguf"),
        ("convert missing new --quantize 8", 1, "must be one of int8"),
        ("generate model --prompt=", 1, "prompt is empty"),
        ("generate model --prompt a --max-new-tokens 100", 1, "64"),
        ("generate stock --prompt a", 1, "gpt2b convert stock"),
        ("chat bare", 1, "has no tokenizer"),
        ("convert stock model", 1, "--overwrite"),
        ("convert stock out --to bert", 1, "one of gpt2b"),
        ("convert stock out --to gguf --quantize fp8", 1, "int8, int4"),
        ("inspect --preset tiny --set sliding_window=8", 1, "no effect without sliding_attention in layer_types"),
        ("inspect model --set num_experts_per_tok=1", 1, "no effect without num_experts"),
        ("diagnose --preset tiny --vary rope_theta=10,100", 1, "no effect without position_embedding_type=rope"),
        ('train --preset tiny --data model --output-dir out --set rope_parameters={"rope_theta":9}', 1, "no effect"),
        ("train --preset tiny --data model --output-dir out --fp16 --use-cpu", 1, "fp16 needs a GPU"),
        ("inspect model --tp-size 0", 1, "tp_size must be at least 1"),
        ("inspect model --lora-rank -1", 1, "lora_rank must be at least 1"),
        ("push missing me/model", 1, "no folder missing"),
    ],
)
def test_an_error_is_one_line(arguments, status, message, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(stock_model("gpt2"), "stock")
    saved(our_model(), "bare")
    capsys.readouterr()
    assert main(arguments.split()) == status
    output = capsys.readouterr()
    # Progress bars were switched on when this process imported Transformers, and each starts with \r.
    (line,) = (line for line in output.err.split("\n") if line and "\r" not in line)
    assert line.startswith("gpt2b: error: ") and message in line and not output.out


def test_convert_passes_its_flags_on(folder, tmp_path, capsys):
    flags = "--context 100 --key-value-heads 2 --experts 3 --experts-per-token 1 --dtype bfloat16 --no-verify --json"
    assert main(["convert", folder, str(tmp_path / "out"), *flags.split()]) == 0
    report, model = json.loads(capsys.readouterr().out), loaded(tmp_path / "out")
    assert (report["parameters"], report["max_logit_difference"]) == (model.num_parameters(), None)
    fields = ("max_position_embeddings", "num_key_value_heads", "num_experts", "num_experts_per_tok", "dtype")
    assert [model.config.to_dict()[name] for name in fields] == [100, 2, 3, 1, "bfloat16"]


def test_generate_prints_what_the_model_generates_until_the_context_is_full(folder, capsys, monkeypatch):
    tokenizer = small_tokenizer()
    expected = tokenizer.decode(
        our_model().generate(**tokenizer("The fox", return_tensors="pt"), max_length=64)[0], True
    )
    assert main(["generate", folder, "--prompt", "The fox"]) == 0
    assert capsys.readouterr().out == expected + "\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("The fox".encode("utf-8-sig"))))
    assert main(["generate", folder, "--prompt", "-", "--json"]) == 0
    assert "".join(json.loads(capsys.readouterr().out).values()) == expected


def test_a_seed_repeats_a_sample(folder, capsys):
    def sample(seed):
        main(["generate", folder, "--prompt", "The", "--temperature", "2", "--seed", seed, "--max-new-tokens", "9"])
        return capsys.readouterr().out

    assert sample("1") == sample("1") != sample("2")


def test_chat_answers_each_line_and_starts_again_on_reset(folder, capsys, monkeypatch):
    conversation = Conversation(our_model(), small_tokenizer(CHAT_TEMPLATE))
    first, second = (conversation.reply(text, 3) for text in ("the", "dog"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("the\r\n\ndog\n/reset\nthe\n/exit\nunread\n"))
    assert main(["chat", folder, "--max-new-tokens", "3"]) == 0
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"


def test_a_piped_chat_passes_over_a_message_that_is_too_long(folder, capsys, monkeypatch):
    reply = Conversation(our_model(), small_tokenizer(CHAT_TEMPLATE)).reply("the", 3)
    monkeypatch.setattr(sys, "stdin", io.StringIO("xyz" * 100 + "\nthe\n"))
    assert main(["chat", folder, "--max-new-tokens", "3"]) == 1
    output = capsys.readouterr()
    assert output.out == f"\n{reply}\n" and "Shorten it" in output.err


def test_a_setting_may_serve_only_some_of_the_models_compared(folder, capsys):
    flags = f"--preset tiny --tokenizer {folder} --set vocab_size=320 --set rope_theta=99 --max-length 8"
    assert main(["diagnose", *flags.split(), "--vary", "position_embedding_type=rope,alibi", "--json"]) in (0, 3)
    assert len(json.loads(capsys.readouterr().out)) == 2


def test_overwriting_a_folder_without_a_model_removes_nothing(folder, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "vocab.txt").write_text("mine")
    assert main(["convert", folder, str(tmp_path / "project"), "--overwrite"]) == 0
    assert (tmp_path / "project" / "vocab.txt").read_text() == "mine"


def test_an_adapter_uses_the_tokenizer_of_its_base(folder, tmp_path, capsys):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(loaded(folder), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    for model in (folder, str(tmp_path / "adapter")):
        assert main(["generate", model, "--prompt", "the cat", "--max-new-tokens", "5"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("the cat") and text == text[: len(text) // 2] * 2
