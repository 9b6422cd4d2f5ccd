"""Exports in a real Ollama, started here on a port of its own. Skipped unless `ollama` is on the PATH."""

import json
import os
import shutil
import socket
import subprocess
import time
from http.client import HTTPConnection
from importlib.resources import files

import pytest
from checkpoints import CHAT_TEMPLATE, LLAMA_LIKE, our_model, saved, small_tokenizer

from modeling_gpt2b.conversion import convert

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama")]
AWKWARD = CHAT_TEMPLATE.replace("<|im_end|>", '{{ \'{{ """ \\u200d\\t{\' }}')
CONVERSATIONS = [
    ("user",),
    ("system", "user"),
    ("user", "assistant"),
    ("system", "user", "assistant", "user", "assistant", "user", "assistant"),
    ("user", "assistant", "user", "assistant", "user", "assistant", "user"),
]


class Ollama:
    def __init__(self, port, environment):
        self.port, self.environment = port, environment

    def post(self, path, **request):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request("POST", path, json.dumps({"model": "exported", "stream": False} | request))
        return json.load(connection.getresponse())

    def create(self, model, tokenizer, folder):
        path = convert(saved(model, folder / "source", tokenizer), folder / "gguf", to="gguf").path
        command = ["ollama", "create", "exported", "-f", path.with_name("Modelfile")]
        subprocess.run(command, env=self.environment, check=True, capture_output=True)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path_factory.mktemp("ollama"))}
    environment |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=environment, stderr=subprocess.DEVNULL) as server:
        while (
            server.poll() is None
            and subprocess.run(["ollama", "list"], env=environment, capture_output=True).returncode
        ):
            time.sleep(0.2)
        yield Ollama(port, environment)
        server.terminate()


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, AWKWARD, "llama3", "qwen2_5", "qwen3", "phi3", "deepseekv3"])
def test_ollama_renders_what_transformers_renders(template, ollama, tmp_path):
    if "{" not in template:
        template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    tokenizer = small_tokenizer(template)
    tokenizer.bos_token = "<|im_start|>"
    ollama.create(our_model(**LLAMA_LIKE, max_position_embeddings=1024), tokenizer, tmp_path)
    for roles in CONVERSATIONS:
        messages = [{"role": role, "content": f"Text {number}."} for number, role in enumerate(roles)]
        is_prefill = roles[-1] == "assistant"
        expected = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not is_prefill, continue_final_message=is_prefill
        )
        answer = ollama.post("/api/chat", messages=messages, _debug_render_only=True)
        assert answer["_debug_info"]["rendered_template"] == expected


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_a_greedy_model_stays_greedy(penalty, ollama, tmp_path):
    model, tokenizer = our_model(**LLAMA_LIKE), small_tokenizer()
    model.generation_config.update(max_new_tokens=12, repetition_penalty=penalty)
    ollama.create(model, tokenizer, tmp_path)
    replies = {ollama.post("/api/generate", prompt="The dog", options={"seed": seed})["response"] for seed in range(4)}
    assert len(replies) == 1
