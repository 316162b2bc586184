"""The one way from a communicator's methods into the core."""

from functools import partial
from typing import Any

from _lpcoll import ffi, lib, submit_plain

from lpcoll._atomic import run_until_error
from lpcoll._calls import Call, Counts, Kind, describe
from lpcoll._errors import check, interrupts
from lpcoll._handle import Handle
from lpcoll._operands import Codecs, Feedback
from lpcoll._request import Request, release_finished, unfinished

_DECLINED: int = lib.LP_DECLINED


def submit(
    handle: Handle,
    blocking: bool,
    kind: Kind,
    x: Any = None,
    out: Any = None,
    op: str = "sum",
    codec: Codecs = None,
    algorithm: str | None = None,
    feedback: Feedback = None,
    peer: int | None = 0,
    tag: int = 0,
    counts: Counts | None = None,
) -> Any:
    """Make a `Call`, and return its result or, if it is not `blocking`, its `Request`.

    `submit_plain` describes a call on plain arrays in C. What it declines, `describe` does.
    """
    # A small call takes less time than making a Call would, and a function call is a tenth of it.
    call = kind, x, out, op, codec, algorithm, feedback, peer, tag, counts
    if not blocking:
        return _start(handle, Call(*call))
    result = submit_plain(handle.address, None, call)
    if result or interrupts or unfinished:
        if result == _DECLINED:
            return _run(handle, Call(*call))
        check(result)
        release_finished()
    return x if out is None and kind.in_place else out


def _run(handle: Handle, call: Call) -> Any:
    submission, operands = describe(handle, call)
    run = partial(lib.lp_submit, handle.comm, submission, ffi.NULL)
    check(run_until_error((run, *operands.adoptions, *operands.deliveries)))
    release_finished()
    return (operands.scalar_result or call.result())()


def _start(handle: Handle, call: Call) -> Request:
    release_finished()
    request = Request(handle)
    start = partial(submit_plain, handle.address, int(ffi.cast("uintptr_t", request._slot)), call)
    result = request._start([start], call, call.result())
    if result == _DECLINED:
        submission, operands = describe(handle, call)
        start = partial(lib.lp_submit, handle.comm, submission, request._slot)
        returns = operands.scalar_result or call.result()
        result = request._start(
            [start, *operands.adoptions], operands, returns, operands.deliveries
        )
    check(result)
    return request
