"""PyTorch's and Python's own tools on the model."""

import copy
import io
import pickle

import pytest
import torch
from checkpoints import loaded, saved
from helpers import VARIANTS, assert_close, gradients, padded, random_ids, tiny_model

from modeling_gpt2b import GPT2BQuantizationConfig

ROWS = [random_ids(1, length, seed=length)[0] for length in (9, 4, 7)]


@pytest.mark.parametrize("name", VARIANTS)
def test_an_exported_program_takes_other_shapes_and_padding(name):
    model, file = tiny_model(**VARIANTS[name]), io.BytesIO()
    example = padded([row[:4] for row in ROWS[:2]], "left")
    free = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=256)}
    options = {"use_cache": False}
    shapes = dict.fromkeys(example, free) | dict.fromkeys(options)
    torch.export.save(torch.export.export(model, (), example | options, dynamic_shapes=shapes), file)
    program = torch.export.load(file).module()
    for side in ("left", "right"):
        batch = padded(ROWS, side)
        real = batch["attention_mask"].bool()
        assert_close(program(**batch, **options).logits[real], model(**batch).logits[real])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["default", "sliding", "alibi", "mixtral"])
def test_a_compiled_model_trains_and_generates_alike(name, backend):
    torch.compiler.reset()
    model, batch = tiny_model(**VARIANTS[name]), padded(ROWS, "left")
    text, expected = (
        model.generate(**batch, max_new_tokens=6),
        gradients(model.train(), **batch, labels=batch["input_ids"]),
    )
    model.forward = torch.compile(model.forward, backend=backend)
    assert_close(gradients(model, **batch, labels=batch["input_ids"]), expected)
    assert torch.equal(model.eval().generate(**batch, max_new_tokens=6), text)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save]
)
@pytest.mark.parametrize("name", [*VARIANTS, "int8", "int4", "fp8"])
@torch.no_grad()
def test_a_copy_of_a_used_model_is_whole_and_independent(name, duplicate, tmp_path):
    model, batch = tiny_model(**VARIANTS.get(name, {})), padded(ROWS, "left") | {"max_new_tokens": 24}
    if name not in VARIANTS:
        model = loaded(saved(model, tmp_path), quantization_config=GPT2BQuantizationConfig(name))
    expected = model.generate(**batch)
    twin = duplicate(model)
    for weight in model.state_dict().values():
        weight.copy_(torch.zeros_like(weight))
    assert torch.equal(twin.generate(**batch), expected)
    assert len(list(twin.parameters())) == len(list(model.parameters()))  # so tied weights are still one


def test_a_copy_of_a_cache_continues_apart_from_it():
    model, prompt = tiny_model(), ROWS[0][None]
    expected = model.generate(prompt, max_new_tokens=24)
    start = model.generate(prompt, max_new_tokens=12, return_dict_in_generate=True)
    cache = start[-1]
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        assert torch.equal(model.generate(start.sequences, past_key_values=each, max_new_tokens=12), expected)
