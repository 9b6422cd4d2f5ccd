"""The invariant of chats, under every chat template in the installed TRL. `pytest -m slow -s` prints the outcomes."""

import json
import random
from collections import Counter

import pytest
from chats import TEMPLATES, Trained, assistant, call, jsonl, templated, tool, user

from modeling_gpt2b.data import DataError
from modeling_gpt2b.data.encoding import Encoder

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
# Those of the families that convert, and one for each way in which a template departs from its generation prompt.
QUICK = {"smollm2", "qwen2_5", "qwen3", "llama3_2", "llama3_1_v2", "mistral_7b_v0_3", "tinyllama", "phi3", "gemma"}
QUICK |= {"deepseek_r1_distill", "deepseekv3", "gptoss", "glm4_7", "gemma4_v6", "olmo3_think", "qwen3_5_think"}
WORDS = ["wind", "Öban", "灯塔", "a, b", "5 < 6", "{x}", "user", "assistant:", "%s", "one\ntwo"]
ALWAYS_TRAINED = {"one exchange", "four exchanges", "weights"}


def conversations(say):
    """Each as (messages, tools), in the form that Transformers documents."""

    def exchanges(count):
        return [turn for _ in range(count) for turn in (user(say()), assistant(say()))]

    def thinking():
        return assistant(say(), **dict.fromkeys(("reasoning_content", "thinking", "reasoning"), say()))

    def use_of_tool(text):
        result = {"role": "tool", "content": say(), "tool_call_id": "call00001", "name": "tide"}
        return [user(say()), assistant(text, tool_calls=[call({"port": say()})]), result, assistant(say())]

    return {
        "one exchange": (exchanges(1), None),
        "four exchanges": (exchanges(4), None),
        "weights": ([user(say()), assistant(say(), weight=0), *exchanges(1)], None),
        "system": ([{"role": "system", "content": say()}, *exchanges(2)], None),
        "reasoning": ([user(say()), thinking(), user(say()), thinking()], None),
        "reasoning in tags": ([user(say()), assistant(f"<think>\n{say()}\n</think>\n\n{say()}"), *exchanges(1)], None),
        "tool": (use_of_tool(""), [tool(say())]),
        "tool, four times": ([turn for _ in range(4) for turn in use_of_tool("")], [tool(say())]),
        "tool and text": (use_of_tool(say()), [tool(say())]),
    }


def inference_prompt(tokenizer, messages, tools):
    def render(messages):
        return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)

    try:
        return render(messages)
    except TypeError:  # the template wants the arguments as OpenAI sends them
        messages = json.loads(json.dumps(messages))
        for function in (each["function"] for message in messages for each in message.get("tool_calls", [])):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return render(messages)


def outcomes(name, folder):
    """Checks each conversation, and says for each whether it was trained on, and if not, why."""
    tokenizer, generator, said = templated(name), random.Random(name), []
    encoder, special = Encoder(tokenizer, None), set(tokenizer.added_tokens_decoder)
    names = [token.content for token in tokenizer.added_tokens_decoder.values()]

    def say(extra=""):
        said.append(f"({len(said)} {generator.choice(WORDS)}{extra})")
        return said[-1]

    def train(messages, tools):
        return Trained(jsonl(folder, {"messages": messages, "tools": tools}), tokenizer, encoder)

    def has(text, part):
        return any(form in text for form in (part, json.dumps(part)[1:-1], json.dumps(part, ensure_ascii=False)[1:-1]))

    def parts(value):
        return [part for part in said if has(json.dumps(value), part)]

    def loses_something(messages, tools):
        try:
            text = "".join(inference_prompt(tokenizer, messages[:end], tools) for end in (2, len(messages)))
        except Exception:
            return True
        return not all(has(text, part) for part in parts([messages, tools]))

    plain, with_names = conversations(say), conversations(lambda: say("".join(generator.choices(names, k=3))))
    for kind, (messages, tools) in plain.items():
        try:
            trained = train(messages, tools)
        except DataError as error:
            assert loses_something(messages, tools), kind
            yield kind, "refused: " + str(error).rpartition("line 1: ")[2].partition(".")[0]
            continue
        if trained.tally.skipped:
            assert not trained.ids and ("turns off" in str(trained.tally) or loses_something(messages, tools)), kind
            yield kind, "skipped: " + next(iter(trained.tally.skipped)).partition(";")[0]
            continue
        answers = [at for at, each in enumerate(messages) if each["role"] == "assistant" and "weight" not in each]
        assert len(trained.runs) == len(answers), kind
        for at, (before, _), scored in zip(answers, trained.runs, trained.scored, strict=True):
            assert tokenizer.decode(before) == inference_prompt(tokenizer, messages[:at], tools), kind
            assert [part for part in said if has(scored, part)] == parts(messages[at]), kind
        assert all(has(trained.text, part) for part in parts([messages, tools])), kind

        named = train(*with_names[kind])
        assert [each for ids in named.ids for each in ids if each in special] == [
            each for ids in trained.ids for each in ids if each in special
        ], kind
        assert all(has(named.text, part) for part in parts(with_names[kind])), kind
        yield kind, "trained"


def is_text_only(name):
    """Templates for images read only lists of parts, and so lose or refuse a string."""
    try:
        return "Oban" in inference_prompt(templated(name), [user("Oban")], None)
    except Exception:
        return False


@pytest.mark.parametrize("name", sorted(QUICK.intersection(NAMES)))
def test_a_chat_is_trained_on_as_inference_sees_it_or_is_accounted_for(tmp_path, name):
    assert {kind for kind, outcome in outcomes(name, tmp_path) if outcome == "trained"} >= ALWAYS_TRAINED


@pytest.mark.slow
def test_the_same_holds_under_every_template(tmp_path):
    names, counts = list(filter(is_text_only, NAMES)), Counter()
    for name in names:
        try:
            counts.update(outcomes(name, tmp_path))
        except AssertionError as error:
            raise AssertionError(name) from error
    print(f"\n{len(names)} of {len(NAMES)} templates are for text")
    print("\n".join(f"{kind}: {count} {outcome}" for (kind, outcome), count in sorted(counts.items())))
    assert all(counts[kind, "trained"] == len(names) for kind in ALWAYS_TRAINED)
