"""The notice that a command runs on the CPU although the machine has an NVIDIA GPU."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from itertools import pairwise

_COMMANDS = {"train", "evaluate", "inspect", "diagnose", "generate", "chat", "serve"}
_NO_GPU_WANTED = {"-h", "--help", "--help-all", "--use-cpu", "--use_cpu", "--device=cpu"}


def report_unusable_gpu(arguments: Sequence[str]) -> None:
    is_unwanted = _NO_GPU_WANTED & set(arguments) or ("--device", "cpu") in pairwise(arguments)
    if _COMMANDS & set(arguments[:1]) and not is_unwanted and (problem := describe_unusable_gpu()):
        print(f"gpt2b: this runs on the CPU. {problem}", file=sys.stderr)


def describe_unusable_gpu() -> str:
    """The cause and the remedy, or nothing if there is no GPU, or PyTorch can use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or (program := shutil.which("nvidia-smi")) is None:
        return ""
    import torch

    if torch.cuda.is_available():
        return ""
    try:
        query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpu = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()[0]
    except (OSError, subprocess.SubprocessError, IndexError):  # the driver's tools without a GPU
        return ""
    name, _, driver = gpu.rpartition(", ")
    cause = "without CUDA. Install a CUDA build"
    if torch.version.cuda:
        cause = f"for CUDA {torch.version.cuda}. Update the driver ({driver}), or install a build for it"
    return (
        f"PyTorch {torch.__version__} cannot use this machine's {name}. It was built {cause}: "
        "https://pytorch.org/get-started/locally/"
    )
