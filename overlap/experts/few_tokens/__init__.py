"""A forward pass for calls with few tokens and no gradients, as in decoding, on every GPU."""

from overlap.experts.few_tokens.forward import FewTokensForward, most_tokens

__all__ = ["FewTokensForward", "most_tokens"]
