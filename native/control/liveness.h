/* Keeps the control links connected, and judges what the end of one, or its silence, means.
 *
 * A connection that ends proves nothing: a box on the way may have reset it. So both ends dial
 * again, and go on until the rank is known to have closed or died.
 * Silence is that of a host, whose kernel answers keepalive probes also for a stopped process.
 *
 * Nothing here blocks or locks; the monitor serializes access. */
#ifndef LP_CONTROL_LIVENESS_H
#define LP_CONTROL_LIVENESS_H

#include "control/search.h"

struct lp_liveness {
    const struct lp_peers *peers;
    const lpcoll_options *options;
    struct lp_gossip *gossip;
    struct lp_sockets *sockets;

    /* Zero at first. */
    double next_count; /* of silence, on the clock of lp_now() */
    struct lp_search search;
    char warning[LP_MESSAGE_BYTES]; /* for the caller to log and clear */
};

/* Starts connecting the links. Close it even after a failure. */
lpcoll_result lp_liveness_start(struct lp_liveness *liveness);
void lp_liveness_close(struct lp_liveness *liveness);

/* Takes ownership of the socket. */
lpcoll_result lp_liveness_add(struct lp_liveness *liveness, const struct lp_connected *connected);

/* For a neighbour that asks for it. */
lpcoll_result lp_liveness_reconnect(struct lp_liveness *liveness, int peer);

/* Call it after anything has happened. Lowers *seconds to when it is due again. */
lpcoll_result lp_liveness_advance(struct lp_liveness *liveness, double *seconds);

/* A rank other than `excused` whose link has never been up, or LP_NO_RANK. */
int lp_liveness_missing_neighbour(const struct lp_liveness *liveness, int excused);

#endif
