/* Exact values go from array to array in few reads, and a link has no frame that it can spare. */
#include <stdbool.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "schedule/schedule.h"
#include "thread_job.h"
#include "transport/iovec.h"

enum { SLICE = LP_MOST_AHEAD_BYTES + 1000003 };

static _Thread_local size_t reads, bytes_read_in_place;
static _Thread_local const char *output;

/* In place of the C library's. */
ssize_t process_vm_readv(pid_t pid, const struct iovec *lvec, unsigned long liovcnt,
                         const struct iovec *rvec, unsigned long riovcnt, unsigned long flags)
{
    reads++;
    for (size_t i = 0; i < liovcnt; i++) {
        if ((uintptr_t)lvec[i].iov_base - (uintptr_t)output < 2 * (size_t)SLICE)
            bytes_read_in_place += lvec[i].iov_len;
    }
    return syscall(SYS_process_vm_readv, pid, lvec, liovcnt, rvec, riovcnt, flags);
}

static void expect_two_reads(const char *what, bool receives)
{
    size_t slices = receives ? 1 : 0;
    CHECK(reads == 2 * slices && bytes_read_in_place == slices * SLICE,
          "%s: %zu reads put %zu bytes in place", what, reads, bytes_read_in_place);
    reads = bytes_read_in_place = 0;
}

static void move_slices(struct job *job, lpcoll_comm *comm)
{
    (void)job;
    int rank = lpcoll_comm_rank(comm);
    char *x = calloc(2, SLICE);
    char *y = calloc(2, SLICE);
    CHECK(x && y, "out of memory");
    output = y;
    for (size_t i = 0; i < 2 * (size_t)SLICE; i += 1009)
        x[i] = (char)(i % 251 + 1);
    lpcoll_array array = {x, y, SLICE, LPCOLL_UINT8, NULL, NULL};
    CHECK_OK(lpcoll_allgather(comm, &array, NULL));
    expect_two_reads("allgather", true);
    CHECK(memcmp(y, x, SLICE) == 0 && memcmp(y + SLICE, x, SLICE) == 0, "the slices differ");
    CHECK_OK(lpcoll_alltoall(comm, &array, NULL, NULL, NULL));
    expect_two_reads("alltoall", true);
    CHECK_OK(lpcoll_broadcast(comm, &array, 1, NULL));
    expect_two_reads("broadcast", rank == 0);
    CHECK_OK(lpcoll_gather(comm, &array, 1, NULL));
    expect_two_reads("gather", rank == 1);
    CHECK_OK(lpcoll_scatter(comm, &array, 0, NULL));
    expect_two_reads("scatter", rank == 1);
    free(x);
    free(y);
}

/* Counts the steps that send to the next rank, and those that hear from the previous one. */
static void expect_one_frame_to_the_next(const struct lp_algorithm *algorithm,
                                         const struct lp_topology *topology, int rank, int root)
{
    struct lp_schedule schedule;
    CHECK_OK(lp_schedule_build(&schedule, algorithm, topology, rank, root));
    int sent = 0;
    int heard = 0;
    for (const struct lp_step *step = schedule.steps; step < schedule.steps + schedule.step_count;
         step++) {
        for (int i = 0; i < step->target_count; i++)
            sent += lp_step_target(&schedule, step, i) == lp_wrap(rank + 1, topology->size);
        for (int i = 0; i < step->source_count; i++)
            heard += lp_step_source(&schedule, step, i) == lp_wrap(rank - 1, topology->size);
    }
    CHECK(sent == 1 && heard == 1, "%s: rank %d of %d sends %d and hears %d", algorithm->name, rank,
          topology->size, sent, heard);
    lp_schedule_free(&schedule);
}

static void a_token_travels_only_where_no_values_do(void)
{
    for (int size = 2; size <= 9; size++) {
        struct lp_topology topology = {.size = size};
        const struct lp_algorithm *rooted[] = {
            lp_broadcast_choose(&topology, 8), lp_broadcast_choose(&topology, UINT32_MAX),
            lp_reduce_choose(&topology, 8), &lp_gather, &lp_scatter};
        for (size_t i = 0; i < LP_LENGTH(rooted); i++) {
            for (int pair = 0; pair < size * size; pair++)
                expect_one_frame_to_the_next(rooted[i], &topology, pair / size, pair % size);
        }
    }
}

int main(void)
{
    a_token_travels_only_where_no_values_do();
    char byte = 0;
    struct iovec one = {&byte, 1};
    if (process_vm_readv(getpid(), &one, 1, &one, 1, 0) != 1) {
        perror("skipped, since there is no cross-memory attach");
        return EXIT_SKIPPED;
    }
    setenv("LPCOLL_SHM_CMA", "1", 1);
    run_job(
        &(struct job){.transport = "shm", .scenario = move_slices, .threads = {1, 1}, .size = 2});
    return EXIT_SUCCESS;
}
