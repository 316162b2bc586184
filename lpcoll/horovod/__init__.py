"""Horovod's PyTorch optimizer and all-reduce, with the reduction done by lpcoll."""

from lpcoll.horovod._allreduce import allreduce
from lpcoll.horovod._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "allreduce"]
