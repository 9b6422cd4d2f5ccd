"""In a fresh process: what the first `generate()` call costs beyond the second, and the peak memory. Linux only.

Run it twice. The first run on a machine compiles the kernels, and later ones find them cached.
"""

import argparse
import time

from common import generate, peak_memory, random_text
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a folder, such as one that inference.py has written")
    parser.add_argument("--prompt", type=int, default=512)
    options = parser.parse_args()
    imported = peak_memory()
    model = AutoModelForCausalLM.from_pretrained(options.checkpoint)
    text, times, config = random_text(1, options.prompt + 16), [], model.config
    for _ in range(2):
        began = time.perf_counter()
        generate(model, text, options.prompt)
        times.append(time.perf_counter() - began)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    cache = (
        2
        * config.num_hidden_layers
        * config.num_key_value_heads
        * config.head_dim
        * model.dtype.itemsize
        * text.numel()
    )
    print(f"first call {times[0]:.2f} s, second {times[1]:.2f} s")
    print(
        f"peak {peak_memory() / 2**30:.2f} GiB: weights {weights / 2**30:.2f} + cache {cache / 2**30:.2f} + "
        f"{(peak_memory() - weights - cache) / 2**30:.2f}, of which imports {imported / 2**30:.2f}"
    )


if __name__ == "__main__":
    main()
