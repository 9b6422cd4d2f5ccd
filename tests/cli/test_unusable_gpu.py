import os

import pytest
import torch

from gpt2b_cli import main


@pytest.mark.parametrize(
    ("script", "cuda", "flags", "expected"),
    [
        ("echo 'NVIDIA RTX A4000, 535.1'", None, [], "RTX A4000. It was built without CUDA"),
        ("echo 'NVIDIA RTX A4000, 535.1'", "13.0", [], "CUDA 13.0. Update the driver (535.1)"),
        ("echo 'NVIDIA RTX A4000, 535.1'", None, ["--device", "cpu"], ""),
        ("echo 'No devices were found'; exit 6", None, [], ""),
    ],
)
def test_a_gpu_that_pytorch_cannot_use_is_named(tmp_path, monkeypatch, capsys, script, cuda, flags, expected):
    (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert main(["inspect", "--preset", "tiny", *flags]) == 0
    lines = [line for line in capsys.readouterr().err.splitlines() if "cannot use" in line]
    assert [expected in line for line in lines] == [True] * bool(expected)
