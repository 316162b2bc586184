"""`torch.compile` on the "lpcoll" backend."""

import pytest
from torch_models import loss, mlp, reference_gradients
from torch_ranks import dist, on_ranks, torch

import lpcoll

pytestmark = pytest.mark.torch_slow
DDP = torch.nn.parallel.DistributedDataParallel


def note_compiled_files():
    """Return the set of the files of all functions that Dynamo starts on, or inlines."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    files, run = set(), InstructionTranslatorBase.run

    def noting(translator):
        files.add(translator.f_code.co_filename)
        return run(translator)

    InstructionTranslatorBase.run = noting
    return files


def of_lpcoll(files):
    assert __file__ in files or any("torch_models" in file for file in files)
    return [file for file in files if file.startswith(lpcoll.__path__[0] + "/")]


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@on_ranks(2, backend="lpcoll")
def test_ddp_compiled_outside_or_inside(compiler):
    files = note_compiled_files()
    for model in (
        torch.compile(DDP(mlp()), backend=compiler),
        torch.compile(DDP(mlp(), find_unused_parameters=True), backend=compiler),
        DDP(torch.compile(mlp(), backend=compiler)),
    ):
        for step in range(3):
            model.zero_grad()
            loss(model, step).backward()
            expected = [*reference_gradients(mlp(), step).values()]
            torch.testing.assert_close([p.grad for p in model.parameters()], expected)
    assert not of_lpcoll(files)


@on_ranks(2, backend="lpcoll")
def test_calls_that_break_the_graph():
    files, rank = note_compiled_files(), dist.get_rank()

    @torch.compile(backend="aot_eager")
    def step(x):
        x, received = x + rank, torch.zeros(3)
        work = dist.all_reduce(x, async_op=True)
        work.wait()
        total = dist.all_reduce(2 * x, async_op=True).get_future().wait()[0]
        dist.broadcast(x, 1)
        sending = dist.isend(x + rank, 1 - rank)
        dist.recv(received)
        sending.wait()
        dist.barrier(dist.new_group())
        return total + received

    for _ in range(2):
        assert step(torch.ones(3)).tolist() == [12 + 3 + 1 - rank] * 3
    assert not of_lpcoll(files)


@on_ranks(2, backend="lpcoll")
def test_a_tensor_parallel_model_and_a_given_group_compile_to_one_graph():
    from torch.distributed.tensor import parallel

    override = {0: ("lpcoll", {"codec": "int8"})}  # which leaves tensors this small exact
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,), backend_override=override)
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    x, group = torch.randn(4, 8), dist.new_group()
    expected = 2 * model(x)
    parallel.parallelize_module(model, mesh, plan)

    def summed(x):
        y = model(x)
        dist.all_reduce(y, group=group)
        return y

    with torch.no_grad():
        torch.testing.assert_close(summed(x) + 0, expected)
        compiled = torch.compile(summed, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(x) + 0, expected)
