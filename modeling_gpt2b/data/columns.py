"""Which columns of a row to read."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from .examples import Example, Place, Text
from .messages import REASONING_FIELDS, UnusableRow, read_text
from .options import DataError, ReadOptions, Tally
from .rows import QUESTION_PARTS, READERS, Cells, is_list
from .values import is_blank, without_nan

_PARTS = {f"{name} part": (name,) for name in QUESTION_PARTS}
# What each meaning may be called, the likeliest name first.
_NAMES = {
    "text": ("text",),
    "prompt": ("prompt",),
    "completion": ("completion",),
    "messages": ("messages", "conversations", "conversation"),
    "user": ("instruction", "question", "prompt", "query", "problem", "user", "human", "input"),
    "assistant": ("chosen", "preferred_output", "output", "response", "completion", "assistant", "solution", "answer"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "input": ("input",),
    "context": ("context",),
    "history": ("history",),
    "reasoning": REASONING_FIELDS,
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools",),
    "functions": ("functions",),
    "label": ("label",),
    **_PARTS,
}
_OF_ANY_CHAT = ("system", "tools", "functions", "label")
# For each kind of row, the columns that it needs and those that it may have.
_KINDS = {
    "messages": (("messages",), ("chosen", "rejected", *_OF_ANY_CHAT)),
    "pair": (("prompt", "completion"), _OF_ANY_CHAT),
    "question": (
        ("user", "assistant"),
        ("input", "context", "history", "reasoning", "rejected", *_PARTS, *_OF_ANY_CHAT),
    ),
    "text": (("text",), ()),
    "preference": (("chosen",), ("rejected", *_OF_ANY_CHAT)),
}


class Layout(NamedTuple):
    kind: str
    needed: tuple[str, ...]  # column names, as the file spells them
    columns: dict[str, str]  # by meaning: those and the optional ones


class Columns:
    """Finds the columns to read, ignoring letter case and surrounding space, and turns rows into examples.

    Without `for_chat_model`, a row's `text` goes before its question and answer.
    """

    def __init__(self, options: ReadOptions, tally: Tally, for_chat_model: bool = False) -> None:
        flags = ("text", "prompt", "completion", "messages", "user", "assistant")
        named = {meaning: name for meaning in flags if (name := getattr(options, f"{meaning}_column"))}
        self._names = _NAMES | {meaning: (name.strip().lower(),) for meaning, name in named.items()}
        self._named = named.keys()
        if "user" in named:
            self._names |= dict.fromkeys(_PARTS, ())
        self._kinds = [kind for kind, (needed, _) in _KINDS.items() if not named or named.keys() & needed]
        if not for_chat_model:
            self._kinds.sort(key=lambda kind: kind in ("question", "preference"))
        self._ignored = {name.strip().lower() for name in options.ignore_columns or []}
        self._found: dict[tuple[tuple[str, ...], tuple[str, ...]], list[Layout]] = {}
        self.tally = tally

    def find(self, names: Iterable[str], blank: tuple[str, ...] = ()) -> list[Layout]:
        """The layouts that these column names complete. A `blank` column is taken only for want of another."""
        key = tuple(names), blank
        if key not in self._found:
            if len(self._found) > 1000:  # rows that all have different keys must not fill memory
                self._found.clear()
            self._found[key] = [layout for kind in self._kinds if (layout := self._layout(kind, *key))]
        return self._found[key]

    def readable(self, names: Sequence[str]) -> list[str]:
        """The columns that some row of this table may be read from."""
        meanings = (meaning for layout in self.find(names) for group in _KINDS[layout.kind] for meaning in group)
        known = {name for meaning in meanings for name in self._names[meaning]} - self._ignored
        return [name for name in names if name.strip().lower() in known]

    def with_shared(self, row: Any, shared: dict[str, Any]) -> Any:
        """The row, with the system message and tools that its file gives all rows. Other fields are reported."""
        for name, value in shared.items():
            key = name.strip().lower()
            names = next((self._names[each] for each in ("system", "tools", "functions") if key in _NAMES[each]), ())
            if (
                names
                and key not in self._ignored
                and isinstance(row, dict)
                and all(is_blank(row[own]) for own in row if own.strip().lower() in names)
            ):
                row = {own: item for own, item in row.items() if own.strip().lower() not in names} | {name: value}
            else:
                self.tally.leave_unused(name)
        return row

    def missing(self, names: Iterable[str], place: Place, advice: str = "") -> DataError:
        kinds = (kind for kind in self._kinds if kind != "preference")
        wanted = ", or ".join(" and ".join(map(self._usual_name, _KINDS[kind][0])) for kind in kinds)
        if not self._named:
            wanted += ", or 'instruction' and 'output' (Alpaca), or 'conversations' (ShareGPT), or 'chosen'"
        return DataError(
            f"{place}: no column to read. Expected {wanted}; found {str(list(names))[:200]}. Name yours with "
            "--text-column, --messages-column, --user-column and --assistant-column (a chat), or --prompt-column and "
            "--completion-column (joined as they are), or read the whole file as text with --format text." + advice
        )

    def examples(self, row: Any, place: Place, is_table: bool = False) -> Sequence[Example]:
        """The row's example, or none if it is skipped. Where `is_table`, lists are written as JSON in text."""
        layouts = self.find(row) if isinstance(row, dict) else []
        if isinstance(row, dict) and not layouts:
            raise self.missing(row, place)
        try:
            if isinstance(row, str):
                return [Text(place, read_text(row, "text"))]
            if not layouts:
                raise DataError(f"a row must be an object or a string, not {str(row)[:60]}.")
            layout = layouts[0]
            if len(layouts) > 1 or layout.kind != "text":
                row = {name: without_nan(value) for name, value in row.items()}
                layout = self._layout_of_row(row)
            unused_fields: Collection[str] = ()
            example: Example
            used: Collection[str] = layout.needed
            if layout.kind == "text":  # pretraining reads billions of these, so they take the short way
                example = Text(place, read_text(row[layout.needed[0]], layout.needed[0]))
            else:
                cells = Cells(row, layout.columns, is_table, is_named="user" in self._named)
                example, used, unused_fields = READERS[layout.kind](cells, place), cells.used, cells.unused_fields
        except UnusableRow as reason:
            self.tally.skip(str(reason), place)
            return []
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
        except RecursionError:
            raise DataError(f"{place}: this row nests too deeply. Remove it.") from None
        for name in row:
            if name not in used and not is_blank(row[name]):
                self.tally.leave_unused(name)
        for name in sorted(unused_fields):
            self.tally.leave_unused(name)
        return [example]

    def _layout_of_row(self, row: dict[str, Any]) -> Layout:
        """A table that mixes kinds leaves the other kinds' cells empty, so a row's filled cells decide."""
        blank = tuple(name for name, value in row.items() if is_blank(value))
        filled = {name.strip().lower() for name in row if name not in blank} - self._ignored
        is_preference = not self._named and not filled.isdisjoint(_NAMES["rejected"])
        if is_preference:  # any other answer may be the rejected one, so it never stands in for `chosen`
            blank = tuple(name for name in blank if name.strip().lower() not in _NAMES["chosen"])
        layouts = self.find(row, blank)
        if is_preference and any(layout.kind == "preference" for layout in layouts):
            layouts = [layout for layout in layouts if layout.kind != "pair"]
        begun = [layout for layout in layouts if any(_is_filled(name, row) for name in layout.needed)]
        for layout in begun:
            # Beside half a question and answer, a `text` is their copy, and a `chosen` has lost its prompt.
            is_leftover = layout.kind in ("text", "preference") and layout is not begun[0]
            if not is_leftover and all(_is_filled(name, row) for name in layout.needed):
                return layout
        return (begun or layouts)[0]

    def _layout(self, kind: str, names: tuple[str, ...], blank: tuple[str, ...]) -> Layout | None:
        free = {key: name for name in names if (key := name.strip().lower()) not in self._ignored}
        needed, optional = _KINDS[kind]
        columns = {}
        for meaning in needed + optional:
            if found := [name for name in self._names[meaning] if name in free]:
                columns[meaning] = free.pop(min(found, key=lambda name: free[name] in blank))
            elif meaning in needed:
                return None
        return Layout(kind, tuple(columns[meaning] for meaning in needed), columns)

    def _usual_name(self, meaning: str) -> str:
        names = self._names[meaning]
        return repr({"user": "question", "assistant": "answer"}.get(meaning, names[0]) if names[1:] else names[0])


def _is_filled(name: str, row: dict[str, Any]) -> bool:
    if name.strip().lower() == "conversation":  # often only an id
        return is_list(row[name])
    return not is_blank(row[name])


def from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all the others, as nulls. Templates would write those."""
    return {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        kept = ("content",) if "role" in value else ()  # a message may well have none
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key in kept}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
