"""A forward pass for calls with few tokens and no gradients, as in decoding, on every GPU."""

from overlap.experts.few_tokens.forward import FewTokensForward, most_picks

__all__ = ["FewTokensForward", "most_picks"]
