"""Writes the samples of a new stored format: `python tests/formats/write.py 2`. Older ones are never written again."""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM, GPT2BQuantizationConfig
from modeling_gpt2b.configuration_gpt2b import DROPOUTS
from modeling_gpt2b.training import GPT2BTrainer, GPT2BTrainingArguments

# No random numbers, in the data or by dropout: other releases of PyTorch may draw others.
IDS = (torch.arange(96).view(8, 12) ** 2 + torch.arange(8)[:, None]) % 41
SHAPE = {"vocab_size": 41, "max_position_embeddings": 12, "num_attention_heads": 2, **dict.fromkeys(DROPOUTS, 0.0)}
LLAMA_LIKE = {"position_embedding_type": "rope", "norm_type": "rmsnorm", "gated_mlp": True, "num_key_value_heads": 1}
RUNS = {"training": {}, "training-8-bit": {"optimizer_bits": 8}}


def random_model(hidden_size, num_hidden_layers=2, **fields):
    config = GPT2BConfig(hidden_size=hidden_size, num_hidden_layers=num_hidden_layers, **SHAPE, **fields)
    model = GPT2BForCausalLM(config)
    for weight in model.parameters():  # so that no bias is zero, and no norm is one
        weight.data += 0.2 * torch.randn_like(weight)
    return model.eval()


def train(folder, **options):
    """Four steps, resumed from any checkpoint in `folder`. Returns the last weights and their moving average."""
    # A large epsilon keeps Adam from magnifying rounding errors, which differ between CPUs.
    recipe = {"learning_rate": 0.02, "adam_epsilon": 1e-3, "ema": True, "ema_decay": 0.8, "bf16": False}
    arguments = GPT2BTrainingArguments(str(folder), 2, max_steps=4, save_steps=2, use_cpu=True, **recipe, **options)
    model = random_model(8, num_hidden_layers=1)
    trainer = GPT2BTrainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in IDS.tolist()])
    trainer.train()
    results = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    with trainer.averaged_weights():
        return results | {f"ema.{name}": weight.detach().clone() for name, weight in model.named_parameters()}


def write(target, scratch):
    def keep(folder, name, expected):
        # The code and the card are no part of the format, and training_args.bin is never read.
        shutil.copytree(folder, target / name, ignore=shutil.ignore_patterns("*.py", "*.md", "*.bin"))
        save_file(expected, target / f"{name}.expected.safetensors")

    target.mkdir()
    torch.manual_seed(0)
    models = {"plain": random_model(16), "experts": random_model(16, intermediate_size=8, num_experts=3, **LLAMA_LIKE)}
    random_model(40, intermediate_size=24, **LLAMA_LIKE).save_pretrained(scratch / "dense")  # sizes that need padding
    for name in ("int8", "int4", "fp8"):
        quantization = GPT2BQuantizationConfig(name)
        models[name] = GPT2BForCausalLM.from_pretrained(scratch / "dense", quantization_config=quantization)
    for name, model in models.items():
        model.save_pretrained(scratch / name)
        keep(scratch / name, name, {"input_ids": IDS[:2], "logits": model(IDS[:2]).logits.detach()})
    for name, options in RUNS.items():
        expected = train(scratch / name, **options)
        keep(scratch / name / "checkpoint-2", name, expected)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Path(__file__).with_name(sys.argv[1]), Path(folder))
