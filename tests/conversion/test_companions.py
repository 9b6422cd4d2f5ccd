"""The tokenizer, the generation config and the licence arrive whole, and an export suits older readers."""

import json

import pytest
from checkpoints import (
    CHAT_TEMPLATE,
    TEXT,
    assert_same_logits,
    loaded,
    qwen_tokenizer,
    saved,
    sentencepiece_tokenizer,
    small_tokenizer,
    stock_model,
)
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from modeling_gpt2b.conversion import convert, pipeline


def read(path):
    return json.loads(path.read_text())


def edit(path, **fields):
    path.write_text(json.dumps(read(path) | fields))


@pytest.fixture
def source(tmp_path):
    return saved(stock_model("llama", vocab_size=384), tmp_path / "source", small_tokenizer(CHAT_TEMPLATE))


@pytest.mark.parametrize("target", ["gpt2b", "mistral"])
@pytest.mark.parametrize("listed_in", ["tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"])
def test_tokens_that_only_another_file_lists_keep_their_ids(listed_in, target, source, tmp_path):
    size = len(small_tokenizer())
    added = {size: {"content": "<think>", "special": False}, size + 1: {"content": "</think>", "lstrip": True}}
    if listed_in == "tokenizer_config.json":
        edit(source / listed_in, added_tokens_decoder=added)
    elif listed_in == "added_tokens.json":
        (source / listed_in).write_text(json.dumps({"<think>": size, "</think>": size + 1}))
    else:
        (source / listed_in).write_text(json.dumps({"bos_token": "<think>", "pad_token": "</think>"}))
    text = "<think>a </think>"
    expected = AutoTokenizer.from_pretrained(source)(text).input_ids
    assert (expected[0], expected[-1]) == (size, size + 1)
    folder = convert(source, tmp_path / "out", to=target).path
    assert AutoTokenizer.from_pretrained(folder)(text).input_ids == expected
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids == expected


@pytest.mark.parametrize(("family", "make"), [("qwen2", qwen_tokenizer), ("llama", sentencepiece_tokenizer)])
def test_a_tokenizer_with_its_own_class_goes_in_and_out(family, make, tmp_path):
    convert(saved(stock_model(family), tmp_path / "source", make()), tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "back", to=family)
    assert AutoTokenizer.from_pretrained(tmp_path / "back")(TEXT) == make()(TEXT)


def test_a_tokenizer_that_the_target_would_overrule_is_refused(source, tmp_path):
    with pytest.raises(RuntimeError, match=r"way of splitting text.*imposes Qwen2Tokenizer"):
        convert(source, tmp_path / "out", to="qwen2")
    assert not (tmp_path / "out").exists()
    assert any("splitting text" in note for note in convert(source, tmp_path / "out", to="qwen2", verify=False).notes)


@pytest.mark.parametrize(
    ("step", "broken", "message"),
    [
        ("write_tokenizer", lambda tokenizer, folder: small_tokenizer().save_pretrained(folder), "chat_template"),
        ("generation_fields", lambda source: {"bos_token_id": 0}, "generation config differs .* in eos_token_id"),
    ],
)
def test_the_check_catches_a_loss(step, broken, message, source, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, step, broken)
    with pytest.raises(RuntimeError, match=message):
        convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_sampling_settings_in_an_older_config_travel(source, tmp_path):
    (source / "generation_config.json").unlink()
    edit(source / "config.json", do_sample=True, temperature=0.3)
    generation = loaded(convert(source, tmp_path / "out").path).generation_config
    assert (generation.do_sample, generation.temperature, generation.eos_token_id) == (True, 0.3, 0)


def test_legal_files_travel_and_replace_none_of_the_folders_own(source, tmp_path):
    for name in ("LICENSE", "Licence.md", "USE_POLICY.md"):
        (source / name).write_text("Theirs")
    (folder := tmp_path / "out").mkdir()
    (folder / "LICENSE").write_text("Mine")
    convert(source, folder, overwrite=True, verify=False)
    texts = [(folder / name).read_text() for name in ("LICENSE", "model.LICENSE", "Licence.md", "USE_POLICY.md")]
    assert texts == ["Mine", "Theirs", "Theirs", "Theirs"]


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", {"rope_type": "default"}),
        ("llama", {"rope_type": "linear", "factor": 2.0}),
        ("qwen3", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}),
        ("gpt_neox", {"rope_type": "default", "partial_rotary_factor": 0.5}),
    ],
)
def test_an_export_means_the_same_without_rope_parameters(family, rope, tmp_path):
    stock = stock_model(family, rope_parameters=rope | {"rope_theta": 50.0})
    folder = convert(saved(stock, tmp_path / "source"), tmp_path / "out", to=family).path
    fields = read(folder / "config.json")
    assert (fields["rope_theta"], fields["torch_dtype"]) == (50.0, "float32")
    assert fields.get("rope_scaling", {}).get("type", "default") == rope["rope_type"]
    del fields["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(fields))
    assert_same_logits(loaded(folder), stock)


def test_an_exports_tokenizer_config_has_what_older_readers_look_for(source, tmp_path):
    fields = read(convert(source, tmp_path / "out", to="llama").path / "tokenizer_config.json")
    expected = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE, "add_bos_token": False}
    assert expected.items() <= fields.items()
