"""What `DiagnosticsCallback` adds to a run: the time inside its hooks and events, over the time of everything else.

The two are clocked within one run, since two runs differ by more than the callback costs.

python benchmarks/diagnostics.py --preset tiny --vocabulary 512 --length 128 --steps 1000
python benchmarks/diagnostics.py --preset 124m --length 512 --batch 1 --steps 10
"""

import argparse
import tempfile
import time
from collections import Counter
from typing import Any

import torch
from transformers import PrinterCallback

from modeling_gpt2b import GPT2BConfig, GPT2BForCausalLM
from modeling_gpt2b.diagnostics import DiagnosticsCallback
from modeling_gpt2b.training import GPT2BTrainer, GPT2BTrainingArguments

ENTRY_POINTS = ("_keep_batch", "_keep_gradient", "on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_log")


def clock(owner: Any, name: str, seconds: Counter[str]) -> None:
    method = getattr(owner, name)

    def clocked(*args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = method(*args, **kwargs)
        seconds.update({name: time.perf_counter() - began})
        return result

    setattr(owner, name, clocked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="tiny")
    for name, default in {"vocabulary": 50257, "length": 128, "batch": 8, "steps": 1000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    model = GPT2BForCausalLM(GPT2BConfig.from_preset(options.preset, vocab_size=options.vocabulary))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(options.vocabulary, (512, options.length))]
    seconds: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        quiet: dict[str, Any] = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        args = GPT2BTrainingArguments(folder, max_steps=2, per_device_train_batch_size=options.batch, **quiet)
        for is_warm in (False, True):  # kernels compile on first use
            trainer = GPT2BTrainer(model, args, train_dataset=rows)
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(callback := DiagnosticsCallback(trainer))
            if is_warm:
                args.max_steps = options.steps
                for name in (*ENTRY_POINTS, "_measure"):
                    clock(callback, name, seconds)
                clock(trainer, "train", seconds)
            trainer.train()

    inside, diagnoses = sum(seconds[name] for name in ENTRY_POINTS), 1 + options.steps // callback.every
    step, diagnosis = (seconds["train"] - inside) / options.steps, seconds["_measure"] / diagnoses
    watching = (inside - seconds["_measure"]) / options.steps
    print(f"a step: {1e3 * step:.1f} ms, watching it: {1e3 * watching:.3f} ms, a diagnosis: {1e3 * diagnosis:.0f} ms")
    print(f"at the default interval of {callback.every} steps: {(watching + diagnosis / callback.every) / step:.2%}")


if __name__ == "__main__":
    main()
