"""`transformers serve`, which looks a model's class up on the `transformers` module, with our loader put there.

Its chats are read and tokenized as `gpt2b train` does it, so that a token's name in a message stays text.
"""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from fastapi import HTTPException
from transformers import BatchEncoding, PreTrainedTokenizerBase
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import BaseHandler

from modeling_gpt2b import GPT2BForCausalLM
from modeling_gpt2b.data import DataError
from modeling_gpt2b.data.messages import Message, read_list, read_messages, read_tools
from modeling_gpt2b.data.template import ChatTemplate

_SERVERS_DEFAULT_TOKENS = 1024


def _answer(model: GPT2BForCausalLM, **request: Any) -> Any:
    """`generate`, with a request's settings meaning what they do to OpenAI."""
    settings = vars(request["generation_config"]) if "generation_config" in request else request
    asked = {name: settings.get(name) for name in ("temperature", "top_p")}
    if any(value not in (None, getattr(model.generation_config, name)) for name, value in asked.items()):
        settings["do_sample"] = asked["temperature"] != 0
    room = model.config.max_position_embeddings - request["input_ids"].shape[1]
    if model.config.position_scheme.is_limited and settings["max_new_tokens"] >= _SERVERS_DEFAULT_TOKENS:
        settings["max_new_tokens"] = min(settings["max_new_tokens"], max(room, 1))
    return GPT2BForCausalLM.generate(model, **request)


def _load(*args: Any, **kwargs: Any) -> GPT2BForCausalLM:
    # Not a subclass, whose steps would not be replayed.
    model = GPT2BForCausalLM.from_pretrained(*args, **kwargs)
    model.generate = partial(_answer, model)
    return model


@contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise HTTPException(400, str(error)) from None


def _read_request_messages(messages: Any, modality: Any) -> list[Message]:
    """The server's own reader drops reasoning and the text beside a call, and puts spaces between content parts."""
    with _as_bad_request():
        return read_messages(read_list(messages, "messages"))


def _chat_inputs(
    template: ChatTemplate, messages: list[Message], *, tools: Any, return_tensors: str | None, **variables: Any
) -> BatchEncoding:
    """What the server wants of `apply_chat_template`."""
    if not (template.tokenizer.chat_template or variables.get("chat_template")):
        raise HTTPException(400, "This model has no chat template. Send a prompt to /v1/completions instead.")
    for name in ("tokenize", "return_dict"):
        variables.pop(name, None)
    with _as_bad_request():
        ids = template.prompt_ids(messages, read_tools(tools) or None, **variables)
    inputs = {"input_ids": ids, "attention_mask": [1] * len(ids)}
    return BatchEncoding(inputs, tensor_type=return_tensors, prepend_batch_axis=True)


def _load_tokenizer(*args: Any, **kwargs: Any) -> PreTrainedTokenizerBase:
    tokenizer = _stock_load_tokenizer(*args, **kwargs)
    tokenizer.apply_chat_template = partial(_chat_inputs, ChatTemplate(copy.copy(tokenizer)))
    return tokenizer


def _replace(owner: type, name: str, replacement: Any) -> Any:
    """Returns what was there. The server has no public hooks, so one that has gone must stop it from starting."""
    if name not in vars(owner):
        raise ImportError(f"This release of Transformers has no {owner.__name__}.{name}. Serve with 5.17 to 5.27.")
    replaced = getattr(owner, name)
    setattr(owner, name, replacement)
    return replaced


model_manager.transformers.GPT2BForCausalLM = SimpleNamespace(from_pretrained=_load)
_replace(BaseHandler, "get_processor_inputs_from_messages", staticmethod(_read_request_messages))
if hasattr(model_manager, "ModelLoader"):
    _stock_load_tokenizer = _replace(model_manager.ModelLoader, "load_processor", _load_tokenizer)
else:  # Transformers 5.17
    _stock_load_tokenizer = _replace(model_manager.ModelManager, "_load_processor", _load_tokenizer)

if __name__ == "__main__":
    try:
        Serve(**globals()["options"])
    finally:
        gc.unfreeze()  # Ctrl-C skips the server's own, and Triton then reports leaks
