"""Runs a function on several ranks, each a real process."""

import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import tempfile
import time
import traceback

from harness.constants import DEADLINE
from harness.hosts import Host, require_host_names, take_host_name
from harness.store import DirectoryStore

_forkserver = multiprocessing.get_context("forkserver")
_forkserver.set_forkserver_preload(["numpy.random", "ml_dtypes", "pytest", "lpcoll"])


class RankError(Exception):
    """Carries a rank's traceback, as the cause of the exception that it raised."""


def _rank_main(pipe, environment, host, function, arguments):
    try:
        # A shell makes its background jobs ignore Ctrl-C, and ranks would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ.clear()
        os.environ.update(environment)
        if isinstance(host, Host):
            host.enter()
        elif host is not None:
            take_host_name(f"host{host}")
        pipe.send((function(*arguments), None))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            portable = pickle.loads(pickle.dumps(error))
        except Exception:
            portable = AssertionError(repr(error))
        pipe.send((portable, trace))


def _collect(processes, pipes, killed, timeout):
    deadline = time.monotonic() + timeout
    results = [None] * len(pipes)
    running = {pipe: rank for rank, pipe in enumerate(pipes)}
    while awaited := sorted(set(running.values()) - set(killed)):
        ready = multiprocessing.connection.wait(running, max(deadline - time.monotonic(), 0))
        assert ready, f"ranks {awaited} were still running after {timeout:g} s"
        failures = []
        for pipe in ready:
            rank = running.pop(pipe)
            try:
                results[rank], trace = pipe.recv()
            except EOFError:
                processes[rank].join(timeout)
                assert rank in killed, f"rank {rank} died with code {processes[rank].exitcode}"
                continue
            if trace:
                failures.append((rank, trace))
        if failures:
            traces = "".join(f"\n\non rank {rank}:\n{trace}" for rank, trace in failures)
            raise results[failures[0][0]] from RankError(traces)
    return results


def run_ranks(function, size, *args, env=None, hosts=None, killed=(), timeout=DEADLINE, fork=False):
    """Run `function(store, rank, size, *args)` in `size` processes; return the results by rank.

    `function` must be defined at the top level of its module. Each rank imports that module, so
    leave slow imports such as torch's to the functions that need them.

    Args:
        env: variables to add, as one dict or as a list of one for each rank.
        hosts: for each rank, a `Host`, or a label: ranks with equal labels share a host name.
        killed: ranks that may die or never return. Nothing waits for them; their result is None.
        fork: make the ranks copies of this process, with all that it has imported.
    """
    if hosts and not isinstance(hosts[0], Host):
        require_host_names()
    added = env if isinstance(env, list) else [env or {}] * size
    context = multiprocessing.get_context("fork") if fork else _forkserver
    processes, pipes = [], []
    with tempfile.TemporaryDirectory(prefix="lpcoll-store-") as directory:
        try:
            for rank in range(size):
                reader, writer = context.Pipe(duplex=False)
                pipes.append(reader)
                arguments = (DirectoryStore(directory), rank, size, *args)
                where = ({**os.environ, **added[rank]}, hosts[rank] if hosts else None)
                process = context.Process(
                    target=_rank_main, args=(writer, *where, function, arguments)
                )
                with writer:
                    process.start()
                processes.append(process)
            return _collect(processes, pipes, killed, timeout)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
            for pipe in pipes:
                pipe.close()
