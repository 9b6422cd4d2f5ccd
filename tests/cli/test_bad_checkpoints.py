"""Damaged, mismatched and absurdly large checkpoints, by every way in, under caps on memory and time."""

import json
import os
import re
import shutil

import pytest
import torch
from checkpoints import LLAMA_LIKE, TEXT, loaded, our_model, saved, small_tokenizer, stock_model, stored
from cli.capped import Capped
from safetensors.torch import save_file

from modeling_gpt2b import GPT2BQuantizationConfig

WAYS = {
    "from_pretrained": "from_pretrained model",
    "convert": "convert model out",
    "push": "push model me/model",
    "generate": "generate model --prompt a",
    "chat": "chat model",
    "evaluate": "evaluate model --data text.txt",
    "diagnose": "diagnose model",
    "train": "train --model model --data text.txt --output-dir out --cache-dir cache --ignore-memory",
    "inspect": "inspect model",
    "from_config": "from_config model",
}
READ_WEIGHTS = list(WAYS)[:-2]
# The other commands load through one of these.
LOADERS = READ_WEIGHTS[:3]
INDEX = "model.safetensors.index.json"


def edit(file="config.json", **fields):
    return lambda folder: (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))


def cut(file):
    return lambda folder: os.truncate(folder / file, (folder / file).stat().st_size // 2)


def header(old, new, claimed_length=None):
    def damage(folder):
        data = (folder / "model.safetensors").read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        text = data[8:end].replace(old, new, 1)
        (folder / "model.safetensors").write_bytes(
            (claimed_length or len(text)).to_bytes(8, "little") + text + data[end:]
        )

    return damage


def put(name, tensor):
    def damage(folder):
        tensors = {name: tensor.clone() for name, tensor in stored(folder).items()}
        save_file(tensors | {name: tensor}, folder / "model.safetensors")

    return damage


def int4(**fields):
    return edit(quantization_config={"quant_method": "gpt2b", "format": "int4", "format_version": 1} | fields)


# The sound checkpoint, the damage, what the refusal says, and the ways in that are tried.
CASES = {
    "a billion layers": ("plain", edit(num_hidden_layers=10**9), "num_hidden_layers", WAYS),
    "a width of a billion": ("plain", edit(hidden_size=10**9), "`hidden_size` must be at most", WAYS),
    "heads of a billion": ("rope", edit(head_dim=10**9), "`head_dim` must be at most", LOADERS),
    "a billion labels": ("plain", edit(num_labels=10**9), "num_labels", LOADERS),
    "stock labels": ("llama", edit(num_labels=10**9), "num_labels", ["convert"]),
    "stock heads of a billion": ("llama", edit(head_dim=10**9), "`head_dim` must be at most", ["convert"]),
    "more than the machine holds": ("plain", edit(vocab_size=10**9, hidden_size=10**5), "GiB of w", ["from_config"]),
    "far wider than its weights": ("plain", edit(vocab_size=10**8), r"has shape \(320, 64\)", READ_WEIGHTS),
    "more layers than weights": ("plain", edit(num_hidden_layers=99, layer_types=None), r"lacks model\.l", LOADERS),
    "experts that it lacks": ("plain", edit(num_experts=1000, intermediate_size=10**5), "lacks model", LOADERS),
    "fewer layers than weights": ("plain", edit(num_hidden_layers=1, layer_types=None), "no place for", READ_WEIGHTS),
    "no such type": ("plain", edit(dtype="float17"), "`dtype` must be", LOADERS),
    "half a config": ("plain", cut("config.json"), r"config\.json.* (is truncated|not a valid JSON)", WAYS),
    "half a generation config": ("plain", cut("generation_config.json"), "generation_config.json is trunc", LOADERS),
    "half a tokenizer": ("plain", cut("tokenizer.json"), "tokenizer.json is truncated", READ_WEIGHTS[1:]),
    "half the weights": ("plain", cut("model.safetensors"), "model.safetensors is truncated", READ_WEIGHTS),
    "a header of an exabyte": ("plain", header(b"", b"", 2**60), "model.safetensors is truncated", LOADERS),
    "a tensor past the file": ("plain", header(b"[64]", b"[1000000000000]"), "model.safetensors is trunc", LOADERS),
    "half an index": ("sharded", cut(INDEX), "index.json is truncated", LOADERS),
    "an empty index": ("sharded", edit(INDEX, weight_map={}), "no weight_map", LOADERS),
    "a shard that is gone": (
        "sharded",
        edit(INDEX, weight_map={"a": "gone.safetensors"}),
        "gone.safet.*again",
        LOADERS,
    ),
    "a shard elsewhere": ("sharded", edit(INDEX, weight_map={"a": "../text.txt"}), r"\.\./text\.txt", LOADERS),
    "NaN": (
        "plain",
        put("model.norm.bias", torch.full([64], torch.nan)),
        "NaN",
        ["convert", "push", "generate", "evaluate"],
    ),
    "integer weights": ("plain", put("model.norm.bias", torch.ones(64).char()), "norm.bias as int8", LOADERS),
    "another quantization": ("int4", int4(format="int8"), "has shape", ["from_pretrained", "push"]),
    "a later quantization": (
        "int4",
        int4(format_version=2, group=64),
        "format 2.*Upgrade",
        ["from_pretrained", "push"],
    ),
    "a later format": ("plain", edit(provenance={"version": 2}, norm_type="later"), "format 2.*Upgrade", WAYS),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    root, tokenizer = tmp_path_factory.mktemp("sound"), small_tokenizer()
    saved(our_model(), root / "plain", tokenizer)
    saved(our_model(), root / "sharded", tokenizer, max_shard_size=100_000)
    saved(our_model(**LLAMA_LIKE), root / "rope", tokenizer)
    saved(loaded(root / "plain", quantization_config=GPT2BQuantizationConfig("int4")), root / "int4", tokenizer)
    saved(stock_model("llama"), root / "llama", tokenizer)
    return root


@pytest.mark.parametrize(("case", "way"), [(case, way) for case, (*_, ways) in CASES.items() for way in ways])
def test_the_refusal_is_one_line_and_nothing_is_written(case, way, sound, hub, tmp_path):
    start, damage, message, _ = CASES[case]
    damage(shutil.copytree(sound / start, tmp_path / "model"))
    (tmp_path / "text.txt").write_text(TEXT * 9)
    status, output = Capped(WAYS[way], tmp_path, hub).finish()
    *progress, refusal = output.splitlines() or [""]
    assert status == 1 and re.search(message, refusal) and len(refusal) < 400, output
    assert all(re.match(r"Read |  |$|Packed |[\d,]+ steps of", line) for line in progress), output
    assert not (tmp_path / "out").exists() and not hub.commits


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("inspect --preset 2b --set num_hidden_layers=1000000000", "at most 2,000"),
        ("diagnose --preset 2b --set vocab_size=2000000000", "GiB"),
        (
            "train --preset 2b --tokenizer model --data text.txt --output-dir out --cache-dir c --set num_experts=999",
            "GiB",
        ),
        ("train --preset tiny --train-tokenizer 1000000000000 --data text.txt --output-dir out", "257 to"),
        ("train --model model --data text.txt --output-dir out --cache-dir c --batch-tokens 40B", "--train-tokens"),
        ("convert model out --experts 1000000000", "`num_experts` must be at most"),
        ("convert model out --context 2147483647", "GiB"),
    ],
)
def test_an_absurd_request_is_refused(words, message, sound, hub, tmp_path):
    shutil.copytree(sound / "plain", tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT * 9)
    status, output = Capped(words, tmp_path, hub).finish()
    assert status == 1 and message in output.splitlines()[-1] and "Traceback" not in output, output
    assert not (tmp_path / "out").exists()
