import pytest
from adapter_jobs import EXAMPLES, check_on_ranks, figure, under_mpirun

pytest.importorskip("torch")


def test_on_two_ranks():
    check_on_ranks(under_mpirun, 2, "test_averaging.py")


def test_example():
    output = under_mpirun(2, EXAMPLES / "diloco.py")
    assert figure("last loss", output) < figure("first loss", output) / 2
    assert figure("bits per value", output) < 5
