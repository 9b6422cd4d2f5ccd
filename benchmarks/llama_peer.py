"""llama.cpp as a peer, through its C interface. Build it for the CPU at hand:

CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
"""

import ctypes
from pathlib import Path

import llama_cpp as llama
import numpy as np
import torch
from torch import Tensor

from modeling_gpt2b.conversion import convert

TYPES = {"int8": llama.LLAMA_FTYPE_MOSTLY_Q8_0, "int4": llama.LLAMA_FTYPE_MOSTLY_Q4_0}
_SILENCE = llama.llama_log_callback(lambda *_: None)
llama.llama_log_set(_SILENCE, None)
llama.llama_backend_init()


def gguf_file(dense: Path, precision: str) -> Path:
    """The checkpoint as BF16, or as Q8_0 or Q4_0 from llama.cpp's own quantizer, written once."""
    path = dense.with_name(f"{dense.name}.{precision}.gguf")
    if not path.exists() and precision not in TYPES:
        convert(dense, path, to="gguf", dtype=torch.bfloat16 if precision == "bf16" else torch.float32, overwrite=True)
    elif not path.exists():
        options = llama.llama_model_quantize_default_params()
        options.ftype = TYPES[precision]
        source = gguf_file(dense, "fp32" if dense.name.endswith("fp32") else "bf16")
        if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantize {source}")
    return path


class LlamaCpp:
    """A model with its default settings, PyTorch's number of threads, and room for `rows` texts of `length` tokens."""

    def __init__(self, path: Path, rows: int, length: int) -> None:
        self.model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        self.vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.bytes = llama.llama_model_size(self.model)
        self.context = None
        self.resize(rows, length)

    def resize(self, rows: int, length: int) -> None:
        if self.context:
            llama.llama_free(self.context)
            llama.llama_batch_free(self.batch)
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = rows * -(-length // 256) * 256
        options.n_seq_max = rows
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self.context = llama.llama_init_from_model(self.model, options)
        self.batch = llama.llama_batch_init(rows * length, 0, 1)

    def logits(self, ids: Tensor, past: int = 0, keep: int = 1) -> Tensor:
        """[rows, keep, vocabulary], for the last `keep` of the tokens `ids` that follow `past` earlier ones."""
        if not past:
            llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        batch, (rows, length) = self.batch, ids.shape
        batch.n_tokens = ids.numel()
        for index, token in enumerate(ids.flatten().tolist()):
            row, place = divmod(index, length)
            batch.token[index], batch.pos[index], batch.logits[index] = token, past + place, place >= length - keep
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
        if llama.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        shape = (rows, keep, self.vocab_size)
        return torch.from_numpy(np.ctypeslib.as_array(llama.llama_get_logits(self.context), shape))

    def generate(self, text: Tensor, prompt: int) -> None:
        """The work of greedy search, on a text that is given."""
        self.logits(text[:, :prompt]).numpy().argmax(-1)
        for past in range(prompt, text.shape[1] - 1):
            self.logits(text[:, past, None], past).numpy().argmax(-1)
