"""The tokens are those that the model will later be given."""

import json

import pytest
from chats import TEMPLATES, Trained, assistant, byte_level, call, jsonl, templated, user
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from modeling_gpt2b.data import Source, corpus, encoding, prepare_data, readers, train_tokenizer
from modeling_gpt2b.data.template import PLAIN_CHAT_TEMPLATE, ChatTemplate
from modeling_gpt2b.data.tokenizing import Backends

CHAT = [user("Wind?"), assistant("West.")]


def sentencepiece(story, form):
    """The three ways in which tokenizer.json puts a space before a text, and a Unigram vocabulary."""
    is_unigram = form == "unigram"
    backend = Tokenizer(models.Unigram() if is_unigram else models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    if form == "bytes":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=True)])
        backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    options = {"vocab_size": 400, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    options["initial_alphabet"] = ["\n", *pre_tokenizers.ByteLevel.alphabet()]
    backend.train([str(story)], (trainers.UnigramTrainer if is_unigram else trainers.BpeTrainer)(**options))
    if form == "normalizer":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module", params=["metaspace", "normalizer", "bytes", "unigram"])
def spaced(story, request):
    return sentencepiece(story, request.param)


@pytest.mark.parametrize(("prompt", "completion"), [("Wind?\n", "West"), ("Wind:", " West"), ("12+3", "0=42")])
def test_nothing_is_put_between_a_prompt_and_its_completion(tmp_path, spaced, prompt, completion):
    ((before, scored),) = Trained(jsonl(tmp_path, {"prompt": prompt, "completion": completion}), spaced).runs
    assert before == spaced(prompt).input_ids
    assert spaced.decode(before + scored, skip_special_tokens=True) == prompt + completion


def test_a_long_row_or_file_is_tokenized_in_parts_to_the_same_tokens(tmp_path, story, spaced, monkeypatch):
    monkeypatch.setattr(encoding, "PART_CHARACTERS", 128)
    monkeypatch.setattr(readers, "BLOCK", 128)
    text = story.read_text()
    (tmp_path / "a.txt").write_text(text)
    for path in (tmp_path / "a.txt", jsonl(tmp_path, {"text": text})):
        parts = Trained(path, spaced).ids
        assert len(parts) > 20 and [token for part in parts for token in part] == [*spaced(text).input_ids, 1]


def test_a_huge_chat_or_pair_is_never_tokenized_whole(tmp_path, bpe, prepare, monkeypatch):
    sizes, get = [], Backends.get

    class Watched:
        def __init__(self, backend):
            self.backend = backend

        def __getattr__(self, name):
            def encode(texts, **options):
                sizes.extend(map(len, texts))
                return getattr(self.backend, name)(texts, **options)

            return encode if name.startswith("encode_batch") else getattr(self.backend, name)

    monkeypatch.setattr(Backends, "get", lambda *arguments, **options: Watched(get(*arguments, **options)))
    bpe.chat_template, huge = PLAIN_CHAT_TEMPLATE, "fog " * 10**5
    rows = {"prompt": huge, "completion": "a"}, {"question": "a", "answer": huge}, {"text": huge}
    assert "skipped 2: chat or pair longer" in prepare(jsonl(tmp_path, *rows)).summary
    assert max(sizes) <= 2 * encoding.PART_CHARACTERS


def test_a_long_chat_takes_as_many_renderings_as_a_short_one(tmp_path, monkeypatch):
    counts, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *args, **options: counts.append(1) or render(*args, **options))

    def renderings(exchanges):
        counts.clear()
        assert len(Trained(jsonl(tmp_path, {"messages": CHAT * exchanges}), templated("qwen3")).runs) == exchanges
        return len(counts)

    assert renderings(200) == renderings(3)


def test_a_long_chat_with_tools_is_rendered_in_linear_time(tmp_path, monkeypatch):
    sizes, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *args, **kw: sizes.append(len(args[1])) or render(*args, **kw))
    messages = (
        CHAT[:1] + [assistant("", tool_calls=[call({"port": "Oban"})]), {"role": "tool", "content": "High"}] * 100
    )
    assert len(Trained(jsonl(tmp_path, {"messages": messages}), templated("qwen3")).runs) == 100
    assert sum(sizes) < 10 * len(messages)


def test_rendered_text_gets_no_second_bos_or_end_token(tmp_path):
    llama, qwen = templated("llama3", "<|eot_id|>", adds_bos=True), templated("qwen2_5", "<|im_end|>")
    prompt = llama.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True)
    for row in ({"text": prompt + "West.<|eot_id|>"}, {"prompt": prompt, "completion": "West."}, {"messages": CHAT}):
        assert Trained(jsonl(tmp_path, row), llama).ids == [llama.apply_chat_template(CHAT).input_ids]
    text = qwen.apply_chat_template(CHAT, tokenize=False)
    for row in ({"text": text}, {"prompt": text[:5], "completion": text[5:]}):
        assert Trained(jsonl(tmp_path, row), qwen).text == text


@pytest.mark.parametrize("header", ["Assistant: ", "Assistant:\n", "Assistant:\n\n"])
@pytest.mark.parametrize("answer", ["the lamp", "\nthe lamp"])
def test_an_answer_follows_the_tokens_of_its_prompt_where_the_two_would_merge(tmp_path, story, header, answer):
    (tmp_path / "a.txt").write_text(story.read_text() + "a\n\n\n" * 99)
    tokenizer = train_tokenizer([Source([tmp_path / "a.txt"])], 300)
    tokenizer.chat_template = (
        f"{{% for m in messages %}}{{{{ {header!r} if m.role == 'assistant' }}}}{{{{ m.content + eos_token }}}}"
        f"{{% endfor %}}{{{{ {header!r} if add_generation_prompt }}}}"
    )
    messages = [user("What?"), assistant(answer)] * 2
    trained = Trained(jsonl(tmp_path, {"messages": messages}), tokenizer)
    prompts = [tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True).input_ids for at in (1, 3)]
    assert [before for before, _ in trained.runs] == prompts and trained.scored == [answer + "<|endoftext|>"] * 2


@pytest.mark.parametrize(
    ("name", "fields", "scored"),
    [
        ("qwen3", {"content": "<think>\nVane.\n</think>\n\nWest."}, "<think>\nVane.\n</think>\n\nWest."),
        ("qwen3", {"content": "West.", "thinking": "Vane."}, "<think>\nVane.\n</think>\n\nWest."),
        ("deepseek_r1_distill", {"content": "<think>\nVane.\n</think>\n\nWest."}, "Vane.\n</think>\n\nWest."),
        ("deepseek_r1_distill", {"content": "West.", "reasoning": "Vane."}, "Vane.\n</think>\n\nWest."),
        ("deepseek_r1_distill", {"content": "West."}, "\n</think>\n\nWest."),
    ],
)
def test_reasoning_is_scored_in_every_turn(tmp_path, name, fields, scored):
    end = "<|im_end|>" if name == "qwen3" else "<｜end▁of▁sentence｜>"
    path = jsonl(tmp_path, {"messages": [user("Wind?"), assistant(**fields)] * 2})
    assert Trained(path, templated(name, end)).scored == [scored + end] * 2


@given(
    st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|", "im_end|>", "<", " ", "a", "\n", "é"]), min_size=1)
)
def test_a_name_in_a_message_is_tokenized_as_the_tokenizer_does_text(story, pieces):
    tokenizer = train_tokenizer([Source([story])], 280)
    tokenizer.add_special_tokens({"extra_special_tokens": [AddedToken("<|im_start|>", normalized=True), "<|im_end|>"]})
    tokenizer.chat_template = "<|im_start|>{{ messages[0].content }}<|im_end|>"
    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    ids = ChatTemplate(tokenizer).prompt_ids([user("".join(pieces))])
    assert ids == [start, *tokenizer("".join(pieces), split_special_tokens=True).input_ids, end]


def test_a_name_stays_text_under_sentencepiece(tmp_path, spaced):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=spaced.backend_tokenizer, eos_token="</s>", bos_token="<s>")
    tokenizer.chat_template = (TEMPLATES / "mistral.jinja").read_text()
    trained = Trained(jsonl(tmp_path, {"messages": [user("a<s>b"), assistant("Write </s> to stop.")]}), tokenizer)
    assert [token for token in trained.ids[0] if token < 2] == [0, 1]
    assert "a<s>b" in trained.text and "Write </s> to stop." in trained.text


def test_names_stay_text_in_keys_and_across_parts_but_not_in_raw_text(tmp_path):
    qwen, name = templated("qwen2_5", "<|im_end|>"), "<|im_end|>"
    question = user([{"type": "text", "text": text} for text in (name[:4], name[4:])])
    answer = assistant("", tool_calls=[call(json.dumps({name: [name]}), name)])
    trained = Trained(jsonl(tmp_path, {"messages": [question, answer]}), qwen)
    assert trained.text.count(name) == 7 and trained.ids[0].count(qwen.eos_token_id) == 3
    for row in ({"text": f"a{name}b"}, {"prompt": f"a{name}", "completion": "b"}):
        assert Trained(jsonl(tmp_path, row), qwen).ids[0].count(qwen.eos_token_id) == 2


def test_a_template_cannot_complete_a_name_that_a_message_begins(tmp_path):
    qwen = templated("qwen3_coder", "<|im_end|>")  # writes <parameter=NAME>
    path = jsonl(tmp_path, {"messages": [user("a"), assistant("", tool_calls=[call({"<|im_end|": 1})])]})
    ((_, scored),) = Trained(path, qwen).runs
    assert "=<|im_end|>" in qwen.decode(scored) and scored.count(qwen.eos_token_id) == 1


def test_turn_markers_that_are_not_special_stay_text_and_other_markup_stays_tokens(bpe):
    bpe.add_tokens(["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "<tool_call>"])
    bpe.chat_template = (TEMPLATES / "deepseek_r1_distill.jinja").read_text("utf-8")
    tokens = bpe.convert_ids_to_tokens(ChatTemplate(bpe).prompt_ids([user("<｜Assistant｜> <think> <tool_call>")]))
    assert [tokens.count(name) for name in ("<｜Assistant｜>", "<think>", "<tool_call>")] == [1, 2, 1]


def test_the_summary_shows_an_example_and_the_unused_columns_also_from_the_cache(tmp_path):
    path = jsonl(tmp_path, {"question": "Wind?\x1b", "answer": "West.", "source": "log"})
    for _ in range(2):
        summary = prepare_data([Source([path])], templated("smollm2", "<|im_end|>"), 256, cache_dir=tmp_path).summary
        assert "    Wind?\\x1b<|im_end|>\n    <|im_start|>assistant\n    ⟦West.<|im_end|>⟧\n" in summary
        assert "columns not used: 'source'" in summary


def test_data_whose_tokens_are_unchanged_has_the_fingerprint_that_format_1_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "FLUSH_TOKENS", 1000)
    monkeypatch.setattr(encoding, "PART_CHARACTERS", 128)
    rows = {"text": "fog " * 900}, {"prompt": "a", "completion": "b"}, {"messages": CHAT * 3}, {"text": "sea " * 900}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=byte_level(), eos_token="</s>", chat_template=PLAIN_CHAT_TEMPLATE
    )
    data = prepare_data([Source([jsonl(tmp_path, *rows)])], tokenizer, 512, cache_dir=tmp_path)
    assert data.train.fingerprint == "09ca721d840aad2a148771b93040aa29fe0bc279b1c0415e981f9c9539e7ae0b"
