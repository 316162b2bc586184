#ifndef LP_BASE_THREAD_H
#define LP_BASE_THREAD_H

#include <pthread.h>

#include "lpcoll.h"

/* Starts a thread that takes no signals: those belong to the application. */
lpcoll_result lp_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *argument);

#endif
