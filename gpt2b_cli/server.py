"""`transformers serve`, which looks a model's class up on the `transformers` module, with our loader put there."""

import gc
from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from modeling_gpt2b import GPT2BForCausalLM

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


model_manager.transformers.GPT2BForCausalLM = SimpleNamespace(from_pretrained=_load)

if __name__ == "__main__":
    try:
        Serve(**globals()["options"])
    finally:
        gc.unfreeze()  # Ctrl-C skips the server's own, and Triton then reports leaks
