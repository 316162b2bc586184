"""The example of training across sites, and a short run under random kills."""

import re
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, Lab, run

pytest.importorskip("torch")
pytestmark = pytest.mark.torch_slow


def test_the_example_on_emulated_hosts_with_one_behind_nat():
    with Lab() as lab:
        first, second, router, later = lab.lan(4)
        inside = lab.host("inside")
        lab.cable("lan", router, ["192.168.0.1/24"], inside, ["192.168.0.2/24"])
        inside.run("ip route add default via 192.168.0.1")
        router.run("echo 1 >/proc/sys/net/ipv4/ip_forward")
        router.nft(
            "add table ip nat",
            "add chain ip nat out { type nat hook postrouting priority 100; }",
            "add rule ip nat out oifname eth0 masquerade",
        )
        sites = {
            first: "--site 0 --at 10.77.0.1:29400 --port 29500 --leave-at 1",
            second: "--site 1 --at 10.77.0.1:29400 --port 29500",
            inside: "--site 2 --at 10.77.0.1:29400",
            later: "--join 10.77.0.2:29500 --port 29500",
        }
        env = {"LPCOLL_KEY": secrets.token_hex(32)}

        def play(host):
            example = ROOT / "examples/across_sites.py"
            return run(*host.command(sys.executable, example, *sites[host].split()), env=env)

        with ThreadPoolExecutor(len(sites)) as pool:
            left, *stayed = runs = list(pool.map(play, sites))
    assert not any(done.returncode for done in runs), [done.stderr for done in runs]
    assert "site 0: left" in left.stdout
    pattern = r"first loss (\S+), last loss (\S+), sum of weights (\S+)"
    ends = [re.search(pattern, done.stdout).groups() for done in stayed]
    assert len({end[1:] for end in ends}) == 1
    assert float(ends[0][1]) < float(ends[0][0]) / 2


def test_members_stay_identical_under_random_kills_and_joins():
    flags = "--rate loopback --rounds 40 --kills 4 --seed 1"
    done = run(sys.executable, ROOT / "bench/averager_churn.py", *flags.split())
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"4 kills, [1-4] of them of rank 0, and [34] joins", done.stdout)
    assert "after 40 of 40 rounds" in done.stdout
