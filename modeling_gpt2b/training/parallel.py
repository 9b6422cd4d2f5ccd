"""Spreads a model over processes with FSDP2, tensor parallelism and a pipeline, in any combination.

Plain data parallelism is `Trainer`'s own DDP, and then every method here is trivial.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from .arguments import GPT2BTrainingArguments
from .optimizers import is_split, local
from .pipeline import Stage
from .weights import has_adapter, without_adapter


class Whole(nn.Module):
    """The root of a sharded model. `Trainer` leaves alone a model that is already wrapped."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Any) -> Any:
        return self.model(**inputs)


class Parallelism:
    """Neighbouring ranks split a layer, since they talk the most, and the farthest ones form the pipeline."""

    def __init__(self, model: Any, args: GPT2BTrainingArguments) -> None:
        self.args, self.model, self.rank = args, model, args.process_index
        self.data_rank = self.rank // args.tp_size % args.data_parallel_size
        self.root: nn.Module | None = None
        self.stage: Stage | None = None
        if args.is_sharded:
            self._shard()

    def _shard(self) -> None:
        args, model = self.args, self.model
        if has_adapter(model) and args.tp_size * args.pp_size > 1:
            raise ValueError("An adapter cannot be combined with tp_size or pp_size. Shard it with fsdp.")
        if not dist.is_initialized():  # offload on a single GPU
            dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        sizes = {"pp": args.pp_size, "copy": args.data_parallel_size // args.fsdp_size, "fsdp": args.fsdp_size}
        self.mesh = init_device_mesh(args.device.type, (*sizes.values(), args.tp_size), mesh_dim_names=(*sizes, "tp"))
        with torch.no_grad():
            for weight in model.parameters():  # the caller may not have seeded every process alike
                first = weight.to(args.device)
                dist.broadcast(first, src=0)
                weight.copy_(first)

        decoder = without_adapter(model).base_model
        if args.pp_size > 1:
            self.stage = Stage(model, self.mesh["pp"], args.device)
        self.root = self.stage or Whole(model)
        if args.tp_size > 1:
            self._split_layers(decoder)
        if args.data_parallel_size == 1 and not args.offload:
            model.to(args.device)
            return
        options: dict[str, Any] = {"mesh": self.mesh["copy", "fsdp"] if sizes["copy"] > 1 else self.mesh["fsdp"]}
        if args.mixed_precision == "bf16":
            options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        if args.offload:
            options["offload_policy"] = CPUOffloadPolicy()
        for block in decoder.layers:
            if any(True for _ in block.parameters()):
                fully_shard(block, **options)
        fully_shard(self.root, **options)

    def _split_layers(self, decoder: Any) -> None:
        config, size = decoder.config, self.args.tp_size
        if config.num_key_value_heads % size or config.intermediate_size % size:
            raise ValueError(
                f"tp_size ({size}) must divide the key and value heads ({config.num_key_value_heads}) and the MLP's "
                f"width ({config.intermediate_size})."
            )
        styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        plan = {name: styles[style]() for name, style in config._tensor_parallel_plan().items() if style in styles}
        for block in decoder.layers:
            if any(True for _ in block.parameters()):
                parallelize_module(
                    block, self.mesh["tp"], {name.removeprefix("layers.*."): plan[name] for name in plan}
                )

    def wait(self) -> None:
        if self.args.world_size > 1:
            dist.barrier()

    def total(self, *values: float | Tensor) -> list[float]:
        """Each value, summed over all processes."""
        device = self.args.device
        stacked = torch.stack([torch.as_tensor(value, dtype=torch.float32).to(device) for value in values])
        if self.args.world_size > 1:
            dist.all_reduce(stacked)
        return stacked.tolist()

    def reshard(self) -> None:
        """After a forward pass with no backward, FSDP2 still shows the gathered weights in place of the real ones."""
        if isinstance(self.root, FSDPModule):
            self.root.reshard()

    @torch.no_grad()
    def finish_gradients(self, weights: Mapping[str, Tensor], max_norm: float) -> Tensor:
        """Make all copies of a gradient agree, clip them, and return their norm before that."""
        args, squares = self.args, []
        for name, weight in weights.items():
            is_shared = self.stage is not None and self.stage.shares(name)
            if weight.grad is None:
                if not is_shared:
                    continue
                weight.grad = torch.zeros_like(weight)
            grad, copies = local(weight.grad), args.data_parallel_size // args.fsdp_size
            if is_shared:  # such as the tied embedding, which the first and the last stage both use
                grad.copy_(self._sum(grad, "pp"))
                copies *= args.pp_size
            if args.tp_size > 1 and not is_split(weight):
                # A QK norm has seen this process's heads only. The others would drift apart by rounding.
                sees_own_heads = name.rpartition(".")[0].endswith(("q_norm", "k_norm")) and self._splits_heads(name)
                grad.copy_(self._sum(grad, "tp") / (1 if sees_own_heads else args.tp_size))
            if not is_split(weight) or weight.placements[-1].is_replicate():  # type: ignore[attr-defined]
                copies *= args.tp_size
            squares.append(torch.linalg.vector_norm(grad, dtype=torch.float32).square() / copies)
        norm = math.sqrt(self.total(torch.stack(squares).sum())[0])
        if 0 < max_norm < norm:
            grads = [local(weight.grad) for weight in weights.values() if weight.grad is not None]
            torch._foreach_mul_(grads, max_norm / (norm + 1e-6))
        return torch.tensor(norm)

    def _splits_heads(self, norm_name: str) -> bool:
        return is_split(self.model.get_submodule(norm_name.rsplit(".", 2)[0]).q_proj.weight)

    def _sum(self, values: Tensor, dimension: str) -> Tensor:
        values = values.to(self.args.device)
        dist.all_reduce(values, group=self.mesh[dimension].get_group())
        return values

    def gather(self, value: Any) -> Any:
        """The whole of a sharded tensor. Every process must call this."""
        return value.detach().to(self.args.device).full_tensor().cpu() if hasattr(value, "full_tensor") else value

    def scatter(self, whole: Tensor, like: Tensor) -> Tensor:
        """This process's part of `whole`, laid out as `like` is."""
        if isinstance(like, DTensor):
            whole = distribute_tensor(whole.to(self.args.device), like.device_mesh, like.placements, src_data_rank=None)
        return whole.to(like.device)

    def writes(self, name: str) -> bool:
        """Whether this is the one process that saves what belongs to the weight `name`."""
        leads_a_stage = self.rank % (self.args.world_size // self.args.pp_size) == 0
        return self.rank == 0 or (leads_a_stage and self.stage is not None and not self.stage.shares(name))

    def gather_weights(self, only_trained: bool) -> dict[str, Tensor]:
        """The unsharded model's `state_dict` on the first process. Every process must call this."""
        state: dict[str, Tensor] = {}
        seen: dict[int, Tensor] = {}
        for name, weight in self.model.state_dict(keep_vars=True).items():
            if weight.requires_grad or not only_trained:
                whole = self.gather(weight).detach()
                if self.writes(name):
                    state[name] = seen.setdefault(id(weight), whole.cpu())  # tied weights stay one tensor
        if self.stage is not None and self.rank % (self.args.world_size // self.args.pp_size) == 0:
            parts: list[Any] | None = [None] * self.args.pp_size if self.rank == 0 else None
            dist.gather_object(state if self.rank else {}, parts, dst=0, group=self.mesh["pp"].get_group())
            for part in parts or []:
                state |= part
        return state
