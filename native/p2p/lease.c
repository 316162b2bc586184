#include "p2p/lease.h"

#include <math.h>

/* On a rank with one core, this includes any time that the p2p thread takes from the caller. */
static const double at_once_seconds = LP_LEASE_SECONDS / 2;

/* Just behind a tick of the scheduler, at 250 or 1000 Hz. The timer is then never the processor's
 * next, so neither setting it nor putting it off takes the 10 us of an exit from a virtual machine.
 */
static double end_of_idle_lease(double now)
{
    const double tick = LP_IDLE_LEASE_SECONDS / 2;
    return (floor(now / tick) + 2) * tick + 1e-6;
}

double lp_lease_renewal(const struct lp_lease_policy *policy, double until, double now,
                        bool is_idle)
{
    if (is_idle && now > policy->no_idle_lease_until)
        return until - now < LP_IDLE_LEASE_SECONDS / 2 ? end_of_idle_lease(now) : 0;
    return until - now < LP_LEASE_SECONDS / 2 ? now + LP_LEASE_SECONDS : 0;
}

double lp_lease_grant(struct lp_lease_policy *policy, double renewal, bool is_moving)
{
    if (is_moving && policy->has_delayed_others)
        return 0;
    policy->has_delayed_others = is_moving && renewal > 0;
    return renewal;
}

double lp_lease_after_start(struct lp_lease_policy *policy, double until, double now)
{
    if (policy->work_left_at == 0)
        policy->work_left_at = now;
    policy->waits_at_once &= now - policy->work_left_at < at_once_seconds;
    policy->no_idle_lease_until = now + 2 * LP_IDLE_LEASE_SECONDS;
    if (!policy->waits_at_once)
        return until > now ? now : 0;
    if (until > now + LP_LEASE_SECONDS)
        return now + LP_LEASE_SECONDS;
    return policy->has_delayed_others ? 0 : lp_lease_renewal(policy, until, now, false);
}

void lp_lease_note_wait(struct lp_lease_policy *policy, double now)
{
    policy->waits_at_once = now - policy->work_left_at < at_once_seconds;
    policy->work_left_at = 0;
}
