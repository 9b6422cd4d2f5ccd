"""`gpt2b inspect`'s figures, against the bytes that real models hold."""

import sys
import time

import psutil
import pytest
import torch
from helpers import random_ids, tiny_model

from modeling_gpt2b import GPT2BForCausalLM, GPT2BQuantizationConfig
from modeling_gpt2b.training import heap, memory
from modeling_gpt2b.training.weights import add_lora

LLAMA = {"position_embedding_type": "rope", "norm_type": "rmsnorm", "gated_mlp": True, "num_key_value_heads": 2}
SHAPES = {"gpt": {}, "llama": LLAMA | {"qk_norm": True}, "experts": LLAMA | {"num_experts": 4}}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_quantized_model_has_the_predicted_bytes(tmp_path, shape):
    model = tiny_model(**SHAPES[shape], tie_word_embeddings=shape == "gpt").bfloat16()
    model.save_pretrained(tmp_path)
    for format in ("int8", "int4", "fp8"):
        quantized = GPT2BForCausalLM.from_pretrained(tmp_path, quantization_config=GPT2BQuantizationConfig(format))
        real = sum(part.nbytes for part in quantized.parameters())
        assert memory.inference_memory(model.config, 0)[format] == pytest.approx(real, rel=0.02)


@pytest.mark.parametrize("rank", [0, 8], ids=["full", "lora"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_block_saves_the_predicted_bytes(shape, rank):
    def saved(layers):
        model = tiny_model(**SHAPES[shape], hidden_size=256, intermediate_size=384, num_hidden_layers=layers)
        model, storages = (add_lora(model, rank) if rank else model).train(), {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(ids, labels=ids)
        weights = {weight.data_ptr() for weight in model.parameters()}
        return sum(size for address, size in storages.items() if address not in weights), model.config

    ids = random_ids(1, 250)
    (two, _), (three, config) = saved(2), saved(3)
    predicted = ids.numel() * memory._saved_on_cpu(config, memory.Setting(250, lora_rank=rank))
    assert predicted == pytest.approx(three - two, rel=0.05)


@pytest.mark.skipif(heap._malloc_trim is None, reason=f"needs glibc, which this {sys.platform} lacks")
def test_holes_in_the_heap_go_back_to_the_system():
    blocks = [bytearray(b"x") * 100_000 for _ in range(2000)]  # each too small for a mapping of its own
    del blocks[::2]
    process = psutil.Process()
    before, deadline = process.memory_info().rss, time.monotonic() + 10
    with heap.trimming_heap(before / 2):
        while process.memory_info().rss > before - 80e6 and time.monotonic() < deadline:
            time.sleep(0.01)
    assert process.memory_info().rss < before - 80e6
