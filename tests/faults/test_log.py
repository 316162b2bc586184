"""LPCOLL_LOG shows the choices made, through Python's logging."""

import logging
import sys

import pytest
from fault_tools import join, ones, record_log
from harness import run, run_ranks


def log_some_calls(store, rank, size, level):
    log = record_log()
    logging.getLogger("lpcoll").setLevel(level)
    comm = join(store, rank, size, "auto", codec="int8", algorithm="ring")
    for count in (50_000, 10, 50_000, 10):
        comm.allreduce(ones(count))
    return [record.getMessage() for record in log]


def lines_with(words, lines):
    return [line for line in lines if words in line]


@pytest.mark.parametrize(
    ("variable", "level", "links"),
    [("info", "NOTSET", 2), ("DEBUG", "NOTSET", 3), ("", "INFO", 2)],
)
def test_addresses_transports_and_distinct_calls(variable, level, links):
    env = {"LPCOLL_LOG": variable}
    lines = run_ranks(log_some_calls, 4, level, hosts="aabb", env=env)[0]
    assert lines_with("127.0.0.1", lines_with("addresses", lines))
    assert len(lines_with("reaches rank", lines)) == links
    assert lines_with("over shm", lines_with("reaches rank 1 on hosta", lines))
    assert lines_with("not shm", lines_with("reaches rank 2 on hostb", lines))
    assert lines_with(", call ", lines) == [
        "lpcoll: rank 0, call 1: allreduce of 50000 float32 (sum, int8, ring)",
        "lpcoll: rank 0, call 2: allreduce of 10 float32 (sum, exact, ring)",
    ]


@pytest.mark.parametrize(
    ("variable", "words"), [("", ""), ("info", "call 1: barrier"), ("1", "use warning, info or")]
)
def test_a_program_that_never_set_up_logging(variable, words):
    done = run(
        sys.executable, "-c", "import lpcoll; lpcoll.barrier()", env={"LPCOLL_LOG": variable}
    )
    assert done.returncode == 0
    assert words in done.stderr
    assert bool(done.stderr) == bool(words)
