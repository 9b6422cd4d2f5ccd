"""Ways of running the same tokens that must give the same numbers, for every option."""

import pytest
import torch
from helpers import VARIANTS, assert_close, cache_of, gradients, packed, padded, random_ids, tiny_model
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

variants = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
backends = pytest.mark.parametrize("backend", ["sdpa", "eager"])
ROWS = [random_ids(1, length, seed=length)[0] for length in (17, 6, 11)]


def alone(model):
    return [model(row[None]).logits[0] for row in ROWS]


@variants
@backends
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("grad", [False, True])
def test_each_padded_row_equals_that_row_alone(options, backend, side, grad):
    expected = alone(tiny_model(attn_implementation="eager", **options))
    batch = padded(ROWS, side)
    with torch.set_grad_enabled(grad):
        logits = tiny_model(attn_implementation=backend, **options)(**batch).logits
    assert logits.isfinite().all()
    assert_close(logits[batch["attention_mask"].bool()], torch.cat(expected))


@variants
@backends
@pytest.mark.parametrize("extra", [{}, {"use_cache": False}, {"attention_mask": torch.ones(1, 34)}], ids=str)
@torch.no_grad()
def test_packed_documents_equal_separate_ones(options, backend, extra):
    model = tiny_model(attn_implementation=backend, **options)
    assert_close(model(**packed(ROWS), **extra).logits[0], torch.cat(alone(model)))


@variants
@torch.no_grad()
def test_a_cache_of_packed_documents_continues_the_last_one(options):
    model, batch = tiny_model(**options), packed(ROWS)
    cache = cache_of(model(**{name: value[:, :-4] for name, value in batch.items()}))
    rest = model(**{name: value[:, -4:] for name, value in batch.items()}, past_key_values=cache)
    assert_close(rest.logits[0], alone(model)[-1][-4:])


@variants
@backends
@pytest.mark.parametrize("kind", ["own", "dynamic", "bare", "static"])
@pytest.mark.parametrize("pads", [False, True])
@torch.no_grad()
def test_cached_decoding_equals_a_full_pass(options, backend, kind, pads):
    model = tiny_model(attn_implementation=backend, **options)
    ids, mask = padded(ROWS if pads else [ROWS[0]], "left").values()
    cache = {
        "own": None,
        "dynamic": DynamicCache(config=model.config),
        "bare": DynamicCache(),
        "static": StaticCache(model.config, max_cache_len=20),
    }[kind]
    pieces = []
    for start, end in ((0, 3), (3, 4), (4, 12), (12, 13), (13, 14), (14, 17)):
        output = model(ids[:, start:end], mask[:, :end], past_key_values=cache)
        pieces, cache = [*pieces, output.logits], cache_of(output)
    assert_close(torch.cat(pieces, dim=1)[mask.bool()], model(ids, mask, use_cache=False).logits[mask.bool()])


@variants
@pytest.mark.parametrize("layout", ["left", "right", "packed"])
def test_loss_and_gradients_do_not_depend_on_the_layout(options, layout):
    reference = tiny_model(attn_implementation="eager", router_aux_loss_coef=0.0, **options)
    total = sum(len(row) - 1 for row in ROWS)
    parts = [gradients(reference, input_ids=row[None], labels=row[None], num_items_in_batch=total) for row in ROWS]
    batch = packed(ROWS) if layout == "packed" else padded(ROWS, layout)
    labels = batch["input_ids"].masked_fill(batch["input_ids"] == 0, -100)
    actual = gradients(tiny_model(router_aux_loss_coef=0.0, **options).train(), **batch, labels=labels)
    assert_close(actual, {name: sum(part[name] for part in parts) for name in actual})


@variants
def test_checkpointing_changes_nothing_even_with_dropout(options):
    dropouts = dict.fromkeys(("attention_dropout", "activation_dropout", "residual_dropout"), 0.2)
    model, batch = tiny_model(survival_prob=0.8, **dropouts, **options).train(), padded(ROWS, "left")
    torch.manual_seed(1)
    expected = gradients(model, **batch, labels=batch["input_ids"])
    model.gradient_checkpointing_enable()
    torch.manual_seed(1)
    assert_close(gradients(model, **batch, labels=batch["input_ids"]), expected)


@variants
@torch.no_grad()
def test_reloaded_equals_saved(options, tmp_path):
    model = tiny_model(**options)
    model.save_pretrained(tmp_path)
    assert_close(alone(AutoModelForCausalLM.from_pretrained(tmp_path)), alone(model), 1e-6)


@variants
@torch.no_grad()
def test_offloaded_to_disk_equals_in_memory(options, tmp_path):
    model = tiny_model(**options)
    model.save_pretrained(tmp_path / "model")
    places = {f"model.{name}": "cpu" for name, _ in model.model.named_children()}
    places |= {"model.layers": "disk", "model.embed_tokens": "disk", "lm_head": "disk"}
    offloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map=places, offload_folder=tmp_path)
    ids = ROWS[0][None]
    assert_close(offloaded(ids, labels=ids).loss, model(ids, labels=ids).loss)
    assert torch.equal(offloaded.generate(ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4))
