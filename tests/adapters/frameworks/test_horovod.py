import pytest
from adapter_jobs import EXAMPLES, check_on_ranks, figure, under_mpirun


@pytest.mark.parametrize("size", [2, 3])
def test_on_ranks(size):
    check_on_ranks(under_mpirun, size, "test_horovod_adapter.py")


def test_example():
    output = under_mpirun(2, EXAMPLES / "horovod_optimizer.py")
    assert figure("last loss", output) < figure("first loss", output) / 2
    assert figure("bits per value", output) < 9
