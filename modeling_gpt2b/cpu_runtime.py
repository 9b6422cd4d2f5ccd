"""Compiles the CPU kernels with Numba, caches them on disk, and runs them on PyTorch's own OpenMP threads.

    @kernel
    def double(thread, threads, source, target, count):
        for i in range(*share(count, thread, threads)):
            target[i] = 2 * source[i]

    double(x, y, x.numel())

Numba's thread pool is never started. It would compete with PyTorch's, change its thread count, fix multiprocessing's
start method and, on one of its layers, abort when two threads call at once.

Importing this file raises ImportError where the kernels cannot run. Callers then use their PyTorch references.
"""

import ctypes
import functools
import hashlib
import itertools
import os
import re
import sys
import threading
from array import array
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from .cpu_vectors import FEATURES, I64, Constant, Pointer, read

try:
    import numba
    from llvmlite import binding, ir
    from numba.core import caching, types
    from numba.extending import intrinsic

    _openmp = ctypes.CDLL(torch._C.__file__)
    _parallel = _openmp.GOMP_parallel
except (ImportError, AttributeError, OSError) as error:
    raise ImportError("The CPU kernels need Numba, and a PyTorch that runs on OpenMP") from error

_parallel.argtypes, _parallel.restype = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint], None
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract", "reassoc"}}
_WORDS = Pointer("int64")
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


def thread_count() -> int:
    """The most threads that a kernel runs on now. A forked child has lost OpenMP's threads, and would wait for them."""
    return 1 if _forked else torch.get_num_threads()


def helper(function: Callable[..., Any]) -> Any:
    """Make a function callable from kernels, into which it is inlined."""
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


@helper
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    """The start and the stop of this thread's part of `count` items."""
    return count * thread // threads, count * (thread + 1) // threads


def _openmp_function(name: str, signature: Any) -> Any:
    binding.add_symbol(f"gpt2b_{name}", ctypes.cast(getattr(_openmp, name), ctypes.c_void_p).value)
    return types.ExternalFunction(f"gpt2b_{name}", signature)


# Waits for all of a kernel's threads. Every one of them must call it.
barrier = _openmp_function("GOMP_barrier", types.void())
_thread = _openmp_function("omp_get_thread_num", types.int32())
_threads = _openmp_function("omp_get_num_threads", types.int32())


@functools.cache
def _sources(path: Path) -> frozenset[str]:
    """The text of a file, and of the kernel files that it builds on."""
    text = path.read_text(encoding="utf-8")
    imported = re.findall(r"^from (?:modeling_gpt2b)?\.(cpu_\w+) import", text, re.MULTILINE)
    return frozenset([text]).union(*(_sources(Path(__file__).with_name(f"{name}.py")) for name in imported))


def _compile(template: Any, source: Any, signature: Any, variant: Any = None, **names: Any) -> Any:
    """Compile `template` as a C function, with `names` as further globals, or load it from Numba's cache.

    Numba would miss a change to another file or to a global, so all that shapes the code is hashed into the name.
    """
    facts = (sorted(_sources(Path(source.__code__.co_filename))), sorted(FEATURES), source.__module__, variant)
    function = FunctionType(template.__code__, globals() | names)
    function.__qualname__ = f"{source.__name__}_{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    try:
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    except (RuntimeError, OSError):  # No folder is writable, or the disk is full.
        return numba.cfunc(signature, **_OPTIONS)(function)


def cache_folder() -> Path:
    """Where Numba keeps the compiled kernels."""
    return Path(caching.FunctionCache(_run_steps).cache_path)


def toolchain(device: torch.device) -> tuple[object, ...]:
    return numba.__version__, binding.llvm_version_info, binding.get_host_cpu_name(), sorted(FEATURES)


@intrinsic
def _call_step(typing: Any, address: Any, thread: Any, threads: Any, words: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.none(types.int64, types.int64, types.int64, words), emit


def _run_steps(words: Any) -> None:
    """What each thread runs. A step is a kernel's address, a count and that many arguments; a zero ends them."""
    while words[0]:
        _call_step(words[0], _thread(), _threads(), words + 2)
        words += 2 + words[1]
        if words[0]:
            barrier()


@functools.cache
def _runner() -> Any:
    return _compile(_run_steps, _run_steps, types.void(_WORDS))


def run(steps: bytes, threads: int) -> None:
    """Run launches one after the other on up to `threads` threads, without the interpreter lock."""
    _parallel(_runner().address, steps + bytes(8), min(threads, thread_count()), 0)


class _Recorder(threading.local):
    """While `launches` is a list, this thread's launches are added to it, with the arguments that they point into."""

    launches: list[tuple[bytes, tuple[Any, ...]]] | None = None


recorder = _Recorder()


def _enter(thread: int, threads: int, words: Any) -> None:
    body(thread, threads, *unpack(words))  # type: ignore[name-defined]  # noqa: F821  (given by `_compile`)


def _flatten(arguments: tuple[Any, ...], words: list[int]) -> tuple[Any, ...]:
    """The kinds of the arguments. Their values are added to `words`."""
    kinds: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind is int or kind is bool:
            kinds.append(int)
            words.append(argument)
        elif isinstance(argument, torch.Tensor):
            kinds.append(argument.dtype)
            words.append(argument.data_ptr())
        elif kind is tuple:
            kinds.append(_flatten(argument, words))
        elif isinstance(argument, float):
            kinds.append(float)
            words.append(int.from_bytes(ctypes.c_float(argument), sys.byteorder))
        else:
            kinds.append(argument)
    return tuple(kinds)


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, torch.dtype):
        return Pointer(str(kind).removeprefix("torch."))
    if isinstance(kind, tuple):
        return types.Tuple([_numba_type(part) for part in kind]) if type(kind) is tuple else Constant(kind)
    return {int: types.int64, float: types.float32, None: types.none}[kind]


def _unpacker(arguments: Any) -> Any:
    """An intrinsic that reads what `_flatten` wrote."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        places = itertools.count()

        def take(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [take(part) for part in kind])
            if isinstance(kind, types.NoneType | Constant):
                return context.get_dummy_value()
            return read(builder, builder.gep(values[0], [I64(next(places))]), context.get_value_type(kind))

        return take(arguments)

    return intrinsic(lambda typing, words: (arguments(words), emit))


class kernel:
    """Turns `function(thread, threads, *arguments)` into `function(*arguments)`, run by every thread at once.

    Tensors arrive as pointers to their first elements, so the caller answers for devices, strides and bounds. Integers
    and booleans arrive as int64, floats as float32, None as None, a plain tuple as a tuple of these, and a named tuple
    as a `Constant`. Each combination of types compiles on first use.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.variants: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *arguments: Any, threads: int = sys.maxsize) -> None:
        words: list[int] = []
        kinds = _flatten(arguments, words)
        compiled = self.variants.get(kinds) or self._add_variant(kinds)
        step = array("q", [compiled.address, len(words), *words]).tobytes()
        if recorder.launches is not None:
            recorder.launches.append((step, arguments))
        run(step, threads)

    def _add_variant(self, kinds: tuple[Any, ...]) -> Any:
        arguments, signature = _numba_type(kinds), types.void(types.int64, types.int64, _WORDS)
        names = {"body": helper(self.function), "unpack": _unpacker(arguments)}
        return self.variants.setdefault(kinds, _compile(_enter, self.function, signature, str(arguments), **names))
