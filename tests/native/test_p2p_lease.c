/* The policy of leases, on a clock of the test's own. */
#include <math.h>

#include "check.h"
#include "p2p/lease.h"

static const double at_once = 1e-6;

static void a_run_renews_only_now_and_then(void)
{
    struct lp_lease_policy policy = {0};
    double until = 0;
    int renewals = 0;
    for (int call = 0; call < 10000; call++) {
        double now = 1 + call * LP_LEASE_SECONDS / 100;
        double end = lp_lease_grant(&policy, lp_lease_renewal(&policy, until, now, false), false);
        renewals += end > 0;
        until = end > 0 ? end : until;
        CHECK(until > now && until <= now + LP_LEASE_SECONDS, "call %d leaves %g", call,
              until - now);
    }
    CHECK(renewals <= 201, "%d renewals in the time of 100 leases", renewals);
}

static void an_idle_lease_ends_just_behind_a_tick(void)
{
    const double tick = 1.0 / 250;
    struct lp_lease_policy policy = {0};
    double until = 0;
    for (int call = 0; call < 1000; call++) {
        double now = 1e6 + call * 0.37e-3;
        until = fmax(until, lp_lease_renewal(&policy, until, now, true));
        CHECK(until - now >= tick && until - now < 8.01e-3, "call %d leaves %g", call, until - now);
        double behind = fmod(until, tick);
        CHECK(behind > 0.5e-6 && behind < 2e-6, "call %d ends %g behind a tick", call, behind);
    }
}

static void moving_messages_are_delayed_once(void)
{
    struct lp_lease_policy policy = {0};
    CHECK(lp_lease_grant(&policy, 1, true) == 1, "the first is refused");
    CHECK(lp_lease_grant(&policy, 0, true) == 0, "one is made up");
    CHECK(lp_lease_grant(&policy, 2, true) == 0, "a second is granted");
    CHECK(lp_lease_grant(&policy, 0, false) == 0, "one is made up");
    CHECK(lp_lease_grant(&policy, 3, true) == 3, "the next messages get none");
}

static void a_start_does_as_the_last_one_needed(void)
{
    struct lp_lease_policy policy = {0};
    CHECK(lp_lease_after_start(&policy, 1 + LP_IDLE_LEASE_SECONDS, 1) == 1, "the lease goes on");
    lp_lease_note_wait(&policy, 1 + at_once);
    CHECK(lp_lease_after_start(&policy, 1, 2) == 2 + LP_LEASE_SECONDS, "an exchange gets none");
    lp_lease_note_wait(&policy, 2 + at_once);
    CHECK(lp_lease_after_start(&policy, 3 + LP_IDLE_LEASE_SECONDS, 3) == 3 + LP_LEASE_SECONDS,
          "an idle lease goes on with work pending");
    lp_lease_note_wait(&policy, 3.5);
    CHECK(lp_lease_after_start(&policy, 3, 4) == 0, "a program that computes gets one");
    lp_lease_note_wait(&policy, 4 + at_once);
    lp_lease_after_start(&policy, 4, 5);
    CHECK(lp_lease_after_start(&policy, 5, 6) == 0, "a program that never waits gets one");
}

int main(void)
{
    a_run_renews_only_now_and_then();
    an_idle_lease_ends_just_behind_a_tick();
    moving_messages_are_delayed_once();
    a_start_does_as_the_last_one_needed();
    return 0;
}
