#ifndef LP_BASE_CLOCK_H
#define LP_BASE_CLOCK_H

#include <time.h>

/* Seconds on a clock that never jumps. */
static inline double lp_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Seconds in which this process was running, for deadlines: a job that is suspended as a whole must
 * not time out as it resumes. It keeps time only while someone reads it every 0.1 s or so. */
double lp_running_time(void);

#endif
