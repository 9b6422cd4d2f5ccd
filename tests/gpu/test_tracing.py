"""Checks that need no GPU: whole graphs, how often they are compiled, and fake CUDA tensors."""

import pytest
import torch
from helpers import VARIANTS, assert_close, gradients, packed, padded, random_ids, tiny_config, tiny_model
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from transformers import StaticCache

from modeling_gpt2b import GPT2BForCausalLM

ROWS = [random_ids(1, length, seed=length)[0] for length in (9, 4, 7)]


@pytest.fixture
def counter():
    torch._dynamo.reset()
    return CompileCounterWithBackend("eager")


@pytest.mark.parametrize("name", ["default", "sliding", "relative", "mixtral"])
def test_a_training_step_is_one_graph_for_any_packing(name, counter):
    model = tiny_model(**VARIANTS[name]).train()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for rows in (ROWS, ROWS[::-1]):
        batch = packed(rows) | {"labels": torch.cat(rows)[None]}
        assert_close(list(gradients(compiled, **batch).values()), list(gradients(model, **batch).values()))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["default", "llama", "alibi", "sparse"])
@torch.no_grad()
def test_a_decoding_step_is_one_graph_for_any_prompt_length(name, counter):
    model = tiny_model(**VARIANTS[name])
    compiled, cache = torch.compile(model, backend=counter, fullgraph=True), StaticCache(model.config, max_cache_len=16)
    for rows in (ROWS[:2], ROWS[1:]):
        ids, mask = padded(rows, "left").values()
        expected, whole = model(ids, mask).logits, torch.nn.functional.pad(mask, (0, 16 - mask.shape[1]), value=1)
        cache.reset()
        model(ids[:, :-3], whole, past_key_values=cache)
        for step in (-3, -2, -1):
            assert_close(
                compiled(
                    ids[:, step, None].clone(memory_format=torch.contiguous_format), whole, past_key_values=cache
                ).logits[:, 0],
                expected[:, step],
            )
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["default", "alibi", "relative", "sparse", "mixtral"])
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_no_tensor_is_made_on_the_wrong_device(name, backend):
    """Fake tensors refuse to mix devices, as real ones do. A build of PyTorch without CUDA cannot index them."""
    device = "cuda" if torch.backends.cuda.is_built() else "meta"
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        with torch.device(device):
            model = GPT2BForCausalLM(tiny_config(attn_implementation=backend, **VARIANTS[name]))
            ids = torch.ones(2, 9, dtype=torch.long)
        loss = model(ids, ids, ids, labels=ids).loss
        cached = model.eval()(ids, ids)
    assert loss.device.type == cached.logits.device.type == device
