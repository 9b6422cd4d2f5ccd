"""What a reader has at hand: a clone's examples, a login, the models that the pages name, and two old checkpoints."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import CHAT_TEMPLATE, saved, small_tokenizer, stock_model
from docs.pages import ROOT
from huggingface_hub import snapshot_download
from stand_in_hub import hub  # noqa: F401
from transformers import AutoModelForCausalLM

# The pages reach into GPT-2's layers and heads by number, and GGUF quantizes widths that 32 divides.
GPT2 = {"num_hidden_layers": 12, "num_attention_heads": 12, "hidden_size": 96, "n_positions": 1024}
STAND_INS = {
    "openai-community/gpt2": ("gpt2", GPT2, None),
    "distilbert/distilgpt2": ("gpt2", {"n_positions": 1024}, None),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", {"max_position_embeddings": 8192}, CHAT_TEMPLATE),
}


@pytest.fixture(scope="session", params=["stand-ins", pytest.param("real", marks=pytest.mark.slow)])
def size(request):
    return request.param


@pytest.fixture(scope="session")
def named_models(size, tmp_path_factory):
    """Each named model's folder."""
    if size == "real":
        wanted = {"allow_patterns": ["*.json", "merges.txt", "model.safetensors"], "ignore_patterns": "*/*"}
        return {name: Path(snapshot_download(name, **wanted)) for name in STAND_INS}
    torch.manual_seed(0)
    return {
        name: saved(
            AutoModelForCausalLM.from_config(stock_model(family, **fields).config),  # freshly drawn, and so healthy
            tmp_path_factory.mktemp("model"),
            small_tokenizer(template),
        )
        for name, (family, fields, template) in STAND_INS.items()
    }


def save_checkpoints_without_configs(folder):
    state = stock_model("gpt2").state_dict()
    state = {name: tensor.t() if ".c_" in name else tensor for name, tensor in state.items()}
    (folder / "out").mkdir()
    torch.save({"model": state, "model_args": {"n_head": 4}}, folder / "out" / "ckpt.pt")
    renamings = {"transformer.": "", "h.": "blocks.", "ln_1": "ln1", "ln_2": "ln2", "attn.c_proj": "attn.out_proj"}
    for old, new in (renamings | {"mlp.c_fc": "ff.fc1", "mlp.c_proj": "ff.fc2", "c_attn": "qkv_proj"}).items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    torch.save(state, folder / "model.pt")


@pytest.fixture
def desk(named_models, hub, tmp_path, monkeypatch):  # noqa: F811
    """Work in a scratch folder. Every Hub request, also from a child process, goes to the stand-in."""
    for name, source in named_models.items():
        hub.commits[name] = [{file.name: file.read_bytes() for file in source.iterdir() if file.is_file()}]
        hub.private[name] = False
    folder = tmp_path / "desk"
    shutil.copytree(ROOT / "examples", folder / "examples")
    save_checkpoints_without_configs(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    # torchrun's flags: any free port, on this machine.
    monkeypatch.setenv("PET_STANDALONE", "1")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # which the other tests set, and a reader does not
    yield folder
    shutil.rmtree(tmp_path)  # the real models' copies take gigabytes
