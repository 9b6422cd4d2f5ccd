"""A tokenizer as llama.cpp stores it. llama.cpp has its ways of splitting text built in, and picks one by name."""

import json
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType
from transformers import PreTrainedTokenizerBase

from .older_readers import added_tokens_around_text

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The steps that come before the merges -> llama.cpp's name for them.
_PRE_TOKENIZERS = {
    ("ByteLevel with GPT-2's pattern",): "gpt-2",
    ("NFC", "ByteLevel with GPT-2's pattern"): "olmo",
    ("Digits one by one", "ByteLevel with GPT-2's pattern"): "smollm",
    ("NFC", "Split " + _WORDS.replace("DIGITS", r"\p{N}"), "ByteLevel"): "qwen2",
    ("Split " + _WORDS.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel", "ignore_merges"): "llama-bpe",
}
# The same for SentencePiece's vocabularies -> whether a space is put before the text.
_SENTENCEPIECE = {
    ("Metaspace first", "byte_fallback"): True,
    ("Metaspace always", "byte_fallback"): True,
    ("Metaspace never", "byte_fallback"): False,
    ("Prepend", "Replace", "byte_fallback"): True,
}


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer that llama.cpp can reproduce."""

    tokenizer: PreTrainedTokenizerBase
    size: int  # the model's, which may be padded
    stop_ids: list[int]

    def write(self, writer: GGUFWriter) -> None:
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        description = json.loads(backend.to_str()) if backend else {"model": {"type": type(tokenizer).__name__}}
        steps = _steps(description)
        if steps not in _PRE_TOKENIZERS and steps not in _SENTENCEPIECE:
            raise ValueError(
                f"llama.cpp does not know this pre-tokenizer ({'; '.join(steps) or 'none'}), so it would split text "
                f"differently. It can be that of {', '.join(_PRE_TOKENIZERS.values())} or SentencePiece BPE."
            )
        known = {index: token for token, index in tokenizer.get_vocab().items()}
        tokens = [known.get(index, f"[PAD{index}]") for index in range(self.size)]
        types = [TokenType.NORMAL if index in known else TokenType.UNUSED for index in range(self.size)]
        for index, added in tokenizer.added_tokens_decoder.items():
            if index < self.size:
                types[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED

        merges = description["model"]["merges"]
        if steps in _PRE_TOKENIZERS:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(_PRE_TOKENIZERS[steps])
            writer.add_token_merges([" ".join(pair) for pair in merges])
        else:
            writer.add_tokenizer_model("llama")
            writer.add_add_space_prefix(_SENTENCEPIECE[steps])
            # llama.cpp joins the pair whose result scores highest, so a token's score is its earliest merge.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)}
            types = [
                TokenType.BYTE if token in byte_tokens else kind for token, kind in zip(tokens, types, strict=True)
            ]
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        self._write_special_tokens(writer)
        if isinstance(template := tokenizer.chat_template, dict):
            writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
        elif template:
            writer.add_chat_template(template)

    def _write_special_tokens(self, writer: GGUFWriter) -> None:
        tokenizer = self.tokenizer
        adds_bos, adds_eos = added_tokens_around_text(tokenizer)
        writer.add_add_bos_token(adds_bos)
        writer.add_add_eos_token(adds_eos)
        # The format has three places for tokens that end a reply.
        stops = zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), self.stop_ids, strict=False
        )
        for add, index in [
            (writer.add_bos_token_id, tokenizer.bos_token_id),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *stops,
        ]:
            if index is not None and index < self.size:
                add(index)


def _steps(description: dict[str, Any]) -> tuple[str, ...]:
    model = description["model"]
    steps = [*_describe(description.get("normalizer")), *_describe(description.get("pre_tokenizer"))]
    steps += [] if model["type"] == "BPE" else [model["type"]]
    options = ("byte_fallback", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    return (*steps, *(option for option in options if model.get(option)))


def _describe(step: dict[str, Any] | None) -> list[str]:
    match step:
        case None:
            return []
        case {"type": "Sequence"}:
            return [
                name for part in step.get("normalizers") or step.get("pretokenizers", []) for name in _describe(part)
            ]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["ByteLevel with GPT-2's pattern" if step["use_regex"] else "ByteLevel"]
        case {"type": "Digits", "individual_digits": True}:
            return ["Digits one by one"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [f"Split {pattern}"]
        case {"type": "Metaspace", "replacement": "▁", "split": False}:
            return [f"Metaspace {step['prepend_scheme']}"]
        case (
            {"type": "NFC"}
            | {"type": "Prepend", "prepend": "▁"}
            | {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        ):
            return [step["type"]]
    return [json.dumps(step, ensure_ascii=False)[:120]]
