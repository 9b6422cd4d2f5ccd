"""`generate()`'s loop for greedy search and sampling.

It uses Transformers' logits processors, stopping criteria, streamers and caches, draws once for each emitted token as
the stock loop does, and hands over to that loop whatever it does not cover.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.cache_utils import Cache, DynamicCache
from transformers.generation import (
    GenerateDecoderOnlyOutput,
    PromptLookupCandidateGenerator,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from .cache import let_grow, static_capacity
from .checks import past_context, wrong_mask_length
from .gpu_decoding import GraphedSteps, can_graph, capturing
from .replaying import ModelChanged
from .versions import CACHE_NAME, cache_field

try:
    from .cpu_decoding import ReplayedSteps, can_replay
    from .speculation import steps_for_one_row
except ImportError:
    can_replay = None  # type: ignore[assignment]

_COVERED_INPUTS = {CACHE_NAME, "attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"}
_COVERED_INPUTS |= {"tokenizer"}  # left among the inputs by `stop_strings`


def _draw(scores: Tensor) -> Tensor:
    # A GPU's generator cannot be used while another thread captures a graph.
    with capturing if scores.is_cuda else nullcontext():
        return scores.softmax(dim=-1).multinomial(1)[:, 0]


def _process(processors: LogitsProcessorList, ids: Tensor, scores: Tensor) -> Tensor:
    """Apply the processors. Top-p sorts its scores, so on a CPU it is shown only the tokens that top-k has left."""
    kinds = [type(processor) for processor in processors]
    if not (scores.is_cpu and kinds[-2:] == [TopKLogitsWarper, TopPLogitsWarper]):
        return processors(ids, scores)
    scores = LogitsProcessorList(processors[:-1])(ids, scores)
    left = (scores.amax(dim=0) != -math.inf).nonzero()[:, 0]
    return scores.index_copy_(1, left, processors[-1](ids, scores[:, left]))


class Steps:
    """Feeds the model one token for each row at a time."""

    def __init__(self, model: Any, cache: Cache, attention_mask: Tensor | None, last_positions: Tensor) -> None:
        self.model, self.cache, self.attention_mask, self.positions = model, cache, attention_mask, last_positions

    @classmethod
    def after(cls, model: Any, cache: Cache, prompt: dict[str, Any], fed: int = 0) -> "Steps":
        """Steps that go on once the prompt, given as the model's inputs, and `fed` further tokens are in the cache."""
        mask = prompt.get("attention_mask")
        mask = None if mask is None else F.pad(mask, (0, fed), value=1)
        return cls(model, cache, mask, prompt["position_ids"][:, -1:] + fed)

    def advance(self, tokens: Tensor, unfinished: Tensor, streamer: Any) -> Tensor | None:
        """Stream `tokens` and return the logits that follow them, or None if no row is unfinished."""
        if streamer is not None:
            streamer.put(tokens.cpu())
        if not unfinished.any():
            return None
        self.positions = self.positions + 1
        if self.attention_mask is not None:
            self.attention_mask = F.pad(self.attention_mask, (0, 1), value=1)
        inputs = {"attention_mask": self.attention_mask, "position_ids": self.positions, **cache_field(self.cache)}
        return self.model(input_ids=tokens[:, None], return_dict=True, **inputs).logits[:, -1]

    def finish(self) -> None:
        """Leave the cache as the stock loop would."""


class DecodingMixin(GenerationMixin):
    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
        """For a static cache. The model wants the padding itself, at one length so that nothing recompiles."""
        if attention_mask is None:
            return None
        return F.pad(
            attention_mask, (0, max(0, static_capacity(kwargs[CACHE_NAME]) - attention_mask.shape[1])), value=1
        )

    def _prepare_generation_config(self, *args: Any, speculate: Any = None, **kwargs: Any) -> Any:
        """`speculate` is False for no guesses at the next tokens, or a model to make them in place of the context."""
        config, model_kwargs = super()._prepare_generation_config(*args, **kwargs)
        if speculate is not None:
            draft = getattr(speculate, "config", None)
            fits = getattr(draft, "model_type", None) == "gpt2b" and draft.vocab_size == self.config.vocab_size  # type: ignore[union-attr]
            if not (fits or isinstance(speculate, bool)):
                raise ValueError("`speculate` must be True, False or a GPT-2B model with the same vocabulary.")
            config._speculate = speculate
        return config, model_kwargs

    def _prepare_model_inputs(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_model_inputs(*args, **kwargs)
        if prepared[0].numel() == 0:
            raise ValueError("The prompt is empty. Give at least one token, such as the tokenizer's `bos_token`.")
        mask, cache, length = prepared[2].get("attention_mask"), prepared[2].get(CACHE_NAME), prepared[0].shape[1]
        past = 0 if cache is None else int(cache.get_seq_length())
        if mask is not None and mask.ndim == 2 and mask.shape[1] not in (length, past + length):
            raise ValueError(wrong_mask_length(mask.shape[1], length, past))
        return prepared

    def _get_candidate_generator(self, *args: Any, **kwargs: Any) -> Any:
        """Transformers' prompt lookup guesses past `max_length`, and so past a learned context."""
        generator = super()._get_candidate_generator(*args, **kwargs)
        if isinstance(generator, PromptLookupCandidateGenerator):
            guess = generator.get_candidates
            generator.get_candidates = lambda *a, **k: (guess(*a, **k)[0][:, : generator.max_length - 1], None)
        return generator

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], mode: Any, batch: int, slots: int
    ) -> None:
        # The first hook that knows the final length, prompts of embeddings included. The last token takes no slot.
        limit = self.config.max_position_embeddings
        if self.config.position_scheme.is_limited and slots > limit:
            mask = model_kwargs.get("attention_mask")
            needed = slots - (0 if mask is None else int((mask == 0).sum(dim=1).min()))
            if needed > limit:
                fitting = (generation_config.max_new_tokens or 0) - (needed + 1 - limit)
                remedy = f"Pass `max_new_tokens={fitting}` or fewer" if fitting > 0 else "Shorten it"
                raise ValueError(past_context(needed + 1, limit, "The prompt with its new tokens", remedy))
        super()._prepare_cache_for_generation(generation_config, model_kwargs, mode, batch, slots)
        let_grow(model_kwargs.get(CACHE_NAME))

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        config: Any = generation_config
        if synced_gpus or not self._covers(input_ids, config, model_kwargs):
            arguments: Any = (input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer)
            return super()._sample(*arguments, **model_kwargs)

        prefill: Any = self._prefill
        logits = prefill(input_ids, config, model_kwargs, is_first_iteration=not config.is_assistant).logits[:, -1]
        steps = self._steps(
            input_ids, model_kwargs, config, most=(stopping_criteria.max_length or 0) - input_ids.shape[1] - 1
        )
        pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
        all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        ids: Any = input_ids

        while logits is not None:
            logits = logits.to(ids.device, torch.float32, copy=True)
            if all_logits is not None:
                all_logits += (logits.clone(),)
            scores = _process(logits_processor, ids, logits)
            if all_scores is not None:
                all_scores += (scores,)
            tokens = _draw(scores) if config.do_sample else scores.argmax(dim=-1)
            if pads:
                tokens = torch.where(unfinished, tokens, config._pad_token_tensor)
            ids = torch.cat((ids, tokens[:, None]), dim=1)
            unfinished = unfinished & ~stopping_criteria(ids, all_scores)
            try:
                logits = steps.advance(tokens, unfinished, streamer)
            except ModelChanged:  # by a processor, the streamer or another thread
                steps = Steps.after(self, steps.hand_over(), model_kwargs, fed=ids.shape[1] - input_ids.shape[1] - 1)
                logits = steps.advance(tokens, unfinished, None)

        steps.finish()
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return ids
        cache = cache_field(model_kwargs[CACHE_NAME])
        return GenerateDecoderOnlyOutput(sequences=ids, scores=all_scores, logits=all_logits, **cache)

    def _covers(self, input_ids: Tensor, config: GenerationConfig, model_kwargs: dict[str, Any]) -> bool:
        given = {name for name, value in model_kwargs.items() if value is not None and value is not False}
        # Prompt tuning swaps `prepare_inputs_for_generation`, which this loop calls for the prompt alone.
        prepares = getattr(self.prepare_inputs_for_generation, "__func__", None)
        return (
            {CACHE_NAME, "position_ids", "use_cache"} <= given <= _COVERED_INPUTS
            and type(model_kwargs[CACHE_NAME]) is DynamicCache
            and prepares is GenerationMixin.prepare_inputs_for_generation
            and not (config.output_attentions or config.output_hidden_states)
            and not self._option("output_router_logits", None)
            and (input_ids.device == self.device or self.device.type == "meta")
        )

    def _steps(self, ids: Tensor, model_kwargs: dict[str, Any], config: GenerationConfig, most: int) -> Any:
        cache, mask = model_kwargs[CACHE_NAME], model_kwargs.get("attention_mask")
        positions = model_kwargs["position_ids"][:, -1:]
        keeps_cache = bool(config.return_dict_in_generate or getattr(cache, "_is_user_defined", False))
        if can_graph(self, config, cache, mask, keeps_cache, most):
            return GraphedSteps(self, cache, mask, positions, keeps_cache, most)
        if can_replay is not None and can_replay(self, config, cache, mask, most):
            # With experts, every further token in a step reads further weights.
            speculate = getattr(config, "_speculate", not self.config.num_experts)
            if len(ids) == 1 and speculate is not False:
                return steps_for_one_row(
                    ids, None if speculate is True else speculate, self, cache, mask, positions, most
                )
            return ReplayedSteps(self, cache, mask, positions, most)
        return Steps.after(self, cache, model_kwargs)
