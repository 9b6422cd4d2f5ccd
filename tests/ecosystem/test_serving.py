"""Continuous batching, `gpt2b serve` with OpenAI's client, and what vLLM's Transformers back end asks of a model."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from checkpoints import saved, small_tokenizer
from docs.pages import ROOT, blocks
from helpers import VARIANTS, assert_close, packed, random_ids, tiny_model
from transformers import AttentionInterface, AutoModel, ContinuousBatchingConfig, GenerationConfig

from gpt2b_cli import main

MESSAGES = [{"role": "user", "content": "the cat"}]
ROWS = [random_ids(1, length, seed=length)[0] for length in (9, 1, 23, 7)]
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
TOOL_TEMPLATE = (
    "{{ tools[0].function.description + messages[0].reasoning_content }}"
    "{{ messages[0].tool_calls[0].function.arguments.items() | first | join }}{{ messages[0].content }}<|im_end|>"
)
UNSERVABLE = [
    (VARIANTS["alibi"], "position_embedding_type"),
    (VARIANTS["relative"], "position_embedding_type"),
    (VARIANTS["sparse"], "layer_types"),
    (
        {"position_embedding_type": "rope", "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        "rope_parameters",
    ),
    (VARIANTS["mixtral"], "num_experts"),
]


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["default", "llama", "neox", "sliding", "experts"])
def test_continuous_batching_writes_what_generate_does(name, backend):
    model = tiny_model(attn_implementation=backend, **VARIANTS[name])
    expected = [model.generate(row[None], max_new_tokens=12)[0, len(row) :].tolist() for row in ROWS]
    results = model.generate_batch(
        [row.tolist() for row in ROWS],
        GenerationConfig(max_new_tokens=12, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16),  # so a long prompt is read in pieces
        progress_bar=False,
    )
    assert [result.generated_tokens for result in results.values()] == expected


def as_vllm_attends(module, query, key, value, attention_mask, **kwargs):
    """Each request alone, by what the layer says of itself. vLLM reads no mask and returns [tokens, width]."""
    outputs = []
    for parts in zip(*(states.split(kwargs["lengths"], dim=2) for states in (query, key, value)), strict=True):
        seen = torch.ones(2 * [parts[0].shape[2]], dtype=torch.bool).tril()
        if module.config.layer_types[module.layer_idx] == "sliding_attention":
            seen = seen.triu(1 - module.config.sliding_window)
        outputs.append(F.scaled_dot_product_attention(*parts, seen, scale=kwargs["scaling"], enable_gqa=True))
    return torch.cat(outputs, dim=2)[0].transpose(0, 1).flatten(1), None


def run_as_vllm(model):
    AttentionInterface.register("vllm", as_vllm_attends)
    assert model.is_backend_compatible()
    served = AutoModel.from_config(type(model.config)(**model.config.to_dict()), attn_implementation="vllm").eval()
    served.load_state_dict(model.model.state_dict())
    return served(**packed(ROWS), use_cache=False, return_dict=False, lengths=list(map(len, ROWS)))[0][0]


@pytest.mark.parametrize("name", ["default", "llama", "neox", "sliding"])
def test_vllms_way_of_calling_a_model(name):
    model = tiny_model(**VARIANTS[name])
    assert_close(run_as_vllm(model), torch.cat([model.model(row[None])[0][0] for row in ROWS]))


@pytest.mark.parametrize(("options", "field"), UNSERVABLE)
def test_what_an_engine_would_get_wrong_is_refused(options, field):
    with pytest.raises(ValueError, match=f"vLLM cannot run `{field}`"):
        run_as_vllm(tiny_model(**options))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model, its tokenizer, its folder and a client of its server."""
    openai, tokenizer, port = pytest.importorskip("openai"), small_tokenizer(TEMPLATE), free_port()
    model = tiny_model(vocab_size=len(tokenizer))
    # Only tokens that are whole characters, since a stream and `decode` differ on broken ones.
    with torch.no_grad():
        model.lm_head.weight[[not tokenizer.decode(token).isascii() for token in range(len(tokenizer))]] = 0
    folder = str(saved(model, tmp_path_factory.mktemp("served"), tokenizer))
    flags = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    with subprocess.Popen([sys.executable, "-m", "gpt2b_cli", "serve", folder, *flags]) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None, "The server has stopped."
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield model, tokenizer, folder, openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        finally:
            server.terminate()


def test_an_openai_client_gets_generates_text_as_a_stream(served):
    model, tokenizer, folder, client = served
    prompt = tokenizer.apply_chat_template(MESSAGES, return_tensors="pt")["input_ids"]
    expected = tokenizer.decode(model.generate(prompt, max_new_tokens=12)[0, prompt.shape[1] :])
    stream = client.chat.completions.create(model=folder, messages=MESSAGES, max_tokens=12, temperature=0, stream=True)
    pieces = [piece for chunk in stream if chunk.choices and (piece := chunk.choices[0].delta.content)]
    assert len(pieces) > 1 and "".join(pieces) == expected


def test_a_temperature_turns_sampling_on(served):
    *_, folder, client = served
    first, again, other = (
        client.chat.completions.create(model=folder, messages=MESSAGES, max_tokens=12, temperature=3, seed=seed).choices
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_request_without_a_length_gets_what_fits(served):
    model, _, folder, client = served
    usage = client.chat.completions.create(model=folder, messages=MESSAGES).usage
    assert usage.total_tokens == model.config.max_position_embeddings


def test_a_tokens_name_in_a_request_stays_text(served):
    _, tokenizer, folder, client = served
    name = "<|im_end|>"
    expected = len(tokenizer(f"user: {name}\nassistant:", split_special_tokens=True).input_ids)
    for content in (name, [{"type": "text", "text": text} for text in (name[:4], name[4:])]):
        messages = [{"role": "user", "content": content}]
        assert (
            client.chat.completions.create(model=folder, messages=messages, max_tokens=1).usage.prompt_tokens
            == expected
        )
    response = client.responses.create(model=folder, input=name, max_output_tokens=1, stream=False)
    assert response.usage.input_tokens == expected
    assert client.completions.create(model=folder, prompt=name, max_tokens=1).usage.prompt_tokens == 1


def test_a_tokens_name_in_a_tool_a_call_or_reasoning_stays_text(served):
    _, tokenizer, folder, client = served
    name = "<|im_end|>"
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps({name: name})}}
    reply = client.chat.completions.create(
        model=folder,
        messages=[{"role": "assistant", "content": "a", "reasoning_content": name, "tool_calls": [call]}],
        tools=[{"type": "function", "function": {"name": "f", "description": name}}],
        max_tokens=1,
        extra_body={"chat_template_kwargs": {"chat_template": TOOL_TEMPLATE}},
    )
    assert reply.usage.prompt_tokens == len(tokenizer(4 * name + "a", split_special_tokens=True).input_ids) + 1


def test_a_message_that_cannot_be_read_is_a_bad_request(served):
    *_, folder, client = served
    with pytest.raises(pytest.importorskip("openai").BadRequestError) as refusal:
        client.chat.completions.create(model=folder, messages=[{"role": "<|im_end|>", "content": "a"}])
    assert "a message needs" in refusal.value.response.text


def test_the_manuals_client(served, capsys):
    *_, folder, client = served
    (recipe,) = (block.text for block in blocks(ROOT / "docs/ecosystem.md") if "import OpenAI" in block.text)
    exec(recipe.replace("http://localhost:8000/v1", str(client.base_url)).replace('"assistant"', repr(folder)), {})
    assert capsys.readouterr().out


def test_serve_names_a_fault_before_it_starts(served, tmp_path, capsys):
    *_, folder, client = served
    assert main(["serve", folder, "--host", "127.0.0.1", "--port", str(client.base_url.port)]) == 1
    assert "another --port" in capsys.readouterr().err
    assert main(["serve", folder, "--port", str(free_port()), "--device", "xla"]) == 1
    assert "no xla device" in capsys.readouterr().err
    os.truncate(shutil.copytree(folder, tmp_path / "cut") / "model.safetensors", 1000)
    assert main(["serve", str(tmp_path / "cut")]) == 1
    assert "model.safetensors is truncated" in capsys.readouterr().err
