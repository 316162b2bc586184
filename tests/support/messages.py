"""Programs of sends and receives that check their own results, for any transport."""

import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np

EAGER_BYTES = 64 * 1024
ENVELOPE_BYTES = 256
# Every sender then has the least share, 256 KiB.
LEAST_BOUND = {"LPCOLL_EARLY_MIB": "0"}


def wait_for_all(requests):
    return [request.wait() for request in requests]


def exchange(comm, peer, count=1):
    """Send a message each way, and check it. Its tag is no other's."""
    x = np.zeros(count, np.int64)
    sent = comm.isend(np.arange(count) + comm.rank, peer, tag=-1)
    comm.recv(x, peer, tag=-1)
    sent.wait()
    assert np.array_equal(x, np.arange(count) + peer)


def _receives_in_random_order(rng, tags_by_sender):
    """Return (source, tag) for each message. Of a tag's, those from any rank come last, so that
    they cannot take what a later one needs."""
    sources = {}
    for sender, tags in tags_by_sender.items():
        for tag in tags:
            sources.setdefault(tag, []).append(rng.choice([sender, None]))
    for of_tag in sources.values():
        rng.shuffle(of_tag)
        of_tag.sort(key=lambda source: source is not None)
    order = [tag for tags in tags_by_sender.values() for tag in tags]
    rng.shuffle(order)
    return [(sources[tag].pop(), tag) for tag in order]


def random_traffic(comm, seed, messages, tag_count, counts=(0, 1, 30, 700, 8192, 8193, 20_000)):
    """Every rank starts `messages` sends to each other, and receives in bursts, in another order.

    A message holds its sender, its tag, and its place among that sender's with the tag.
    """
    peers = [peer for peer in range(comm.size) if peer != comm.rank]

    def tags(sender, receiver):
        return random.Random(f"{seed} {sender} {receiver}").choices(range(tag_count), k=messages)

    def content(sender, tag, place):
        return np.full(counts[tag % len(counts)], sender << 48 | tag << 24 | place)

    sends, sent = [], Counter()
    for peer in peers:
        for tag in tags(comm.rank, peer):
            sends.append(comm.isend(content(comm.rank, tag, sent[peer, tag]), peer, tag))
            sent[peer, tag] += 1

    rng = random.Random(f"{seed} {comm.rank}")
    receives = _receives_in_random_order(rng, {peer: tags(peer, comm.rank) for peer in peers})
    received = Counter()
    while receives:
        length = rng.choice([1, 1, 10, max(messages // 4, 1)])
        burst = [(source, tag, content(0, tag, 0) - 1) for source, tag in receives[:length]]
        del receives[:length]
        senders = wait_for_all([comm.irecv(x, source, tag) for source, tag, x in burst])
        for sender, (source, tag, x) in zip(senders, burst, strict=True):
            assert source in (sender, None)
            assert np.array_equal(x, content(sender, tag, received[sender, tag]))
            received[sender, tag] += 1
    wait_for_all(sends)


def stop(pid):
    """Return once every thread of a process has stopped."""
    os.kill(pid, signal.SIGSTOP)
    threads = list(Path(f"/proc/{pid}/task").iterdir())
    while not all("State:\tT" in (thread / "status").read_text() for thread in threads):
        time.sleep(0.005)


def talk_past_stopped_ranks(comm, store, backlog):
    """Ranks 0 and 1 talk, while all others are stopped in the middle of `backlog` messages to rank
    0 and as many from it. Then those go on, and nothing is lost."""
    others = range(2, comm.size)
    peers = others if comm.rank == 0 else [0] * (comm.rank > 1)
    store.set(f"pid{comm.rank}", str(os.getpid()).encode())

    def pid(rank):
        return int(store.get(f"pid{rank}"))

    def content(sender, number):  # the small ones take what the large ones leave of a pool
        return np.full(8192 if number % 3 else 400, sender * backlog + number)

    def start_backlog():
        numbers = range(backlog)
        return [comm.isend(content(comm.rank, n), peer) for peer in peers for n in numbers]

    for peer in range(1, comm.size) if comm.rank == 0 else [0]:
        exchange(comm, peer)
        exchange(comm, peer)  # by now each has the credit for its whole share
    store.set(f"connected{comm.rank}", b"")

    sends = []
    if comm.rank == 1:
        for rank in range(comm.size):
            store.get(f"connected{rank}")
        stop(pid(0))  # so that the others are stopped with frames half sent
        store.set("send", b"")
        for rank in others:
            store.get(f"sending{rank}")
        time.sleep(0.2)
        for rank in others:
            stop(pid(rank))
        store.set("stopped", b"")
        os.kill(pid(0), signal.SIGCONT)
    elif comm.rank == 0:
        store.get("stopped")
        sends = start_backlog()
        time.sleep(0.2)
    else:
        store.get("send")
        sends = start_backlog()
        store.set(f"sending{comm.rank}", b"")

    if comm.rank < 2:
        for count in (1, 400, 8192, 300_000):
            exchange(comm, 1 - comm.rank, count)
    if comm.rank == 0:
        assert not any(last.test() for last in sends[backlog - 1 :: backlog]), "no link is full"
        for rank in others:
            os.kill(pid(rank), signal.SIGCONT)
    for peer in peers:
        for number in range(backlog):
            x = content(-1, number)
            comm.recv(x, peer)
            assert np.array_equal(x, content(peer, number))
    wait_for_all(sends)
    comm.barrier()
