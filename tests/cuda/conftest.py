import pytest
from gpus import STANDIN_LIBRARY, CuPyGPU, StandIn, TorchGPU


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that has a real GPU as a parameter need not be marked by hand."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("gpu") in (CuPyGPU, TorchGPU) or parameters.get("device") == "cuda":
            item.add_marker(pytest.mark.real_gpu)


@pytest.fixture
def standin():
    """The stand-in GPU. Pass it to the ranks: it works only once it has been unpickled."""
    assert STANDIN_LIBRARY.exists(), "the stand-in needs nvcc and cuda.h; run `make test-cuda`"
    return StandIn()


@pytest.fixture(params=[StandIn, CuPyGPU, TorchGPU], ids=["standin", "cupy", "torch"])
def gpu(request):
    """The stand-in, and each library on a real GPU if there is one."""
    if request.param is StandIn:
        return request.getfixturevalue("standin")
    if reason := request.param.why_not():
        pytest.skip(reason)
    return request.param()
