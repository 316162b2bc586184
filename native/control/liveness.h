/* Keeps the control links connected, and judges what the end of one, or its silence, means.
 *
 * A connection that ends proves nothing: a box on the way may have reset it. So both ends dial
 * again, and a rank is given up only if it does not listen any more, or has closed its end.
 * Silence is that of a host, whose kernel answers keepalive probes also for a stopped process.
 *
 * Nothing here blocks or locks; the monitor serializes access. */
#ifndef LP_CONTROL_LIVENESS_H
#define LP_CONTROL_LIVENESS_H

#include "bootstrap/connector.h"
#include "control/gossip.h"

/* A rank whose neighbours have all gone dials the others in turn, for one that is still there. */
struct lp_search {
    int passed; /* how many ranks, from the next one on */
    struct lp_dial *dial;
    double began, ended; /* in running time; 0 before that */
};

struct lp_liveness {
    const struct lp_peers *peers;
    const lpcoll_options *options;
    struct lp_connector *connector;
    struct lp_gossip *gossip;

    /* Zero at first. */
    double next_count; /* of silence, on the clock of lp_now() */
    struct lp_search search;
    bool is_alone;                  /* all other ranks are gone */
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

/* ---- For all dials ---- */

/* How often a dial is looked after. */
#define LP_DIAL_TICK_SECONDS 0.05
/* How long a rank that cannot be reached has to dial in turn. */
#define LP_DIAL_BACK_SECONDS 3.0

/* Asks the peer to dial too, if this dial is in vain and *next_request has come. */
void lp_request_dial_if_due(struct lp_gossip *gossip, struct lp_connection connection,
                            struct lp_dial_status status, double *next_request);

/* Reports the dial's peer as lost, for want of a way to it. */
void lp_report_unreachable(struct lp_gossip *gossip, const struct lp_dial *dial);

#endif
