"""The one way from a communicator's methods into the core."""

from functools import partial
from typing import Any, Final, Literal, overload

from _lpcoll import ffi, lib, submit_plain
from numpy import ndarray

from lpcoll._atomic import run_until_error
from lpcoll._calls import Call, Counts, Kind, describe
from lpcoll._errors import check, interrupts
from lpcoll._handle import Handle
from lpcoll._operands import Codecs, Feedback
from lpcoll._request import Request, release_finished, unfinished

BLOCKING: Final = True
NONBLOCKING: Final = False

_DECLINED: int = lib.LP_DECLINED


@overload
def submit(handle: Handle, blocking: Literal[True], /, *call: Any, **fields: Any) -> Any: ...
@overload
def submit(handle: Handle, blocking: Literal[False], /, *call: Any, **fields: Any) -> Request: ...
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
    # Making a Call would add a third to the time of a small one, and each function call a tenth.
    if blocking:
        result = submit_plain(
            handle.address, None, kind, x, out, op, codec, algorithm, feedback, peer, tag, counts
        )
        if result != _DECLINED:
            if result or interrupts or unfinished:
                check(result)
                release_finished()
            return x if out is None and kind.in_place else out
    call = Call._make((kind, x, out, op, codec, algorithm, feedback, peer, tag, counts))
    return _run(handle, call) if blocking else _start(handle, call)


def _run(handle: Handle, call: Call) -> Any:
    submission, operands = describe(handle, call)
    run = partial(lib.lp_submit, handle.comm, submission, ffi.NULL)
    check(run_until_error((run, *operands.adoptions, *operands.deliveries)))
    release_finished()
    return (operands.scalar_result or call.result())()


def _start(handle: Handle, call: Call) -> Request:
    release_finished()
    request, returns = Request(handle, call.kind), call.result()
    result = _DECLINED
    if type(call.x) is ndarray or call.x is None:  # or else it is not worth trying
        slot = int(ffi.cast("uintptr_t", request._slot))
        result = request._start([partial(submit_plain, handle.address, slot, *call)], call, returns)
    if result == _DECLINED:
        submission, operands = describe(handle, call)
        if operands.deliveries:
            request._deliver_by(operands.deliveries)
        steps = partial(lib.lp_submit, handle.comm, submission, request._slot), *operands.adoptions
        result = request._start(steps, operands, operands.scalar_result or returns)
    check(result)
    return request
