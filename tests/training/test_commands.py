import json
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close
from peft import PeftModel
from safetensors.torch import load_file
from stand_in_hub import TOKEN, hub  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpt2b_cli import main
from gpt2b_cli.flags import parse_flags
from modeling_gpt2b import GPT2BConfig
from modeling_gpt2b.data.tokenizer import PLAIN_CHAT_TEMPLATE
from modeling_gpt2b.training import memory, run


def test_pretraining_from_a_yaml_file_ends_with_a_model_a_card_and_a_curve(tmp_path, story, gpt2b):
    (tmp_path / "run.yaml").write_text(
        f"preset: tiny\ndata: [{story}]\ncache_dir: {tmp_path}\ntrain-tokenizer: 300\nmax_length: 32\n"
        "set: {position_embedding_type: rope, layer_norm_eps: 1e-6}\nbatch_tokens: 512\ntrain_tokens: 1k\n"
        "learning_rate: 1e-2\neval_strategy: steps\neval_on_start: true\npush_to_hub: false\n"
    )
    out = tmp_path / "out"
    results = gpt2b(["train", tmp_path / "run.yaml", "--output-dir", out, "--train-tokens", "10k", "--json"])
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    assert results["steps"] == 20 and results["eval_perplexity"] < results["eval_perplexity_before"] / 3
    assert (model.config.vocab_size, model.config.layer_norm_eps) == (len(tokenizer), 1e-6) == (300, 1e-6)
    assert model.config.eos_token_id == tokenizer.eos_token_id == 0
    assert model.generation_config.eos_token_id in (0, [0])
    card = (out / "README.md").read_text()
    assert f"{results['eval_perplexity']:.1f}"[:3] in card and "lighthouse.txt" in card and "untrained" not in card
    assert str(tmp_path) not in card and "partial" not in card
    assert (out / "loss_curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_seed_reaches_the_initialization(tmp_path, command, gpt2b):
    def initial(name, seed):
        gpt2b(command(tmp_path / name, "--seed", seed, "--learning-rate", 0, "--max-steps", 1))
        return load_file(tmp_path / name / "model.safetensors")["model.embed_tokens.weight"]

    assert torch.equal(initial("a", 1), initial("b", 1)) and not torch.equal(initial("c", 2), initial("a", 1))


def test_lora_leaves_the_merged_model_with_its_adapter_beside_it(tmp_path, base, story, command, gpt2b):
    gpt2b(command(tmp_path, "--lora", "--learning-rate", 0.01, model=base))
    merged, original = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path, base))
    ids = torch.arange(20)[None]
    assert type(merged.model.layers[0].mlp.up_proj) is torch.nn.Linear
    assert not torch.allclose(merged(ids).logits, original(ids).logits, atol=0.1)
    assert_close(merged(ids).logits, PeftModel.from_pretrained(original, tmp_path / "adapter")(ids).logits)
    assert "LoRA of rank 16" in (tmp_path / "README.md").read_text()
    assert gpt2b(["evaluate", tmp_path, "--data", story, "--json"])["perplexity"] > 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "vocab_size=100"], "320 tokens, but the model's vocabulary has 100"),
        (["--max-length", 999], "256 positions"),
        (["--model", "x"], "either --model"),
        (["--lerning-rate", 1], "--lerning-rate"),
        (["--batch-tokens", "lots"], "not a number of tokens"),
        (["--weights", 1, 2], "one positive weight for each"),
        (["--set", "hiden_size=8"], "hidden_size"),
    ],
)
def test_a_bad_command_is_refused_before_anything_is_written(tmp_path, command, gpt2b, flags, message):
    assert message in gpt2b(command(tmp_path / "out", *flags), fails=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [[], ["--lora"]], ids=["full", "lora"])
def test_pushing_ends_with_a_model_that_loads(tmp_path, base, command, gpt2b, hub, flags):  # noqa: F811
    pushing = ["--push-to-hub", "--hub-model-id", "me/log", "--hub-token", TOKEN, "--save-steps", 3]
    gpt2b(command(tmp_path / "out", *pushing, *flags, model=base))
    assert all("modeling_gpt2b.py" in files for files in hub.commits["me/log"] if "model.safetensors" in files)
    assert not any(TOKEN.encode() in content for files in hub.commits["me/log"] for content in files.values())
    pushed, local = (AutoModelForCausalLM.from_pretrained(name) for name in ("me/log", tmp_path / "out"))
    assert type(pushed.lm_head) is type(pushed.model.layers[0].mlp.up_proj) is torch.nn.Linear
    assert_close(pushed.state_dict(), local.state_dict(), 0)
    assert b"Held-out perplexity" in hub.files("me/log")["README.md"]


def test_diagnostics_leave_the_run_as_it_was(tmp_path, command, gpt2b):
    plain, watched = gpt2b(command(tmp_path / "a")), gpt2b(command(tmp_path / "b", "--diagnose-every", 2))
    assert plain["eval_loss"] == watched["eval_loss"]


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, command, gpt2b):
    (tmp_path / "notes.txt").write_text("mine")
    assert "--overwrite" in gpt2b(command(tmp_path), fails=True)
    assert "inside" in gpt2b(command(tmp_path / "out", data=tmp_path), fails=True)
    gpt2b(command(tmp_path, "--overwrite"))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_run_that_cannot_fit_is_told_what_would(tmp_path, command, gpt2b, monkeypatch):
    monkeypatch.setattr(run, "available_memory", lambda device: 20 * memory.GIB)
    message = gpt2b(command(tmp_path, "--preset", "2b", "--per-device-train-batch-size", 1), fails=True)
    assert "20.0 GiB is free. With --low-memory it would need" in message


@pytest.mark.parametrize(("context", "stride"), [(256, 128), (16, 5), (16, 16), (2, 1)])
def test_evaluate_scores_each_token_once(tmp_path, base, bpe, gpt2b, context, stride):
    texts = ["Wind from the west, fresh. Sea moderate. Lit the lamp at dusk, née 灯.", "Fog all day."]
    for name, text in zip("ab", texts, strict=True):
        (tmp_path / f"{name}.txt").write_text(text)
    flags = ["--context", context, "--stride", stride, "--json"]
    report = gpt2b(["evaluate", base, "--data", tmp_path / "a.txt", tmp_path / "b.txt", *flags])

    model, losses, size, stride = AutoModelForCausalLM.from_pretrained(base), [], 0, min(stride, context - 1)
    for text in texts:
        ids = torch.tensor(bpe.encode(text))
        size += len(text.encode()) - len(bpe.decode(ids[:1]).encode())
        for target in range(1, len(ids)):
            start = stride * max(math.ceil((target + 1 - context) / stride), 0)
            losses.append(F.cross_entropy(model(ids[None, start:target]).logits[0, -1], ids[target]).item())
    assert report["tokens"] == len(losses)
    assert report["perplexity"] == pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)
    assert report["bits_per_byte"] == pytest.approx(sum(losses) / math.log(2) / size, rel=1e-4)


@pytest.mark.parametrize("kind", ["pair", "chat"])
def test_evaluate_scores_answers_only(tmp_path, base, bpe, gpt2b, kind):
    messages = [{"role": "user", "content": "Sea?"}, {"role": "assistant", "content": "Very rough"}]
    prompt = bpe.apply_chat_template(
        messages[:1], chat_template=PLAIN_CHAT_TEMPLATE, add_generation_prompt=True, tokenize=False
    )
    row = {"messages": messages} if kind == "chat" else {"prompt": prompt, "completion": "Very rough"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    report = gpt2b(["evaluate", base, "--data", tmp_path / "a.jsonl", "--chat-template", "plain", "--json"])
    context, answer = bpe.encode(prompt), [*bpe.encode("Very rough"), bpe.eos_token_id]
    model = AutoModelForCausalLM.from_pretrained(base)
    loss = model(torch.tensor([context + answer]), labels=torch.tensor([[-100] * len(context) + answer])).loss
    assert (report["tokens"], report["bytes"]) == (len(answer), len("Very rough"))
    assert report["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_inspect_counts_without_allocating(base, gpt2b):
    before = memory.peak_memory(torch.device("cpu"))
    report = gpt2b(["inspect", "--preset", "2b", "--max-length", 512, "--low-memory", "--json"])
    assert report["parameters"] == sum(report["parameters_by_part"].values()) == 2_022_141_440
    assert report["gib_to_train"]["peak"] == report["gib_to_train_with"]["low_memory"] < 16
    assert memory.peak_memory(torch.device("cpu")) - before < 0.2 * memory.GIB
    stored = AutoModelForCausalLM.from_pretrained(base).num_parameters()
    assert gpt2b(["inspect", base, "--json"])["parameters"] == stored
    wider = gpt2b(["inspect", "--preset", "tiny", "--set", "intermediate_size=512", "--json"])["parameters_by_part"]
    assert wider["mlp"] == 2 * (2 * 64 * 512 + 512 + 64)
    assert sum(memory.parameters_by_part(GPT2BConfig.from_preset("124m")).values()) == 124_439_808


def test_help_all_lists_transformers_flags_and_ours(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help-all"])
    assert {"--adam-epsilon", "--ema-decay", "--lora-rank"} <= set(capsys.readouterr().out.replace(",", " ").split())


def test_flags_imply_their_switch_and_override_their_alternatives(tmp_path):
    (tmp_path / "run.yaml").write_text("max_steps: 2")
    values = parse_flags([str(tmp_path / "run.yaml"), "--train-tokens", "5k", "--lora-rank", "4", "--ema-decay", "0.9"])
    assert values["lora"] and values["ema"] and "max_steps" not in values


def test_a_trained_folder_its_card_and_what_is_refused_of_it(tmp_path, command, gpt2b, story):
    gpt2b(command(tmp_path / "a"))
    assert "AutoTokenizer" in (tmp_path / "a" / "README.md").read_text()
    assert "--set" in gpt2b(command(tmp_path / "b", "--set", "intermediate_size=8", model=tmp_path / "a"), fails=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    model.model.norm.weight.data[0] = float("nan")
    model.save_pretrained(tmp_path / "a")
    assert "diagnose" in gpt2b(["evaluate", tmp_path / "a", "--data", story], fails=True)


def test_a_diverged_step_is_not_logged_as_a_perfect_one(tmp_path, command, gpt2b):
    messages = gpt2b(command(tmp_path, "--learning-rate", 1e9, "--max-steps", 14), fails=True)
    assert "'loss': 'nan'" in messages and "'loss': '0'" not in messages


def test_a_run_never_replaces_the_model_that_it_starts_from(tmp_path, command, gpt2b):
    gpt2b(command(tmp_path))
    for model in (tmp_path, tmp_path / "checkpoint-6"):
        assert "another --output-dir" in gpt2b(command(tmp_path, "--overwrite", model=model), fails=True)
    assert (tmp_path / "checkpoint-6" / "model.safetensors").exists()


def test_a_run_that_blows_up_to_a_finite_loss_exports_nothing(tmp_path, command, gpt2b):
    assert "diverged" in gpt2b(command(tmp_path, "--learning-rate", 5, "--warmup-steps", 0), fails=True)
    assert not (tmp_path / "model.safetensors").exists()


def test_two_runs_cannot_share_a_folder(tmp_path, command, gpt2b):
    with run._only_run_in(tmp_path):
        assert "Another run" in gpt2b(command(tmp_path), fails=True)
    assert gpt2b(command(tmp_path))["steps"] == 6
