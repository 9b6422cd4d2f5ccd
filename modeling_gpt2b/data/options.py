"""How files are read, and the tally of what reading them found."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


class DataError(ValueError):
    """The data cannot be used. The message names the place, the cause and the remedy."""


def option(default: Any, description: str) -> Any:
    """A dataclass field that `HfArgumentParser` turns into a documented flag."""
    return field(default=default, metadata={"help": description})


@dataclass
class ReadOptions:
    format: str = option(
        "auto", "Read every file as text, json, csv, tsv, plain-tsv or parquet, whatever its extension."
    )
    encoding: str = option("utf-8-sig", "Encoding of text, JSON, CSV and TSV files.")
    split_on: str | None = option(None, r"Text that separates documents in a text file, such as '\n\n'.")
    text_column: str | None = option(None, "Column that holds plain text (default: text).")
    prompt_column: str | None = option(None, "Column that holds prompts (default: prompt).")
    completion_column: str | None = option(None, "Column that holds answers (default: completion).")
    messages_column: str | None = option(None, "Column that holds chats (default: messages).")
    max_documents: int | None = option(None, "Read at most this many documents of the files, and of each Hub dataset.")

    def __post_init__(self) -> None:
        if self.format not in ("auto", "text", "json", "csv", "tsv", "plain-tsv", "parquet"):
            raise DataError(
                f"Unknown format {self.format!r}. Choose text, json (also for JSON Lines), csv, tsv, "
                "plain-tsv (where quotes are text) or parquet."
            )
        if self.max_documents is not None and self.max_documents < 1:
            raise DataError(f"max_documents must be at least 1, not {self.max_documents}.")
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

    def skip(self, reason: str, place: object) -> None:
        self.skipped[reason] += 1
        if reason not in self.first_skipped:
            self.first_skipped[reason] = str(place)

    def __str__(self) -> str:
        lines = [f"{self.documents:,} documents, {self.tokens:,} tokens ({self.scored_tokens:,} scored)"]
        for reason, count in self.skipped.items():
            lines.append(f"  skipped {count:,}: {reason} (first: {self.first_skipped[reason]})")
        return "\n".join(lines)
