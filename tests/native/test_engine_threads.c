/* Pools far larger than this machine: they change no bit, and let go of the arrays on a failure. */
#include <dirent.h>
#include <math.h>
#include <sched.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/util.h"
#include "schedule/schedule.h"
#include "thread_job.h"

enum { SLICE = 150001, WHOLE = RANKS * SLICE, PROCESSORS = 32, MOST_CASES = 64 };

/* In place of the C library's, since a pool is cut to the mask. */
int sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *mask)
{
    (void)process;
    memset(mask, 0, bytes);
    for (int cpu = 0; cpu < PROCESSORS; cpu++)
        CPU_SET(cpu, mask);
    return 0;
}

/* Half of it is far larger than the rest, so that payloads differ in size, and some outgrow a
 * frame. */
static float *make_input(int rank)
{
    float *values = malloc(WHOLE * sizeof *values);
    CHECK(values, "out of memory");
    for (size_t i = 0; i < WHOLE; i++)
        values[i] = ldexpf((float)(int16_t)lp_hash((uint64_t)rank, i), i / 100000 % 2 ? 0 : -14);
    return values;
}

/* ---- The same bits ---- */

static struct outcomes {
    int count;
    uint64_t digests[MOST_CASES];
} with_one_thread[RANKS];

static void note(lpcoll_comm *comm, struct outcomes *outcomes, const float *values)
{
    lpcoll_stats stats = LPCOLL_STATS_INIT;
    CHECK_OK(lpcoll_comm_stats(comm, &stats));
    uint64_t digest = 0;
    memcpy(&digest, &stats.relative_error, sizeof digest);
    digest = lp_hash(digest, stats.bytes_sent);
    for (size_t i = 0; i < WHOLE; i++) {
        uint32_t bits = 0;
        memcpy(&bits, &values[i], sizeof bits);
        digest = lp_hash(digest, bits);
    }
    CHECK(outcomes->count < MOST_CASES, "too many cases");
    outcomes->digests[outcomes->count++] = digest;
}

static void run_cases(lpcoll_comm *comm, struct outcomes *outcomes)
{
    static const char *const codecs[] = {"exact", "int8:rounding=stochastic", "adaptive:tol=1e-6"};
    float *x = make_input(lpcoll_comm_rank(comm));
    float *y = make_input(0);
    for (const char *const *codec = codecs; codec < codecs + LP_LENGTH(codecs); codec++) {
        for (size_t i = 0; i < LP_ALGORITHM_COUNT; i++) {
            memcpy(y, x, WHOLE * sizeof *y);
            CHECK_OK(lpcoll_allreduce(comm, y, y, WHOLE, LPCOLL_FLOAT32, LPCOLL_SUM, *codec,
                                      lp_algorithms[i]->name, NULL));
            note(comm, outcomes, y);
        }
        lpcoll_array whole = {x, y, WHOLE, LPCOLL_FLOAT32, *codec, NULL};
        lpcoll_array sliced = {x, y, SLICE, LPCOLL_FLOAT32, *codec, NULL};
        CHECK_OK(lpcoll_reduce(comm, &whole, LPCOLL_AVG, 1, NULL));
        note(comm, outcomes, y);
        CHECK_OK(lpcoll_broadcast(comm, &whole, lpcoll_comm_size(comm) / 2, NULL));
        note(comm, outcomes, y);
        CHECK_OK(lpcoll_reduce_scatter(comm, &sliced, LPCOLL_SUM, NULL));
        note(comm, outcomes, y);
        CHECK_OK(lpcoll_allgather(comm, &sliced, NULL));
        note(comm, outcomes, y);
        CHECK_OK(lpcoll_alltoall(comm, &sliced, NULL, NULL, NULL));
        note(comm, outcomes, y);
    }
    free(x);
    free(y);
}

static void record(struct job *job, lpcoll_comm *comm)
{
    (void)job;
    with_one_thread[lpcoll_comm_rank(comm)].count = 0;
    run_cases(comm, &with_one_thread[lpcoll_comm_rank(comm)]);
}

/* How many workers are in the given state of /proc; 0 means any. */
static int count_workers(char state)
{
    DIR *tasks = opendir("/proc/self/task");
    CHECK(tasks, "no /proc");
    int count = 0;
    for (const struct dirent *task; (task = readdir(tasks));) {
        char text[512];
        snprintf(text, sizeof text, "/proc/self/task/%s/stat", task->d_name);
        FILE *file = fopen(text, "re");
        const char *name = file && fgets(text, sizeof text, file) ? strchr(text, '(') : NULL;
        count += name && strncmp(name, "(lpcoll-pool) ", 14) == 0 && (!state || name[14] == state);
        if (file)
            fclose(file);
    }
    closedir(tasks);
    return count;
}

static void expect_all_workers_asleep(const struct job *job)
{
    int workers = 0;
    for (int rank = 0; rank < job->size; rank++)
        workers += job->threads[rank] - 1;
    for (double start = lp_now(); count_workers('S') < workers; usleep(1000))
        CHECK(lp_now() - start < 60, "%d of %d workers sleep", count_workers('S'), workers);
    CHECK(count_workers(0) == workers, "%d workers, not %d", count_workers(0), workers);
}

static void compare(struct job *job, lpcoll_comm *comm)
{
    int rank = lpcoll_comm_rank(comm);
    struct outcomes outcomes = {0};
    run_cases(comm, &outcomes);
    for (int i = 0; i < outcomes.count; i++)
        CHECK(outcomes.digests[i] == with_one_thread[rank].digests[i], "case %d differs on rank %d",
              i, rank);
    barrier(job);
    if (rank == 0)
        expect_all_workers_asleep(job);
    barrier(job);
}

/* ---- Failure ---- */

static const char *failing_codec;

/* Each call has new arrays, so a sanitizer sees any thread that outlasts its call. */
static void abort_midway(struct job *job, lpcoll_comm *comm)
{
    int rank = lpcoll_comm_rank(comm);
    lpcoll_result result = LPCOLL_SUCCESS;
    for (int call = 0; result == LPCOLL_SUCCESS; call++) {
        float *x = make_input(rank);
        lpcoll_request *request = NULL;
        CHECK(call < 100, "the abort is never noticed");
        result = lpcoll_allreduce(comm, x, x, WHOLE, LPCOLL_FLOAT32, LPCOLL_SUM, failing_codec,
                                  "direct", &request);
        if (rank == 3 && call == 1) {
            usleep(500);
            lpcoll_comm_abort(comm);
        }
        if (result == LPCOLL_SUCCESS)
            result = lpcoll_request_wait(request);
        lpcoll_request_free(request);
        free(x);
    }
    CHECK(lpcoll_last_error_rank() == 3, "%s", lpcoll_last_error());
    barrier(job);
}

int main(void)
{
    /* With fewer ranks, a result can begin to arrive before the rank has read its own input. */
    for (int size = 2; size < RANKS; size++) {
        run_job(&(struct job){"shm", record, {1, 1, 1}, .size = size});
        run_job(&(struct job){"shm", compare, {3, PROCESSORS, 2}, .size = size});
    }
    run_job(&(struct job){"shm", record, .threads = {1, 1, 1, 1}});
    static const char *const transports[] = {"tcp", "shm"};
    for (size_t i = 0; i < LP_LENGTH(transports); i++) {
        run_job(&(struct job){transports[i], compare, .threads = {PROCESSORS, 1, 2, 7}});
        for (int coded = 0; coded < 2; coded++) {
            failing_codec = coded ? "adaptive:bits=8" : "exact";
            run_job(&(struct job){transports[i], abort_midway, .threads = {4, 4, 4, 4}});
        }
    }
    return EXIT_SUCCESS;
}
