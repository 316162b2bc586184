"""A plain mpi4py program, on requests, communicators and threads. It prints what sums.c does."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
COUNT = 10_000
Request = MPI.Request


def values(rank=RANK, salt=0):
    return np.random.default_rng([rank, salt]).integers(-1000, 1001, COUNT).astype(np.float32)


def report(name, result, ranks=range(SIZE), salt=0):
    exact = sum(values(rank, salt) for rank in ranks)
    errors = WORLD.gather(np.abs(result - exact).max() / (1000 * len(ranks)))
    if RANK == 0:
        print(f"{name}: {np.max(errors)}", flush=True)


def members(comm):
    return comm.group.Translate_ranks(None, WORLD.group)


def until(condition):
    while not condition():
        time.sleep(1e-4)


def then_wait(ask):
    def complete(requests):
        until(lambda: ask(requests))
        assert all(requests)
        Request.Waitall(requests)

    return complete


COMPLETIONS = {
    "Wait": lambda requests: [request.Wait() for request in requests],
    "Test": lambda requests: [until(request.Test) for request in requests],
    "Waitall": lambda requests: Request.Waitall(requests, [MPI.Status() for _ in requests]),
    "Testall": lambda requests: until(lambda: Request.Testall(requests)),
    "Waitany": lambda requests: [Request.Waitany(requests) for _ in requests],
    "Testany": lambda requests: until(lambda: Request.Testany(requests) == (MPI.UNDEFINED, True)),
    "Waitsome": lambda requests: until(lambda: Request.Waitsome(requests) is None),
    "Testsome": lambda requests: until(lambda: Request.Testsome(requests) is None),
    "Get_status": then_wait(lambda requests: all(each.Get_status() for each in requests)),
}
if MPI.Get_version() >= (4, 1):
    COMPLETIONS |= {
        "Get_status_all": then_wait(Request.Get_status_all),
        "Get_status_any": then_wait(lambda requests: Request.Get_status_any(requests[1:2])[1]),
        "Get_status_some": then_wait(lambda requests: Request.Get_status_some(requests[1:2])),
    }


def every_completion_among_other_requests():
    for name, complete in COMPLETIONS.items():
        first, source, second, token = values(), values(salt=1), values(), np.empty(1, int)
        requests = [
            WORLD.Irecv(token, (RANK - 1) % SIZE),
            WORLD.Iallreduce(MPI.IN_PLACE, first),
            WORLD.Iallreduce(source, second),
            WORLD.Isend(np.array([RANK]), (RANK + 1) % SIZE),
        ]
        complete(requests)
        assert not any(requests)
        assert token == (RANK - 1) % SIZE
        report(f"taken first of {name}", first)
        report(f"taken second of {name}", second, salt=1)


def a_message_completes_before_a_sum():
    for name, wait in {"Waitany": Request.Waitany, "Waitsome": Request.Waitsome}.items():
        x, token = values(), np.zeros(1)
        if RANK == 0:
            requests = [WORLD.Iallreduce(MPI.IN_PLACE, x), WORLD.Irecv(token, 1)]
            assert wait(requests) in (1, [1])
            assert not requests[0].Test()
        elif RANK == 1:
            WORLD.Send(token, 0)
        WORLD.Barrier()
        (requests[0] if RANK == 0 else WORLD.Iallreduce(MPI.IN_PLACE, x)).Wait()
        report(f"taken after a message in {name}", x)


def idup():
    comm, request = WORLD.Idup()
    request.Wait()
    return comm


def cart_sub():
    grid = WORLD.Create_cart([SIZE, 1])
    row = grid.Sub([True, False])
    grid.Free()
    return row


NEXT = (RANK + 1) % SIZE
CONSTRUCTORS = {
    "Dup": WORLD.Dup,
    "Idup": idup,
    "Split": lambda: WORLD.Split(0, -RANK),
    "Split_type": lambda: WORLD.Split_type(MPI.COMM_TYPE_SHARED),
    "Create": lambda: WORLD.Create(WORLD.group),
    "Cart_sub": cart_sub,
    "Graph": lambda: WORLD.Create_graph(range(1, SIZE + 1), [*range(1, SIZE), 0]),
    "Dist_graph": lambda: WORLD.Create_dist_graph([RANK], [1], [NEXT]),
    "Adjacent": lambda: WORLD.Create_dist_graph_adjacent([(RANK - 1) % SIZE], [NEXT]),
}


def the_first_call_does_not_block():
    """Rank 0 starts before the others may, and then sits in MPI until they have finished."""
    for name, construct in CONSTRUCTORS.items():
        comm, x = construct(), values()
        if RANK != 0:
            WORLD.Barrier()
        request = comm.Iallreduce(MPI.IN_PLACE, x)
        if RANK == 0:
            WORLD.Barrier()
        else:
            request.Wait()
        WORLD.Barrier()
        request.Wait()
        comm.Free()
        report(f"taken first on {name}", x)


def first_calls_in_different_orders():
    comms, arrays = [WORLD.Dup(), WORLD.Dup()], [values(), values(salt=1)]
    order = [0, 1] if RANK else [1, 0]
    Request.Waitall([comms[i].Iallreduce(MPI.IN_PLACE, arrays[i]) for i in order])
    for salt, comm in enumerate(comms):
        report(f"taken on duplicate {salt}", arrays[salt], salt=salt)
        comm.Free()


def a_group_needs_a_blocking_sum_first():
    if RANK < 2:  # which must not change what later communicators are called
        WORLD.Create_group(WORLD.group.Incl([0, 1])).Free()
    comm = WORLD.Create_group(WORLD.group)
    comm.Iallreduce(MPI.IN_PLACE, x := values()).Wait()
    report("passed nonblocking on Create_group", x)
    comm.Allreduce(MPI.IN_PLACE, x := values())
    report("taken blocking on Create_group", x)
    comm.Iallreduce(MPI.IN_PLACE, x := values()).Wait()
    report("taken nonblocking after that", x)
    comm.Free()


def parts_and_intercommunicators():
    part = WORLD.Split(RANK == 0)  # rank 0 is alone
    part.Allreduce(MPI.IN_PLACE, x := values())
    report("taken on a part", x, members(part))
    inter = part.Create_intercomm(0, WORLD, 1 if RANK == 0 else 0)
    inter.Allreduce(values(), x)
    report("passed intercommunicator", x, range(1, SIZE) if RANK == 0 else [0])
    MPI.COMM_SELF.Allreduce(values(), x)
    report("passed alone", x, [RANK])
    inter.Free()  # and `part` is left for MPI_Finalize


def messages_move_during_a_sum():
    # A large message with gaps cannot be fetched by its receiver alone.
    every_other = MPI.DOUBLE.Create_vector(1 << 18, 1, 2).Commit()
    sums = {
        "Allreduce": lambda x: WORLD.Allreduce(MPI.IN_PLACE, x),
        "Wait": lambda x: WORLD.Iallreduce(MPI.IN_PLACE, x).Wait(),
    }
    for name, reduce in sums.items():
        message, request = np.zeros(1 << 19), MPI.REQUEST_NULL
        if RANK == 0:
            request = WORLD.Isend([message, 1, every_other], 1)
        elif RANK == 1:
            WORLD.Recv([message, 1, every_other], 0)
        reduce(x := values())
        request.Wait()
        report(f"taken {name} with a message pending", x)


def a_file_is_written_during_a_sum():
    with tempfile.TemporaryDirectory() as folder:
        file = MPI.File.Open(WORLD, WORLD.bcast(f"{folder}/file"), MPI.MODE_CREATE | MPI.MODE_RDWR)
        file.Set_view(4 * RANK, MPI.FLOAT, MPI.FLOAT.Create_vector(COUNT, 1, SIZE).Commit())
        writing = file.Iwrite_all(written := values())
        if RANK != 0:
            writing.Wait()
        Request.Waitall([writing, WORLD.Iallreduce(written, x := np.empty_like(written))])
        file.Close()
        report("taken with a file's request", x)
        WORLD.Barrier()


def a_callback_sums_on_a_communicator_that_is_being_freed():
    key = MPI.Comm.Create_keyval(delete_fn=lambda comm, *_: comm.Allreduce(values(), x))
    for name in "Free", "Disconnect":
        comm, x = WORLD.Create_group(WORLD.group), values()
        comm.Set_attr(key, 1)
        getattr(comm, name)()
        report(f"passed within {name}", x)


def threads_with_a_communicator_each():
    def work(salt):
        for _ in range(5):
            comms[salt].Iallreduce(MPI.IN_PLACE, x := values(salt=salt)).Wait()
            comms[salt].Allreduce(values(salt=salt), y := np.empty_like(x))
            np.testing.assert_array_equal(x, y)
        return x

    comms = [WORLD.Dup() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        for salt, x in enumerate(list(pool.map(work, range(3)))):
            report(f"taken in thread {salt}", x, salt=salt)


if __name__ == "__main__":
    WORLD.Allreduce(MPI.IN_PLACE, probe := values())
    report("taken Allreduce", probe)
    every_completion_among_other_requests()
    a_message_completes_before_a_sum()
    a_group_needs_a_blocking_sum_first()
    the_first_call_does_not_block()
    first_calls_in_different_orders()
    parts_and_intercommunicators()
    messages_move_during_a_sum()
    a_file_is_written_during_a_sum()
    a_callback_sums_on_a_communicator_that_is_being_freed()
    threads_with_a_communicator_each()
