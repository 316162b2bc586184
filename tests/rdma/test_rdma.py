"""The whole library over real verbs, on Soft-RoCE."""

import hashlib
import ipaddress
import os
import re
import resource
import signal
import sys
import time

import numpy as np
import pytest
from guest import (
    DEVICE,
    MTU,
    NEW_MOUNTS,
    counter,
    only_in_the_guest,
    run,
    shell,
    unshare,
)
from oracle import ALGORITHMS

import lpcoll

pytestmark = only_in_the_guest

CODECS = [
    "exact",
    "bf16",
    "fp16",
    "int8",
    "int3:rounding=stochastic",
    "e4m3",
    "e5m2:scale=aps",
    "mxfp4",
    "adaptive:bits=4.5",
    "adaptive:tol=1e-3",
]


def digest(array):
    return hashlib.sha256(array).hexdigest()


def checked_sum(comm, count=300_000):
    """Sum whole numbers, whose sum is the same in any order, and return the transports used."""
    ramp = np.arange(count, dtype=np.float32)
    result = comm.allreduce(ramp + comm.rank)
    np.testing.assert_array_equal(result, comm.size * ramp + sum(range(comm.size)))
    return comm.stats().transport


def sum_under_auto(me):
    with me.connect("auto") as comm:
        return checked_sum(comm)


@pytest.mark.parametrize(
    ("hosts", "transports"),
    [("aaa", ["tcp", "ipoib", "shm", "verbs"]), ("aabb", ["tcp", "ipoib", "verbs", "auto"])],
)
def test_every_transport_gives_the_same_bits(hosts, transports):
    cases = [(codec, algorithm, 9_001) for codec in CODECS for algorithm in ALGORITHMS]
    cases += [("exact", algorithm, 300_001) for algorithm in ALGORITHMS]
    cases += [("int8", "auto", 300_001)]

    def body(me):
        gradient = np.random.default_rng(me.rank).standard_normal(300_001, dtype=np.float32)
        digests = {}
        for transport in transports:
            with me.connect(transport) as comm:
                for case in cases:
                    codec, algorithm, count = case
                    result = comm.allreduce(
                        gradient[:count].copy(), codec=codec, algorithm=algorithm
                    )
                    assert transport in ("auto", comm.stats().transport)
                    digests.setdefault(case, set()).add(digest(result))
        return digests

    first, *others = run(body, hosts)
    assert all(other == first for other in others)
    assert [case for case, digests in first.items() if len(digests) > 1] == []
    assert len(set().union(*first.values())) >= len(CODECS)


@pytest.mark.parametrize("transport", ["verbs", "ipoib"])
def test_the_device_counts_the_payload_of_verbs_alone(transport):
    count = 1 << 20

    def body(me):
        with me.connect(transport) as comm:
            assert checked_sum(comm, count) == transport
            return comm.stats().bytes_sent

    before = counter("rcvd_pkts")
    sent = sum(run(body, "abcd"))
    packets = counter("rcvd_pkts") - before
    assert sent >= 2 * (4 - 1) * 4 * count  # no all-reduce on four ranks moves less
    if transport == "verbs":
        assert sent / MTU <= packets <= 2 * sent / MTU
    else:
        assert packets == 0


def test_auto_shares_memory_within_a_host_and_uses_verbs_between_hosts():
    def body(me):
        with me.connect("auto", algorithm="direct") as comm:
            return checked_sum(comm)

    assert run(body, "aab") == ["shm+verbs", "shm+verbs", "verbs"]


def hide_libibverbs():
    unshare(NEW_MOUNTS)
    library = re.search(r"libibverbs\.so\.1 .*=> (\S+)", shell("/sbin/ldconfig -p"))[1]
    shell(f"mount --bind /dev/null {library}")


def test_ranks_agree_when_one_lacks_libibverbs():
    def body(me):
        if me.rank == 2:
            hide_libibverbs()
        with pytest.raises(lpcoll.Error, match=r"cannot load libibverbs.*install rdma-core"):
            me.connect("verbs")
        with me.connect("auto", algorithm="direct") as comm:
            return checked_sum(comm)

    assert run(body, "abc") == ["verbs+ipoib", "verbs+ipoib", "ipoib"]


def test_auto_falls_back_only_for_cards_that_cannot_reach_each_other(card_on_another_fabric):
    def body(me):
        os.environ["LPCOLL_VERBS_DEVICE"] = card_on_another_fabric if me.rank == 1 else DEVICE
        with me.connect("auto", algorithm="direct") as comm:
            return checked_sum(comm)

    assert run(body, "abc") == ["verbs+ipoib", "ipoib", "verbs+ipoib"]


def test_overrides_reach_the_card():
    def body(me):
        os.environ.update(
            LPCOLL_VERBS_DEVICE=DEVICE,
            LPCOLL_VERBS_PORT="1",
            LPCOLL_VERBS_GID_INDEX="1",
            LPCOLL_VERBS_SERVICE_LEVEL="3",
            LPCOLL_VERBS_TRAFFIC_CLASS="106",
        )
        return sum_under_auto(me)

    assert run(body, "ab") == ["verbs", "verbs"]


def test_an_impossible_override_is_an_error_even_under_auto():
    def body(me):
        os.environ["LPCOLL_VERBS_GID_INDEX"] = "77"
        with pytest.raises((ValueError, lpcoll.Error), match="GID_INDEX=77") as caught:
            me.connect("auto")
        return caught.type

    assert ValueError in run(body, "ab")


def test_a_low_limit_on_locked_memory_is_explained_and_auto_goes_on():
    def body(me):
        me.connect("tcp").close()  # imports what the user below may not be allowed to read
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        os.seteuid(60001)  # root is exempt from the limit
        with pytest.raises(lpcoll.Error, match=r"is 64 KiB.* needs \d+ KiB.*ulimit -l unlimited"):
            me.connect("verbs")
        with me.connect("auto") as comm:
            os.seteuid(0)
            return checked_sum(comm)

    assert run(body, "ab") == ["ipoib", "ipoib"]


@pytest.mark.parametrize("moment", ["between calls", "in mid-transfer"])
def test_a_killed_peer_raises_peer_error(moment):
    def body(me):
        comm = me.connect("verbs")
        checked_sum(comm)
        values = np.ones(4 << 20, np.float32)
        me.barrier()
        if me.rank == 2:
            if moment == "in mid-transfer":
                request = comm.iallreduce(values)
                while values[:: 1 << 14].max() == 1:
                    time.sleep(0.001)
                assert not request.test()
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(lpcoll.PeerError) as caught:
            comm.allreduce(values)
        comm.close()
        return caught.value.rank

    assert run(body, "abcd") == [2, 2, None, 2]


def test_forked_workers_leave_the_connections_alone():
    def body(me):
        with me.connect("verbs") as comm:
            for _ in range(3):
                values = np.ones(1 << 19, np.float32)
                request = comm.iallreduce(values)
                worker = os.fork()
                if worker == 0:
                    comm.close()
                    os._exit(0)
                request.wait()
                assert (values == comm.size).all()
                assert os.waitpid(worker, 0)[1] == 0
            return checked_sum(comm)

    assert run(body, "ab") == ["verbs", "verbs"]


def ask_pyverbs(_):
    sys.path.append("/usr/lib/python3/dist-packages")  # Debian's; PyPI's does not fit its rdma-core
    from pyverbs import device, enums

    with device.Context(name=DEVICE) as context:
        port = context.query_port(1)
        return {
            "devices": [item.name.decode() for item in device.get_device_list()],
            "active": port.state == enums.IBV_PORT_ACTIVE,
            "link": device.translate_link_layer(port.link_layer),
            "mtu": int(device.translate_mtu(port.active_mtu).split()[0]),
            "lid": port.lid,
            "gids": {
                entry.gid_index: (
                    ipaddress.ip_address(context.query_gid(1, entry.gid_index).gid),
                    entry.gid_type == enums.IBV_GID_TYPE_ROCE_V2,
                )
                for entry in context.query_gid_table(16)
            },
        }


def test_info_agrees_with_pyverbs():
    info = shell(f"{sys.executable} -m lpcoll.info")
    ports = re.findall(r"(\w+) port 1: ([\w ]+), (\w+), .* MTU (\d+), LID (\d+)", info)
    gids = re.findall(r"GID (\d+): (\S+), (.+)", info)
    _, state, link, mtu, lid = ports[0]
    reported = {
        "devices": [port[0] for port in ports],
        "active": state == "active",
        "link": link,
        "mtu": int(mtu),
        "lid": int(lid),
        "gids": {int(i): (ipaddress.ip_address(gid), kind == "RoCE v2") for i, gid, kind in gids},
    }
    assert [reported] == run(ask_pyverbs, "a")
    chosen = int(re.search(rf"rail 0: {DEVICE} port 1, GID index (\d+)", info)[1])
    assert reported["gids"][chosen] == (ipaddress.ip_address("::ffff:192.0.2.1"), True)
