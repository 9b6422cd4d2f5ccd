"""Checks and times GPT-2B on one GPU, most valuable step first. The report is written again after every step.

make gpu-report                                   # needs no network; some steps need 80 GB
make gpu-report ARGS="--only check generate"
make gpu-report ARGS=--dry                        # checks the script itself on tiny models, on any device
"""

import argparse
import copy
import gc
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import from_clone
import gpu_attention
import gpu_generate
import gpu_train
import torch
import transformers
from gpu_common import DEVICE, SHAPES, Figures, Subject, relative_error, seconds

from gpt2b_cli.unusable_gpu import describe_unusable_gpu


def check(subject: Subject) -> Figures:
    """Two layers of the full width in bf16 with default settings, against float64 on the CPU, which uses no kernel."""
    model = subject.ours(torch.float32, num_hidden_layers=2)
    reference = copy.deepcopy(model).to("cpu", torch.float64)
    ids = subject.random_ids(2, 16 if subject.dry else 128)
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [5]])).long()
    expected = reference.train()(ids, mask, labels=ids).loss
    expected.backward()
    ids, mask = ids.to(DEVICE), mask.to(DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model.train()(ids, mask, labels=ids).loss
    loss.backward()
    gradients = (torch.cat([weight.grad.flatten() for weight in each.parameters()]) for each in (model, reference))
    errors = {"loss": relative_error(loss, expected), "gradients": relative_error(*gradients)}

    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = model.bfloat16().eval().generate(ids[:1, :8], **options)
    with torch.no_grad():
        expected = reference.eval()(output.sequences[:, :-1].cpu()).logits[:, 7:]
    errors["decoded logits"] = relative_error(torch.stack(output.logits, dim=1), expected)
    assert max(errors.values()) < 0.04, f"This device disagrees with the CPU: {errors}"
    return {"relative error": errors}


def limits(subject: Subject) -> Figures:
    side = 64 if subject.dry else 8192
    matrix, block = (torch.randn(count, side, dtype=torch.bfloat16, device=DEVICE) for count in (side, 16 * side))
    matmuls = [seconds(lambda: [(matrix @ matrix).shape for _ in range(200)]) for _ in range(3)]
    reads = [seconds(lambda: [block.sum() for _ in range(10)]) for _ in range(3)]
    return {
        "sustained bf16 TFLOP/s": round(400 * side**3 / matmuls[-1] / 1e12),
        "read TB/s": round(10 * block.nbytes / min(reads) / 1e12, 2),
    }


def tests(subject: Subject) -> Figures:
    command = ["make", "-s", "test-gpu", f"PYTHON={sys.executable}", *["ARGS=--collect-only"] * subject.dry]
    run = subprocess.run(command, cwd=from_clone.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-1000:]
    return {"result": run.stdout.strip().splitlines()[-1]}


def tiles(subject: Subject) -> Figures:
    import gpu_tiles  # needs Triton, which the other steps can do without

    return gpu_tiles.search(subject)


STEPS: dict[str, Callable[[Subject], Figures]] = {
    "check": check,
    "generate": gpu_generate.beside_stock,
    "train": gpu_train.beside_stock,
    "limits": limits,
    "command": gpu_train.command,
    "lora": gpu_train.lora,
    "qlora": gpu_train.qlora,
    "generate-batch": gpu_generate.continuous_batching,
    "generate-other": gpu_generate.other_requests,
    "generate-quantized": gpu_generate.quantized,
    "train-larger-batch": gpu_train.larger_batch,
    "train-fp8": gpu_train.fp8,
    "attention": gpu_attention.backends,
    "tests": tests,
    "tiles": tiles,
}


def run_step(name: str, subject: Subject) -> Figures:
    """A step that fails is recorded, and the next one still runs."""
    try:
        return STEPS[name](subject)
    except Exception as error:
        traceback.print_exc()
        return {"failed": f"{type(error).__name__}: {error}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="2b")
    parser.add_argument("--dry", action="store_true", help="tiny models and a few tokens")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--output", type=Path, default=Path("runs/gpu.json"))
    arguments = parser.parse_args()
    if DEVICE == "cpu" and not arguments.dry:
        parser.error(describe_unusable_gpu() or "PyTorch finds no CUDA GPU. To check the script itself, add --dry.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    transformers.logging.disable_progress_bar()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    subject, began = Subject(arguments.shape, arguments.dry), time.perf_counter()
    report: Figures = {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "shape": "dry run" if subject.dry else subject.shape,
    }
    for name in arguments.only:
        report[name] = run_step(name, subject)
        print(f"[{time.perf_counter() - began:.0f} s] {name}: {json.dumps(report[name])[:2000]}", flush=True)
        (partial := arguments.output.with_suffix(".partial")).write_text(json.dumps(report, indent=2) + "\n")
        partial.replace(arguments.output)
        gc.collect()
        torch.cuda.empty_cache()  # some steps start processes, which need the memory
        if name == "attention" and "failed" not in report[name]:
            gpu_attention.plot(report[name], arguments.output.with_suffix(".png"))
    failed = [name for name in arguments.only if "failed" in report[name]]
    print(f"Wrote {arguments.output}")
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
