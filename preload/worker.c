#include "worker.h"

#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "job.h"

struct lp_worker {
    struct lp_members members; /* all zero for the world's */
    pthread_cond_t work;
    STAILQ_HEAD(, lp_sum) queue;
    bool is_stopped;
    LIST_ENTRY(lp_worker) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, lp_worker) workers;
static atomic_int in_use;

/* NULL once the worker has been stopped, and has no more. */
static struct lp_sum *next_sum(struct lp_worker *worker)
{
    pthread_mutex_lock(&lock);
    while (STAILQ_EMPTY(&worker->queue) && !worker->is_stopped)
        pthread_cond_wait(&worker->work, &lock);
    struct lp_sum *sum = STAILQ_FIRST(&worker->queue);
    if (sum)
        STAILQ_REMOVE_HEAD(&worker->queue, link);
    pthread_mutex_unlock(&lock);
    return sum;
}

static void *work(void *argument)
{
    struct lp_worker *worker = argument;
    pthread_setname_np(pthread_self(), "lpcoll-mpi");
    fesetenv(FE_DFL_ENV); /* the program may trap floating-point exceptions */

    char error[LP_MESSAGE_BYTES];
    bool is_world = !worker->members.world_ranks;
    lpcoll_comm *comm = is_world ? lp_job.lpcoll : lp_rendezvous(&worker->members, error);
    for (struct lp_sum *sum; (sum = next_sum(worker));) {
        if (!comm)
            lp_sum_finish(sum, error);
        else if (lp_sum_run(sum, comm) != LPCOLL_SUCCESS)
            lp_sum_finish(sum, lpcoll_last_error());
        else
            lp_sum_finish(sum, NULL);
    }
    if (comm && !is_world) {
        lpcoll_barrier(comm, NULL); /* the root of a reduction may come long after the others */
        lpcoll_comm_destroy(comm);
    }

    pthread_mutex_lock(&lock);
    LIST_REMOVE(worker, link);
    pthread_mutex_unlock(&lock);
    pthread_cond_destroy(&worker->work);
    free(worker->members.world_ranks);
    free(worker);
    return NULL;
}

struct lp_worker *lp_worker_start(const struct lp_members *members)
{
    struct lp_worker *worker = lp_job_allocate(sizeof *worker);
    if (members)
        worker->members = *members;
    pthread_cond_init(&worker->work, NULL);
    STAILQ_INIT(&worker->queue);
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&workers, worker, link);
    pthread_mutex_unlock(&lock);
    in_use++;

    /* Signals are for the program's threads. */
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    pthread_t thread;
    int status = pthread_create(&thread, NULL, work, worker);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (status != 0)
        lp_job_abort("cannot start a thread (check ulimit -u and ulimit -v)");
    pthread_detach(thread);
    return worker;
}

void lp_worker_submit(struct lp_worker *worker, struct lp_sum *sum)
{
    pthread_mutex_lock(&lock);
    STAILQ_INSERT_TAIL(&worker->queue, sum, link);
    pthread_cond_signal(&worker->work);
    pthread_mutex_unlock(&lock);
}

/* It needs the lock. */
static void stop(struct lp_worker *worker)
{
    in_use -= !worker->is_stopped;
    worker->is_stopped = true;
    pthread_cond_signal(&worker->work);
}

void lp_worker_stop(struct lp_worker *worker)
{
    pthread_mutex_lock(&lock);
    stop(worker);
    pthread_mutex_unlock(&lock);
}

int lp_workers_in_use(void)
{
    return in_use;
}

void lp_workers_finish(void)
{
    pthread_mutex_lock(&lock);
    struct lp_worker *worker;
    LIST_FOREACH (worker, &workers, link)
        stop(worker);
    while (!LIST_EMPTY(&workers)) {
        pthread_mutex_unlock(&lock);
        lp_job_progress();
        usleep(100);
        pthread_mutex_lock(&lock);
    }
    pthread_mutex_unlock(&lock);
}
