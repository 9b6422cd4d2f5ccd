"""`gpt2b inspect`."""

from typing import Annotated

import typer

from gpt2b_cli.flags import parse_flags, take_fields
from gpt2b_cli.options import Json, Preset, Settings, parse_settings, print_report


def inspect(
    context: typer.Context,
    preset: Preset = None,
    settings: Settings = None,
    processes: Annotated[int, typer.Option(min=1, help="How many processes would train.")] = 1,
    device: Annotated[str | None, typer.Option(help="Predict for cpu or cuda. Default: this machine.")] = None,
    as_json: Json = False,
) -> None:
    """Count parameters, and predict the memory to run and to train, without allocating the model.

    \b
    gpt2b inspect (MODEL | --preset NAME) [flags of gpt2b train]

    The flags that matter are --max-length, --per-device-train-batch-size, --lora, --low-memory and its parts, --ema,
    --optim, --bf16, --offload, --fsdp, --fsdp-size, --tp-size and --pp-size.
    """
    from modeling_gpt2b.configuration_gpt2b import GPT2BConfig, check_settings
    from modeling_gpt2b.training import Job
    from modeling_gpt2b.training.arguments import check_counts
    from modeling_gpt2b.training.planning import describe, stored_config

    words = context.args
    values = parse_flags(["--model", *words] if words and not words[0].startswith("-") else words)
    check_counts(values)
    job = take_fields(values, Job)
    if (preset is None) == ("model" not in job):
        raise ValueError("Give either MODEL or --preset.")
    overrides = parse_settings(settings)
    config = GPT2BConfig.from_preset(preset, **overrides) if preset else stored_config(job["model"], overrides)
    check_settings(overrides, config)
    lora_rank = job.get("lora_rank", Job.lora_rank) if job.get("lora") else 0
    print_report(describe(config, job.get("max_length"), lora_rank, values, processes, device), as_json)
