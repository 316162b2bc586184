"""Exchanges on the host: calls whose bytes somebody else carries."""

import os
import signal
import threading

import numpy as np
import pytest
from exchanges import (
    BFLOAT16,
    HOST,
    PLANS,
    TILE,
    Array,
    Case,
    address,
    buffer,
    carry,
    check_against_direct,
    values,
)
from harness import DEADLINE, run_ranks

import lpcoll
from lpcoll._exchange import Exchanger, allgather, allreduce, reduce_scatter, refusal

ONLY_ON_THE_HOST = [
    [
        Case(
            "allreduce",
            [Array(TILE + 1, "int8:refine=1", np.float64, True), Array(99, "exact", "f8")],
        )
    ],
    # Its code is larger than the values, so some tiles travel plain.
    [
        Case(
            "allreduce",
            [Array(2 * TILE + 7, "int16", BFLOAT16), Array(TILE, "int16", BFLOAT16, True)],
        )
    ],
    [Case("allreduce", [Array(5000, "exact", np.int64), Array(70, "exact", np.uint8)], "max")],
    [Case("allreduce", [Array(41 * TILE + 1, "int4", feedback=True)])],
]


def join(store, rank, size, **options):
    options = {"algorithm": "direct", "timeout": DEADLINE, **options}
    return lpcoll.Communicator.from_store(store, rank, size, **options)


def all_plans(store, rank, size):
    comm = join(store, rank, size, threads=1 + rank % 2)
    for ranks in (1, 2, 3, size):
        if part := comm.split(0 if rank < ranks else None):
            exchanger = Exchanger(part)
            for cases in PLANS + ONLY_ON_THE_HOST:
                check_against_direct(part, exchanger, cases)


def test_bits_residuals_and_errors_are_those_of_direct():
    run_ranks(all_plans, 5)


def within_halves(store, rank, size):
    comm = join(store, rank, size)
    half = comm.split(rank % 2)
    before = comm.stats().calls
    check_against_direct(half, Exchanger(comm, half.rank, half.size), PLANS[0], rounds=1)
    return comm.stats().calls - before


def test_a_wider_communicator_may_compare_the_plans():
    assert run_ranks(within_halves, 4) == [1] * 4


def padding(store, rank, size):
    comm, sent = join(store, rank, size), []
    for codec in ("int8", "adaptive:bits=8", "adaptive:bits=4", "exact"):
        layer = [values([rank, count], count, np.float32) for count in (768 * 768, 768, 768)]
        codecs = [codec, "exact", "exact"]
        plan = Exchanger(comm).plan([allreduce(layer, codec=codecs)])
        comm.allreduce(layer, codec=codecs)
        sent.append((plan.bytes_sent[0], comm.stats().bytes_sent))
    return sent


def test_padding_is_small():
    biases = 2 * 768 * 4  # they make one row longer, and the other is padded to match
    for sent in run_ranks(padding, 2):
        for padded, direct in sent:
            assert 0.997 * direct < padded < 1.003 * direct + biases


# ---- Bad arguments ----


@pytest.fixture(scope="module")
def alone():
    with lpcoll.Communicator() as comm:
        yield Exchanger(comm)


def test_refusals_give_their_reason(alone):
    assert refusal("adaptive:bits=8", "bfloat16", None) is None
    assert refusal(lpcoll.Codec("exact"), "int64", None) is None
    assert "needs floats" in refusal("int8", "int32", None)
    for codec, words in [
        ("adaptive:tol=0.01", "depends on the values"),
        ("adaptive:atol=0.01", "depends on the values"),
        ("e4m3:scale=aps", "pre-pass"),
        ("topk", "would sparsify their sum again"),
    ]:
        assert words in refusal(codec, "float32", None)
        with pytest.raises(ValueError, match=words):
            alone.plan([allreduce(np.ones(9, np.float32), codec=codec)])


def test_bad_plans(alone):
    x, feedback = np.ones(64, np.float32), lpcoll.ErrorFeedback()
    for calls, words in [
        ([], "at least one call"),
        ([allreduce(x[::2])], "contiguous"),
        ([allgather(x[::2], np.ones(32, np.float32))], "contiguous"),
        ([reduce_scatter(x[:9], x[32:])], "out has 32 elements"),
        ([allreduce(x[:40], feedback=feedback), allreduce(x[32:])], "overlap"),
    ]:
        with pytest.raises(ValueError, match=words):
            alone.plan(calls)
    assert feedback.state_dict()["residuals"] == []
    for memory in (x[::2], x.reshape(8, 8), np.ones(8)):
        with pytest.raises(ValueError, match="flat, contiguous array of float32"):
            lpcoll.ErrorFeedback._around(memory)


def test_bad_exchanges_change_nothing(alone):
    x, feedback = values(0, 999, np.float32), lpcoll.ErrorFeedback()
    original, plan = x.copy(), alone.plan([allreduce(x, codec="int4", feedback=feedback)])
    for nonces, words in [([0], "other than 0"), ([1, 2], "2 nonces for 1 calls")]:
        with pytest.raises(ValueError, match=words):
            plan.start(nonces)
    exchange, row = plan.start([1]), buffer(HOST, plan.row_bytes)
    for early in (lambda: exchange.reduce(0, address(row)), exchange.test):
        with pytest.raises(ValueError, match="in this order"):
            early()
    exchange.encode(0)
    for wrong in (0, address(row) + 8):
        with pytest.raises(ValueError, match="its row, aligned to 16 bytes"):
            exchange.reduce(0, wrong)
    del plan
    exchange.reduce(0, address(row))
    exchange.decode(0)
    assert exchange.test()
    np.testing.assert_array_equal(x, lpcoll.quantize(original, "int4"))
    np.testing.assert_array_equal(feedback.state_dict()["residuals"][0], original - x)


# ---- Failures ----


def call_with(count=TILE, codec="int8", feedback=None):
    arrays = [np.ones(9, BFLOAT16), np.ones(count, np.float32)]
    return allreduce(arrays, codec=["exact", codec], feedback=[feedback, None])


def disagreements(store, rank, size):
    oddities = [
        [call_with(codec="int4")],
        [call_with(count=TILE + 1)],
        [call_with(), call_with()],
        [call_with(feedback=lpcoll.ErrorFeedback())],
    ]
    errors = []
    for generation, odd in enumerate(oddities):
        comm = join(store, rank, size, generation=generation)
        plan = Exchanger(comm).plan(odd if rank == 2 else [call_with()])
        with pytest.raises(lpcoll.MismatchError) as caught:
            plan.compare().wait()
        assert isinstance(comm._handle.wait_for_failure(0), lpcoll.MismatchError)
        errors.append((caught.value, plan.signature))
        store.barrier(f"failed{generation}", rank, size)
    return errors


def test_ranks_that_disagree():
    results = run_ranks(disagreements, 3)
    expected = ["the codec.*int4", "the count.*16394", "the number of arrays", "differ in"]
    for words, *by_rank in zip(expected, *results, strict=True):
        errors, signatures = zip(*by_rank, strict=True)
        assert signatures[0] == signatures[1] != signatures[2]
        for rank, error in enumerate(errors):
            assert error.rank in ((0, 1) if rank == 2 else (2,))
            with pytest.raises(lpcoll.MismatchError, match=words):
                raise error


def damage(store, rank, size):
    errors = []
    for generation, (phase, offset) in enumerate([("reduce", 48), ("reduce", 53), ("decode", 56)]):

        def spoil(now, data, phase=phase, offset=offset):
            """Rank 0 gets a bad size or format in the first record from rank 2."""
            if now == phase and rank == 0:
                data[data.size - data.size // (size - (phase == "reduce")) + offset] ^= 0x10

        comm = join(store, rank, size, generation=generation)
        carrier = comm.split(0)
        plan = Exchanger(comm).plan([allreduce(np.ones(3 * TILE, np.float32), codec="int8")])
        try:
            carry(carrier, plan, [1], spoil=spoil)
            errors.append(None)
        except lpcoll.PeerError as error:
            errors.append((error.rank, str(error)))
        assert comm._handle.wait_for_failure(DEADLINE).rank == 2
        store.barrier(f"failed{generation}", rank, size)
    return errors


def test_a_malformed_payload_names_its_sender():
    blamed = 2, "rank 2 sent a malformed frame"
    assert run_ranks(damage, 3) == [[blamed] * 3, [blamed, blamed, None], [blamed, blamed, None]]


def reduce_what_an_abort_left(store, rank, size):
    comm = join(store, rank, size)
    plan = Exchanger(comm).plan([allreduce(np.ones(3 * TILE, np.float32), codec="int8")])
    store.barrier("planned", rank, size)
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    lost = comm._handle.wait_for_failure(DEADLINE)
    sent, row = buffer(HOST, plan.send_bytes), buffer(HOST, plan.row_bytes)
    received, rows = buffer(HOST, plan.recv_bytes), buffer(HOST, size * plan.row_bytes)
    exchange, stream = plan.start([1]), HOST.current_stream()
    exchange.encode(address(sent), stream)
    exchange.reduce(address(received), address(row), stream)
    with pytest.raises(lpcoll.PeerError) as raised:
        exchange.decode(address(rows), stream)
    return raised.value.rank, lost.rank, "malformed" in str(raised.value)


def test_garbage_after_a_loss_is_blamed_on_the_lost_rank():
    assert run_ranks(reduce_what_an_abort_left, 3, killed=[2])[:2] == [(2, 2, False)] * 2


def watching(store, rank, size, how):
    comm, seen = join(store, rank, size), []
    assert comm._handle.wait_for_failure(0) is comm._handle.wait_for_failure(0.01) is None
    watcher = threading.Thread(target=lambda: seen.append(comm._handle.wait_for_failure()))
    watcher.start()
    store.barrier("watching", rank, size)
    if rank == 1 and how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif rank == 1:
        getattr(comm, how)()
    if how == "close":
        store.barrier("closed", rank, size)
        assert comm._handle.wait_for_failure(0.2) is None
        comm.close()
    watcher.join()
    return seen[0]


@pytest.mark.parametrize("how", ["kill", "abort", "close"])
def test_a_rank_that_waits_elsewhere_learns_of_a_failure(how):
    first, _, last = run_ranks(watching, 3, how, killed=[1] * (how == "kill"))
    for error in (first, last):
        assert (
            error is None if how == "close" else (type(error), error.rank) == (lpcoll.PeerError, 1)
        )
