"""Choosing or training the tokenizer."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from .examples import Pair, Text
from .options import DataError, Tally
from .sources import Source
from .template import PLAIN_CHAT_TEMPLATE

END_OF_TEXT = "<|endoftext|>"
SAMPLE_CHARACTERS = 200_000_000  # BPE keeps every distinct word in memory, and learns little from more
LARGEST_VOCABULARY = 10**7  # the trainer reserves room for all of it, and aborts the process if it cannot


def train_tokenizer(sources: Sequence[Source], vocab_size: int) -> PreTrainedTokenizerBase:
    """Byte-level BPE, which can write any text in any language."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if not len(alphabet) < vocab_size <= LARGEST_VOCABULARY:
        raise DataError(
            f"A vocabulary has 257 to {LARGEST_VOCABULARY:,} tokens (256 bytes and an end token come first), "
            f"not {vocab_size:,}."
        )
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    samples = (sample_text(source, SAMPLE_CHARACTERS // len(sources)) for source in sources)
    backend.train_from_iterator(itertools.chain.from_iterable(samples), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END_OF_TEXT, eos_token=END_OF_TEXT)


def sample_text(source: Source, characters: int) -> Iterator[str]:
    for example in source.examples(Tally()):
        if isinstance(example, Text):
            texts = [example.text]
        elif isinstance(example, Pair):
            texts = [example.prompt, example.completion]
        else:
            texts = [message["content"] for message in example.messages]
        yield from texts
        characters -= sum(map(len, texts))
        if characters <= 0:
            return


def set_chat_template(tokenizer: PreTrainedTokenizerBase, template: str) -> None:
    """`template` is 'plain' or the path of a Jinja file."""
    if template != "plain" and not Path(template).is_file():
        raise DataError(f"The chat template {template} is no file. Give a Jinja file, or 'plain'.")
    tokenizer.chat_template = PLAIN_CHAT_TEMPLATE if template == "plain" else Path(template).read_text("utf-8-sig")


def check_vocabulary(tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
    if len(tokenizer) > vocab_size:
        raise DataError(
            f"The tokenizer has {len(tokenizer):,} tokens, but the model's vocabulary has {vocab_size:,}. Use the "
            f"model's own tokenizer, or call model.resize_token_embeddings({len(tokenizer)}) and save it first."
        )
