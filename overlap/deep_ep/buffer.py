"""DeepEP's first interface, in its normal mode."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from overlap.deep_ep import common
from overlap.deep_ep.common import Tokens, padded, require_count
from overlap.deep_ep.utils import EventHandle, EventOverlap
from overlap.errors import InputError
from overlap.runtime import ordered


@dataclass(frozen=True)
class Config:
    """A call's SMs. The other numbers size DeepEP's queues, and have no effect here."""

    num_sms: int = common.USUAL_SMS
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        require_count("num_sms", self.num_sms, 1)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """0: nothing has to be set aside."""
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


@dataclass(eq=False)
class Handle:
    """A dispatch's routing. `handle[0][i, j]` is the rows that rank j has from ranks 0 to i."""

    routing: ordered.Routing
    #: Each rank's rows for each rank, then its picks of each expert. `gathering` fills it.
    counts: Tensor
    gathering: Any

    def everyones_counts(self) -> Tensor:
        """For the current stream."""
        self.gathering.wait()
        return self.counts

    def __getitem__(self, position: int) -> Tensor:
        if position != 0:
            common.refuse(f"handle[{position}]")
        counts = self.everyones_counts()
        return counts[:, : len(counts)].cumsum(0, dtype=torch.int32)


@common.leaves_out(
    "clean_low_latency_buffer",
    "get_local_buffer_tensor",
    "get_low_latency_rdma_size_hint",
    "get_next_low_latency_combine_buffer",
    "internode_combine",
    "internode_dispatch",
    "low_latency_clean_mask_buffer",
    "low_latency_combine",
    "low_latency_dispatch",
    "low_latency_query_mask_buffer",
    "low_latency_update_mask_buffer",
)
class Buffer(common.BufferBase):
    """Dispatch and combine among the ranks of `group`, inside a node and across nodes.

    The sizes and the network's options are accepted and have no effect.
    """

    #: The SMs of a call that has no `config`.
    num_sms: int = common.USUAL_SMS

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
    ) -> None:
        asked = {"low_latency_mode": low_latency_mode, "enable_shrink": enable_shrink}
        for name, value in {**asked, "comm in place of group": comm and group is None}.items():
            if value:
                common.refuse(name)
        super().__init__(group, Buffer.num_sms, explicitly_destroy)
        self.rank, self.group_size, self.low_latency_mode = group.rank(), group.size(), False
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether FP8 rows can be sent. They can, on any device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """For all buffers' calls that have no `config`."""
        Buffer.num_sms = Config(new_num_sms).num_sms

    @staticmethod
    def capture() -> EventOverlap:
        """Mark the current stream, for a later call's `previous_event`."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """That of a call which names none."""
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    def _sms(self, config: Config | None) -> int:
        if config is not None and not isinstance(config, Config):
            raise InputError(f"config must be a Config, not {type(config).__name__}")
        return Buffer.num_sms if config is None else config.num_sms

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """Count this rank's picks. `dispatch` reports an id that is out of range.

        Returns:
            The rows for each rank; None; the picks of each expert; [tokens, ranks], whether a token
            goes to a rank; and the call's end.
        """
        require_count("num_experts", num_experts, 1)
        each, ranks = self._lane.engine.local_experts(num_experts), self.group_size
        if self._require("topk_idx", topk_idx, None, None).is_floating_point():
            raise InputError(f"topk_idx must be integers, not {topk_idx.dtype}")
        with self._lane.call([topk_idx], 0, previous_event, async_finish) as work:
            real = (topk_idx >= 0) & (topk_idx < num_experts)
            targets = torch.where(real, topk_idx.long() // each, ranks)
            goes = real.new_zeros((len(real), ranks + 1)).scatter_(1, targets, True)
            goes = goes[:, :ranks].contiguous()
            rows, picks = goes.sum(0, dtype=torch.int32), common.count_ids(topk_idx, num_experts)
            work.results += rows, picks, goes
        return rows, None, picks, goes, work.end

    def dispatch(
        self,
        x: Tokens,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Send each token to its ranks: as a `handle` says, else `topk_idx`, else the layout.

        Returns:
            The rows, by rank and token; their ids and weights, if such were given; how often each
            of this rank's experts is picked, rounded up to `expert_alignment`; the handle; and the
            call's end. A call that is given a handle returns only the first and the last.
        """
        parts, lane, room = self._parts(x), self._lane, num_worst_tokens
        require_count("expert_alignment", expert_alignment, 1)
        require_count("num_worst_tokens", num_worst_tokens, 0)
        if topk_weights is not None and topk_idx is None:
            raise InputError("topk_weights need topk_idx")
        how = (self._sms(config), previous_event, async_finish)
        if handle is not None:
            routing = self._routing(handle)
            if topk_idx is not None:
                raise InputError("a dispatch takes a handle or topk_idx, and not both")
            with lane.call(parts, *how) as work:
                rows = ordered.dispatch_again(routing, work.lanes, parts, room)
                work.results += rows
            return common.as_tokens(rows), None, None, None, None, work.end

        tokens, ranks = len(parts[0]), self.group_size
        goes = self._require("is_token_in_rank", is_token_in_rank, tokens, ranks)
        by_rank = self._require("num_tokens_per_rank", num_tokens_per_rank, ranks)
        by_expert = self._require("num_tokens_per_expert", num_tokens_per_expert, None)
        each = lane.engine.local_experts(len(by_expert))
        if topk_idx is not None:
            self._require("topk_idx", topk_idx, tokens, None)
        with lane.call([*parts, goes, by_rank, by_expert, topk_idx, topk_weights], *how) as work:
            if topk_idx is None:  # as if each rank had one expert
                ids = torch.where(goes.bool(), torch.arange(ranks, device=goes.device), -1)
            else:
                ids = topk_idx
            weights = torch.zeros_like(ids).float() if topk_weights is None else topk_weights
            experts = ranks if topk_idx is None else len(by_expert)
            routing, rows = ordered.dispatch(
                lane.engine, work.lanes, parts, ids, weights, experts, room
            )
            handle, picks = self._handle(routing, by_rank, by_expert), routing.picks
            if topk_idx is None and not room:
                of_all = handle.everyones_counts()[:, ranks:].sum(0)
                picks = of_all[self.rank * each :][:each].tolist()
            got_ids = None if topk_idx is None else padded(routing.ids, room, -1)
            got_weights = None if topk_weights is None else padded(routing.weights, room, 0)
            work.results += *rows, got_ids, got_weights, handle.counts
        if 0 < room < routing.rows:
            raise InputError(f"num_worst_tokens is {room}, but {routing.rows} rows have come")
        picks = [] if room else [common.round_up(count, expert_alignment) for count in picks]
        return common.as_tokens(rows), got_ids, got_weights, picks, handle, work.end

    def _handle(self, routing: ordered.Routing, by_rank: Tensor, by_expert: Tensor) -> Handle:
        """Few callers look at the other ranks' counts, so nothing waits for them before that."""
        mine = torch.cat([by_rank, by_expert]).int()
        counts = mine.new_empty(self.group_size * len(mine))
        gathering = dist.all_gather_into_tensor(counts, mine, self.group, async_op=True)
        return Handle(routing, counts.view(self.group_size, -1), gathering)

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Send a dispatch's rows home.

        Returns:
            Each token's plain sum of its rows and of any biases; the sum of its rows'
            `topk_weights`, if those are given; and the call's end.
        """
        routing, x = self._routing(handle), self._plain("x", x)
        biases = self._biases(bias, routing, x)
        if topk_weights is not None:
            self._plain("topk_weights", topk_weights, len(x), routing.ids.shape[1])
        how = (self._sms(config), previous_event, async_finish)
        with self._lane.call([x, topk_weights, *biases], *how) as work:
            sums, weights = ordered.combine(routing, work.lanes, x, topk_weights)
            for term in biases:
                sums += term
            work.results += sums, weights
        return sums, weights, work.end
