"""DeepEP's second interface."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from overlap.deep_ep import common
from overlap.deep_ep.common import Tokens, count_ids, padded, require_count, round_up
from overlap.deep_ep.expansion import Expansion
from overlap.deep_ep.utils import EventHandle, EventOverlap
from overlap.errors import InputError
from overlap.runtime import ordered
from overlap.sm_partition import Lanes


@dataclass(eq=False)
class EPHandle:
    """A dispatch's routing and its counts, under DeepEP's names."""

    routing: ordered.Routing
    expansion: Expansion | None
    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    #: The rows and the slots that a dispatch returns. Without `do_cpu_sync`, the worst case.
    num_recv_tokens: int
    num_expanded_tokens: int
    #: The picks of each of this rank's experts: rounded up to the alignment, and as they are.
    num_recv_tokens_per_expert_list: list[int]
    num_unaligned_recv_tokens_per_expert: Tensor
    #: Where each expert's rounded count ends, or with `do_expand` its last real slot.
    psum_num_recv_tokens_per_expert: Tensor
    #: Where each rank's rows end.
    psum_num_recv_tokens_per_scaleup_rank: Tensor


def _by_columns(scales: Tensor) -> Tensor:
    """The same numbers with each column contiguous, and starting at a multiple of 16 bytes."""
    height = round_up(len(scales), max(1, 16 // scales.itemsize))
    return scales.new_empty((scales.shape[1], height)).T[: len(scales)].copy_(scales)


@common.leaves_out(
    "agrs_get_inplace_tensor",
    "agrs_new_session",
    "agrs_set_config",
    "all_gather",
    "barrier",
    "create_agrs_session",
    "destroy_agrs_session",
    "engram_fetch",
    "engram_write",
    "get_agrs_buffer_size_hint",
    "get_agrs_num_max_session_bytes",
    "get_engram_storage_size_hint",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "get_pp_buffer_size_hint",
    "pp_recv",
    "pp_send",
    "pp_set_config",
)
class ElasticBuffer(common.BufferBase):
    """Dispatch and combine among the ranks of `group`. The rows' order is always deterministic.

    The sizes, the timeouts and the network's options are accepted and have no effect, except that
    `num_max_tokens_per_rank` is the default of `dispatch`.
    """

    def __init__(
        self,
        group: ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        if num_cpu_bytes:
            common.refuse("num_cpu_bytes")
        super().__init__(group, common.USUAL_SMS, explicitly_destroy)
        self.rank_idx, self.num_ranks, self.num_bytes = group.rank(), group.size(), num_bytes or 0
        self.num_max_tokens_per_rank, self.deterministic = num_max_tokens_per_rank, deterministic

    @staticmethod
    def get_buffer_size_hint(group: ProcessGroup, *sizes: Any, **options: Any) -> int:
        """0: nothing has to be set aside."""
        return 0

    @staticmethod
    def capture() -> EventHandle:
        """Mark the current stream, for a later call's `previous_event`."""
        return EventHandle()

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *_: Any, **__: Any) -> int:
        """What a call that names no count gets: as many as the last one."""
        return self._lane.sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """0: NCCL chooses the network's queues."""
        return 0

    def _handle(
        self,
        routing: ordered.Routing,
        ids: Tensor,
        alignment: int,
        most_tokens: int,
        exact: bool,
        expands: bool,
    ) -> EPHandle:
        picks, experts = [round_up(count, alignment) for count in routing.picks], len(routing.picks)
        rows, slots = routing.rows, sum(picks)
        if not exact:
            rows = most_tokens * self.num_ranks
            worst = rows * min(ids.shape[1], experts) + (alignment - 1) * experts
            slots = round_up(worst, alignment)
            if routing.rows > rows or (expands and sum(picks) > slots):
                raise InputError(
                    f"{routing.rows} rows with {sum(routing.picks)} picks have come, which is more "
                    f"than num_max_tokens_per_rank={most_tokens} allows"
                )
        counts = count_ids(routing.ids, experts)
        rounded = round_up(counts, alignment)
        ends = rounded.cumsum(0, dtype=torch.int32)
        return EPHandle(
            routing, Expansion(routing, counts, alignment, slots) if expands else None, expands,
            experts * self.num_ranks, alignment, most_tokens, self._lane.sms, ids, rows, slots,
            picks, counts, ends - rounded + counts if expands else ends,
            count_ids(routing.sources, self.num_ranks).cumsum(0, dtype=torch.int32),
        )  # fmt: skip

    def _check_reuse(self, handle: EPHandle, do_expand: bool, **given: Any) -> None:
        self._routing(handle)
        if do_expand and not handle.do_expand:
            raise InputError("do_expand needs a handle from a dispatch that had it")
        for name, value in given.items():
            if value not in (None, getattr(handle, name)):
                raise InputError(f"{name} is {value}, but the handle has {getattr(handle, name)}")

    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Send each token to its ranks, as `topk_idx` or a `handle` says. Padding is always zero.

        Returns:
            The rows, by rank and token; their ids; their weights, if such were given; the handle;
            and the call's end. With `do_expand` there is a row and one weight for each pick,
            expert after expert, and no ids.
        """
        parts, lane, stats = self._parts(x), self._lane, cumulative_local_expert_recv_stats
        if (handle is None) == (topk_idx is None):
            raise InputError("a dispatch takes either a handle or topk_idx")
        if handle is not None:
            self._check_reuse(
                handle, do_expand, num_experts=num_experts, expert_alignment=expert_alignment,
                num_max_tokens_per_rank=num_max_tokens_per_rank,
            )  # fmt: skip
            topk_idx, num_experts = handle.topk_idx, handle.num_experts
        ids, most = (
            self._require("topk_idx", topk_idx, len(parts[0]), None),
            num_max_tokens_per_rank,
        )
        most = self.num_max_tokens_per_rank if most is None else most
        alignment, exact = (
            1 if expert_alignment is None else expert_alignment,
            do_cpu_sync is not False,
        )
        require_count("num_experts", num_experts, 1)
        require_count("expert_alignment", alignment, 1)
        require_count("num_max_tokens_per_rank", most, 0 if exact or handle else len(ids))
        assert num_experts is not None
        if topk_weights is not None:
            self._plain("topk_weights", topk_weights, *ids.shape)
        if stats is not None:
            each = lane.engine.local_experts(num_experts)
            self._require("cumulative_local_expert_recv_stats", stats, each)

        how = (num_sms, previous_event, async_with_compute_stream, previous_event_before_epilogue)
        with lane.call([*parts, ids, topk_weights, stats], *how) as work:
            if handle is None:
                room = 0 if exact or do_expand else most * self.num_ranks
                weights = torch.zeros_like(ids).float() if topk_weights is None else topk_weights
                routing, rows = ordered.dispatch(
                    lane.engine, work.lanes, parts, ids, weights, num_experts, room, int(do_expand)
                )
                kept = ids.clone() if do_handle_copy else ids
                handle = self._handle(routing, kept, alignment, most, exact, do_expand)
                weights = routing.weights
                work.results += (value for value in vars(handle).values() if torch.is_tensor(value))
            else:
                rows, weights = self._send_again(handle, work.lanes, parts, topk_weights, do_expand)
            if stats is not None:
                stats += handle.num_unaligned_recv_tokens_per_expert
            if do_expand:
                assert handle.expansion is not None
                rows = [handle.expansion.spread(part) for part in rows]
                got_ids, weights = None, handle.expansion.spread_weights(weights)
            else:
                got_ids = padded(handle.routing.ids, handle.num_recv_tokens, -1)
                weights = padded(weights, handle.num_recv_tokens, 0)
            if use_tma_aligned_col_major_sf:
                rows[1:] = map(_by_columns, rows[1:])
            work.results += *rows, got_ids, weights
        got_weights = None if topk_weights is None else weights
        return common.as_tokens(rows), got_ids, got_weights, handle, work.end

    def _send_again(
        self,
        handle: EPHandle,
        lanes: Lanes,
        parts: list[Tensor],
        weights: Tensor | None,
        expands: bool,
    ) -> tuple[list[Tensor], Tensor]:
        """The picks have travelled before, so new weights go as a part of the rows."""
        routing = handle.routing
        room = routing.rows + 1 if expands else handle.num_recv_tokens
        if weights is None:
            return ordered.dispatch_again(routing, lanes, parts, room), routing.weights
        *rows, came = ordered.dispatch_again(routing, lanes, [*parts, weights.float()], room)
        return rows, torch.where(routing.ids >= 0, came[: routing.rows], 0)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Send a dispatch's rows home. They are laid out as the handle's first dispatch gave them.

        Returns:
            Each token's plain sum of its rows and of any biases; the sum of its rows'
            `topk_weights`, if those are given; and the call's end.
        """
        routing, expansion, weights = self._routing(handle), handle.expansion, topk_weights
        x = self._plain("x", x, expansion.slots if expansion else None)
        biases = self._biases(bias, routing, x)
        if weights is not None:
            picks = () if expansion else (routing.ids.shape[1],)
            self._require("topk_weights", weights, len(x), *picks)
        how = (previous_event, async_with_compute_stream, previous_event_before_epilogue)
        with self._lane.call([x, weights, *biases], num_sms or handle.num_sms, *how) as work:
            if expansion:
                x = expansion.gather(x)
                weights = None if weights is None else expansion.gather_weights(weights)
            sums, weights = ordered.combine(routing, work.lanes, x, weights)
            for term in biases:
                sums += term
            work.results += sums, weights
        return sums, weights, work.end
