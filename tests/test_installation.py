"""The package, installed outside the checkout, runs the main job."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
JOB = """
import sys, torch, modeling_gpt2b
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from gpt2b_cli import main
import modeling_gpt2b.conversion, modeling_gpt2b.diagnostics, modeling_gpt2b.hub_card, modeling_gpt2b.training

assert modeling_gpt2b.conversion.__file__.startswith(sys.argv[1]), modeling_gpt2b.conversion.__file__
AutoModelForCausalLM.from_config(modeling_gpt2b.GPT2BConfig.from_preset("tiny", vocab_size=50)).save_pretrained("new")
model, ids = AutoModelForCausalLM.from_pretrained("new"), torch.arange(20)
arguments = TrainingArguments("tuned", max_steps=40, learning_rate=1e-2, use_cpu=True, report_to=[])
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 8)
trainer.train()
trainer.save_model()
written = AutoModelForCausalLM.from_pretrained("tuned").generate(ids[None, :3], max_new_tokens=9)
assert written.tolist() == [list(range(12))]
assert "GPT-2B" in open("tuned/README.md").read()
assert main(["convert", "tuned", "stock", "--to", "gpt2"]) == 0
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job(source, tmp_path):
    def python(*arguments, **options):
        subprocess.run([sys.executable, *map(str, arguments)], check=True, cwd=tmp_path, **options)

    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
    package = f"git+{(tmp_path / 'clone').as_uri()}"
    if source == "wheel":
        python("-m", "build", "--outdir", "dist", "clone")
        (package,) = (tmp_path / "dist").glob("*.whl")
    site = tmp_path / "site"
    python("-m", "pip", "install", "-q", "--no-deps", "--target", site, package)
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"bin", "gpt2b_cli", "modeling_gpt2b"}
    python("-c", JOB, site, env=os.environ | {"PYTHONPATH": str(site)})
