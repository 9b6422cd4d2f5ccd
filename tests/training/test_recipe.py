import copy
import math

import pytest
import torch
from helpers import assert_close, random_ids, tiny_config, tiny_model
from transformers import AutoModelForCausalLM, TrainerCallback

from modeling_gpt2b import GPT2BForCausalLM, GPT2BForSequenceClassification
from modeling_gpt2b.training import GPT2BTrainer, GPT2BTrainingArguments

ROWS = [{"input_ids": row, "labels": row} for row in random_ids(8, 12)]


def trainer_for(folder, model=None, rows=ROWS, callbacks=None, **arguments):
    usual = {"max_steps": 4, "per_device_train_batch_size": 4, "logging_steps": 1, "save_strategy": "no"}
    args = GPT2BTrainingArguments(str(folder), disable_tqdm=True, **usual | arguments)
    return GPT2BTrainer(model or tiny_model(), args, train_dataset=rows, callbacks=callbacks)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


class Snapshots(TrainerCallback):
    def __init__(self):
        self.weights = []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights.append(copy.deepcopy(model.state_dict()))


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_defaults_are_the_recipe_written_out_by_hand(tmp_path, accumulation):
    steps, model, expected = 40, tiny_model(attention_bias=False), tiny_model(attention_bias=False).train()
    batch = {"per_device_train_batch_size": 8 // accumulation, "gradient_accumulation_steps": accumulation}
    trainer = trainer_for(tmp_path, model, max_steps=steps, **batch)
    trainer.train()

    matrices = [weight for name, weight in expected.named_parameters() if name.endswith("proj.weight")]
    others = [weight for name, weight in expected.named_parameters() if not name.endswith("proj.weight")]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer, ids = torch.optim.AdamW(groups, betas=(0.9, 0.95)), random_ids(8, 12)
    for step in range(steps):
        cosine = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 2) / (steps - 2)))
        for group in optimizer.param_groups:
            group["lr"] = 6e-4 * (step / 2 if step < 2 else cosine)
        optimizer.zero_grad()
        expected(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        optimizer.step()
    assert_close(model.state_dict(), expected.state_dict(), 2e-5)
    assert trainer.lr_scheduler.lr_lambdas[0](steps + 30) == pytest.approx(0.1)
    assert logged(trainer, "perplexity") == pytest.approx([math.exp(loss) for loss in logged(trainer, "loss")])
    assert min(logged(trainer, "tokens_per_second")) > 0 and min(logged(trainer, "peak_memory_gib")) > 0.1


def test_warm_up_is_capped(tmp_path):
    assert GPT2BTrainingArguments(str(tmp_path)).get_warmup_steps(500_000) == 10_000


def test_nothing_but_matrices_decays(tmp_path):
    model = tiny_model(num_experts=2, position_embedding_type="relative", tie_word_embeddings=False)
    names = trainer_for(tmp_path, model).get_decay_parameter_names(model)
    assert "lm_head.weight" in names and "model.layers.0.mlp.experts.down_proj" in names
    assert not [name for name in names if "bias" in name or "norm" in name or "embed" in name]


def test_a_loaded_model_gets_the_fine_tuning_rate(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.train()
    trainer.save_model(str(tmp_path / "model"))
    assert trainer_for(tmp_path, GPT2BForCausalLM.from_pretrained(tmp_path / "model")).args.learning_rate == 5e-5


@pytest.mark.parametrize("bf16_weights", [False, True])
def test_small_updates_are_not_lost_in_a_bf16_checkpoint(tmp_path, bf16_weights):
    def moved(model, **arguments):
        before = torch.cat([weight.detach().float() for name, weight in model.named_parameters() if "norm" in name])
        trainer_for(tmp_path, model, max_steps=20, learning_rate=2e-4, **arguments).train()
        return torch.cat([weight.detach() for name, weight in model.named_parameters() if "norm" in name]) - before

    exact, actual = moved(tiny_model().bfloat16().float()), moved(tiny_model().bfloat16(), bf16_weights=bf16_weights)
    assert (actual @ exact) / (exact @ exact) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    "arguments",
    [{"optim": "muon"}, {"optim": "adafactor"}, {"bf16": True}, {"low_memory": True}],
    ids=str,
)
def test_each_option_learns(tmp_path, arguments):
    trainer = trainer_for(tmp_path, GPT2BForCausalLM(tiny_config()), max_steps=20, learning_rate=5e-3, **arguments)
    trainer.train()
    assert logged(trainer, "loss")[-1] < 0.75 * logged(trainer, "loss")[0]


def test_muon_updates_the_blocks_matrices_as_torch_does(tmp_path):
    model, expected, ids = tiny_model(), tiny_model().train(), random_ids(8, 12)
    one_step = {"max_steps": 1, "per_device_train_batch_size": 8, "train_sampling_strategy": "sequential"}
    trainer_for(tmp_path, model, optim="muon", max_grad_norm=0, **one_step).train()
    expected(ids, labels=ids).loss.backward()
    weight = expected.model.layers[0].mlp.up_proj.weight
    torch.optim.Muon([weight], 6e-4, adjust_lr_fn="match_rms_adamw").step()
    assert_close(model.model.layers[0].mlp.up_proj.weight, weight, 1e-5)


@pytest.mark.parametrize(("decay", "every", "steps"), [(0.9999, 1, [0, 1, 2, 3]), (0.5, 2, [1, 3])])
def test_the_average_holds_nothing_of_the_initial_weights(tmp_path, decay, every, steps):
    seen = Snapshots()
    options = {"eval_with_ema": True, "ema_decay": decay, "ema_every": every, "learning_rate": 0.01}
    trainer = trainer_for(tmp_path, callbacks=[seen], **options)
    trainer.train()
    trainer.save_ema_model(tmp_path / "ema")
    average = AutoModelForCausalLM.from_pretrained(tmp_path / "ema")
    shares = [decay**age for age in reversed(range(len(steps)))]
    for name, weight in average.state_dict().items():
        expected = sum(share * seen.weights[step][name] for share, step in zip(shares, steps, strict=True))
        assert_close(weight, expected / sum(shares), 1e-5)
    ids = random_ids(8, 12)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(average(ids, labels=ids).loss.item(), abs=1e-5)
    assert_close(trainer.model.state_dict(), seen.weights[-1], 0)


def test_the_held_out_loss_is_per_token(tmp_path):
    ids = random_ids(3, 12)
    labels = ids.masked_fill(torch.arange(12) >= torch.tensor([[12], [3], [5]]), -100)
    trainer = trainer_for(tmp_path, per_device_eval_batch_size=2)
    metrics = trainer.evaluate([{"input_ids": row, "labels": each} for row, each in zip(ids, labels, strict=True)])
    assert metrics["eval_loss"] == pytest.approx(trainer.model(ids, labels=labels).loss.item(), abs=1e-5)
    assert metrics["eval_tokens"] == 17


def poisoned(steps):
    model, calls = tiny_model(), iter(range(1, 1000))
    model.model.norm.register_forward_hook(lambda _, __, out: out * math.nan if next(calls) in steps else out)
    return model


def test_a_nan_step_leaves_the_weights_and_the_average_alone(tmp_path):
    seen = Snapshots()
    trainer = trainer_for(tmp_path, poisoned({2}), callbacks=[seen], ema=True)
    with pytest.warns(UserWarning, match="Step 2 is skipped"):
        trainer.train()
    assert_close(seen.weights[1], seen.weights[0], 0)
    assert trainer.weights_are_finite() and trainer.monitor.ema.updates == 3


@pytest.mark.filterwarnings("ignore:Step")
def test_a_diverged_run_stops_and_keeps_its_last_good_checkpoint(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    with pytest.raises(FloatingPointError, match="10 steps in a row"):
        trainer_for(tmp_path, poisoned(range(3, 99)), max_steps=50, **saving).train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]


def test_no_file_holds_the_hub_token(tmp_path):
    trainer = trainer_for(tmp_path, save_strategy="steps", hub_token="hf_not_a_real_token")
    trainer.train()
    assert "hf_not" not in repr(trainer.args)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hf_not_a_real" in path.read_bytes()]


def test_a_classifier_trains_and_reports_its_metrics(tmp_path):
    rows = [{"input_ids": row["input_ids"], "labels": number % 2} for number, row in enumerate(ROWS)]
    trainer = trainer_for(
        tmp_path, tiny_model(GPT2BForSequenceClassification, pad_token_id=0), rows, max_steps=20, learning_rate=3e-3
    )
    trainer.compute_metrics = lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}
    trainer.train()
    assert trainer.evaluate(rows)["eval_accuracy"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ema_decay": 1.0}, "ema_decay"),
        ({"optimizer_bits": 4}, "32 or 8"),
        ({"low_memory": True, "optim": "muon"}, "AdamW only"),
        ({"offload": True, "use_cpu": True}, "no GPU"),
        ({"tp_size": 2}, "does not divide the 1 processes"),
        ({"max_steps": 0}, "no steps"),
        ({"learning_rate": math.nan}, "learning_rate"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(tmp_path, **arguments)
