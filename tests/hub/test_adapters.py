"""Adapters beside whole models, their base, and their card."""

import json
import re

import pytest
from checkpoints import assert_same_logits, loaded, our_model, saved, small_tokenizer, untrained_model
from peft import LoraConfig, get_peft_model

from modeling_gpt2b.hub_card import push
from modeling_gpt2b.pretrained import load_model, load_tokenizer

LORA = {"task_type": "CAUSAL_LM", "init_lora_weights": False}


@pytest.fixture
def adapted(tmp_path, monkeypatch):
    """Its base is loaded by a relative path."""
    saved(our_model(), tmp_path / "project" / "base", small_tokenizer())
    monkeypatch.chdir(tmp_path / "project")
    return get_peft_model(loaded("base"), LoraConfig(**LORA)).eval()


def set_base(folder, base):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))


def test_a_merged_model_replaces_its_adapter(adapted, tmp_path):
    folder = saved(adapted, tmp_path / "out")
    merged = adapted.merge_and_unload()
    assert_same_logits(loaded(saved(merged, folder)), merged)
    assert "then changed" in (folder / "README.md").read_text()


def test_a_merged_model_replaces_its_adapter_on_the_hub(adapted, hub, tmp_path):
    push(saved(adapted, tmp_path / "out"), "me/model")
    merged = adapted.merge_and_unload()
    merged.push_to_hub("me/model")
    assert_same_logits(loaded("me/model"), merged)
    assert b"An adapter" not in hub.files("me/model")["README.md"]


def test_an_adapter_that_peft_saved_beside_another_model_is_refused(adapted, tmp_path):
    folder = saved(adapted, saved(untrained_model(), tmp_path / "out"))
    for load in (loaded, load_model):
        with pytest.raises(ValueError, match="both a whole model and an adapter"):
            load(folder)


def test_an_adapter_may_lie_beside_its_base_or_a_copy_of_it(adapted, tmp_path):
    for folder in (saved(loaded("base"), tmp_path / "copy"), tmp_path / "project" / "base"):
        assert_same_logits(load_model(saved(adapted, folder), device="cpu"), adapted)


def test_an_adapter_that_is_pushed_with_its_base_finds_it_there(adapted, hub, tmp_path, monkeypatch):
    push(saved(adapted, tmp_path / "project" / "base"), "me/both")
    monkeypatch.chdir(tmp_path)
    assert_same_logits(load_model("me/both", device="cpu"), adapted)


@pytest.mark.parametrize("holds_base", [False, True])
def test_a_model_that_holds_an_adapter_replaces_any_model_but_its_base(adapted, holds_base, tmp_path):
    model = loaded("base")
    model.add_adapter(LoraConfig(**LORA))
    folder = tmp_path / "project" / "base" if holds_base else saved(untrained_model(), tmp_path / "out")
    assert_same_logits(loaded(saved(model, folder)), model.eval())
    assert (folder / "model.safetensors").exists() == holds_base


def test_the_base_is_found_from_another_folder(adapted, tmp_path, monkeypatch):
    folder = saved(adapted, tmp_path / "project" / "run" / "adapter")
    monkeypatch.chdir(tmp_path)
    assert_same_logits(loaded(folder), adapted)
    set_base(folder, "base")  # as the first release wrote it
    assert_same_logits(load_model(folder, device="cpu"), adapted)
    assert load_tokenizer(folder).get_vocab() == small_tokenizer().get_vocab()
    saved(untrained_model(), tmp_path / "base")
    with pytest.raises(ValueError, match="which may be"):
        load_model(folder)


@pytest.mark.parametrize("base", ["/gone/base", "models/gone", "gone"])
def test_a_missing_base_is_named(adapted, base, hub, tmp_path):
    set_base(saved(adapted, tmp_path / "out"), base)
    for load in (load_model, load_tokenizer):
        with pytest.raises(FileNotFoundError, match=f"needs its base model, {base}.*base_model_name_or_path"):
            load(tmp_path / "out")


def test_a_pushed_adapter_has_a_card_and_no_local_path(adapted, hub, tmp_path, monkeypatch):
    push(saved(adapted, tmp_path / "out"), "me/adapter")
    card = hub.files("me/adapter")["README.md"].decode()
    assert "# An adapter for base" in card and "Rank: 8" in card and "More Information Needed" not in card
    assert not [name for name, data in hub.files("me/adapter").items() if str(tmp_path).encode() in data]
    monkeypatch.chdir(tmp_path / "out")
    exec(re.search("```python(.*?)```", card, re.DOTALL)[1], variables := {})
    assert_same_logits(variables["model"], adapted)


def test_a_form_that_was_filled_in_is_kept(adapted, tmp_path):
    readme = saved(adapted, tmp_path / "out") / "README.md"
    readme.write_text(mine := readme.read_text() + "\n\nMy words.")
    saved(our_model(), tmp_path / "out")
    assert readme.read_text() == mine
