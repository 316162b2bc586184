"""The communication hook for DistributedDataParallel."""

import torch
import torch.distributed as dist

from lpcoll.torch._common.dynamo import uncompiled
from lpcoll.torch._hooks.state import HookState


# DDP insists on the name `bucket`, and on these annotations as objects, not strings.
@uncompiled
def hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket of gradients: `model.register_comm_hook(HookState(model), hook)`.

    Args:
        state: the `HookState` of the model that the hook is registered with.
        bucket: what DDP passes.

    Returns:
        A future of the averaged bucket. It completes with the step's last bucket, so chain on it
        with `then`, and do not wait for it inside a hook.
    """
    if not isinstance(state, HookState) or state._buckets is None:
        raise TypeError("the hook's state must be lpcoll.torch.HookState(ddp_model)")
    return state._buckets.reduce(bucket)
