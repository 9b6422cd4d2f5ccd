"""From what the user names (files, folders, globs, Hub datasets) to a stream of examples."""

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .columns import Columns, from_arrow
from .examples import Example, Place
from .options import DataError, ReadOptions, Tally
from .readers import DECOMPRESSORS, FORMATS, NotText, read_file

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<subset>[^:]*))?(:(?P<split>\w+))?")
_FILE_SUFFIXES = (".txt", ".md", *FORMATS, *DECOMPRESSORS)


class Source:
    """Data that is read as one: any number of files, folders, globs and `owner/name[:subset[:split]]` datasets."""

    def __init__(self, names: Sequence[str | os.PathLike[str]], options: ReadOptions | None = None) -> None:
        self.names = [os.fspath(name) for name in names]
        self.options = options or ReadOptions()
        self._files: dict[Path, bool] = {}  # whether the user named the file itself
        self._hub: dict[str, tuple[Any, str]] = {}
        for name in self.names:
            path = Path(name).expanduser()
            if path.is_file():
                self._files[path] = True
            elif path.is_dir():
                self._files |= dict.fromkeys(_files_under(path), False)
            elif path.exists():
                raise DataError(f"{name} is a pipe or a device, and data is read twice. Save it to a file first.")
            elif matches := sorted(glob.glob(str(path), recursive=True)):
                for match in map(Path, matches):
                    self._files |= dict.fromkeys(_files_under(match) if match.is_dir() else [match], False)
            else:
                self._hub[name] = _find_on_hub(name)

    def __str__(self) -> str:
        return ", ".join(self.names[:3]) + (f" and {len(self.names) - 3:,} more" if len(self.names) > 3 else "")

    def fingerprint(self) -> str:
        """Changes when the content or the way it is read does, and not when files are moved or touched."""
        digest = hashlib.sha256(repr(self.options).encode())
        for path in self._files:
            with path.open("rb") as file:
                digest.update("".join(path.suffixes).encode() + hashlib.file_digest(file, "sha256").digest())
        for name, (builder, _) in self._hub.items():
            digest.update(f"{name}{builder.config.data_files}".encode())  # the addresses hold the commit
        return digest.hexdigest()

    def examples(self, tally: Tally, for_chat_model: bool = False) -> Iterator[Example]:
        documents, columns = 0, Columns(self.options, tally, for_chat_model)
        for example in self._file_examples(columns):
            yield example
            documents += getattr(example, "closes", True)
            if documents == self.options.max_documents:
                break
        for name, (builder, split) in self._hub.items():
            rows = builder.as_streaming_dataset(split)
            if self.options.max_documents:  # a sample should not be the start of the first file alone
                rows = rows.shuffle(seed=0)
            for number, row in enumerate(itertools.islice(rows, self.options.max_documents), 1):
                yield from columns.examples(from_arrow(row), Place(name, number, "row"))

    def _file_examples(self, columns: Columns) -> Iterator[Example]:
        for path, is_named in self._files.items():
            try:
                yield from read_file(path, self.options, columns)
            except NotText:
                if is_named:
                    raise
                columns.tally.skip("binary or UTF-16 file", path)


def _files_under(folder: Path) -> list[Path]:
    paths = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))  # leaves out hidden ones
    return sorted(path for path in paths if path.is_file())


def _find_on_hub(name: str) -> tuple[Any, str]:
    match = _HUB_NAME.fullmatch(name)
    if not match or name.lower().endswith(_FILE_SUFFIXES):
        raise DataError(f"No file or folder matches {name}. A Hub dataset is written owner/name[:subset[:split]].")
    import datasets  # takes a second, which local files need not wait for

    try:
        builder = datasets.load_dataset_builder(match["name"], match["subset"] or None)
    except (OSError, ValueError) as error:
        raise DataError(f"{name} is no file or folder, and cannot be read from the Hub: {error}") from None
    split, splits = match["split"] or "train", [str(split) for split in builder.config.data_files]
    if split not in splits:
        raise DataError(f"{name} has no split {split!r}. Write {match['name']}:[subset]:SPLIT with one of {splits}.")
    return builder, split
