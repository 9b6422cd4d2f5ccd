"""The arguments of `forward`, good and bad."""

import copy

import pytest
import torch
from helpers import SPARSE, VARIANTS, VOCAB, assert_close, cache_of, packed, random_ids, tiny_model
from transformers import AttentionInterface, DynamicCache, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from modeling_gpt2b import GPT2BModel
from modeling_gpt2b.versions import CACHE_NAME

IDS = random_ids(2, 8)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": torch.tensor([[1, VOCAB]])}, "Token id 97 .* 97 tokens"),
        ({"input_ids": torch.tensor([[-3]])}, "Token id -3 .* 97 tokens"),
        ({"input_ids": IDS, "labels": IDS * 0 + 200}, "Label 200 .* 97 tokens"),
        ({"input_ids": IDS, "labels": IDS[:, 1:]}, r"`labels` has shape \(2, 7\)"),
        ({"input_ids": random_ids(1, 257)}, "257 positions.* 256"),
        ({"input_ids": IDS, "position_ids": torch.arange(-1, 7)[None]}, "`position_ids` holds -1"),
        ({"input_ids": IDS, "position_ids": torch.arange(9)[None]}, r"`position_ids` has shape \(1, 9\)"),
        ({"input_ids": IDS[:, :0]}, "empty"),
        ({"input_ids": IDS[0]}, r"\[batch, tokens\]"),
        ({"input_ids": IDS.float()}, "integers"),
        ({}, "exactly one"),
        ({"input_ids": IDS, "labels": IDS.float()}, "token ids"),
        ({"input_ids": IDS, "token_type_ids": IDS}, "token_type_ids"),
        ({"input_ids": IDS, "attention_mask": torch.full((2, 8), -1e4)}, "holds -10000.0"),
        ({"input_ids": IDS, "attention_mask": torch.zeros(2, 1, 8, 9)}, "9 keys"),
        ({"inputs_embeds": torch.ones(1, 2, 3)}, "64"),
        ({"input_ids": IDS, "attention_mask": torch.ones(2, 5)}, "length 5.* 8 tokens"),
        ({"input_ids": IDS, "attention_mask": torch.ones(3, 8)}, "2 rows"),
        ({"input_ids": IDS, "encoder_hidden_states": torch.ones(2, 3, 64)}, "add_cross_attention"),
        ({"input_ids": IDS, "cu_seq_lens_q": torch.tensor([0, 3, 8])}, "position_ids"),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_bad_input_is_named(inputs, message, training):
    with pytest.raises(ValueError, match=message):
        tiny_model().train(training)(**inputs)


def test_a_refused_call_leaves_the_cache_as_it_was():
    model = tiny_model(max_position_embeddings=10)
    cache = cache_of(model(IDS))
    with pytest.raises(ValueError, match=r"length 5.* 2 tokens and the cache 8"):
        model(IDS[:, :2], torch.ones(2, 5), past_key_values=cache)
    with pytest.raises(ValueError, match=r"11 positions.* 10"):
        model(IDS[:, :3], past_key_values=cache)
    with pytest.raises(ValueError, match="2 rows, but the input has 1"):
        model(IDS[:1, :1], past_key_values=cache)
    assert cache.get_seq_length() == 8


def test_packed_documents_may_be_longer_than_the_context_together():
    assert tiny_model(max_position_embeddings=8)(**packed(list(IDS))).logits.shape[1] == 16


def test_caches_that_cannot_work_are_refused():
    model = tiny_model()
    with pytest.raises(ValueError, match="holds 5 tokens, but needs 8"):
        model(IDS, past_key_values=StaticCache(model.config, max_cache_len=5))
    with pytest.raises(ValueError, match="is_causal"):
        tiny_model(GPT2BModel, is_causal=False)(IDS, past_key_values=DynamicCache())
    with pytest.raises(ValueError, match="packed documents"):
        model(IDS[:1], past_key_values=cache_of(model(**packed(list(IDS)))))
    model.train().gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="checkpointing"):
        model(IDS, past_key_values=DynamicCache())
    with pytest.raises(ValueError, match="use_reentrant"):
        tiny_model(num_experts=2).gradient_checkpointing_enable({"use_reentrant": True})


def test_padding_inside_a_sliding_cache_is_refused_or_right():
    model, mask = tiny_model(**VARIANTS["sliding"]), torch.tensor([[1, 1, 1, 1, 0, 0, 0, 1]])
    with pytest.raises(ValueError, match="sliding_window"):
        model(IDS[:1, 7:], mask, past_key_values=cache_of(model(IDS[:1, :7], mask[:, :7])))
    cache = cache_of(model(IDS[:1, :7], mask[:, :7], past_key_values=DynamicCache()))
    assert_close(model(IDS[:1, 7:], mask, past_key_values=cache).logits, model(IDS[:1, mask[0].bool()]).logits[:, -1:])


@pytest.mark.parametrize("name", ["past_key_values", CACHE_NAME])
@torch.no_grad()
def test_the_cache_is_taken_under_either_name(name):
    model = tiny_model()
    assert_close(model(IDS[:, 5:], **{name: cache_of(model(IDS[:, :5]))}).logits, model(IDS).logits[:, 5:])


def test_the_cache_is_only_as_large_as_the_window_and_the_groups():
    model = tiny_model(num_key_value_heads=1, layer_types=["sliding_attention", "full_attention"], **SPARSE)
    cache = cache_of(model.generate(IDS, max_new_tokens=30, return_dict_in_generate=True))
    assert [tuple(layer.keys.shape) for layer in cache.layers] == [(2, 1, 4, 16), (2, 1, 37, 16)]


def test_embeddings_kept_logits_and_tuples():
    model = tiny_model(position_embedding_type="sinusoidal")
    logits = model(IDS).logits
    assert_close(model(inputs_embeds=model.get_input_embeddings()(IDS)).logits, logits)
    assert_close(model(IDS, logits_to_keep=3).logits, logits[:, -3:])
    assert_close(model(IDS, logits_to_keep=torch.tensor([0, 4])).logits, logits[:, [0, 4]])
    assert_close(model(IDS, return_dict=False)[0], logits)


@pytest.mark.parametrize("additive", [False, True])
def test_a_four_dimensional_mask_replaces_causality(additive):
    mask = torch.zeros(1, 1, 8, 8) if additive else torch.ones(1, 1, 8, 8, dtype=torch.bool)
    assert_close(tiny_model(GPT2BModel)(IDS, mask)[0], tiny_model(GPT2BModel, is_causal=False)(IDS)[0])


@pytest.mark.parametrize("name", ["alibi", "sliding"])
def test_a_back_end_from_the_registry_gets_the_bias_the_pattern_and_the_keywords(name):
    def spying(*args, marker, **kwargs):
        marker.append(1)
        return sdpa_attention_forward(*args, **kwargs)

    AttentionInterface.register("spying", spying)
    model, calls = tiny_model(**VARIANTS[name]), []
    expected = model(IDS).logits
    model.set_attn_implementation("spying")
    assert_close(model(IDS, marker=calls).logits, expected)
    assert len(calls) == 2


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn", "self_attn.k_proj", "mlp", "mlp.act_fn", "dropout"])
@pytest.mark.parametrize("grad", [False, True])
def test_a_hook_on_any_module_acts_on_that_module_alone(name, grad):
    def run(model):
        model.model.layers[0].get_submodule(name).register_forward_hook(lambda _, inputs, output: output * 0.5)
        return model(IDS).logits

    # float64 has no kernels, and a global hook makes every module count as hooked.
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        expected = run(tiny_model().double()).float()
    with torch.set_grad_enabled(grad):
        assert_close(run(tiny_model()), expected)
    assert (expected - tiny_model()(IDS).logits).abs().max() > 0.01


@torch.no_grad()
def test_a_cache_never_writes_to_what_a_fork_or_an_earlier_reader_holds():
    model = tiny_model()
    cache = cache_of(model(IDS[:, :5]))
    fork = copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    model(IDS[:, 5:6], past_key_values=cache), model(IDS[:, :1], past_key_values=fork)
    assert_close(model(IDS[:, 6:], past_key_values=cache).logits, model(IDS).logits[:, 6:])
    keys = cache.layers[0].keys
    before = keys.clone()
    cache.crop(-4)
    model(IDS[:, :3], past_key_values=cache)
    assert torch.equal(keys, before)


def test_blocks_can_be_added_and_removed(tmp_path):
    model, deeper = tiny_model(), tiny_model(num_hidden_layers=3)
    model.load_state_dict(deeper.state_dict(), strict=False)
    deeper.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path, num_hidden_layers=2)(IDS).logits, model(IDS).logits)
    model.model.layers.append(deeper.model.layers[2])
    assert_close(model(IDS, use_cache=False).logits, deeper(IDS).logits)
    mixed = tiny_model(**VARIANTS["sliding"])
    del mixed.model.layers[0]
    with pytest.raises(ValueError, match="layer_types"):
        mixed(IDS)


@pytest.mark.parametrize("method", ["LoraConfig", "IA3Config", "LNTuningConfig"])
def test_peft_needs_no_targets(method):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_model(), getattr(peft, method)(task_type="CAUSAL_LM")).train()
    model(IDS, labels=IDS).loss.backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in model.parameters())
