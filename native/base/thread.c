#include "base/thread.h"

#include <errno.h>
#include <signal.h>

#include "base/error.h"

lpcoll_result lp_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument)
{
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int status = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    if (status != 0) {
        errno = status;
        return lp_fail_errno("cannot start a thread (check ulimit -u and ulimit -v)");
    }
    pthread_setname_np(*thread, name);
    return LPCOLL_SUCCESS;
}

void lp_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

bool lp_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, double until)
{
    if (until > INT32_MAX)
        return pthread_cond_wait(cond, lock) == 0;
    struct timespec deadline = {(time_t)until, (long)(1e9 * (until - (double)(time_t)until))};
    return pthread_cond_timedwait(cond, lock, &deadline) == 0;
}
