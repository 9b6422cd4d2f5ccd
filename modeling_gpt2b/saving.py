"""`save_pretrained` and `push_to_hub`: a folder that loads anywhere, with its code and a truthful card."""

import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers.dynamic_module_utils import get_relative_import_files

from .file_names import ADAPTER_FILES, replaced_by_model, weight_files
from .folders import remove_abandoned, staged_folder
from .history import HistoryMixin
from .loading import is_adapter_of_another
from .model_card import logger, write_adapter_card, write_card
from .stored_files import read_json, some_of
from .uploading import upload_model

AUTO_MAP = {
    "AutoConfig": "configuration_gpt2b.GPT2BConfig",
    "AutoModel": "modeling_gpt2b.GPT2BModel",
    "AutoModelForCausalLM": "modeling_gpt2b.GPT2BForCausalLM",
    "AutoModelForSequenceClassification": "modeling_gpt2b.GPT2BForSequenceClassification",
    "AutoModelForTokenClassification": "modeling_gpt2b.GPT2BForTokenClassification",
}


def code_files() -> set[Path]:
    """The files that the model needs as remote code."""
    modeling = Path(__file__).with_name("modeling_gpt2b.py")
    return {modeling, *map(Path, get_relative_import_files(modeling))}


def _add_code(staging: Path, folder: Path) -> bool:
    """Copy the code, unless that would replace the user's own files, such as a `loss.py` in a project's folder."""
    files = code_files()
    clashes = [file.name for file in files if (folder / file.name).exists()]
    if clashes and not (folder / "modeling_gpt2b.py").exists():
        logger.warning(
            f"{folder} has its own {some_of(clashes)}, so the model is saved without its code, and loads only after "
            "`import modeling_gpt2b`. To share it, save it in a folder of its own."
        )
        for file in files:
            (staging / file.name).unlink(missing_ok=True)  # Transformers copies remote code by itself
        return False
    for file in files:
        shutil.copyfile(file, staging / file.name)
    return True


def complete_checkpoint(staging: Path, folder: Path, provenance: dict[str, Any], keeps_tokenizer: bool = True) -> None:
    """Add the code, `auto_map` and the card to the config and weights in `staging`, which is bound for `folder`."""
    has_code = _add_code(staging, folder)
    config = json.loads((staging / "config.json").read_bytes())
    # A subclass that was registered for an Auto class has just saved its own file.
    saved = {file.stem for file in staging.glob("*.py")}
    subclasses = {auto: name for auto, name in (config.get("auto_map") or {}).items() if name.split(".")[0] in saved}
    # `Trainer` turns use_cache off for training and never turns it back on.
    config |= {"auto_map": AUTO_MAP | subclasses, "provenance": provenance, "use_cache": True}
    if not has_code:
        del config["auto_map"]
    (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    write_card(staging, folder, config, keeps_tokenizer)


class _UnsavedToken(str):
    """A token that works in memory, and pickles as None."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "_UnsavedToken":
        return self


def hide_hub_token(arguments: Any) -> None:
    """Keep `hub_token` out of training_args.bin, which `Trainer` pickles and uploads."""
    if isinstance(getattr(arguments, "hub_token", None), str):
        arguments.hub_token = _UnsavedToken(arguments.hub_token)


def _calling_trainer() -> Any:
    """The `Trainer` that is saving the model, if one is. It offers the model no hook, so this reads the stack."""
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = inspect.currentframe()
    while trainer_class and frame:
        if frame.f_code.co_name in ("_save", "save_model") and isinstance(frame.f_locals.get("self"), trainer_class):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


class SavingMixin(HistoryMixin):
    """Saves a model without harming what a folder holds."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        # Inside a PeftModel or an EncoderDecoderModel, this is all that is asked of the model when `Trainer` saves.
        if trainer := _calling_trainer():
            hide_hub_token(trainer.args)
        return super().state_dict(*args, **kwargs)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, torch.Tensor] | None = None,
        push_to_hub: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Save as Transformers does, and add the code and a model card. Old weights go once the new are complete."""
        folder = Path(save_directory)
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file. Name a folder to save the model in.")
        trainer = _calling_trainer()
        if trainer:
            hide_hub_token(trainer.args)
        if not self.should_save_on_this_rank(is_main_process):
            super().save_pretrained(folder, is_main_process, state_dict, False, *args, **kwargs)
        else:
            is_adapter = getattr(self, "_hf_peft_config_loaded", False)
            steps = trainer.state.global_step if trainer else 0
            training = {"event": "trained", "details": {"Steps": steps}} if steps else None
            variant = args[1] if len(args) > 1 else kwargs.get("variant")
            # Every rank writes its own part of a distributed checkpoint, so that cannot be staged.
            in_place = kwargs.get("distributed_checkpoint")
            remove_abandoned(folder)
            stale = self._replaced_by_adapter(folder) if is_adapter else replaced_by_model(variant)
            with nullcontext(folder) if in_place else staged_folder(folder, stale) as staging:
                super().save_pretrained(staging, is_main_process, state_dict, False, *args, **kwargs)
                if trainer and trainer.processing_class is not None:  # which it saves too late for the card
                    trainer.processing_class.save_pretrained(staging)
                if is_adapter:
                    write_adapter_card(staging, self._history.training or ([training] if training else []), folder)
                else:
                    complete_checkpoint(staging, folder, self.provenance(state_dict, training))
                written = {path.name: folder / path.name for path in staging.iterdir() if path.is_file()}
            if trainer and trainer.args.push_to_hub and not is_adapter:
                prepare_trainer_push(folder, Path(trainer.args.output_dir))
            if push_to_hub:
                _upload_saved(written, folder, kwargs)
        # Transformers' own barrier comes before the files are renamed.
        self.barrier_after_gathered_checkpoint_save(getattr(self.config, "distributed_config", None))

    def push_to_hub(
        self, repo_id: str, *, max_shard_size: int | str = "50GB", tags: list[str] | str | None = None, **options: Any
    ) -> Any:
        """Upload the weights, the code, the generation config and a model card. Takes Transformers' usual options."""
        tags = [*(self.model_tags or []), *([tags] if isinstance(tags, str) else tags or [])]
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, max_shard_size=max_shard_size)
            files = {path.name: path for path in Path(folder).iterdir()}
            return upload_model(files, repo_id, tags=tags, **options) if files else None  # other ranks save nothing

    def _replaced_by_adapter(self, folder: Path) -> str:
        """A whole model in the folder stays if it may be the adapter's base, and is replaced if it is another."""
        base = self.peft_config[self.active_adapters()[0]].base_model_name_or_path
        whole_model = rf"|config\.json|{weight_files()}" if is_adapter_of_another(folder, base) else ""
        return ADAPTER_FILES + whole_model


def prepare_trainer_push(checkpoint: Path, output_dir: Path) -> None:
    """`Trainer` copies a checkpoint's config and weights to `output_dir` and uploads that, so put the rest there."""
    if checkpoint.parent.resolve() == output_dir.resolve() and re.fullmatch(r"checkpoint-\d+", checkpoint.name):
        with staged_folder(output_dir, ADAPTER_FILES) as staging:
            _add_code(staging, output_dir)
            write_card(staging, output_dir, read_json(checkpoint / "config.json"))


def _upload_saved(files: dict[str, Path], folder: Path, options: dict[str, Any]) -> None:
    if (folder / "README.md").is_file():
        files["README.md"] = folder / "README.md"
    names = options.keys() & {"private", "token", "create_pr", "commit_message"}
    upload_model(files, options.get("repo_id") or folder.resolve().name, **{name: options[name] for name in names})
