"""Runs a test's body on several ranks of torch.distributed.

Importing torch takes seconds, so one process does that once, and forks fresh ranks for each test.
A test module imports this one first, which skips it if there is no torch.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import harness
import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed", exc_type=ImportError)
dist = torch.distributed


def _preload():
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # any other check spoils CUDA for forks
    for module in ("torch._dynamo", "torch.distributed.fsdp", "lpcoll.torch"):
        importlib.import_module(module)
    torch.set_num_threads(1)


@functools.cache
def _parent_of_ranks():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _preload)


def let_nccl_share_a_gpu(rank):
    """NCCL refuses two ranks on a GPU of one host, so each claims a host, and they use sockets."""
    os.environ["NCCL_HOSTID"] = f"rank{rank}"


def pose_as_two_hosts():
    """To the choice of local groups only, so that this needs no root."""
    from lpcoll.torch._hooks import local_groups

    divide = local_groups.divide
    local_groups.divide = lambda hosts: divide([2 * r // len(hosts) for r in range(len(hosts))])


def _rank_main(store, rank, size, test, backend, killed, arguments):
    if arguments.get("device") == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if size > torch.cuda.device_count():
            let_nccl_share_a_gpu(rank)
    dist.init_process_group(
        arguments.get("backend", backend),
        store=dist.FileStore(str(store.path / "torch"), size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=harness.DEADLINE),
    )
    warnings.filterwarnings("error", module="lpcoll")
    test.__wrapped__(**arguments)
    if not killed:
        store.barrier("end", rank, size)


def on_ranks(size, backend="gloo", killed=(), hosts=None):
    """Decorate a test to run within a process group, with a label for each rank's host.

    Parameters named `size`, `backend` and `hosts` override these, and the last sets the size too.
    With one named `device` that is "cuda", the ranks take the GPUs in turn.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            labels = arguments.get("hosts", hosts)
            if labels:
                harness.require_host_names()
            count = len(labels) if labels else arguments.get("size", size)
            job = (harness.run_ranks, _rank_main, count, test, backend, killed, arguments)
            env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            _parent_of_ranks().submit(
                *job, env=env, killed=killed, hosts=labels, fork=True
            ).result()

        return test

    return decorate


def run_forked(function, size, *arguments, **options):
    """`harness.run_ranks` for processes that have torch, and no process group."""
    job = (harness.run_ranks, function, size, *arguments)
    return _parent_of_ranks().submit(*job, fork=True, **options).result()


def from_all_ranks(value):
    """Return every rank's `value`."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def identical_on_all_ranks(tensors):
    mine = flat(tensors).cpu()
    return all(torch.equal(mine, theirs) for theirs in from_all_ranks(mine))


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


class Recorder:
    """A Gloo backend that notes each call: its name and its input's size.

    If it `hangs`, then like NCCL it reports no lost rank, and waits until it is aborted.
    """

    def __init__(self, backend, calls, hangs):
        self._backend, self._calls, self._hangs = backend, calls, hangs
        self._aborted = threading.Event()
        self.rank, self.size = backend.rank, backend.size

    def abort(self):
        self._calls.append(("abort", 0))
        self._aborted.set()

    def __getattr__(self, name):
        def call(output, x, *options):
            self._calls.append((name, x.numel()))
            with torch.utils._python_dispatch._disable_current_modes():  # NCCL has no such copies
                work = getattr(self._backend, name)(output, x, *options)
                self._hang(work) if self._hangs else work.wait()
            return SimpleNamespace(wait=lambda: True)

        return call

    def _hang(self, work):
        while not self._aborted.is_set():
            with contextlib.suppress(RuntimeError):
                return work.wait(timedelta(seconds=0.05))
            self._aborted.wait(0.01)
        return False


def treat_gloo_as_nccl(hangs=False):
    """Return the list of this rank's calls on the backends that lpcoll makes."""
    from lpcoll.torch._hooks import backends

    calls = []

    def new_gloo(parent, store, rank, size):
        gloo = dist.ProcessGroupGloo(store, rank, size, parent.options._timeout)
        return Recorder(gloo, calls, hangs)

    backends.NCCL_NAMES.add("gloo")
    backends.new_like = new_gloo
    return calls


def record_group_calls():
    """Return the list of the calls for exchanges that process groups get from now on."""
    calls = []

    def record(name, method):
        def call(group, x, *arguments):
            calls.append((name, (x[0] if isinstance(x, list) else x).dtype))
            return method(group, x, *arguments)

        setattr(dist.ProcessGroup, name, call)

    for name in ("alltoall_base", "_allgather_base", "send", "recv"):
        record(name, getattr(dist.ProcessGroup, name))
    return calls
