#include "control/backoff.h"

#include <sched.h>

#include "base/clock.h"
#include "base/util.h"

static const double spin_seconds = 50e-6;
static const double read_spin_seconds = 1e-3;
/* An answer from another processor comes sooner than this, and a yield would only delay it. */
static const double first_yield_seconds = 3e-6;
static const double first_read_yield_seconds = 20e-6;
/* A rank that is communicating gives its processor back sooner than this; a time slice is longer.
 */
static const double turn_seconds = 0.5e-3;
static const double longest_without_yields = 1.0;

enum { YIELDS_IN_A_CROWD = 8, SECONDS_WITHOUT_YIELDS_PER_SECOND_LOST = 50 };

/* False if it is doing without yields. */
static bool yield(struct lp_backoff *backoff)
{
    double start = lp_now();
    if (start < backoff->no_yield_until)
        return false;
    sched_yield();
    double lost = lp_now() - start;
    if (lost > turn_seconds * LP_MAX(backoff->crowding, 1))
        backoff->no_yield_until =
            start + LP_MIN(SECONDS_WITHOUT_YIELDS_PER_SECOND_LOST * lost, longest_without_yields);
    return true;
}

bool lp_backoff_wait(struct lp_backoff *backoff, double stalled_for, unsigned attempt,
                     bool peer_is_reading)
{
    if (backoff->crowding > 1) /* spinning would take the processor from a rank that has work */
        return attempt < YIELDS_IN_A_CROWD && yield(backoff);
    if (stalled_for >= (peer_is_reading ? read_spin_seconds : spin_seconds))
        return false;
    if (stalled_for >= (peer_is_reading ? first_read_yield_seconds : first_yield_seconds))
        yield(backoff);
    return true;
}
