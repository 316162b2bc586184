"""Horovod's PyTorch optimizer and all-reduce, with the reduction done by lpcoll."""

from lpcoll.horovod._allreduce import allreduce
from lpcoll.horovod._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "allreduce"]

for _name in __all__:  # pickles and messages then name the public path
    globals()[_name].__module__ = __name__
