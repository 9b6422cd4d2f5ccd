"""Loads each listed folder with Transformers' `DistributedConfig`, and compares it with the whole model."""

import json
import sys
from pathlib import Path

import torch
from transformers.distributed import DistributedConfig

from modeling_gpt2b import GPT2BForCausalLM

ids = torch.arange(1, 41).view(2, 20)
for folder in json.loads(Path(sys.argv[1]).read_text()):
    whole = GPT2BForCausalLM.from_pretrained(folder)
    expected = whole(ids).logits, whole.generate(ids, max_new_tokens=4)
    for layout in ({"tp_size": 2}, {"fsdp_size": 2}):
        model = GPT2BForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**layout))
        assert any(hasattr(weight, "device_mesh") for weight in model.parameters()), (folder, layout)
        actual = model(ids).logits, model.generate(ids, max_new_tokens=4)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
