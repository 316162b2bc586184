/* How the survivors of a failure agree on who they are.
 *
 * Each connects to all others, and tells them that it takes part. They then tell each other how
 * many they have found, and each gives its one vote, with the ranks that it reaches, to the one
 * that has found most. A rank announces as the members those of its voters that all reach each
 * other (membership.h), and they go on if they are a quorum. Any two quorums share a rank, so two
 * groups never go on, whatever each rank has seen of the others.
 *
 * If the leader is lost, or a member before the all-gather has ended, there is another round over
 * the same connections. Across a cut, some may have ended the all-gather and left, and a quorum of
 * those members may go on. But a rank's later groups lie within its earlier ones, and are still a
 * quorum of all. So if a later round succeeds, those who have left are too few. */
#ifndef LP_CONTROL_ELECTION_H
#define LP_CONTROL_ELECTION_H

#include <stdatomic.h>

#include "control/wait.h"

struct lp_election {
    const lpcoll_options *options;
    const atomic_bool *cancelled;
    int rank;
    int size;
    double timeout; /* seconds to wait for a rank that is alive, but is not taking part yet */

    /* Zero at first. */
    int leader;
    uint64_t calls_finished;
    int *sockets;               /* by rank, or -1 */
    int32_t *heard;             /* by rank, in the latest step */
    struct lp_rank_set reached; /* whether or not they took part in time */
    struct lp_waiter waiter;

    /* The outcome. */
    uint8_t *is_member; /* by rank */
    uint64_t completed; /* the fewest calls that any member has finished */
};

/* For how many seconds a member may keep the others waiting in any later step. */
double lp_election_step_seconds(const struct lp_election *election);

/* At most once for a monitor, which is not needed afterwards. Free it even after a failure. */
lpcoll_result lp_election_hold(struct lp_election *election, struct lp_monitor *monitor,
                               uint64_t calls_finished);

/* Among the members, through their leader, and only once. LPCOLL_PENDING if one of them is lost:
 * then repeat the election, and try again. */
lpcoll_result lp_election_allgather(struct lp_election *election, const void *mine, void *all,
                                    size_t bytes);

lpcoll_result lp_election_repeat(struct lp_election *election);

void lp_election_free(struct lp_election *election);

#endif
