import sys
import threading
from itertools import count

import pytest

from overlap.schedulers import Interleaver
from overlap.schedulers import interleaver as module


def side(turns, log, name, steps):
    def run():
        for step in steps:
            log.append(name + step)
            turns.resume() if step == "+" else turns.give_way()
        return threading.current_thread()

    return run


def nothing(*_):
    pass


def test_state_is_swapped_only_when_a_side_resumes_after_the_other():
    turns, log = Interleaver(), []
    sides = side(turns, log, "b", "123++4"), side(turns, log, "f", "123+")
    turns.run(*sides, lambda: log.append("swap"), nothing)
    turns.close()
    assert " ".join(log) == "swap b1 swap f1 b2 f2 b3 f3 b+ swap b+ b4 f+ swap"


def test_one_helper_serves_every_pair_until_it_is_closed():
    turns, helpers = Interleaver(), set()
    for _ in range(3):
        turns.run(lambda: helpers.add(threading.current_thread()), nothing, nothing, nothing)
    turns.close()
    assert [helper.is_alive() for helper in helpers] == [False]


def test_an_interrupt_at_any_call_leaves_the_turns_usable():
    """Python raises KeyboardInterrupt where a function is entered or has just returned."""
    turns = Interleaver()
    for when in count():
        events, log = count(), []

        def interrupt(frame, event, _, events=events, when=when):
            ours = module.__file__ in (frame.f_code.co_filename, frame.f_back.f_code.co_filename)
            entering = frame.f_code.co_name in ("run", "__init__", "__enter__", "__exit__")
            if ours and not entering and event in ("call", "return") and next(events) == when:
                raise KeyboardInterrupt

        sides = side(turns, log, "b", "123"), side(turns, log, "f", "1")
        sys.setprofile(interrupt)
        try:
            turns.run(*sides, nothing, nothing)
            break
        except KeyboardInterrupt:
            assert [entry for entry in log if "b" in entry] in ([], ["b1", "b2", "b3"])
        finally:
            sys.setprofile(None)
    turns.close()
    assert when > 20 and log == ["b1", "f1", "b2", "b3"]


def test_the_earlier_error_is_raised():
    turns, heard = Interleaver(), []

    def late():
        turns.give_way()
        raise OSError

    with pytest.raises(ZeroDivisionError):
        turns.run(late, lambda: 1 / 0, nothing, heard.append)
    assert list(map(type, heard)) == [ZeroDivisionError, OSError]
