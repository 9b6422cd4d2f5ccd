"""The model's fields, presets and validation. `docs/model.md` describes each field."""

import difflib
import math
from collections.abc import Collection, Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.activations import ACT2CLS
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .positions import SCHEMES, Scheme
from .provenance import check_record

_SHAPE_FIELDS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")
PRESETS: dict[str, dict[str, Any]] = {
    name: dict(zip(_SHAPE_FIELDS, shape, strict=True))
    for name, shape in {
        "2b": (24, 2560, 20, 2048),
        "1.3b": (24, 2048, 16, 2048),
        "350m": (24, 1024, 16, 1024),
        "124m": (12, 768, 12, 1024),
        "tiny": (2, 64, 4, 256),
    }.items()
}
LAYER_TYPES = ("full_attention", "sliding_attention", "block_sparse_attention", "axial_attention")
CHOICES: dict[str, Collection[str]] = {
    "hidden_act": ACT2CLS,
    "norm_type": ("layernorm", "rmsnorm"),
    "norm_position": ("pre", "post"),
    "position_embedding_type": SCHEMES,
    "init_strategy": ("default", "linear_decay", "sqrt_depth"),
    "init_method": (
        "normal",
        "uniform",
        "xavier_uniform",
        "xavier_normal",
        "kaiming_uniform",
        "kaiming_normal",
        "orthogonal",
        "small_init",
        "adaptive",
    ),
}
DROPOUTS = ("embedding_dropout", "attention_dropout", "activation_dropout", "residual_dropout")
_SIZES = ("vocab_size", "sliding_window", "attention_block_size", "num_experts_per_tok", *_SHAPE_FIELDS)
_OPTIONAL_SIZES = ("intermediate_size", "head_dim", "num_key_value_heads", "num_experts", "cross_attention_hidden_size")
_ROPE_NUMBERS = ("rope_theta", "factor", "partial_rotary_factor", "original_max_position_embeddings")
_GPT2_NAMES = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "n_inner": "intermediate_size",
    "activation_function": "hidden_act",
    "attn_pdrop": "attention_dropout",
    "embd_pdrop": "embedding_dropout",
    "resid_pdrop": "residual_dropout",
}
# Larger sizes overflow a tensor's, or take long to lay out even on the meta device. Any other field's limit is _WIDEST.
_WIDEST = 10**6
_LARGEST = {"num_hidden_layers": 2000} | dict.fromkeys(
    ("vocab_size", "max_position_embeddings", "sliding_window", "attention_block_size", "num_global_tokens"), 2**31 - 1
)
_GPT2_END_OF_TEXT = 50256


def _check_size(name: str, value: Any, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, but is {value!r}.")
    if value > (most := _LARGEST.get(name, _WIDEST)):
        raise ValueError(f"`{name}` must be at most {most:,}, but is {value:,}.")


def check_settings(settings: Mapping[str, Any], *configs: "GPT2BConfig") -> None:
    """Refuse a field that the user set by hand to no effect. Stored configs are free to carry such fields."""
    for name, value in settings.items():
        if value and all(name in config.idle_fields for config in configs):
            raise ValueError(
                f"`{name}` has no effect without {configs[0].idle_fields[name]}. Set that too, or drop it."
            )


class GPT2BConfig(PreTrainedConfig):
    """The defaults are the `2b` preset: a GPT-2 decoder of 24 layers by 2560, with 2,022,141,440 parameters."""

    model_type = "gpt2b"
    keys_to_ignore_at_inference = ["past_key_values", "cache", "router_logits", "aux_loss"]

    vocab_size: int = 50257
    max_position_embeddings: int = 2048
    hidden_size: int = 2560
    num_hidden_layers: int = 24
    num_attention_heads: int = 20
    # These three and `layer_types` follow from the shape when they are left out.
    intermediate_size: int = None  # type: ignore[assignment]
    head_dim: int = None  # type: ignore[assignment]
    num_key_value_heads: int = None  # type: ignore[assignment]

    hidden_act: str = "gelu"
    gated_mlp: bool = False
    norm_type: str = "layernorm"
    norm_position: str = "pre"
    layer_norm_eps: float = 1e-5
    attention_bias: bool = True
    attention_output_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True
    qk_norm: bool = False
    parallel_residual: bool = False
    residual_scale: float = 1.0
    tie_word_embeddings: bool = True

    position_embedding_type: str = "learned"
    rope_parameters: dict[str, Any] = None  # type: ignore[assignment]
    layer_types: list[str] = None  # type: ignore[assignment]
    sliding_window: int = 256
    attention_block_size: int = 256
    num_global_tokens: int = 0
    is_causal: bool = True
    add_cross_attention: bool = False
    cross_attention_hidden_size: int | None = None

    num_experts: int | None = None
    num_experts_per_tok: int = 2
    router_aux_loss_coef: float = 0.01

    embedding_dropout: float = 0.1
    attention_dropout: float = 0.1
    activation_dropout: float = 0.1
    residual_dropout: float = 0.1
    survival_prob: float = 1.0
    initializer_range: float = 0.02
    init_strategy: str = "default"
    init_method: str = "normal"

    use_cache: bool = True
    bos_token_id: int | None = _GPT2_END_OF_TEXT
    eos_token_id: int | list[int] | None = _GPT2_END_OF_TEXT
    pad_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        check_record(kwargs.get("provenance"))
        self._check_other_keys(kwargs)
        self._check_sizes()
        _check_size("num_labels", kwargs.get("num_labels") or 1)
        if isinstance(self.dtype, str):
            self._require("dtype", isinstance(getattr(torch, self.dtype, None), torch.dtype), "a type such as float32")
        if self.head_dim is None:
            if self.hidden_size % self.num_attention_heads:
                raise ValueError(
                    f"`num_attention_heads` ({self.num_attention_heads}) must divide `hidden_size` "
                    f"({self.hidden_size}). Change one of them, or set `head_dim`."
                )
            self.head_dim = self.hidden_size // self.num_attention_heads
        self.intermediate_size = self.intermediate_size or 4 * self.hidden_size
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        if self.layer_types is None:
            self.layer_types = ["full_attention"] * self.num_hidden_layers
        for name in ("bos_token_id", "eos_token_id"):
            if getattr(self, name) == _GPT2_END_OF_TEXT >= self.vocab_size:
                setattr(self, name, None)
        self._require("rope_parameters", isinstance(self.rope_parameters, dict | None), "a dict")
        # Transformers fills in the defaults in place, and the caller's dict should not change.
        self.rope_parameters = dict(self.rope_parameters or {})
        self._check_values()  # before Transformers trips over them
        super().__post_init__(**kwargs)
        self.validate()
        self.base_model_tp_plan = self._tensor_parallel_plan()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Where all layers are of one type, the list follows a later change of their number.
        kinds = vars(self).get("layer_types") if name == "num_hidden_layers" else None
        if kinds and len(set(kinds)) == 1 and type(value) is int and 0 < value <= _LARGEST[name]:
            self.layer_types = [kinds[0]] * value

    @classmethod
    def from_preset(cls, name: str, **overrides: Any) -> "GPT2BConfig":
        """The config of a named shape (`2b`, `1.3b`, `350m`, `124m`, `tiny`), with any field overridden."""
        if name not in PRESETS:
            raise ValueError(f"There is no preset {name!r}. Choose one of: {', '.join(PRESETS)}.")
        known = [field.name for field in fields(cls)]
        known += ["attn_implementation", "num_labels", "output_attentions", "rope_theta", "partial_rotary_factor"]
        for unknown in overrides.keys() - known:
            nearest = _GPT2_NAMES.get(unknown) or difflib.get_close_matches(unknown, known, n=1, cutoff=0)[0]
            raise ValueError(f"GPT2BConfig has no field `{unknown}`. The nearest is `{nearest}`.")
        return cls(**{**PRESETS[name], **overrides})

    def validate(self) -> None:
        """Refuse bad values and combinations. Runs again when a model is built or saved, since fields can be set."""
        self._check_sizes()
        self._check_values()
        self._check_combinations()
        if self.position_embedding_type == "rope":
            self._check_rope()

    @property
    def position_scheme(self) -> Scheme:
        return SCHEMES[self.position_embedding_type]

    @property
    def rotary_dim(self) -> int:
        """How many of a head's dimensions RoPE rotates."""
        return int(self.head_dim * self.rope_parameters.get("partial_rotary_factor", 1.0))

    @property
    def idle_fields(self) -> dict[str, str]:
        """The fields that have no effect on this model, each with the setting that would give it one."""
        kinds, has_rope = set(self.layer_types), self.position_embedding_type == "rope"
        in_blocks = bool(kinds & {"block_sparse_attention", "axial_attention"})
        conditions = [
            ("rope_parameters rope_theta partial_rotary_factor", has_rope, "position_embedding_type=rope"),
            ("norm_bias", self.norm_type == "layernorm", "norm_type=layernorm"),
            ("num_experts_per_tok router_aux_loss_coef", self.num_experts is not None, "num_experts"),
            ("sliding_window", "sliding_attention" in kinds, "sliding_attention in layer_types"),
            ("attention_block_size", in_blocks, "block_sparse_attention or axial_attention in layer_types"),
            ("num_global_tokens", "block_sparse_attention" in kinds, "block_sparse_attention in layer_types"),
            ("cross_attention_hidden_size", self.add_cross_attention, "add_cross_attention=true"),
        ]
        return {name: setting for names, is_met, setting in conditions if not is_met for name in names.split()}

    def _tensor_parallel_plan(self) -> dict[str, str]:
        """How the decoder is split. Experts stay whole, and so do heads that each have their own score bias."""
        plan: dict[str, str] = {}
        if self.position_scheme.bias is None:
            plan |= {f"self_attn.{name}_proj": "colwise" for name in "qkv"} | {"self_attn.o_proj": "rowwise"}
            plan |= {f"self_attn.{name}_norm": "replicated_with_grad_allreduce" for name in "qk" if self.qk_norm}
        if self.num_experts is None:
            plan |= {"mlp.up_proj": "colwise", "mlp.down_proj": "rowwise"}
            plan |= {"mlp.gate_proj": "colwise"} if self.gated_mlp else {}
        return {"embed_tokens": "embedding_rowwise"} | {f"layers.*.{name}": style for name, style in plan.items()}

    def _require(self, name: str, holds: bool, allowed: str) -> None:
        if not holds:
            raise ValueError(f"`{name}` must be {allowed}, but is {getattr(self, name)!r}.")

    def _check_other_keys(self, others: dict[str, Any]) -> None:
        """Transformers keeps any key it is given, and a size under a wrong name would silently be the `2b` preset's."""
        if "model_type" in others:  # a stored config, which may hold keys of the user's own
            if others["model_type"] not in (self.model_type, GPT2BConfig.model_type):
                raise ValueError(
                    f"This is a {others['model_type']!r} model. Convert it first: `gpt2b convert SRC DST`."
                )
            return
        for name in others:
            meant = _GPT2_NAMES.get(name) or "".join(
                difflib.get_close_matches(name, GPT2BConfig.__annotations__, n=1, cutoff=0.9)
            )
            if meant:
                raise ValueError(f"GPT2BConfig has no field `{name}`. Use `{meant}`.")

    def _check_sizes(self) -> None:
        for name in _SIZES + tuple(name for name in _OPTIONAL_SIZES if getattr(self, name) is not None):
            _check_size(name, getattr(self, name))
        _check_size("num_global_tokens", self.num_global_tokens, least=0)

    def _check_values(self) -> None:
        def number(name: str) -> float:
            value = getattr(self, name)
            return value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan

        for name, allowed in CHOICES.items():
            self._require(name, getattr(self, name) in list(allowed), "one of " + ", ".join(allowed))
        for field in fields(self):
            if field.type is bool and field.name in GPT2BConfig.__annotations__:
                self._require(field.name, isinstance(getattr(self, field.name), bool), "True or False")
        for name in DROPOUTS:
            self._require(name, 0 <= number(name) < 1, "at least 0 and below 1")
        for name in ("layer_norm_eps", "residual_scale", "initializer_range"):
            self._require(name, 0 < number(name) < math.inf, "a number above 0")
        self._require("survival_prob", 0 < number("survival_prob") <= 1, "above 0 and at most 1")
        self._require("router_aux_loss_coef", 0 <= number("router_aux_loss_coef") < math.inf, "at least 0")
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            ids = getattr(self, name)
            ids = ids if isinstance(ids, list | tuple) else [] if ids is None else [ids]
            self._require(name, all(isinstance(each, Integral) for each in ids), "a token's id")
        kinds = self.layer_types
        self._require(
            "layer_types",
            isinstance(kinds, list | tuple) and all(kind in LAYER_TYPES for kind in kinds),
            "a list of " + ", ".join(LAYER_TYPES),
        )

    def _check_combinations(self) -> None:
        def refuse(first: str, second: str, reason: str) -> None:
            values = f"`{first}`={getattr(self, first)!r} and `{second}`={getattr(self, second)!r}"
            raise ValueError(f"{values} do not go together: {reason}.")

        if len(self.layer_types) != self.num_hidden_layers:
            refuse("layer_types", "num_hidden_layers", "give one type for each layer")
        if self.num_attention_heads % self.num_key_value_heads:
            refuse("num_key_value_heads", "num_attention_heads", "the first must divide the second")
        if self.num_experts is not None and self.num_experts_per_tok > self.num_experts:
            refuse("num_experts_per_tok", "num_experts", "a token cannot use more experts than there are")
        if self.parallel_residual and self.norm_position == "post":
            refuse("parallel_residual", "norm_position", "parallel branches need their norms before them")
        if not self.is_causal and set(self.layer_types) != {"full_attention"}:
            refuse("is_causal", "layer_types", "sparse layers are causal, so an encoder takes full_attention only")

    def _check_rope(self) -> None:
        self.rope_parameters = self.rope_parameters or {}
        self.convert_rope_params_to_dict()
        kinds = ["default", *ROPE_INIT_FUNCTIONS]
        rope = self.rope_parameters
        self._require("rope_parameters", rope["rope_type"] in kinds, "given a `rope_type` among " + ", ".join(kinds))
        for key in [key for key in _ROPE_NUMBERS if key in rope]:
            is_sound = isinstance(rope[key], Real) and 0 < rope[key] < 2**63
            is_derived = (key, rope[key]) == ("factor", None) and rope["rope_type"] in ("yarn", "longrope")
            self._require("rope_parameters", is_sound or is_derived, f"given a `{key}` above 0")
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise ValueError(
                f"`position_embedding_type`='rope' rotates pairs, but `head_dim` ({self.head_dim}) times the "
                f"`partial_rotary_factor` in `rope_parameters` is {self.rotary_dim}. Make it even, from 2 to head_dim."
            )
        try:
            self.validate_rope()
            if rope["rope_type"] != "default":  # Transformers' validation lets most bad values through
                ROPE_INIT_FUNCTIONS[rope["rope_type"]](self)
        except KeyError as missing:
            raise ValueError(f"`rope_parameters` is incomplete: {missing.args[0]}") from None
        except (TypeError, ValueError, ArithmeticError, RuntimeError) as error:
            raise ValueError(f"`rope_parameters` cannot be used, as {rope}: {error}") from None
