"""PEFT's and TRL's own classes on the model, against stock GPT-2 with the same weights."""

import pytest
import torch
from datasets import Dataset
from helpers import random_ids, stock_twin, tiny_model
from peft import LoraConfig, get_peft_model

from modeling_gpt2b.training import GPT2BTrainer, GPT2BTrainingArguments

PROMPTS = ["Wind from the", "Lit the lamp at", "All well at the", "The cat"]
GOOD, BAD = [" west.", " dusk and put it out.", " Skerry Light.", " slept."], [" cat.", " sea.", " oil.", " sailed."]


@pytest.mark.parametrize("options", [{}, {"gated_mlp": True}, {"num_experts": 2}], ids=str)
def test_lora_needs_no_target_modules(tmp_path, options):
    model = get_peft_model(tiny_model(**options), LoraConfig(task_type="CAUSAL_LM"))
    before, ids = {name: weight.clone() for name, weight in model.named_parameters()}, random_ids(4, 12)
    args = GPT2BTrainingArguments(str(tmp_path), max_steps=3, save_strategy="no", gradient_checkpointing=True)
    GPT2BTrainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in ids]).train()
    changed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if "lora_" in name} and any("q_proj" in name for name in changed)


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_gives_stock_gpt2s_losses(tmp_path, bpe, method):
    trl = pytest.importorskip("trl")
    answers = {"completion": GOOD} if method == "SFT" else {"chosen": GOOD, "rejected": BAD}

    def losses(convert):
        model, reference = (convert(tiny_model(vocab_size=len(bpe), seed=seed)) for seed in (0, 1))
        run = {"max_steps": 2, "logging_steps": 1, "learning_rate": 1e-3, "save_strategy": "no", "max_length": 64}
        trainer = getattr(trl, f"{method}Trainer")(
            model,
            args=getattr(trl, f"{method}Config")(str(tmp_path), use_cpu=True, bf16=False, **run),
            train_dataset=Dataset.from_dict({"prompt": PROMPTS, **answers}),
            processing_class=type(bpe)(tokenizer_object=bpe.backend_tokenizer, eos_token=bpe.eos_token),
            **({"ref_model": reference} if method == "DPO" else {}),  # another model, or the first loss is ln 2
        )
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:2]]

    assert losses(lambda model: model) == pytest.approx(losses(stock_twin), rel=1e-3)
