"""`gpt2b train`."""

import atexit
import contextlib
import gc
import sys

import typer

from gpt2b_cli.flags import parse_flags, take_fields
from gpt2b_cli.options import print_report


def train(context: typer.Context) -> None:
    """Pretrain or fine-tune a model. Ctrl-C saves a checkpoint, and the same command resumes from it.

    \b
    gpt2b train (--model MODEL | --preset NAME) --data FILE... --output-dir DIR
    gpt2b train run.yaml [flags that override it]

    \b
      --data FILE...          Files, folders, globs or Hub datasets (owner/name[:subset[:split]]).
      --weights W...          Mix the --data entries by these weights.
      --eval-data FILE...     Held-out data. Default: 5% of --data.
      --split-on TEXT         What separates documents in a text file, such as '\\n\\n'.
      --user-column NAME      With --assistant-column: read two columns as a chat.
      --ignore-columns NAME...  Columns not to read, such as a label that is a class.
      --set FIELD=VALUE       Override a config field; repeatable.
      --tokenizer NAME        Default: the model's own, or GPT-2's.
      --train-tokenizer SIZE  Train a tokenizer on the data.
      --max-length N          Tokens in a window.
      --batch-tokens N        Tokens in a step, such as 0.5M.
      --train-tokens N        Tokens in the run, such as 40B. Default: 3 epochs.
      --lora                  Train an adapter, and merge it at the end.
      --low-memory            bf16 weights, 8-bit optimizer state, activation checkpointing.
      --ema                   Also export a moving average of the weights.
      --overwrite             Replace another model or run in the output folder, once this one has saved.
      --json                  Print the results as JSON.
      --help-all              These and every TrainingArguments flag, such as --learning-rate.
    """
    from modeling_gpt2b import training

    values = parse_flags(context.args)
    as_json = values.pop("json", False)
    if "output_dir" not in values:
        raise ValueError("Give --output-dir: the folder for the model and its checkpoints.")
    job = training.Job(**take_fields(values, training.Job))
    arguments = training.GPT2BTrainingArguments(**values)
    atexit.register(_leave_process_group)
    with contextlib.redirect_stdout(sys.stderr):  # with --disable-tqdm, Trainer prints its log
        results = training.train(job, arguments, given=values)
    if arguments.process_index == 0:
        print_report({"model": arguments.output_dir} | results, as_json)


def _leave_process_group() -> None:
    """A communication thread that outlives the interpreter aborts the process, and the launcher reports a failure."""
    import torch.distributed

    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
        gc.collect()
