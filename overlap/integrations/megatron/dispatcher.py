"""What takes the place of Megatron's token dispatcher."""

import torch
from torch import Tensor


class Dispatcher:
    """It moves nothing. It gives the experts the picks' ids where they expect counts of tokens."""

    def __init__(self, top_k: int) -> None:
        self._top_k, self._shape = top_k, torch.Size()
        self._ids: Tensor | None = None

    def dispatch_preprocess(
        self, x: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The router's two are [tokens, experts]. A token whose picks were dropped has fewer."""
        picked, ids = routing_map.to(torch.uint8).topk(self._top_k, sorted=False)
        self._shape, self._ids = x.shape, torch.where(picked.bool(), ids, -1)
        return x.flatten(0, -2), probs.gather(1, ids)

    def token_dispatch(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return x, weights

    def dispatch_postprocess(
        self, x: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        ids, self._ids = self._ids, None
        return x, ids, weights

    def combine_postprocess(self, y: Tensor) -> Tensor:
        return y.view(*self._shape[:-1], y.shape[1])

    def get_expert_zero_copy_buffers(self) -> tuple[None, None]:
        return None, None

    def _unchanged(self, x: Tensor) -> Tensor:
        return x

    wrap_layer_input = combine_preprocess = token_combine = finalize_layer_output = _unchanged
