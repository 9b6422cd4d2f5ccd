import numpy as np
import pytest
import torch
from checkpoints import (
    IDS,
    LLAMA_LIKE,
    assert_same_logits,
    assert_same_tensors,
    loaded,
    our_model,
    saved,
    small_tokenizer,
    stock_model,
)
from transformers import AutoTokenizer

from modeling_gpt2b.conversion import convert, extend_context, pool_key_value_heads, upcycle_to_experts


def test_learned_positions_are_interpolated():
    model = our_model()
    longer = extend_context(model, 100)
    old, new = (part.model.embed_positions.weight.detach().numpy() for part in (model, longer))
    expected = np.stack([np.interp(np.linspace(0, 63, 100), np.arange(64), column) for column in old.T], axis=1)
    np.testing.assert_allclose(new, expected, atol=1e-5)
    assert longer(torch.ones(1, 100, dtype=torch.long)).logits.isfinite().all()
    assert model.config.max_position_embeddings == 64


@pytest.mark.parametrize(
    ("rope_type", "expected"),
    [(None, {"rope_type": "yarn", "original_max_position_embeddings": 64}), ("linear", {"rope_type": "linear"})],
)
def test_rope_is_scaled_as_a_stock_model_scales_it(rope_type, expected, tmp_path):
    source = saved(stock_model("llama"), tmp_path / "stock", small_tokenizer())
    convert(source, tmp_path / "ours", context=128, rope_type=rope_type)
    assert AutoTokenizer.from_pretrained(tmp_path / "ours").model_max_length == 128
    twice_extended = extend_context(loaded(tmp_path / "ours"), 256)
    stock = stock_model("llama", max_position_embeddings=256, rope_parameters={"factor": 4.0, **expected})
    assert_same_logits(twice_extended, stock)


def test_pooled_heads_are_the_means_of_their_neighbours():
    model = our_model()
    pooled = pool_key_value_heads(model, 2)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "k_proj" in name or "v_proj" in name:
                for pair in parameter.split(32):
                    pair[:16] = pair[16:] = (pair[:16] + pair[16:]) / 2
    assert pooled.model.layers[0].self_attn.k_proj.weight.shape == (32, 64)
    assert_same_logits(pooled, model)


@pytest.mark.parametrize("fields", [{}, LLAMA_LIKE, {"gated_mlp": True}])
def test_experts_start_with_the_dense_outputs_and_can_part_ways(fields):
    model = our_model(**fields)
    mixture = upcycle_to_experts(model, 4)
    assert_same_logits(mixture, model)
    mixture(IDS, labels=IDS).loss.backward()
    gradients = mixture.model.layers[0].mlp.experts.down_proj.grad
    assert gradients.flatten(1).any(dim=1).all() and not gradients[0].equal(gradients[1])


def test_the_result_shares_no_memory_with_the_original():
    model = our_model()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with torch.no_grad():
        for parameter in extend_context(model, 80).parameters():
            parameter.zero_()
    assert_same_tensors(model.state_dict(), before)


def test_an_upcycled_llama_runs_as_stock_mixtral_and_the_card_says_so(tmp_path):
    stock = stock_model("llama")
    convert(saved(stock, tmp_path / "llama"), tmp_path / "mixtral", to="mixtral", experts=4, experts_per_token=3)
    assert loaded(tmp_path / "mixtral").config.num_experts_per_tok == 3
    assert_same_logits(loaded(tmp_path / "mixtral"), stock)
    assert "copied into 4 experts" in (tmp_path / "mixtral" / "README.md").read_text()


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda model: extend_context(model, 64), "64 tokens already"),
        (lambda model: extend_context(model, 99, "yarn"), "position_embedding_type"),
        (lambda model: pool_key_value_heads(model, 3), r"\[1, 2\]"),
        (lambda model: upcycle_to_experts(model, 2, 3), "num_experts_per_tok"),
        (lambda model: upcycle_to_experts(upcycle_to_experts(model, 2), 4), "num_experts=2 already"),
        (lambda model: extend_context(stock_model("gpt2"), 99), "plain GPT-2B model"),
    ],
)
def test_impossible_surgery_is_refused(operation, message):
    with pytest.raises(ValueError, match=message):
        operation(our_model())
