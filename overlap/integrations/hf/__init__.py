"""Models from transformers: converting, loading and saving them."""

from overlap.integrations.hf.convert import parallelize, require_transformers
from overlap.integrations.hf.loading import from_pretrained
from overlap.integrations.hf.saving import save_pretrained

__all__ = ["from_pretrained", "parallelize", "require_transformers", "save_pretrained"]
