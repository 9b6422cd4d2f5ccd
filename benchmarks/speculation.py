"""`generate()` on a chat model with self-speculation, which is the default, and without it."""

import argparse
from functools import partial
from pathlib import Path

import torch
from common import DTYPES, FOLDER, alternate, checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer

LETTER = (
    "Dear tenants, the water in the north building will be turned off on Tuesday from nine in the morning untill "
    "about three in the afternoon, because the main valve in the basement has to be replaced. Please fill some bottles "
    "the night before and do not start a washing machine or a dishwasher on that morning. When the water comes back it "
    "may look brown for a few minutes, so let the cold tap run before you drink it. The laundry room will stay closed "
    "for the whole day. If you have any questions, please call the building office before Friday."
)
REPORT = (
    "The town council voted on Monday to turn the old railway yard into a public park. The plan includes a playground, "
    "a community garden and a cycle path that will connect the station with the river. Construction will begin in "
    "March and is expected to take eighteen months. The project will cost 4.2 million euros, of which the regional "
    "government will pay two thirds. Some residents had asked for housing on the site, but a survey of the soil found "
    "that it is too polluted to build homes on without years of cleaning. The mayor said that the park would be the "
    "largest green space to open in the town in fifty years."
)
CODE = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)

def variance(values):
    centre = mean(values)
    return mean([(value - centre) ** 2 for value in values])"""
PROMPTS = {
    "rewriting": [
        f"Correct the spelling in this letter, and write it out again in full.\n\n{LETTER}",
        f"Rewrite this in a more formal tone.\n\n{LETTER}",
        f"Rewrite this code with type hints.\n\n{CODE}",
    ],
    "summarizing": [f"Summarize this text.\n\n{REPORT}", f"{LETTER}\n\nSummarize the main points of this letter."],
    "open-ended": [
        "Write a short story about a lighthouse keeper.",
        "Why is the sky blue?",
        "Give me ideas for a trip.",
    ],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--draft", choices=["int8", "int4"], help="guess with a quantized copy")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=FOLDER)
    options = parser.parse_args()
    path = checkpoint(options.folder, options.model, options.precision)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    draft = options.draft and AutoModelForCausalLM.from_pretrained(
        checkpoint(options.folder, options.model, options.draft)
    )
    for kind, prompts in PROMPTS.items():
        times = []
        for prompt in prompts:
            inputs = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
            )
            generate = partial(model.generate, **inputs, max_new_tokens=128, do_sample=False)
            jobs = {"on": partial(generate, speculate=draft or True), "off": partial(generate, speculate=False)}
            assert torch.equal(jobs["on"](), jobs["off"]())
            times.append(alternate(jobs, options.rounds))
        each = ", ".join(f"{taken['off'] / taken['on']:.2f}" for taken in times)
        print(f"{kind}: {sum(t['off'] for t in times) / sum(t['on'] for t in times):.2f}× ({each})", flush=True)


if __name__ == "__main__":
    main()
