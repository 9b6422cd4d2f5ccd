"""Real weights from the Hub, against the stock models and the real llama.cpp."""

import pytest
import torch
from checkpoints import assert_same_tensors, loaded, saved, stored
from transformers import AutoTokenizer

from modeling_gpt2b.conversion import convert
from modeling_gpt2b.text import Conversation, generate_text

pytestmark = pytest.mark.slow
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The history of the printing press begins"
TEXT = PROMPT + ", it's said, in 1440:\n\n\tnaïve  readers DON'T pay $3.50 (日本語) 🙂  42"
TURNS = ("What is the capital of France? Answer in one sentence.", "And of Italy?")


def greedy(model, inputs, length):
    return model.generate(**inputs, max_new_tokens=length, do_sample=False)[0, inputs["input_ids"].shape[1] :]


def in_llama_cpp(name, folder, **options):
    llama_cpp = pytest.importorskip("llama_cpp")
    convert(name, folder / "ours", verify=False)
    path = convert(folder / "ours", folder / "gguf", to="gguf", **options).path
    return llama_cpp.Llama(str(path), n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False)


@pytest.mark.parametrize("name", [GPT2, "distilbert/distilgpt2"])
def test_gpt2_matches_stock_and_exports_bit_for_bit(name, tmp_path):
    convert(name, tmp_path / "ours")
    stock, ours = loaded(name), loaded(tmp_path / "ours")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert tokenizer(TEXT) == AutoTokenizer.from_pretrained(name)(TEXT)
    expected = tokenizer.decode(greedy(stock, tokenizer(PROMPT, return_tensors="pt"), 30))
    assert generate_text(ours, tokenizer, PROMPT, 30) == expected

    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    outputs = [model(ids, labels=ids) for model in (ours, stock)]
    torch.testing.assert_close(*(output.logits.log_softmax(-1) for output in outputs), atol=1e-3, rtol=0)

    convert(tmp_path / "ours", tmp_path / "back", to="gpt2", verify=False)
    assert_same_tensors(stored(tmp_path / "back"), stored(saved(stock, tmp_path / "stock")))

    # Gradients have the weights' layout, so exporting them lines them up with the stock model's.
    for output in outputs:
        output.loss.backward()
    for parameter in ours.parameters():
        parameter.data = parameter.grad
    convert(saved(ours, tmp_path / "ours"), tmp_path / "back", to="gpt2", verify=False, overwrite=True)
    for tensor_name, gradient in stored(tmp_path / "back").items():
        reference = stock.get_parameter(tensor_name).grad
        assert (gradient - reference).norm() < 1e-3 * reference.norm(), tensor_name


@pytest.fixture(scope="module")
def stock_replies():
    stock, tokenizer, messages = loaded(SMOLLM2, dtype=torch.float32), AutoTokenizer.from_pretrained(SMOLLM2), []
    for text in TURNS:
        messages.append({"role": "user", "content": text})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        reply = tokenizer.decode(greedy(stock, inputs, 40), skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
    return [message["content"] for message in messages[1::2]]


def test_smollm2_chats_as_the_stock_model_does(stock_replies, tmp_path):
    convert(SMOLLM2, tmp_path)
    conversation = Conversation(loaded(tmp_path, dtype=torch.float32), AutoTokenizer.from_pretrained(tmp_path))
    assert [conversation.reply(text, 40) for text in TURNS] == stock_replies


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_llama_cpp_tokenizes_and_continues_as_the_stock_model_does(name, tmp_path):
    runner, tokenizer = in_llama_cpp(name, tmp_path, dtype="float32"), AutoTokenizer.from_pretrained(name)
    assert runner.tokenize(TEXT.encode()) == tokenizer(TEXT)["input_ids"]
    inputs = tokenizer(PROMPT, return_tensors="pt")
    expected = tokenizer.decode(greedy(loaded(name, dtype=torch.float32), inputs, 24))
    completion = runner(inputs["input_ids"][0].tolist(), max_tokens=24, temperature=0, repeat_penalty=1.0)
    assert completion["choices"][0]["text"] == expected


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_chat_in_llama_cpp_stops_by_itself(quantize, stock_replies, tmp_path):
    runner, messages = in_llama_cpp(SMOLLM2, tmp_path, quantize=quantize), []
    for text, expected in zip(TURNS, stock_replies, strict=True):
        messages.append({"role": "user", "content": text})
        choice = runner.create_chat_completion(messages, max_tokens=200, temperature=0)["choices"][0]
        assert choice["finish_reason"] == "stop"
        assert quantize or choice["message"]["content"] == expected
        messages.append(choice["message"])
    assert "Paris" in messages[1]["content"]
