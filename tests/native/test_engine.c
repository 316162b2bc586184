/* The engine through the public API. */
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"
#include "schedule/schedule.h"
#include "thread_job.h"

/* A slice takes more than one frame, and ends within a block. */
enum { SLICE = 40001, WHOLE = RANKS * SLICE };

/* ---- Data: element i of rank r is (r + 1) * pattern(i) ---- */

static float pattern(size_t index)
{
    return (float)(index % 251);
}

static float *make_input(const lpcoll_comm *comm)
{
    float *values = malloc(WHOLE * sizeof *values);
    CHECK(values, "out of memory");
    for (size_t i = 0; i < WHOLE; i++)
        values[i] = (float)(lpcoll_comm_rank(comm) + 1) * pattern(i);
    return values;
}

static void expect(const char *what, const float *values, int factor, int slice, float tolerance)
{
    for (size_t i = 0; i < SLICE; i++) {
        float wanted = (float)factor * pattern((size_t)slice * SLICE + i);
        CHECK(values[i] >= wanted - tolerance && values[i] <= wanted + tolerance,
              "%s: element %zu is %g, not %g", what, i, values[i], wanted);
    }
}

static void expect_each_rank(const char *what, const float *values, int slice)
{
    for (int rank = 0; rank < RANKS; rank++)
        expect(what, values + (size_t)rank * SLICE, rank + 1, slice, 0);
}

static int sum_of_factors(const lpcoll_comm *comm)
{
    return lpcoll_comm_size(comm) * (lpcoll_comm_size(comm) + 1) / 2;
}

static void check_allreduce(lpcoll_comm *comm, const char *codec, const char *algorithm)
{
    float *x = make_input(comm);
    CHECK_OK(
        lpcoll_allreduce(comm, x, x, SLICE, LPCOLL_FLOAT32, LPCOLL_SUM, codec, algorithm, NULL));
    expect("allreduce", x, sum_of_factors(comm), 0, codec ? 100 : 0);
    free(x);
}

static void expect_failure(lpcoll_result result, lpcoll_result wanted, int rank)
{
    CHECK(result == wanted && lpcoll_last_error_rank() == rank, "result %d for rank %d: %s", result,
          lpcoll_last_error_rank(), lpcoll_last_error());
}

static void expect_algorithm(lpcoll_comm *comm, const char *name)
{
    lpcoll_stats stats = LPCOLL_STATS_INIT;
    CHECK_OK(lpcoll_comm_stats(comm, &stats));
    CHECK(strcmp(stats.algorithm, name) == 0, "%s ran", stats.algorithm);
}

static void check_named_algorithm(lpcoll_comm *comm, const lpcoll_array *array)
{
    expect_failure(lpcoll_allgather_ex(comm, array, "ring", NULL), LPCOLL_ERROR_ARGUMENT, -1);
    CHECK_OK(lpcoll_reduce_scatter_ex(comm, array, LPCOLL_MAX, "hierarchical", NULL));
    expect("reduce_scatter", array->output, RANKS, lpcoll_comm_rank(comm), 0);
    expect_algorithm(comm, "hierarchical");
    CHECK_OK(lpcoll_allgather_ex(comm, array, "hierarchical", NULL));
    expect_each_rank("allgather", array->output, 0);
    expect_algorithm(comm, "hierarchical");
}

/* ---- Scenarios ---- */

static void collectives(struct job *job, lpcoll_comm *comm)
{
    (void)job;
    for (size_t i = 0; i < LP_ALGORITHM_COUNT; i++) {
        check_allreduce(comm, NULL, lp_algorithms[i]->name);
        check_allreduce(comm, i % 2 ? "int8" : "e5m10:scale=aps", lp_algorithms[i]->name);
    }

    int rank = lpcoll_comm_rank(comm);
    float *x = make_input(comm);
    float *y = make_input(comm);
    lpcoll_array array = {x, y, SLICE, LPCOLL_FLOAT32, NULL, NULL};
    CHECK_OK(lpcoll_reduce(comm, &array, LPCOLL_MAX, 1, NULL));
    expect("reduce", y, rank == 1 ? RANKS : rank + 1, 0, 0);
    CHECK_OK(lpcoll_broadcast(comm, &array, 2, NULL));
    expect("broadcast", y, 3, 0, 0);
    CHECK_OK(lpcoll_reduce_scatter(comm, &array, LPCOLL_SUM, NULL));
    expect("reduce_scatter", y, sum_of_factors(comm), rank, 0);
    CHECK_OK(lpcoll_allgather(comm, &array, NULL));
    expect_each_rank("allgather", y, 0);
    check_named_algorithm(comm, &array);
    CHECK_OK(lpcoll_alltoall(comm, &array, NULL, NULL, NULL));
    expect_each_rank("alltoall", y, rank);
    CHECK_OK(lpcoll_gather(comm, &array, 3, NULL));
    expect_each_rank("gather", y, rank == 3 ? 0 : rank);
    CHECK_OK(lpcoll_scatter(comm, &array, 1, NULL));
    expect("scatter", y, 2, rank, 0);
    free(x);
    free(y);

    lpcoll_comm *half = NULL;
    CHECK_OK(lpcoll_comm_split(comm, rank % 2, -rank, &half));
    CHECK(lpcoll_comm_rank(half) == 1 - rank / 2, "rank %d", lpcoll_comm_rank(half));
    check_allreduce(half, NULL, NULL);
    lpcoll_comm_destroy(half);
}

static void requests_and_messages(struct job *job, lpcoll_comm *comm)
{
    (void)job;
    int rank = lpcoll_comm_rank(comm);
    int sender = -1;
    float *x = make_input(comm);
    float *sent = make_input(comm);
    float *received = make_input(comm);
    lpcoll_request *requests[RANKS + 2];
    CHECK_OK(lpcoll_recv(comm, received, SLICE, LPCOLL_FLOAT32, LPCOLL_ANY_RANK, 7, &sender,
                         &requests[RANKS]));
    CHECK_OK(lpcoll_send(comm, sent, SLICE, LPCOLL_FLOAT32, (rank + 1) % RANKS, 7,
                         &requests[RANKS + 1]));
    for (size_t i = 0; i < RANKS; i++)
        CHECK_OK(lpcoll_allreduce(comm, x + i * SLICE, x + i * SLICE, SLICE, LPCOLL_FLOAT32,
                                  LPCOLL_SUM, NULL, NULL, &requests[i]));
    CHECK_OK(lpcoll_barrier(comm, NULL));
    for (int i = 0; i < RANKS; i++) {
        CHECK_OK(lpcoll_request_test(requests[i]));
        expect("a request", x + (size_t)i * SLICE, sum_of_factors(comm), i, 0);
    }
    for (size_t i = 0; i < LP_LENGTH(requests); i++) {
        CHECK_OK(lpcoll_request_wait(requests[i]));
        lpcoll_request_free(requests[i]);
    }
    CHECK(sender == (rank + RANKS - 1) % RANKS, "the sender is %d", sender);
    expect("recv", received, sender + 1, 0, 0);
    free(x);
    free(sent);
    free(received);
}

static void *abort_soon(void *comm)
{
    usleep(20000);
    lpcoll_comm_abort(comm);
    return NULL;
}

/* The arrays are freed on the first error, while other requests that use them are still held. */
static void abort_from_another_thread(struct job *job, lpcoll_comm *comm)
{
    int rank = lpcoll_comm_rank(comm);
    float *x = make_input(comm);
    float *residual = calloc(SLICE, sizeof *residual);
    lpcoll_request *requests[8];
    lpcoll_array array = {x, x, SLICE, LPCOLL_FLOAT32, "int8", residual};
    CHECK_OK(lpcoll_recv(comm, x + SLICE, SLICE, LPCOLL_FLOAT32, LPCOLL_ANY_RANK, 0, NULL,
                         &requests[0]));
    size_t count = rank == 0 ? 1 : LP_LENGTH(requests); /* so none of these can finish */
    for (size_t i = 1; i < count; i++)
        CHECK_OK(lpcoll_allreduce_arrays(comm, &array, 1, LPCOLL_SUM, NULL, &requests[i]));
    barrier(job);

    pthread_t thread;
    if (rank == 2)
        pthread_create(&thread, NULL, abort_soon, comm);
    lpcoll_result wanted = rank == 2 ? LPCOLL_ERROR_ABORTED : LPCOLL_ERROR_PEER;
    expect_failure(lpcoll_request_wait(requests[0]), wanted, 2);
    free(x);
    free(residual);
    for (size_t i = 0; i < count; i++) {
        expect_failure(lpcoll_request_test(requests[i]), wanted, 2);
        lpcoll_request_free(requests[i]);
    }
    if (rank == 2)
        pthread_join(thread, NULL);
}

static void mismatch(struct job *job, lpcoll_comm *comm)
{
    int rank = lpcoll_comm_rank(comm);
    float *x = make_input(comm);
    lpcoll_result result = lpcoll_allreduce(comm, x, x, rank == 1 ? SLICE : WHOLE, LPCOLL_FLOAT32,
                                            LPCOLL_SUM, NULL, NULL, NULL);
    free(x);
    expect_failure(result, LPCOLL_ERROR_MISMATCH, rank == 1 ? lpcoll_last_error_rank() : 1);
    barrier(job);
}

static void shrink(struct job *job, lpcoll_comm *comm)
{
    check_allreduce(comm, NULL, NULL);
    barrier(job);
    int rank = lpcoll_comm_rank(comm);
    if (rank == 0)
        return;
    expect_failure(lpcoll_barrier(comm, NULL), LPCOLL_ERROR_PEER, 0);
    lpcoll_comm *smaller = NULL;
    const int *lost = NULL;
    CHECK_OK(lpcoll_comm_shrink(comm, 0, &smaller));
    CHECK(lpcoll_comm_lost_ranks(smaller, &lost) == 1 && lost[0] == 0, "the wrong ranks are lost");
    CHECK(lpcoll_comm_completed(smaller) == 1, "the wrong number of calls is completed");
    CHECK(lpcoll_comm_rank(smaller) == rank - 1, "rank %d", lpcoll_comm_rank(smaller));
    check_allreduce(smaller, NULL, NULL);
    lpcoll_comm_destroy(smaller);
}

int main(void)
{
    static const char *const transports[] = {"tcp", "shm"};
    static void (*const scenarios[])(struct job *, lpcoll_comm *) = {
        collectives, requests_and_messages, abort_from_another_thread, mismatch, shrink};
    for (size_t i = 0; i < LP_LENGTH(transports); i++) {
        for (size_t j = 0; j < LP_LENGTH(scenarios); j++)
            run_job(&(struct job){
                .transport = transports[i], .scenario = scenarios[j], .threads = {1, 2, 1, 2}});
    }
    return 0;
}
