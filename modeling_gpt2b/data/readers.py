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

BLOCK = 1 << 16
TITLE_ROWS = 20  # how far down a table's header may be
FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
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
    inner_suffix = path.with_suffix("").suffix.lower() if suffix in DECOMPRESSORS else suffix
    kind = FORMATS.get(inner_suffix, "text") if options.format == "auto" else options.format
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
            elif kind == "json":
                yield from _read_json(blocks, name, columns, is_lines=inner_suffix in (".jsonl", ".ndjson"))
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
            for number, item in enumerate(row[keys[0]], 1):
                yield from columns.examples(item, Place(name, number, f"line {line}, item"))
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
    decode = json.JSONDecoder().raw_decode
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
            if any(cell.strip() for cell in cells) and cells != header:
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
    for (number, line), delimiter in itertools.product(enumerate(top, 1), delimiters):
        header = next(csv.reader([line.rstrip("\n")], delimiter=delimiter), [])
        if layouts := columns.find(header):
            names = [cell.strip().lower() for cell in header]
            for column in itertools.chain.from_iterable(layout.columns.values() for layout in layouts):
                if names.count(column.strip().lower()) > 1:
                    raise DataError(f"{name}, line {number}: two columns are named {column!r}. Rename one.")
            while not header[-1].strip():
                header.pop()
            return number, delimiter, header
    raise columns.missing(re.split(f"[{delimiters}]", top[0].strip()), Place(name, 1))


def _read_parquet(raw: Any, name: str, columns: Columns) -> Iterator[Example]:
    table = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    names = table.schema_arrow.names
    wanted = {column for layout in columns.find(names) for column in layout.columns.values()}
    if not wanted:
        raise columns.missing(names, Place(name, 1, "row"))
    for column in names:
        if column not in wanted:
            columns.tally.leave_unused(column)
    size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
    count = min(max(64 * BLOCK * table.metadata.num_rows // max(size, 1), 1), 256)  # fewer where rows are long
    batches = table.iter_batches(count, columns=[column for column in names if column in wanted])
    rows = itertools.chain.from_iterable(batch.to_pylist(maps_as_pydicts="lossy") for batch in batches)
    for number, row in enumerate(rows, 1):
        yield from columns.examples(from_arrow(row), Place(name, number, "row"))
