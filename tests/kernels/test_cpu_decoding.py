"""Replayed and speculative decoding on the CPU against plain forward passes, which use no kernel."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import VARIANTS, assert_close, cache_of, padded, random_ids, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import GenerationMixin

from modeling_gpt2b import cpu_decoding, speculation
from modeling_gpt2b.cpu_attention import attend, rotate
from modeling_gpt2b.cpu_graph import Graph
from modeling_gpt2b.positions import Rotation
from modeling_gpt2b.versions import cache_field

FULL = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None, "pad_token_id": 0}


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each pass over the weights, by model."""
    seen, run = {}, cpu_decoding.ReplayedSteps.run

    def counted(self, tokens):
        seen.setdefault(self.model, []).append(tokens.shape[1])
        return run(self, tokens)

    monkeypatch.setattr(cpu_decoding.ReplayedSteps, "run", counted)
    return seen


def assert_logits_are_right(model, output, mask=None):
    count = len(output.logits)
    mask = None if mask is None else torch.nn.functional.pad(mask, (0, count), value=1)
    eager = copy.deepcopy(model).double()
    eager.set_attn_implementation("eager")
    expected = eager(output.sequences, attention_mask=mask).logits[:, -count - 1 : -1]
    assert_close(torch.stack(output.logits, 1), expected.float())


@given(st.integers(1, 5), st.integers(5, 600), st.sampled_from([6, 64]), st.booleans(), st.booleans())
def test_attention_equals_the_formula(queries, keys, width, masked, narrow):
    torch.manual_seed(keys)
    dtype = torch.bfloat16 if narrow else torch.float32
    query = torch.randn(2, queries, 4, width).to(dtype).transpose(1, 2)
    key, value = (3 * torch.randn(2, 2, 2, keys + 3, width)).to(dtype)[:, :, :, :keys]
    added = torch.full((queries, keys), torch.finfo().min).triu(keys - queries + 1)
    if masked:
        added = torch.randn(2, 4, queries, keys)
        added[0, :, :, : keys * 2 // 3] = added[1, :, :, keys // 2 :] = torch.finfo().min
    key_copies, value_copies = (part.double().repeat_interleave(2, dim=1) for part in (key, value))
    expected = (query.double() @ key_copies.mT * 0.3 + added).softmax(-1) @ value_copies
    actual = attend(query, key, value, added if masked else None, 0.3)
    assert_close(actual.double(), expected.transpose(1, 2), 1e-2 if narrow else 1e-4)


@pytest.mark.parametrize("half", [3, 20])
def test_rotation_equals_its_reference(half):
    heads, angles = torch.randn(2, 5, 3, 40).transpose(1, 2), torch.randn(2, 1, 5, half)
    rotation = Rotation(angles.cos(), angles.sin())
    assert_close(rotate(heads, rotation), rotation.apply(heads), 1e-6)


def test_a_graph_repeats_torch_operations_and_refuses_a_branch():
    x, count = torch.ones(2, 3), torch.zeros(())
    graph = Graph(lambda: (x.T.reshape(-1) * count.add_(1)).view(3, 2))
    x.copy_(torch.arange(6).view(2, 3))
    assert torch.equal(graph.replay(), 2 * x.T)
    with pytest.raises(RuntimeError, match="reads a tensor's value"):
        Graph(lambda: x * x.sum().item())


@pytest.mark.parametrize("variant", VARIANTS)
def test_replayed_steps_give_the_right_logits_and_cache(variant, passes):
    model = tiny_model(**VARIANTS[variant])
    batch = padded([random_ids(1, 9)[0], random_ids(1, 4, seed=1)[0]], "left")
    output = model.generate(**batch, max_new_tokens=80, do_sample=True, **FULL)  # the cache has to grow once
    assert passes[model] == [1] * 79
    assert_logits_are_right(model, output, batch["attention_mask"])
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 80), value=1)
    more = model.generate(
        output.sequences, attention_mask=mask, max_new_tokens=6, **cache_field(cache_of(output)), **FULL
    )
    assert_logits_are_right(model, more, mask)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("do_sample", [False, True])
def test_speculation_gives_the_stock_loops_tokens(variant, do_sample, passes):
    model, draft, prompt = (
        tiny_model(**VARIANTS[variant]),
        tiny_model(**VARIANTS[variant]),
        random_ids(1, 4).repeat(1, 3),
    )
    options = {"max_new_tokens": 90, "do_sample": do_sample, "top_k": 2 if do_sample else None, **FULL}
    torch.manual_seed(0)
    expected = model.generate(prompt, custom_generate=GenerationMixin._sample, **options)
    assert not passes
    for speculate in (True, draft):
        torch.manual_seed(0)
        output = model.generate(prompt, speculate=speculate, **options)
        assert torch.equal(output.sequences, expected.sequences)
        assert_close(output.logits, expected.logits)
        for ours, stock in zip(cache_of(output).layers, cache_of(expected).layers, strict=True):
            assert_close((ours.keys, ours.values), (stock.keys, stock.values))
        count = len(passes.pop(model))
    assert count < (89 if do_sample else 30)


def test_speculation_changes_no_bit_in_bfloat16():
    model, prompt = tiny_model(**VARIANTS["llama"]).bfloat16(), random_ids(1, 5)
    on, off = (model.generate(prompt, max_new_tokens=40, speculate=draft, **FULL) for draft in (model, False))
    assert torch.equal(torch.stack(on.logits), torch.stack(off.logits))


def test_an_activation_that_the_kernels_lack_is_replayed_too():
    model = tiny_model(hidden_act="relu2", gated_mlp=True)
    assert_logits_are_right(model, model.generate(random_ids(2, 5), max_new_tokens=9, **FULL))


def test_a_stop_inside_a_guess_leaves_no_guess_in_the_cache(passes):
    model, prompt = tiny_model(), random_ids(1, 5)
    output = model.generate(
        prompt,
        max_new_tokens=40,
        speculate=tiny_model(),
        stopping_criteria=[lambda ids, _: torch.tensor([ids.shape[1] == 11])],
        **FULL,
    )
    assert passes[model] == [4, 4]
    assert cache_of(output).get_seq_length() == 10


def test_repeated_text_takes_fewer_passes_unless_switched_off(passes):
    model, prompt = tiny_model(), random_ids(1, 6).repeat(1, 2)

    def repeat(ids, scores):
        return scores.scatter(1, ids[:, -6:-5], 1e9)

    for speculate, most in ((True, 17), (False, 59)):
        output = model.generate(prompt, max_new_tokens=60, logits_processor=[repeat], speculate=speculate, **FULL)
        assert_logits_are_right(model, output)
        assert most - 2 <= len(passes.pop(model)) <= most
    with pytest.raises(ValueError, match="same vocabulary"):
        model.generate(prompt, max_new_tokens=8, speculate=tiny_model(vocab_size=50))


def test_guessing_backs_off_where_it_misses():
    drafter, text, tries = speculation.ContextDrafter(), [], 0
    for token in range(10, 310):
        text += [1, 2, 3, 4]
        if drafter.guess(text):
            tries += 1
            drafter.learn(0)
        text.append(token)
    assert tries == 3


def test_adapters_are_replayed_and_hooks_are_called(passes):
    model = get_peft_model(
        tiny_model(), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_dropout=0.1)
    ).eval()
    with torch.inference_mode():
        output = model.generate(random_ids(2, 5), max_new_tokens=9, **FULL)
    assert passes.pop(model.get_base_model()) == [1] * 8
    assert_close(torch.stack(output.logits, 1), model(output.sequences.clone()).logits[:, 4:-1])
    plain, calls = tiny_model(), []
    plain.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    plain.generate(random_ids(2, 5), max_new_tokens=9, **FULL)
    assert len(calls) == 9


def test_threads_generate_at_once():
    model = tiny_model(**VARIANTS["llama"])

    def generate(seed):
        return model.generate(random_ids(1 + seed % 2, 5, seed), max_new_tokens=30, **FULL).sequences.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, range(8))) == list(map(generate, range(8)))
