"""A trainer's own copy of its arguments, kept in step with the caller's."""

import copy
from typing import Any

from .arguments import ADAPTER_RATE, FINE_TUNING_RATE, PRETRAINING_RATE, GPT2BTrainingArguments
from .weights import has_adapter, is_pretrained

# These take effect while the trainer is built.
BUILT_IN = """
    use_cpu fp8 offload fsdp_size tp_size pp_size label_smoothing_factor neftune_noise_alpha label_names report_to
    torch_compile torch_compile_backend torch_compile_mode ddp_find_unused_parameters ddp_bucket_cap_mb
"""
# These can follow until the model has been sharded or trained.
PRECISION = "bf16 fp16 bf16_weights"
OPTIMIZER_FIELDS = "optim optim_args optimizer_bits learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon"


class LiveArguments:
    """`resolved` has the defaults filled in. As with `Trainer`, an assignment to it or to `given` counts."""

    def __init__(self, given: GPT2BTrainingArguments, model: Any) -> None:
        self.given, self.width = given, model.config.hidden_size
        tuning_rate = FINE_TUNING_RATE if is_pretrained(model) else PRETRAINING_RATE
        self.default_rate = ADAPTER_RATE if has_adapter(model) else tuning_rate
        self.resolved = given.resolved(self.width, self.default_rate)
        self.names_precision = given.names_precision
        self._assigned: dict[str, Any] = {}  # to `resolved`
        self._batch_is_overruled = False
        self.note_values()

    def note_values(self) -> None:
        self.resolved.take_assignments()
        self._seen_given, self._seen_resolved = self.given.field_values(), self.resolved.field_values()

    def set_global_batch_size(self, sequences: int) -> None:
        """For one run. This is not the user's wish, so it is undone before the next."""
        self.resolved.set_global_batch_size(sequences)
        self.note_values()
        self._batch_is_overruled = True

    def refresh(self, may_cast: bool, for_new_run: bool) -> set[str]:
        """Bring `resolved` up to date, in place. Returns the fields that have changed."""
        on_given = _changes(self._seen_given, self.given.field_values())
        now = self.resolved.field_values()
        assigned = {name: now[name] for name in self.resolved.take_assignments() & now.keys()}
        on_resolved = _changes(self._seen_resolved, now) | assigned
        if not (on_given or on_resolved or (for_new_run and self._batch_is_overruled)):
            return set()
        self._assigned = {name: value for name, value in self._assigned.items() if name not in on_given} | on_resolved
        wanted = copy.copy(self.given)
        wanted.__dict__.update(self._assigned)
        fresh = wanted.resolved(self.width, self.default_rate)
        changed = {name for name, value in fresh.field_values().items() if value != self._seen_resolved[name]}
        if too_late := sorted(changed & set(f"{BUILT_IN} {'' if may_cast else PRECISION}".split())):
            raise ValueError(f"{too_late[0]} was changed too late to take effect. Set it, then build a new trainer.")
        self.resolved.__dict__.update(vars(fresh))
        self.names_precision, self._batch_is_overruled = wanted.names_precision, False
        self.note_values()
        return changed


def _changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A default's number, once assigned, has another type."""
    return {name: value for name, value in now.items() if (type(value), value) != (type(before[name]), before[name])}
