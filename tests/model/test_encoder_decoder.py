"""Two stacks under Transformers' encoder-decoder classes."""

import pytest
import torch
from helpers import VARIANTS, assert_close, padded, random_ids, tiny_config, tiny_model
from transformers import (
    EncoderDecoderModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    VisionEncoderDecoderModel,
    ViTConfig,
    ViTModel,
)

from modeling_gpt2b import GPT2BForCausalLM, GPT2BModel

ROWS = [random_ids(1, length, seed=length)[0] for length in (9, 4)]


def join(encoder, decoder, cls=EncoderDecoderModel, start=1):
    model = cls(encoder=encoder, decoder=decoder)
    for config in (model.config, model.generation_config):
        config.decoder_start_token_id, config.pad_token_id = start, 0
    return model


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_cached_and_padded_generation_equals_the_plain_one(name, options):
    model = join(tiny_model(GPT2BModel, is_causal=False), tiny_model(add_cross_attention=True, **VARIANTS[name])).eval()
    batch = model.generate(**padded(ROWS, "right"), max_new_tokens=8, **options)
    alone = model.generate(ROWS[1][None], max_new_tokens=8, use_cache=False, num_beams=options.get("num_beams", 1))
    assert torch.equal(batch[1], alone[0])


def test_a_start_token_that_is_also_the_padding_trains_as_it_generates():
    model = join(tiny_model(GPT2BModel, is_causal=False), tiny_model(add_cross_attention=True), start=0).eval()
    labels = ROWS[1][None]
    as_generated = model(ROWS[0][None], decoder_input_ids=torch.nn.functional.pad(labels[:, :-1], (1, 0)))
    assert_close(model(ROWS[0][None], labels=labels).logits, as_generated.logits)


def test_two_decoder_checkpoints_become_one_model(tmp_path):
    tiny_model().save_pretrained(tmp_path / "stack")
    stack = str(tmp_path / "stack")
    model = EncoderDecoderModel.from_encoder_decoder_pretrained(stack, stack, encoder_is_causal=False).eval()
    model.save_pretrained(tmp_path / "both")
    inputs = {"input_ids": ROWS[0][None], "decoder_input_ids": ROWS[1][None]}
    assert_close(EncoderDecoderModel.from_pretrained(tmp_path / "both")(**inputs).logits, model(**inputs).logits)
    assert model(**inputs, output_attentions=True).cross_attentions[0].shape == (1, 4, 4, 9)


def test_a_decoder_attends_to_an_image_encoder():
    shape = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    encoder = ViTModel(ViTConfig(image_size=8, patch_size=4, **shape))
    decoder = tiny_model(add_cross_attention=True, cross_attention_hidden_size=24)
    model, images = join(encoder, decoder, VisionEncoderDecoderModel).eval(), torch.randn(2, 3, 8, 8)
    logits = model(images, decoder_input_ids=ROWS[1].expand(2, -1)).logits
    assert (logits[0] - logits[1]).abs().max() > 0.01
    assert torch.equal(*(model.generate(images, max_new_tokens=6, use_cache=cache) for cache in (True, False)))


def test_it_learns_to_reverse_sequences(tmp_path):
    torch.manual_seed(0)
    shape = {"num_hidden_layers": 1, "vocab_size": 12, "intermediate_size": 64, "initializer_range": 0.1}
    encoder = GPT2BModel(tiny_config(is_causal=False, **shape))
    model = join(encoder, GPT2BForCausalLM(tiny_config(add_cross_attention=True, **shape)))
    sequences = torch.randint(2, 12, (3000, 5))
    data = [{"input_ids": row, "labels": row.flip(0)} for row in sequences[20:]]
    arguments = Seq2SeqTrainingArguments(
        tmp_path, max_steps=150, per_device_train_batch_size=32, learning_rate=5e-3, use_cpu=True, report_to=[]
    )
    Seq2SeqTrainer(model, arguments, train_dataset=data).train()
    assert torch.equal(model.eval().generate(sequences[:20], max_new_tokens=5)[:, 1:], sequences[:20].flip(1))
