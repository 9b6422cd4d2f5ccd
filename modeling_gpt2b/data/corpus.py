"""A source's tokens on disk. They are written once, in flat memory, and then read at random through a memory map."""

import hashlib
import json
import os
import shutil
from array import array
from collections import Counter
from pathlib import Path

import numpy as np
from filelock import FileLock
from huggingface_hub.constants import HF_HOME
from transformers.utils.logging import tqdm

from .encoding import Encoder
from .options import DataError, Tally
from .sources import Source

CACHE_VERSION = 4  # raise it whenever the same input would give other files
FLUSH_TOKENS = 1 << 18


class Corpus:
    """`tokens` holds the documents end to end, `starts` where each begins, and `whole` which must not be cut."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        record = json.loads((folder / "corpus.json").read_text())
        self.fingerprint: str = record.pop("fingerprint")
        self.tally = Tally(**record | {"skipped": Counter(record["skipped"])})
        self.tokens = np.asarray(np.memmap(folder / "tokens", np.uint32, "r"))
        self.starts = np.asarray(np.memmap(folder / "starts", np.int64, "r"))
        self.whole = np.asarray(np.memmap(folder / "whole", np.bool_, "r"))

    def __reduce__(self) -> tuple[type["Corpus"], tuple[Path]]:
        return Corpus, (self.folder,)  # a loader's worker maps the files again, and is sent no copy of them

    @classmethod
    def build(cls, source: Source, encoder: Encoder, cache_dir: str | os.PathLike[str] | None = None) -> "Corpus":
        key = hashlib.sha256(repr((CACHE_VERSION, source.fingerprint(), encoder.settings)).encode()).hexdigest()[:32]
        folder = Path(cache_dir or Path(HF_HOME, "gpt2b")) / key
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):  # one process of a run writes, and the others wait for it
            if not folder.exists():
                partial = folder.with_suffix(".partial")
                partial.mkdir(exist_ok=True)
                try:
                    _write(source, encoder, partial)
                    partial.rename(folder)
                except OSError as error:
                    raise DataError(
                        f"Cannot write the tokens of {source} to {folder.parent}: {error}. Free some space, or "
                        "choose another place with --cache-dir."
                    ) from None
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        return cls(folder)

    def document_at(self, position: int) -> int:
        return int(self.starts.searchsorted(position, "right")) - 1


def _write(source: Source, encoder: Encoder, folder: Path) -> None:
    tally, digest, written = Tally(), hashlib.sha256(), 0
    tokens, starts, whole = buffers = array("I"), array("q"), array("B")
    with (
        (folder / "tokens").open("wb") as tokens_file,
        (folder / "starts").open("wb") as starts_file,
        (folder / "whole").open("wb") as whole_file,
        tqdm(desc="Reading", unit=" tokens", unit_scale=True, leave=False, delay=2) as progress,
    ):
        files = tokens_file, starts_file, whole_file

        def flush() -> None:
            progress.update(len(tokens))
            for buffer, file in zip(buffers, files, strict=True):
                digest.update(buffer)
                file.write(buffer)
                del buffer[:]

        for piece in encoder.encode(source.examples(tally, bool(encoder.tokenizer.chat_template)), tally):
            if piece.opens:
                starts.append(written)
                whole.append(piece.whole)
            tokens.fromlist(piece.ids)
            written += len(piece.ids)
            # Checkpoints store the fingerprint, and it depends on where the flushes fall. So they must not move.
            if len(tokens) >= FLUSH_TOKENS and not piece.row_goes_on:
                flush()
        flush()
        for file in files:
            file.flush()
            os.fsync(file.fileno())
    if not tally.scored_tokens:
        is_empty = not (tally.documents or tally.skipped.keys() - {"empty"})
        raise DataError(f"{source} is empty." if is_empty else f"{source} has no token to score: {tally}")
    (folder / "corpus.json").write_text(json.dumps(vars(tally) | {"fingerprint": digest.hexdigest()}))
