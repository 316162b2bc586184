/* lpcoll_broadcast_ex, on one thread and on the pool. */
#include "thread_job.h"

enum { COUNT = 20 * 16384 + 3, ROOT = 1, STEPS = 3, STALE_STEP = 2 };

static uint32_t value_at(size_t index, int step)
{
    return (uint32_t)index * 2654435761U + (index % 200 == 0 ? (uint32_t)step : 0);
}

static void fill(uint32_t *values, int step)
{
    for (size_t i = 0; i < COUNT; i++)
        values[i] = value_at(i, step);
}

/* The root's output is its base too, so the call leaves it ready for the next step. */
static void send_steps(struct job *job, lpcoll_comm *comm)
{
    (void)job;
    int rank = lpcoll_comm_rank(comm);
    uint32_t *latest = malloc(COUNT * sizeof *latest), *held = malloc(COUNT * sizeof *held);
    CHECK(latest && held, "no memory");
    lpcoll_array array = {rank == ROOT ? latest : NULL, held, COUNT, .dtype = LPCOLL_UINT32};
    fill(held, 0);
    for (int step = 1; step <= STEPS; step++) {
        fill(latest, step);
        held[COUNT - 1] ^= step == STALE_STEP && rank == 0;
        CHECK_OK(lpcoll_broadcast_ex(comm, &array, held, ROOT, NULL));
        CHECK(memcmp(held, latest, COUNT * sizeof *held) == 0, "rank %d, step %d", rank, step);
        lpcoll_stats stats = LPCOLL_STATS_INIT;
        CHECK_OK(lpcoll_comm_stats(comm, &stats));
        CHECK((stats.bits_per_value > 1) == (step == STALE_STEP), "%g bits in step %d",
              stats.bits_per_value, step);
    }

    fill(latest, 0);
    CHECK_OK(lpcoll_broadcast_ex(comm, &array, NULL, ROOT, NULL));
    CHECK(memcmp(held, latest, COUNT * sizeof *held) == 0, "rank %d, with no base", rank);
    CHECK(lpcoll_broadcast_ex(comm, &array, (char *)latest + 1, ROOT, NULL) ==
              LPCOLL_ERROR_ARGUMENT,
          "a misaligned base was taken");
    CHECK(lpcoll_broadcast_ex(comm, NULL, held, ROOT, NULL) == LPCOLL_ERROR_ARGUMENT, "no array");
    free(latest);
    free(held);
}

int main(void)
{
    run_job(&(struct job){"shm", send_steps, .threads = {1, 2, 2, 1}});
    run_job(&(struct job){"tcp", send_steps, .threads = {2, 1, 1, 2}});
    return 0;
}
