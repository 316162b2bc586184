/* How the survivors of a failure agree on who they are.
 *
 * Each probes all others, to learn which are taking part (membership.h). Each then gives its one
 * vote to the lowest rank that takes part, and a rank with a quorum of votes announces its voters
 * as the members. Any two quorums share a rank, so there are never two announcements, whatever each
 * rank has seen of the others. */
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
    int *sockets; /* by rank: the leader's to its voters, a voter's to its leader; else -1 */
    struct lp_waiter waiter;

    /* The outcome. */
    uint8_t *is_member; /* by rank */
    uint64_t completed; /* the fewest calls that any member has finished */
};

/* At most once for a monitor, which is not needed afterwards. Free it even after a failure. */
lpcoll_result lp_election_hold(struct lp_election *election, struct lp_monitor *monitor,
                               uint64_t calls_finished);

/* Among the members, through their leader. */
lpcoll_result lp_election_allgather(struct lp_election *election, const void *mine, void *all,
                                    size_t bytes);

void lp_election_free(struct lp_election *election);

#endif
