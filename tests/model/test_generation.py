"""`generate()` against stock GPT-2 with the same weights."""

import pytest
import torch
from checkpoints import small_tokenizer
from helpers import VARIANTS, assert_close, cache_of, padded, random_ids, stock_twin, tiny_model
from transformers import DynamicCache, GenerationMixin, TextIteratorStreamer, pipeline

ROWS = [random_ids(1, length, seed=length)[0] for length in (9, 4, 7)]
PROMPT = ROWS[0][None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9, "temperature": 1.3},
        {"do_sample": True, "num_return_sequences": 2, "eos_token_id": [3, 4, 5, 6, 7], "min_new_tokens": 3},
        {"do_sample": True, "top_k": 5, "top_p": 0.7},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"cache_implementation": "static"},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"max_new_tokens": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [ROWS[:1], ROWS], ids=["one", "padded"])
def test_the_same_seed_gives_the_stock_models_text(options, rows):
    def run(model):
        torch.manual_seed(0)
        return model.generate(**padded(rows, "left"), **{"max_new_tokens": 14, "pad_token_id": 0, **options})

    assert torch.equal(run(tiny_model()), run(stock_twin(tiny_model())))


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("how", ["assistant", "lookup", "static", "beams"])
def test_every_option_works_in_the_stock_loops(name, how):
    model, beams = tiny_model(**VARIANTS[name]), 2 if how == "beams" else 1
    options = {
        "assistant": {"assistant_model": tiny_model(seed=1)},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "static": {"cache_implementation": "static"},
    }.get(how, {})
    batch = padded(ROWS if how in ("static", "beams") else ROWS[:1], "left") | {
        "max_new_tokens": 12,
        "num_beams": beams,
    }
    assert torch.equal(model.generate(**batch, **options), model.generate(**batch, use_cache=False))


def test_scores_logits_and_hidden_states_are_the_stock_models():
    model = tiny_model()
    for extra in ({"output_scores": True, "output_logits": True}, {"output_hidden_states": True}):
        options = {"max_new_tokens": 5, "return_dict_in_generate": True, "repetition_penalty": 2.0, **extra}
        ours, theirs = model.generate(PROMPT, **options), stock_twin(model).generate(PROMPT, **options)
        for name in extra:
            assert_close(ours[name.removeprefix("output_")], theirs[name.removeprefix("output_")])
        assert_close(cache_of(ours).layers[1].values, cache_of(theirs).layers[1].values)


def test_embeddings_as_the_prompt_and_a_cache_from_an_earlier_turn():
    model, cache = tiny_model(), DynamicCache()
    expected = model.generate(PROMPT, max_new_tokens=16)
    embeds = model.get_input_embeddings()(PROMPT)
    assert torch.equal(model.generate(inputs_embeds=embeds, max_new_tokens=16), expected[:, 9:])
    with torch.inference_mode():
        first = model.generate(PROMPT, max_new_tokens=8, past_key_values=cache)
    assert torch.equal(model.generate(first.clone(), max_new_tokens=8, past_key_values=cache), expected)


def test_streaming_stop_strings_and_the_pipeline():
    tokenizer = small_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer))
    stock, prompt = stock_twin(model), tokenizer("the cat", return_tensors="pt")
    options = {"max_new_tokens": 20, "do_sample": False, "repetition_penalty": 3.0}
    full = stock.generate(**prompt, **options)[0]
    streamer = TextIteratorStreamer(tokenizer)
    model.generate(**prompt, **options, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(full)

    stop = next(text for text in map(tokenizer.decode, full[-15:]) if text.isascii() and text.isalnum())
    ours, theirs = (
        each.generate(**prompt, **options, stop_strings=stop, tokenizer=tokenizer) for each in (model, stock)
    )
    assert torch.equal(ours, theirs) and ours.shape[1] < len(full)

    ours, theirs = (pipeline("text-generation", each, tokenizer=tokenizer, device="cpu") for each in (model, stock))
    assert ours("the cat", **options) == theirs("the cat", **options)


def test_stop_strings_stay_in_the_fast_loop(monkeypatch):
    monkeypatch.setattr(GenerationMixin, "_sample", lambda *_, **__: pytest.fail("the stock loop ran"))
    tokenizer = small_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer))
    assert model.generate(PROMPT, max_new_tokens=9, stop_strings="never", tokenizer=tokenizer).shape[1] == 18


def test_too_long_a_text_is_refused_before_it_begins():
    model = tiny_model(max_position_embeddings=16)
    assert model.generate(PROMPT, max_new_tokens=7).shape[1] == 16
    model.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    for prompt in ({"input_ids": PROMPT}, {"inputs_embeds": torch.ones(1, 9, 64)}):
        with pytest.raises(ValueError, match=r"29 positions.* 16.*max_new_tokens=7"):
            model.generate(**prompt, max_new_tokens=20)


def test_positions_that_are_not_learned_set_no_limit():
    model = tiny_model(max_position_embeddings=16, position_embedding_type="alibi")
    assert model.generate(PROMPT, max_new_tokens=20).shape[1] == 29


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="empty"):
        tiny_model().generate(PROMPT[:, :0], max_new_tokens=2)


@pytest.mark.parametrize("length", [7, 15])
def test_a_mask_of_another_length_is_refused(length):
    with pytest.raises(ValueError, match=f"length {length}.* 9 tokens"):
        tiny_model().generate(PROMPT, attention_mask=torch.ones(1, length), max_new_tokens=9)


@pytest.mark.parametrize("context", range(20, 26))
def test_prompt_lookup_fills_the_context_exactly(context):
    model, prompt = tiny_model(max_position_embeddings=context), torch.arange(1, 4).repeat(1, 3)
    options = {"max_length": context, "prefix_allowed_tokens_fn": lambda row, ids: [len(ids) % 3 + 1]}
    assert torch.equal(model.generate(prompt, prompt_lookup_num_tokens=5, **options), model.generate(prompt, **options))
