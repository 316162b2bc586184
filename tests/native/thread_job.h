/* Runs a scenario through the public API, with ranks as threads, so that the sanitizers see all of
 * them. */
#ifndef LP_TESTS_THREAD_JOB_H
#define LP_TESTS_THREAD_JOB_H

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "check.h"

enum { RANKS = 4, INFO_ROOM = 4096 };

struct job {
    const char *transport;
    void (*scenario)(struct job *job, lpcoll_comm *comm);
    int threads[RANKS];
    int size; /* at most RANKS, which is the default */
    pthread_barrier_t barrier;
    char infos[RANKS * INFO_ROOM];
};

struct member {
    struct job *job;
    int rank;
};

static inline void barrier(struct job *job)
{
    pthread_barrier_wait(&job->barrier);
}

static inline int allgather(void *context, const void *mine, void *all, size_t bytes)
{
    const struct member *member = context;
    CHECK(bytes <= INFO_ROOM, "a peer info has %zu bytes", bytes);
    memcpy(member->job->infos + (size_t)member->rank * bytes, mine, bytes);
    barrier(member->job);
    memcpy(all, member->job->infos, (size_t)member->job->size * bytes);
    return 0;
}

static inline void count_message(void *context, lpcoll_log_level level, const char *message)
{
    if (level == LPCOLL_LOG_DEBUG && strstr(message, "reaches rank"))
        atomic_fetch_add((atomic_int *)context, 1);
}

static inline void *be_rank(void *argument)
{
    struct member *member = argument;
    atomic_int links_logged = 0;
    lpcoll_options options = LPCOLL_OPTIONS_INIT;
    options.transport = member->job->transport;
    options.timeout = 120;
    options.threads = member->job->threads[member->rank];
    options.log = count_message;
    options.context = &links_logged;
    options.log_level = LPCOLL_LOG_DEBUG;
    lpcoll_comm *comm = NULL;
    int size = member->job->size;
    CHECK_OK(lpcoll_comm_create(member->rank, size, allgather, member, &options, &comm));
    CHECK(links_logged == size - 2, "%d links after the first are logged", links_logged);
    barrier(member->job);
    member->job->scenario(member->job, comm);
    lpcoll_comm_destroy(comm);
    return NULL;
}

static inline void run_job(struct job *job)
{
    struct member members[RANKS];
    pthread_t threads[RANKS];
    job->size = job->size ? job->size : RANKS;
    pthread_barrier_init(&job->barrier, NULL, (unsigned)job->size);
    for (int rank = 0; rank < job->size; rank++) {
        members[rank] = (struct member){job, rank};
        CHECK(pthread_create(&threads[rank], NULL, be_rank, &members[rank]) == 0, "no thread");
    }
    for (int rank = 0; rank < job->size; rank++)
        pthread_join(threads[rank], NULL);
    pthread_barrier_destroy(&job->barrier);
}

#endif
