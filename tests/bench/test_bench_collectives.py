"""The benchmark's --collective and --single-calls, in real processes."""

import json
import sys

import pytest
from harness import mpirun

LOSSY = ["reduce", "broadcast", "reduce_scatter", "allgather", "alltoall"]
EXACT = ["gather", "scatter", "sendrecv", "send"]
OTHERS = LOSSY + EXACT


def succeeded(script, folder, *arguments, ranks=3):
    command = sys.executable, "-c", script, *arguments
    done = mpirun(ranks, *command, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def load(path):
    return json.loads(path.read_text())


# One start of the ranks serves all collectives: first as they are, then with results that are lost.
EACH = """
import sys
from unittest.mock import patch
from lpcoll import Communicator
from lpcoll.bench.__main__ import main

def into_a_copy(receive):
    return lambda comm, x, source: receive(comm, x.copy(), source)

receives = {"send": "recv", "sendrecv": "irecv"}
flags = ["-b", "0", "-e", "256K", "-f", "64", "-n", "1", "-w", "0", "--compare", "mpi"]
for name in sys.argv[1:]:
    assert main(["--collective", name, *flags, "--json", f"{name}.json"]) == 0
    method = receives.get(name, name)
    broken = into_a_copy(getattr(Communicator, method)) if name in receives else lambda *_, **__: 0
    with patch.object(Communicator, method, broken):
        assert main(["--collective", name, *flags, "-b", "256K"]) == 1
"""


def test_each_collective_is_timed_and_checked(tmp_path):
    succeeded(EACH, tmp_path, *OTHERS)
    for name in OTHERS:
        document = load(tmp_path / f"{name}.json")
        assert document["collective"] == name
        exact, *lossy, mpi = (row for row in document["rows"] if row["bytes"] > 255 << 10)
        assert (exact["transport_used"], exact["bits_per_value"]) == ("shm", 32)
        assert max(exact["error"], mpi["error"]) < 1e-7
        factor = 1 if name in ("reduce", "broadcast", "sendrecv", "send") else 2 / 3
        assert exact["busbw"] == pytest.approx(factor * exact["algbw"])
        assert len(lossy) == 4 * (name in LOSSY)
        if name in LOSSY:
            assert 1e-3 < lossy[1]["error"] < 0.01
            assert lossy[1]["bits_per_value"] == pytest.approx(8.25, abs=0.05)


# These mistakes leave values that would be right, if the arrays began as the rank's input.
OVERLOOKED = """
from unittest.mock import patch
from lpcoll import Communicator
from lpcoll.bench.__main__ import main
from lpcoll.bench._baselines import Mpi

def without_own_slice(call):
    def broken(comm, x, out):
        own = out.reshape(comm.size, -1)[comm.rank]
        before = own.copy()
        call(comm, x, out)
        own[:] = before
    return broken

flags = ["--sizes", "64", "-n", "1", "-w", "0", "--codec", "exact", "--compare", "mpi"]
for name in ("allgather", "alltoall"):
    with patch.object(Communicator, name, without_own_slice(getattr(Communicator, name))):
        assert main(["--collective", name, *flags]) == 1
with patch.object(Mpi, "bind", lambda *_: lambda: None):
    assert main(["--collective", "broadcast", *flags]) == 1
"""


def test_a_part_that_a_call_leaves_out_is_noticed(tmp_path):
    output = succeeded(OVERLOOKED, tmp_path, ranks=2)
    wrong = [line.split()[1] for line in output.splitlines() if "WRONG: " in line]
    assert wrong == ["exact", "exact", "mpi"]


# The clock advances only in a broadcast: by 1 tick for one rank and by 3 for the other, in turns.
SINGLE_CALLS = """
import itertools, types
from lpcoll.bench import _timing
from lpcoll.bench.__main__ import main
from lpcoll.bench._baselines import Mpi
from lpcoll.bench._cases import Lpcoll

events, now, turns = [], [0], itertools.count()
_timing.time = types.SimpleNamespace(perf_counter=lambda: now[0] * 2**-20)

def record(kind):
    barrier, bind = kind.barrier, kind.bind

    def recorded_bind(case, collective, place, *arrays):
        call = bind(case, collective, place, *arrays)
        def recorded_call():
            events.append(f"{case.library} call")
            now[0] += 1 + 2 * ((next(turns) + place.rank) % 2)
            call()
        return recorded_call

    kind.barrier = lambda case: (events.append(f"{case.library} barrier"), barrier(case))
    kind.bind = recorded_bind

record(Lpcoll)
record(Mpi)
flags = "--collective broadcast --sizes 64 -n 1 -w 1 --codec exact --compare mpi --single-calls"
assert main([*flags.split(), "--json", "run.json"]) == 0
each = {name: [f"{name} barrier"] * 2 + [f"{name} call"] for name in ("lpcoll", "mpi")}
warm_up = [*each["lpcoll"], *each["mpi"], "mpi barrier"]
assert events[1:] == [*warm_up, *21 * each["lpcoll"], *21 * each["mpi"], "mpi barrier"], events

events.clear()
assert main(flags.replace("-n 1", "-n 8").split()) == 0
calls = [event for event in events if event.endswith("call")][2:]
assert set(calls[::42]) == {"lpcoll call", "mpi call"}, "one library begins every round"
"""


def test_a_single_call_follows_its_own_barrier_and_takes_the_slowest_ranks_time(tmp_path):
    succeeded(SINGLE_CALLS, tmp_path, ranks=2)
    document = load(tmp_path / "run.json")
    assert document["single_calls"] is True
    times = [[row[f"seconds{key}"] for key in ("_q1", "", "_q3")] for row in document["rows"]]
    assert times == [[3 * 2**-20] * 3] * 2


MAIN = "import sys; from lpcoll.bench.__main__ import main; sys.exit(main(sys.argv[1:]))"


def test_a_list_gives_each_collective_the_rows_that_it_can_have(tmp_path):
    flags = ["--collective", "Reduce_Scatter, sendrecv", "--sizes", "64K,16", "-n", "1"]
    flags += ["--dtype", "half", "--compare", "mpi", "--json", "run.json"]
    output = succeeded(MAIN, tmp_path, *flags, ranks=2)

    document = load(tmp_path / "run.json")
    assert document["collective"] == "reduce_scatter,sendrecv"
    rows = [(row["collective"], row["bytes"], row["library"]) for row in document["rows"]]
    assert rows == [
        *(("reduce_scatter", size, "lpcoll") for size in (16, 65536) for _ in range(5)),
        *(("sendrecv", size, name) for size in (16, 65536) for name in ("lpcoll", "mpi")),
    ]
    assert "# Reduce-scatter\n# No mpi row: standard MPI cannot sum float16" in output


def test_the_algorithm_reaches_reduce_scatter_and_allgather(tmp_path):
    flags = ["--collective", "reduce_scatter,allgather", "--algorithm", "direct,hierarchical"]
    flags += ["--sizes", "256K", "-n", "1", "--codec", "int8", "--json", "run.json"]
    succeeded(MAIN, tmp_path, *flags, ranks=4)
    used = [row["algorithm_used"] for row in load(tmp_path / "run.json")["rows"]]
    assert used == ["direct", "hierarchical"] * 2
