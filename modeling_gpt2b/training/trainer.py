"""`Trainer` with the recipe, and with runs that can be killed at any moment.

All randomness in a step is seeded from the step's number, and the data's order does not depend on the processes. So a
checkpoint needs no generator states, and resumes on any layout.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.state import is_initialized
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..adapters import describe_base, record_base
from ..data import PackedDataset, WindowCollator
from ..model_card import write_adapter_card
from ..saving import prepare_trainer_push
from . import checkpoints
from .arguments import GPT2BTrainingArguments
from .batches import EpochBatches, epoch_loader, seed_step
from .compression import compressed_activations
from .ema import WeightAverage
from .evaluation import held_out_loss, perplexity
from .interruptions import Interrupted, Interruption
from .live_arguments import OPTIMIZER_FIELDS, LiveArguments
from .monitor import StepMonitor, unsupported_trainer
from .optimizers import CompactAdamW, MuonWithAdamW, decayed_names, local, parameter_groups
from .parallel import Parallelism
from .progress import replace_stock_progress, say, without_library_bars
from .resuming import RunIdentity
from .weights import has_adapter, load_weights, set_dtypes, without_adapter

# What `Trainer` offers no public hook for. If it renamed one of these, our version would silently never run.
PRIVATE_HOOKS = """
    _wrap_model _clip_grad_norm _get_grad_norm _save_checkpoint _load_from_checkpoint _load_best_model
    _load_optimizer_and_scheduler _load_rng_state
"""


class GPT2BTrainer(Trainer):
    """Takes `Trainer`'s arguments. `origin` holds any further facts that a checkpoint must match to be resumed.

    `trainer.args` is a copy of `args` with the defaults filled in. Later changes to either one are followed.
    """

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
        if missing := [name for name in PRIVATE_HOOKS.split() if not hasattr(Trainer, name)]:
            raise unsupported_trainer(missing[0])
        self.live_arguments = LiveArguments(args, model)
        args = self.live_arguments.resolved
        set_dtypes(model, bool(args.bf16_weights))
        if args.fp8:
            from ..gpu_fp8 import enable_fp8

            enable_fp8(model.to(args.device))
        windows = options.get("train_dataset", options.get("eval_dataset"))
        if not rest and options.get("data_collator") is None and isinstance(windows, PackedDataset):
            # Compiled blocks and a pipeline's buffers want every batch to have one shape.
            length = windows.max_length if args.pp_size > 1 or args.device.type == "cuda" else None
            options["data_collator"] = WindowCollator(length, bool(getattr(model.config, "num_experts", 0)))
        self.identity = RunIdentity(self, origin or {})
        if args.is_sharded:  # afterwards, no process has the whole of the weights
            self.identity.note_starting_weights(model, args)
        self.parallel = Parallelism(model, args)
        self.interruption = Interruption(args.world_size)
        self.monitor = StepMonitor(self.parallel, self.interruption)
        self.steps_trained = 0  # by the latest call of `train`
        self.replaced_checkpoints: list[Path] = []  # another run's, which go once this one has saved
        self.checkpoint_notes: dict[str, Any] = {}  # stored in each manifest, and never compared
        self._adapter_base = describe_base(without_adapter(model)) if has_adapter(model) else None
        self._own_optimizer: Any = None
        self._own_scheduler: Any = None
        super().__init__(model, args, *rest, **options)
        self.add_callback(self.monitor)
        self.add_callback(self.interruption)
        replace_stock_progress(self)
        self.live_arguments.note_values()  # `Trainer` adjusts a few of them

    @property
    def trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def _follow_arguments(self, for_new_run: bool = False) -> None:
        """Take up whatever has been assigned to the arguments since they were last read."""
        if self.is_in_train:
            return
        changed = self.live_arguments.refresh(not (self.args.is_sharded or self.state.global_step), for_new_run)
        if "bf16_weights" in changed:
            set_dtypes(self.model, bool(self.args.bf16_weights))
        if changed & {"bf16", "fp16"} or not is_initialized():
            self.create_accelerator_and_postprocess()
        if changed & set(OPTIMIZER_FIELDS.split()) and not self.custom_optimizer:
            self.optimizer = None
        self._train_batch_size = self.args.train_batch_size

    # The recipe

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return decayed_names(model)

    def create_optimizer(self, model: Any = None) -> Any:
        args = self.args
        is_adamw = args.optim in ("adamw_torch", "adamw_torch_fused", "muon") and self.optimizer_cls_and_kwargs is None
        if self.optimizer is not None:
            return self.optimizer
        groups, rate = parameter_groups(self.model, args.weight_decay, args.muon), args.learning_rate or 0.0
        adam: dict[str, Any] = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        if not is_adamw:
            super().create_optimizer(model)
        elif args.optimizer_bits == 8 or args.bf16_weights:
            self.optimizer = CompactAdamW(groups, rate, bits=args.optimizer_bits or 32, **adam)
        else:
            kind = MuonWithAdamW if args.muon else torch.optim.AdamW
            self.optimizer = kind(groups, rate, fused=args.optim != "adamw_torch", **adam)
        self._own_optimizer = self.optimizer
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is not None:
            return self.lr_scheduler
        scheduler: Any = super().create_scheduler(num_training_steps, optimizer)
        self._own_scheduler = scheduler
        if self.args.lr_scheduler_type == "cosine_with_min_lr":  # Transformers' cosine rises again after the last step
            cosine = scheduler.lr_lambdas[0]
            scheduler.lr_lambdas = [lambda step: cosine(min(step, num_training_steps))] * len(scheduler.lr_lambdas)
        return scheduler

    @property
    def custom_optimizer(self) -> Any:
        """The one that the caller gave in place of the recipe's, if any."""
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's wrapper
        return None if optimizer is self._own_optimizer else optimizer

    @property
    def custom_scheduler(self) -> Any:
        return None if self.lr_scheduler is self._own_scheduler else self.lr_scheduler

    # One step

    def get_train_dataloader(self) -> DataLoader:
        if isinstance(self.train_dataset, torch.utils.data.IterableDataset):
            return (self.identity.stream or self.identity.open_stream()).loader()
        batches = EpochBatches(self.train_dataset, self.args, self.parallel.data_rank, lambda: self.state.global_step)
        return epoch_loader(batches, self.training_collator(), self.args)

    def training_collator(self) -> Any:
        return self._get_collator_with_removed_columns(self.data_collator, description="Training")

    def set_initial_training_values(self, args: Any, dataloader: DataLoader) -> Any:
        epochs, *others = super().set_initial_training_values(args, dataloader)
        return 0 if self.identity.is_finished else epochs, *others  # or Trainer would take one more step

    def get_total_train_batch_size(self, args: Any) -> int:
        return args.global_batch_size

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        self.interruption.stop_if_asked()
        self.monitor.begin_step()
        self._batches_in_step = 0
        seed_step(self.args.seed, self.state.global_step, -1)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        args, stage = self.args, self.parallel.stage
        self.interruption.stop_if_asked()
        number = self._batches_in_step * args.data_parallel_size + self.parallel.data_rank
        seed_step(args.seed, self.state.global_step, number)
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
        if "train_loss" in logs and self.identity.is_finished:  # the mean of no steps
            return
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

    def evaluate(self, *args: Any, **options: Any) -> dict[str, float]:
        self._follow_arguments()
        return super().evaluate(*args, **options)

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
        self._follow_arguments()
        if not self.args.is_sharded:
            super().save_model(output_dir, _internal_call=True)
        else:
            weights = self.parallel.gather_weights(only_trained=has_adapter(self.model))
            if self.args.should_save:
                self._save(output_dir, state_dict=weights)
        if has_adapter(self.model) and self.args.should_save:
            write_adapter_card(Path(output_dir or self.args.output_dir), [])
            if self._adapter_base:
                record_base(Path(output_dir or self.args.output_dir), self._adapter_base)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    # Checkpoints

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *rest: Any, start_over: bool = False, **options: Any
    ) -> TrainOutput:
        """Resumes from the newest checkpoint in `output_dir` by itself, and refuses one from another run.

        With `start_over`, the folder's checkpoints are not resumed, and go once this run has saved its first.
        """
        self._follow_arguments(for_new_run=True)
        args = self.args
        existing = checkpoints.list_checkpoints(args.output_dir)
        with without_library_bars():
            checkpoint = self.identity.find_checkpoint(resume_from_checkpoint, [] if start_over else existing)
            self.replaced_checkpoints = existing if start_over else []
            self.monitor.ema = WeightAverage(self.trained_weights, args.ema_decay) if args.ema else None
            if checkpoint and self.monitor.ema:
                self.monitor.ema.updates = checkpoints.read_manifest(checkpoint)["ema_updates"]
            if self.identity.is_finished:
                say(args, f"This run is finished, so it trained nothing. Its weights come from {checkpoint}.")
            elif checkpoint:
                say(args, f"Resuming from {checkpoint}")
            self._newest_checkpoint, self._saved_step = checkpoint, self.identity.first_step
            evaluates_first = args.eval_on_start
            args.__dict__.update(
                eval_on_start=evaluates_first and not checkpoint
            )  # an assignment would count as the user's
            try:
                with self.interruption.watching(args.save_strategy != "no"):
                    output = self._train_until_stopped(str(checkpoint) if checkpoint else None, *rest, **options)
            finally:
                args.__dict__.update(eval_on_start=evaluates_first)
                self.is_in_train = False
                self.identity.note_end_of_training()
        self.steps_trained = self.state.global_step - self.identity.first_step
        return output if self.steps_trained else output._replace(training_loss=math.nan)

    def _train_until_stopped(self, *args: Any, **options: Any) -> TrainOutput:
        try:
            output = super().train(*args, **options)
            if not self.parallel.total(self.interruption.is_signalled)[0]:
                return output
        except Interrupted:
            self.model.zero_grad()
            self.parallel.reshard()
            if self.state.global_step > self._saved_step:
                self._save_checkpoint(self.model, None)
            self.callback_handler.on_train_end(self.args, self.state, self.control)
            if neftune := getattr(self, "neftune_hook_handle", None):
                neftune.remove()
        saved = f"The run resumes from {self._newest_checkpoint}." if self._newest_checkpoint else "Nothing was saved."
        say(self.args, f"Stopped after step {self.state.global_step:,}. {saved}")
        self.parallel.wait()  # a launcher kills the others as soon as one process exits
        self.interruption.exit()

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
        facts = self.identity.manifest(state.global_step) | {"ema_updates": ema.updates if ema else 0}
        facts |= self.checkpoint_notes
        with checkpoints.new_checkpoint(folder, facts, self.parallel, self.replaced_checkpoints) as staging:
            self.save_model(str(staging), _internal_call=True)
            if not args.save_only_model:
                checkpoints.save_state(staging, self.trained_weights, self.optimizer, ema, self.parallel)
            if self.is_world_process_zero():
                state.save_to_json(str(staging / "trainer_state.json"))
                if not args.save_only_model:
                    checkpoints.save_schedule(staging, self.optimizer, self.lr_scheduler)
                    self._save_scaler(str(staging))
        self._newest_checkpoint, self._saved_step, self.replaced_checkpoints = folder, state.global_step, []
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
