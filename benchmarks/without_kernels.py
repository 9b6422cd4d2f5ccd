"""A decoded token's time for each quantized format over the dense model's, with Numba masked."""

import argparse
import statistics
import sys

sys.modules["numba"] = sys.modules["llvmlite"] = None  # type: ignore[assignment]

from common import DTYPES, FOLDER, checkpoint, generate, random_text  # noqa: E402
from transformers import AutoModelForCausalLM  # noqa: E402

from modeling_gpt2b import quantization_fallback  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--as-windows", action="store_true", help="also mask PyTorch's int4 matmul")
    options = parser.parse_args()
    if options.as_windows:
        quantization_fallback._has_int4_matmul = lambda device: False

    def load(format: str) -> object:
        path = checkpoint(FOLDER, options.model, format)
        return AutoModelForCausalLM.from_pretrained(path, dtype=DTYPES[options.precision])

    dense, text, prompt = load("bf16"), random_text(1, 20), 4
    for format in ("int4", "int8", "fp8"):
        model = load(format)
        generate(model, text[:, : prompt + 2], prompt)  # makes the copy
        ratios = [generate(model, text, prompt) / generate(dense, text, prompt) for _ in range(3)]
        print(f"{format}: {statistics.median(ratios):.2f}", flush=True)


if __name__ == "__main__":
    main()
