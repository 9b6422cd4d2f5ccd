"""A run resumes only itself, and a refusal costs neither the model nor the folder anything."""

import copy
import hashlib
import json
import math
import random
import shutil

import datasets
import pytest
import torch
import xxhash
from helpers import assert_close, random_ids, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, default_data_collator

from modeling_gpt2b import GPT2BForSequenceClassification
from modeling_gpt2b.training import fingerprints, resuming
from modeling_gpt2b.training.resuming import OtherRunError
from modeling_gpt2b.training.weights import add_lora


def small(seed=0):
    return tiny_model(seed=seed, num_hidden_layers=1)


def rows(count=8):
    return [{"input_ids": row, "labels": row} for row in random_ids(count, 6).tolist()]


def edited(rows, index):
    return [row | {"labels": [5] * 6} if number == index else row for number, row in enumerate(rows)]


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, rows, shuffles=False):
        self.rows, self.shuffles, self.passes = rows, shuffles, 0

    def __iter__(self):
        self.passes += 1
        return (random.choice(self.rows) if self.shuffles else row for row in self.rows)


def assert_refused(trainer, message, folder):
    weights, files = copy.deepcopy(trainer.model.state_dict()), sorted(folder.rglob("*"))
    with pytest.raises(OtherRunError, match=message):
        trainer.train()
    assert_close(trainer.model.state_dict(), weights, 0)
    assert sorted(folder.rglob("*")) == files


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: add_lora(model, 2)], ids=["full", "lora"])
def test_one_other_starting_value_is_another_run(tmp_path, build, wrap):
    build(wrap(small())).train()
    other = small()
    other.model.embed_tokens.weight.data[-1, -1] += 1e-3
    assert_refused(build(wrap(other)), "starting weights differ", tmp_path)


def test_the_runs_own_weights_resume_it(tmp_path, build, capsys):
    first = build(learning_rate=1e-3)
    first.train()
    whole = copy.deepcopy(first.model.state_dict())
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    for trainer in (first, build(first.model, learning_rate=1e-3), build(loaded, learning_rate=1e-3)):
        capsys.readouterr()
        assert math.isnan(trainer.train().training_loss) and trainer.steps_trained == 0
        assert "trained nothing" in capsys.readouterr().err
        assert_close(trainer.model.state_dict(), whole, 0)
    first.model.load_state_dict(small(1).state_dict())
    assert_refused(first, "starting weights differ", tmp_path)


def test_random_weights_resume_when_asked_to_and_trained_ones_never(tmp_path, build):
    out = tmp_path / "run"
    build(folder=out, learning_rate=1e-3).train()
    assert build(small(1), folder=out, learning_rate=1e-3).train(resume_from_checkpoint=True).global_step == 4
    trained = small(1)
    trained.record_training({"Steps": 1})
    with pytest.raises(OtherRunError, match="starting weights"):
        build(trained, folder=out, learning_rate=1e-3).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("part", ["adapter", "head"])
def test_a_blank_part_needs_no_seed(tmp_path, build, part):
    small().save_pretrained(tmp_path / "base")
    labelled = [row | {"labels": number % 2} for number, row in enumerate(rows())]
    for seed, steps in ((0, 4), (1, 0)):
        torch.manual_seed(seed)
        if part == "adapter":
            model, data = add_lora(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), 2), rows()
        else:
            model, data = GPT2BForSequenceClassification.from_pretrained(tmp_path / "base", pad_token_id=0), labelled
        trainer = build(model, data, tmp_path / "run")
        trainer.train()
        assert trainer.steps_trained == steps


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list], ids=["list", "table"])
def test_one_changed_row_of_many_is_other_data(tmp_path, build, kind):
    data = rows(21_000)
    build(rows=kind(data)).train()
    assert_refused(build(rows=kind(edited(data, 20_001))), "data was", tmp_path)
    assert build(rows=kind(data)).train().global_step == 4


def test_a_huge_dataset_is_compared_in_the_rows_that_the_run_reads(tmp_path, build, monkeypatch):
    monkeypatch.setattr(resuming, "MAX_ROWS_READ_WHOLE", 10)
    data, order = rows(40), {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 4}
    build(rows=data, **order).train()
    assert_refused(build(rows=edited(data, 15), **order), "data was", tmp_path)
    assert build(rows=edited(data, 16), **order).train().global_step == 4


def test_other_parts_and_settings_are_another_run(tmp_path, build):
    def with_sgd(rate, decay=0.5):
        model = small()
        optimizer = torch.optim.SGD(model.parameters(), rate)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: decay**step)
        return build(model, options={"optimizers": (optimizer, schedule)})

    def masking(rows):
        return (batch := default_data_collator(rows)) | {"labels": batch["labels"].clamp(max=3)}

    build().train()
    frozen = small()
    frozen.model.norm.requires_grad_(False)
    assert_refused(build(frozen), "set of trained weights", tmp_path)
    assert_refused(build(options={"data_collator": masking}), "data was", tmp_path)
    assert_refused(build(bf16=True), "precision was no", tmp_path)
    assert_refused(with_sgd(0.1), "custom optimizer", tmp_path)
    first = with_sgd(0.1)
    first.train(start_over=True)
    assert first.train().global_step == with_sgd(0.1).train().global_step == 4
    assert_refused(with_sgd(0.2), "custom optimizer", tmp_path)
    assert_refused(with_sgd(0.1, decay=0.9), "custom schedule", tmp_path)


@pytest.mark.parametrize("finished", [True, False])
def test_a_stream_is_checked_as_it_is_replayed(tmp_path, build, finished):
    data, batch = rows(300), {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 2}
    whole = build(rows=Rows(data), **batch)
    whole.train()
    if not finished:
        shutil.rmtree(tmp_path / "checkpoint-4")
    assert_refused(build(rows=Rows(edited(data, 127)), **batch), "by step 2 the data stream", tmp_path)
    resumed = build(rows=(stream := Rows(data)), **batch)
    resumed.train()
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), 0)
    assert stream.passes == 1


def test_a_stream_that_draws_random_numbers_resumes(tmp_path, build):
    whole = build(rows=Rows(rows(5), shuffles=True))
    whole.train()
    shutil.rmtree(tmp_path / "checkpoint-4")
    resumed = build(rows=Rows(rows(5), shuffles=True))
    resumed.train()
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), 0)


def test_a_stream_resumes_from_a_checkpoint_that_holds_no_hash_of_it(tmp_path, build):
    whole = build(rows=Rows(data := rows(100)))
    whole.train()
    shutil.rmtree(tmp_path / "checkpoint-4")
    path = tmp_path / "checkpoint-2" / "checkpoint.json"
    manifest = json.loads(path.read_text())
    del manifest["stream"], manifest["run"][resuming.WEIGHTS], manifest["run"][resuming.ADAPTER]
    sampled = "None" + "".join(repr(value) for row in data for value in row.values())
    manifest["run"]["data"] = hashlib.sha256(sampled.encode()).hexdigest()
    path.write_text(json.dumps(manifest))
    assert_refused(build(rows=Rows(edited(data, 50))), "data was", tmp_path)
    resumed = build(rows=Rows(data))
    resumed.train()
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), 0)


def hashed(value):
    fingerprints.add_value(digest := xxhash.xxh3_128(), value)
    return digest.digest()


VALUES = st.recursive(
    st.integers() | st.text(max_size=3) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(VALUES, VALUES)
def test_rows_have_one_hash_only_if_they_are_equal(first, second):
    assert hashed(first) == hashed(copy.deepcopy(first))
    assert (hashed(first) == hashed(second)) == (first == second)


@pytest.mark.parametrize("dtype", [torch.long, torch.bfloat16, torch.bool])
def test_a_tensor_is_hashed_by_its_values_in_any_layout(dtype):
    table = torch.eye(3).to(dtype)
    for view in (table.T, table[0, 0], table[:1, 0], table[:0]):
        assert hashed(view) == hashed(view.clone(memory_format=torch.contiguous_format))
    assert hashed(table[:, 0]) != hashed(table[:, 1])


@pytest.mark.parametrize("flags", [["--save-strategy", "no"], ["--save-steps", 4]], ids=str)
def test_overwriting_removes_nothing_until_the_new_run_has_saved(tmp_path, command, gpt2b, flags):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    gpt2b(command(tmp_path, "--save-steps", 2, "--max-steps", 4))
    before, other = contents(), ["--overwrite", "--max-steps", 5, *flags]
    gpt2b(command(tmp_path, *other, "--optim", "adamw_bnb_8bit"), fails=True)
    assert contents() == before
    assert gpt2b(command(tmp_path, *other))["steps_trained_now"] == 5
    steps = {
        path.name[-1]: json.loads((path / "checkpoint.json").read_text()) for path in tmp_path.glob("checkpoint-*")
    }
    assert all(manifest["run"]["max_steps"] == 5 for manifest in steps.values())
    assert ("5" in steps) == ("no" not in flags)
