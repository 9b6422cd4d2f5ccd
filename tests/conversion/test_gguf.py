"""GGUF files, read back by the gguf library and, where llama-cpp-python is installed, run by llama.cpp."""

import json

import numpy as np
import pytest
import torch
from checkpoints import (
    CHAT_TEMPLATE,
    IDS,
    LLAMA_LIKE,
    TEXT,
    our_model,
    qwen_tokenizer,
    saved,
    sentencepiece_tokenizer,
    small_tokenizer,
    stock_model,
)
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import GenerationConfig

from gpt2b_cli import main
from modeling_gpt2b.conversion import convert

gguf = pytest.importorskip("gguf")
HARD_TEXT = TEXT + "It's  42:   DON'T\t\tthe1234567 naïve 日本語 🙂<|im_end|>"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def exported(model, tmp_path, tokenizer=None, **options):
    source = saved(model, tmp_path / "source", tokenizer or small_tokenizer(CHAT_TEMPLATE))
    return convert(source, tmp_path / "gguf", to="gguf", **options).path


def in_llama_cpp(path, **options):
    return pytest.importorskip("llama_cpp").Llama(
        str(path), n_ctx=64, n_threads=1, n_threads_batch=1, verbose=False, **options
    )


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *[(family, {}) for family in ("gpt2", "llama", "mistral", "qwen2", "qwen3", "mixtral", "gpt_neox", "mpt")],
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 96}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 32}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("qwen2", {"rope_parameters": YARN}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
        ("mpt", {"hidden_size": 96, "num_attention_heads": 6}),
        ("opt", {"activation_function": "gelu", "enable_bias": False}),
    ],
)
def test_llama_cpp_computes_the_stock_models_logits(family, fields, tmp_path):
    stock = stock_model(family, **fields)
    runner = in_llama_cpp(exported(stock, tmp_path), logits_all=True)
    runner.eval(IDS[0].tolist())
    # llama.cpp keeps its cache and its table of GELU in float16.
    np.testing.assert_allclose(runner.scores[:12], stock(IDS[:1]).logits[0].detach(), atol=0.03)


def llama3_tokenizer():
    from transformers.convert_slow_tokenizer import TikTokenConverter

    split = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    tokenizer = small_tokenizer(
        pre_tokenizer=pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    )
    tokenizer.backend_tokenizer.model.ignore_merges = True
    return tokenizer


def smollm_tokenizer():
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return small_tokenizer(pre_tokenizer=pre_tokenizers.Sequence(steps))


def neox_tokenizer():
    return small_tokenizer(normalizer=normalizers.NFC())


@pytest.mark.parametrize(
    "make",
    [small_tokenizer, smollm_tokenizer, neox_tokenizer, qwen_tokenizer, llama3_tokenizer, sentencepiece_tokenizer],
)
def test_llama_cpp_splits_text_as_the_tokenizer_does(make, tmp_path):
    tokenizer = make()
    runner = in_llama_cpp(exported(our_model(**LLAMA_LIKE), tmp_path, tokenizer), vocab_only=True)
    assert runner.tokenize(HARD_TEXT.encode(), special=True) == tokenizer(HARD_TEXT)["input_ids"]


@pytest.mark.parametrize(
    ("options", "format", "error"),
    [
        ({}, "F32", 0),
        ({"dtype": "bfloat16"}, "BF16", 0.003),
        ({"quantize": "int8"}, "Q8_0", 0.004),
        ({"quantize": "int4"}, "Q4_0", 0.08),
    ],
)
def test_matrices_are_stored_as_asked(options, format, error, tmp_path):
    model = our_model(intermediate_size=80)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(exported(model, tmp_path, **options)).tensors}
    up = tensors["blk.1.ffn_up.weight"]
    assert (up.tensor_type.name, tensors["output_norm.weight"].tensor_type.name) == (format, "F32")
    assert tensors["blk.1.ffn_down.weight"].tensor_type.name == ("F16" if "quantize" in options else format)
    expected = model.model.layers[1].mlp.up_proj.weight.detach()
    np.testing.assert_allclose(gguf.dequantize(up.data, up.tensor_type), expected, atol=error)


def test_the_template_and_stop_tokens_reach_the_file_and_the_modelfile(tmp_path):
    model = our_model()
    model.generation_config = GenerationConfig(eos_token_id=[2], do_sample=True, temperature=0.5)
    path = exported(model, tmp_path)
    fields = gguf.GGUFReader(path).fields
    assert fields["tokenizer.chat_template"].contents() == CHAT_TEMPLATE
    assert [fields[f"tokenizer.ggml.{name}_token_id"].contents() for name in ("eos", "eot")] == [0, 2]
    modelfile = path.with_name("Modelfile").read_text()
    assert modelfile.startswith("FROM ./model.gguf\n")
    assert "{{ .Content }}<|im_end|>\n<|im_start|>assistant\n" in modelfile
    assert 'PARAMETER stop "<|im_end|>"' in modelfile and "PARAMETER temperature 0.5" in modelfile


def parameters(modelfile):
    return dict(line.split(" ", 2)[1:] for line in modelfile.read_text().splitlines() if line.startswith("PARAMETER"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"temperature": "0", "repeat_penalty": "1.0"}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": "0"}),
        ({"do_sample": True}, {"temperature": "1.0", "top_k": "50", "top_p": "1.0", "min_p": "0.0"}),
        (
            {"do_sample": True, "top_k": 0, "min_p": 0.1, "typical_p": 0.9},
            {"top_k": "0", "min_p": "0.1", "typical_p": "0.9"},
        ),
        ({"repetition_penalty": 1.2}, {"repeat_penalty": "1.2", "repeat_last_n": "64"}),
        ({"max_new_tokens": 7, "stop_strings": "Q:"}, {"num_predict": "7", "stop": '"Q:"'}),
    ],
)
def test_nothing_is_left_to_ollamas_defaults(settings, expected, tmp_path):
    source = saved(our_model(), tmp_path / "source", small_tokenizer())
    (source / "generation_config.json").write_text(json.dumps(settings))
    assert (
        expected.items() <= parameters(convert(source, tmp_path / "out", to="gguf").path.with_name("Modelfile")).items()
    )


def test_what_ollama_lacks_is_named(tmp_path):
    source = saved(our_model(), tmp_path / "source", small_tokenizer("{{ messages[-1].content }}"))
    GenerationConfig(num_beams=3).save_pretrained(source)
    notes = " ".join(convert(source, tmp_path / "out", to="gguf").notes)
    assert "num_beams" in notes and "no TEMPLATE" in notes


@pytest.mark.parametrize(("destination", "prefix"), [("out", ""), ("out/small.gguf", "small.")])
def test_the_licence_travels(destination, prefix, tmp_path):
    source = saved(our_model(), tmp_path / "source", small_tokenizer())
    (source / "LICENSE").write_text("The terms")
    convert(source, tmp_path / destination, to="gguf")
    assert (tmp_path / "out" / f"{prefix}LICENSE").read_text() == "The terms"
    assert 'LICENSE """The terms' in (tmp_path / "out" / f"{prefix}Modelfile").read_text()


@pytest.mark.parametrize("words", ["chat gguf/model.gguf", "generate gguf --prompt a", "convert gguf/model.gguf out"])
def test_a_gguf_file_is_called_what_it_is(words, tmp_path, monkeypatch, capsys):
    exported(our_model(), tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 1
    assert "is a GGUF file, which llama.cpp and Ollama run" in capsys.readouterr().err


def test_a_named_file_is_written_beside_others_and_not_over_itself(tmp_path):
    source = saved(our_model(), tmp_path, small_tokenizer())
    convert(source, tmp_path / "my model.gguf", to="gguf")
    assert (tmp_path / "my model.Modelfile").exists() and (tmp_path / "model.safetensors").exists()
    with pytest.raises(FileExistsError):
        convert(source, tmp_path / "my model.gguf", to="gguf")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"norm_position": "post"}, "norm_position"),
        ({"position_embedding_type": "relative"}, "position_embedding_type"),
        (LLAMA_LIKE | {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        (LLAMA_LIKE | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_parameters"),
    ],
)
def test_what_llama_cpp_lacks_is_refused_by_name(fields, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        exported(our_model(**fields), tmp_path)
    assert not (tmp_path / "gguf").exists()


def test_an_unknown_pre_tokenizer_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"does not know this pre-tokenizer.*Whitespace"):
        exported(our_model(), tmp_path, small_tokenizer(pre_tokenizer=pre_tokenizers.Whitespace()))


def test_nan_is_named_before_it_is_quantized(tmp_path):
    model = our_model()
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"ffn_up\.weight holds NaN"):
        exported(model, tmp_path, quantize="int4")
