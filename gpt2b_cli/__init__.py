"""The `gpt2b` command. Each subcommand is one file, which imports the model only when it runs."""

import logging
import os
import re
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from gpt2b_cli import chat, convert, diagnose, evaluate, generate, inspect, push, serve, train
from gpt2b_cli.flags import FREE_FLAGS
from gpt2b_cli.unusable_gpu import report_unusable_gpu

app = typer.Typer(
    help="Convert, train, run and publish GPT-2B models. MODEL is a folder or a Hub name.",
    add_completion=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback(invoke_without_command=True)
def _before_any_command(version: Annotated[bool, typer.Option("--version", help="Print the release.")] = False) -> None:
    if version:
        from importlib import metadata

        print(metadata.version("gpt2b"))
        raise typer.Exit


# One line per subcommand, in the order that --help lists them.
app.command()(convert.convert)
app.command(context_settings=FREE_FLAGS)(train.train)
app.command()(evaluate.evaluate)
app.command(context_settings=FREE_FLAGS)(inspect.inspect)
app.command()(diagnose.diagnose)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(push.push)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure prints one line, or a traceback with GPT2B_DEBUG=1."""
    arguments = sys.argv[1:] if arguments is None else arguments
    _quieten_libraries()
    try:
        report_unusable_gpu(arguments)
        return app(list(arguments) or ["--help"], prog_name="gpt2b", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        if os.environ.get("GPT2B_DEBUG"):
            raise
        print(f"gpt2b: error: {_one_line(error)}", file=sys.stderr)
        return getattr(error, "exit_code", 1)


def _quieten_libraries() -> None:
    # Transformers imports torchao where it is installed, and that logs about kernels which we never use.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _one_line(error: Exception) -> str:
    # Usage errors keep the option's name out of str(), and Transformers wraps a config's own message.
    if type(error).__name__.startswith("StrictDataclass") and isinstance(error.__cause__, Exception):
        error = error.__cause__
    message = error.format_message() if hasattr(error, "format_message") else str(error)
    message = re.sub(r"\bhf_[A-Za-z0-9]{20,}", "hf_***", message)  # a token given in the wrong place is quoted back
    return " ".join(message.split()) or type(error).__name__
