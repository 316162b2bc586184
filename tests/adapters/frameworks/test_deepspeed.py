import re
import socket
import sys
from pathlib import Path

from adapter_jobs import DEADLINE, EXAMPLES, check_on_ranks, figure, output_of, under_torchrun
from harness import ROOT, run

# Or DeepSpeed would first compile an all-reduce over shared memory, which only its inference uses.
WITHOUT_COMPILING = "import deepspeed; deepspeed.ops.__compatible_ops__ = {}\n"


def test_on_four_ranks():
    check_on_ranks(under_torchrun, 4, "test_deepspeed_adapter.py")


def test_the_example_under_the_deepspeed_launcher(tmp_path):
    script, hostfile = tmp_path / "example.py", tmp_path / "hostfile"
    script.write_text(WITHOUT_COMPILING + (EXAMPLES / "deepspeed_zero.py").read_text())
    hostfile.write_text("localhost slots=2\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--hostfile={hostfile}", "--no_ssh_check", "--master_addr=127.0.0.1"
    launcher = Path(sys.executable).with_name("deepspeed")
    output = output_of(run(launcher, *options, f"--master_port={port}", script, timeout=DEADLINE))
    assert figure("bytes saved", output) > 20e6  # of 32 MB
    assert figure("step 60: loss", output) < 0.1 * figure("step 0: loss", output)


def test_the_guides_program(tmp_path):
    guide, script = (ROOT / "docs/guides/deepspeed.md").read_text(), tmp_path / "zero.py"
    script.write_text(WITHOUT_COMPILING + re.findall(r"```python(.*?)```", guide, re.DOTALL)[0])
    assert figure("bytes saved", under_torchrun(2, script)) > 1.8e6  # of 2.6 MB
