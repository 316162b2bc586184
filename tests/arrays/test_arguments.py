"""Bad input gets one clear error, and costs neither the data nor the communicator."""

import logging

import numpy as np
import pytest
from harness import DirectoryStore, run_ranks

import lpcoll


@pytest.fixture
def comm():
    with lpcoll.Communicator() as alone:
        yield alone


def read_only(x):
    x = x.view()
    x.flags.writeable = False
    return x


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, 4, writeable=True)


def used_feedback():
    feedback = lpcoll.ErrorFeedback()
    lpcoll.simulate([np.ones(7)], "int8", feedback=[feedback])
    return feedback


# The arguments, given 100 float32; the error; and what its message must say.
BAD_CALLS = [
    (lambda x: {"codec": "int1"}, ValueError, "int2"),
    (lambda x: {"codec": "int8\0"}, ValueError, "invalid codec"),
    (lambda x: {"codec": ""}, ValueError, "invalid codec"),
    (lambda x: {"codec": 8}, TypeError, "string"),
    (lambda x: {"algorithm": "star"}, ValueError, "ring"),
    (lambda x: {"algorithm": 1}, TypeError, "string"),
    (lambda x: {"op": "mean"}, ValueError, "avg"),
    (lambda x: {"op": sum}, TypeError, "sum, avg"),
    (lambda x: {"op": "max", "codec": "int8"}, ValueError, "exact"),
    (lambda x: {"x": x.view(np.int32), "codec": "int8"}, ValueError, "exact"),
    (lambda x: {"x": x.view(np.int32), "op": "avg"}, ValueError, "sum"),
    (lambda x: {"x": x.view(np.complex64), "op": "min"}, ValueError, "no order"),
    (lambda x: {"x": read_only(x)}, ValueError, "out="),
    (lambda x: {"x": b"bytes"}, ValueError, "read-only"),
    (lambda x: {"x": windows(x)}, ValueError, "share memory"),
    (lambda x: {"x": x.astype(object)}, TypeError, "float32"),
    (lambda x: {"x": x.astype("datetime64[s]")}, TypeError, "float32"),
    (lambda x: {"x": np.ma.masked_less(x, 5)}, TypeError, "filled"),
    (lambda x: {"x": None}, TypeError, "array"),
    (lambda x: {"x": "text"}, TypeError, "array"),
    (lambda x: {"x": [1.0, 2.0]}, TypeError, "np.array"),
    (lambda x: {"x": 2**64}, ValueError, "int64"),
    (lambda x: {"out": x[:50].copy()}, ValueError, "must have 100"),
    (lambda x: {"out": x.astype(np.float64)}, TypeError, "must be float32"),
    (lambda x: {"out": read_only(x.copy())}, ValueError, "read-only"),
    (lambda x: {"out": [x]}, TypeError, "list"),
    (lambda x: {"x": x[1:], "out": x[:-1]}, ValueError, "overlap"),
    (lambda x: {"out": x[::-1]}, ValueError, "overlap"),
    (lambda x: {"x": [x, x]}, ValueError, "overlap"),
    (lambda x: {"x": [x, x[::2]]}, ValueError, "overlap"),
    (lambda x: {"x": [x[:50], x[50:]], "codec": ["int8"]}, ValueError, "one for each"),
    (lambda x: {"x": [x[:50], x[50:]], "codec": ["int8", "int1"]}, ValueError, "int1"),
    (lambda x: {"feedback": True}, TypeError, "ErrorFeedback"),
    (lambda x: {"feedback": used_feedback()}, ValueError, "one ErrorFeedback for each"),
    (lambda x: {"feedback": lpcoll.ErrorFeedback(), "op": "max"}, ValueError, "sum or avg"),
    (lambda x: {"feedback": lpcoll.ErrorFeedback(), "codec": "adaptive:tol=0.1"}, ValueError, "or"),
]


@pytest.mark.parametrize("method", ["allreduce", "iallreduce"])
@pytest.mark.parametrize(("arguments", "error", "words"), BAD_CALLS)
def test_a_bad_call(comm, method, arguments, error, words):
    x = np.arange(100, dtype=np.float32)
    with pytest.raises(error, match=words):
        getattr(comm, method)(**{"x": x, **arguments(x)})
    assert np.array_equal(x, np.arange(100))
    assert comm.allreduce(3) == 3
    assert comm.stats().calls == 1


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"mpi_comm": "world"}, TypeError, "COMM_WORLD"),
        ({"transport": "udp"}, ValueError, "tcp"),
        ({"codec": "int1"}, ValueError, "int2"),
        ({"algorithm": "star"}, ValueError, "ring"),
        ({"timeout": 0}, ValueError, "positive"),
        ({"timeout": float("nan")}, ValueError, "positive"),
        ({"timeout": "5"}, TypeError, "seconds"),
        ({"interface": "nosuch0"}, ValueError, "lo 127.0.0.1/8"),
        ({"interface": "127.0.0.0/33"}, ValueError, "CIDR"),
        ({"interface": ["lo"]}, TypeError, "string"),
        ({"advertise": "node7"}, ValueError, "IP address"),
        ({"advertise": "7"}, ValueError, "IP address"),
        ({"advertise": "127.0.0.1:65536"}, ValueError, "port"),
        ({"ports": "9-1"}, ValueError, "range"),
        ({"ports": 65536}, ValueError, "range"),
    ],
)
def test_a_bad_option(options, error, words):
    with pytest.raises(error, match=words):
        lpcoll.Communicator(**options)


def test_only_a_call_that_has_an_out_advises_one(comm):
    x = read_only(np.ones(4))
    for call, has_out in ((comm.reduce, True), (comm.broadcast, False), (comm.recv, False)):
        with pytest.raises(ValueError, match="x is read-only") as caught:
            call(x)
        assert ("out=" in str(caught.value)) == has_out


def test_an_op_may_have_any_case_and_spaces(comm):
    assert repr(comm.allreduce(True, op="SUM")) == "1"
    assert repr(comm.allreduce(3, op=" Avg ")) == "3.0"
    assert lpcoll.simulate([np.array([2]), np.array([3])], op=" Prod\n") == 6


def log_level_of_a_new_communicator(store, rank, size):
    lpcoll.Communicator().close()
    return logging.getLogger("lpcoll").level


def test_variables_may_have_any_case_and_spaces():
    env = {"LPCOLL_LOG": " Info\r", "LPCOLL_THREADS": " 1 ", "LPCOLL_LINK": " "}
    assert run_ranks(log_level_of_a_new_communicator, 1, env=env) == [logging.INFO]


def test_a_bad_store_or_rank(tmp_path):
    with pytest.raises(TypeError, match=r"set\(key, value\)"):
        lpcoll.Communicator.from_store({}, 0, 2)
    for rank, size in ((2, 2), (-1, 2), (0, 0), (0, 2**40)):
        with pytest.raises(ValueError, match="size is 1 to"):
            lpcoll.Communicator.from_store(DirectoryStore(tmp_path), rank, size)


def test_a_closed_communicator_refuses_calls(comm):
    comm.close()
    with pytest.raises((ValueError, lpcoll.Error), match="closed"):
        comm.allreduce(1)


def join_with_own_transport(store, rank, size):
    with pytest.raises(lpcoll.MismatchError, match="transport") as caught:
        lpcoll.Communicator.from_store(store, rank, size, transport=["tcp", "shm"][rank])
    return caught.value.rank


def test_ranks_must_agree_on_the_transport():
    assert run_ranks(join_with_own_transport, 2) == [1, 0]


def test_an_unknown_vector_path_lists_the_known_ones():
    with pytest.raises(ValueError, match="scalar"):
        run_ranks(join_with_own_transport, 1, env={"LPCOLL_VECTOR": "mmx"})
