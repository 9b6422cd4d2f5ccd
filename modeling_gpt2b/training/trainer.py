"""`Trainer` with the recipe, and with runs that can be killed at any moment.

All randomness in a step is seeded from the step's number, and the data's order does not depend on the processes. So a
checkpoint needs no generator states, and resumes on any layout.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, set_seed
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..data import PackedDataset, WindowCollator
from ..saving import prepare_trainer_push
from . import checkpoints
from .arguments import ADAPTER_RATE, FINE_TUNING_RATE, GPT2BTrainingArguments
from .batches import fingerprint, training_loader
from .compression import compressed_activations
from .ema import WeightAverage
from .evaluation import held_out_loss, perplexity
from .monitor import StepMonitor
from .optimizers import CompactAdamW, MuonWithAdamW, decayed_names, local, parameter_groups
from .parallel import Parallelism
from .weights import has_adapter, is_pretrained, load_weights, set_dtypes, without_adapter


class GPT2BTrainer(Trainer):
    """Takes `Trainer`'s arguments. `origin` holds any further facts that a checkpoint must match to be resumed."""

    args: GPT2BTrainingArguments
    model: Any
    optimizer: Any
    state: Any
    processing_class: Any

    def __init__(
        self,
        model: Any,
        args: GPT2BTrainingArguments | None = None,
        *rest: Any,
        origin: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        args = args or GPT2BTrainingArguments()
        if not isinstance(args, GPT2BTrainingArguments):
            raise TypeError(f"GPT2BTrainer takes GPT2BTrainingArguments, not {type(args).__name__}.")
        if args.rate_is_default and (has_adapter(model) or is_pretrained(model)):
            args.learning_rate = ADAPTER_RATE if has_adapter(model) else FINE_TUNING_RATE
        args.choose_precision(model.config.hidden_size)
        set_dtypes(model, args.bf16_weights)
        if args.fp8:
            from ..gpu_fp8 import enable_fp8

            enable_fp8(model.to(args.device))
        windows = options.get("train_dataset", options.get("eval_dataset"))
        if not rest and isinstance(windows, PackedDataset):
            # Compiled blocks and a pipeline's buffers want every batch to have one shape.
            length = windows.max_length if args.pp_size > 1 or args.device.type == "cuda" else None
            options.setdefault("data_collator", WindowCollator(length, bool(getattr(model.config, "num_experts", 0))))
        self.origin = origin or {}
        self.parallel = Parallelism(model, args)
        self.monitor = StepMonitor(self.parallel)
        super().__init__(model, args, *rest, **options)
        self.add_callback(self.monitor)

    @functools.cached_property
    def trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    # The recipe

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return decayed_names(model)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        args = self.args
        is_adamw = args.optim in ("adamw_torch", "adamw_torch_fused") and self.optimizer_cls_and_kwargs is None
        if self.optimizer is not None or not is_adamw:
            return super().create_optimizer(model)
        groups, rate = parameter_groups(self.model, args.weight_decay, args.muon), args.learning_rate or 0.0
        adam: dict[str, Any] = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        if args.optimizer_bits == 8 or args.bf16_weights:
            self.optimizer = CompactAdamW(groups, rate, bits=args.optimizer_bits, **adam)
        else:
            kind = MuonWithAdamW if args.muon else torch.optim.AdamW
            self.optimizer = kind(groups, rate, fused=args.optim == "adamw_torch_fused", **adam)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        is_ours = self.lr_scheduler is None and self.args.lr_scheduler_type == "cosine_with_min_lr"
        scheduler: Any = super().create_scheduler(num_training_steps, optimizer)
        if is_ours:  # Transformers' cosine rises again after the last step
            cosine = scheduler.lr_lambdas[0]
            scheduler.lr_lambdas = [lambda step: cosine(min(step, num_training_steps))] * len(scheduler.lr_lambdas)
        return scheduler

    # One step

    def get_train_dataloader(self) -> DataLoader:
        return training_loader(self)

    def get_total_train_batch_size(self, args: Any) -> int:
        return args.global_batch_size

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if self.state.global_step >= self.state.max_steps:  # resuming a finished run, Trainer would take another step
            return [], None
        self.monitor.begin_step()
        self._batches_in_step = 0
        self._seed(-1)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _seed(self, batch_number: int) -> None:
        set_seed(hash((self.args.seed, self.state.global_step, batch_number)) % 2**32)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        args, stage = self.args, self.parallel.stage
        self._seed(self._batches_in_step * args.data_parallel_size + self.parallel.data_rank)
        self._batches_in_step += 1
        mask, ids = inputs.get("attention_mask"), inputs.get("input_ids")
        tokens = int(mask.sum()) if mask is not None and mask.ndim == 2 else 0 if ids is None else ids.numel()
        decoder = without_adapter(self.model).base_model
        with compressed_activations(decoder) if args.compress_activations else contextlib.nullcontext():
            if stage is None:
                loss = super().training_step(model, inputs, num_items_in_batch)
            else:
                # Trainer has counted the targets on every process, and takes the mean of every process's loss.
                with self.accelerator.autocast():
                    loss = stage.train().train_on(self._prepare_inputs(inputs), num_items_in_batch / args.world_size)
                loss = loss * args.pp_size
        self.monitor.add_batch(loss, tokens)
        return loss

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        return self.parallel.root or super()._wrap_model(model, training, dataloader)

    def autocast_smart_context_manager(self, cache_enabled: bool | None = True) -> Any:
        return self.accelerator.autocast() if self.args.is_sharded else contextlib.nullcontext()

    def _clip_grad_norm(self, model: nn.Module) -> Tensor | None:
        return None if self.args.is_sharded else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        if self.args.is_sharded:
            grad_norm = self.parallel.finish_gradients(self.trained_weights, self.args.max_grad_norm)
        grad_norm = super()._get_grad_norm(model, grad_norm)
        if not self.monitor.step_is_sound(self.args, self.state.global_step + 1, grad_norm):
            model.zero_grad()  # an optimizer passes over weights that have no gradient
        return grad_norm

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 6 * self._block_parameters * inputs["input_ids"].numel() if "input_ids" in inputs else 0

    @functools.cached_property
    def _block_parameters(self) -> int:  # Trainer would count them again for every batch
        return self.model.num_parameters(exclude_embeddings=True)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= {"perplexity": perplexity(logs["loss"]), **self.monitor.measurements(self.args)}
        super().log(logs, start_time)

    # Evaluation and export

    def averaged_weights(self) -> contextlib.AbstractContextManager[None]:
        """Inside this block the model has the moving average as its weights."""
        if self.monitor.ema is None:
            raise ValueError("There is no moving average. Train with ema=True.")
        return self.monitor.ema.applied()

    def save_ema_model(self, output_dir: str | os.PathLike[str]) -> None:
        """Export the moving average as a normal model. Every process must call this."""
        with self.averaged_weights():
            self.save_model(os.fspath(output_dir), _internal_call=True)

    def evaluation_loop(
        self, dataloader: Any, description: str, prediction_loss_only: bool | None = None, **options: Any
    ) -> EvalLoopOutput:
        with self.averaged_weights() if self.args.eval_with_ema and self.monitor.ema else contextlib.nullcontext():
            try:
                is_language_model = hasattr(without_adapter(self.model), "lm_head") and not self.compute_loss_func
                if prediction_loss_only and is_language_model:
                    return held_out_loss(self, dataloader, options.get("metric_key_prefix", "eval"))
                if self.args.tp_size * self.args.pp_size > 1:
                    raise ValueError("With tp_size or pp_size, only a language model's loss can be evaluated.")
                return super().evaluation_loop(dataloader, description, prediction_loss_only, **options)
            finally:
                self.parallel.reshard()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self.args.is_sharded:
            super().save_model(output_dir, _internal_call)
            return
        weights = self.parallel.gather_weights(only_trained=has_adapter(self.model))
        if self.args.should_save:
            self._save(output_dir, state_dict=weights)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    # Checkpoints

    def train(self, resume_from_checkpoint: str | bool | None = None, *rest: Any, **options: Any) -> TrainOutput:
        """Resumes from the newest checkpoint in `output_dir` by itself, and refuses one from another run."""
        args = self.args
        checkpoint, manifest = self.find_checkpoint(resume_from_checkpoint)
        self.monitor.ema = WeightAverage(self.trained_weights, args.ema_decay) if args.ema else None
        if checkpoint:
            checkpoints.check_contents(checkpoint, manifest)
            args.eval_on_start = False
            if self.monitor.ema:
                self.monitor.ema.updates = manifest["ema_updates"]
        return super().train(str(checkpoint) if checkpoint else None, *rest, **options)

    def find_checkpoint(self, wanted: str | bool | None = None) -> tuple[Path | None, dict[str, Any]]:
        """The checkpoint to resume from, if there is one, and its manifest."""
        args = self.args
        wanted = args.resume_from_checkpoint if wanted is None else wanted
        existing = checkpoints.list_checkpoints(args.output_dir)
        if wanted is False and existing:
            raise checkpoints.OtherRunError(f"{args.output_dir} holds checkpoints. Delete them to start again.")
        if wanted is True and not existing:
            raise FileNotFoundError(f"{args.output_dir} holds no checkpoint to resume from.")
        checkpoint = Path(wanted) if isinstance(wanted, str | os.PathLike) else existing[-1] if existing else None
        self._seed(-2)
        self._facts = {"data": fingerprint(self.train_dataset), **self.origin}
        self._facts |= checkpoints.deciding_settings(args, self.model)
        if checkpoint is None:
            return None, {}
        if existing:  # they are about to be rotated out, so they too must be this run's
            checkpoints.check_same_run(existing[0], self._facts)
        manifest = checkpoints.check_same_run(checkpoint, self._facts)
        checkpoints.check_resumable(checkpoint, manifest)
        checkpoints.keep_global_batch(checkpoint, args)
        return checkpoint, manifest

    def weights_are_finite(self) -> bool:
        parts = (local(weight.detach()) for weight in self.trained_weights.values())
        return self.parallel.total(
            sum(0 * extreme for part in parts if part.numel() for extreme in part.aminmax())
        ) == [0]

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        args, state, ema = self.args, self.state, self.monitor.ema
        if self.monitor.failures or not self.weights_are_finite():
            return  # these weights are in doubt, and must not push out a good checkpoint
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(folder)
        self.store_flos()
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                state.stateful_callbacks[type(callback).__name__] = callback.state()
        facts = {
            "run": self._facts,
            "global_batch_size": args.global_batch_size,
            "requested_batch_size": args.requested_batch_size or args.global_batch_size,
            "processes": args.data_parallel_size,
            "ema_updates": ema.updates if ema else 0,
        }
        with checkpoints.new_checkpoint(folder, facts, self.parallel) as staging:
            self.save_model(str(staging), _internal_call=True)
            if not args.save_only_model:
                checkpoints.save_state(staging, self.trained_weights, self.optimizer, ema, self.parallel)
            if self.is_world_process_zero():
                state.save_to_json(str(staging / "trainer_state.json"))
                if not args.save_only_model:
                    checkpoints.save_schedule(staging, self.optimizer, self.lr_scheduler)
                    self._save_scaler(str(staging))
        if self.is_world_process_zero():
            if args.push_to_hub:
                if not has_adapter(self.model):
                    prepare_trainer_push(folder, Path(args.output_dir))
                self._push_from_checkpoint(str(folder))
            checkpoints.rotate(folder, args.save_total_limit, state.best_model_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        load_weights(self.model, Path(resume_from_checkpoint), self.parallel.scatter)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint:
            checkpoints.load_schedule(Path(checkpoint), self.optimizer, self.lr_scheduler)
            checkpoints.load_state(
                Path(checkpoint), self.trained_weights, self.optimizer, self.monitor.ema, self.parallel
            )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        pass
