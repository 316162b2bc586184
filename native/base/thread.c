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
