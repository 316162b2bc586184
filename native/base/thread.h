#ifndef LP_BASE_THREAD_H
#define LP_BASE_THREAD_H

#include <pthread.h>
#include <stdbool.h>

#include "lpcoll.h"

/* Starts a thread that takes no signals: those belong to the application. */
lpcoll_result lp_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument);

/* A condition variable on the clock of lp_now(). */
void lp_cond_init(pthread_cond_t *cond);

/* False once the time is `until`, which may be infinite. */
bool lp_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *lock, double until);

#endif
