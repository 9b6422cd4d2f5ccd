"""How files are read, and the tally of what reading them found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

MAX_LISTED = 40  # reasons for skipping, and unused columns: rows that all differ must not fill the report


class DataError(ValueError):
    """The data cannot be used. The message names the place, the cause and the remedy."""


def option(default: Any, description: str) -> Any:
    """A dataclass field that `HfArgumentParser` turns into a documented flag."""
    return field(default=default, metadata={"help": description})


@dataclass
class ReadOptions:
    format: str = option(
        "auto", "Read every file as text, json, jsonl, csv, tsv, plain-tsv or parquet, whatever its extension."
    )
    encoding: str = option("utf-8-sig", "Encoding of text, JSON, CSV and TSV files.")
    split_on: str | None = option(None, r"Text that separates documents in a text file, such as '\n\n'.")
    text_column: str | None = option(None, "Column that holds plain text (default: text).")
    prompt_column: str | None = option(None, "Column that holds prompts, used as they are (default: prompt).")
    completion_column: str | None = option(None, "Column that holds what follows a prompt (default: completion).")
    messages_column: str | None = option(None, "Column that holds chats (default: messages).")
    max_documents: int | None = option(None, "Read at most this many documents of the files, and of each Hub dataset.")
    user_column: str | None = option(None, "Column that holds the user's turn of a chat (default: question, say).")
    assistant_column: str | None = option(None, "Column that holds the assistant's turn (default: answer, say).")
    ignore_columns: list[str] | None = field(default=None, metadata={"help": "Columns not to read, such as label."})

    def __post_init__(self) -> None:
        self.format = {"ndjson": "jsonl", "txt": "text"}.get(self.format.lower(), self.format.lower())
        if self.format not in ("auto", "text", "json", "jsonl", "csv", "tsv", "plain-tsv", "parquet"):
            raise DataError(
                f"Unknown format {self.format!r}. Choose text, json, jsonl, csv, tsv, "
                "plain-tsv (where quotes are text) or parquet."
            )
        if self.max_documents is not None and self.max_documents < 1:
            raise DataError(f"max_documents must be at least 1, not {self.max_documents}.")
        if (self.user_column or self.assistant_column) and (self.prompt_column or self.completion_column):
            raise DataError(
                "--user-column and --assistant-column make a chat, and --prompt-column and --completion-column are "
                "joined as they are. Use one pair or the other."
            )
        if self.split_on == "":
            raise DataError(r"split_on is empty. Give the text that separates documents, such as '\n\n'.")
        if self.split_on:  # shells pass '\n' as a backslash and a letter
            self.split_on = self.split_on.replace(r"\n", "\n").replace(r"\t", "\t")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise DataError(f"Unknown encoding {self.encoding!r}. Try utf-8, utf-16 or cp1252.") from None


@dataclass
class Tally:
    documents: int = 0
    tokens: int = 0
    scored_tokens: int = 0
    scored_bytes: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)
    unused_columns: list[str] = field(default_factory=list)

    def leave_unused(self, column: str) -> None:
        if column not in self.unused_columns and len(self.unused_columns) < MAX_LISTED:
            self.unused_columns.append(column)

    def skip(self, reason: str, place: object) -> None:
        if reason not in self.skipped and len(self.skipped) >= MAX_LISTED:
            reason = "other reasons"
        self.skipped[reason] += 1
        if reason not in self.first_skipped:
            self.first_skipped[reason] = str(place)

    def __str__(self) -> str:
        lines = [f"{self.documents:,} documents, {self.tokens:,} tokens ({self.scored_tokens:,} scored)"]
        for reason, count in self.skipped.items():
            lines.append(f"  skipped {count:,}: {reason} (first: {self.first_skipped[reason]})")
        if self.unused_columns:
            lines.append(f"  columns not used: {', '.join(map(repr, self.unused_columns))}")
        return "\n".join(lines)
