"""Whatever is done to the model between two tokens gives the logits of Transformers' own loop."""

from unittest.mock import Mock

import pytest
import torch
from helpers import DEVICE, VARIANTS, assert_close, padded, random_ids, tiny_model
from transformers import GenerationMixin

from modeling_gpt2b import GPT2BForCausalLM, cpu_decoding, gpu_decoding

ROWS = [torch.tensor([3, 4, 5] * 3), random_ids(1, 4)[0]]


def patch_class(model, undo):
    kind = type(model.model.layers[0].mlp)
    undo.setattr(kind, "forward", lambda *args, plain=kind.forward, **kwargs: -plain(*args, **kwargs))


def replace_data(model, undo):
    for weight in model.parameters():
        weight.data = weight.data * 1.1


def lora_layer(model):
    return model.model.layers[1].self_attn.v_proj


CHANGES = {
    "hook": lambda model, undo: model.model.layers[1].register_forward_hook(lambda module, inputs, output: -output),
    "module": lambda model, undo: setattr(model.model, "norm", torch.nn.Identity()),
    "attribute": lambda model, undo: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "class": patch_class,
    "parameter": lambda model, undo: setattr(model.lm_head, "weight", torch.nn.Parameter(-model.lm_head.weight)),
    "data": replace_data,
    "in place": lambda model, undo: model.model.norm.weight.neg_(),
    "shared memory": lambda model, undo: model.share_memory(),
    "adapter off": lambda model, undo: lora_layer(model).enable_adapters(False),
    "adapter merged": lambda model, undo: lora_layer(model).merge(),
    "adapter scaled": lambda model, undo: lora_layer(model).set_scale("default", 3),
}


def logits_with(change, rows, moment, by_streamer, keeps_cache):
    model = tiny_model(**VARIANTS["llama" if keeps_cache else "sliding"]).to(DEVICE)
    if change.startswith("adapter"):
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model).eval()
    seen = []

    def process(ids, scores):
        seen.append(scores.clone())
        if len(seen) == moment and not by_streamer:
            CHANGES[change](model, undo)
        return scores.index_fill(1, ROWS[0][[len(seen) % 3]].to(DEVICE), 1e3)  # so that speculation's drafts are right

    streamer = Mock(put=lambda _: len(seen) == moment and by_streamer and CHANGES[change](model, undo))
    batch = {name: value.to(DEVICE) for name, value in padded(rows, "left").items()}
    options = {"streamer": streamer, "logits_processor": [process], "return_dict_in_generate": keeps_cache}
    with pytest.MonkeyPatch.context() as undo:
        model.generate(**batch, max_new_tokens=12, pad_token_id=0, **options)
    return torch.stack(seen)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("route", ["replay", "graph"] if DEVICE == "cpu" else ["graph"])
def test_a_change_counts_from_the_next_token(change, route, monkeypatch, request):
    index = list(CHANGES).index(change)
    case = (change, ROWS[: 1 + index % 2], 2 + index % 7, index // 2 % 2, index % 3 == 0)
    steps = cpu_decoding.ReplayedSteps if route == "replay" else gpu_decoding.GraphedSteps
    monkeypatch.setattr(steps, "hand_over", lambda self, plain=steps.hand_over: calls.append(1) or plain(self))
    calls = []
    if route == "graph":
        request.getfixturevalue("captures")
    actual = logits_with(*case)
    monkeypatch.setattr(GPT2BForCausalLM, "_sample", GenerationMixin._sample)
    assert_close(actual, logits_with(*case))
    assert len(calls) == (change != "shared memory" or DEVICE == "cpu")


def test_a_class_that_was_patched_beforehand_is_called_for_every_token(monkeypatch):
    model, calls = tiny_model().to(DEVICE), []
    kind = type(model.model.layers[0].mlp)
    monkeypatch.setattr(kind, "forward", lambda *args, plain=kind.forward, **kw: calls.append(1) or plain(*args, **kw))
    model.generate(ROWS[1][None].to(DEVICE), max_new_tokens=10)
    assert len(calls) == 10 * len(model.model.layers)
