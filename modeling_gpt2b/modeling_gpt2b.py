"""GPT-2B's Transformers classes. `GPT2BModel.forward` is the place to start reading."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import SequenceClassifierOutputWithPast, TokenClassifierOutput
from transformers.utils import can_return_tuple

from .block import GPT2BBlock
from .cache import let_grow
from .checks import (
    EndTokenCheck,
    check_cache_rows,
    check_encoder_states,
    check_positions,
    check_shapes,
    check_token_ids,
)
from .configuration_gpt2b import GPT2BConfig
from .decoding import DecodingMixin
from .engines import engine_calls
from .gpu_attention import FLASH, check_flash_attention, plan_attention
from .initialization import initialize, undrawn
from .layout import read_layout, ready_masks, real_tokens, with_real_start
from .loading import LoadingMixin
from .loss import IGNORED, fused_head_and_loss, language_model_targets, per_target, summed_loss
from .masks import Mask, Pattern, cross_attention_mask, self_attention_mask
from .master_weights import MasterWeightsMixin
from .moe import router_statistics
from .norms import build_norm
from .ops import compute_dtype, drop, normalize, project
from .outputs import GPT2BCausalLMOutput, GPT2BModelOutput, Record, chosen_states, gather
from .registration import register
from .saving import SavingMixin
from .versions import CACHE_NAME, cache_field, take_cache


class GPT2BPreTrainedModel(MasterWeightsMixin, SavingMixin, LoadingMixin, PreTrainedModel):
    config: GPT2BConfig
    config_class = GPT2BConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["GPT2BBlock"]
    _skip_keys_device_placement = ["past_key_values", "cache"]
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True

    def __init__(self, config: GPT2BConfig) -> None:
        config.validate()
        super().__init__(config)

    def _init_weights(self, module: nn.Module) -> None:
        if not (self.config.tie_word_embeddings and module is self.get_output_embeddings()):
            initialize(self.config, module)

    def _option(self, name: str, given: Any) -> Any:
        return getattr(self.config, name, False) if given is None else given

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if attn_implementation is not None and "flash" in attn_implementation:
            check_flash_attention(attn_implementation.removeprefix("paged|"), self.config)
            return attn_implementation
        return super()._check_and_adjust_attn_implementation(attn_implementation, *args, **kwargs)

    def _set_gradient_checkpointing(self, *args: Any, **kwargs: Any) -> None:
        reentrant = getattr(kwargs.get("gradient_checkpointing_func"), "keywords", {}).get("use_reentrant")
        if reentrant and (self.config.num_experts or self.config.position_scheme.bias_weights):
            raise ValueError(
                "`use_reentrant=True` loses the gradients that `num_experts` and relative positions pass around a "
                "block. Use the default, `use_reentrant=False`."
            )
        super()._set_gradient_checkpointing(*args, **kwargs)


class GPT2BModel(GPT2BPreTrainedModel):
    """The stack without a head: embeddings, blocks and the final norm."""

    def __init__(self, config: GPT2BConfig) -> None:
        super().__init__(config)
        width, scheme = config.hidden_size, config.position_scheme
        self.embed_tokens = undrawn(nn.Embedding, config.vocab_size, width)
        self.embed_positions = scheme.embedding(config) if scheme.embedding else None
        self.embed_scale = math.sqrt(width) if scheme.scales_tokens else 1.0
        self.rotary_emb = scheme.rotation(config) if scheme.rotation else None
        self.relative_bias = scheme.bias_weights(config) if scheme.bias_weights else None
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.layers = nn.ModuleList(GPT2BBlock(config, index) for index in range(config.num_hidden_layers))
        self.norm = build_norm(config, width) if config.norm_position == "pre" else nn.Identity()
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | int | list[int] | None = None,
        output_router_logits: bool | None = None,
        **kwargs: Any,
    ) -> GPT2BModelOutput:
        """Zeros in `attention_mask` are padding, on either side. A restart in `position_ids` begins a new document."""
        config = self.config
        check_shapes(config, input_ids, inputs_embeds, attention_mask, position_ids, kwargs)
        if input_ids is not None:
            check_token_ids(input_ids, config.vocab_size, may_wait=not self.training and input_ids.shape[1] > 1)
            inputs_embeds = self.embed_tokens(input_ids)
        assert inputs_embeds is not None

        cross_mask = None
        if encoder_hidden_states is not None:
            check_encoder_states(config, encoder_hidden_states, inputs_embeds.shape[0])
            cross_mask = cross_attention_mask(inputs_embeds, encoder_hidden_states, encoder_attention_mask)
            attention_mask = with_real_start(attention_mask) if position_ids is None else attention_mask
        cache = take_cache(past_key_values, kwargs)
        masks: Any = engine_calls(config, cache, attention_mask, kwargs)
        if masks is None:
            cache = self._choose_cache(cache, use_cache, crosses=cross_mask is not None)
            position_ids, masks = self._lay_out(inputs_embeds, attention_mask, position_ids, cache)
        else:  # A serving engine keeps the cache, and knows who attends to whom.
            cache, kwargs = None, {}
        assert position_ids is not None
        hidden = self._add_positions(inputs_embeds, position_ids)
        rotation = None if self.rotary_emb is None else self.rotary_emb(position_ids)

        wants_attentions = self._option("output_attentions", output_attentions)
        wants_routers = self._option("output_router_logits", output_router_logits)
        kept = chosen_states(self._option("output_hidden_states", output_hidden_states), len(self.layers) + 1)
        records = [Record(wants_attentions) for _ in self.layers] if wants_attentions or wants_routers else []
        states = []
        for index, (block, kind) in enumerate(zip(self.layers, self._layer_types(), strict=True)):
            states.append(hidden if kept and index in kept else None)
            hidden = block(
                hidden,
                encoder_hidden_states,
                cache=cache,
                mask=masks[kind],
                rotation=rotation,
                cross_mask=cross_mask,
                record=records[index] if records else None,
                **({} if config._attn_implementation in ("sdpa", "eager", FLASH) else kwargs),
            )
        hidden = normalize(self.norm, hidden)
        states.append(hidden if kept and len(states) in kept else None)

        return GPT2BModelOutput(
            last_hidden_state=hidden,
            hidden_states=None if kept is None else tuple(states),
            attentions=gather(records, "attentions"),
            cross_attentions=gather(records, "cross_attentions"),
            router_logits=gather(records, "router_logits") if wants_routers else None,
            **cache_field(cache),
        )

    def _layer_types(self) -> list[str]:
        """One for each block, also after blocks were added or removed."""
        kinds = self.config.layer_types
        if len(kinds) != len(self.layers) and len(set(kinds)) > 1:
            raise ValueError(f"The model has {len(self.layers)} blocks, but `config.layer_types` lists {len(kinds)}.")
        return kinds if len(kinds) == len(self.layers) else kinds[:1] * len(self.layers)

    def _choose_cache(self, cache: Cache | None, use_cache: bool | None, crosses: bool) -> Cache | None:
        recomputes = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is not None and recomputes:
            raise ValueError("Activation checkpointing would write to the cache twice. Turn it off, or pass no cache.")
        if cache is not None and not self.config.is_causal:
            raise ValueError("An encoder (`is_causal=False`) cannot use a cache: new tokens change the earlier ones.")
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if cache is None and use_cache and self.config.is_causal and not recomputes:
            cache = DynamicCache(config=self.config)
            let_grow(cache)
            return EncoderDecoderCache(cache, DynamicCache()) if crosses else cache
        return cache

    def _add_positions(self, embeds: Tensor, position_ids: Tensor) -> Tensor:
        if self.config.position_scheme.is_limited:
            limit, length = self.config.max_position_embeddings, embeds.shape[1]
            check_positions(position_ids, limit, may_wait=length > (limit if self.training else 1))
        if self.embed_positions is not None:
            positions = self.embed_positions(position_ids).to(embeds.device, embeds.dtype)
            embeds = torch.add(positions, embeds, alpha=self.embed_scale)
        return drop(self.dropout, embeds)

    def _lay_out(
        self, hidden: Tensor, attention_mask: Any, position_ids: Tensor | None, cache: Cache | None
    ) -> tuple[Tensor, dict[str, Mask]]:
        """Each token's position, and one mask for each kind of layer."""
        config, scheme = self.config, self.config.position_scheme
        check_cache_rows(cache, hidden.shape[0])
        custom = ready_masks(attention_mask, config.layer_types)
        attention_mask = None if isinstance(attention_mask, dict) else attention_mask
        # No causal query looks at padding behind it, so only flash-attn, which leaves it out, needs to be told.
        ignores_right_padding = config.is_causal and config._attn_implementation != FLASH
        layout = read_layout(hidden, attention_mask, position_ids, cache, ignores_right_padding)
        bias = scheme.bias(config, self.relative_bias, hidden.device) if scheme.bias else None
        masks = {}
        for kind in dict.fromkeys(config.layer_types):
            layer = config.layer_types.index(kind)
            masks[kind] = self_attention_mask(Pattern.of(config, kind), layout, bias, custom.get(kind), cache, layer)
            plan_attention(masks[kind], config, hidden, compute_dtype(hidden), self.training)
        return layout.position_ids if position_ids is None else position_ids, masks


class GPT2BForCausalLM(GPT2BPreTrainedModel, DecodingMixin, GenerationMixin):
    """The decoder with its language-model head."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    _tp_plan = {"lm_head": "colwise_gather_output"}
    _fsdp_plan = {"lm_head": "keep_full_weight"}

    def __init__(self, config: GPT2BConfig) -> None:
        if not config.is_causal:
            raise ValueError(
                "GPT2BForCausalLM needs `is_causal=True`, or it would see the tokens that it predicts. "
                "Load an encoder with AutoModel or a classification class."
            )
        super().__init__(config)
        self.model = GPT2BModel(config)
        self.lm_head = undrawn(nn.Linear, config.hidden_size, config.vocab_size, bias=False)
        self._check_end_tokens = EndTokenCheck()
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        output_router_logits: bool | None = None,
        **kwargs: Any,
    ) -> GPT2BCausalLMOutput:
        """`labels` line up with the input and are shifted here. `shift_labels` are already each position's target."""
        total, ignore_index = kwargs.pop("num_items_in_batch", None), kwargs.pop("ignore_index", IGNORED)
        # Not in the signature, where `Trainer` would take it for a second label and stop evaluating.
        shift_labels = kwargs.pop("shift_labels", None)
        output_router_logits = self._option("output_router_logits", output_router_logits)
        scores = labels is not None or shift_labels is not None
        balances = self.config.num_experts is not None and scores and self.training
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            encoder_hidden_states=encoder_hidden_states,
            encoder_attention_mask=encoder_attention_mask,
            output_router_logits=output_router_logits or balances,
            return_dict=True,
            **kwargs,
        )
        hidden = outputs.last_hidden_state
        aux_loss = None
        if outputs.router_logits is not None:
            real = real_tokens(attention_mask, hidden.shape[1])
            aux_loss = router_statistics(outputs.router_logits, self.config.num_experts_per_tok, real).balance_loss

        if not scores:
            loss, logits = None, project(_keep(hidden, logits_to_keep), self.lm_head)[0]
        else:
            targets = language_model_targets(hidden, labels, shift_labels, attention_mask, position_ids, ignore_index)
            check_token_ids(targets.masked_fill(targets == IGNORED, 0), self.config.vocab_size, False, "Label")
            if self.training and input_ids is not None and labels is not None:
                self._check_end_tokens(self.config.eos_token_id, input_ids, labels, attention_mask, position_ids)
            targets = _keep(targets, logits_to_keep)
            loss, logits = self._score(_keep(hidden, logits_to_keep), targets, total)
            if balances and aux_loss is not None:
                summed = aux_loss.to(loss.device) * (targets != IGNORED).sum().to(loss.device)
                loss = loss + self.config.router_aux_loss_coef * per_target(summed, targets, total)

        return GPT2BCausalLMOutput(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            cross_attentions=outputs.cross_attentions,
            router_logits=outputs.router_logits if output_router_logits else None,
            aux_loss=aux_loss,
            **cache_field(getattr(outputs, CACHE_NAME)),
        )

    def _score(self, hidden: Tensor, targets: Tensor, total: Tensor | int | None) -> tuple[Tensor, Tensor]:
        """The loss and the logits."""
        customized = hasattr(self, "_loss_function")  # the caller has set `model.loss_function`
        if self.training and not customized and (fused := fused_head_and_loss(self.lm_head, hidden, targets)):
            return per_target(fused[0], targets, total), fused[1]
        (logits,) = project(hidden, self.lm_head)
        if customized:
            given = {"labels": targets.roll(1, dims=-1), "shift_labels": targets, "num_items_in_batch": total}
            return self.loss_function(logits=logits, vocab_size=logits.shape[-1], **given), logits
        return per_target(summed_loss(logits, targets), targets, total), logits


def _keep(states: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """The positions asked for: the last few, a list of columns, or per row a mask or a list."""
    if isinstance(logits_to_keep, int):
        return states[:, -logits_to_keep:]
    if logits_to_keep.ndim == 1:
        return states[:, logits_to_keep]
    if logits_to_keep.dtype == torch.bool:
        return states[logits_to_keep]
    return states[torch.arange(states.shape[0], device=states.device)[:, None], logits_to_keep]


class GPT2BForSequenceClassification(GPT2BPreTrainedModel):
    """Scores each row from its last real token."""

    accepts_loss_kwargs = False  # the loss is a plain mean, which `Trainer` has to divide when it accumulates

    def __init__(self, config: GPT2BConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = GPT2BModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
        outputs = self.model(
            input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, return_dict=True, **kwargs
        )
        hidden = outputs.last_hidden_state
        real = real_tokens(attention_mask, hidden.shape[1])
        if real is None and hidden.shape[0] > 1 and self.config.pad_token_id is None:
            raise ValueError("To find each row's last token, pass `attention_mask` or set `config.pad_token_id`.")
        if real is None and input_ids is not None and self.config.pad_token_id is not None:
            real = input_ids != self.config.pad_token_id
        slots = torch.arange(hidden.shape[1], device=hidden.device)
        last = -1 if real is None else (slots * real.to(hidden.device)).argmax(dim=1)
        logits = self.score(hidden[torch.arange(hidden.shape[0], device=hidden.device), last])
        loss = None
        if labels is not None:
            loss = self.loss_function(labels=labels, pooled_logits=logits.float(), config=self.config)
        return SequenceClassifierOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            **cache_field(getattr(outputs, CACHE_NAME)),
        )


class GPT2BForTokenClassification(GPT2BPreTrainedModel):
    """Scores every token."""

    def __init__(self, config: GPT2BConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = GPT2BModel(config)
        self.dropout = nn.Dropout(config.residual_dropout)
        self.score = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> TokenClassifierOutput:
        total = kwargs.pop("num_items_in_batch", None)
        outputs = self.model(
            input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, return_dict=True, **kwargs
        )
        logits = self.score(self.dropout(outputs.last_hidden_state))
        loss = None if labels is None else per_target(summed_loss(logits, labels), labels, total)
        return TokenClassifierOutput(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, attentions=outputs.attentions
        )


register(GPT2BModel, GPT2BForCausalLM, GPT2BForSequenceClassification, GPT2BForTokenClassification)
