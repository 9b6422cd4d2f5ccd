"""Rows as people have them."""

import json

import pytest
from chats import Trained, assistant, call, jsonl, templated, tool, user
from checkpoints import our_model, saved
from data_files import write_csv, write_parquet
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2b_cli import main
from modeling_gpt2b.data import DataError, ReadOptions
from modeling_gpt2b.data.encoding import Encoder
from modeling_gpt2b.data.template import PLAIN_CHAT_TEMPLATE

QWEN = templated("qwen2_5", "<|im_end|>")
SYSTEM, ASK, ANSWER = {"role": "system", "content": "At Oban."}, user("Wind?"), assistant("West.")
BAD = assistant("Up.")
EARLIER = [user("Sea?"), assistant("Calm.")]
CALLING = assistant("", tool_calls=[call({"port": "Oban"})])
WITH_TOOL = [ASK, CALLING, {"role": "tool", "content": '{"tide": 3}'}, ANSWER]
FUNCTION = {"arguments": '{"port": "Oban"}', "name": "tide"}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def share_gpt(**turns):
    return [{"from": speaker, "value": value} for speaker, value in turns.items()]


# A row, the conversation that it means, and how many of that one's last answers are scored.
ROWS = {
    "alpaca": ({"instruction": "Wind?", "input": "", "output": "West.", "text": "### ..."}, [ASK, ANSWER], 1),
    "alpaca with input": (
        {"instruction": "Wind?", "input": "Oban", "output": "West."},
        [user("Wind?\n\nOban"), ANSWER],
        1,
    ),
    "dolly": ({"instruction": "Wind?", "context": "Oban", "response": "West."}, [user("Wind?\n\nOban"), ANSWER], 1),
    "history": (
        {"instruction": "Wind?", "output": "West.", "history": [["Sea?", "Calm."]]},
        [*EARLIER, ASK, ANSWER],
        2,
    ),
    "table": ({"Question": "Wind?", " Answer": "West."}, [ASK, ANSWER], 1),
    "number": ({"question": "Wind?", "answer": 7}, [ASK, assistant("7")], 1),
    "orca": ({"system_prompt": "At Oban.", "question": "Wind?", "response": "West."}, [SYSTEM, ASK, ANSWER], 1),
    "sharegpt": ({"conversations": share_gpt(system="At Oban.", human="Wind?", gpt="West.")}, [SYSTEM, ASK, ANSWER], 1),
    "system column": ({"system": "At Oban.", "messages": [ASK, ANSWER]}, [SYSTEM, ASK, ANSWER], 1),
    "system twice": ({"system": "At Oban.", "messages": [SYSTEM, ASK, ANSWER]}, [SYSTEM, ASK, ANSWER], 1),
    "developer": ({"messages": [SYSTEM | {"role": "developer"}, ASK, ANSWER]}, [SYSTEM, ASK, ANSWER], 1),
    "parts": ({"messages": [user(parts("Wi", "nd?")), assistant(parts("West."))]}, [ASK, ANSWER], 1),
    "refusal": ({"messages": [ASK, assistant(None, refusal="West.")]}, [ASK, ANSWER], 1),
    "greeting": ({"messages": [assistant("Hello."), ASK, ANSWER]}, [assistant("Hello."), ASK, ANSWER], 1),
    "good label": ({"prompt": [ASK], "completion": [ANSWER], "label": True}, [ASK, ANSWER], 1),
    "answer in a list": ({"prompt": "Wind?", "completion": [ANSWER]}, [ASK, ANSWER], 1),
    "chosen text": ({"prompt": "Wind?", "chosen": "West.", "rejected": "Up."}, [ASK, ANSWER], 1),
    "chosen list": ({"prompt": "Wind?", "chosen": [ANSWER], "rejected": [BAD]}, [ASK, ANSWER], 1),
    "chosen repeats": ({"prompt": "Wind?", "chosen": [ASK, ANSWER], "rejected": [ASK, BAD]}, [ASK, ANSWER], 1),
    "chosen alone": ({"chosen": [*EARLIER, ASK, ANSWER], "rejected": [*EARLIER, ASK, BAD]}, [*EARLIER, ASK, ANSWER], 1),
    "chosen transcript": ({"chosen": "\n\nHuman: Wind?\n\nAssistant: West.", "rejected": "x"}, [ASK, ANSWER], 1),
    "chosen sharegpt": (
        {"conversations": share_gpt(human="Wind?"), "chosen": share_gpt(gpt="West.")[0]},
        [ASK, ANSWER],
        1,
    ),
    "openai preference": ({"input": {"messages": [ASK]}, "preferred_output": [ANSWER]}, [ASK, ANSWER], 1),
    "tool calls": (
        {"messages": [ASK, assistant(None, tool_calls=[{"function": FUNCTION}]), *WITH_TOOL[2:]], "tools": [tool()]},
        WITH_TOOL,
        2,
    ),
    "function call": (
        {
            "messages": [ASK, assistant(None, function_call=FUNCTION), WITH_TOOL[2] | {"role": "function"}, ANSWER],
            "functions": [tool()["function"]],
        },
        WITH_TOOL,
        2,
    ),
    "sharegpt call": (
        {
            "conversations": share_gpt(
                human="Wind?", function_call=json.dumps(FUNCTION), observation={"tide": 3}, gpt="West."
            ),
            "tools": json.dumps([tool()["function"]]),
        },
        WITH_TOOL,
        2,
    ),
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("write", [jsonl, write_csv, write_parquet])
def test_a_row_gives_the_tokens_of_its_conversation_in_any_format(tmp_path, name, write):
    row, messages, answers = ROWS[name]
    if write is write_parquet and name == "sharegpt call":
        row = row | {"conversations": json.dumps(row["conversations"])}  # a column has one type
    trained = Trained(write(tmp_path, row), QWEN)
    expected = QWEN.apply_chat_template(messages, tools=[tool()] if CALLING in messages else None)["input_ids"]
    assert trained.ids == [expected[:-1]]  # less the line break after the end token
    assert len(trained.scored) == answers and trained.scored[-1] == messages[-1]["content"] + "<|im_end|>"


def test_parquet_adds_no_other_rows_keys_to_a_call_or_a_tool(tmp_path):
    rows = [
        {"messages": [ASK, assistant(None, tool_calls=[call({name: "Oban"})])], "tools": [tool(argument=name)]}
        for name in ("port", "town")
    ]
    assert Trained(write_parquet(tmp_path, *rows), QWEN).ids == Trained(jsonl(tmp_path, *rows), QWEN).ids


@pytest.mark.parametrize("write", [jsonl, write_csv, write_parquet])
@pytest.mark.parametrize("labels", [(True, False), (1, 0)])
def test_bad_answers_are_counted_and_other_columns_named(tmp_path, write, labels):
    rows = [
        {"id": 1, "prompt": "Wind?", "completion": text, "label": label}
        for text, label in zip("WU", labels, strict=True)
    ]
    trained = Trained(write(tmp_path, *rows), QWEN)
    assert trained.text == "Wind?W<|im_end|>" and trained.tally.unused_columns == ["id"]
    assert "skipped 1: its label marks a bad answer" in str(trained.tally)
    assert len(Trained(write(tmp_path, *rows), QWEN, ignore_columns=["Label"]).ids) == 2
    assert len(Trained(write(tmp_path, *({"text": "a", "label": label} for label in labels)), QWEN).ids) == 2


def test_what_is_left_out_of_a_chat_is_reported(tmp_path):
    picture = user([{"type": "image_url", "image_url": {"url": "a.png"}}, *parts("Wind?")])
    rows = {"messages": [picture, ANSWER]}, {"messages": [ASK | {"name": "Ann"}, ANSWER, user("Thanks")], "id": 3}
    report = str(Trained(jsonl(tmp_path, *rows), QWEN).tally)
    assert "1 documents" in report and "not text ('image_url')" in report and "what follows a chat's last" in report
    assert "columns not used: 'id', 'messages.name'" in report


def test_named_columns_are_a_chat_or_a_literal_join(tmp_path):
    path = jsonl(tmp_path, {"Frage": "Wind?", "Antwort": "West."})
    chat = Trained(path, QWEN, user_column="frage", assistant_column="antwort")
    assert chat.text + "\n" == QWEN.apply_chat_template([ASK, ANSWER], tokenize=False)
    assert Trained(path, QWEN, prompt_column="frage", completion_column="antwort").text == "Wind?West.<|im_end|>"
    with pytest.raises(DataError, match="--user-column"):
        Trained(path, QWEN)
    with pytest.raises(DataError, match="one pair or the other"):
        ReadOptions(user_column="a", completion_column="b")


def test_a_base_model_learns_questions_as_chat_will_ask_them_unless_the_row_has_a_text(tmp_path, bpe):
    row = {"instruction": "Wind?", "output": "West."}
    trained = Trained(jsonl(tmp_path, row), bpe)
    assert trained.text == "User: Wind?\nAssistant: West.<|endoftext|>" and trained.scored == [" West.<|endoftext|>"]
    assert Trained(jsonl(tmp_path, row | {"text": "Fog."}), bpe).text == "Fog.<|endoftext|>"


def test_a_file_may_keep_all_its_chats_under_conversations(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"conversations": [{"messages": [ASK, ANSWER]}] * 2}))
    assert Trained(tmp_path / "a.json", QWEN).scored == ["West.<|im_end|>"] * 2


def test_a_template_without_tools_is_refused_and_the_one_offered_has_them(tmp_path):
    tokenizer = templated("smollm2", "<|im_end|>")
    answer = CALLING | {"content": "Let me look.", "reasoning_content": "Ask."}
    path = jsonl(tmp_path, {"messages": [ASK, ANSWER]}, {"messages": [ASK, answer], "tools": [tool()]})
    with pytest.raises(DataError, match=r"line 2: .* does not write tool calls.*'plain'"):
        Trained(path, tokenizer)
    tokenizer.chat_template = PLAIN_CHAT_TEMPLATE
    assert Trained(path, tokenizer).scored[1] == (
        '<think>\nAsk.\n</think>\n\nLet me look.\n<tool_call>{"name": "tide", "arguments": {"port": "Oban"}}'
        "</tool_call><|im_end|>"
    )


def test_reasoning_may_be_a_column_or_a_part(tmp_path):
    answer = assistant([{"type": "thinking", "thinking": "Vane."}, *parts("West.")])
    rows = {"question": "Wind?", "reasoning": "Vane.", "answer": "West."}, {"messages": [ASK, answer]}
    path = jsonl(tmp_path, *rows)
    assert Trained(path, templated("qwen3", "<|im_end|>")).scored == ["<think>\nVane.\n</think>\n\nWest.<|im_end|>"] * 2
    assert "skipped 2: the chat template leaves out reasoning" in str(Trained(path, QWEN).tally)


def test_a_broken_template_stops_the_run(tmp_path, bpe):
    bpe.chat_template = "{% for message in messages %}"
    with pytest.raises(DataError, match="chat template fails"):
        Trained(jsonl(tmp_path, {"text": "a"}, {"messages": [ASK, ANSWER]}), bpe)


def test_a_dropped_message_is_noticed_though_its_text_recurs(tmp_path):
    path = jsonl(tmp_path, {"messages": [ASK, {"role": "tool", "content": "West."}, ANSWER]})
    assert "leaves out a message of role tool" in str(Trained(path, templated("phi3")).tally)


KEYS = ["messages", "conversations", "prompt", "completion", "question", "answer", "chosen", "rejected", "input"]
KEYS += ["history", "system", "tools", "functions", "label", "reasoning", "text"]
FIELDS = ["role", "content", "type", "text", "name", "function", "arguments", "parameters", "properties", "messages"]
JUNK = st.recursive(
    st.sampled_from([None, 0, 1, False, "", "a", "user", "text", "{}", "[1]", "</think>", "\ud83d"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=3),
    max_leaves=5,
)
CALLS = st.lists(st.fixed_dictionaries({"name": st.just("f")}, optional={"arguments": JUNK, "parameters": JUNK}))
TURN = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "function_call"]), "content": st.just("a") | JUNK},
    optional={"tool_calls": CALLS | JUNK, "thinking": JUNK, "name": JUNK},
)
CELL = JUNK | CALLS | st.lists(st.sampled_from([ASK, ANSWER, CALLING]) | TURN, max_size=4)
ENCODER = Encoder(QWEN, None)


@settings(max_examples=200)
@given(st.sampled_from([row for row, *_ in ROWS.values()]), st.dictionaries(st.sampled_from(KEYS), CELL, max_size=2))
def test_a_row_of_any_form_is_trained_on_or_counted_or_named(tmp_path_factory, row, changes):
    try:
        trained = Trained(jsonl(tmp_path_factory.getbasetemp(), row | changes), QWEN, ENCODER)
    except DataError as error:
        assert "rows.jsonl, line 1" in str(error)
    else:
        assert trained.runs or trained.tally.skipped


def test_train_and_evaluate_take_the_column_flags(tmp_path, capsys):
    tokenizer = templated("smollm2", "<|im_end|>")
    base = saved(our_model(vocab_size=len(tokenizer), max_position_embeddings=256), tmp_path / "base", tokenizer)
    path = write_csv(tmp_path, *[{"Frage": "Wind?", "Antwort": "West.", "label": 0}] * 4)
    data = ["--data", str(path), "--user-column", "Frage", "--assistant-column", "Antwort", "--ignore-columns", "label"]
    run = ["--output-dir", str(tmp_path / "run"), "--cache-dir", str(tmp_path / "cache"), "--max-steps", "1"]
    assert main(["train", "--model", str(base), *data, *run]) == 0
    shown = capsys.readouterr().err
    assert "⟦West.<|im_end|>⟧" in shown and "columns not used: 'label'" in shown
    assert main(["evaluate", str(base), *data, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["tokens"], report["unused_columns"]) == (4 * (len("West.") + 1), ["label"])
