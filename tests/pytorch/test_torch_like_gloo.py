"""All of torch.distributed, ProcessGroup and Work, on the lpcoll backend beside Gloo."""

import inspect
import warnings
from collections import defaultdict

import pytest
from gloo_cases import ALIKE, MINUTE, REFUSED, SIZE, Context, NotInThisTorch
from torch_ranks import dist, from_all_ranks, on_ranks, torch

TORCH_OF_CI = "2.13."  # other releases lack some names, and have others
NOT_COMPARED = {
    "dist": {
        "torch reserves it for Gloo, as a test below shows": "monitored_barrier",
        "it is another backend": """
            ProcessGroupGloo ProcessGroupNCCL ProcessGroupMPI ProcessGroupUCC""",
        "it waits for a person, between calls of barrier": "breakpoint",
        "it is DDP's, which PyTorch's suite tests": "Reducer Logger GradBucket BuiltinCommHookType",
        "its members are compared": "ProcessGroup Work",
        "it only holds arguments": """
            AllToAllOptions AllreduceCoalescedOptions AllreduceOptions BarrierOptions
            BroadcastOptions GatherOptions ReduceOptions ReduceScatterOptions ScatterOptions
            ReduceOp reduce_op Backend BackendConfig GroupName RankType remote_device""",
        "it involves no backend": """
            Store FileStore HashStore PrefixStore TCPStore rendezvous register_rendezvous_handler
            DistError DistBackendError DistNetworkError DistStoreError QueueEmptyError
            DebugLevel get_debug_level set_debug_level set_debug_level_from_env
            is_available is_gloo_available is_mpi_available is_nccl_available is_ucc_available
            is_xccl_available is_torchelastic_launched get_node_local_rank
            get_default_backend_for_device supports_complex timedelta""",
    },
    "ProcessGroup": {
        "it attaches a backend in C++": "_register_backend _set_default_backend",
        "it is a constant": "BackendType UNDEFINED GLOO NCCL XCCL UCC MPI CUSTOM",
    },
    "Work": {
        "it needs a GPU": "block_current_stream",
        "only later releases of Gloo have it; see test_torch_backend.py": "get_future_result",
        "it is a private label, which only C++ can set": "_get_op_type",
    },
}


def plain(value):
    """Return something that `==` compares."""
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if not torch.is_tensor(value):
        return value
    return value.dtype, value.shape, value.layout, value.detach().to_dense().tolist()


def outcomes(backend, folder, used):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    store = dist.FileStore(str(folder / backend), SIZE)
    dist.init_process_group(backend, None, 2 * MINUTE, SIZE, rank, store)
    found = {}
    for name, case in (ALIKE | REFUSED).items():
        try:
            found[name] = plain(case(Context(used, folder)))
        except NotInThisTorch:
            assert not torch.__version__.startswith(TORCH_OF_CI), name
        except (RuntimeError, TypeError, ValueError) as error:
            if name in ALIKE:
                raise AssertionError(f"{name} failed on {backend}") from error
            found[name] = "refused"
    return found


def names_of_torch():
    public = (name for name in dir(dist) if not name.startswith("_"))
    members = {
        kind.__name__: {name for name in vars(kind) if not name.startswith(("__", "_pybind11"))}
        for kind in (dist.ProcessGroup, dist.Work)
    }
    calls = {n for n in public if callable(vars(dist)[n]) and not inspect.ismodule(vars(dist)[n])}
    return members | {"dist": calls}


@on_ranks(SIZE)
def test_every_name_is_compared_or_excused_and_gives_what_gloo_gives(tmp_path):
    for category in (FutureWarning, UserWarning):  # of names that are deprecated
        warnings.simplefilter("ignore", category)
    used = defaultdict(set)
    expected = outcomes("gloo", tmp_path, defaultdict(set))
    actual = outcomes("lpcoll", tmp_path, used)
    for name, outcome in expected.items():
        assert actual[name] == outcome, name
        assert (outcome == "refused") == (name in REFUSED), name

    if torch.__version__.startswith(TORCH_OF_CI):
        for kind, names in names_of_torch().items():
            excused = {name for text in NOT_COMPARED[kind].values() for name in text.split()}
            unseen = names.difference(excused, *from_all_ranks(used[kind]))
            assert not unseen, f"compare these of {kind} with Gloo: {unseen}"


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="torch reserves nothing any more")
@on_ranks(1, backend="lpcoll")
def test_what_torch_reserves_for_gloo_says_so():
    with pytest.raises(ValueError, match="only implemented for GLOO"):
        dist.monitored_barrier()
