#include "sum.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "job.h"
#include "report.h"

/* The caller sleeps between MPI's polls, since it may share one core with the worker. */
enum { PAUSE_NANOSECONDS = 100 * 1000 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t finished = PTHREAD_COND_INITIALIZER;

static bool is_double(lpcoll_dtype dtype)
{
    return dtype == LPCOLL_FLOAT64 || dtype == LPCOLL_COMPLEX128;
}

/* ---- Buffers ---- */

/* The kernel cannot read a GPU's memory, whoever made the GPU. */
static bool is_on_device(const void *buffer)
{
    char byte = 0;
    struct iovec to = {&byte, 1};
    struct iovec from = {(void *)buffer, 1};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 && errno == EFAULT;
}

/* Ranks may differ in this, so it is no reason to pass a call on. */
static bool needs_staging(const void *buffer, lpcoll_dtype dtype)
{
    size_t alignment = is_double(dtype) ? sizeof(double) : sizeof(float);
    return (uintptr_t)buffer % alignment != 0 || is_on_device(buffer);
}

/* By a message to this rank: MPI can reach any memory that a program may give it. */
static void copy(void *to, const void *from, size_t bytes)
{
    enum { MOST_BYTES = 1 << 30, TAGS = 32768 };
    static atomic_uint copies; /* threads must not receive each other's */
    int tag = (int)(copies++ % TAGS);
    for (size_t at = 0; at < bytes; at += MOST_BYTES) {
        int count = bytes - at < MOST_BYTES ? (int)(bytes - at) : MOST_BYTES;
        if (lp_mpi.Sendrecv((const char *)from + at, count, lp_mpi.type_byte, 0, tag,
                            (char *)to + at, count, lp_mpi.type_byte, 0, tag, lp_job.self,
                            MPI_STATUS_IGNORE) != MPI_SUCCESS)
            lp_job_abort("MPI cannot copy the buffer of a sum");
    }
}

void lp_sum_stage(struct lp_sum *sum)
{
    lpcoll_array *array = &sum->array;
    /* In place, MPI puts every rank's slice first, where lpcoll may still have to read. */
    bool overlaps = sum->collective == LP_REDUCE_SCATTER && array->input == array->output;
    if (needs_staging(array->input, array->dtype)) {
        sum->staged_input = lp_job_allocate(sum->input_bytes);
        copy(sum->staged_input, array->input, sum->input_bytes);
        array->input = sum->staged_input;
    }
    if (array->output && (overlaps || needs_staging(array->output, array->dtype))) {
        sum->recvbuf = array->output;
        array->output = sum->staged_output = lp_job_allocate(sum->output_bytes);
    }
}

void lp_sum_unstage(struct lp_sum *sum)
{
    if (sum->staged_output && !sum->error[0])
        copy(sum->recvbuf, sum->staged_output, sum->output_bytes);
    free(sum->staged_input);
    free(sum->staged_output);
}

/* ---- Running and waiting ---- */

/* As integers, the magnitudes of doubles keep their order, with Inf and NaN last. */
static uint64_t magnitude_bits(const void *value)
{
    uint64_t bits = 0;
    memcpy(&bits, value, sizeof bits);
    return bits & INT64_MAX;
}

/* Collective. A lossy codec works in floats, and would turn 1e40 into NaN and 1e-50 into zero. */
static lpcoll_result keep_range(const struct lp_sum *sum, lpcoll_comm *comm, const char **codec)
{
    static const double least = 1e-30,
                        most = 1e30; /* between these, codecs are as accurate as at 1 */
    const double *values = sum->array.input;
    uint64_t largest = 0;
    for (size_t i = 0; i < sum->input_bytes / sizeof *values; i++) {
        uint64_t bits = magnitude_bits(&values[i]);
        largest = bits > largest ? bits : largest;
    }
    lpcoll_result result =
        lpcoll_allreduce(comm, &largest, &largest, 1, LPCOLL_UINT64, LPCOLL_MAX, NULL, NULL, NULL);
    if (largest > magnitude_bits(&most) || (largest > 0 && largest < magnitude_bits(&least)))
        *codec = "exact";
    return result;
}

static lpcoll_result call(const struct lp_sum *sum, const lpcoll_array *array, lpcoll_comm *comm)
{
    switch (sum->collective) {
    case LP_REDUCE:
        return lpcoll_reduce(comm, array, LPCOLL_SUM, sum->root, NULL);
    case LP_REDUCE_SCATTER:
        return lpcoll_reduce_scatter(comm, array, LPCOLL_SUM, NULL);
    default:
        return lpcoll_allreduce_arrays(comm, array, 1, LPCOLL_SUM, NULL, NULL);
    }
}

lpcoll_result lp_sum_run(const struct lp_sum *sum, lpcoll_comm *comm)
{
    lpcoll_array array = sum->array;
    lpcoll_result result = LPCOLL_SUCCESS;
    if (is_double(array.dtype) && !lp_job.settings.keeps_any_value)
        result = keep_range(sum, comm, &array.codec);
    if (result == LPCOLL_SUCCESS)
        result = call(sum, &array, comm);
    lpcoll_stats stats = LPCOLL_STATS_INIT;
    if (result == LPCOLL_SUCCESS && lpcoll_comm_stats(comm, &stats) == LPCOLL_SUCCESS)
        lp_report_count(&stats, is_double(array.dtype), lpcoll_comm_rank(comm) == 0);
    return result;
}

void lp_sum_finish(struct lp_sum *sum, const char *error)
{
    if (error)
        snprintf(sum->error, sizeof sum->error, "%s", error);
    pthread_mutex_lock(&lock);
    sum->is_finished = true;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&finished);
}

void lp_sum_pause(const struct lp_sum *sum)
{
    enum { SECOND = 1000 * 1000 * 1000 };
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + PAUSE_NANOSECONDS) / SECOND;
    until.tv_nsec = (until.tv_nsec + PAUSE_NANOSECONDS) % SECOND;
    pthread_mutex_lock(&lock);
    for (int status = 0; !sum->is_finished && status == 0;)
        status = pthread_cond_timedwait(&finished, &lock, &until);
    pthread_mutex_unlock(&lock);
    if (!sum->is_finished)
        lp_job_progress();
}

int lp_sum_raise(const struct lp_sum *sum, MPI_Comm comm)
{
    lp_say("%s failed on rank %d of MPI_COMM_WORLD: %s", sum->name, lp_job.rank, sum->error);
    lp_mpi.Comm_call_errhandler(comm, MPI_ERR_OTHER);
    return MPI_ERR_OTHER;
}
