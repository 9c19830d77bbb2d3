"""transformers' `Trainer` and its subclasses, on a converted model.

The adapted class has our parts on both sides of the user's class:

    References, PairedSteps, the user's class, Wrapping, Saving, Trainer

So a subclass's own `save_model`, say, still runs, and its `super()` reaches ours. `Trainer` has no
public hooks for any of this, so these parts override its private methods.
"""

import functools
from typing import Any, TypeVar

from overlap.errors import InputError
from overlap.integrations.hf import require_transformers
from overlap.integrations.trainer.references import References
from overlap.integrations.trainer.saving import Saving
from overlap.integrations.trainer.steps import PairedSteps
from overlap.integrations.trainer.wrapping import Wrapping

T = TypeVar("T", bound=type)


def adapt_trainer(trainer_class: T) -> T:
    """A subclass of `Trainer`, or of one such as TRL's `SFTTrainer`, that trains a converted model.

    It takes the same arguments. It wraps the model in DDP or FSDP2 as they say, pairs the steps
    of gradient accumulation, and saves checkpoints that resume on any number of ranks.
    """
    stock = require_transformers().Trainer
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, stock)):
        raise InputError(
            "adapt_trainer takes the class Trainer or a subclass, as in "
            f"adapt_trainer(SFTTrainer)(model=...), not {trainer_class!r}"
        )
    given: Any = trainer_class
    return given if issubclass(given, Wrapping) else _adapted(given, stock)


@functools.cache
def _adapted(trainer_class: type, stock: type) -> Any:
    own = {"__module__": __name__}
    below = type("Spread", (Wrapping, Saving, stock), own)
    users = () if trainer_class is stock else (trainer_class,)
    return type(trainer_class.__name__, (References, PairedSteps, *users, below), own)
