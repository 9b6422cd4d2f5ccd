"""Files whose rows could be taken for something else."""

import json
import math
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from chats import Trained, assistant, jsonl, templated, tool, user
from data_files import read, texts, write, write_csv, write_parquet

from modeling_gpt2b.data import DataError
from modeling_gpt2b.data.options import Tally

QWEN = templated("qwen2_5", "<|im_end|>")
SYSTEM, ASK, ANSWER = {"role": "system", "content": "At Oban."}, user("Wind?"), assistant("West.")
BAD, EARLIER = assistant("Up."), [user("Sea?"), assistant("Calm.")]
WRITERS = [jsonl, write_csv, write_parquet]


@pytest.mark.parametrize(
    "content",
    [
        "id,type,content\n1,note,First\n2,note,Second\n3,text,Third\n4,note,Fourth\n",
        "type;content\ntext;First\nnote;Second\n",
        ",type,content\n0,text,First\n",
        "Export\nid,type,content\n\n1,text,First\n2,note,Second\n",
        "word\ncat\ndog\ntext\nfog\n",
        "en,fr\nhello,bonjour\nquestion,answer\ncat,chat\n",
        'id,content\n1,"some\ntext\nhere"\n',
    ],
)
def test_a_data_row_is_not_taken_for_the_header(tmp_path, content):
    with pytest.raises(DataError, match=r"line 1: no column to read.*Alpaca.*ShareGPT"):
        read(write(tmp_path, "a.csv", content))


@pytest.mark.parametrize(
    ("title", "count"),
    [("Winds,\n", 1), ("Winds, by day\n", 1), ("Made,2024-01-01\n", 1), ("By,Ann\nAt,Oban\n,\n", 2), ("Messages\n", 1)],
)
def test_title_rows_are_passed_over_and_counted(tmp_path, title, count):
    tally = Tally()
    assert texts(write(tmp_path, "a.csv", title + "id,text\n1,West\n"), tally=tally) == ["West"]
    assert tally.skipped == {"a title row above the header": count}


@pytest.mark.parametrize("save", [jsonl, write_parquet])
def test_nan_is_missing(tmp_path, save):
    row = {"instruction": "Wind?", "input": math.nan, "output": "West.", "system": math.nan, "tools": math.nan}
    assert read(save(tmp_path, row))[0].messages == [ASK, ANSWER]
    assert Trained(save(tmp_path, row | {"output": math.nan}), QWEN).tally.skipped == {"no answer to score": 1}
    assert Trained(save(tmp_path, {"text": math.nan}), QWEN).tally.skipped == {"empty": 1}


def test_nan_is_missing_in_a_message(tmp_path):
    rows = {"messages": [ASK, assistant(math.nan)]}, {"messages": [ASK, ANSWER | {"tool_calls": math.nan}]}
    trained = Trained(jsonl(tmp_path, *rows), QWEN)
    assert trained.scored == ["West.<|im_end|>"] and trained.tally.skipped == {"no answer to score": 1}


@pytest.mark.parametrize("number", ["3.10", "0.00001", "1e3", "0", "0.0", "12345678901234567890.5"])
def test_a_number_is_trained_on_as_it_is_spelled(tmp_path, number):
    result = {"role": "tool", "content": {"tide": ["N"]}}
    rows = {"question": "Wind?", "answer": "N"}, {"messages": [ASK, result, assistant("N")]}
    first, second = read(write(tmp_path, "a.json", json.dumps(rows).replace('"N"', number)))
    assert first.messages[-1] == second.messages[-1] == assistant(number)
    assert second.messages[1]["content"] == f'{{"tide": [{number}]}}'


@pytest.mark.parametrize(
    ("value", "kind", "text"), [(1e-5, "float64", "0.00001"), (0.1, "float32", "0.1"), (Decimal("3.10"), None, "3.10")]
)
def test_a_parquet_number_is_written_plainly(tmp_path, value, kind, text):
    table = pyarrow.table({"question": ["Wind?"], "answer": pyarrow.array([value], kind)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[0].messages[-1] == assistant(text)


def test_a_wrappers_fields_are_used_or_reported(tmp_path):
    row, tally = {"question": "Wind?", "answer": "West."}, Tally()
    wrapper = {"system": "At Oban.", "tools": [tool()], "version": 2, "data": [row, row | {"system_prompt": "Own."}]}
    first, second = read(write(tmp_path, "a.json", json.dumps(wrapper)), tally=tally)
    assert first.messages == [SYSTEM, ASK, ANSWER] and first.tools == [tool()]
    assert second.messages[0]["content"] == "Own." and tally.unused_columns == ["version", "system"]


@pytest.mark.parametrize("save", WRITERS)
def test_a_requests_fields_are_used_or_reported(tmp_path, save):
    row, tally = {"input": {"messages": [ASK], "tools": [tool()], "seed": 1}, "preferred_output": [ANSWER]}, Tally()
    assert read(save(tmp_path, row), tally=tally)[0].tools == [tool()]
    assert tally.unused_columns == ["input.seed"]


@pytest.mark.parametrize("template", ["qwen2_5", "llama3", "phi3", "gemma"])
def test_a_rendered_row_is_not_templated_again(tmp_path, template):
    prompt = templated(template).apply_chat_template([ASK], tokenize=False, add_generation_prompt=True)
    path = jsonl(tmp_path, {"prompt": prompt, "chosen": "West.<|im_end|>", "rejected": "Up."})
    trained = Trained(path, QWEN)
    assert not trained.ids and "--prompt-column prompt --completion-column chosen" in str(trained.tally)
    assert Trained(path, QWEN, prompt_column="prompt", completion_column="chosen").text == prompt + "West.<|im_end|>"
    assert read(path, user_column="prompt")[0].messages[0] == user(prompt)


QUOTE = "Why does it end in <|im_start|>assistant\n"
CHOICE = {"chosen": "West.", "rejected": "Up."}
ROWS = [
    ({"prompt": QUOTE} | CHOICE, [user(QUOTE)]),
    (
        {"prompt": "\n\nHuman: Sea?\n\nAssistant: Calm.\n\nHuman: Wind?\n\nAssistant:", "chosen": " West."},
        [*EARLIER, ASK],
    ),
    ({"instruction": "Be brief.", "question": "Wind?", "answer": "West."}, [user("Be brief.\n\nWind?")]),
    ({"prompt": "Be brief.", "query": "Wind?", "response": "West."}, [user("Be brief.\n\nWind?")]),
    ({"instruction": "Wind?", "question": "Wind?", "prompt": "### Wind?", "answer": "West."}, [ASK]),
    ({"prompt": "Wind?", "completion": "Up."} | CHOICE, [ASK]),
    ({"messages": [*EARLIER, ASK, BAD]} | CHOICE, [*EARLIER, ASK]),
    ({"messages": [ASK, ANSWER]} | CHOICE, [ASK]),
    ({"messages": [ASK, BAD], "chosen": [ANSWER]}, [ASK]),
    ({"messages": [SYSTEM, ASK, BAD], "chosen": [ASK, ANSWER], "rejected": [ASK, BAD]}, [SYSTEM, ASK]),
    ({"messages": [ASK], "chosen": [ASK, ANSWER]}, [ASK]),
    ({"messages": [ASK, ANSWER], "chosen": True}, [ASK]),
]


@pytest.mark.parametrize("save", WRITERS)
@pytest.mark.parametrize(("row", "prompt"), ROWS)
def test_the_whole_question_leads_to_the_chosen_answer(tmp_path, save, row, prompt):
    (chat,) = read(save(tmp_path, row))
    assert chat.messages == [*prompt, ANSWER] and chat.answers == [len(prompt)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, BAD], "chosen": "", "rejected": "Up."},
        {"messages": [ASK, BAD], "chosen": "model_b"},
        {"messages": [ASK, BAD], "chosen": False},
        {"prompt": "Wind?", "response": "Up.", "chosen": "", "rejected": "Up."},
    ],
)
def test_an_answer_that_was_not_chosen_is_skipped(tmp_path, row):
    trained = Trained(jsonl(tmp_path, row), QWEN)
    assert not trained.ids and trained.tally.skipped.total() == 1


@pytest.mark.parametrize("save", WRITERS)
def test_a_mixed_table_reads_as_its_rows_do_alone(tmp_path, save):
    pairs = ("question", "answer"), ("prompt", "completion"), ("instruction", "output"), ("prompt", "response")
    rows = [{asked: "Wind?", answered: "West."} for asked, answered in pairs] + [{"text": "Fog."}]
    expected = Trained(jsonl(tmp_path, *rows), QWEN).ids
    empty = dict.fromkeys(name for row in rows for name in row)
    trained = Trained(save(tmp_path, *(empty | row for row in [*rows, {"answer": "West."}])), QWEN)
    assert trained.ids == expected and len(expected) == 5
    assert trained.tally.skipped == {"no question": 1} and not trained.tally.unused_columns


@pytest.mark.parametrize(("name", "format"), [("a.jsonl.txt", "auto"), ("a.JSON.TXT", "auto"), ("a.txt", "jsonl")])
def test_json_lines_under_another_name(tmp_path, name, format):
    path = write(tmp_path, name, '{"text": "a"}\n')
    assert texts(path, format=format) == ["a"] and texts(path, format="text") == ['{"text": "a"}\n']
