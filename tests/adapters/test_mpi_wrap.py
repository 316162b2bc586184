from adapter_jobs import EXAMPLES, check_on_ranks, figure, under_mpirun


def test_on_three_ranks():
    check_on_ranks(under_mpirun, 3, "test_wrapped_comm.py")


def test_example():
    output = under_mpirun(2, EXAMPLES / "mpi4py_wrap.py")
    assert 0 < figure("relative error", output) < 0.02
    assert figure("bits per value", output) == 8.25
