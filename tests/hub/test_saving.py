"""`save_pretrained`, and the card that it writes."""

import copy
import os
import pickle
import re

import pytest
import torch
import transformers.modeling_utils
from checkpoints import (
    CHAT_TEMPLATE,
    IDS,
    assert_same_logits,
    contents,
    loaded,
    our_model,
    saved,
    small_tokenizer,
    stock_model,
    untrained_model,
)
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import modeling_gpt2b
from modeling_gpt2b.conversion import convert
from modeling_gpt2b.folders import staged_folder
from modeling_gpt2b.model_card import model_card


def card(model, folder):
    return (saved(model, folder) / "README.md").read_text()


def take_a_step(model):
    model(IDS, labels=IDS).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5).step()


@pytest.fixture
def converted(tmp_path):
    source = saved(stock_model("gpt2"), tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    return convert(source, tmp_path / "converted", verify=False).path


@pytest.mark.parametrize(("first", "second"), [("1GB", 100_000), (100_000, "1GB"), ("1GB", "1GB")])
def test_saving_over_a_model_leaves_no_old_weights_and_spares_the_live_one(first, second, tmp_path):
    live = loaded(saved(our_model(), tmp_path, max_shard_size=first))
    other = untrained_model()
    saved(other, tmp_path, max_shard_size=second)
    assert (tmp_path / "model.safetensors").exists() != (tmp_path / "model.safetensors.index.json").exists()
    assert_same_logits(loaded(tmp_path), other)
    assert_same_logits(live, our_model())


def test_a_variant_is_saved_beside_the_main_weights(tmp_path):
    saved(our_model(), tmp_path)
    saved(our_model().half(), tmp_path, variant="fp16")
    saved(our_model().half(), tmp_path, variant="fp16", max_shard_size=100_000)
    assert (tmp_path / "model.safetensors").exists() and not (tmp_path / "model.fp16.safetensors").exists()


def test_a_failed_save_leaves_what_was_there(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, **options):
        open(path, "w").close()
        raise OSError("No space left on device")

    before = contents(saved(our_model(), tmp_path))
    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        untrained_model(hidden_size=32).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_an_interrupt_while_files_move_in_finishes_the_move(tmp_path, monkeypatch):
    def interrupt_once(source, target):
        monkeypatch.undo()
        source.replace(target)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path) as staging:
        for name in "abc":
            (staging / name).touch()
        monkeypatch.setattr(type(staging), "replace", interrupt_once)
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c"]


def test_a_file_is_no_place_to_save(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        our_model().save_pretrained(tmp_path / "file")


def test_untrained_stays_untrained_through_loading_casting_and_copying(tmp_path):
    model = loaded(saved(untrained_model(), tmp_path / "a"))
    text = card(pickle.loads(pickle.dumps(copy.deepcopy(model).half())).float(), tmp_path / "b")
    assert "These weights are untrained" in text and f"{model.num_parameters():,} parameters" in text
    assert ModelCard(text).data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["gpt2b"],
    }


def test_a_fresh_model_does_not_inherit_the_history_in_its_config(converted, tmp_path):
    text = card(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(converted)), tmp_path / "fresh")
    assert "untrained" in text and "Converted" not in text and ModelCard(text).data.license is None


def test_a_hand_written_loop_is_noticed_once(converted, tmp_path):
    model = loaded(converted)
    assert "changed" not in card(model, tmp_path / "a")
    for _ in range(2):
        take_a_step(model)
        text = card(model, tmp_path / "a")
        assert "Converted from source" in text and text.count("then changed") == 1
        model = loaded(tmp_path / "a")
    assert ModelCard(text).data.license == "mit"


def test_a_plain_trainer_is_noticed_and_the_result_generates_with_a_cache(tmp_path):
    arguments = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
    trainer = Trainer(untrained_model(), arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS])
    trainer.train()
    trainer.save_model()
    text = (tmp_path / "README.md").read_text()
    assert "Steps: 2" in text and "untrained" not in text
    assert loaded(tmp_path).config.use_cache and loaded(tmp_path).generation_config.use_cache is not False


def test_recorded_results_replace_each_other(tmp_path):
    model = untrained_model()
    for steps in (1, 2):
        take_a_step(model)
        model.record_training({"Steps": steps, "Perplexity": 12.5})
    text = card(loaded(saved(model, tmp_path / "a")), tmp_path / "b")
    assert "  - Steps: 2" in text and "  - Perplexity: 12.5" in text
    assert text.count("Trained.") == 1 and "changed" not in text


def test_a_new_head_is_called_untrained(converted, tmp_path):
    model = modeling_gpt2b.GPT2BForSequenceClassification.from_pretrained(converted)
    text = card(model, tmp_path / "a")
    assert "untrained weights: score.weight" in text and ModelCard(text).data.pipeline_tag == "text-classification"


@pytest.mark.parametrize("has_tokenizer", [False, True])
@pytest.mark.parametrize(
    "name", ["GPT2BModel", "GPT2BForCausalLM", "GPT2BForSequenceClassification", "GPT2BForTokenClassification"]
)
def test_the_snippet_runs(name, has_tokenizer, tmp_path, monkeypatch, capsys):
    if has_tokenizer:
        small_tokenizer().save_pretrained(tmp_path)
    text = card(our_model(getattr(modeling_gpt2b, name)), tmp_path)
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(re.search("```python(.*?)```", text, re.DOTALL)[1], variables)
    assert type(variables["model"]).__name__ == name and capsys.readouterr().out


@pytest.mark.parametrize("edit", [lambda text: "My caf\xe9 project", lambda text: text.replace("## Limits", "## Mine")])
def test_a_readme_that_someone_wrote_is_never_overwritten(edit, tmp_path):
    (tmp_path / "README.md").write_bytes(mine := edit(card(untrained_model(), tmp_path)).encode("cp1252"))
    assert (saved(our_model(), tmp_path) / "README.md").read_bytes() == mine


def test_the_generated_part_is_renewed_around_the_owners_text(converted):
    text = (converted / "README.md").read_text().replace("---\n", "---\nlanguage: en\n", 1) + "\nMy words.\n"
    (converted / "README.md").write_text(text, encoding="utf-8-sig", newline="\r\n")
    renewed = ModelCard(card(untrained_model(), converted))
    assert (renewed.data.language, renewed.data.license) == ("en", None)
    assert "My words." in renewed.text and "untrained" in renewed.text


@given(
    st.lists(
        st.sampled_from([*"\n`*_[]()<>|#!&\\:", "---", "a", "<!-- gpt2b:end -->", "{{ 1 }}", "\nx: y"]), min_size=1
    ).map("".join)
)
def test_users_text_stays_text(text):
    steps = [{"event": "converted", "source": f"a{text}a", "layout": "gpt2", "license": {"license": text}}]
    config = {"model_type": "gpt2b", "provenance": {"steps": steps}}
    result = ModelCard(model_card(config, None, False))
    assert result.data.to_dict().keys() == {"library_name", "pipeline_tag", "tags", "license"}
    (line,) = (token for token in MarkdownIt().parse(result.text) if token.content.startswith("Converted from"))
    assert [part.type for part in line.children] == ["text"]
    assert " ".join(f"a{text}a".split()) in line.children[0].content


def test_a_projects_own_python_files_are_never_overwritten(tmp_path):
    (tmp_path / "loss.py").write_text("mine")
    assert "import modeling_gpt2b\n" in card(our_model(), tmp_path)
    assert [file.read_text() for file in tmp_path.glob("*.py")] == ["mine"]
    assert_same_logits(loaded(tmp_path), our_model())


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return saved(untrained_model(tie_word_embeddings=False), tmp_path_factory.mktemp("fresh"))


@given(st.integers(0, 10**6), st.integers(0, 10**6), st.booleans(), st.booleans())
def test_a_change_of_any_one_value_is_noticed(fresh, which, where, is_loaded, is_cast):
    model = loaded(fresh) if is_loaded else untrained_model()
    assert model.provenance()["steps"] == [{"event": "initialized"}]
    weights = list(model.parameters())
    values = weights[which % len(weights)].data.view(-1)
    values[where % len(values)] += 1e-3
    assert (model.bfloat16() if is_cast else model).provenance()["steps"][1:] == [{"event": "changed"}]


def test_swapped_layers_are_a_change(fresh):
    model = loaded(fresh)
    model.model.layers = model.model.layers[::-1]
    assert model.provenance()["steps"][-1] == {"event": "changed"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_loading_in_another_dtype_or_only_the_decoder_is_no_change(fresh, dtype):
    decoder = modeling_gpt2b.GPT2BModel.from_pretrained(fresh)
    for model in (loaded(fresh, dtype=dtype), loaded(fresh).to(dtype).model, decoder):
        assert model.provenance()["steps"] == [{"event": "initialized"}]


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "int4"}, {"experts": 2}])
def test_what_convert_wrote_counts_as_unchanged(fresh, options, tmp_path):
    model = loaded(convert(fresh, tmp_path, verify=False, **options).path)
    assert model.provenance()["steps"] == model.config.provenance["steps"]


def test_quantizing_while_loading_is_named(fresh, tmp_path):
    text = card(loaded(fresh, quantization_config=modeling_gpt2b.GPT2BQuantizationConfig("int8")), tmp_path)
    assert "Quantized to int8" in text and "changed" not in text


def test_without_checksums_the_card_does_not_vouch_for_the_weights(fresh, tmp_path):
    config = AutoConfig.from_pretrained(fresh)
    del config.provenance["checksums"]
    text = card(loaded(fresh, config=config), tmp_path)
    assert "is not known" in text and "untrained" not in text


def test_the_title_says_what_the_model_is(converted, tmp_path):
    assert "\n# A model based on source\n" in (converted / "README.md").read_text()
    model = untrained_model()
    assert f"\n# A model with {model.num_parameters():,} parameters\n" in card(model, tmp_path / "a")


def test_a_chat_models_snippet_uses_its_template(tmp_path, monkeypatch, capsys):
    small_tokenizer(CHAT_TEMPLATE).save_pretrained(tmp_path)
    text = card(our_model(max_position_embeddings=128), tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(re.search("```python(.*?)```", text, re.DOTALL)[1], {})
    assert "<|im_end|>\n<|im_start|>assistant\n" in capsys.readouterr().out


def test_a_trainers_chat_model_gets_the_chat_snippet(tmp_path):
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    Trainer(our_model(), arguments, processing_class=small_tokenizer(CHAT_TEMPLATE)).save_model()
    assert "apply_chat_template" in (tmp_path / "README.md").read_text()


def test_the_card_does_not_count_on_a_tokenizer_that_is_overwritten(fresh, tmp_path):
    saved(our_model(), tmp_path, small_tokenizer(CHAT_TEMPLATE))
    convert(fresh, tmp_path, overwrite=True, verify=False)
    assert "AutoTokenizer" not in (tmp_path / "README.md").read_text()
