"""`python -m lpcoll.info --measure` on emulated hosts, against the rates that tc was given."""

import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, run

from lpcoll.bench._model import Link

MEASURE = sys.executable, "-m", "lpcoll.info", "--measure"
RATE, SLOW = 400e6, 80e6

pytestmark = pytest.mark.skipif(not all(map(shutil.which, ["cc", "tc"])), reason="needs cc and tc")


def shape(host, interface, rate):
    host.run(f"tc qdisc replace dev {interface} root tbf rate {rate:.0f} burst 32kb limit 4mb")


def shaped_lan(lab, count):
    hosts = lab.lan(count)
    for number, host in enumerate(hosts, 1):
        shape(host, "eth0", RATE)
        shape(lab.switch, f"port{number}", RATE)
    return hosts


def measure(hosts):
    """Start a rank for each entry, by torch's variables. Return the findings and the link."""

    def rank(number):
        env = {"RANK": str(number), "WORLD_SIZE": str(len(hosts))}
        env |= {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "LPCOLL_INTERFACE": "eth0"}
        return run(*hosts[number].command(*MEASURE), env=env)

    with ThreadPoolExecutor(len(hosts)) as pool:
        first, *others = pool.map(rank, range(len(hosts)))
    assert [(each.returncode, each.stderr) for each in (first, *others)] == [(0, "")] * len(hosts)
    assert not any(each.stdout for each in others)
    return read(first.stdout)


def read(output):
    found = re.findall(r"^  the (.*) ([\d.]+) Mbit/s$", output, re.MULTILINE)
    assert len(found) == output.count("\n  the ")
    assert ("None is slower" in output) == (not found)
    declared = Link.parse(re.search(r"LPCOLL_LINK=(\S+)", output)[1])
    return {words: 1e6 * float(rate) for words, rate in found}, declared


def about(rate):
    return pytest.approx(rate, rel=0.25)


def test_equal_links_get_their_rate_whatever_the_ranks_of_a_host(lab):
    a, b, c = shaped_lan(lab, 3)
    findings, link = measure([a, b, c, a, b, c, c])
    assert (findings, link.bits_per_second) == ({}, about(RATE))
    assert link.round_trip < 0.005


def test_a_link_is_told_from_a_path_and_each_direction_from_the_other(lab):
    hosts = shaped_lan(lab, 4)
    shape(lab.switch, "port3", SLOW)
    # Packets from host1 to host4 leave by a cable of their own.
    lab.cable("detour", hosts[0], ["10.78.0.1/24"], hosts[3], ["10.78.0.4/24"])
    hosts[0].run("ip route add 10.77.0.4 via 10.78.0.4 src 10.77.0.1")
    shape(hosts[0], "detour", 2 * SLOW)
    findings, link = measure(hosts)
    assert findings == {
        "link of host3 receives at": about(SLOW),
        "path from host1 to host4 carries": about(2 * SLOW),
    }
    assert link.bits_per_second == about(SLOW)


@pytest.mark.usefixtures("lab")  # skips where network namespaces cannot be made
def test_a_long_link_gets_its_rate_and_round_trip_under_mpirun():
    done = run(ROOT / "tools/netlab", 2, "100mbit:20ms", *MEASURE, env={"BURST": "32kb"})
    assert done.returncode == 0, done.stderr
    assert read(done.stdout) == ({}, (about(100e6), about(0.02)))
