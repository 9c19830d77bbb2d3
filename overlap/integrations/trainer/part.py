"""The base of the adapted trainer's parts."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import Trainer as TrainerPart
else:
    # transformers is optional, so `adapt_trainer` joins the parts to `Trainer` when it is called.
    TrainerPart = object

__all__ = ["TrainerPart"]
