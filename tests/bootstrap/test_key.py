"""A key as people give it, and what happens where keys differ."""

import hashlib
import hmac
import logging
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from at_address import (
    HEADER_BYTES,
    INFO_BYTES,
    JOIN,
    MAGIC,
    await_true,
    blame,
    free_address,
    host_and_port,
    in_thread,
    message,
    outcome,
    results,
    start,
)
from harness import DEADLINE, DirectoryStore, run

import lpcoll
from lpcoll._bootstrap import variables
from lpcoll._bootstrap.address import over_address
from lpcoll._bootstrap.rendezvous import Rendezvous
from lpcoll._key import c_key

KEY = "correct horse battery staple"
OTHER = "correct horse battery stapler"
BINARY = bytes(range(0, 256, 16))
PSK = hmac.digest(
    hashlib.pbkdf2_hmac("sha256", KEY.encode(), b"lpcoll pre-shared key 1", 50000), b"tls", "sha256"
)


@pytest.fixture(autouse=True)
def no_key_from_outside(monkeypatch):
    monkeypatch.delenv("LPCOLL_KEY", raising=False)


def over_store(folder, keys):
    """Return each rank's sum, or its error."""

    def rank_main(rank):
        store, options = DirectoryStore(folder), {"key": keys[rank], "timeout": DEADLINE}
        try:
            with lpcoll.Communicator.from_store(store, rank, len(keys), **options) as comm:
                return comm.allreduce(1)
        except (lpcoll.Error, ValueError) as error:
            return error

    return results(*(in_thread(rank_main, rank) for rank in range(len(keys))))


def test_one_key_in_all_its_forms_and_the_store_does_not_hold_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LPCOLL_KEY", f'"{KEY}"\r\n')
    with caplog.at_level(logging.DEBUG, "lpcoll"):
        assert over_store(tmp_path, [KEY, f"{KEY}\n".encode(), None]) == [3] * 3
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"protocol" in stored
    assert KEY.encode() not in stored
    assert PSK[:8] not in stored
    assert caplog.text
    assert "horse" not in caplog.text


def test_binary_key_stands_for_its_hex_digits(tmp_path):
    assert over_store(tmp_path, [BINARY, BINARY.hex()]) == [2, 2]


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        ("hunter2hunter2!", ValueError, "too short; give 16 or more"),
        ("hunter2" + " " * 20, ValueError, "too short"),
        (b"hunter2\xff\xff\xff", ValueError, "too short"),
        ("", ValueError, "is empty"),
        (b"\n", ValueError, "is empty"),
        ("hunter2hunter2hunter2\0x", ValueError, "NUL"),
        (Path("hunter2hunter2hunter2"), TypeError, "the secret itself"),
    ],
)
def test_bad_key_is_refused_and_not_shown(key, error, words):
    with pytest.raises(error, match=words) as raised:
        lpcoll.Communicator.from_address(free_address(), 1, 2, key=key, timeout=DEADLINE)
    assert "hunter2" not in repr(raised.value)


def test_empty_variable_does_not_turn_encryption_off(monkeypatch):
    monkeypatch.setenv("LPCOLL_KEY", "")
    with pytest.raises(ValueError, match=r"LPCOLL_KEY\) is empty"):
        lpcoll.Communicator.from_address(free_address(), 0, 1)


def test_verbs_is_refused():
    with pytest.raises(ValueError, match="verbs cannot be encrypted"):
        lpcoll.Communicator.from_address(free_address(), 0, 1, key=KEY, transport="verbs")


@pytest.mark.parametrize(
    ("odd", "words"), [(OTHER, "has another than"), (None, "rank 2 has none"), ("x", "too short")]
)
def test_over_a_store_all_ranks_learn_of_one_that_differs(tmp_path, odd, words):
    errors = over_store(tmp_path, [KEY, KEY, odd])
    assert all(words in str(error) and "horse" not in str(error) for error in errors), errors
    kind = lpcoll.PeerError if odd == "x" else lpcoll.MismatchError
    assert [blame(error) for error in errors[:2]] == [(kind, 2)] * 2


def test_entry_that_was_changed_in_the_rendezvous_is_refused():
    address = free_address()
    at_address = over_address(address, 1, 2)

    def allgather(mine, timeout):
        keyed = at_address.with_key(c_key(KEY))
        return keyed.allgather(mine[:-2] + b"x\0", timeout)

    leader = start(address, 0, 2, key=KEY)
    with pytest.raises(lpcoll.MismatchError):
        lpcoll.Communicator(Rendezvous(1, 2, allgather), key=KEY, timeout=DEADLINE)
    assert blame(leader.result(DEADLINE)) == (lpcoll.MismatchError, 1)


def test_at_an_address_those_without_the_key_are_told_and_end_nothing(caplog):
    address = free_address()
    leader, keyless = start(address, 0, 2, key=KEY), start(address, 1, 2)
    wrong = outcome(address, 1, 2, key=OTHER)
    await_true(lambda: "key and was turned away" in caplog.text)
    with socket.create_connection(host_and_port(address), DEADLINE) as late:
        assert late.recv(len(MAGIC)) == MAGIC  # which says that it needs a key
        late.sendall(message(JOIN, 1, 2, bytes(INFO_BYTES)))
        for error, words in ((wrong, "has another"), (keyless.result(DEADLINE), "has none")):
            assert blame(error) == (lpcoll.MismatchError, 0)
            assert words in str(error)
        assert results(leader, start(address, 1, 2, key=KEY)) == [3, 3]


def test_key_protects_the_rendezvous_of_a_job_s_variables(monkeypatch):
    address = free_address()
    names = "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"
    for name, value in zip(names, (*host_and_port(address), 1, 2), strict=True):
        monkeypatch.setenv(name, str(value))
    leader = start(address, 0, 2, key=KEY)
    with lpcoll.Communicator(variables.rendezvous(), key=KEY, timeout=DEADLINE) as comm:
        assert comm.allreduce(2) == leader.result(DEADLINE) == 3


def test_at_an_address_the_timeout_names_the_key():
    address = free_address()
    leader = start(address, 0, 2, key=KEY, timeout=0.5)
    assert "disagree on the key" in str(outcome(address, 1, 2, key=OTHER))
    assert "came with another key" in str(leader.result(DEADLINE))


def test_at_an_address_rank_0_without_the_key_fails_too():
    """Many times, since the plain greeting may come at any moment of the handshake."""
    ranks = []
    for address in [free_address() for _ in range(16)]:
        ranks += start(address, 0, 2, timeout=DEADLINE), start(address, 1, 2, key=KEY)
    for error in results(*ranks):
        assert isinstance(error, lpcoll.MismatchError)
        assert "has none" in str(error)


needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")


@needs_openssl
def test_openssl_as_a_client_gets_tls_1_3_with_an_ephemeral_exchange():
    address = free_address()
    leader = start(address, 0, 2, key=KEY)
    command = ["openssl", "s_client", "-brief", "-ign_eof", "-connect", address]
    command += ["-psk", PSK.hex(), "-psk_identity", "lpcoll key 1"]
    while True:  # until rank 0 listens
        assert not leader.done()
        client = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        if welcome := client.stdout.read(HEADER_BYTES):
            break
        client.communicate()
    assert results(leader, start(address, 1, 2, key=KEY)) == [3, 3]
    report = client.communicate(timeout=DEADLINE)[1]
    assert welcome.startswith(MAGIC)
    for words in (b"TLSv1.3", b"TLS_AES_128_GCM_SHA256", b"Temp Key"):
        assert words in report


@needs_openssl
def test_server_with_a_certificate_in_place_of_the_key_is_not_believed(tmp_path):
    ssl = pytest.importorskip("ssl")
    pem = tmp_path / "server.pem"
    made = run(
        "openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=x", "-keyout", pem
    )
    pem.write_text(pem.read_text() + made.stdout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    address = free_address()
    with socket.create_server(host_and_port(address)) as server:
        follower = start(address, 1, 2, key=KEY, timeout=0.3)
        with server.accept()[0] as client, pytest.raises(OSError):  # noqa: PT011
            context.wrap_socket(client, server_side=True)
        assert "another service answers" in str(follower.result(DEADLINE))


def test_info_hides_the_key_and_says_that_openssl_is_missing(tmp_path):
    for name in ("1.1", "3", "4"):
        (tmp_path / f"libssl.so.{name}").write_text("not a library")
    env = {"LPCOLL_KEY": KEY, "LD_LIBRARY_PATH": str(tmp_path)}
    info = run(sys.executable, "-m", "lpcoll.info", env=env)
    assert "LPCOLL_KEY=(not shown)" in info.stdout
    assert "horse" not in info.stdout + info.stderr
    assert info.returncode == 1
    assert "a key needs OpenSSL" in info.stdout
    assert "cannot connect: a key needs OpenSSL" in info.stderr
