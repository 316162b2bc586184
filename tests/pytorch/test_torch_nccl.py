"""What lpcoll assumes of NCCL's backends and torch.cuda, against the torch that is installed.

None of it needs a GPU. Most needs a CUDA build, as `make test-torch-versions` installs.
"""

import ast
import functools
import inspect
import os
import re
from datetime import timedelta
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import pytest
from harness import ROOT
from torch_ranks import dist, on_ranks, torch

from lpcoll.torch._common import cuda
from lpcoll.torch._hooks import backends, fsdp

pytestmark = pytest.mark.torch_slow
needs_nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason="torch is built without NCCL")

GPU = torch.device("cuda", 0)
TIMEOUT = timedelta(seconds=77)
MODULES = {"torch": torch, "dist": dist}

_never_destroyed = []  # with no driver, a backend's destructor ends the process


def nodes(kind, *folders):
    for folder in folders:
        for path in (ROOT / "lpcoll" / folder).rglob("*.py"):
            yield from (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, kind))


def look_up(node):
    """Return what a name such as `dist.ProcessGroupNCCL.Options` stands for, or else None."""
    name = ast.unparse(node)
    if not re.fullmatch(r"(torch|dist)(\.\w+)+", name):
        return None
    module, *attributes = name.split(".")
    return functools.reduce(getattr, attributes, MODULES[module])


@needs_nccl
def test_every_name_in_the_source_exists_and_takes_its_arguments():
    found = [look_up(node) for node in nodes(ast.Attribute, "torch", "_arrays", "bench")]
    assert dist.ProcessGroupNCCL.Options in found

    bound = []
    for call in nodes(ast.Call, "torch", "_arrays", "bench"):
        keywords = {keyword.arg: None for keyword in call.keywords}
        if None in keywords or any(isinstance(each, ast.Starred) for each in call.args):
            continue
        try:
            signature = inspect.signature(function := look_up(call.func))
        except (TypeError, ValueError):  # it is not torch's, or is written in C++
            continue
        signature.bind(*call.args, **keywords)
        bound.append(function)
    assert {torch.cuda.Stream, torch.cuda.current_stream, torch.cuda.set_device} <= set(bound)


def test_streams_and_events_have_the_methods_that_are_called(monkeypatch):
    main, side = (mock.create_autospec(torch.cuda.Stream, instance=True) for _ in range(2))
    event = main.record_event.return_value = mock.create_autospec(torch.cuda.Event, instance=True)
    main.cuda_stream = 7
    assert hasattr(torch.cuda.Stream, "cuda_stream") or not torch.version.cuda
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: main)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: side)
    monkeypatch.setattr(torch.cuda, "stream", mock.MagicMock())

    stream = cuda.SideStream(GPU)
    with stream.branch():
        side.wait_stream.assert_called_once_with(main)
    stream.merge()
    main.wait_stream.assert_called_once_with(side)
    assert cuda.mark_stream(GPU)() is event.query.return_value
    assert cuda.stream_handle(GPU) == 7


@needs_nccl
def test_nccl_has_the_methods_that_run_here_on_gloo():
    gloo = dist.ProcessGroupGloo
    used = {node.attr for node in nodes(ast.Attribute, "torch/_hooks")}
    used = {name for name in used & set(dir(gloo)) if not name.startswith("__")}
    assert used >= {"abort", "alltoall_base", "_allgather_base", "_reduce_scatter_base", "options"}
    for kind in nccl_classes():
        for name in used:
            ours, theirs = getattr(kind, name), getattr(gloo, name)
            assert parameters_of(ours) == parameters_of(theirs), (kind, name)


def nccl_classes():
    return {getattr(dist, name) for name in dir(dist) if name.startswith("ProcessGroupNCCL")}


def parameters_of(method):
    """Those of each overload, which pybind11 tells only in the docstring."""
    return re.findall(r"\(self: [\w.]+(.*)\) ->", method.__doc__ or "")


def test_a_collective_gives_a_work_unless_its_options_say_otherwise():
    """A blocking one of NCCL's gives None."""
    c10d = dist.distributed_c10d
    for options in (c10d.AllToAllOptions, c10d.AllgatherOptions, c10d.ReduceScatterOptions):
        assert options().asyncOp


def check_subgroup(parent):
    subgroup = backends.new_like(parent, dist.HashStore(), 1, 3)
    _never_destroyed.append(subgroup)
    assert (type(subgroup), subgroup.rank(), subgroup.size()) == (type(parent), 1, 3)
    assert subgroup.options._timeout == TIMEOUT
    assert subgroup.options.is_high_priority_stream


def check_what_cannot_be_made_without_a_gpu():
    """Their names are in the headers, and their constructors' parameters in the docstrings."""
    headers = (Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d").rglob("*.hpp")
    text = "".join(each.read_text() for each in headers if each.name.startswith("ProcessGroupNCCL"))
    names = set(re.findall(r'(?:NCCL_BACKEND_NAME|kBackendName) = "(.*)"', text))
    assert set() < names <= backends.NCCL_NAMES

    for kind in nccl_classes():

        class Parent:
            options, bound_device_id = dist.ProcessGroupNCCL.Options(), torch.device("cuda", 5)
            __init__ = kind.__init__

            def __new__(cls, *arguments):
                return arguments

        store = dist.HashStore()
        arguments = backends.new_like(object.__new__(Parent), store, 1, 3)
        parameters = re.findall(r", (\w+): ", parameters_of(kind.__init__)[0])
        given = dict(zip(parameters, arguments, strict=True))
        assert (given["store"], given["rank"], given["size"]) == (store, 1, 3)
        assert given["options"].is_high_priority_stream
        assert given.get("device_id", Parent.bound_device_id) == Parent.bound_device_id
        assert hasattr(kind, "bound_device_id") or "device_id" not in given


@needs_nccl
@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
@on_ranks(1)
def test_each_of_torchs_nccl_backends_is_known_and_gives_subgroups(debug):
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = debug
    dist.set_debug_level_from_env()
    assert backends.nccl_of(dist.group.WORLD, GPU) is None
    offered = {*dist.Backend.backend_list, *entry_points(group="torch.distributed.backends").names}
    # nccl4py is written in Python over a package of that name, and lpcoll takes it for any other.
    names = sorted(name for name in offered - {"nccl4py"} if "nccl" in name)
    assert {"nccl", "nccl2", "nccl-lazy"} <= set(names) or torch.__version__ < "2.14"
    for name in names:
        try:
            group = dist.new_group(backend=name, timeout=TIMEOUT)
        except (ValueError, RuntimeError) as error:
            if not re.search("only supported with GPUs|at least one CUDA device", str(error)):
                raise
            check_what_cannot_be_made_without_a_gpu()
        else:
            _never_destroyed.append(group)
            check_subgroup(backends.nccl_of(group, GPU))


@pytest.mark.parametrize("name", ["AllGather", "ReduceScatter"])
def test_fsdp2s_collectives_have_its_parameters(name):
    from torch.distributed.fsdp._fully_shard import _fsdp_api

    def parameters(method):
        return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]

    ours, theirs = getattr(fsdp, f"_{name}"), getattr(_fsdp_api, name)
    assert theirs.__abstractmethods__ >= {"__call__"}
    for method in theirs.__abstractmethods__:
        assert parameters(getattr(ours, method)) == parameters(getattr(theirs, method))
