"""What an export keeps, refuses and removes in its folder, and the adapters that it writes."""

import json
import shutil

import pytest
import torch
from helpers import tiny_model
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from gpt2b_cli import main
from modeling_gpt2b import GPT2BForCausalLM
from modeling_gpt2b.conversion import convert
from modeling_gpt2b.pretrained import load_model
from modeling_gpt2b.training import export, weights

SHORT = ("--max-steps", 2, "--held-out", 0)
LORA = (*SHORT, "--lora", "--ema")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def append(path, text):
    path.write_text(path.read_text() + text)


def other_model(model):
    model.model.norm.weight.data += 1
    return model


@pytest.fixture(scope="module")
def finished(base, command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert main(command(folder, *LORA, model=base)) == 0
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_finished_run_keeps_edits_and_restores_what_is_missing(folder, base, command, gpt2b):
    append(folder / "README.md", "My notes")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.3}))
    before = contents(folder)
    (folder / "tokenizer.json").unlink()
    assert gpt2b(command(folder, *LORA, model=base))["steps_trained_now"] == 0
    assert contents(folder) == before


def test_a_newer_model_is_replaced_only_on_request_and_the_owners_files_never(folder, base, command, gpt2b):
    exported = (folder / "model.safetensors").read_bytes()
    other_model(load_model(folder)).save_pretrained(folder)
    for name in ("README.md", "adapter/README.md", "ema/README.md"):
        append(folder / name, "My notes")
    (folder / "adapter" / "notes.txt").write_text("My notes")
    before = contents(folder)
    assert "another model" in gpt2b(command(folder, *LORA, model=base), fails=True)
    assert contents(folder) == before
    gpt2b(command(folder, *LORA, "--overwrite", model=base))
    assert (folder / "model.safetensors").read_bytes() == exported
    for name in ("README.md", "adapter/README.md", "ema/README.md", "adapter/notes.txt"):
        assert "My notes" in (folder / name).read_text()


def test_overwriting_keeps_a_projects_readme_and_code(tmp_path, command, gpt2b):
    for name in ("README.md", "loss.py"):
        (tmp_path / name).write_bytes(b"# mine\r\n")
    gpt2b(command(tmp_path, *SHORT, "--overwrite"))
    assert (tmp_path / "README.md").read_bytes() == (tmp_path / "loss.py").read_bytes() == b"# mine\r\n"
    assert load_model(tmp_path).config.model_type == "gpt2b"


def test_an_interrupted_export_is_made_up_for_without_the_flag(folder, command, gpt2b, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(export, "_draw_curve", lambda *_: 1 / 0)
        gpt2b(command(folder, *SHORT, "--overwrite"), fails=True)
    assert gpt2b(command(folder, *SHORT))["steps_trained_now"] == 0
    assert "pretraining" in (folder / "README.md").read_text()
    assert not (folder / "adapter").exists() and not (folder / "ema").exists()


def test_a_run_without_checkpoints_survives_a_model_that_arrives_meanwhile(tmp_path, base, command, gpt2b, monkeypatch):
    results = export._results
    monkeypatch.setattr(export, "_results", lambda *a: load_model(base).save_pretrained(tmp_path) or results(*a))
    assert "export-" in gpt2b(command(tmp_path, *SHORT, "--save-strategy", "no"), fails=True)
    assert (tmp_path / "model.safetensors").read_bytes() == (base / "model.safetensors").read_bytes()
    assert "pretraining" in str(load_model(next(tmp_path.glob("export-*"))).config.provenance)


@pytest.mark.parametrize("edited", [False, True])
def test_converting_over_a_model_removes_what_was_made_from_it(folder, base, edited):
    convert(folder, folder, to="gguf", overwrite=True)
    with pytest.raises(FileExistsError, match="another model"):
        convert(base, folder, to="gguf", overwrite=True)
    if edited:
        append(folder / "Modelfile", "SYSTEM Be brief.\n")
        (folder / "ema" / "notes.txt").write_text("mine")
    removed, kept = convert(base, folder, overwrite=True, verify=False).notes
    staying = {"checkpoint-2", *(("Modelfile", "ema") if edited else ())}
    for name in ("adapter", "ema", "model.gguf", "Modelfile", "training_results.json", "checkpoint-2"):
        assert (folder / name).exists() == (name in staying)
        assert name in (kept if name in staying else removed)


def test_converting_keeps_a_projects_own_files_of_the_same_names(tmp_path, base):
    own = {"training_results.json": "{}", "loss_curve.png": "", "model.gguf": "", "Modelfile": "FROM ./model.gguf\n"}
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    convert(base, tmp_path, overwrite=True, verify=False)
    assert {name: (tmp_path / name).read_text() for name in own} == own


def test_converting_in_place_keeps_the_adapter(folder):
    convert(folder, folder, dtype="bfloat16", overwrite=True, verify=False)
    assert (folder / "adapter" / "adapter_model.safetensors").exists()


def test_an_adapter_notices_that_its_base_was_replaced(tmp_path, base, command, gpt2b):
    base, run = shutil.copytree(base, tmp_path / "base"), tmp_path / "run"
    gpt2b(command(run, *SHORT, "--lora", "--low-memory", model=base))
    assert load_file(run / "model.safetensors")["model.norm.weight"].dtype == torch.bfloat16
    assert str(tmp_path).encode() not in (run / "adapter" / "adapter_model.safetensors").read_bytes()
    replacement = other_model(load_model(base))
    assert load_model(run / "adapter", "bfloat16").active_adapters()
    convert(base, base, quantize="int8", overwrite=True, verify=False)
    assert load_model(run / "adapter").active_adapters()

    replacement.save_pretrained(base)
    for load in (load_model, AutoModelForCausalLM.from_pretrained, GPT2BForCausalLM.from_pretrained):
        for adapter in ("adapter", "checkpoint-2"):
            with pytest.raises(ValueError, match="trained on other weights"):
                load(str(run / adapter))
    assert PeftModel.from_pretrained(load_model(base), run / "adapter").active_adapters
    load_model(shutil.copytree(base, tmp_path / "chosen")).load_adapter(str(run / "adapter"))


def test_a_merge_into_bf16_keeps_changes_below_its_resolution():
    model = get_peft_model(tiny_model().bfloat16(), LoraConfig(init_lora_weights=False))
    layers = [layer for layer in model.modules() if hasattr(layer, "lora_B")]
    for layer in layers:
        layer.lora_B["default"].weight.data *= 1e-3

    def flat(read):
        return torch.cat([read(layer).detach().float().flatten() for layer in layers])

    before, wanted = flat(lambda layer: layer.weight), flat(lambda layer: layer.get_delta_weight("default"))
    assert weights.merge_adapter(model).dtype == torch.bfloat16
    assert (flat(lambda layer: layer.weight) - before) @ wanted / (wanted @ wanted) == pytest.approx(1, abs=0.1)


def test_the_advised_merge_is_in_float32(finished, tmp_path, gpt2b):
    assert "dtype=torch.float32" in gpt2b(["convert", finished / "adapter", tmp_path / "out"], fails=True)


@pytest.mark.parametrize("bf16_weights", [None, True])
def test_a_cast_to_master_weights_is_announced(build, monkeypatch, bf16_weights):
    said = []
    monkeypatch.setattr(weights.logger, "warning", said.append)
    trainer = build(tiny_model().bfloat16(), bf16_weights=bf16_weights)
    assert trainer.model.dtype == (torch.bfloat16 if bf16_weights else torch.float32)
    assert ["bf16_weights=True" in line for line in said] == ([] if bf16_weights else [True])


def test_other_tokens_are_explained_in_words(folder, base, command, gpt2b):
    assert "chat template" in gpt2b(command(folder, *LORA, "--max-length", 16, model=base), fails=True)
