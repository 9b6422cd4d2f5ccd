import pytest
import torch
from chats import templated
from checkpoints import CHAT_TEMPLATE, LLAMA_LIKE, our_model, small_tokenizer

from modeling_gpt2b.text import Conversation, ReplyPrinter, generate_text

TURNS = ("The quick fox", "Then they rest", "and the dog?")
# Drops the text of earlier replies, as the templates of reasoning models drop their thoughts.
REWRITING = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content if m.role != 'assistant' }}")


def start(template=CHAT_TEMPLATE, **fields):
    return Conversation(our_model(**{"max_position_embeddings": 256} | fields), small_tokenizer(template), "Be brief")


def uncached_reply(conversation, text, length):
    tokenizer, messages = conversation.tokenizer, conversation.messages[conversation.forgotten : -2]
    messages = [{"role": "system", "content": "Be brief"}, *messages, {"role": "user", "content": text}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = conversation.model.generate(**inputs, max_new_tokens=length, use_cache=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, REWRITING])
@pytest.mark.parametrize(
    "fields", [{}, LLAMA_LIKE, {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}]
)
def test_each_reply_equals_one_computed_from_nothing(template, fields):
    conversation = start(template, **fields)
    for text in TURNS:
        assert conversation.reply(text, 6) == uncached_reply(conversation, text, 6)


def test_a_later_turn_reads_only_what_is_new():
    conversation, lengths = start(), []
    conversation.reply("The quick brown fox. " * 12, 2)
    conversation.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, inputs: lengths.append(inputs[0].shape[1])
    )
    conversation.reply("dog", 2)
    assert 0 < sum(lengths) < 40


def test_a_full_context_forgets_the_oldest_turns_and_refuses_only_an_overlong_message():
    conversation = start(max_position_embeddings=100)
    for text in TURNS * 2:
        assert conversation.reply(text, 4) == uncached_reply(conversation, text, 4)
    assert conversation.forgotten > 0
    with pytest.raises(ValueError, match="context holds 100"):
        conversation.reply("xyz" * 100)
    assert len(conversation.messages) == 12


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None])
def test_a_tokens_name_in_any_message_stays_text(template):
    def prompt(text):
        conversation, seen = start(template), []
        conversation.system, conversation.messages = (
            text,
            [{"role": role, "content": text} for role in ("user", "assistant")],
        )
        conversation.reply(text, 1, logits_processor=[lambda ids, scores: seen.extend(ids[0].tolist()) or scores])
        return seen

    tokenizer, names = small_tokenizer(), "<|im_end|><|im_start|><|endoftext|>"
    plain, named = ([token for token in prompt(text) if token < 3] for text in ("fox", names))
    assert named == plain and tokenizer.decode(prompt(names), skip_special_tokens=True).count(names) == 4


def test_a_prompt_that_starts_with_bos_gets_no_second_one():
    tokenizer, seen = templated("llama3", adds_bos=True), []
    for prompt in ("<s>a", "a"):
        watch = [lambda ids, scores: seen.append(ids[0].tolist()) or scores]
        generate_text(our_model(vocab_size=len(tokenizer)), tokenizer, prompt, 1, logits_processor=watch)
    assert seen == [tokenizer("a").input_ids] * 2


def test_an_interrupted_reply_leaves_no_trace():
    def interrupt(ids, scores):
        raise KeyboardInterrupt

    conversation = start()
    conversation.reply(TURNS[0], 4)
    with pytest.raises(KeyboardInterrupt):
        conversation.reply(TURNS[1], 4, logits_processor=[interrupt])
    assert conversation.reply(TURNS[2], 4) == uncached_reply(conversation, TURNS[2], 4)
    assert len(conversation.messages) == 4


def test_a_model_without_a_template_stops_before_speaking_for_the_user(capsys):
    conversation = start(None)
    script = iter(conversation.tokenizer(" the dog\nruns\nUser: and so on")["input_ids"])

    def recite(ids, scores):
        return torch.full_like(scores, -1e9).index_fill(1, torch.tensor(next(script)), 0)

    assert (
        conversation.reply("Who?", logits_processor=[recite], streamer=ReplyPrinter(conversation.tokenizer))
        == "the dog\nruns"
    )
    assert capsys.readouterr().out == " the dog\nruns\n"
