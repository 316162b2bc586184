#include "engine/threads.h"

#include <math.h>

#include "base/util.h"

/* All in bit/s. Of payloads, what one core makes and takes in an all-reduce under a codec of four
 * to eight bits; what it moves through sockets; and what it adds and copies without a codec. */
static const double coded_rate = 6e9;
static const double socket_rate = 25e9;
static const double exact_rate = 40e9;

/* A call that is less busy than this waits for something else, which no thread would speed up. */
static const double least_busy_share = 0.7;

enum { SLOWED_CALLS = 5 };

double lp_usable_rate(double bits_per_second, bool on_sockets)
{
    return on_sockets ? LP_MIN(bits_per_second, socket_rate) : bits_per_second;
}

int lp_threads_for(double usable_rate, int own_cpus)
{
    return (int)LP_MAX(LP_MIN(ceil(usable_rate / coded_rate), own_cpus), 1);
}

bool lp_exact_needs_threads(double usable_rate)
{
    return usable_rate > exact_rate;
}

bool lp_slowness_add(struct lp_slowness *slowness, struct lp_call_times call)
{
    if (call.busy <= call.exact || call.busy < least_busy_share * call.elapsed) {
        *slowness = (struct lp_slowness){0};
        return false;
    }
    slowness->total.elapsed += call.elapsed;
    slowness->total.busy += call.busy;
    slowness->total.exact += call.exact;
    return ++slowness->calls == SLOWED_CALLS;
}

int lp_slowness_threads_needed(const struct lp_slowness *slowness, int threads)
{
    return (int)LP_MIN(ceil(2 * threads * slowness->total.busy / slowness->total.exact), 1e6);
}
