"""GGUF files, read back by the gguf library and, where llama-cpp-python is installed, run by llama.cpp."""

import json

import numpy as np
import pytest
import torch
from checkpoints import CHAT_TEMPLATE, IDS, LLAMA_LIKE, TEXT, our_model, saved, small_tokenizer, stock_model
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import GenerationConfig, LlamaTokenizer, Qwen2Tokenizer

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


def sentencepiece_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=320, special_tokens=special, show_progress=False)
    )
    model = json.loads(backend.to_str())["model"]
    return LlamaTokenizer(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]], add_bos_token=True)


def qwen_tokenizer():
    model = json.loads(small_tokenizer().backend_tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    return Qwen2Tokenizer(vocab=model["vocab"], merges=merges, extra_special_tokens=["<|im_end|>"])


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
