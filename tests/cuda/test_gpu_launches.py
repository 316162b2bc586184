"""Large calls: few launches that fill the GPU, in bounded memory, while the network is served."""

import numpy as np
import pytest
from gpu_tools import TILE, assert_same_bits, assert_same_state, connect, values_for
from gpus import OUT_OF_MEMORY, StandIn
from harness import run_ranks

import lpcoll

MIB = 2**20
ARRAY_BYTES = 256 * MIB
ALGORITHMS = ["direct", "ring", "hierarchical", "auto"]


def count_large_calls(store, rank, size, gpu, cases):
    """Return for each case the counters' growth and the call's stats, and then the counters."""
    comm = connect(store, rank, size)
    for codec in {codec for codec, _ in cases}:  # the self-tests
        comm.allreduce(gpu.array(values_for(rank, 100)), codec=codec)
    gpu.switches.counts_only = True
    x = gpu.untouched(ARRAY_BYTES // 4, np.float32)
    results = []
    for codec, algorithm in cases:
        before = gpu.counters()
        comm.allreduce(x, codec=codec, algorithm=algorithm)
        results.append((gpu.counters(before), comm.stats()))
    peer = (rank + 1) % size
    for request in [comm.isend(x[:10], peer), comm.irecv(x[10:20])]:
        request.wait()
    comm.allreduce(x[:100], codec=cases[0][0])  # while the messages hold their own pinned memory
    assert gpu.warnings == []
    return results, gpu.counters()


@pytest.mark.parametrize(
    ("hosts", "cases"),
    [
        ("ab", [(c, a) for c in ("int8", "adaptive:bits=8") for a in ALGORITHMS]),
        ("aabb", [("int8", a) for a in ALGORITHMS[:3]] + [("adaptive:bits=8", "auto")]),
    ],
    ids=["2", "2x2"],
)
def test_256_mib_take_few_launches_and_cross_the_bus_compressed(standin, hosts, cases):
    size, on_a_host = len(hosts), hosts.count("a")
    for results, at_end in run_ranks(count_large_calls, size, standin, cases, hosts=list(hosts)):
        assert at_end.pinned_bytes <= 64 * MIB
        assert at_end.device_bytes <= (96 if on_a_host > 1 else 36) * MIB
        assert at_end.on_callers_streams == 0
        for case, (counted, stats) in zip(cases, results, strict=True):
            # A job for each tile at each of the rank's steps, however many sources it adds.
            assert counted.jobs == ARRAY_BYTES // (4 * TILE) * (2 * size - 1) // size, case
            assert counted.launches <= 64, case
            assert counted.small_launches <= 2, case  # as the pipeline drains

            # As shares of the array: what the rank encodes, decodes, and moves exact each way.
            encoded, decoded, exact = 1, 2 * (size - 1) / size, 0
            if stats.algorithm == "hierarchical":
                exact = (on_a_host - 1) / on_a_host
                encoded, decoded = encoded - exact, decoded - exact
            for crossed, coded in [
                (counted.bytes_to_host, encoded),
                (counted.bytes_to_device, decoded),
            ]:
                assert 0.245 < (crossed / ARRAY_BYTES - exact) / coded < 0.275, case


def several_launches(store, rank, size, gpu, hosts, algorithm, tiles):
    """Only the first rank's array is on the GPU."""
    comm = connect(store, rank, size)
    place, read = (gpu.array, gpu.numpy) if rank == 0 else (np.copy, np.copy)
    options = {"codec": "int8", "algorithm": algorithm, "op": "avg"}
    pattern = values_for(0, 3 * TILE + 1)
    inputs = [np.resize(np.roll(pattern, peer), tiles * TILE + 5) for peer in range(size)]
    ours, theirs = lpcoll.ErrorFeedback(), [lpcoll.ErrorFeedback() for _ in range(size)]
    x = comm.allreduce(place(inputs[rank]), feedback=ours, **options)
    assert_same_bits(read(x), lpcoll.simulate(inputs, hosts=hosts, feedback=theirs, **options))
    assert_same_state(ours, theirs[rank])
    assert gpu.warnings == []
    if rank == 0 and isinstance(gpu, StandIn):
        counted = gpu.counters()
        return counted.launches - counted.small_launches
    return None


@pytest.mark.parametrize(
    ("hosts", "algorithm", "tiles", "full_launches"),
    [([0, 0, 0], "direct", 1050, 6), ([0, 0, 1], "hierarchical", 600, 2)],  # the first in 4 ticks
    ids=["direct", "hierarchical"],
)
def test_cpu_ranks_share_the_wider_window_and_the_bits(gpu, hosts, algorithm, tiles, full_launches):
    arguments = (gpu, hosts, algorithm, tiles)
    counted, *_ = run_ranks(several_launches, 3, *arguments, hosts=hosts if any(hosts) else None)
    assert counted == (full_launches if isinstance(gpu, StandIn) else None)


def uploads_ahead(store, rank, size, gpu):
    """A rank that only decodes waits for no launch before it uploads the next tick's frames."""
    comm, values = connect(store, rank, size), values_for(0, 60 * TILE)
    gpu.switches.eager_uploads = True
    x = values.copy() if rank == 0 else gpu.array(0 * values)
    comm.broadcast(x, 0, codec="int8")
    assert_same_bits(x if rank == 0 else gpu.numpy(x), lpcoll.quantize(values, "int8"))


def test_an_upload_waits_for_the_launch_whose_memory_it_takes(standin):
    run_ranks(uploads_ahead, 2, standin)


def kernels_ahead(store, rank, size, gpu):
    """A rank that sends nothing still needs each launch's reports, for its error estimate."""
    comm = connect(store, rank, size)
    values = values_for(rank, 200 * TILE) * np.linspace(1, 9, 200 * TILE, dtype=np.float32)
    comm.reduce(values.copy(), 0, codec="int8")
    expected = comm.stats().relative_error
    gpu.switches.eager_kernels = True
    comm.reduce(gpu.array(values) if rank == 0 else values, 0, codec="int8")
    assert comm.stats().relative_error == pytest.approx(expected, rel=1e-5)


def test_a_launch_waits_for_the_download_whose_memory_it_takes(standin):
    run_ranks(kernels_ahead, 2, standin)


def staged_among_launches(store, rank, size, gpu):
    """Kernels only count, so just the staged arrays get their sums. The last rank has no GPU."""
    comm, codecs = connect(store, rank, size, timeout=30), ["int8", "exact", "exact"] * 10
    place, read = (gpu.array, gpu.numpy) if rank < size - 1 else (np.copy, np.copy)
    comm.allreduce([place(values_for(rank, 9)) for _ in range(2)], codec=codecs[:2])
    gpu.switches.counts_only, gpu.switches.eager = True, rank == 1
    zeros = gpu.untouched if rank < size - 1 else np.zeros
    for algorithm in ["direct", "ring", "tree", "doubling", "hierarchical"]:
        counts = [np.arange(5 if i % 3 else 10 * TILE, dtype=np.int32) for i in range(10)]
        arrays = []
        for each in counts:
            arrays += [zeros(60 * TILE, np.float32), place(each), zeros(77, np.float32)]
        before = gpu.counters()
        comm.allreduce(arrays, codec=codecs, algorithm=algorithm)
        for got, each in zip(arrays[1::3], counts, strict=True):
            assert_same_bits(read(got), size * each, algorithm)
        assert (gpu.counters(before).launches > 0) == (rank < size - 1)


def test_staged_pieces_pass_those_that_wait_for_a_launch(standin):
    run_ranks(staged_among_launches, 3, standin, hosts=list("aab"))


def only_on_the_host(store, rank, size):
    def peak():
        with open("/proc/self/status") as status:
            return next(1024 * int(line.split()[1]) for line in status if "VmHWM" in line)

    comm, x = connect(store, rank, size), np.ones(16 * MIB, np.float32)
    comm.allreduce(x[: 2 * MIB], codec="int8", algorithm="ring")
    before = peak()
    comm.allreduce(x, codec="int8", algorithm="ring")
    return peak() - before


def test_without_a_gpu_the_window_stays_narrow():
    assert max(run_ranks(only_on_the_host, 2)) < 4 * MIB  # the wider one takes 16 more


def stuck_gpu(store, rank, size, gpu):
    """The root's GPU stands still until the other rank has sent far more than a link holds."""
    comm = connect(store, rank, size, transport="shm")
    x = (gpu.untouched if rank == 0 else np.zeros)(400 * TILE, np.float32)
    comm.reduce(x[:100], 0, codec="int8")
    gpu.switches.counts_only = True
    comm.reduce(x, 0, codec="int8")  # allocates
    gpu.switches.wedged = True
    request = comm.ireduce(x, 0, codec="int8")
    if rank == 1:
        request.wait()
        assert comm.stats().bytes_sent > 6 * MIB
    store.barrier("sent", rank, size)
    assert request.test() == (rank == 1)
    gpu.switches.wedged = False
    request.wait()


def test_the_network_is_served_while_the_gpu_stands_still(standin):
    run_ranks(stuck_gpu, 2, standin)


def absent_peer(store, rank, size, gpu):
    comm = connect(store, rank, size, timeout=120)
    comm.allreduce(gpu.array(values_for(rank, 100)), codec="int8")
    gpu.switches.counts_only = True
    comm = connect(store, rank, size, timeout=1 if rank == 0 else 120, generation=1)
    if rank == 0:
        with pytest.raises(lpcoll.TimeoutError, match="rank 1, which has not made this call"):
            comm.allreduce(gpu.untouched(100 * TILE, np.float32), codec="int8", algorithm="direct")
    store.barrier("done", rank, size)


def test_a_launch_that_lacks_a_peers_pieces_blames_the_peer(standin):
    run_ranks(absent_peer, 2, standin)


def no_memory(store, rank, size, gpu):
    comm, inputs = connect(store, rank, size), [values_for(peer, TILE) for peer in range(size)]
    if rank == 0:
        gpu.fail("cuMemAllocAsync", OUT_OF_MEMORY)
    launches = []
    for call in range(3):
        if call == 2:
            gpu.fail(None, 0)
        x, before = gpu.array(inputs[rank]), gpu.counters()
        comm.allreduce(x, codec="int8")
        assert_same_bits(gpu.numpy(x), lpcoll.simulate(inputs, "int8", call=call))
        launches.append(gpu.counters(before).launches)
    return gpu.warnings, launches[1:]


def test_a_call_is_staged_while_the_gpu_has_no_memory_for_it(standin):
    ((warning,), (without, again)), (peers_warnings, _) = run_ranks(no_memory, 2, standin)
    assert "staged" in warning
    assert "out of memory" in warning
    assert (without, peers_warnings) == (0, [])
    assert again > 0
