import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from modeling_gpt2b.data import DataError, Source, WindowCollator, prepare_data, readers, train_tokenizer
from modeling_gpt2b.data.tokenizer import PLAIN_CHAT_TEMPLATE

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def jsonl(folder, rows, name="rows.jsonl"):
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def targets(dataset):
    return [token for window in dataset for token in window["labels"].tolist() if token != -100]


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]}


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(2, 30))
def test_each_token_after_a_documents_first_is_a_target_once(tmp_path, bpe, prepare, sizes, max_length):
    documents = ["the lamp" + " sea" * size for size in sizes]
    data = prepare(jsonl(tmp_path, [{"text": text} for text in documents]), max_length=max_length).train
    assert targets(data) == [token for text in documents for token in [*bpe.encode(text)[1:], bpe.eos_token_id]]
    for window in data:
        ids, positions = window["input_ids"], window["position_ids"]
        assert len(ids) <= max_length
        assert torch.equal(positions[1:], torch.where(ids[:-1] == bpe.eos_token_id, 0, positions[:-1] + 1))


def test_a_long_file_read_in_parts_gives_the_whole_files_tokens(story, bpe, prepare, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK", 128)
    data = prepare(story)
    assert targets(data.train) == [*bpe.encode(story.read_text())[1:], bpe.eos_token_id]
    assert "1 documents" in data.summary


def test_only_completions_and_their_end_are_scored(tmp_path, bpe, prepare):
    rows = [{"prompt": "Wind? ", "completion": "West"}, {"prompt": "Sea?", "completion": " Calm"}]
    assert bpe.decode(targets(prepare(jsonl(tmp_path, rows)).train)) == "West<|endoftext|> Calm<|endoftext|>"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, "user<|im_end|>Calm<|im_end|><|endoftext|>"),
        (PLAIN_CHAT_TEMPLATE, "user<|endoftext|>Calm<|endoftext|>"),
        ("{% for m in messages %}{{ m.role }}>{{ m.content }}\n{% endfor %}", "user\nCalm\n<|endoftext|>"),
    ],
)
def test_only_answers_are_scored_under_a_template_without_markers(tmp_path, bpe, prepare, template, expected):
    bpe.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    bpe.chat_template = template
    data = prepare(jsonl(tmp_path, [chat("Calm", "user", "Sea?", "Calm", "Thanks")]), max_length=128)
    assert bpe.decode(targets(data.train)) == expected


def test_a_prompt_of_messages_is_context_only(tmp_path, bpe, prepare):
    bpe.chat_template = PLAIN_CHAT_TEMPLATE
    messages = chat("a", "b", "c", "d")["messages"]
    data = prepare(jsonl(tmp_path, [{"prompt": messages[:3], "completion": messages[3:]}]))
    assert bpe.decode(targets(data.train)) == "d<|endoftext|>"


def test_chats_stay_whole_and_those_that_cannot_are_counted(tmp_path, bpe, prepare):
    bpe.chat_template = PLAIN_CHAT_TEMPLATE
    data = prepare(jsonl(tmp_path, [chat("Sea?", "Calm")] * 5 + [chat("Sea?", "Calm " * 99), chat("Hello?")]))
    assert all(bpe.decode(window["input_ids"]).startswith("User:") for window in data.train)
    assert bpe.decode(targets(data.train)) == "Calm<|endoftext|>" * 5
    assert "skipped 1: chat or pair longer than 64" in data.summary and "line 6" in data.summary
    assert "skipped 1: no answer" in data.summary


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        ([{"text": " "}], "is empty"),
        ([{"prompt": "a", "completion": ""}], "no token to score"),
        ([chat("a", "b")], "no chat template"),
    ],
)
def test_useless_data_is_refused(tmp_path, prepare, rows, message):
    with pytest.raises(DataError, match=message):
        prepare(jsonl(tmp_path, rows))


def test_a_split_is_held_out_from_all_over_the_data_and_never_trained_on(tmp_path, bpe, prepare):
    data = prepare(jsonl(tmp_path, [{"prompt": "Day", "completion": f" {day}"} for day in range(2000)]), held_out=0.05)
    train, held = (
        [int(day) for day in bpe.decode(targets(part), skip_special_tokens=True).split()]
        for part in (data.train, data.held_out)
    )
    assert sorted(train + held) == list(range(2000))
    assert 80 < len(held) < 130 and min(held) < 500 and max(held) > 1500


def test_a_single_document_gives_a_held_out_split(story, prepare):
    data, whole = prepare(story, held_out=0.05, max_length=1024), targets(prepare(story).train)
    train, held = targets(data.train), targets(data.held_out)
    assert train == whole[: len(train)] and held == whole[len(train) + 1 :]
    assert len(held) == pytest.approx(0.05 * len(whole), abs=2)


def test_sources_are_mixed_by_weight_and_each_is_gone_through_evenly(tmp_path, story, bpe):
    sources = [Source([story]), Source([jsonl(tmp_path, [{"text": "fog " * 100}])])]
    data = prepare_data(sources, bpe, 32, weights=[1, 3], held_out=0, cache_dir=tmp_path).train
    first_size = len(data.parts[0][1])
    seen = Counter(np.concatenate([data.epoch_order(epoch, seed=0) for epoch in range(8)]).tolist())
    of_first = [seen[index] for index in range(first_size)]
    assert sum(of_first) / seen.total() == pytest.approx(0.25, abs=0.01)
    assert max(of_first) - min(of_first) <= 1


def test_padding_is_a_document_with_nothing_to_score(story, prepare):
    data = pickle.loads(pickle.dumps(prepare(story).train))
    batch, used = WindowCollator()([data[0], data[-1]]), len(data[-1]["labels"])
    assert used < 64 and batch["position_ids"][1, used] == 0 and (batch["labels"][1, used:] == -100).all()
    assert torch.equal(batch["input_ids"][0], data[0]["input_ids"])


def test_the_cache_follows_the_content(tmp_path, prepare):
    first, second, third = (prepare(jsonl(tmp_path, [{"text": text}])).train for text in ("fog", "sea", "fog"))
    assert first.fingerprint == third.fingerprint != second.fingerprint


def test_a_trained_tokenizer_suits_its_data_and_can_write_anything(tmp_path):
    text = "灯塔的光照着海面，船安全地过去了。" * 50
    tokenizer = train_tokenizer([Source([jsonl(tmp_path, [{"text": text}])])], 300)
    assert len(tokenizer) <= 300 and len(tokenizer.encode(text)) < len(text) / 2
    assert tokenizer.decode(tokenizer.encode("def f():\n\treturn 'é'")) == "def f():\n\treturn 'é'"
