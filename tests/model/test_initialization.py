"""Measured deviations against the formulas in docs/model.md."""

import math

import pytest
import torch
from helpers import assert_close, tiny_config, tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from modeling_gpt2b import GPT2BForCausalLM

S = 0.03
STRATEGIES = {"default": [1, 1, 0.5], "linear_decay": [1, 0.75, 0.5], "sqrt_depth": [6**-0.5] * 3}
# PyTorch's own initializers draw the references.
METHODS = {
    "normal": lambda w: w.normal_(0, S),
    "uniform": lambda w: w.uniform_(-S * 3**0.5, S * 3**0.5),
    "xavier_uniform": torch.nn.init.xavier_uniform_,
    "xavier_normal": torch.nn.init.xavier_normal_,
    "kaiming_uniform": lambda w: torch.nn.init.kaiming_uniform_(w, a=0.01),
    "kaiming_normal": lambda w: torch.nn.init.kaiming_normal_(w, a=0.01),
    "orthogonal": lambda w: torch.nn.init.orthogonal_(w, gain=S),
    "small_init": lambda w: w.normal_(0, math.sqrt(2 / w.shape[1])),
    "adaptive": lambda w: w.uniform_(-math.sqrt(3 / w.shape[1]), math.sqrt(3 / w.shape[1])),
}


def deviation(weight):
    return pytest.approx(weight.detach().float().std().item(), rel=0.05)


def is_flat(weight):
    return bool(weight.abs().max() < 1.9 * weight.std())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("build", [GPT2BForCausalLM, AutoModelForCausalLM.from_config], ids=["class", "from_config"])
def test_block_weights(method, strategy, build):
    torch.manual_seed(0)
    options = {"init_method": method, "init_strategy": strategy, "initializer_range": S}
    model = build(tiny_config(num_hidden_layers=3, hidden_size=96, gated_mlp=True, **options))
    for name, weight in model.model.layers.named_parameters():
        if weight.ndim == 1:
            assert (weight == (0 if name.endswith("bias") else 1)).all(), name
            continue
        scale = STRATEGIES[strategy][int(name[0])] if "o_proj" in name or "down_proj" in name else 1
        reference = METHODS[method](torch.empty(weight.shape))
        assert reference.std().item() * scale == deviation(weight), name
        assert is_flat(weight) == is_flat(reference), name


@pytest.mark.parametrize("method", ["normal", "xavier_uniform", "orthogonal"])
def test_each_expert_is_drawn_like_an_mlp(method):
    torch.manual_seed(0)
    options = {"gated_mlp": True, "init_method": method}
    experts = AutoModelForCausalLM.from_config(tiny_config(num_experts=3, **options)).model.layers[1].mlp.experts
    dense = GPT2BForCausalLM(tiny_config(**options)).model.layers[1].mlp
    for matrix in experts.gate_up_proj.view(6, 256, 64):
        assert dense.up_proj.weight.std().item() == deviation(matrix)
    for matrix in experts.down_proj:
        assert dense.down_proj.weight.std().item() == deviation(matrix)
    assert not experts.gate_up_proj_bias.any() and not experts.down_proj_bias.any()


def test_orthogonal_weights_are_orthogonal_in_bfloat16_too():
    model = AutoModelForCausalLM.from_config(tiny_config(init_method="orthogonal"), dtype=torch.bfloat16)
    weight = model.model.layers[0].mlp.up_proj.weight.float() / 0.02
    assert_close(weight.T @ weight, torch.eye(64), 1e-2)


@pytest.mark.parametrize(("width", "expected"), [(1024, 0.02), (2048, 0.016)])
@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_and_the_head(width, expected, tied):
    config = tiny_config(hidden_size=width, head_dim=2, intermediate_size=2, tie_word_embeddings=tied)
    model = AutoModelForCausalLM.from_config(config)
    assert expected == deviation(model.model.embed_tokens.weight)
    assert expected == deviation(model.model.embed_positions.weight)
    assert expected * (1 if tied else 0.5) == deviation(model.lm_head.weight)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_only_what_a_checkpoint_lacks_is_drawn(tmp_path):
    saved = tiny_model(num_experts=2, init_method="orthogonal")
    saved.save_pretrained(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=100, add_cross_attention=True)
    loaded = model.model.state_dict()
    assert all(torch.equal(loaded[name], weight) for name, weight in saved.model.state_dict().items())
    assert deviation(model.score.weight) == 0.01
    assert deviation(loaded["layers.1.cross_attn.o_proj.weight"]) == 0.5 * 0.02 / 8


@pytest.mark.parametrize("tied", [False, True])
def test_new_vocabulary_rows(tied):
    model, ids = tiny_model(tie_word_embeddings=tied), torch.tensor([[1, 2, 3]])
    before = model(ids).logits
    model.resize_token_embeddings(400, mean_resizing=False)
    assert_close(model(ids).logits[..., :97], before)
    assert deviation(model.model.embed_tokens.weight[97:]) == 0.02
    assert deviation(model.lm_head.weight[97:]) == (0.02 if tied else 0.01)
    assert model.train()(ids + 396, labels=ids + 396).loss.isfinite()


@pytest.mark.slow
def test_the_2b_model_initializes_saves_reloads_and_generates(tmp_path):
    model = AutoModelForCausalLM.from_config(type(tiny_config())(), dtype=torch.bfloat16).eval()
    assert deviation(model.model.layers[23].mlp.down_proj.weight) == 0.01
    prompt = torch.tensor([[464, 3290]])
    expected = model.generate(prompt, max_new_tokens=4)
    model.save_pretrained(tmp_path)
    del model
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).generate(prompt, max_new_tokens=4), expected)
