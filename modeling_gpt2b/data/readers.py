"""One streaming reader per file format. Each knows the line it is on, which the `datasets` loaders do not."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from .columns import Columns, Layout, from_arrow
from .examples import Example, Place, Text
from .options import DataError, ReadOptions
from .tokenizing import word_boundary
from .values import JSON, is_blank

BLOCK = 1 << 16
TITLE_ROWS = 20  # how far down a table's header may be
FORMATS = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pyarrow.input_stream(path, compression="zstd"),
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_ONLY_SPACES = re.compile(r"\n[ \t]+(?=\n)")
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


class NotText(DataError):
    """The file holds NUL characters: it is binary, or in a wide encoding."""


def read_file(path: Path, options: ReadOptions, columns: Columns) -> Iterator[Example]:
    suffix = path.suffix.lower()
    inner = path.with_suffix("") if suffix in DECOMPRESSORS else path
    if inner.suffix.lower() == ".txt":  # Notepad adds it to any name
        inner = inner.with_suffix("")
    by_name = FORMATS.get(inner.suffix.lower(), "text")
    kind = by_name if options.format == "auto" else options.format
    name = str(path)
    try:
        with DECOMPRESSORS[suffix](path) if suffix in DECOMPRESSORS else path.open("rb") as raw:
            if kind == "parquet":
                yield from _read_parquet(raw, name, columns)
                return
            stream = io.TextIOWrapper(raw, encoding=options.encoding, errors="surrogateescape")
            blocks = _blocks(stream, name, whole_lines=kind != "text")
            if kind == "text":
                yield from _read_text(blocks, name, options.split_on)
            elif kind in ("json", "jsonl"):
                yield from _read_json(blocks, name, columns, is_lines="jsonl" in (kind, by_name))
            else:
                yield from _read_table(blocks, name, columns, kind)
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
        raise DataError(f"{path} cannot be read as {kind}: {error}") from None


def _blocks(stream: io.TextIOWrapper, name: str, whole_lines: bool) -> Iterator[str]:
    line = 1
    while block := stream.read(BLOCK) + (stream.readline() if whole_lines else ""):
        if ("\0" in block or not block.isascii()) and (bad := _NOT_TEXT.search(block)):
            place = Place(name, line + block.count("\n", 0, bad.start()))
            raise (NotText if line == 1 and "\0" in block else DataError)(
                f"{place}: this is not {stream.encoding.removesuffix('-sig')} text. If it is text, name its encoding "
                "with --encoding (utf-16 or cp1252, say); if it is an archive or a workbook, unpack or export it."
            )
        line += block.count("\n")
        yield block


def _read_text(blocks: Iterable[str], name: str, separator: str | None) -> Iterator[Text]:
    line, opens, held = 1, True, ""

    def take(text: str, closes: bool) -> Iterator[Text]:
        nonlocal line, opens
        place, line = Place(name, line), line + text.count("\n")
        if separator:  # line breaks around a separator belong to neither document
            line += closes * separator.count("\n")
            text = text.lstrip("\n") if opens else text
            text = text.rstrip("\n") if closes else text
        if text.strip() or not (opens and separator):
            yield Text(place, text, opens, closes)
            opens = closes

    for block in blocks:
        held += block
        if separator == "\n\n":
            held = _ONLY_SPACES.sub("\n", held)
        *documents, held = held.split(separator) if separator else [held]
        for document in documents:
            yield from take(document, closes=True)
        if len(held) > 2 * BLOCK:
            cut = word_boundary(held, len(held) - BLOCK, BLOCK // 2)
            yield from take(held[:cut], closes=False)
            held = held[cut:]
    yield from take(held, closes=True)


def _read_json(blocks: Iterator[str], name: str, columns: Columns, is_lines: bool) -> Iterator[Example]:
    values = _json_values(blocks, name)
    first = list(itertools.islice(values, 2))
    for line, row, in_array in itertools.chain(first, values):
        if in_array and is_lines and not isinstance(row, dict):
            raise _list_as_row(name, line)
        is_row = not isinstance(row, dict) or columns.find(key for key in row if not _lists_chats(row[key], columns))
        is_whole_file = len(first) == 1 and not (in_array or is_lines)
        # A row among others may well list its spans or replies. A whole file that does so can be read in two ways.
        keys = _keys_of_rows(row, columns) if isinstance(row, dict) and (is_whole_file or not is_row) else []
        if keys and is_row:
            raise DataError(
                f"{name} is a row itself, and also lists rows under {keys[0]!r}. To read that list, remove "
                f"{' and '.join(map(repr, columns.find(row)[0].needed))} from the top. To read the one row, name the "
                "file .jsonl."
            )
        if len(keys) == 1:  # {"data": [...]}
            shared = {key: value for key, value in row.items() if key != keys[0] and not is_blank(value)}
            for number, item in enumerate(row[keys[0]], 1):
                yield from columns.examples(
                    columns.with_shared(item, shared), Place(name, number, f"line {line}, item")
                )
        else:
            yield from columns.examples(row, Place(name, line))


def _keys_of_rows(value: dict[str, Any], columns: Columns) -> list[str]:
    """The keys that hold lists of rows, and are not columns themselves."""
    taken = {column for layout in columns.find(value) for column in layout.columns.values()}
    lists = {key: items for key, items in value.items() if key not in taken or _lists_chats(items, columns)}
    return [key for key, items in lists.items() if _layouts_of_items(items, columns)]


def _layouts_of_items(value: Any, columns: Columns) -> list[Layout]:
    return columns.find(value[0]) if isinstance(value, list) and value and isinstance(value[0], dict) else []


def _lists_chats(value: Any, columns: Columns) -> bool:
    """A key such as `conversations` holds one chat's messages in some files, and all the chats in others."""
    return isinstance(value, list) and any(layout.kind != "text" for layout in _layouts_of_items(value, columns))


def _list_as_row(name: str, line: int) -> DataError:
    return DataError(
        f"{name}, line {line}: a row must be an object or a string, not a list. Name its parts, as in "
        '{"question": ..., "answer": ...}. A file that is one array of documents must be named .json.'
    )


def _json_values(blocks: Iterator[str], name: str) -> Iterator[tuple[int, Any, bool]]:
    """The items of a JSON array, or values that follow one another as in JSON Lines: (line, value, is an item)."""
    decode = JSON.raw_decode
    held, start, line, in_array = "", 0, 1, False
    array_line, has_rows = 0, False
    while True:
        position = _BETWEEN_ROWS.match(held, start).end()  # type: ignore[union-attr]
        line, start = line + held.count("\n", start, position), position
        if held.startswith("]" if in_array else "[", start):
            if not in_array and (array_line or has_rows):  # only a whole file can be an array of rows
                raise _list_as_row(name, array_line or line)
            start, in_array, array_line = start + 1, not in_array, array_line or line
            continue
        try:
            value, end = decode(held, start)
        except json.JSONDecodeError as error:
            # Blocks end at line ends, so a value that is merely unfinished fails at the very end. Doubling what is
            # held keeps a huge value linear.
            wanted = 1 + (len(held) - start) // BLOCK
            more = "".join(itertools.islice(blocks, wanted)) if error.pos == len(held) else ""
            if more:
                held, start = held[start:] + more, 0
                continue
            if start == len(held) and not in_array:
                return
            cause = "the file ends too early" if error.pos == len(held) else error.msg.removesuffix(" at")
            raise DataError(f"{name}, line {line}: not valid JSON ({cause}). Mend or remove this row.") from None
        except (RecursionError, ValueError):
            raise DataError(
                f"{name}, line {line}: this row nests too deeply or has a huge number. Remove it."
            ) from None
        if array_line and not in_array:
            raise _list_as_row(name, array_line)
        has_rows = True
        yield line, value, in_array
        line, start = line + held.count("\n", start, end), end


def _read_table(blocks: Iterable[str], name: str, columns: Columns, kind: str) -> Iterator[Example]:
    delimiters = {"csv": ",;\t|", "tsv": "\t,;|", "plain-tsv": "\t"}[kind]
    csv.field_size_limit(2**31 - 1)  # the default, 128 KiB, is smaller than many documents
    lines = itertools.chain.from_iterable(map(io.StringIO, blocks))
    top = list(itertools.islice(lines, TITLE_ROWS))
    if not "".join(top).strip():
        return
    header_line, delimiter, header = _find_header(top, name, columns, delimiters)
    for number, line in enumerate(top[: header_line - 1], 1):
        if line.strip(delimiters + ' "\n') and not line.startswith("sep="):
            columns.tally.skip("a title row above the header", Place(name, number))
    reader = csv.reader(
        itertools.chain(top[header_line:], lines),
        delimiter=delimiter if delimiter in top[header_line - 1] else "\0",  # in a lone column, commas are text
        skipinitialspace=len(header) > 1 and all(name.startswith(" ") for name in header[1:]),
        strict=True,
        quoting=csv.QUOTE_NONE if kind == "plain-tsv" else csv.QUOTE_MINIMAL,
    )
    place = Place(name, header_line + 1)
    try:
        for cells in reader:
            if cells == header:
                columns.tally.skip("a row that repeats the header", place)
            elif any(cell.strip() for cell in cells):
                if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
                # Many tab-separated files are written without quoting, and then a quote swallows the rows after it.
                if delimiter == "\t" and len(header) > 1 and any("\n" in cell and "\t" in cell for cell in cells):
                    raise csv.Error("a quoted cell holds what look like further rows")
                yield from columns.examples(dict(zip(header, cells, strict=False)), place, is_table=True)
            place = Place(name, header_line + reader.line_num + 1)
    except csv.Error as error:
        raise DataError(
            f"{place}: malformed row ({error}). Put a cell that holds {delimiter!r}, a quote or a line break in "
            "double quotes, and double the quotes inside it."
            + " If its quotes are just text, pass --format plain-tsv. JSON Lines can hold anything."
            * (delimiter == "\t")
        ) from None


def _find_header(top: list[str], name: str, columns: Columns, delimiters: str) -> tuple[int, str, list[str]]:
    """The header is the first line that names a wanted column, under whichever delimiter makes it do so."""
    tables = {delimiter: [_cells(line, delimiter) for line in top] for delimiter in delimiters}
    advice = ""
    for index, (delimiter, rows) in itertools.product(range(len(top)), tables.items()):
        header = rows[index]
        if not columns.find(header) or (len(header) == 1 and _is_title(index, tables.values(), columns)):
            continue
        if _is_within_table(index, rows, columns):
            advice = f" If line {index + 1} is the header, remove the rows above it."
            break
        names = [cell.strip().lower() for cell in header]
        for column in columns.readable(header):
            if names.count(column.strip().lower()) > 1:
                raise DataError(f"{name}, line {index + 1}: two columns are named {column!r}. Rename one.")
        return index + 1, delimiter, header
    raise columns.missing(re.split(f"[{delimiters}]", top[0].strip()), Place(name, 1), advice)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.rstrip("\n")], delimiter=delimiter), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _is_title(index: int, tables: Iterable[list[list[str]]], columns: Columns) -> bool:
    """Whether a lone word such as Conversations stands above a wider table with a header of its own."""
    below = ([row for row in rows[index + 1 :] if row][:2] for rows in tables)
    headers = (rows[0] for rows in below if len(rows) == 2 and len(rows[0]) >= len(rows[1]) > 1)
    return any(columns.find(header) and _could_be_names(header) for header in headers)


def _is_within_table(index: int, rows: list[list[str]], columns: Columns) -> bool:
    """Whether a table began above this row, which then only happens to hold a word such as "text".

    Titles are narrower than their table, or an empty row sets them apart. One wide title is told by what it holds.
    """
    row = rows[index]
    wide = [above for above in rows[:index] if len(above) >= len(row) and sum(map(bool, above)) > 1]
    if not index or (not rows[index - 1] and any(rows[index + 1 : index + 2]) and _could_be_names(row)):
        return False
    if not wide:
        return len(row) == 1 and sum(map(bool, rows[:index])) > 2  # a lone column is no wider than its titles
    is_surely_header = len(row) == 1 or len(columns.readable(row)) > 1
    return len(wide) > 1 or not (is_surely_header or (_could_be_names(row) and not _could_be_names(wide[0])))


def _could_be_names(cells: list[str]) -> bool:
    """Numbers and dates begin with a digit, and a sentence goes on with a space after its comma."""
    return not any(cell[:1].isdigit() or cell[:1].isspace() for cell in cells)


def _read_parquet(raw: Any, name: str, columns: Columns) -> Iterator[Example]:
    table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    names = table.schema_arrow.names
    wanted = columns.readable(names)
    if not wanted:
        raise columns.missing(names, Place(name, 1, "row"))
    for column in names:
        if column not in wanted:
            columns.tally.leave_unused(column)
    size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
    count = min(max(64 * BLOCK * table.metadata.num_rows // max(size, 1), 1), 256)  # fewer where rows are long
    batches = table.iter_batches(count, columns=wanted)
    rows = itertools.chain.from_iterable(map(_rows_of_batch, batches))
    for number, row in enumerate(rows, 1):
        yield from columns.examples(from_arrow(row), Place(name, number, "row"))


def _rows_of_batch(batch: pyarrow.RecordBatch) -> list[dict[str, Any]]:
    for index, field in enumerate(batch.schema):
        if field.type == pyarrow.float32():  # widened directly, 0.1 would become 0.10000000149011612
            batch = batch.set_column(index, field.name, batch[index].cast("string").cast("float64"))
    return batch.to_pylist(maps_as_pydicts="lossy")
