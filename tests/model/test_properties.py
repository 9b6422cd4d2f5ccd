"""What must hold for any mix of options."""

import tempfile

import torch
from helpers import assert_close, cache_of, packed, padded, random_ids, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from modeling_gpt2b.configuration_gpt2b import CHOICES, LAYER_TYPES

SWITCHES = (
    "gated_mlp attention_bias attention_output_bias mlp_bias norm_bias qk_norm parallel_residual tie_word_embeddings"
)
ROPES = [
    {},
    {"partial_rotary_factor": 0.5},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "yarn", "factor": 2.0},
]
configs = st.fixed_dictionaries(
    {
        **{name: st.booleans() for name in SWITCHES.split()},
        **{
            name: st.sampled_from([*CHOICES[name]])
            for name in ("norm_type", "norm_position", "position_embedding_type")
        },
        "hidden_act": st.sampled_from(["gelu", "gelu_new", "relu", "silu", "mish"]),
        "hidden_size": st.sampled_from([20, 64]),
        "head_dim": st.sampled_from([8, 12]),
        "num_key_value_heads": st.sampled_from([1, 2, 4]),
        "rope_parameters": st.sampled_from(ROPES),
        "layer_types": st.lists(st.sampled_from(LAYER_TYPES), min_size=2, max_size=2),
        "sliding_window": st.integers(1, 9),
        "attention_block_size": st.integers(1, 5),
        "num_global_tokens": st.integers(0, 3),
        "residual_scale": st.sampled_from([1.0, 0.7]),
        "num_experts": st.sampled_from([None, None, 3]),
    }
).filter(lambda options: not (options["parallel_residual"] and options["norm_position"] == "post"))


@settings(max_examples=40)
@given(configs, st.lists(st.integers(2, 24), min_size=2, max_size=3), st.sampled_from(["left", "right"]))
@torch.no_grad()
def test_every_route_gives_the_same_logits(options, lengths, side):
    model, rows = tiny_model(**options), [random_ids(1, length, seed)[0] for seed, length in enumerate(lengths)]
    alone = [tiny_model(attn_implementation="eager", **options)(row[None], use_cache=False).logits[0] for row in rows]

    batch = padded(rows, side)
    assert_close(model(**batch).logits[batch["attention_mask"].bool()], torch.cat(alone))
    assert_close(model(**packed(rows)).logits[0], torch.cat(alone))

    first, half = rows[0][None], lengths[0] // 2
    start = model(first[:, :half])
    assert_close(start.logits[0], alone[0][:half])  # so no later token has changed an earlier output
    assert_close(model(first[:, half:], past_key_values=cache_of(start)).logits[0], alone[0][half:])

    written = model.generate(**padded(rows, "left"), max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    for row, text, logits in zip(rows, written.sequences, torch.stack(written.logits, dim=1), strict=True):
        assert_close(logits, model(text[None, -len(row) - 8 : -1]).logits[0, -8:])

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        assert_close(AutoModelForCausalLM.from_pretrained(folder)(first).logits[0], alone[0])
