"""Two functions that take turns on the host: one micro-batch's forward, and another's backward.

Each needs a stack of its own, hence a thread, but only one ever runs. The turn passes at fixed
points of the program and never because of a time or a size, so every rank has the same order.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_CALLER, _HELPER = 0, 1


class Turns:
    """Outside `run` there is one side, and no method waits."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._turn = _CALLER
        #: Whether there is another side to give way to.
        self.paired = False
        self._holders: dict[object, int] = {}
        self._errors: list[BaseException] = []
        self._swap: Callable[[], None] = lambda: None
        self._failed: Callable[[BaseException], None] = lambda _: None

    def give_way(self) -> None:
        """Let the other side run until it does the same, or ends."""
        if self.paired:
            self._wait_for(self._hand_over())

    def take(self, resource: object) -> None:
        """Give way until the other side has let go of `resource`, and hold it."""
        while self.paired and self._holders.setdefault(resource, self._turn) != self._turn:
            self.give_way()

    def release(self, resource: object) -> None:
        """The reverse of `take`."""
        self._holders.pop(resource, None)

    def go_last(self) -> None:
        """Let the other side run to its end. This one holds nothing."""
        if self.paired:
            self.paired = False
            self._wait_for(self._hand_over())

    def run(
        self,
        first: Callable[[], object],
        second: Callable[[], T],
        swap: Callable[[], None],
        failed: Callable[[BaseException], None],
    ) -> T:
        """Run `first` on a new thread and `second` on this one, to their ends.

        `swap` is called whenever the turn passes. If a side raises, `failed` hears of it at once,
        the other side goes on alone, and the earliest error is raised here.
        """
        assert self._turn == _CALLER and not self.paired
        self._swap, self._failed, over = swap, failed, threading.Event()

        def helper() -> None:
            self._wait_for(_HELPER)
            try:
                first()
            except BaseException as error:
                self._fail(error)
            self.paired = False
            over.set()
            self._hand_over()

        thread = threading.Thread(target=helper, name="overlap-backward", daemon=True)
        thread.start()
        try:
            self.paired = True
            self.give_way()
            result = second()
        except BaseException as error:
            self._fail(error)
        try:
            self.paired = False
            if not over.is_set():
                self._wait_for(self._hand_over())
        finally:
            thread.join()
            errors, self._errors, self._holders = self._errors, [], {}
            self._swap, self._failed = lambda: None, lambda _: None
        if errors:
            try:
                raise errors[0]
            finally:
                del errors  # or the traceback would keep the activations alive in a cycle
        return result

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._failed(error)

    def _hand_over(self) -> int:
        """Returns the side that had the turn."""
        side = self._turn
        self._swap()
        with self._changed:
            self._turn = _HELPER if side == _CALLER else _CALLER
            self._changed.notify()
        return side

    def _wait_for(self, side: int) -> None:
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._turn == side)
        except BaseException as interrupt:  # Ctrl-C must not make two sides run at once
            self._fail(interrupt)
            self._wait_for(side)
            raise
