/* For how long a caller that leaves its turn keeps the p2p thread away. It reads no clock and takes
 * no lock: times are by lp_now(), and `until` is the end of the latest lease. */
#ifndef LP_P2P_LEASE_H
#define LP_P2P_LEASE_H

#include <stdbool.h>

/* The longest that a large message stands still after a call. */
#define LP_LEASE_SECONDS 1e-3
/* While none is pending, a lease delays only early messages. It lasts half to all of this. */
#define LP_IDLE_LEASE_SECONDS 8e-3

/* All zero at first. */
struct lp_lease_policy {
    double no_idle_lease_until; /* since work is likely to be left again */
    double work_left_at;        /* by a start that no wait has followed yet; or 0 */
    bool waits_at_once;         /* after such a start, the last time */
    bool has_delayed_others;    /* by a lease, since the latest time that nothing was on the move */
};

/* The end of the lease that a pass would now earn; 0 while enough of the latest is left. */
double lp_lease_renewal(const struct lp_lease_policy *policy, double until, double now,
                        bool is_idle);

/* That renewal, or 0. Other messages that are on the move stand still during a lease. So while
 * there are any, it grants only one: a wait for those is likely to follow. */
double lp_lease_grant(struct lp_lease_policy *policy, double renewal, bool is_moving);

/* The lease's new end, or 0, after a start that leaves work to be done soon. If the program now
 * computes, the thread should take over at once; if it waits, as in an exchange, the thread would
 * only be in the way. It is likely to do what it did the last time. */
double lp_lease_after_start(struct lp_lease_policy *policy, double until, double now);

/* For a wait that begins while `work_left_at` is set. */
void lp_lease_note_wait(struct lp_lease_policy *policy, double now);

#endif
