/* Profiles an all-reduce of 32 MiB on two ranks with two threads each: how much of its processor
 * time could any thread have taken, and how much only the one that serves the network?
 *
 *     bench/serial_share.sh
 *
 * The linker routes the library's calls of lp_wait() and lp_thread_pool_add() through here. A step
 * of the pipeline that got somewhere is serial work, less the pool's parts that it ran. So is all
 * of the call outside its wait. A step that found nothing to do is waiting, and does not count. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "control/wait.h"
#include "reduce/thread_pool.h"

enum { VALUES = 8 << 20, CALLS = 20, FRAME_BYTES = 128 * 1024 };

/* In nanoseconds. */
static atomic_llong parallel;
static _Thread_local long long own_parallel, serial, in_waits;

static long long reading_cost;

/* This thread's, less what it has spent on reading them: each is a system call. */
static long long cpu_nanoseconds(void)
{
    static _Thread_local long long readings;
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec - reading_cost * readings++;
}

/* The least of many tries, so that what is left over counts as serial. */
static void measure_reading_cost(void)
{
    enum { TRIES = 100, READINGS = 100 };
    long long least = LLONG_MAX;
    for (int try = 0; try < TRIES; try++) {
        long long start = cpu_nanoseconds();
        for (int i = 1; i < READINGS; i++)
            cpu_nanoseconds();
        long long cost = (cpu_nanoseconds() - start) / READINGS;
        least = LP_MIN(least, cost);
    }
    reading_cost = least;
}

/* ---- The pool's parts ---- */

typedef void run_fn(struct lp_pool_job *job, size_t part, struct lp_scratch *scratch);
static run_fn *real_runs[LP_POOL_PRIORITIES];

static void time_part(enum lp_pool_priority priority, struct lp_pool_job *job, size_t part,
                      struct lp_scratch *scratch)
{
    long long start = cpu_nanoseconds();
    real_runs[priority](job, part, scratch);
    long long spent = cpu_nanoseconds() - start;
    parallel += spent;
    own_parallel += spent;
}

static void run_copy(struct lp_pool_job *job, size_t part, struct lp_scratch *scratch)
{
    time_part(LP_POOL_URGENT, job, part, scratch);
}

static void run_tile(struct lp_pool_job *job, size_t part, struct lp_scratch *scratch)
{
    time_part(LP_POOL_NORMAL, job, part, scratch);
}

/* NOLINTBEGIN(*reserved-identifier,cert-dcl*,*identifier-naming): the linker's names */
__typeof__(lp_thread_pool_add) __real_lp_thread_pool_add, __wrap_lp_thread_pool_add;
__typeof__(lp_wait) __real_lp_wait, __wrap_lp_wait;

void __wrap_lp_thread_pool_add(struct lp_thread_pool *pool, enum lp_pool_priority priority,
                               struct lp_pool_job *job, size_t part)
{
    if (!real_runs[priority])
        real_runs[priority] = job->run;
    job->run = priority == LP_POOL_URGENT ? run_copy : run_tile;
    __real_lp_thread_pool_add(pool, priority, job, part);
}

/* ---- The pipeline's steps ---- */

static _Thread_local const struct lp_wait_ops *real_ops;

static lpcoll_result time_attempt(void *context, struct lp_attempt *attempt)
{
    long long start = cpu_nanoseconds() - own_parallel;
    lpcoll_result result = real_ops->attempt(context, attempt);
    if (attempt->progressed)
        serial += cpu_nanoseconds() - own_parallel - start;
    return result;
}

lpcoll_result __wrap_lp_wait(struct lp_waiter *waiter, const struct lp_wait_ops *ops, void *context,
                             struct pollfd *events)
{
    long long start = cpu_nanoseconds();
    struct lp_wait_ops timed = *ops;
    timed.attempt = time_attempt;
    real_ops = ops;
    lpcoll_result result = __real_lp_wait(waiter, &timed, context, events);
    in_waits += cpu_nanoseconds() - start;
    return result;
}
/* NOLINTEND(*reserved-identifier,cert-dcl*,*identifier-naming) */

/* ---- The job ---- */

static int rank;

static void require(bool holds)
{
    if (!holds) {
        fprintf(stderr, "serial_share: rank %d failed: %s\n", rank, lpcoll_last_error());
        exit(EXIT_FAILURE);
    }
}

static int allgather(void *socket, const void *mine, void *all, size_t bytes)
{
    memcpy((char *)all + (size_t)rank * bytes, mine, bytes);
    char *theirs = (char *)all + (size_t)(1 - rank) * bytes;
    return write(*(int *)socket, mine, bytes) != (ssize_t)bytes ||
           recv(*(int *)socket, theirs, bytes, MSG_WAITALL) != (ssize_t)bytes;
}

static void measure(lpcoll_comm *comm, const char *codec, const float *input, float *output)
{
    long long start = 0;
    for (int call = -2; call < CALLS; call++) {
        if (call == 0) {
            parallel = serial = in_waits = 0;
            start = cpu_nanoseconds();
        }
        require(lpcoll_allreduce(comm, input, output, VALUES, LPCOLL_FLOAT32, LPCOLL_SUM, codec,
                                 NULL, NULL) == LPCOLL_SUCCESS);
    }
    double alone = (double)(serial + cpu_nanoseconds() - start - in_waits) / CALLS;
    double shared = (double)parallel / CALLS;
    lpcoll_stats stats = LPCOLL_STATS_INIT;
    require(lpcoll_comm_stats(comm, &stats) == LPCOLL_SUCCESS);
    double frames = 2.0 * (double)stats.bytes_sent / FRAME_BYTES; /* sent and received */
    if (rank == 0)
        printf("| `%s` | `%s` | %.2f | %.2f | %.1f%% | %.2f |\n", stats.transport, codec,
               shared * 1e-6, alone * 1e-6, 100 * alone / (alone + shared), alone * 1e-3 / frames);
}

int main(void)
{
    static const char *const transports[] = {"shm", "tcp"};
    static const char *const codecs[] = {"exact", "int8", "adaptive:bits=8", "adaptive:bits=4"};
    measure_reading_cost();
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    rank = fork() == 0;
    close(ends[1 - rank]);
    float *arrays = lp_allocate(2 * (size_t)VALUES, sizeof *arrays);
    require(arrays);
    for (size_t i = 0; i < VALUES; i++)
        arrays[i] =
            (float)(int16_t)lp_hash((uint64_t)rank, i) * (float)(1 << lp_hash(2, i / 64) % 6);

    if (rank == 0)
        puts("| Transport | Codec | Any thread (ms) | One thread (ms) | Serial share | For each "
             "128 KiB (µs) |\n| --- | --- | ---: | ---: | ---: | ---: |");
    for (size_t i = 0; i < LP_LENGTH(transports); i++) {
        lpcoll_options options = LPCOLL_OPTIONS_INIT;
        options.transport = transports[i];
        options.threads = 2;
        lpcoll_comm *comm = NULL;
        require(lpcoll_comm_create(rank, 2, allgather, &ends[rank], &options, &comm) ==
                LPCOLL_SUCCESS);
        for (size_t j = 0; j < LP_LENGTH(codecs); j++)
            measure(comm, codecs[j], arrays, arrays + VALUES);
        lpcoll_comm_destroy(comm);
    }
    free(arrays);
    int status = 0;
    require(rank == 1 || (wait(&status) > 0 && status == 0));
    return EXIT_SUCCESS;
}
