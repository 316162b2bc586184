"""Writes the samples in tests/data/states, whose README.md has the commands."""

import pickle
import sys
import tempfile
from pathlib import Path

import stored_states as runs
import torch
import torch.distributed as dist
from stored_states import STATES

import lpcoll


def one_process():
    import accelerate

    import lpcoll.accelerate
    import lpcoll.horovod
    import lpcoll.lightning

    torch.save(runs.sample_of(runs.emulated_ranks_job, 0), STATES / "emulated-ranks-v1-rank0.pt")

    feedback = lpcoll.ErrorFeedback()
    lpcoll.simulate([runs.gradient(runs.SMALL, 0).numpy()], "int4", feedback=[feedback])
    (STATES / "error-feedback-v1.pickle").write_bytes(
        pickle.dumps((feedback.state_dict(), feedback))
    )

    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(2, 2))
    compression = lpcoll.accelerate.compress(accelerator, model, **runs.HOOK_OPTIONS)
    rounding = lpcoll.torch.Quantizer("int8")(model.weight).grad_fn._forward_cls
    objects = runs.whole_objects() | {"compression": compression, "rounding": rounding}
    torch.save(objects, STATES / "whole-objects.pt")
    torch.save(lpcoll.lightning.Compress(**runs.HOOK_OPTIONS), STATES / "whole-callback.pt")
    functions = [lpcoll.horovod.DistributedOptimizer, lpcoll.horovod.allreduce]
    torch.save(functions, STATES / "horovod-functions.pt")

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.save(runs.whole_ddp_model(), STATES / "whole-ddp-model.pt")


def under_mpirun():
    import horovod.torch as hvd

    hvd.init()
    for name, job in (("averager", runs.averager_job), ("horovod", runs.horovod_job)):
        torch.save(runs.sample_of(job, hvd.rank()), STATES / f"{name}-v1-rank{hvd.rank()}.pt")


def under_torchrun():
    import trainer_runs

    dist.init_process_group("gloo")
    for name in ("accelerate", "trainer", "lightning"):
        with tempfile.TemporaryDirectory() as mine:
            directory = [Path(mine)]
            dist.broadcast_object_list(directory)
            model, _, checkpoint = getattr(trainer_runs, f"with_{name}")(
                trainer_runs.FixedGradients(), directory[0], runs.HOOK_OPTIONS
            )
            dist.barrier()
            if dist.get_rank() == 0:
                states = trainer_runs.read_lpcolls_part(checkpoint)
                sample = {"states": states, "weights": runs.digest(model.parameters())}
                torch.save(sample, STATES / f"{name}-v1.pt")


if __name__ == "__main__":
    print("Writing with", lpcoll.__file__)
    {f.__name__: f for f in (one_process, under_mpirun, under_torchrun)}[sys.argv[1]]()
