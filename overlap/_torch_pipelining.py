"""The private names of `torch.distributed.pipelining` that overlap needs.

A schedule lets us replace what it does for an action, but keeps its own version in a closure. So
a replacement has to do that version's bookkeeping too.
"""

import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from overlap.errors import ConfigError

Work = Callable[[], object]
#: Of a schedule. Checked beforehand, since an error in the middle of a step strands other ranks.
_NEEDED = (
    "_assert_unsharded",
    "_initialize_stages",
    "_maybe_compute_loss",
    "_maybe_get_loss",
    "_n_microbatches",
    "_step_microbatches",
    "backward_counter",
    "bwd_recv_ops",
    "fwd_recv_ops",
)


@dataclass
class Actions:
    """Hands a schedule's forward-and-backward actions to `pair`, and makes its backwards whole.

    A split backward would run each MoE layer's autograd node twice, and its exchanges with it.
    """

    schedule: Any
    stages: Sequence[Any]
    pair: Callable[[Work, Work], object]
    around_step: Callable[[], AbstractContextManager[None]]
    around_trial: Callable[[], AbstractContextManager[None]]
    #: The running step's arguments, not all of which reach a custom function.
    _step: dict[str, Any] = field(default_factory=dict)

    def install(self) -> None:
        """Register with the schedule, which then keeps this object alive."""
        from torch.distributed.pipelining import schedules

        if missing := [name for name in _NEEDED if not hasattr(self.schedule, name)]:
            raise ConfigError(
                f"dualpipev does not work on torch {torch.__version__}, whose schedules have no "
                f"{missing[0]}: see the tested versions in docs/install.md"
            )
        schedule, register = self.schedule, self.schedule.register_custom_function
        register(schedules.OVERLAP_F_B, self._both)
        register(schedules.FULL_BACKWARD, self._backward)
        register(schedules.BACKWARD_INPUT, self._backward)
        register(schedules.BACKWARD_WEIGHT, lambda *_: None)
        schedule._step_microbatches = partial(self._run, schedule._step_microbatches)
        schedule._initialize_stages = partial(self._try_out, schedule._initialize_stages)
        for stage in self.stages:
            if warm_up := getattr(stage, "_get_init_p2p_neighbors_ops", None):
                stage._get_init_p2p_neighbors_ops = partial(
                    _not_to_itself, warm_up, stage.group_rank
                )

    def _run(self, step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._step = inspect.signature(step).bind(*args, **kwargs).arguments
        try:
            with self.around_step():
                step(*args, **kwargs)
        finally:
            self._step = {}

    def _try_out(self, initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.around_trial():
            initialize(*args, **kwargs)

    def _here(self, number: int) -> Any:
        return next((stage for stage in self.stages if stage.stage_index == number), None)

    def _begin(self, action: Any, receives: dict[Any, Any]) -> tuple[Any, int]:
        """The stage and the micro-batch, once the weights and any input from afar are there."""
        stage, batch = self._here(action.stage_index), action.microbatch_index
        self.schedule._assert_unsharded(stage)
        for work in receives.pop((action.stage_index, batch), ()):
            work.wait()
        return stage, batch

    def _both(self, action: Any, context: Any) -> None:
        forward, backward = action.sub_actions
        self.pair(partial(self._backward, backward), partial(self._forward, forward, context))

    def _forward(self, action: Any, context: Any) -> None:
        stage, batch = self._begin(action, self.schedule.fwd_recv_ops)
        output = stage.forward_one_chunk(
            batch,
            context.arg_mbs[batch],
            context.kwarg_mbs[batch],
            save_forward_output=self._step.get("return_outputs", True),
        )
        more = [self._step["loss_kwargs"]] if "loss_kwargs" in self._step else []
        self.schedule._maybe_compute_loss(stage, output, context.target_mbs, batch, *more)
        if following := self._here(stage.stage_index + 1):
            following.set_local_fwd_input(output, batch)

    def _backward(self, action: Any, _: Any = None) -> None:
        schedule = self.schedule
        stage, batch = self._begin(action, schedule.bwd_recv_ops)
        schedule.backward_counter[stage.stage_index] += 1
        last = schedule.backward_counter[stage.stage_index] == schedule._n_microbatches
        loss = schedule._maybe_get_loss(stage, batch)
        stage.backward_one_chunk(batch, loss=loss, full_backward=True, last_backward=last)
        if stage.has_backward and (preceding := self._here(stage.stage_index - 1)):
            preceding.set_local_bwd_input(stage.get_local_bwd_output(batch), batch)


def in_schedule_that_splits_backward() -> bool:
    """Whether the caller runs in a schedule that computes the weights' gradients in a later pass.

    A stage's module is not told of its schedule, so this looks for one among the callers.
    """
    from torch.distributed.pipelining import schedules

    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_step_microbatches":
            schedule = frame.f_locals.get("self")
            if schedules.BACKWARD_WEIGHT in getattr(schedule, "_comp_type_to_function_map", ()):
                return False  # `Actions` has made its backwards whole
            orders = (getattr(schedule, "pipeline_order", None) or {}).values()
            kinds = (action.computation_type for order in orders for action in order if action)
            return schedules.BACKWARD_WEIGHT in kinds
    return False


def _not_to_itself(operations: Callable[[], list[Any]], rank: int) -> list[Any]:
    """torch 2.11 warms up the link between a rank's own two stages, which gloo refuses."""
    return [operation for operation in operations() if operation.group_peer != rank]
