"""The flags of `train` and `inspect`. Transformers' parser reads them, so every `TrainingArguments` field is one."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any, NoReturn

import typer

from gpt2b_cli.options import parse_settings

FREE_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}
# Ways to say one thing. Any of them on the command line overrides all of them in a YAML file.
_ALTERNATIVES = ({"max_steps", "num_train_epochs", "train_tokens"}, {"batch_tokens", "gradient_accumulation_steps"})
_IMPLIES = {"lora_rank": "lora", "ema_decay": "ema", "ema_every": "ema"}


def take_fields(values: dict[str, Any], kind: type) -> dict[str, Any]:
    return {field.name: values.pop(field.name) for field in dataclasses.fields(kind) if field.name in values}


def parse_flags(words: list[str]) -> dict[str, Any]:
    """The fields of `Job` and `GPT2BTrainingArguments` that are given, and no others."""
    from transformers import HfArgumentParser
    from transformers.hf_argparser import string_to_bool

    from modeling_gpt2b.training import GPT2BTrainingArguments, Job

    class Parser(HfArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise typer.BadParameter(f"{message}. `gpt2b train --help-all` lists the flags.")

    kinds: Any = [Job, GPT2BTrainingArguments]
    parser = Parser(kinds, prog="gpt2b train", add_help=False, allow_abbrev=False, conflict_handler="resolve")
    parser.add_argument("--set", "--overrides", dest="overrides", action="append", metavar="FIELD=VALUE")
    parser.add_argument("--config", help="A YAML file of flags. Those on the command line override it.")
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")
    parser.add_argument("--help-all", action="help", help="Show this.")
    for action in parser._actions:
        action.default = argparse.SUPPRESS
        if action.type is string_to_bool:  # some would otherwise insist on a value
            action.nargs, action.const = "?", True
        if action.dest in ("data", "eval_data"):
            action.__class__ = argparse._ExtendAction

    if words and words[0].lower().endswith((".yaml", ".yml")):
        words = ["--config", *words]
    elif words and not words[0].startswith("-"):
        raise ValueError(f"{words[0]} is not a YAML file. To name a model, write --model {words[0]}.")
    values = vars(parser.parse_args(words))
    saved = vars(parser.parse_args(_yaml_flags(Path(values.pop("config"))))) if "config" in values else {}
    for names in _ALTERNATIVES:
        if names & values.keys():
            saved = {name: value for name, value in saved.items() if name not in names}
    overrides = parse_settings(saved.get("overrides", []) + values.get("overrides", []))
    implied = {switch: True for name, switch in _IMPLIES.items() if name in saved | values}
    return implied | saved | values | {"overrides": overrides}


def _yaml_flags(path: Path) -> list[str]:
    import yaml

    try:
        settings = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold lines such as 'preset: 124m'.")
    words = []
    for name, value in settings.items():
        flag = f"--{str(name).strip().lower()}"
        if flag == "--set" and isinstance(value, dict):
            # YAML reads 1e-5 as text, which --set reads as a number.
            value = [f"{key}={each if isinstance(each, str) else json.dumps(each)}" for key, each in value.items()]
        if isinstance(value, list):
            words += [f"--set={each}" for each in value] if flag == "--set" else [flag, *map(str, value)]
        elif value is not None:
            words.append(
                f"{flag}={json.dumps(value) if isinstance(value, dict) else 'no' if value is False else value}"
            )
    return words
