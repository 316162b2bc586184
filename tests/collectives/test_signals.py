"""A signal handler may raise, or call lpcoll, at any moment.

Python runs handlers when a function is entered, and when one written in C returns. A profiler is
called at those moments too, so these tests use one to try every moment in turn.
"""

import contextlib
import copy
import gc
import itertools
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
from harness import run_ranks

import lpcoll

VALUES = np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 6)
ROUNDED = lpcoll.quantize(VALUES, "int3")
LIMIT = 60  # seconds after which a deadlock fails its test


class Alarm(Exception):
    pass


def raise_alarm(*_):
    raise Alarm


def every_moment(handler):
    """Yield contexts, of which the nth calls `handler` at its nth moment, until one has fewer."""
    for chosen in itertools.count():
        moments = itertools.count()

        def profile(frame, event, _, chosen=chosen, moments=moments):
            is_ours = frame.f_globals["__name__"].startswith("lpcoll")
            if is_ours and event in ("call", "c_return") and next(moments) == chosen:
                handler()

        yield profiling(profile)
        if next(moments) <= chosen:
            assert chosen > 0
            return


@contextlib.contextmanager
def profiling(profile):
    sys.setprofile(profile)
    try:
        yield
    except Alarm:
        pass
    finally:
        sys.setprofile(None)


def mixed_arrays():
    return [VALUES.copy(), np.asfortranarray(VALUES), np.asfortranarray(VALUES)]


def all_equal(arrays, values):
    return all((x == values).all() for x in arrays)


def interrupt_calls(store, rank, size, blocking):
    comm = lpcoll.Communicator()
    for moment in every_moment(raise_alarm):
        arrays, feedback, calls = mixed_arrays(), lpcoll.ErrorFeedback(), comm.stats().calls
        with moment:
            if blocking:
                comm.allreduce(arrays, codec="int3", feedback=feedback)
            else:
                comm.iallreduce(arrays, codec="int3", feedback=feedback).wait()
        comm.barrier()  # which also delivers for a request that was dropped
        happened = comm.stats().calls == calls + 2
        assert all_equal(arrays, ROUNDED if happened else VALUES)
        assert len(feedback.state_dict()["residuals"]) == (len(arrays) if happened else 0)


@pytest.mark.parametrize("blocking", [True, False])
def test_an_interrupted_call_happens_whole_or_not_at_all(blocking):
    run_ranks(interrupt_calls, 1, blocking, timeout=LIMIT)


def interrupt_plain_calls(store, rank, size):
    comm = lpcoll.Communicator()

    def raise_and_count():
        raised.append(True)
        raise Alarm

    for call in (comm.allreduce, lambda *x, **options: comm.iallreduce(*x, **options).wait()):
        for moment in every_moment(raise_and_count):
            # Python has to read a dtype that is new to the shortcut, and a Codec.
            x, codec = VALUES.astype(copy.deepcopy(VALUES.dtype)), lpcoll.Codec("int3")
            raised, returned, calls = [], False, comm.stats().calls
            with moment:
                returned = call(x, codec=codec) is x
            comm.barrier()
            assert returned != bool(raised)
            assert (x == (ROUNDED if comm.stats().calls == calls + 2 else VALUES)).all()


def test_the_shortcut_swallows_no_interrupt():
    run_ranks(interrupt_plain_calls, 1, timeout=LIMIT)


def wait_within_a_wait(store, rank, size):
    comm, other = lpcoll.Communicator(), lpcoll.Communicator()

    def handler():
        other.barrier()
        assert all_equal(request.wait(), ROUNDED)
        for x in arrays:
            x[...] = 7
        thread = threading.Thread(target=request.wait)  # nor may a lock be held against it
        thread.start()
        thread.join()
        handled.append(request)

    for moment in every_moment(handler):
        arrays, handled = mixed_arrays(), []
        request = comm.iallreduce(arrays, codec="int3")
        with moment:
            request.wait()
        assert all_equal(arrays, 7 if handled else ROUNDED)


def test_a_handler_may_wait_for_the_request_that_is_being_delivered():
    run_ranks(wait_within_a_wait, 1, timeout=LIMIT)


def interrupt_beside_a_dropped_request(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size)
    if rank == 1:
        store.get("interrupted")
        assert comm.allreduce(np.ones(3)).tolist() == [2, 2, 2]
        comm.barrier()
        return
    other, x = lpcoll.Communicator.from_store(store, 0, 1, generation=1), np.ones(3)
    dropped = weakref.ref(comm.iallreduce(x))
    alive, x = weakref.ref(x), None
    for call in (other.barrier, lambda: other.iallreduce(np.ones(3)).wait()):
        for moment in every_moment(raise_alarm):
            with moment:
                call()
            assert dropped()
            assert alive() is not None
    store.set("interrupted", b"")
    comm.barrier()
    while dropped():
        other.barrier()
    gc.collect()
    assert alive() is None


def test_a_dropped_request_outlasts_interrupts_and_is_then_freed():
    run_ranks(interrupt_beside_a_dropped_request, 2, timeout=LIMIT)


def call_within_the_first_call(store, rank, size):
    outcomes = set()

    def handler():
        try:
            outcomes.add(lpcoll.allreduce(3))
        except ValueError as error:
            outcomes.add(str(error).partition(",")[0])

    for each in (handler, raise_alarm):
        for moment in every_moment(each):
            lpcoll._default._communicator = None
            with moment:
                lpcoll.barrier()
            assert lpcoll.allreduce(2) == 2
    return outcomes


def test_a_handler_may_come_while_the_default_communicator_is_created():
    outcomes = run_ranks(call_within_the_first_call, 1, timeout=LIMIT)
    assert outcomes == [{3, "a call cannot start inside another"}]


def wait_for_a_later_call(store, rank, size):
    comm = lpcoll.Communicator.from_store(store, rank, size)
    if rank == 1:
        store.get("refused")
        comm.barrier()
        return comm.allreduce(1)
    later = []

    def handler(*_):
        if sys._getframe(1).f_code.co_name != "on_interrupted":  # the barrier has not begun
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            return
        thread = threading.Thread(target=lambda: later.append(comm.iallreduce(1)))
        thread.start()
        thread.join()
        with pytest.raises(ValueError, match="signal handler"):
            later[0].wait()
        store.set("refused", b"")

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    comm.barrier()
    return later[0].wait()


def test_a_handler_cannot_wait_for_a_call_that_follows_the_one_it_interrupted():
    assert run_ranks(wait_for_a_later_call, 2, timeout=LIMIT) == [2, 2]


def test_an_interrupt_scales_all_residuals_or_none():
    feedback = lpcoll.ErrorFeedback()
    for moment in every_moment(raise_alarm):
        feedback.load_state_dict({"version": 1, "residuals": [np.ones(2, np.float32)] * 3})
        with moment:
            feedback.scale(2)
        assert set(np.concatenate(feedback.state_dict()["residuals"])) in ({1}, {2})
