"""Checkpoints that any number of ranks can load, through `torch.distributed.checkpoint` (DCP).

`save` and `load` are the two procedures, and `team` keeps the ranks in step through them.
`entries` and `optimizers` turn a model and its optimizers into named entries, and back. `storage`
puts those into a save's files, with `checksums` and `pickles`. `folder` decides which saves exist,
and records that in the `manifest`. docs/checkpoints.md describes the format.
"""

from overlap.integrations.checkpoint.load import has_checkpoint, load_checkpoint
from overlap.integrations.checkpoint.save import save_checkpoint

__all__ = ["has_checkpoint", "load_checkpoint", "save_checkpoint"]
