import bz2
import csv
import gzip
import io
import json
import lzma
import re

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
from data_files import read, texts, write
from hypothesis import given, settings
from hypothesis import strategies as st

from modeling_gpt2b.data import DataError, readers
from modeling_gpt2b.data.options import Tally

TEXTS = ["plain", 'with, a comma; and "quotes"', "two\nlines", "NA", "007", "灯塔 é"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return out.getvalue()


FILES = {
    "a.jsonl": JSONL,
    "upper.JSONL": JSONL.replace('"text"', '"Text"'),
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "lines.json": JSONL.rstrip(),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "tagged.json": json.dumps({"tags": ["a"], "authors": [{"name": "b"}], "data": ROWS}),
    "spans.json": "\n".join(json.dumps(row | {"spans": [{"text": "a"}]}) for row in ROWS),
    "a.csv": table(),
    "semicolons.csv": "sep=;\n" + table(";"),
    "titled.csv": "My export,\n,\n" + table(header=("ID", " Text ")) + ",\n\n",
    "spaced.csv": re.sub(r"(?m)^(id|\d),", r"\1, ", table()),
    "lone-column.csv": 'text\nplain\nwith, a comma; and "quotes"\n"two\nlines"\nNA\n007\n灯塔 é\n',
    "a.tsv": table("\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("windows", [False, True])
def test_every_form_of_a_file_gives_the_same_documents(tmp_path, name, windows):
    content = "\ufeff" + FILES[name].replace("\n", "\r\n") if windows else FILES[name]
    assert texts(write(tmp_path, name, content)) == TEXTS


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_are_read_and_cut_ones_named(tmp_path, suffix, compress):
    packed = compress(JSONL.encode())
    assert texts(write(tmp_path, f"a.jsonl.{suffix}", packed)) == TEXTS
    with pytest.raises(DataError, match=f"cut.jsonl.{suffix}"):
        read(write(tmp_path, f"cut.jsonl.{suffix}", packed[:-12]))


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == TEXTS
    with pytest.raises(DataError, match=r"'body'; found \['id', 'text'\]"):
        read(tmp_path / "a.parquet", text_column="body")


def test_a_text_file_is_one_document_unless_it_is_split(tmp_path):
    path = write(tmp_path, "a.py", "one\r\n\r\n\r\n  two\r\nmore\r\n")
    assert texts(path) == ["one\n\n\n  two\nmore\n"]
    assert texts(path, split_on=r"\n\n") == ["one", "  two\nmore"]
    assert texts(write(tmp_path, "b.txt", "one\n \t\ntwo"), split_on=r"\n\n") == ["one", "two"]


def test_folders_and_globs_skip_hidden_and_binary_files(tmp_path):
    for name, content in {"b.txt": "b", "deep/a.md": "a", ".git/x": "x", "logo.png": b"\x89PNG\0\0"}.items():
        write(tmp_path, name, content)
    tally = Tally()
    assert [example.text for example in read(tmp_path, tally=tally)] == ["b", "a"]
    assert "binary" in str(tally) and "logo.png" in str(tally)
    assert texts(tmp_path / "**" / "*.md") == ["a"]
    with pytest.raises(DataError, match="No file or folder matches"):
        read(tmp_path / "*.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: not valid JSON"),
        ("a.json", '[{"text": "a"},\n', "ends too early"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', r"line 2: no column.*\['body'\].*--text-column"),
        ("a.json", '{"text": "About", "data": [{"text": "a"}]}', "also lists rows under 'data'.*remove 'text'"),
        pytest.param("a.jsonl", '"a"\n' + '{"a":' * 10**5, "line 2: this row nests too deeply", id="deep"),
        pytest.param("a.jsonl", '{"id": ' + "9" * 10**4 + "}", "line 1: .*huge number", id="long"),
        ("a.jsonl", '{"prompt": "a"}\n', "line 1: no column"),
        ("a.jsonl", '{"text": ["a"]}\n', "line 1: 'text' must hold text"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: 'text' holds half a character"),
        ("a.jsonl", '{"messages": [{"speaker": "gpt", "value": "a"}]}\n', "line 1: a message needs"),
        ("a.jsonl", '["Wind?", "West."]\n', "line 1: a row must be an object or a string, not a list"),
        ("a.json", '\n["Wind?", "West."]\n["Oil?", "Low."]\n', "line 2: .*not a list"),
        ("a.jsonl", '{"text": "a"}\n[{"text": "b"}]\n', "line 2: .*not a list"),
        ("a.jsonl", '[{"text": "a"}]\n{"text": "b"}\n', "line 1: .*not a list"),
        ("a.json", '[\n["Wind?", "West."]]', "line 2: a row must be an object"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,b,c\n', "a.csv, line 4: malformed row"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2: malformed row"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", "id,body\n1,a\n", r"found \['id', 'body'\]"),
        ("a.txt", "fine\ncafé".encode("cp1252"), "a.txt, line 2: this is not utf-8 text.*--encoding"),
        ("a.txt", "wide".encode("utf-16"), "not utf-8 text"),
        ("a.parquet", "text", "a.parquet cannot be read as parquet"),
    ],
)
def test_a_malformed_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(write(tmp_path, name, content))


def test_a_named_encoding(tmp_path):
    assert texts(write(tmp_path, "a.csv", table().encode("utf-16")), encoding="utf-16") == TEXTS


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text('ab "\\\n,[]{}é', min_size=1).map(lambda text: f"x{text}x"), max_size=8), st.booleans())
def test_rows_do_not_depend_on_where_blocks_end(tmp_path_factory, documents, indent):
    folder = tmp_path_factory.mktemp("blocks")
    rows = [{"text": document} for document in documents]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK", 8)
        assert texts(write(folder, "a.json", json.dumps(rows, indent=indent or None))) == documents
        parts = read(write(folder, "a.txt", "<end>".join(documents)), split_on="<end>")
    assert "".join(part.text + "|" * part.closes for part in parts).replace("\n", "") == "".join(
        document.replace("\n", "") + "|" for document in documents
    )


def test_a_quote_in_an_unquoted_tsv_swallows_no_rows(tmp_path):
    path = write(tmp_path, "a.tsv", 'id\ttext\n1\t"Open\n2\tthird\n3\tsize 5"\n')
    with pytest.raises(DataError, match=r"line 2.*plain-tsv"):
        texts(path)
    assert texts(path, format="plain-tsv") == ['"Open', "third", 'size 5"']


def test_a_turn_of_weight_zero_is_not_an_answer(tmp_path):
    turns = [{"role": "assistant", "content": "a", "weight": weight} for weight in (0, 1)]
    assert read(write(tmp_path, "a.jsonl", json.dumps({"messages": turns})))[0].answers == [1]


def test_a_tool_call_that_the_template_drops_is_refused(tmp_path, bpe, prepare):
    bpe.chat_template = "{% for message in messages %}<{{ message.role }}>{{ message.content }}</>{% endfor %}"
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}]
    with pytest.raises(DataError, match="tool calls"):
        prepare(write(tmp_path, "a.jsonl", json.dumps({"messages": turns})))


def test_a_lone_line_may_list_its_spans(tmp_path):
    assert texts(write(tmp_path, "a.jsonl", '{"text": "a b", "spans": [{"text": "a"}]}')) == ["a b"]


def test_max_documents_counts_whole_documents_across_files(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK", 8)
    parts = texts(write(tmp_path, "a.txt", "word " * 20), write(tmp_path, "b.jsonl", JSONL), max_documents=2)
    assert len(parts) > 2 and "".join(parts) == "word " * 20 + TEXTS[0]


WRITERS = {
    "a.jsonl": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode(),
    "a.json": lambda rows: json.dumps({"data": rows}, indent=1).encode(),
    "a.jsonl.gz": lambda rows: gzip.compress(WRITERS["a.jsonl"](rows), mtime=0),
    "a.csv": lambda rows: written_by(pyarrow.csv.write_csv, rows),
    "a.parquet": lambda rows: written_by(pyarrow.parquet.write_table, rows),
}


def written_by(writer, rows):
    writer(pyarrow.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


@pytest.mark.parametrize("name", WRITERS)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")), min_size=1))
def test_any_text_is_read_as_it_was_written(tmp_path_factory, name, documents):
    rows = [{"id": number, "text": document} for number, document in enumerate(documents)]
    assert texts(write(tmp_path_factory.mktemp("any"), name, WRITERS[name](rows))) == documents


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=100)
@given(
    st.integers(0, 2000),
    st.sampled_from([0, 1, 9, 10**4]),
    st.binary(max_size=3) | st.text('"\\,\n[]{}').map(str.encode),
)
def test_a_damaged_file_gives_text_or_is_named(tmp_path_factory, name, place, removed, inserted):
    data = bytearray(WRITERS[name](ROWS))
    data[place % len(data) : place % len(data) + removed] = inserted
    try:
        assert all(isinstance(text, str) for text in texts(write(tmp_path_factory.mktemp("damaged"), name, data)))
    except DataError as error:
        assert name in str(error)


KEYS = st.sampled_from(["text", "prompt", "completion", "messages", "role", "content", "tools", "tool_calls", "data"])
VALUES = st.recursive(
    st.none() | st.integers(0, 1) | st.sampled_from(["", "a", "user", "assistant", "[1]"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
TURNS = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant"])}, optional={"content": VALUES, "tool_calls": VALUES}
)


@settings(max_examples=150)
@given(st.dictionaries(KEYS, VALUES | st.lists(TURNS, max_size=3), max_size=3), st.sampled_from(["a.json", "a.jsonl"]))
def test_a_row_of_any_form_is_read_or_named(tmp_path_factory, row, name):
    try:
        assert read(write(tmp_path_factory.mktemp("row"), name, json.dumps(row)))
    except DataError as error:
        assert name in str(error)
