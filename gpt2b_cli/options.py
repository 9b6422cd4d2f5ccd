"""Options and output that several subcommands share."""

import json
import sys
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any

import typer


class DType(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub name.")]
Preset = Annotated[str | None, typer.Option(metavar="NAME", help="2b, 1.3b, 350m, 124m or tiny.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="Override a config field; repeatable.")
]
Precision = Annotated[DType | None, typer.Option(help="The weights' type. Default: as stored.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, mps... Default: the accelerator, if any.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the model that the output folder holds.")]
Temperature = Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: the model's generation config.")]
TopK = Annotated[int | None, typer.Option(min=0, help="Sample from the K likeliest tokens; 0 for all.")]
TopP = Annotated[float | None, typer.Option(min=0, max=1, help="Sample from the likeliest tokens that sum to this.")]
RepetitionPenalty = Annotated[float | None, typer.Option(min=0, help="Above 1 discourages repeats.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
Tokenizer = Annotated[str | None, typer.Option(help="A folder or a Hub name, in place of the model's own.")]

_PYTHON_WORDS = {"true": True, "false": False, "none": None}


def parse_settings(settings: list[str] | None) -> dict[str, Any]:
    """Turn FIELD=VALUE pairs into a dict. A value is JSON where it can be, and text otherwise."""
    fields: dict[str, Any] = {}
    for setting in settings or []:
        field, separator, text = (part.strip() for part in setting.partition("="))
        if not field or not separator:
            raise ValueError(f"--set takes FIELD=VALUE, as in --set hidden_size=512, not {setting!r}.")
        try:
            fields[field] = json.loads(text)
        except json.JSONDecodeError:
            # "none" is a position type, and "None" is no value.
            fields[field] = text if text == "none" else _PYTHON_WORDS.get(text.lower(), text)
    return fields


def print_note(note: str) -> None:
    """Tell the user something that is not the result."""
    print(f"gpt2b: note: {note}", file=sys.stderr)


def print_report(report: Mapping[str, Any], as_json: bool) -> None:
    """Print a result to standard output, as JSON or as aligned lines. Nested dicts are indented."""
    if as_json:  # JSON has no NaN or Infinity, so they become null
        print(json.dumps(json.loads(json.dumps(report, default=str), parse_constant=lambda _: None), indent=2))
    else:
        print("\n".join(_lines(report)))


def _lines(report: Mapping[str, Any]) -> list[str]:
    width = max((len(str(key)) for key in report), default=0)
    lines = []
    for key, value in report.items():
        label = str(key).replace("_", " ")
        if isinstance(value, Mapping):
            lines += [label, *(f"  {line}" for line in _lines(value))]
        else:
            style = {int: ",", float: ",.6g"}.get(type(value), "")
            lines.append(f"{label:<{width}}  {value:{style}}" if style else f"{label:<{width}}  {value}")
    return lines
