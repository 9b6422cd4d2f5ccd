"""The forms that checkpoints come in, and what broken ones get."""

import json
import os
from dataclasses import replace

import pytest
import torch
from checkpoints import (
    CHAT_TEMPLATE,
    IDS,
    TEXT,
    assert_same_logits,
    assert_same_tensors,
    contents,
    loaded,
    our_model,
    saved,
    small_tokenizer,
    stock_model,
    stored,
)
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from modeling_gpt2b import GPT2BForSequenceClassification
from modeling_gpt2b.conversion import convert, writing
from modeling_gpt2b.conversion.families import FAMILIES


@pytest.fixture
def gpt2():
    return stock_model("gpt2", activation_function="gelu")


@pytest.fixture
def source(gpt2, tmp_path):
    return saved(gpt2, tmp_path / "stock")


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def edit_tensors(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in (stored(folder) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors")


def nanogpt_state(gpt2):
    return {name: tensor.t() if ".c_" in name else tensor for name, tensor in gpt2.state_dict().items()}


def tutorial_state(gpt2, layers, fused):
    state = {}
    renamings = {"transformer.": "", "h.": f"{layers}.", "ln_1": "ln1", "ln_2": "ln2", "attn.c_proj": "attn.out_proj"}
    renamings |= {"mlp.c_fc": "ff.fc1", "mlp.c_proj": "ff.fc2", "c_attn": "qkv_proj"}
    for name, tensor in nanogpt_state(gpt2).items():
        for old, new in renamings.items():
            name = name.replace(old, new)
        if "qkv" in name and not fused:
            state |= {name.replace("qkv", part): rows for part, rows in zip("qkv", tensor.chunk(3), strict=True)}
        else:
            state[name] = tensor
    return state | {f"{layers}.0.attn.scale": torch.tensor(0.25)}


@pytest.mark.parametrize("biases", [True, False])
def test_a_compiled_nanogpt_checkpoint(gpt2, biases, tmp_path):
    state = {f"_orig_mod.{name}": tensor for name, tensor in nanogpt_state(gpt2).items()}
    if not biases:
        for name in [name for name in state if name.endswith("bias")]:
            state.pop(name).zero_()
    state["_orig_mod.transformer.h.0.attn.bias"] = torch.ones(1, 1, 64, 64).tril()
    arguments = {"n_head": 4, "bias": biases, "dropout": 0.2}
    (tmp_path / "out").mkdir()
    torch.save({"model": state, "model_args": arguments, "optimizer": {}, "iter_num": 9}, tmp_path / "out" / "ckpt.pt")

    assert convert(tmp_path / "out", tmp_path / "ours").source_layout == "nanoGPT"
    ours = loaded(tmp_path / "ours")
    assert_same_logits(ours, gpt2)
    assert (ours.config.mlp_bias, ours.config.residual_dropout, ours.config.tie_word_embeddings) == (biases, 0.2, True)


@pytest.mark.parametrize(("layers", "fused", "tied"), [("blocks", False, True), ("layers", True, False)])
def test_the_tutorial_layout(layers, fused, tied, tmp_path):
    stock = stock_model("gpt2", activation_function="gelu", tie_word_embeddings=tied)
    torch.save({"model_state_dict": tutorial_state(stock, layers, fused)}, tmp_path / "model.pt")
    small_tokenizer().save_pretrained(tmp_path / "tokenizer")
    convert(tmp_path / "model.pt", tmp_path / "ours", num_heads=4, tokenizer=str(tmp_path / "tokenizer"))
    assert_same_logits(loaded(tmp_path / "ours"), stock)
    assert loaded(tmp_path / "ours").config.tie_word_embeddings == tied
    assert AutoTokenizer.from_pretrained(tmp_path / "ours")(TEXT) == small_tokenizer()(TEXT)


@pytest.mark.parametrize(("heads", "message"), [(None, "--num-heads"), (5, "does not divide"), (8, "for 4 heads")])
def test_the_tutorial_layout_needs_the_right_head_count(gpt2, heads, message, tmp_path):
    torch.save(tutorial_state(gpt2, "blocks", True), tmp_path / "model.pt")
    with pytest.raises(ValueError, match=message):
        convert(tmp_path / "model.pt", tmp_path / "ours", num_heads=heads)


@pytest.mark.parametrize("zipped", [True, False])
def test_sharded_pickles(gpt2, source, zipped, tmp_path):
    (source / "model.safetensors").unlink()
    state = gpt2.state_dict()
    weight_map = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(state)}
    for file in set(weight_map.values()):
        shard = {name: state[name] for name in state if weight_map[name] == file}
        torch.save(shard, source / file, _use_new_zipfile_serialization=zipped)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    convert(source, tmp_path / "ours")
    assert_same_logits(loaded(tmp_path / "ours"), gpt2)


def test_shards_in_and_out_in_another_dtype(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 100_000)
    convert(saved(gpt2, tmp_path / "stock", max_shard_size=100_000), tmp_path / "ours", dtype="bfloat16")
    assert len(list((tmp_path / "ours").glob("*.safetensors"))) > 2
    assert {tensor.dtype for tensor in stored(tmp_path / "ours").values()} == {torch.bfloat16}
    assert loaded(tmp_path / "ours").dtype == torch.bfloat16
    assert_same_logits(loaded(tmp_path / "ours").float(), gpt2.bfloat16().float())


def test_a_bare_decoder_converts(gpt2, tmp_path):
    convert(saved(gpt2.transformer, tmp_path / "stock"), tmp_path / "ours")
    assert_same_logits(loaded(tmp_path / "ours"), gpt2)


@pytest.mark.parametrize("fields", [{}, {"num_experts": 3}, {"num_experts": 3, "gated_mlp": True}])
def test_wrappers_prefixes_are_stripped_from_our_own_state_dict(fields, tmp_path):
    ours = our_model(**fields)
    ours.config.save_pretrained(tmp_path / "wrapped")
    state = {f"module._orig_mod.{name}": tensor for name, tensor in ours.state_dict().items()}
    torch.save(state, tmp_path / "wrapped" / "pytorch_model.bin")
    convert(tmp_path / "wrapped", tmp_path / "ours")
    assert_same_tensors(stored(tmp_path / "ours"), stored(saved(ours, tmp_path / "direct")))


def test_our_classifier_keeps_its_head_and_labels(tmp_path):
    ours = our_model(GPT2BForSequenceClassification, id2label={0: "no", 1: "maybe", 2: "yes"}, pad_token_id=1)
    convert(saved(ours, tmp_path / "a"), tmp_path / "b")
    again = AutoModelForSequenceClassification.from_pretrained(tmp_path / "b")
    assert again.config.id2label[1] == "maybe"
    assert again(IDS).logits.equal(ours(IDS).logits)
    with pytest.raises(ValueError, match="Only language models"):
        convert(tmp_path / "a", tmp_path / "c", to="gpt2")


def test_tokenizer_template_generation_config_and_licence_travel_both_ways(source, tmp_path):
    small_tokenizer(CHAT_TEMPLATE).save_pretrained(source)
    GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=[0, 2]).save_pretrained(source)
    (source / "README.md").write_bytes("\ufeff---\r\nlicense: apache-2.0\r\n---\r\n# Theirs".encode())
    (source / "LICENSE").write_text("The terms")
    convert(source, tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "back", to="gpt2")
    for folder in (tmp_path / "ours", tmp_path / "back"):
        tokenizer, generation = AutoTokenizer.from_pretrained(folder), loaded(folder).generation_config
        assert (tokenizer.chat_template, tokenizer(TEXT)) == (CHAT_TEMPLATE, small_tokenizer()(TEXT))
        assert (generation.temperature, generation.eos_token_id) == (0.3, [0, 2])
        assert (folder / "LICENSE").read_text() == "The terms"
        card = (folder / "README.md").read_text()
        assert "license: apache-2.0" in card and "Converted from stock (gpt2 layout)" in card
        assert str(tmp_path) not in card + (folder / "config.json").read_text()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_tensors(f, {"transformer.h.1.ln_1.bias": None}), "lacks transformer.h.1.ln_1.bias"),
        (lambda f: edit_tensors(f, {"lm_head.bias": torch.ones(320)}), "no place for lm_head.bias"),
        (lambda f: edit_tensors(f, {"transformer.ln_f.bias": torch.full([64], torch.nan)}), "norm.bias holds NaN"),
        (lambda f: edit_tensors(f, {"transformer.ln_f.bias": torch.full([64], -torch.inf)}), "norm.bias holds NaN"),
        (lambda f: edit_tensors(f, {"transformer.ln_f.bias": torch.ones(64).char()}), "ln_f.bias as int8"),
        (lambda f: edit_tensors(f, {"transformer.ln_f.bias": torch.ones(64).to(torch.float8_e4m3fn)}), "as float8"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "holds an adapter"),
        (lambda f: os.truncate(f / "model.safetensors", 9000), "model.safetensors is truncated"),
        (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is truncated or damaged"),
        (lambda f: (f / "config.json").unlink(), "needs its config.json"),
        (lambda f: edit_config(f, n_layer=10**12), "n_layer=1000000000000"),
        (lambda f: edit_config(f, n_layer=1), "no place for transformer.h.1"),
        (lambda f: edit_config(f, vocab_size=10**9), r"wte.weight has shape \(320, 64\)"),
        (lambda f: edit_config(f, model_type="bert"), "'bert' cannot be converted"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "gptq"}), "is quantized"),
    ],
)
def test_a_broken_source_is_named_and_the_old_output_survives(source, damage, message, tmp_path):
    convert(source, tmp_path / "ours", verify=False)
    before = contents(tmp_path / "ours")
    damage(source)
    with pytest.raises((ValueError, OSError), match=message):
        convert(source, tmp_path / "ours", overwrite=True)
    assert contents(tmp_path / "ours") == before


def test_an_overflow_in_float16_is_refused(source, tmp_path):
    edit_tensors(source, {"transformer.ln_f.bias": torch.full([64], 1e5)})
    with pytest.raises(ValueError, match="use bfloat16"):
        convert(source, tmp_path / "ours", dtype="float16")


def test_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="not safe to load"):
        convert(tmp_path / "model.pt", tmp_path / "ours")
    assert not (tmp_path / "ran").exists()


def test_the_final_comparison_catches_a_wrong_table(tmp_path, monkeypatch):
    neox = FAMILIES["gpt_neox"]
    modules = tuple(replace(module, by_head=False) for module in neox.modules)
    monkeypatch.setitem(FAMILIES, "gpt_neox", replace(neox, modules=modules))
    with pytest.raises(RuntimeError, match="logits differ"):
        convert(saved(stock_model("gpt_neox"), tmp_path / "stock"), tmp_path / "ours")
    assert not (tmp_path / "ours").exists()


def test_an_occupied_folder_is_refused_and_overwriting_replaces_only_the_model(gpt2, source, tmp_path):
    folder = saved(our_model(), tmp_path / "ours", small_tokenizer(CHAT_TEMPLATE), max_shard_size=100_000)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        convert(source, folder)
    convert(source, folder, overwrite=True)
    assert (folder / "notes.txt").read_text() == "mine"
    assert not [*folder.glob("*-of-*"), *folder.glob("*.jinja"), *folder.glob("tokenizer*")]
    assert_same_logits(loaded(folder), gpt2)


def test_an_interrupted_conversion_in_place_loses_nothing_and_a_second_completes(gpt2, source, monkeypatch):
    def interrupt(tensors, path, **options):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    before = contents(source)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writing, "save_file", interrupt)
        convert(source, source, overwrite=True)
    assert contents(source) == before
    convert(source, source, overwrite=True)
    assert loaded(source).config.model_type == "gpt2b"
    assert_same_logits(loaded(source), gpt2)


def test_what_a_killed_run_left_does_not_block_the_next(source, tmp_path):
    (tmp_path / "ours" / "_gpt2b-partial-abc").mkdir(parents=True)
    convert(source, tmp_path / "ours", verify=False)
    assert not list((tmp_path / "ours").glob("_gpt2b*"))


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_quantizing_while_converting_equals_quantizing_while_loading(source, format, tmp_path):
    from modeling_gpt2b.quantization import GPT2BQuantizationConfig

    convert(source, tmp_path / "dense", verify=False)
    assert convert(source, tmp_path / "small", quantize=format).max_logit_difference > 0
    expected = loaded(tmp_path / "dense", quantization_config=GPT2BQuantizationConfig(format))
    assert_same_tensors(stored(tmp_path / "small"), stored(saved(expected, tmp_path / "saved")))
    assert_same_logits(loaded(tmp_path / "small"), expected, tolerance=0)
    for folder in ("small", "saved"):
        assert f"{loaded(source).num_parameters():,} parameters" in (tmp_path / folder / "README.md").read_text()


def test_tensors_of_mixed_types_keep_them(source, tmp_path):
    edit_tensors(source, {name: tensor.bfloat16() for name, tensor in stored(source).items() if tensor.ndim == 2})
    convert(source, tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "back", to="gpt2")
    assert_same_tensors(stored(tmp_path / "back"), stored(source))
