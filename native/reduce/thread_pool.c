/* Whoever is awake claims the next task. So the caller never waits for a helper to wake, only for
 * tasks that have been begun. */
#include "reduce/thread_pool.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "codec/arith.h"

/* Longer than it takes to send a frame, so that nobody sleeps while a fast call goes on. */
static const double spin_seconds = 100e-6;

struct helper {
    struct lp_scratch scratch;
    struct lp_thread_pool *team;
    pthread_t thread;
};

struct lp_thread_pool {
    /* Written only while there is no task to claim or to finish. */
    const struct lp_work *work;
    struct lp_task *tasks_end;

    atomic_int unclaimed, unfinished;
    atomic_int sleepers;
    atomic_bool stopping;
    pthread_mutex_t lock;
    pthread_cond_t change;
    int helper_count;
    struct helper helpers[];
};

/* A sleeper counts itself and then looks again; a waker makes its change and then looks at the
 * count. So one of the two sees the other. */
static void await(struct lp_thread_pool *team, bool (*is_ready)(struct lp_thread_pool *),
                  bool yields)
{
    for (double start = lp_now(); lp_now() - start < spin_seconds;) {
        if (is_ready(team))
            return;
        if (yields)
            sched_yield();
    }
    pthread_mutex_lock(&team->lock);
    team->sleepers++;
    while (!is_ready(team))
        pthread_cond_wait(&team->change, &team->lock);
    team->sleepers--;
    pthread_mutex_unlock(&team->lock);
}

static void announce(struct lp_thread_pool *team)
{
    if (team->sleepers == 0)
        return;
    pthread_mutex_lock(&team->lock);
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->change);
}

static bool needs_help(struct lp_thread_pool *team)
{
    return team->unclaimed > 0 || team->stopping;
}

static bool is_finished(struct lp_thread_pool *team)
{
    return team->unfinished == 0;
}

/* True if this thread finished the last task. */
static bool take_tasks(struct lp_thread_pool *team, struct lp_scratch *scratch)
{
    for (int left = team->unclaimed; left > 0;) {
        if (!atomic_compare_exchange_weak(&team->unclaimed, &left, left - 1))
            continue;
        lp_task_run(team->work, team->tasks_end - left, scratch);
        if (--team->unfinished == 0)
            return true;
        left = team->unclaimed;
    }
    return false;
}

static void *help(void *argument)
{
    struct helper *helper = argument;
    struct lp_thread_pool *team = helper->team;
    lp_float_mode_enter();
    while (!team->stopping) {
        await(team, needs_help, true); /* an idle helper gives way to whoever has work */
        if (take_tasks(team, &helper->scratch))
            announce(team);
    }
    return NULL;
}

void lp_thread_pool_run(struct lp_thread_pool *team, const struct lp_work *work,
                        struct lp_task *tasks, size_t count, struct lp_scratch *scratch)
{
    team->work = work;
    team->tasks_end = tasks + count;
    team->unfinished = (int)count;
    team->unclaimed = (int)count;
    announce(team);
    if (!take_tasks(team, scratch))
        await(team, is_finished, false);
}

static int allowed_processors(void)
{
    cpu_set_t mask; /* too small only on a machine with far more than enough */
    return sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : LP_MOST_THREADS;
}

lpcoll_result lp_thread_pool_create(int threads, struct lp_thread_pool **team)
{
    *team = NULL;
    int helpers = LP_MIN(LP_MIN(threads, LP_MOST_THREADS), allowed_processors()) - 1;
    if (helpers < 1)
        return LPCOLL_SUCCESS;
    struct lp_thread_pool *made =
        lp_allocate(1, sizeof *made + (size_t)helpers * sizeof(struct helper));
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->change, NULL);
    *team = made;
    for (; made->helper_count < helpers; made->helper_count++) {
        struct helper *helper = &made->helpers[made->helper_count];
        helper->team = made;
        LP_TRY(lp_thread_start(&helper->thread, "lpcoll-team", help, helper));
    }
    return LPCOLL_SUCCESS;
}

int lp_thread_pool_threads(const struct lp_thread_pool *team)
{
    return team ? team->helper_count + 1 : 1;
}

void lp_thread_pool_destroy(struct lp_thread_pool *team)
{
    if (!team)
        return;
    team->stopping = true;
    announce(team);
    for (int i = 0; i < team->helper_count; i++)
        pthread_join(team->helpers[i].thread, NULL);
    pthread_cond_destroy(&team->change);
    pthread_mutex_destroy(&team->lock);
    free(team);
}
