"""One stage of a pipeline. It runs the model's own `forward`, with the other stages' blocks taken out.

Every stage keeps the embeddings and the head. Their gradients are summed over the stages, which also ties the head.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from ..layout import real_tokens
from ..loss import IGNORED, language_model_targets, per_target
from ..moe import router_statistics


class Elsewhere(nn.Module):
    """Stands for a block that another process runs, and gives its result if that has been received."""

    received: Tensor | None = None

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        received, self.received = self.received, None
        return hidden if received is None else received.to(hidden.dtype)


class Stage(nn.Module):
    def __init__(self, model: Any, mesh: DeviceMesh, device: torch.device) -> None:
        super().__init__()
        self.model, self.mesh, self.device = model, mesh, device
        self.index, self.stages = mesh.get_local_rank(), mesh.size()
        self.is_last = self.index == self.stages - 1
        layers = model.base_model.layers
        if not hasattr(model, "lm_head") or self.stages > len(layers):
            raise ValueError(f"pp_size={self.stages} needs a GPT2BForCausalLM with at least as many layers.")
        # The last stage also runs the head, so earlier ones take what does not divide.
        first, stop = (-(-len(layers) * index // self.stages) for index in (self.index, self.index + 1))
        self.own = range(first, stop)
        for index in set(range(len(layers))) - set(self.own):
            layers[index] = Elsewhere()
        if not self.is_last:
            model.model.norm = nn.Identity()
        self.targets_in_step: Tensor | int | None = None
        self._schedules: dict[torch.Size, Any] = {}

    def shares(self, name: str) -> bool:
        """Whether every stage holds the weight `name`."""
        return ".layers." not in name and ".norm." not in name

    def forward(self, hidden: Tensor, balance: Tensor, **batch: Tensor) -> tuple[Tensor, ...]:
        """From the last stage's hidden states and balance loss to this one's, or, at the end, to the loss."""
        config, decoder = self.model.config, self.model.model
        if self.index:
            decoder.layers[self.own.start - 1].received = hidden
        if "seed" in batch:  # so that neither the schedule nor its trial pass for shapes moves the dropout
            torch.manual_seed(int(batch.pop("seed")) + self.index)
        labels, shift_labels = batch.pop("labels", None), batch.pop("shift_labels", None)
        balances = config.num_experts is not None and self.training
        outputs = decoder(**batch, use_cache=False, output_router_logits=balances)
        hidden, mask = outputs.last_hidden_state, batch.get("attention_mask")
        balance = balance + hidden[:, 0, 0].float() * 0  # what a stage sends on must have a gradient
        if outputs.router_logits:  # stochastic depth can skip all of a stage's blocks
            statistics = router_statistics(
                outputs.router_logits, config.num_experts_per_tok, real_tokens(mask, hidden.shape[1])
            )
            balance = balance + statistics.balance_loss * len(self.own) / config.num_hidden_layers
        if not self.is_last:
            return hidden, balance
        targets = language_model_targets(hidden, labels, shift_labels, mask, batch.get("position_ids"), IGNORED)
        loss, _ = self.model._score(hidden, targets, self.targets_in_step)
        summed_balance = (balance * (targets != IGNORED).sum(dim=1)).sum()
        return ((loss + config.router_aux_loss_coef * per_target(summed_balance, targets, self.targets_in_step))[None],)

    def train_on(self, batch: dict[str, Tensor], targets_in_step: Tensor) -> Tensor:
        """Forward and backward, a row at a time. The loss is zero on every stage but the last."""
        rows, self.targets_in_step = batch["input_ids"], targets_in_step
        if rows.shape not in self._schedules:  # a schedule's buffers fit one shape
            stage = PipelineStage(self, self.index, self.stages, self.device, group=self.mesh.get_group())
            kind = Schedule1F1B if len(rows) >= self.stages else ScheduleGPipe
            self._schedules = {rows.shape: kind(stage, len(rows), _take_loss, scale_grads=False)}
        nothing = torch.zeros(len(rows), device=self.device)
        batch = batch | {"seed": torch.randint(2**31, (len(rows),))}
        losses: list[Tensor] = []
        carried = () if self.index else (nothing, nothing)
        self._schedules[rows.shape].step(*carried, target=nothing, losses=losses, return_outputs=False, **batch)
        return sum((loss.detach() for loss in losses), nothing[0])

    def score(self, batch: dict[str, Tensor]) -> Tensor:
        """The summed loss, without gradients. It is zero on every stage but the last."""
        rows, group, self.targets_in_step = batch["input_ids"], self.mesh.get_group(), 1
        hidden = torch.empty(*rows.shape, self.model.config.hidden_size, device=self.device)
        if self.index:
            dist.recv(hidden, group=group, group_src=self.index - 1)
        result = self(hidden, hidden.new_zeros(len(rows)), **batch)[0]
        if self.is_last:
            return result[0]
        dist.send(result.float(), group=group, group_dst=self.index + 1)
        return hidden.new_zeros(())


def _take_loss(output: Tensor | tuple[Tensor], target: Tensor) -> Tensor:
    return output[0].sum()
