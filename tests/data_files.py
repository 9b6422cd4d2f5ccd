"""Writing data files, and reading their examples back."""

import csv
import json

import pyarrow
import pyarrow.parquet

from modeling_gpt2b.data import ReadOptions, Source
from modeling_gpt2b.data.options import Tally


def read(*paths, tally=None, **options):
    return list(Source(paths, ReadOptions(**options)).examples(tally or Tally()))


def texts(*paths, **options):
    return [example.text for example in read(*paths, **options)]


def write(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def write_csv(folder, *rows):
    with (folder / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        for row in rows:
            writer.writerow({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()})
    return folder / "rows.csv"


def write_parquet(folder, *rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    return folder / "rows.parquet"
