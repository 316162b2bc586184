"""Collective communication with quantized all-reduce."""

from _lpcoll import ffi as _ffi
from _lpcoll import lib as _lib

from lpcoll._codec import Codec, decode, encode, quantize
from lpcoll._communicator import Communicator
from lpcoll._default import allreduce, barrier, iallreduce, stats
from lpcoll._errors import Error, MismatchError, PeerError, TimeoutError
from lpcoll._feedback import ErrorFeedback
from lpcoll._request import Request
from lpcoll._simulate import simulate
from lpcoll._stats import PeerStats, Stats

__version__: str = _ffi.string(_lib.lpcoll_version()).decode()

__all__ = [
    "Codec",
    "Communicator",
    "Error",
    "ErrorFeedback",
    "MismatchError",
    "PeerError",
    "PeerStats",
    "Request",
    "Stats",
    "TimeoutError",
    "allreduce",
    "barrier",
    "decode",
    "encode",
    "iallreduce",
    "quantize",
    "simulate",
    "stats",
]

for _name in __all__:  # pickles and tracebacks then name the public path
    globals()[_name].__module__ = __name__
