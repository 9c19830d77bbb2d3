"""Two functions that take turns on the host: one micro-batch's forward, and another's backward.

Each needs a stack of its own, hence a thread, but only one ever runs. The turn passes at fixed
points of the program and never because of a time or a size, so every rank has the same order.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
_CALLER, _HELPER = 0, 1


@dataclass
class _Pair:
    """What `run` was given, and how far it has come."""

    #: None once it has ended.
    first: Callable[[], object] | None
    swap: Callable[[], None]
    failed: Callable[[BaseException], None]
    errors: list[BaseException] = field(default_factory=list)
    #: The side whose state the process has.
    resumed: int = _CALLER

    def fail(self, error: BaseException) -> None:
        self.errors.append(error)
        self.failed(error)


class Interleaver:
    """Outside `run` there is one side, and no method waits."""

    def __init__(self) -> None:
        #: What wakes each side up. It then looks whether the turn is its own.
        self._bells = (SimpleQueue[None](), SimpleQueue[None]())
        self._turn = _CALLER
        #: Whether there is another side to give way to.
        self.paired = False
        self._holding = False
        self._pair: _Pair | None = None
        #: How often `run` has been called.
        self.pairs_run = 0
        #: It stays from pair to pair, because cuDNN keeps its plans for each thread.
        self._helper: threading.Thread | None = None

    def give_way(self) -> None:
        """Let the other side run until it does the same, or ends.

        It swaps no state, which makes it cheap. So `resume` must come before the user's code.
        """
        if self.paired and not self._holding:
            self._switch(self._turn)

    @contextmanager
    def holding_turn(self) -> Iterator[None]:
        """For work that only some ranks do. Its turns would put those in another order."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False

    def resume(self) -> None:
        """Give the process this side's state, if the other side's code has run since its own."""
        if (pair := self._pair) is not None and pair.resumed != self._turn:
            pair.resumed = self._turn
            pair.swap()

    @property
    def in_pair(self) -> bool:
        """Whether this is inside `run`, even if one side has ended."""
        return self._pair is not None

    @property
    def side(self) -> int:
        """1 for the second function of a pair, and 0 for the first and outside pairs."""
        return int(self._pair is not None and self._turn == _CALLER)

    def go_last(self) -> None:
        """Let the other side run to its end."""
        if self.paired:
            self.paired = False
            self._switch(self._turn)
            self.resume()

    def run(
        self,
        first: Callable[[], object],
        second: Callable[[], T],
        swap: Callable[[], None],
        failed: Callable[[BaseException], None],
    ) -> T:
        """Run `first` on the helper thread and `second` on this one, to their ends.

        `swap` is called whenever one side resumes after the other has. If a side raises, `failed`
        hears of it at once, the other side goes on alone, and the earliest error is raised here.
        """
        pair = _Pair(first, swap, failed)
        self.pairs_run += 1
        try:
            if self._helper is None or not self._helper.is_alive():
                self._helper = threading.Thread(target=self._serve, name="overlap-backward")
                self._helper.daemon = True
                self._helper.start()
            self._pair, self.paired = pair, True
            self.give_way()
            self.resume()
            result = second()
        except BaseException as error:
            pair.fail(error)
        while self._pair is pair and (
            pair.first or self._turn != _CALLER or pair.resumed != _CALLER
        ):
            try:
                self._wait_for(_CALLER, again=True)
                self.paired = False
                if pair.first:
                    self._switch(_CALLER)
                self.resume()
            except BaseException as interrupt:
                pair.fail(interrupt)
        self._pair, self.paired = None, False
        if not pair.errors:
            return result
        self.close()
        try:
            raise pair.errors[0]
        finally:
            pair.errors.clear()  # or the traceback would keep the activations alive in a cycle

    def close(self) -> None:
        """End the helper thread. The next `run` starts another."""
        helper, self._helper = self._helper, None
        self._bells[_HELPER].put(None)
        idle = self._pair is None and helper is not threading.current_thread()
        if helper is not None and helper.is_alive() and idle:
            helper.join()

    def _serve(self) -> None:
        me = threading.current_thread()
        while True:
            while self._turn != _HELPER and self._helper is me:
                self._bells[_HELPER].get()
            if self._helper is not me:
                return
            self._run_first()

    def _run_first(self) -> None:
        pair = self._pair
        assert pair is not None and pair.first is not None
        try:
            self.resume()
            pair.first()
        except BaseException as error:
            pair.fail(error)
        pair.first, self.paired = None, False
        self._hand_over(_HELPER)

    def _switch(self, side: int) -> None:
        try:
            self._hand_over(side)
            self._wait_for(side)
        except BaseException as interrupt:  # Ctrl-C must not make two sides run at once
            assert self._pair is not None
            self._pair.fail(interrupt)
            self._wait_for(side, again=True)
            raise

    def _hand_over(self, side: int) -> None:
        self._turn = 1 - side
        self._bells[1 - side].put(None)

    def _wait_for(self, side: int, *, again: bool = False) -> None:
        if again:  # an interrupt may have come in the middle of a hand-over
            self._bells[1 - side].put(None)
        while self._turn != side:
            self._bells[side].get()
