"""Commands in a process of their own, under caps on memory and processor time. Forking saves importing again."""

import multiprocessing
import os
import pkgutil
import resource
import sys

import psutil
import pytest
from stand_in_hub import log_in
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from gpt2b_cli import main

SPARE_BYTES, SECONDS = 2**31, 60
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", *(f"modeling_gpt2b.{name}" for name in ("diagnostics", "hub_card", "training"))]
)
_CALLS = {
    "from_pretrained": AutoModelForCausalLM.from_pretrained,
    "from_config": lambda name: AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)),
}


class Capped:
    """Runs `gpt2b WORDS`, `from_pretrained NAME` or `from_config NAME` in `folder`, logged in to the stand-in Hub.

    With `stop=(function's name, signal)`, the process gets that signal when the function first returns.
    """

    def __init__(self, words, folder, hub, stop=None):
        self.log = folder / "log"
        self.process = _CONTEXT.Process(target=_run, args=(words.split(), folder, hub.url, stop))
        self.process.start()

    def finish(self):
        """The exit status, and all that was printed."""
        self.process.join(5 * SECONDS)
        self.process.kill()
        return self.process.exitcode, self.log.read_text()


def _run(words, folder, url, stop):
    os.chdir(folder)
    with open("log", "w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    patch = pytest.MonkeyPatch()
    log_in(url, folder / "hf", patch)
    disable_progress_bar()  # as `gpt2b` does without a terminal, when it is the first to import Transformers
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    if stop:
        patch.setattr(stop[0], _then_signal(pkgutil.resolve_name(stop[0]), stop[1]))
    if words[0] not in _CALLS:
        sys.exit(main(words))
    try:
        _CALLS[words[0]](words[1])
    except Exception as error:
        sys.exit(str(error))


def _then_signal(function, number):
    pending = [number]

    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        if pending:
            os.kill(os.getpid(), pending.pop())
        return result

    return wrapper
