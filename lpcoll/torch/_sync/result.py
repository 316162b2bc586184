"""What `WeightSync` returns."""

from typing import NamedTuple


class SyncResult(NamedTuple):
    """What a call of `WeightSync` did.

    Attributes:
        version: the version that the weights now have. The first is 1.
        bytes_sent: on the trainer, the bytes that the root sent, or wrote to a file. On a worker,
            those that were sent to it, or that it read.
    """

    version: int
    bytes_sent: int
