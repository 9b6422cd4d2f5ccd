"""The memory prediction for accelerators follows the path that will run."""

import pytest
import torch
from helpers import VARIANTS, packed

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM
from modeling_gpt2b.training import memory
from modeling_gpt2b.training.memory import Setting, training_memory


def test_without_the_chunked_loss_all_logits_are_counted(monkeypatch):
    def predicted(device):
        return training_memory(GPT2BConfig(), Setting(2048, 8, mixed_precision=True, device=device))["head_and_loss"]

    float32_logits = 4 * 8 * 2048 * 50257
    assert predicted("cuda") < float32_logits and predicted("mps") > 3 * float32_logits
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(memory, "has_triton", lambda device: False)
    monkeypatch.setattr(memory, "has_chunked_loss", lambda *_: False)
    assert predicted("cuda") == predicted("mps")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["default", "sliding", "alibi"])
def test_a_step_takes_the_predicted_memory(name):
    fields = {key: value for key, value in VARIANTS[name].items() if key not in ("layer_types", "head_dim")}
    config = GPT2BConfig.from_preset("124m", **fields)
    with torch.device("cuda"):
        model = GPT2BForCausalLM(config).train()
        batch = packed([torch.randint(config.vocab_size, (length,)) for length in (600, 424)])
    batch = {key: value.repeat(8, 1) for key, value in batch.items()}
    for _ in range(2):  # The second step holds gradients, and compiles nothing.
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
    uses = training_memory(config, Setting(1024, 8, mixed_precision=True, device="cuda"))
    predicted = sum(uses.values()) - uses["optimizer"] - uses["runtime"]
    assert predicted == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.2)
