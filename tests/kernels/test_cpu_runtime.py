"""The kernels wherever they may have to run: other CPUs, no Numba, forks, read-only installs and stale caches."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from modeling_gpt2b import cpu_runtime
from modeling_gpt2b.cpu_runtime import kernel, share
from modeling_gpt2b.cpu_vectors import FEATURES, LANES, exp, load, store

TESTS = Path(__file__).parents[1]
AVX2 = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
SCRIPT = """
import multiprocessing, os, sys, torch
from concurrent.futures import ThreadPoolExecutor
from kernels_copy.cpu_user import scale

def run(_=None):
    x = torch.ones(1000)
    scale(x, len(x))
    return int(x.sum())

torch.set_num_threads(3)
"""


def python(*arguments, cwd=TESTS, **environment):
    command = [sys.executable, "-B", *arguments]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture
def package(tmp_path):
    """A copy of the runtime, with a kernel that takes a constant from another file."""
    folder = tmp_path / "kernels_copy"
    folder.mkdir()
    for name in ("cpu_runtime.py", "cpu_vectors.py"):
        shutil.copy(Path(cpu_runtime.__file__).with_name(name), folder)
    (folder / "cpu_factor.py").write_text("FACTOR = 2\n")
    (folder / "cpu_user.py").write_text(
        "from .cpu_factor import FACTOR\n"
        "from .cpu_runtime import kernel, share\n"
        "@kernel\n"
        "def scale(thread, threads, x, count):\n"
        "    start, stop = share(count, thread, threads)\n"
        "    for i in range(start, stop):\n"
        "        x[i] = x[i] * FACTOR\n"
    )
    return folder


@kernel
def convert(thread, threads, source, target, count, exponential):
    start, stop = share((count + LANES - 1) // LANES, thread, threads)
    for i in range(start * LANES, stop * LANES, LANES):
        value = load(source + i, count - i)
        store(target + i, exp(value) if exponential else value, count - i)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_stores_round_as_torch_does_and_stop_at_the_count(dtype):
    bits = torch.randint(-(2**31), 2**31, (100_001,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    source = torch.cat([bits, bits >> 12 << 12]).view(torch.float32)  # the second half has ties
    target = torch.zeros(len(source) + 9, dtype=dtype)
    convert(source, target, len(source), False)
    torch.testing.assert_close(target[:-9], source.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert not target[-9:].any()


def test_every_fp8_number_is_read_exactly():
    source = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8).view(
        torch.float8_e4m3fn
    )
    target = torch.empty(len(source))
    convert(source, target, len(source), False)
    assert torch.equal(target, source.float())


def test_exp_is_accurate():
    source = torch.cat([torch.linspace(-87, 87, 10_001), torch.tensor([-torch.inf, -1e38, torch.nan])])
    target = torch.empty_like(source)
    convert(source, target, len(source), True)
    torch.testing.assert_close(target, source.exp(), rtol=1e-6, atol=0, equal_nan=True)


def test_threads_and_forks_work_and_no_global_setting_changes(package):
    script = """
assert list(ThreadPoolExecutor(4).map(run, range(200))) == [2000] * 200 and run() == 2000
assert torch.get_num_threads() == 3 and multiprocessing.get_start_method(allow_none=True) is None
if not os.fork():
    import signal
    signal.alarm(60)
    x = torch.tensor([1.0] * 9)
    scale(x, 9)
    os._exit(x.tolist() != [2.0] * 9)
print(os.wait()[1])
"""
    assert python("-c", SCRIPT + script, cwd=package.parent, NUMBA_THREADING_LAYER="workqueue") == "0"


def test_the_cache_is_used_until_another_file_changes(package):
    script = SCRIPT + "print(run(), *(variant.cache_hits for variant in scale.variants.values()))"
    assert python("-c", script, cwd=package.parent) == "2000 0"
    assert python("-c", script, cwd=package.parent) == "2000 1"
    (package / "cpu_factor.py").write_text("FACTOR = 3\n")
    assert python("-c", script, cwd=package.parent) == "3000 0"


def test_kernels_run_where_no_folder_is_writable(package):
    blocked = package / "__pycache__"
    blocked.touch()  # a file in the folder's place stops even root
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    assert python("-c", SCRIPT + "print(run())", cwd=package.parent, **nowhere) == "2000"


@pytest.mark.parametrize(
    "hindrance",
    ["sys.modules['numba'] = sys.modules['llvmlite'] = None", "os.environ['NUMBA_CPU_NAME'] = 'generic'"],
    ids=["no Numba", "old CPU"],
)
def test_without_kernels_the_reference_generates_the_same_text(hindrance):
    from helpers import random_ids, tiny_model

    script = f"""
import os, sys
{hindrance}
from helpers import random_ids, tiny_model
from modeling_gpt2b import ops
assert ops.cpu_project is None or "arm" in os.uname().machine.replace("aarch", "arm")
print(tiny_model().generate(random_ids(1, 20), max_new_tokens=9).tolist())
"""
    assert python("-c", script) == str(tiny_model().generate(random_ids(1, 20), max_new_tokens=9).tolist())


@pytest.mark.slow
@pytest.mark.parametrize(
    "features", [AVX2, AVX2 + ",+avxvnni", AVX512, AVX512 + ",+avx512vnni"], ids=["AVX2", "AVX-VNNI", "AVX-512", "VNNI"]
)
def test_narrower_cpus(features):
    if not {flag[1:] for flag in features.split(",")} <= FEATURES:
        pytest.skip("this CPU cannot stand in for that one")
    tests = ("kernels/test_cpu_linear.py", "kernels/test_cpu_decoding.py")
    assert "passed" in python("-m", "pytest", "-qx", *tests, NUMBA_CPU_NAME="x86-64-v2", NUMBA_CPU_FEATURES=features)
