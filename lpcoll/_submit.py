"""The one way from a communicator's methods into the core."""

from functools import partial
from typing import Any, Final, Literal, Protocol, overload

from _lpcoll import ffi, lib, make_submit, release_finished
from numpy import ndarray

from lpcoll._arrays import plain
from lpcoll._atomic import run_until_error
from lpcoll._calls import Call, describe
from lpcoll._codec import Codec
from lpcoll._errors import check, interrupts
from lpcoll._handle import Handle
from lpcoll._request import Request

BLOCKING: Final = True
NONBLOCKING: Final = False


class Submit(Protocol):
    """Makes a `Call` of these fields, and returns its result or, if not `blocking`, its request."""

    @overload
    def __call__(
        self, handle: Handle, blocking: Literal[True], /, *call: Any, **fields: Any
    ) -> Any: ...
    @overload
    def __call__(
        self, handle: Handle, blocking: Literal[False], /, *call: Any, **fields: Any
    ) -> Request: ...


def submit_any(handle: Handle, blocking: bool, /, *call: Any, **fields: Any) -> Any:
    """The general way, for any call."""
    return (_run if blocking else _start)(handle, Call(*call, **fields))


def _run(handle: Handle, call: Call) -> Any:
    submission, operands = describe(handle, call)
    run = partial(lib.lp_submit, handle.comm, submission, ffi.NULL)
    check(run_until_error((run, *operands.adoptions, *operands.deliveries)))
    release_finished()
    return operands.scalar_result() if operands.scalar_result else call.returned


def _start(handle: Handle, call: Call) -> Request:
    release_finished()
    request = Request(handle, call.kind, call.returned)
    check(request._start(*describe(handle, call)))
    return request


submit: Submit = make_submit(
    Call._fields,
    submit_any=submit_any,
    check=check,
    interrupts=interrupts,
    read_dtype=plain.read_dtype,
    read_tensor=plain.read_tensor,
    sum="sum",
    ndarray_type=ndarray,
    codec_type=Codec,
    request_type=Request,
)
"""The shortcut in binding/: makes a call on plain arrays in C, and gives others to `submit_any`."""
