"""Pushes by the real client to a local stand-in."""

import io
import json
import os
import subprocess
import sys

import pytest
import torch
from checkpoints import IDS, assert_same_logits, contents, loaded, our_model, saved, small_tokenizer, untrained_model
from huggingface_hub import HfApi, ModelCard
from stand_in_hub import TOKEN
from transformers import EncoderDecoderModel, Trainer, TrainingArguments

from gpt2b_cli import main
from modeling_gpt2b import GPT2BModel
from modeling_gpt2b.hub_card import push
from modeling_gpt2b.saving import AUTO_MAP, code_files

pytestmark = pytest.mark.usefixtures("hub")
CODE = {file.name for file in code_files()}

WITHOUT_THE_PACKAGE = """
import re, sys
sys.modules.update(dict.fromkeys(["modeling_gpt2b", *sys.argv[1:]]))  # importing these now fails
import torch, transformers
from huggingface_hub import ModelCard

exec(re.search("```python(.*?)```", ModelCard.load("me/model").text, re.DOTALL)[1])
assert type(model).__module__.startswith("transformers_modules")
ids, logits = torch.load("expected.pt")
torch.testing.assert_close(model(ids).logits + 0, logits, atol=1e-4, rtol=0)
for auto in ("AutoModel", "AutoModelForSequenceClassification", "AutoModelForTokenClassification"):
    getattr(transformers, auto).from_pretrained("me/model", trust_remote_code=True)

model(ids, labels=ids).loss.backward()
torch.optim.SGD(model.parameters(), lr=0.01).step()
model.push_to_hub("me/tuned")
model.save_pretrained("tuned")
again = transformers.AutoModelForCausalLM.from_pretrained("tuned", trust_remote_code=True)
torch.testing.assert_close(again(ids).logits + 0, model(ids).logits + 0)
"""


@pytest.mark.parametrize("absent", [["numba", "llvmlite"], pytest.param([], marks=pytest.mark.slow)])
def test_a_pushed_model_loads_trains_and_pushes_again_without_the_package(hub, absent, tmp_path):
    model = untrained_model()
    small_tokenizer().push_to_hub("me/model")
    model.push_to_hub("me/model")
    torch.save((IDS, model(IDS).logits.detach() + 0), tmp_path / "expected.pt")
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_PACKAGE, *absent], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    assert "Once upon a time" in run.stdout

    assert b"untrained" in hub.files("me/model")["README.md"]
    tuned = hub.files("me/tuned")
    assert tuned.keys() >= CODE and json.loads(tuned["config.json"])["auto_map"] == AUTO_MAP
    assert b"then changed" in tuned["README.md"] and b"untrained" not in tuned["README.md"]


def test_with_the_package_no_flag_is_needed(hub):
    model = our_model()
    model.push_to_hub("me/model", private=True, tags=["demo"])
    assert hub.files("me/model").keys() == CODE | {
        "README.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    assert hub.private["me/model"] and ModelCard.load("me/model").data.tags == ["gpt2b", "demo"]
    assert type(loaded("me/model")) is type(model)
    assert_same_logits(loaded("me/model"), model)


def test_a_sharded_push_removes_the_older_single_file(hub):
    untrained_model().push_to_hub("me/model")
    our_model().push_to_hub("me/model", max_shard_size=100_000)
    assert "model.safetensors" not in hub.files("me/model")
    assert_same_logits(loaded("me/model"), our_model())


def test_save_pretrained_can_push(hub, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "diary.txt").write_text("private")
    our_model().save_pretrained(folder, push_to_hub=True, token=TOKEN)
    assert "diary.txt" not in hub.files("me/model") and b'name = "me/model"' in hub.files("me/model")["README.md"]


def test_what_the_owner_wrote_on_the_hub_outlives_a_push(hub):
    untrained_model().push_to_hub("me/model")
    card = hub.files("me/model")["README.md"].replace(b"---\n", b"---\nlicense: mit\n", 1) + b"\nMy own words.\n"
    HfApi().upload_file(path_or_fileobj=card, path_in_repo="README.md", repo_id="me/model")
    our_model().push_to_hub("me/model")
    card = ModelCard(hub.files("me/model")["README.md"].decode())
    assert card.data.license == "mit" and "My own words." in card.text and "untrained" not in card.text


def test_a_pushed_tokenizer_leaves_nothing_of_the_last_one(hub, tmp_path):
    push(saved(our_model(), tmp_path / "chat", small_tokenizer("{{ messages }}")), "me/model")
    our_model().push_to_hub("me/model")
    assert b"apply_chat_template" in hub.files("me/model")["README.md"]
    push(saved(our_model(), tmp_path / "base", small_tokenizer()), "me/model")
    assert "chat_template.jinja" not in hub.files("me/model")
    assert b"apply_chat_template" not in hub.files("me/model")["README.md"]


def test_private_is_refused_where_the_repository_is_public(hub, tmp_path):
    HfApi().create_repo("me/model")
    with pytest.raises(PermissionError, match="is public"):
        push(saved(our_model(), tmp_path / "model"), "me/model", private=True)
    assert hub.files("me/model") == {} and not hub.blobs


def test_every_push_of_a_plain_trainer_is_loadable_and_holds_no_token(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    arguments = TrainingArguments(
        tmp_path / "run",
        max_steps=2,
        save_steps=1,
        use_cpu=True,
        report_to=[],
        push_to_hub=True,
        hub_model_id="me/model",
        hub_token=TOKEN,
        hub_strategy="checkpoint",
    )
    trainer = Trainer(untrained_model(), arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS])
    trainer.train()
    assert b"Steps: " in hub.files("me/model")["README.md"]
    trainer.push_to_hub()

    assert len(hub.commits["me/model"]) > 2
    for files in hub.commits["me/model"][1:]:
        assert files.keys() >= CODE and json.loads(files["config.json"])["use_cache"]
        assert not [name for name, data in files.items() if TOKEN.encode() in data]
    assert not [name for name, data in contents(tmp_path / "run").items() if data and TOKEN.encode() in data]
    assert torch.load(io.BytesIO(hub.files("me/model")["training_args.bin"]), weights_only=False).hub_token is None
    assert_same_logits(loaded("me/model"), trainer.model.eval())


def test_the_command_uploads_the_model_and_nothing_else(hub, tmp_path, capsys):
    folder = saved(our_model(), tmp_path / "model", small_tokenizer("{{ messages }}"), max_shard_size=100_000)
    wanted = set(os.listdir(folder))
    for stray in (
        "optimizer.pt",
        "training_args.bin",
        ".env",
        "license-key.txt",
        "my_script.py",
        "pytorch_model.bin",
        "checkpoint-1/x",
    ):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("stray")
    assert main(["push", str(folder), "me/model", "--private", "--json"]) == 0
    assert hub.files("me/model").keys() == wanted == set(json.loads(capsys.readouterr().out)["files"])
    assert hub.private["me/model"] and b'name = "me/model"' in hub.files("me/model")["README.md"]


def test_missing_code_is_filled_in(hub, tmp_path):
    folder = saved(our_model(), tmp_path / "model")
    (folder / "block.py").unlink()
    push(folder, "me/model")
    assert hub.files("me/model").keys() >= CODE


def test_nan_is_named_and_nothing_is_created(hub, tmp_path):
    model = our_model()
    model.model.norm.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match=r"model\.norm\.weight holds NaN"):
        push(saved(model, tmp_path / "model"), "me/model")
    assert not hub.commits


@pytest.mark.parametrize("wrapper", ["adapter", "encoder-decoder"])
def test_a_plain_trainer_stores_no_token_beside_a_wrapped_model(wrapper, tmp_path):
    if wrapper == "adapter":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(our_model(), peft.LoraConfig())
    else:
        model = EncoderDecoderModel(
            encoder=our_model(GPT2BModel, is_causal=False), decoder=our_model(add_cross_attention=True)
        )
    arguments = TrainingArguments(tmp_path / "run", use_cpu=True, report_to=[], hub_token=TOKEN)
    Trainer(model, arguments).save_model()
    assert torch.load(tmp_path / "run" / "training_args.bin", weights_only=False).hub_token is None
    assert arguments.hub_token == TOKEN
