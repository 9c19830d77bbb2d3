"""A trainer's checkpoints: the model as transformers stores it, and the optimizer in parts."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from overlap.errors import CheckpointError
from overlap.integrations.checkpoint import load_checkpoint, save_checkpoint
from overlap.integrations.hf import save_pretrained
from overlap.integrations.hf.reloading import reload
from overlap.integrations.hf.saving import save_state_dict
from overlap.integrations.trainer.part import TrainerPart
from overlap.integrations.whole_state import taking_own_parts
from overlap.integrations.wrapped import reshard
from overlap.patching import changed

#: A stock `Trainer` fails on a folder of this name. With another it would start a new optimizer.
_IN_PARTS = "optimizer"
_STOCK_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"
#: What a stock `Trainer` writes under FSDP.
_UNREADABLE = ("optimizer.bin", "optimizer_0")


class _WithoutWeights(nn.Module):
    """Names the optimizer's parameters for a checkpoint, and has no state of its own."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        reshard(model)
        self.model = model

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return {}

    def load_state_dict(self, *_: Any, **__: Any) -> Any:
        return None


class Saving(TrainerPart):
    """Every rank takes part in each of these."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write what stock transformers or PEFT opens, with the tokenizer and the arguments."""
        import safetensors.torch

        output_dir = self.args.output_dir if output_dir is None else output_dir
        if hasattr(self.model, "save_pretrained"):
            save_pretrained(self.model, output_dir)
        else:
            save_state_dict(self.model, output_dir)
        writers = ((self.model, "save_pretrained"), (safetensors.torch, "save_file"))
        with changed((owner, name, lambda *_, **__: None) for owner, name in writers):
            super().save_model(output_dir, _internal_call=True)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        model = _WithoutWeights(self.model)
        save_checkpoint(Path(output_dir, _IN_PARTS), model, self.optimizer.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()  # the first rank writes the last file

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        reload(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        reload(self.model, self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder, optimizer = Path(checkpoint), self.optimizer.optimizer
        if (folder / _IN_PARTS).is_dir():
            load_checkpoint(folder / _IN_PARTS, _WithoutWeights(self.model), optimizer)
        elif (folder / _STOCK_OPTIMIZER).is_file():
            whole = torch.load(folder / _STOCK_OPTIMIZER, "cpu", weights_only=True, mmap=True)
            with taking_own_parts(optimizer):
                optimizer.load_state_dict(whole)
        elif found := set(_UNREADABLE) & set(os.listdir(folder)):
            raise CheckpointError(
                f"{folder / found.pop()} is from accelerate's FSDP, and cannot be read. To go on "
                "with a new optimizer, move it away"
            )
        else:  # `save_only_model`
            return
        self.lr_scheduler.load_state_dict(torch.load(folder / _SCHEDULER, weights_only=True))
