"""What `from_pretrained` makes of a broken checkpoint."""

import os

import pytest
import torch
from accelerate import init_empty_weights
from checkpoints import loaded, our_model, saved, stored
from safetensors.torch import save_file
from torch._subclasses import FakeTensorMode

from modeling_gpt2b import (
    GPT2BConfig,
    GPT2BForCausalLM,
    GPT2BForSequenceClassification,
    GPT2BForTokenClassification,
    GPT2BModel,
    GPT2BQuantizationConfig,
)


def rewrite(folder, rename):
    tensors = {rename(name): tensor.clone() for name, tensor in stored(folder).items() if rename(name)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def without(lost):
    return lambda name: None if name == lost else name


@pytest.mark.parametrize("model_class", [GPT2BModel, GPT2BForCausalLM, GPT2BForTokenClassification])
def test_a_missing_decoder_tensor_is_named(model_class, tmp_path):
    rewrite(saved(our_model(), tmp_path), without("model.layers.1.mlp.up_proj.bias"))
    with pytest.raises(ValueError, match=r"lacks (model\.)?layers\.1\.mlp\.up_proj\.bias"):
        model_class.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("model_class", "fields", "lost"),
    [
        (GPT2BForCausalLM, {"tie_word_embeddings": False}, "lm_head.weight"),
        (GPT2BForCausalLM, {}, "model.embed_tokens.weight"),
        (GPT2BForSequenceClassification, {}, "score.weight"),
        (GPT2BForCausalLM, {"add_cross_attention": True}, "model.layers.0.cross_attn.q_proj.weight"),
    ],
)
def test_a_part_that_the_checkpoint_once_had_is_not_new(model_class, fields, lost, tmp_path):
    rewrite(saved(our_model(model_class, **fields), tmp_path), without(lost))
    with pytest.raises(ValueError, match=lost):
        model_class.from_pretrained(tmp_path)


def test_a_compiled_models_keys_point_to_the_converter(tmp_path):
    rewrite(saved(our_model(), tmp_path), "_orig_mod.{}".format)
    with pytest.raises(ValueError, match=r"_orig_mod\..*gpt2b convert"):
        loaded(tmp_path)


def test_a_broken_base_under_an_adapter_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    base = saved(our_model(), tmp_path / "base")
    peft.get_peft_model(loaded(base), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    assert loaded(tmp_path / "adapter").peft_config
    rewrite(base, without("model.norm.weight"))
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        loaded(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("model_class", "options"),
    [
        (GPT2BForSequenceClassification, {}),
        (GPT2BForTokenClassification, {}),
        (GPT2BForCausalLM, {"add_cross_attention": True}),
    ],
)
def test_a_new_head_or_new_cross_attention_is_fine(model_class, options, tmp_path):
    model = model_class.from_pretrained(saved(our_model(), tmp_path), **options)
    assert model.model.norm.weight.equal(our_model().model.norm.weight)


@pytest.mark.parametrize("has_dtype", [True, False])
def test_a_truncated_shard_is_named(has_dtype, tmp_path):
    shard = min(saved(our_model(), tmp_path, max_shard_size=100_000).glob("*.safetensors"))
    os.truncate(shard, shard.stat().st_size - 10)
    with pytest.raises(OSError, match=f"{shard.name} is truncated"):
        loaded(tmp_path, **{} if has_dtype else {"config": our_model().config})


def test_a_truncated_pickle_is_named(tmp_path):
    (saved(our_model(), tmp_path) / "model.safetensors").unlink()
    torch.save(our_model().state_dict(), tmp_path / "pytorch_model.bin")
    os.truncate(tmp_path / "pytorch_model.bin", 5000)
    with pytest.raises(OSError, match=r"pytorch_model\.bin is truncated"):
        loaded(tmp_path)


def test_an_argument_may_leave_layers_out_or_resize_a_tensor(tmp_path):
    saved(our_model(), tmp_path)
    assert len(loaded(tmp_path, num_hidden_layers=1).model.layers) == 1
    assert loaded(tmp_path, vocab_size=9, ignore_mismatched_sizes=True).lm_head.weight.shape == (9, 64)


@pytest.mark.parametrize("empty", [lambda: torch.device("meta"), init_empty_weights, FakeTensorMode])
def test_a_model_that_takes_no_memory_may_be_of_any_size(empty):
    with empty():
        assert GPT2BModel(GPT2BConfig(num_hidden_layers=100, num_experts=16)).num_parameters() > 8e10


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bool, torch.float8_e4m3fn])
@pytest.mark.parametrize("way", ["safetensors", "pickle", "state_dict", "decoder", "quantizing"])
def test_codes_in_a_dense_checkpoint_are_refused_by_name(dtype, way, tmp_path):
    model, name = our_model(), "model.layers.0.mlp.up_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in stored(saved(model, tmp_path)).items()}
    tensors[name] = tensors[name].to(dtype)
    (tmp_path / "model.safetensors").unlink()
    if way == "pickle":
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    else:
        save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"{name} as {str(dtype).removeprefix('torch.')}"):
        if way == "state_dict":
            GPT2BForCausalLM.from_pretrained(None, config=model.config, state_dict=tensors)
        elif way == "decoder":
            GPT2BModel.from_pretrained(tmp_path)
        else:
            loaded(tmp_path, quantization_config=GPT2BQuantizationConfig() if way == "quantizing" else None)


def test_codes_that_were_cast_to_floats_are_refused(tmp_path):
    dense = saved(our_model(), tmp_path / "dense")
    folder = saved(loaded(dense, quantization_config=GPT2BQuantizationConfig()), tmp_path / "int8")
    save_file({name: tensor.half().clone() for name, tensor in stored(folder).items()}, folder / "model.safetensors")
    with pytest.raises(ValueError, match="as float16"):
        loaded(folder)
