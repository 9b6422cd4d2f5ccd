"""Small stock models, GPT-2B models and tokenizers for the tests of conversion, the Hub and the command line."""

import functools
import json

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM

VOCABULARY = 320
IDS = torch.randint(3, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = "The quick brown fox's 12345 friends don't jump over the lazy dog.\n\n  Then they rest, and the dog runs. "
_SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCABULARY}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_LLAMA = {"intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 64}
_STOCK = {
    "gpt2": {"n_positions": 64},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": None},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 32},
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "gpt_neox": {"intermediate_size": 96, "max_position_embeddings": 64},
    "mpt": {"max_seq_len": 64},
    "opt": {"ffn_dim": 96, "max_position_embeddings": 64},
}
LLAMA_LIKE = {
    "position_embedding_type": "rope",
    "norm_type": "rmsnorm",
    "gated_mlp": True,
    "hidden_act": "silu",
    **dict.fromkeys(["attention_bias", "attention_output_bias", "mlp_bias", "norm_bias"], False),
}


def _scrambled(model):
    """Biases of zero and norm weights of one would hide a mix-up, and small weights would hide attention."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_norm_weight = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.15 + is_norm_weight)
    return model.eval()


def stock_model(family, **fields):
    config = AutoConfig.for_model(family, **_SHAPE | _TOKENS | _STOCK[family] | fields)
    return _scrambled(AutoModelForCausalLM.from_config(config))


def untrained_model(model_class=GPT2BForCausalLM, **fields):
    return model_class(GPT2BConfig(**_SHAPE | _TOKENS | {"max_position_embeddings": 64} | fields)).eval()


def our_model(model_class=GPT2BForCausalLM, **fields):
    return _scrambled(untrained_model(model_class, **fields))


@functools.cache
def _byte_level_bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer.to_str()


def small_tokenizer(chat_template=None, **parts):
    """A byte-level BPE tokenizer. `parts` replace its `normalizer` or `pre_tokenizer`."""
    backend = Tokenizer.from_str(_byte_level_bpe())
    for name, part in parts.items():
        setattr(backend, name, part)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=chat_template)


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


def saved(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def loaded(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@torch.no_grad()
def assert_same_logits(first, second, tolerance=1e-4):
    torch.testing.assert_close(first(IDS).logits + 0, second(IDS).logits + 0, atol=tolerance, rtol=0)


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    assert [
        name for name in first if first[name].dtype != second[name].dtype or not first[name].equal(second[name])
    ] == []
