"""The Ray example, on a real Ray.

Ray looks for a cloud's metadata server and reports its use, so it runs only on an emulated host,
which has no route to anywhere. In a PID namespace, its daemons end with the test.
"""

import re
import sys
import tempfile

from harness import ROOT
from launcher import run


def test_the_example(lab):
    [host] = lab.lan(1)
    assert "default" not in host.run("ip route", "ip -6 route")
    with tempfile.TemporaryDirectory(prefix="ray-") as folder:  # short, for its sockets' names
        env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local", "RAY_TMPDIR": folder}
        contained = "unshare", "--pid", "--kill-child", "--mount-proc", sys.executable
        done = run(*host.command(*contained, ROOT / "examples/ray_actors.py"), env=env)
    error = re.search(r"^3 ranks have the same bits, .* error of (\S+)$", done.stdout, re.M)[1]
    assert 0.001 < float(error) < 0.01
