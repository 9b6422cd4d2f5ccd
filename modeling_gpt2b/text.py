"""Text in, text out: continuing a prompt, and holding a conversation."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from transformers import Cache, PreTrainedTokenizerBase, TextStreamer

from .versions import CACHE_NAME, cache_field

if TYPE_CHECKING:
    from .data.template import ChatTemplate

_NEXT_TURN = "\nUser:"  # in the transcript that a model without a chat template continues


def sampling(
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
) -> dict[str, Any]:
    """Options for `generate`. Temperature 0 is greedy, other sampling settings sample, and None keeps the model's."""
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options = {name: value for name, value in options.items() if value is not None}
    if options:
        options = {"do_sample": False} if temperature == 0 else {"do_sample": True, **options}
    return options if repetition_penalty is None else {**options, "repetition_penalty": repetition_penalty}


def generate_text(
    model: Any, tokenizer: PreTrainedTokenizerBase, prompt: str, max_new_tokens: int | None = None, **options: Any
) -> str:
    """The prompt's continuation: by default up to 128 tokens, or as many as fit. `options` go to `model.generate`."""
    if not prompt:
        raise ValueError("The prompt is empty. Give some text to continue.")
    has_bos = bool(tokenizer.bos_token) and prompt.lstrip().startswith(tokenizer.bos_token)  # as a rendered chat has
    ids = tokenizer(prompt, add_special_tokens=not has_bos, verbose=False)["input_ids"]
    if max_new_tokens is None:
        max_new_tokens = max(1, min(128, model.config.max_position_embeddings - len(ids)))
    tokens = _generate(model, tokenizer, ids, max_new_tokens, options).sequences[0]
    # Decoded by itself, the continuation would lose its leading space under SentencePiece.
    whole, start = (str(tokenizer.decode(part, skip_special_tokens=True)) for part in (tokens, ids))
    return whole[len(start) :]


@dataclass
class Conversation:
    """A chat that keeps its cache between turns, so that each turn reads only what is new.

    When the context is full, the oldest turns leave it. They stay in `messages`.
    """

    model: Any
    tokenizer: PreTrainedTokenizerBase
    system: str | None = None
    messages: list[dict[str, str]] = field(default_factory=list)
    forgotten: int = 0  # how many of the first messages the model no longer sees
    _cache: Cache | None = field(default=None, repr=False)
    _cached_ids: list[int] = field(default_factory=list, repr=False)

    def reply(self, text: str, max_new_tokens: int | None = None, **options: Any) -> str:
        """Answer `text`, by default in up to 512 tokens. `options`, such as a streamer, go to `model.generate`."""
        context = self.model.config.max_position_embeddings
        wanted = 512 if max_new_tokens is None else max_new_tokens
        messages = [*self.messages, {"role": "user", "content": text}]
        forgotten = self.forgotten
        ids = self._prompt(messages[forgotten:])
        while len(ids) + min(wanted, context // 4) > context and forgotten + 1 < len(messages):
            forgotten = min(forgotten + 2, len(messages) - 1)
            ids = self._prompt(messages[forgotten:])
        if len(ids) >= context:
            raise ValueError(f"This message makes {len(ids)} tokens, and the context holds {context}. Shorten it.")

        if not self.tokenizer.chat_template:
            options.setdefault("stop_strings", _NEXT_TURN)
        options |= cache_field(self._take_cache(ids))
        output = _generate(self.model, self.tokenizer, ids, min(wanted, context - len(ids)), options)
        tokens = output.sequences[0].tolist()
        self._cache, self._cached_ids = output[CACHE_NAME], tokens[: int(output[CACHE_NAME].get_seq_length())]

        answer = str(self.tokenizer.decode(tokens[len(ids) :], skip_special_tokens=True))
        answer = answer if self.tokenizer.chat_template else answer.partition(_NEXT_TURN)[0].strip()
        self.messages, self.forgotten = [*messages, {"role": "assistant", "content": answer}], forgotten
        return answer

    def _prompt(self, messages: list[dict[str, str]]) -> list[int]:
        messages = [{"role": "system", "content": self.system}, *messages] if self.system else messages
        return self._template.prompt_ids(messages)

    @cached_property
    def _template(self) -> "ChatTemplate":
        from .data.template import ChatTemplate  # brings the file readers, which `generate` need not wait for

        return ChatTemplate(self.tokenizer)

    def _take_cache(self, ids: list[int]) -> Cache | None:
        """The cache, cut back to the start that it shares with `ids`. A reply that is interrupted leaves none."""
        cache, self._cache = self._cache, None
        # A template may rewrite earlier turns, and a reply need not tokenize as it was generated.
        pairs = enumerate(zip(self._cached_ids, ids[:-1], strict=False))
        shared = next((index for index, (old, new) in pairs if old != new), min(len(self._cached_ids), len(ids) - 1))
        surplus = len(self._cached_ids) - shared
        if cache is None or not shared or cache.is_compileable or (surplus and any(cache.is_sliding)):
            return None  # a static cache has no room to grow, and a window has dropped what cutting would need
        if surplus:
            cache.crop(-surplus)
        return cache


class ReplyPrinter(TextStreamer):
    """Prints a conversation's reply as it is generated, without the start of the user's next turn."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._stop = None if tokenizer.chat_template else _NEXT_TURN
        self._held = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if stop := self._stop:
            text = self._held + text
            # Hold back from the first place where the stop stands, or may yet turn out to.
            places = (at for at in range(len(text)) if stop.startswith(text[at : at + len(stop)]))
            end = next(places, len(text)) if stop in text or not stream_end else len(text)
            text, self._held = text[:end], text[end:]
        super().on_finalized_text(text, stream_end)


class ContinuationPrinter(TextStreamer):
    """Prints a prompt and its continuation. It waits for the first new token, so that a refusal prints nothing."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self._waiting: list[torch.Tensor] | None = None

    def put(self, value: torch.Tensor) -> None:
        if self._waiting is None:
            self._waiting = [value]
            return
        for tokens in (*self._waiting, value):
            super().put(tokens)
        self._waiting = []


def _refuse_nan(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Greedy search would take NaN for the likeliest token, and write on."""
    if not scores.amax() < torch.inf:
        raise FloatingPointError(
            "The model's output is NaN or Inf. `gpt2b diagnose` finds the layer; if it runs in float16, try bfloat16."
        )
    return scores


def _generate(
    model: Any, tokenizer: PreTrainedTokenizerBase, ids: list[int], max_new_tokens: int, options: dict[str, Any]
) -> Any:
    inputs = torch.tensor([ids], dtype=torch.long, device=model.device)
    settings = model.generation_config
    stops = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    stops = [index for index in dict.fromkeys([*stops, tokenizer.eos_token_id]) if index is not None]
    defaults: dict[str, Any] = {"eos_token_id": stops, "pad_token_id": stops[0]} if stops else {}
    if options.get("stop_strings") or settings.stop_strings:
        defaults["tokenizer"] = tokenizer
    options = options | {"logits_processor": [_refuse_nan, *(options.get("logits_processor") or [])]}
    return model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=max_new_tokens,
        **defaults | options | {"use_cache": True, "return_dict_in_generate": True},
    )
