"""The emulated hosts behind the published figures."""

import json
import shutil
import sys

import pytest
from harness import ROOT, run

NETLAB = ROOT / "tools/netlab"

# Host 1 echoes numbered datagrams. Host 2 sends them all at once.
ECHO = """
import json, socket, time

link = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
link.bind(("", 7000))
messages = [bytes([number]) * (14 * number) for number in range(1, 51)]
if socket.gethostname() == "host1":
    while True:
        message, sender = link.recvfrom(2000)
        link.sendto(message, sender)
        if message == messages[-1]:
            break
else:
    link.settimeout(0.3)
    while True:
        link.sendto(b"", ("10.77.0.1", 7000))
        try:
            link.recv(1)
            break
        except TimeoutError:
            pass
    link.settimeout(60)
    start = time.monotonic()
    for message in messages:
        link.sendto(message, ("10.77.0.1", 7000))
    echoes = filter(None, iter(lambda: link.recv(2000), None))
    first, seconds = next(echoes), time.monotonic() - start
    intact = [first, *(next(echoes) for _ in messages[1:])] == messages
    print(json.dumps({"seconds": seconds, "intact": intact}))
"""


@pytest.mark.usefixtures("lab")  # skips where network namespaces cannot be made
@pytest.mark.skipif(not all(map(shutil.which, ["cc", "tc"])), reason="needs cc and tc")
def test_a_link_delays_packets_and_keeps_them_in_order(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    (scratch := tmp_path / "scratch").mkdir()
    script = 'echo $$ >&2; exec "$@"'
    command = [NETLAB, 2, "200mbit:60ms", sys.executable, tmp_path / "echo.py"]
    done = run("sh", "-c", script, "sh", *command, env={"TMPDIR": str(scratch), "CC": "cc -g"})

    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["intact"]
    assert report["seconds"] >= 0.060
    assert f"lab{done.stderr.split()[0]}-" not in run("ip", "netns", "list").stdout
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("hosts", "link", "advice"),
    [
        (0, "1gbit", "from 1 to 253"),
        (2, "fast", "200mbit:100ms"),
        (2, "1gbit:5", "200mbit:100ms"),
        (2, "0mbit", "'none'"),
    ],
)
def test_a_bad_argument_is_explained(hosts, link, advice):
    done = run(NETLAB, hosts, link, "true")
    assert done.returncode == 2
    assert advice in done.stderr


@pytest.mark.usefixtures("lab")  # skips where network namespaces cannot be made
@pytest.mark.skipif(not all(map(shutil.which, ["cc", "tc"])), reason="needs cc and tc")
def test_each_of_a_hosts_links_can_be_a_rail():
    info = "env", "LPCOLL_INTERFACE=eth0,eth1", sys.executable, "-m", "lpcoll.info"
    done = run(NETLAB, 2, "1gbit", *info, env={"RAILS": "2"})
    assert done.returncode == 0, done.stderr
    assert "eth1 10.77.1.2/24, 10 Gbit/s" in done.stdout
    assert "eth0 to eth0, eth1 to eth1" in done.stdout
