"""The way in, for a process that has the variable and has turned out to train."""

import torch.distributed as dist

from lpcoll._codec import Codec
from lpcoll.torch._auto import replicated, sharded
from lpcoll.torch._auto.job import Job
from lpcoll.torch._auto.settings import check_variables


def start(codec: Codec | str) -> Job:
    """Have every data-parallel model from now on compressed at its first backward pass.

    By then the script has set any hook of its own, and all of the model's ranks take part.
    """
    check_variables()
    job = Job(codec)
    if dist.is_available():
        replicated.patch(job)
        sharded.patch(job)
    return job
