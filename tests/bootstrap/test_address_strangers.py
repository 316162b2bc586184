"""Neither a stranger at rank 0's port nor one in rank 0's place does any harm."""

import contextlib
import os
import socket

import pytest
from at_address import (
    FAILURE,
    INFO_BYTES,
    JOIN,
    MAGIC,
    RESULT,
    WAITING,
    WELCOME,
    await_true,
    blame,
    dial,
    free_address,
    host_and_port,
    is_hung_up,
    message,
    other_service,
    receive,
    results,
    start,
)

import lpcoll

INFO = bytes(INFO_BYTES)
GREETING = message(JOIN, 1, 3, INFO)

REFUSED = {
    "HTTP": b"GET / HTTP/1.1\r\nHost: rank0\r\n\r\n",
    "TLS": bytes.fromhex("16030100a5010000a10303"),
    "one byte": b"\0",
    "junk": os.urandom(4096),
    "a megabyte": b"\xff" * 2**20,
    "the magic, then junk": MAGIC + b"\xff" * 4096,
    "another size by a flipped bit": GREETING[:32] + b"\x07" + GREETING[33:],
    "a huge length": message(JOIN, 1, 3, stated=2**32 - 1),
    "a long body": message(JOIN, 1, 3, INFO + b"x"),
    "a short body": message(JOIN, 1, 3, INFO[1:]),
    "a negative rank": message(JOIN, -1, 3, INFO),
    "a rank beyond its size": message(JOIN, 3, 3, INFO),
    "a huge size": message(JOIN, 2**31 - 2, 2**31 - 1, INFO),
    "a failure": message(FAILURE, 1, 3, result=4),
    "a result": message(RESULT, 1, 3, INFO),
    "an echo": message(WELCOME, 0, 3),
}
UNFINISHED = [b"", MAGIC[:3], GREETING[:256], GREETING[:512], GREETING[:-1]]


def test_strangers_at_the_port_neither_fail_nor_delay_the_job():
    address = free_address()
    ranks = [start(address, 0, 3), start(address, 2, 3)]
    for name, sent in REFUSED.items():
        with dial(address) as stranger:
            with contextlib.suppress(ConnectionError):
                stranger.sendall(sent)
            assert is_hung_up(stranger), name
    with contextlib.ExitStack() as stack:
        staying = [stack.enter_context(dial(address)) for _ in UNFINISHED]
        for stranger, sent in zip(staying, UNFINISHED, strict=True):
            stranger.sendall(sent)
            with dial(address) as leaving:
                leaving.sendall(sent)
        assert results(*ranks, start(address, 1, 3)) == [6] * 3
        assert all(is_hung_up(stranger) for stranger in staying)  # and have got no peer info


def test_of_too_many_silent_connections_the_oldest_are_closed():
    address = free_address()
    leader = start(address, 0, 2)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(dial(address)) for _ in range(400)]
        assert all(is_hung_up(stranger) for stranger in silent[:100])
        assert results(leader, start(address, 1, 2)) == [3, 3]


SERVICES = {
    "a banner": b"SSH-2.0-OpenSSH_9.2\r\n",
    "half a welcome": message(WELCOME, 0, 2)[:100],
    "a huge length": message(WELCOME, 0, 2, stated=2**32 - 1),
    "no welcome": message(WAITING, 1, 2),
    "silence": None,
}


@pytest.mark.parametrize("greeting", SERVICES.values(), ids=SERVICES)
def test_another_service_at_the_address_is_sent_nothing_and_outlasted(greeting):
    address = free_address()
    with other_service(address, greeting) as received:
        rank_1 = start(address, 1, 2)
        await_true(lambda: len(received) >= (2 if greeting else 1))
    assert results(start(address, 0, 2), rank_1) == [3, 3]
    assert not any(received)


@pytest.mark.parametrize(
    "answer",
    [
        message(RESULT, 0, 2, b"\xff\0" * 100),
        message(RESULT, 0, 2, b"\1\0"),
        message(RESULT, 0, 2, b"\0\xffshort"),
        message(FAILURE, 0, 2, result=0),
        message(FAILURE, 2**31 - 1, 2, result=4),
        message(WAITING, -7, 2),
        message(77, 0, 2),
    ],
    ids=["too much", "too little", "a cut run", "success", "no such rank", "negative", "no kind"],
)
def test_a_corrupt_answer_from_rank_0_is_an_error(answer):
    address = free_address()
    with socket.create_server(host_and_port(address)) as server:
        rank_1 = start(address, 1, 2)
        with server.accept()[0] as connection:
            connection.sendall(message(WELCOME, 0, 2))
            assert receive(connection).kind == JOIN
            connection.sendall(answer)
            [error] = results(rank_1)
    assert blame(error) == (lpcoll.PeerError, 0)
    assert "corrupt message" in str(error)


def test_text_from_the_network_reaches_a_terminal_without_control_characters():
    address = free_address()
    failure = message(FAILURE, 0, 2, result=4, text=b"\x1b[2J%n\xff".ljust(464, b"x"))
    with other_service(address, message(WELCOME, 0, 2) + failure):
        [error] = results(start(address, 1, 2))
    assert str(error) == "?[2J%n?".ljust(463, "x")
