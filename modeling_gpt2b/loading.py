"""What `from_pretrained` refuses: damaged files, and checkpoints that would leave part of the decoder random."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

if TYPE_CHECKING:
    from transformers import PreTrainedModel as Base
else:
    Base = object

# Left in a state_dict by torch.compile, DistributedDataParallel, FSDP and checkpoint wrappers.
WRAPPER_NAMES = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def some_of(names: Iterable[str], shown: int = 4) -> str:
    """The first few names, and how many others there are."""
    ordered = sorted(names)
    return ", ".join(ordered[:shown]) + (f" and {len(ordered) - shown} more" if len(ordered) > shown else "")


def check_weights_file(path: str | os.PathLike[str]) -> None:
    """Name a weights file that is cut short, which the readers' own errors do not."""
    remedy = "Download or save it again."
    if os.fspath(path).endswith(".safetensors"):
        try:
            with safe_open(path, framework="pt"):
                return
        except SafetensorError as error:
            raise OSError(f"{path} is truncated or damaged ({error}). {remedy}") from error
    with open(path, "rb") as file:
        start = file.read(2)
    if not start or (start == b"PK" and not zipfile.is_zipfile(path)):
        raise OSError(f"{path} is truncated or damaged. {remedy}")


class LoadingMixin(Base):
    """Turns Transformers' warnings about a broken checkpoint into errors."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        except SafetensorError:  # a config without a dtype makes Transformers open a file before the check below
            for path in Path(pretrained_model_name_or_path or "").glob("*.safetensors"):
                check_weights_file(path)
            raise

    @classmethod
    def _load_pretrained_model(
        cls, model: Any, state_dict: Any, checkpoint_files: list[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        for path in checkpoint_files or []:
            check_weights_file(path)
        return super()._load_pretrained_model(model, state_dict, checkpoint_files, *args, **kwargs)

    def _adjust_missing_and_unexpected_keys(self, loading_info: Any) -> None:
        # This hook also sees the base under an adapter, which `output_loading_info` does not.
        super()._adjust_missing_and_unexpected_keys(loading_info)
        missing = set(loading_info.missing_keys)
        if lacking := missing - self._rightly_new(missing):
            wrapped = [key for key in loading_info.unexpected_keys if set(key.split(".")) & set(WRAPPER_NAMES)]
            remedy = (
                f"Its keys carry a wrapper's prefix, as in {min(wrapped)}: `gpt2b convert SRC DST` strips it."
                if wrapped
                else "Check that the config belongs to these weights, and that no file is missing."
            )
            # Or Transformers would go on to report them as newly initialized.
            loading_info.missing_keys, loading_info.unexpected_keys = set(), set()
            raise ValueError(f"The checkpoint {self.config.name_or_path} lacks {some_of(lacking)}. {remedy}")
        self._newly_initialized = missing | {key for key, *_ in loading_info.mismatched_keys}

    def _rightly_new(self, missing: set[str]) -> set[str]:
        """The missing tensors that the checkpoint never had: another task's head, or all of cross-attention."""
        new = set()
        if self.base_model is not self and type(self).__name__ not in (self.config.architectures or []):
            new |= {key for key in missing if not key.startswith(f"{self.base_model_prefix}.")}
        cross_attention = {key for key in self.state_dict() if "cross_attn" in key}
        return new | cross_attention if cross_attention <= missing else new
