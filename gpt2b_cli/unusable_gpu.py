"""The notice that a command runs on the CPU although the machine has an NVIDIA GPU."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

_COMMANDS = {"train", "evaluate", "inspect", "diagnose", "generate", "chat", "serve"}
_NO_GPU_WANTED = {"-h", "--help", "--help-all", "--use-cpu", "--use_cpu", "--device=cpu", "cpu"}


def report_unusable_gpu(arguments: Sequence[str]) -> None:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not _COMMANDS & set(arguments[:1]) or _NO_GPU_WANTED & set(arguments) or is_hidden:
        return
    if (program := shutil.which("nvidia-smi")) is None:
        return
    import torch

    if torch.cuda.is_available():
        return
    try:
        query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpus = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):  # the driver's tools without a GPU
        return
    if gpus:
        name, _, driver = gpus[0].rpartition(", ")
        cause = "was built without CUDA. Install a CUDA build"
        if torch.version.cuda:
            cause = f"was built for CUDA {torch.version.cuda}. Update the driver ({driver}), or install a build for it"
        print(
            f"gpt2b: PyTorch cannot use this machine's {name}, so this runs on the CPU. PyTorch {torch.__version__} "
            f"{cause}: https://pytorch.org/get-started/locally/",
            file=sys.stderr,
        )
