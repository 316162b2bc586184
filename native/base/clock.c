#include "base/clock.h"

#include <stdatomic.h>
#include <stdint.h>

#include "base/util.h"

/* Waits sleep for 0.1 s at most, so a longer gap is time in which the process did not run. */
static const int64_t longest_gap_nanoseconds = 250000000;

double lp_running_time(void)
{
    static _Atomic int64_t latest_reading, total;
    int64_t now = (int64_t)(1e9 * lp_now());
    int64_t earlier = atomic_load(&latest_reading);
    while (earlier < now && !atomic_compare_exchange_weak(&latest_reading, &earlier, now))
        continue;
    int64_t gap = LP_MIN(LP_MAX(now - earlier, 0), longest_gap_nanoseconds);
    return 1e-9 * (double)(atomic_fetch_add(&total, gap) + gap);
}
