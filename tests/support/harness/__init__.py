"""Runs ranks in real processes: forked, under a launcher, and on hosts made of namespaces."""

import contextlib
import ctypes
import functools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.parse
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]

# A deadline only ends a test that has already failed, so it allows for a very busy machine.
DEADLINE = 180.0

# The environment in which a program can import the modules of this folder.
IMPORTABLE = {"PYTHONPATH": str(ROOT / "tests/support")}

_CLONE_NEWUTS = 0x04000000
_CLONE_NEWNET = 0x40000000

_forkserver = multiprocessing.get_context("forkserver")
_forkserver.set_forkserver_preload(["numpy.random", "ml_dtypes", "pytest", "lpcoll"])


class DirectoryStore:
    """The part of torch's Store that lpcoll uses, in a directory. `get` waits for its key."""

    def __init__(self, path):
        self.path = Path(path)

    def _file(self, key):
        return self.path / urllib.parse.quote(key, safe="")

    def set(self, key, value):
        draft = self.path / f".draft{os.getpid()}-{time.monotonic_ns()}"
        draft.write_bytes(value.encode() if isinstance(value, str) else value)
        draft.replace(self._file(key))

    def get(self, key):
        deadline = time.monotonic() + DEADLINE
        while not self.check([key]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"nobody set {key!r}")
            time.sleep(0.002)
        return self._file(key).read_bytes()

    def add(self, key, amount):
        # The count is the length of a file, to which appends are atomic.
        with self._file(key).open("ab", buffering=0) as counter:
            counter.write(b"+" * amount)
            return counter.tell()

    def check(self, keys):
        return all(self._file(key).exists() for key in keys)

    def barrier(self, name, rank, size):
        """Wait for all ranks without lpcoll's help. Each name serves once."""
        self.set(f"{name}/{rank}", b"")
        for peer in range(size):
            self.get(f"{name}/{peer}")


def _libc(function, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


@functools.cache
def _succeeds(*argv):
    found = shutil.which(argv[0])
    return bool(found) and subprocess.run(argv, capture_output=True).returncode == 0


def require_host_names():
    """Skip the test unless processes may take host names of their own."""
    if not _succeeds("unshare", "--uts", "true"):
        pytest.skip("making a UTS namespace is not permitted")


def take_host_name(name):
    """Give this process a host name of its own, so that lpcoll takes it for another host."""
    _libc("unshare", _CLONE_NEWUTS)
    socket.sethostname(name)


class Host:
    """A host name and a network stack of its own, with only `lo` up. Made by `Lab.host`."""

    def __init__(self, name, pid):
        self.name, self.pid = name, pid

    def command(self, *argv):
        """Return the command line that runs `argv` on this host."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", *argv]

    def run(self, *lines):
        """Run shell commands on this host and return their output."""
        done = subprocess.run(
            self.command("sh", "-ec", "\n".join(lines)), capture_output=True, text=True
        )
        assert done.returncode == 0, f"{lines} failed on {self.name}: {done.stderr}"
        return done.stdout

    def address(self, interface, *addresses):
        """Bring an interface up with the given addresses, each with its prefix length."""
        self.run(
            *(f"ip addr add {a} dev {interface} {'nodad' * (':' in a)}" for a in addresses),
            f"ip link set {interface} up",
        )

    def await_link(self, interface):
        """Wait until the kernel has noticed the carrier, which may take it a second."""
        deadline = time.monotonic() + DEADLINE
        while "state UP" not in self.run(f"ip link show dev {interface}"):
            assert time.monotonic() < deadline, f"{interface} of {self.name} stays down"
            time.sleep(0.02)

    def enter(self):
        """Move the calling thread to this host."""
        for kind, flag in (("net", _CLONE_NEWNET), ("uts", _CLONE_NEWUTS)):
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                _libc("setns", namespace.fileno(), flag)


class Lab:
    """Hosts with no way out but the cables between them. Skips the test if it is not permitted.

    Each lives as long as a process that reads a pipe of ours, so none can outlast the test run.
    """

    def __init__(self):
        if not _succeeds("unshare", "--net", "--uts", "ip", "link", "add", "type", "veth"):
            pytest.skip("making network namespaces needs root, util-linux and iproute2")
        self._holders = []

    def host(self, name):
        set_up = (
            f"echo {name} >/proc/sys/kernel/hostname; ip link set lo up; "
            "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad || true; echo ready; exec cat"
        )
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-ec", set_up],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holders.append(holder)
        assert holder.stdout.readline() == b"ready\n"
        return Host(name, holder.pid)

    def cable(self, interface, first, first_addresses, second, second_addresses):
        """Join two hosts by an interface that has the same name on both."""
        first.run(f"ip link add {interface} type veth peer name {interface} netns {second.pid}")
        first.address(interface, *first_addresses)
        second.address(interface, *second_addresses)
        first.await_link(interface)
        second.await_link(interface)

    def lan(self, count):
        """Return hosts on one switch. Host i, from 1, is 10.77.0.i on its eth0."""
        switch = self.host("switch")
        switch.run("ip link add br0 up type bridge")
        hosts = [self.host(f"host{number}") for number in range(1, count + 1)]
        for number, host in enumerate(hosts, 1):
            switch.run(
                f"ip link add port{number} type veth peer name eth0 netns {host.pid}",
                f"ip link set port{number} master br0 up",
            )
            host.address("eth0", f"10.77.0.{number}/24")
            host.await_link("eth0")
            switch.await_link(f"port{number}")
        return hosts

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for holder in self._holders:
            holder.communicate()


class RankError(Exception):
    """Carries a rank's traceback, as the cause of the exception that it raised."""


def _rank_main(pipe, environment, host, function, arguments):
    try:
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


def run(*argv, env=None, timeout=DEADLINE, cwd=None):
    """Like `subprocess.run` with text captured, but a timeout ends the command's children too."""
    process = subprocess.Popen(
        [str(word) for word in argv],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except BaseException as error:
        # A launcher passes SIGTERM on to its ranks, which may be in other process groups.
        output = ()
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=10)
                break
        if isinstance(error, subprocess.TimeoutExpired):
            pytest.fail(f"{argv} was still running after {timeout:g} s:\n" + "\n".join(output))
        raise
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)


# Open MPI 4 and 5, as root and with more ranks than cores. Other MPIs ignore these.
_PERMISSIONS = ROOT / "tools/open-mpi-anywhere.env"
OPEN_MPI_ANYWHERE = {
    **dict(line.split("=") for line in _PERMISSIONS.read_text().split()),
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_pml": "ob1",  # the others take a second to find that there is no fabric
    "OMPI_MCA_odls_base_sigkill_timeout": "0",  # or each failed run takes two seconds more
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def mpirun(size, *argv, env=None, **options):
    """`run` a command on `size` ranks. An mpirun beside this Python, as PyPI's is, comes first."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launcher = shutil.which("mpirun", path=path)
    assert launcher, "there is no mpirun; install an MPI, or `pip install mpich`"
    env = {**OPEN_MPI_ANYWHERE, "PATH": path, "OMP_NUM_THREADS": "1", **(env or {})}
    return run(launcher, "-n", size, *argv, env=env, **options)
