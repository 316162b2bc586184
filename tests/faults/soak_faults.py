"""Jobs on emulated hosts, with faults at random moments.

Every call must give the right result, or an error in time. Harmless faults must give no error, and
no error may call a living rank dead. After a fault that does harm, the job shrinks and goes on.
"""

import collections
import itertools
import os
import random
import re
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from fault_tools import ERROR_WITHIN, side_by_side
from harness import DEADLINE, DirectoryStore, Lab, run_ranks
from network_faults import connections, cut, mend, refuse_connections
from soak_workload import Workload

import lpcoll

JOBS_AT_ONCE = 4
TIMEOUT = 10.0
SHRINK_TIMEOUT = 12.0
SUSPENSION = TIMEOUT + 1
LONGEST_BRIEF = 3.0  # TCP may take as long again to send after an outage

BRIEF = ("stop", "outage", "partial outage", "control reset")
HARMFUL = ("kill", "data reset", "lasting stop", "partition", "cut pair", "power loss")


class Board(DirectoryStore):
    """Where a job's ranks and its faults hear of each other."""

    def add(self, key, amount):
        # The count is the length of a file, to which appends are atomic.
        with self._file(key).open("ab", buffering=0) as counter:
            counter.write(b"+" * amount)
            return counter.tell()


# ---- The ranks ----


@dataclass
class Report:
    calls: int = 0
    longest_call: float = 0.0
    errors: list = field(default_factory=list)  # each with the time at which it came
    lost_ranks: list | None = None
    finished: bool = False


def reset_one(control):
    chosen = [each for each in connections() if each.is_control == control]
    if chosen:
        random.choice(chosen).reset()


def pass_round(comm, draw):
    """Send to a rank some places on. One tag for each step keeps a receive from any rank apart."""
    shift, tag = draw.randrange(1, comm.size), draw.randrange(2**40)
    count, source = int(100_000 ** draw.random()), (comm.rank - shift) % comm.size
    sent = comm.isend(np.arange(count) + comm.rank, (comm.rank + shift) % comm.size, tag)
    received = np.empty(count, int)
    assert comm.recv(received, draw.choice([source, None]), tag) == source
    assert (received == np.arange(count) + source).all()
    sent.wait()


def work(comm, seed, board, report):
    def timed(call, *args, **options):
        began, suspensions = time.monotonic(), board.add("suspensions and resumptions", 0)
        try:
            result = call(*args, **options)
            report.calls += 1
            return result
        finally:
            seconds = time.monotonic() - began
            suspended = (board.add("suspensions and resumptions", 0) + 1) // 2 - suspensions // 2
            report.longest_call = max(report.longest_call, seconds - suspended * SUSPENSION)

    workload = Workload(seed)
    while not timed(comm.allreduce, board.check(["end"]), op="max"):
        timed(workload.call, comm)
        timed(pass_round, comm, workload.random)
        time.sleep(workload.random.choice([0, 0.1]))
        if comm.rank == 0:
            board.add("steps", 1)
    assert timed(comm.broadcast, comm.rank + 7) == 7  # whose root closes first


def take_part(store, rank, size, seed, path):
    board, report = Board(path), Report()
    signal.signal(signal.SIGUSR1, lambda *_: reset_one(control=True))
    signal.signal(signal.SIGUSR2, lambda *_: reset_one(control=False))
    board.set(f"pid {rank}", str(os.getpid()))
    store.barrier("started", rank, size)
    comm = lpcoll.Communicator.from_store(store, rank, size, timeout=TIMEOUT)
    try:
        try:
            work(comm, seed, board, report)
        except lpcoll.Error as error:
            report.errors.append((error, time.monotonic()))
            comm = comm.shrink(timeout=SHRINK_TIMEOUT)
            report.lost_ranks = comm.lost_ranks
            board.set("shrunk", b"")
            work(comm, seed, board, report)
        report.finished = True
    except lpcoll.Error as error:
        report.errors.append((error, time.monotonic()))
    comm.close()
    return report


# ---- The faults ----


class Job:
    """Two of its ranks may share a host, and so use shared memory."""

    def __init__(self, seed, lab, path):
        self.seed, self.draw = seed, random.Random(seed)
        self.board, self.counts = Board(path), collections.Counter()
        self.size = self.draw.randint(3, 7)
        self.harm = self.draw.choice([None, *HARMFUL])
        share = self.size > 3 and self.draw.random() < 0.3
        self.hosts = lab.lan(self.size - share)
        self.host_of = [rank % len(self.hosts) for rank in range(self.size)]
        alone = [rank for rank in range(self.size) if self.host_of.count(self.host_of[rank]) == 1]
        self.victim, self.partner = self.draw.sample(alone, 2)
        if self.draw.random() < 0.3:
            how = self.draw.choice(["drop", "reject with tcp reset"])
            self.on_host(self.draw.randrange(self.size), refuse_connections, how)
            self.counts["jobs with a host that only dials out"] += 1
        self.dead = [self.victim] if self.harm in ("kill", "power loss") else []
        self.harmed_at, self.is_harm_alone = None, False
        self.over = threading.Event()

    def signal(self, number, ranks):
        for rank in ranks:
            if not self.over.is_set() and not (self.harmed_at and rank in self.dead):
                os.kill(int(self.board.get(f"pid {rank}")), number)

    def on_host(self, rank, function, *args):
        with ThreadPoolExecutor(1) as thread:  # which stays on that host
            thread.submit(self.hosts[self.host_of[rank]].enter).result()
            thread.submit(function, *args).result()

    def separate(self, rank, others, table):
        for other in others:
            self.on_host(rank, cut, self.host_of[other], "drop", "eth0", table)
            self.on_host(other, cut, self.host_of[rank], "drop", "eth0", table)

    def all_but(self, rank):
        return [other for other in range(self.size) if self.host_of[other] != self.host_of[rank]]

    def await_progress(self):
        wanted, deadline = self.board.add("steps", 0) + 3, time.monotonic() + DEADLINE
        while self.board.add("steps", 0) < wanted and not self.over.wait(0.02):
            assert time.monotonic() < deadline, "the job stands still"
        time.sleep(self.draw.uniform(0, 0.3))

    def brief_fault(self, plan):
        number, kind, rank, other, start, seconds = plan
        time.sleep(start)
        if kind == "control reset":
            self.signal(signal.SIGUSR1, [rank])
        elif kind == "stop":
            self.signal(signal.SIGSTOP, [rank])
            time.sleep(seconds)
            self.signal(signal.SIGCONT, [rank])
        else:
            others = self.all_but(rank) if kind == "outage" else [other]
            self.separate(rank, others, f"brief{number}")
            time.sleep(seconds)
            for each in (rank, *others):
                self.on_host(each, mend, f"brief{number}")

    def brief_faults(self, kinds=BRIEF, beside=lambda: None):
        """Up to three that overlap."""
        plans, draw = [], self.draw
        for number in range(draw.randint(1, 3)):
            rank = draw.choice([r for r in range(self.size) if r != self.victim or not self.harm])
            start, kind = draw.uniform(0, 0.5), draw.choice(kinds)
            seconds = draw.uniform(0, LONGEST_BRIEF - start)
            plans.append((number, kind, rank, draw.choice(self.all_but(rank)), start, seconds))
            self.counts[kind] += 1
        timer = threading.Timer(draw.uniform(0, 1), beside)
        timer.start()
        side_by_side(self.brief_fault, plans)
        timer.join()

    def suspend(self):
        self.counts["suspension"] += 1
        self.board.add("suspensions and resumptions", 1)
        self.signal(signal.SIGSTOP, range(self.size))
        time.sleep(SUSPENSION)
        self.signal(signal.SIGCONT, range(self.size))
        self.board.add("suspensions and resumptions", 1)

    def do_harm(self):
        self.counts[self.harm] += 1
        began, victim = time.monotonic(), self.victim
        if self.harm in ("partition", "power loss"):
            self.separate(victim, self.all_but(victim), "lasting")
        if self.harm == "cut pair":
            self.separate(victim, [self.partner], "lasting")
        numbers = {"data reset": signal.SIGUSR2, "lasting stop": signal.SIGSTOP}
        if number := signal.SIGKILL if self.dead else numbers.get(self.harm):
            self.signal(number, [victim])
        self.harmed_at = began

    def direct(self):
        self.await_progress()
        for _ in range(self.draw.randint(1, 3)):
            self.suspend() if self.draw.random() < 0.1 else self.brief_faults()
            self.await_progress()
        end = lambda: self.board.set("end", b"")  # noqa: E731
        if not self.harm:
            return self.brief_faults(["outage", "partial outage"], beside=end)
        self.is_harm_alone = self.draw.random() < 0.5
        self.do_harm() if self.is_harm_alone else self.brief_faults(beside=self.do_harm)
        # A reset may hit a socket that shared memory has no more use for.
        for _ in range(int(50 * (3 * TIMEOUT if self.harm != "data reset" else ERROR_WITHIN))):
            if self.board.check(["shrunk"]) or self.over.wait(0.02):
                break
        self.await_progress()
        if self.harm == "lasting stop":
            self.signal(signal.SIGCONT, [self.victim])
        return end()

    # ---- The rule ----

    def check_error(self, error, at, is_first):
        assert self.harmed_at, f"an error after harmless faults: {error}"
        assert at > self.harmed_at, f"an error after harmless faults: {error}"
        assert isinstance(error, lpcoll.PeerError | lpcoll.TimeoutError), error
        if is_first and (found := re.search(r"lost rank (\d+)|rank (\d+) closed", str(error))):
            assert int(found[1] or found[2]) in self.dead, f"a living rank is given up: {error}"
        if re.search(r"\b(died|dead)\b", str(error)):
            assert error.rank in self.dead, f"a living rank is called dead: {error}"
        if self.harm == "kill":
            assert error.rank == self.victim, error
            assert not self.is_harm_alone or at - self.harmed_at < ERROR_WITHIN, error

    def check(self, reports):
        lost = {"cut pair": [max(self.victim, self.partner)], "data reset": [], None: []}
        lost = lost.get(self.harm, [self.victim])
        for rank, report in enumerate(reports):
            if rank in self.dead:
                continue
            for number, (error, at) in enumerate(report.errors):
                # One that is left out may first hear that the others have closed to shrink.
                self.check_error(error, at, is_first=number == 0 and rank not in lost)
                self.counts[type(error).__name__] += 1
            was_stopped = self.harm == "lasting stop" and rank == self.victim
            limit = TIMEOUT + 2 * LONGEST_BRIEF + ERROR_WITHIN
            assert was_stopped or report.longest_call < limit, (rank, report)
            assert report.finished == (rank not in lost), (rank, report)
            assert rank in lost or (report.lost_ranks or []) == lost, (rank, report)
            self.counts["right results"] += report.calls
        self.counts["shrinks"] += self.board.check(["shrunk"])
        self.counts["jobs"] += 1


def run_job(seed):
    with Lab() as lab, tempfile.TemporaryDirectory() as path, ThreadPoolExecutor(1) as thread:
        job = Job(seed, lab, path)
        directing = thread.submit(job.direct)
        try:
            hosts = [job.hosts[host] for host in job.host_of]
            try:
                reports = run_ranks(take_part, job.size, seed, path, hosts=hosts, killed=job.dead)
            finally:
                job.over.set()
            directing.result()
            job.check(reports)
        except BaseException:
            print(f"in the job with seed {seed}: {job.harm} of {job.victim}, {job.counts}")
            raise
    return job.counts


def run_with_faults(seed, minutes):
    seeds, end, failed = itertools.count(seed), time.monotonic() + 60 * minutes, threading.Event()

    def run_jobs(_):
        counts = collections.Counter()
        try:
            while time.monotonic() < end and not failed.is_set():
                counts += run_job(next(seeds))
        except BaseException:
            failed.set()
            raise
        return counts

    counts = sum(side_by_side(run_jobs, range(JOBS_AT_ONCE)).values(), collections.Counter())
    print(f"{minutes:g} minutes of faults: no wrong result, late error, or living rank called dead")
    faults = [*BRIEF, "suspension", *HARMFUL]
    for name in faults + sorted(set(counts) - set(faults)):
        print(f"  {name}: {counts[name]}")
