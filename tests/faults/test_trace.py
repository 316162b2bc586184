"""LPCOLL_TRACE and `python -m lpcoll.trace`, on jobs that are slow, killed or misconfigured."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
from fault_tools import failure_of, join, ones
from harness import ROOT, run, run_ranks
from harness.logs import collect_logs

import lpcoll

DELAY = 0.05


def explain(*arguments, status=0):
    done = run(sys.executable, "-m", "lpcoll.trace", *arguments)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def merged(folder):
    return json.loads((folder / "merged.json").read_text())["traceEvents"]


def calls_of(events, pid):
    return [event for event in events if event.get("cat") == "call" and event["pid"] == pid]


def late_job(store, rank, size):
    seen = []
    with join(store, rank, size, "tcp", codec="int8") as comm, comm.split(rank % 2) as half:
        for _ in range(10):
            time.sleep(DELAY * (rank == 2))
            comm.allreduce(ones(2**18), op="avg")
            seen.append(comm.stats())
            half.barrier()
        if rank < 2:
            (comm.recv if rank else comm.send)(ones(), 1 - rank, tag=9)
    return seen


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trace") / "made by lpcoll" / "deep"
    stats = run_ranks(late_job, 4, env={"LPCOLL_TRACE": f" {folder}\n"}, hosts="aabb")
    return folder, stats, explain(folder, "--plot")


def test_each_rank_writes_plain_json_that_agrees_with_its_stats(late):
    folder, stats, _ = late
    files = [json.loads(path.read_text()) for path in folder.glob("lpcoll-*.json")]
    assert len(files) == 8
    for heading, *events in (file for file in files if file[0]["args"]["size"] == 4):
        assert any(event["name"] == "clock" for event in events)
        begins, ends = ([e for e in events if e["ph"] == ph][-10:] for ph in "BE")
        for begin, end, call in zip(begins, ends, stats[heading["args"]["rank"]], strict=True):
            assert (begin["name"], begin["args"]["codec"]) == ("allreduce", "int8")
            assert end["args"]["bytes_sent"] == call.bytes_sent
            assert 1e-6 * (end["ts"] - begin["ts"]) == pytest.approx(call.seconds, abs=1e-7)
            phases = [e for e in events if e["ph"] == "X" and begin["ts"] <= e["ts"] < end["ts"]]
            assert sum(1e-6 * e["dur"] for e in phases) == pytest.approx(call.seconds, abs=1e-6)
            waited = sum(1e-9 * e["args"]["wait_ns"] for e in phases)
            assert waited == pytest.approx(call.wait_seconds, abs=1e-6)


def test_the_summary_names_the_late_rank(late):
    folder, _, text = late
    assert "4 ranks on 2 hosts, 3 communicators" in text
    assert text.count("Late: ") == 1
    assert "Late: rank 2 on hostb, by " in text
    assert "Profile rank 2 on hostb" in text
    assert "How it ended" not in text
    assert (folder / "trace.png").read_bytes().startswith(b"\x89PNG")


def pausing_job(store, rank, size, pausing):
    with join(store, rank, size, "tcp") as comm:
        for late in (None, None, *pausing):
            time.sleep(6 * DELAY * (rank == late))
            comm.barrier()


@pytest.mark.parametrize(
    ("pausing", "advice"),
    [([1], "Most of the waiting was for rank 1 on "), ([1, 0], "The ranks take turns")],
)
def test_one_pause_is_told_from_taking_turns(tmp_path, pausing, advice):
    run_ranks(pausing_job, 2, pausing, env={"LPCOLL_TRACE": str(tmp_path)})
    text = explain(tmp_path)
    assert "No rank is late call after call" in text
    assert advice in text
    assert ("take turns" in text) != ("Most of the waiting" in text)


def late_in_two_communicators(store, rank, size):
    with join(store, rank, size, "tcp") as comm, comm.split(0) as copy:
        for each in (comm, copy):
            for _ in range(5):
                time.sleep(DELAY * rank)
                each.barrier()


def test_lateness_adds_up_over_communicators(tmp_path):
    run_ranks(late_in_two_communicators, 2, env={"LPCOLL_TRACE": str(tmp_path)})
    (late_calls,) = re.findall(r"Late: rank 1 .* in (\d+) of", explain(tmp_path))
    assert int(late_calls) > 5


def test_the_merged_slices_nest_as_perfetto_needs(late):
    events = merged(late[0])
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == ["rank 0 on hosta", "rank 1 on hosta", "rank 2 on hostb", "rank 3 on hostb"]
    assert sorted(e["name"] for e in events if e["ph"] == "b") == ["recv", "send"]
    reached = {}
    for event in (event for event in events if event["ph"] == "X"):
        start, end = event["ts"], event["ts"] + event["dur"]
        call_end, phase_end = reached.get(event["tid"], (0, 0))
        if event["cat"] == "call":
            assert start >= call_end
            reached[event["tid"]] = end, start
        else:
            assert phase_end <= start <= end <= call_end
            reached[event["tid"]] = call_end, end
    assert len(reached) == 8


def test_a_file_may_be_cut_anywhere(late, tmp_path):
    from lpcoll.trace.__main__ import main

    for path in late[0].glob("lpcoll-*.json"):
        shutil.copy(path, tmp_path)
    victim = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    whole = victim.read_bytes()
    for length in [*range(0, 700, 37), *range(700, len(whole), len(whole) // 11)]:
        victim.write_bytes(whole[:length] + b"\0" * (length % 2))
        assert main([str(tmp_path)]) == 0
        assert calls_of(merged(tmp_path), 0)


def killed_job(store, rank, size):
    with join(store, rank, size, "tcp") as comm:
        for _ in range(3):
            comm.allreduce(ones(5))
        if rank == 0:
            store.get("never made")
        elif rank == 1:
            request = comm.ibarrier()
            store.get("has entered")
            time.sleep(1)  # ten times the writer's period
            os.kill(os.getpid(), signal.SIGKILL)
            request.wait()
        request = comm.ibarrier()
        store.set("has entered", "")
        failure_of(request.wait)


def test_killed_ranks_leave_their_last_calls(tmp_path):
    run_ranks(killed_job, 3, env={"LPCOLL_TRACE": str(tmp_path)}, killed=[0, 1])
    text = explain(tmp_path, "--plot", tmp_path / "ending.svg")
    assert "rank 0: finished call 3, allreduce of 5 float32, exact (the file is cut off" in text
    assert "rank 1: was in call 4, barrier (the file is cut off" in text
    assert "rank 2: failed in call 4, barrier\n" in text
    assert "The first error: " in text
    assert "What to try\n  - Start with the first error." in text
    assert calls_of(merged(tmp_path), 1)[-1]["args"]["unfinished"]


ON_ANOTHER_CLOCK = """
import sys, time, lpcoll
rank = int(sys.argv[2])
with lpcoll.Communicator.from_address(sys.argv[1], rank, 4) as comm:
    for _ in range(5):
        comm.barrier()
        print(time.time())
        time.sleep(0.1)
"""


def test_clocks_that_differ_by_hours_are_brought_together(tmp_path):
    if subprocess.run(["unshare", "--time", "true"], capture_output=True).returncode:
        pytest.skip("making a time namespace is not permitted")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shifts = [5000, 0, 20000, 77]
    ranks = [
        subprocess.Popen(
            [
                *("unshare", "--time", f"--monotonic={shift}", "--fork", "--kill-child"),
                *(sys.executable, "-c", ON_ANOTHER_CLOCK, address, str(rank)),
            ],
            env=os.environ | ({"LPCOLL_TRACE": str(tmp_path)} if rank != 2 else {}),
        )
        for rank, shift in enumerate(shifts)
    ]
    assert [rank.wait(60) for rank in ranks] == [0] * 4

    # Rank 3 learns the time through rank 2, which traces nothing.
    for path in tmp_path.glob("lpcoll-*.json"):
        heading, *events = json.loads(path.read_text())
        clock = next(event["args"] for event in events if event["name"] == "clock")
        expected = 10**9 * (shifts[0] - shifts[heading["args"]["rank"]])
        assert abs(clock["offset_ns"] - expected) <= clock["uncertainty_ns"] + 100
    assert "There is no file of rank 2." in explain(tmp_path)
    barriers = [calls_of(merged(tmp_path), pid) for pid in range(3)]
    for same in zip(*barriers, strict=True):  # nobody leaves one before all have come
        assert max(e["ts"] for e in same) < min(e["ts"] + e["dur"] for e in same) + 50e3


def many_calls(store, rank, size, calls):
    warnings = collect_logs()
    with lpcoll.Communicator.from_store(store, rank, size) as comm:
        for call in range(calls):
            comm.barrier()
            time.sleep(0.05 * (call % 1000 == 999))
    return warnings


def test_files_keep_to_their_bound_and_keep_the_end(tmp_path):
    run_ranks(many_calls, 2, 9000, env={"LPCOLL_TRACE": str(tmp_path), "LPCOLL_TRACE_MIB": "1"})
    for rank in range(2):
        files = list(tmp_path.glob(f"*rank{rank}.*"))
        assert len(files) == 2
        assert 2**19 < sum(path.stat().st_size for path in files) <= 2**20
        assert all(json.loads(path.read_text()) for path in files)
    explain(tmp_path)
    numbers = [event["args"]["call"] for event in calls_of(merged(tmp_path), 0)]
    assert numbers == list(range(numbers[0], 9001))
    assert 1 < numbers[0] < 8000


def test_a_second_job_in_one_folder_is_kept_apart(tmp_path):
    for size in (2, 1):
        run_ranks(many_calls, size, 3, env={"LPCOLL_TRACE": str(tmp_path)})
    assert "job 2 of 2" in (text := explain(tmp_path))
    assert "1 rank on 1 host" in text
    assert "2 ranks on 1 host" in explain(tmp_path, "--job", "1")
    assert "jobs 1 to 2" in explain(tmp_path, "--job", "3", status=2)


def test_a_folder_that_cannot_be_made_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    env = [{"LPCOLL_TRACE": str(tmp_path / "file/trace")}, {}]
    (warning,), other = run_ranks(many_calls, 2, 3, env=env)
    assert "goes on without the trace" in warning
    assert "Not a directory" in warning
    assert other == []


def fill_the_disk(store, rank, size):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))
    return many_calls(store, rank, size, 2000)


def test_so_does_a_full_disk(tmp_path):
    [(warning,)] = run_ranks(fill_the_disk, 1, env={"LPCOLL_TRACE": str(tmp_path)})
    assert "the trace of rank 0 ends early" in warning
    assert "cut off" in explain(tmp_path)


def test_mistakes_get_a_message(tmp_path, monkeypatch):
    assert "is no folder" in explain(tmp_path / "missing", status=2)
    assert "holds no trace" in explain("--plot", tmp_path, status=2)
    heading = {"name": "lpcoll", "args": {"format": 2}}
    (tmp_path / "lpcoll-0-rank0.json").write_text(f"[\n{json.dumps(heading)}")
    assert "has format 2" in explain(tmp_path, status=2)
    monkeypatch.setenv("LPCOLL_TRACE", str(tmp_path))
    monkeypatch.setenv("LPCOLL_TRACE_MIB", "lots")
    with pytest.raises(ValueError, match="LPCOLL_TRACE_MIB is 'lots'"):
        lpcoll.Communicator()


def test_a_stored_trace_still_shows_its_slow_link(tmp_path):
    text = explain(ROOT / "tests/data/trace-1", "--output", tmp_path / "merged.json")
    assert "Slow: the link of host3, with about " in text
    assert "No rank is late" in text
    assert [len(calls_of(merged(tmp_path), pid)) for pid in range(4)] == [5] * 4
