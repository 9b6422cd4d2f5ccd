"""`transformers serve`, which looks a model's class up on the `transformers` module, with ours put there."""

from transformers.cli.serving import model_manager
from transformers.cli.transformers import app

from modeling_gpt2b import GPT2BForCausalLM

model_manager.transformers.GPT2BForCausalLM = GPT2BForCausalLM

if __name__ == "__main__":
    app(prog_name="transformers", standalone_mode=False)
