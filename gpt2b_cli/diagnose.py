import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from gpt2b_cli import options

if TYPE_CHECKING:
    from modeling_gpt2b import GPT2BConfig

FLAGGED = 3  # 1 is a failure, and 2 a mistake in the command


def diagnose(
    models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="Folders or Hub names.")] = None,
    preset: options.Preset = None,
    settings: options.Settings = None,
    vary: Annotated[
        list[str] | None, Option(metavar="FIELD=A,B", help="Compare these values of a preset's field; repeatable.")
    ] = None,
    output: Annotated[Path | None, Option(metavar="FILE", help="Write the report, one HTML page, here.")] = None,
    text: Annotated[str | None, Option(help="The text to measure on. Default: a short passage of English.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="FILE", help="Or the start of this data, as train reads it.")
    ] = None,
    max_length: Annotated[int, Option(min=2, help="How many tokens of the text to use.")] = 256,
    seed: Annotated[int, Option(help="Decides a preset's weights.")] = 0,
    tokenizer: options.Tokenizer = None,
    dtype: options.Precision = None,
    device: options.Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an output file that is not a report.")] = False,
    as_json: options.Json = False,
) -> None:
    """Check the health of models or initializations, layer by layer. Exits with 3 if anything is flagged."""
    if not models and preset is None:
        raise ValueError("Give one or more MODELs, or --preset, or both.")
    if preset is None and (settings or vary):
        raise ValueError("--set and --vary change a --preset. A MODEL is diagnosed as it is stored.")
    if text is not None and data:
        raise ValueError("Give --text or --data, not both.")

    from modeling_gpt2b.data import Source
    from modeling_gpt2b.diagnostics import diagnose_each, write_report
    from modeling_gpt2b.diagnostics.report import check_report_path

    if output is not None:
        check_report_path(output, overwrite)
    fresh = {} if preset is None else _configs(preset, settings or [], vary or [])
    if same := fresh.keys() & (models or []):
        raise ValueError(f"{min(same)} is both a MODEL and the --preset. Write the folder as ./{min(same)}.")
    diagnoses = diagnose_each(
        {name: name for name in models or []} | fresh,
        Source(data) if data else text,
        max_length=max_length,
        tokenizer=tokenizer,
        dtype=dtype,
        device=device,
        seed=seed,
    )
    if as_json:
        print(json.dumps({name: diagnosis.to_dict() for name, diagnosis in diagnoses.items()}))
    else:
        print("\n".join(f"{name}: {diagnosis}" for name, diagnosis in diagnoses.items()))
    if output is not None:
        write_report(diagnoses, output, overwrite)
    if not all(diagnosis.healthy for diagnosis in diagnoses.values()):
        raise Exit(FLAGGED)


def _configs(preset: str, settings: list[str], vary: list[str]) -> dict[str, "GPT2BConfig"]:
    from modeling_gpt2b.configuration_gpt2b import GPT2BConfig, check_settings

    choices = []
    for varied in vary:
        field, separator, values = varied.partition("=")
        if not separator:
            raise ValueError(f"--vary takes FIELD=A,B, as in --vary norm_position=pre,post, not {varied!r}.")
        choices.append([f"{field.strip()}={value.strip()}" for value in values.split(",")])
    configs = {
        ", ".join([preset, *chosen]): GPT2BConfig.from_preset(preset, **options.parse_settings([*settings, *chosen]))
        for chosen in itertools.product(*choices)
    }
    check_settings(options.parse_settings([*settings, *itertools.chain(*choices)]), *configs.values())
    return configs
