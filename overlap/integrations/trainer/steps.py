"""Runs the micro-batches of gradient accumulation through `forward_backward`.

`Trainer` calls `training_step` once for each. All calls but the last only note their batch. The
last runs them all, with each backward pass held back so that it can go beside the next forward.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from overlap.errors import ConfigError
from overlap.integrations.microbatches import forward_backward
from overlap.integrations.pairing import Pairing
from overlap.integrations.trainer.part import TrainerPart
from overlap.patching import changed

#: In these modules a `training_step` calls `backward` once, and then leaves the gradients alone.
_KNOWN = ("overlap.", "transformers.", "trl.trainer.")


class PairedSteps(TrainerPart):
    """It goes before the user's class, so that it holds back the whole of their step."""

    _pairs = False
    _waiting: list[Any] | None = None

    def _why_not_paired(self) -> str | None:
        for kind in type(self).__mro__:
            if "training_step" in vars(kind) and not kind.__module__.startswith(_KNOWN):
                return f"{kind.__name__} has its own training_step, which may use the gradients"
        if getattr(self.args, "activation_offloading", False):
            return "activation_offloading follows one pass at a time"
        if self.args.ddp_static_graph:
            return "ddp_static_graph is set"
        if "lomo" in str(self.args.optim).lower():
            return "LOMO steps inside the backward pass"
        return None

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._pairs = self.args.gradient_accumulation_steps > 1 and Pairing(self.model).enabled
        if self._pairs and (reason := self._why_not_paired()):
            self._pairs = False
            message = f"accumulation steps are not paired, so less traffic is hidden: {reason}"
            if self.is_world_process_zero():
                warnings.warn(message, stacklevel=1)
        return super()._prepare_for_training(*args, **kwargs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        with changed([(self, "_waiting", [] if self._pairs else None)]):
            return super()._run_epoch(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """If steps are paired: zero, and in the last call of an update the sum of their losses."""
        if self._waiting is None:
            return super().training_step(model, inputs, *args, **kwargs)
        self._waiting.append(inputs)
        accelerator, step = self.accelerator, super().training_step
        if len(self._waiting) < self.current_gradient_accumulation_steps and (
            not accelerator.sync_gradients
        ):
            return torch.zeros((), device=self.args.device)
        batches, self._waiting = self._waiting, []
        updates, reported = accelerator.sync_gradients, list[Tensor]()

        def loss_of(batch: Any) -> Tensor:
            held = list[Tensor]()
            accelerator.sync_gradients = updates and len(reported) == len(batches) - 1
            with changed([(accelerator, "backward", held.append)]):
                reported.append(step(model, batch, *args, **kwargs))
            if len(held) != 1:
                raise ConfigError(
                    f"training_step called backward {len(held)} times, so it cannot be paired: "
                    'give the runtime schedule="chunked"'
                )
            loss = held[0] / accelerator.gradient_accumulation_steps
            return loss if accelerator.scaler is None else accelerator.scaler.scale(loss)

        each = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
        forward_backward(model, loss_of, batches, reduce_each=each)
        return self._logged_sum(reported)

    def _logged_sum(self, losses: list[Tensor]) -> Tensor:
        """`Trainer` logs its running mean in place of a micro-batch's loss that is not finite."""
        if not self.args.logging_nan_inf_filter:
            return torch.stack(losses).sum()
        updates = 1 + self.state.global_step - self._globalstep_last_logged
        total = torch.zeros_like(self._tr_loss)
        for loss in losses:
            total += loss.where(loss.isfinite(), (self._tr_loss + total) / updates)
        return total
