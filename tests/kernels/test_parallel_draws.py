"""Large weights are drawn in pieces, on several threads."""

import pytest
import torch
from helpers import tiny_config
from torch import nn

from modeling_gpt2b import GPT2BForCausalLM, initialization


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(initialization, "_DRAWN_TOGETHER", 1000)


def build(seed, threads=1, **options):
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        torch.manual_seed(seed)
        return GPT2BForCausalLM(tiny_config(**options))
    finally:
        torch.set_num_threads(before)


def test_the_seed_alone_decides_the_weights():
    first, again, other = (build(*given).state_dict() for given in ((0, 1), (0, 3), (1, 1)))
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not torch.equal(first["lm_head.weight"], other["lm_head.weight"])


@pytest.mark.parametrize("method", ["normal", "uniform"])
def test_pieces_have_the_deviation_and_do_not_repeat(method):
    weights = torch.cat([block.mlp.up_proj.weight.flatten() for block in build(0, init_method=method).model.layers])
    assert abs(weights.std() / 0.02 - 1) < 0.02
    assert len(weights.unique()) > 0.99 * len(weights)


def test_loaded_weights_are_not_drawn_again(tmp_path):
    model = build(0)
    model.save_pretrained(tmp_path)
    loaded = GPT2BForCausalLM.from_pretrained(tmp_path)
    loaded.apply(loaded._init_weights)
    assert torch.equal(loaded.model.layers[0].mlp.up_proj.weight, model.model.layers[0].mlp.up_proj.weight)


def test_layers_stay_ordinary():
    linear = build(0).model.layers[0].mlp.up_proj
    linear.reset_parameters()
    assert type(linear) is nn.Linear and linear.bias.any()
    with torch.inference_mode():
        assert abs(build(0).lm_head.weight.std() / 0.02 - 1) < 0.05
    with torch.device("meta"):
        assert all(parameter.is_meta for parameter in build(0).parameters())
