"""The experts' maths, on rows that have arrived."""

from overlap.experts.activation import (
    ACTIVATIONS,
    FUNCTIONS,
    SWIGLU,
    Activation,
    AnyActivation,
    activation_of,
)
from overlap.experts.base import (
    Backward,
    Batch,
    Copies,
    Form,
    Forward,
    Kind,
    Shape,
    Split,
    Weights,
    own_rows_only,
)
from overlap.experts.convert import Conversion, convert, lower_convert
from overlap.experts.lora import Adapter
from overlap.experts.recognition import recognise
from overlap.experts.select import Path, choose, choose_for

__all__ = [
    "ACTIVATIONS",
    "FUNCTIONS",
    "SWIGLU",
    "Activation",
    "Adapter",
    "AnyActivation",
    "Backward",
    "Batch",
    "Conversion",
    "Copies",
    "Form",
    "Forward",
    "Kind",
    "Path",
    "Shape",
    "Split",
    "Weights",
    "activation_of",
    "choose",
    "choose_for",
    "convert",
    "lower_convert",
    "own_rows_only",
    "recognise",
]
