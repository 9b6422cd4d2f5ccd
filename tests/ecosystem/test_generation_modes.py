"""Every mode of `generate()` and all that it returns, against the stock model of each design with the same weights."""

import pytest
import torch
from checkpoints import loaded, saved, stock_model
from helpers import assert_close, cache_of, padded, random_ids, stock_twin, tiny_model

from modeling_gpt2b.conversion import convert
from modeling_gpt2b.versions import CACHE_NAME

ROWS = [random_ids(1, length, seed=length)[0] for length in (9, 4)]
MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 2, "length_penalty": 2.0},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "no cache": {"use_cache": False},
    "guidance": {"guidance_scale": 1.5},
    "lookup": {"prompt_lookup_num_tokens": 2},
    "assistant": {"assistant_model": None},
    "sampled assistant": {"assistant_model": None, "do_sample": True},
}


@pytest.fixture(scope="module", params=["gpt2", "llama", "mpt", "mixtral"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    convert(saved(stock_model(request.param), folder / "stock"), folder / "ours", verify=False)
    return [loaded(folder / name, attn_implementation="eager") for name in ("ours", "stock")]


@pytest.mark.parametrize("inner", [False, True], ids=["scores", "inner states"])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_returns_what_the_stock_model_does(pair, mode, inner):
    def run(model):
        options = {"use_cache": True, "max_new_tokens": 5, "pad_token_id": 0, **MODES[mode]}
        if "assistant_model" in options:
            options["assistant_model"] = stock_model("gpt2")
        options |= {f"output_{name}": True for name in names}
        torch.manual_seed(0)
        return model.generate(**padded(ROWS[:1], "left"), return_dict_in_generate=True, **options)

    names = ("scores", "logits", *(("attentions", "hidden_states") if inner else ()))
    ours, stock = map(run, pair)
    assert ours.keys() == stock.keys()
    assert_close(*({name: part for name, part in each.items() if name != CACHE_NAME} for each in (ours, stock)), 1e-3)
    if CACHE_NAME in stock:
        assert_close(*([layer.values for layer in cache_of(each).layers] for each in (ours, stock)), 1e-3)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_padded_embeddings_as_the_prompt(pair, options):
    (ours, stock), batch = pair, padded(ROWS, "left")
    shared = {"max_new_tokens": 6, "pad_token_id": 0, "use_cache": True, "num_beams": options.get("num_beams", 1)}
    expected = stock.generate(**batch, **shared)[:, 9:]
    embeds = ours.get_input_embeddings()(batch.pop("input_ids"))
    assert torch.equal(ours.generate(inputs_embeds=embeds, **batch, **shared | options), expected)


@pytest.mark.parametrize("chosen", [0, -1, [0, 2], [-2, 7]], ids=str)
def test_hidden_states_by_index(chosen):
    model, indices = tiny_model(), [chosen] if isinstance(chosen, int) else chosen
    every = stock_twin(model)(ROWS[0][None], output_hidden_states=True).hidden_states
    expected = [state if index in indices or index - 3 in indices else None for index, state in enumerate(every)]
    assert_close(model(ROWS[0][None], output_hidden_states=chosen).hidden_states, expected)


def test_the_config_can_ask_for_router_logits():
    model = tiny_model(num_experts=4)
    expected = model.generate(ROWS[0][None], max_new_tokens=24)
    model.config.output_router_logits = True
    assert [logits.shape for logits in model(ROWS[0][None]).router_logits] == [(9, 4)] * 2
    assert torch.equal(model.generate(ROWS[0][None], max_new_tokens=24), expected)
