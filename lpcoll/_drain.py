"""Closes a communicator for an adapter whose pending calls should still finish, if they can."""

import logging
from collections import Counter
from collections.abc import Sequence

from lpcoll._deadline import until
from lpcoll._errors import Error
from lpcoll._handle import Handle
from lpcoll._request import Request, pending_requests

_STALL_SECONDS = 10.0


def drain_and_close(handle: Handle, occasion: str) -> None:
    """Wait for the pending calls while they make progress, and warn of those that fail."""
    requests = pending_requests(handle)
    try:
        # This wait comes first, since the core would count a stall from before the close too.
        if all(pending_requests(handle) for _ in until(_STALL_SECONDS, longest_pause=0.01)):
            handle.limit_timeout(_STALL_SECONDS)
        _await_and_report(requests, f"rank {handle.rank}, in {occasion},")
    finally:
        handle.close()


def _await_and_report(requests: Sequence[Request], who: str) -> None:
    abandoned: Counter[str] = Counter()
    cause = None
    for request in requests:
        try:
            request.wait()
        except Error as error:
            abandoned[request._kind.name] += 1
            cause = cause or str(error)
    if abandoned:
        calls = ", ".join(f"{count} {name}" for name, count in abandoned.items())
        logging.getLogger("lpcoll").warning(
            "lpcoll: %s abandoned pending calls (%s), whose outputs are undefined: %s",
            *(who, calls, cause),
        )
