"""`python -m lpcoll.info`."""

import re
import sys

from harness import IMPORTABLE, mpirun, run

import lpcoll

INFO = (sys.executable, "-m", "lpcoll.info")


def test_alone_it_describes_the_build_and_the_host():
    done = run(*INFO, env={"LPCOLL_VECTOR": "scalar"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"lpcoll {lpcoll.__version__}\n")
    for expected in ("vector path: scalar", "verbs", "lo 127.0.0.1/8", "ulimit -l", "under mpirun"):
        assert expected in done.stdout


def test_a_bad_setting_is_reported_beside_the_host():
    done = run(*INFO, env={"LPCOLL_INTERFACE": "nosuch0"})
    assert done.returncode == 1
    assert "LPCOLL_INTERFACE=nosuch0" in done.stdout
    assert "nosuch0" in done.stderr
    assert "Traceback" not in done.stderr


def test_on_one_host_there_is_nothing_to_measure():
    alone, launched = run(*INFO, "--measure"), mpirun(2, *INFO, "--measure")
    assert (alone.returncode, alone.stdout) == (1, "")
    assert re.fullmatch(r"There is no link .* the only rank.* srun or torchrun\.\n", alone.stderr)
    assert launched.returncode != 0
    assert launched.stderr.count("There is no link to measure: all 2 ranks are on") == 1


def test_on_several_hosts_it_gives_each_path_and_why(lab):
    first, second = lab.lan(2)
    # MPI stays on this machine's network; only lpcoll's sockets are made on the hosts.
    program = (
        "import runpy, harness; from mpi4py import MPI\n"
        f"harness.Host('', {[first.pid, first.pid, second.pid]}[MPI.COMM_WORLD.rank]).enter()\n"
        "runpy.run_module('lpcoll.info', run_name='__main__')"
    )
    done = mpirun(3, sys.executable, "-c", program, env=IMPORTABLE)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^Host (.*)", done.stdout, re.MULTILINE) == ["host1", "host2"]
    assert "eth0 10.77.0.2/24" in done.stdout
    paths = done.stdout.split("Paths among 3 ranks\n")[1]
    assert re.findall(r"^  (\S.*)", paths, re.MULTILINE) == [
        "host1 - host1: shm",
        "host1 - host2: tcp",
    ]
    assert re.findall(r"^    not (\w+)", paths, re.MULTILINE) == ["shm", "verbs", "ipoib"]
