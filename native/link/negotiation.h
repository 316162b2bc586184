/* How one pair of ranks agrees on a transport. Nothing here blocks.
 *
 * The pair tries the transports in order of preference. For each it goes through the same rounds,
 * each of which ends with a report from both ends, and it goes on to the next round only if neither
 * refuses. So both ends always reach the same choice. */
#ifndef LP_LINK_NEGOTIATION_H
#define LP_LINK_NEGOTIATION_H

#include "control/monitor.h"
#include "link/transports.h"

enum lp_negotiation_state {
    LP_NEGOTIATION_OFFER,
    LP_NEGOTIATION_CONNECT,
    LP_NEGOTIATION_PROBE,
    LP_NEGOTIATION_AGREED,
    LP_NEGOTIATION_PEER_GONE,
};

struct lp_negotiation_report {
    char refusal[640]; /* empty if this end is willing */
    struct lp_offer offer;
};

struct lp_negotiation {
    const struct lp_peers *peers;
    struct lp_monitor *monitor;
    struct lp_transport_set *transports;
    int peer;
    char **passed_over; /* gets a line for each transport that was refused */

    /* Zero at first. */
    enum lp_negotiation_state state;
    int kind;                       /* being tried, or agreed on */
    struct lp_transport *transport; /* NULL unless this end's offer stands */
    struct lp_pair_socket socket;
    bool probing; /* this end has nothing to report yet */
    bool probe_sent;
    double probe_deadline;
    struct lp_negotiation_report mine, theirs;
    size_t sent, received; /* bytes of those */
};

/* Makes the first offer, on the pair's socket. */
lpcoll_result lp_negotiation_begin(struct lp_negotiation *negotiation, int fd);

/* Sets *progressed if a round has ended. Fails if the last transport has been refused. */
lpcoll_result lp_negotiation_advance(struct lp_negotiation *negotiation, bool *progressed);

/* Appends what it waits for: at most two events. */
lpcoll_result lp_negotiation_arm(const struct lp_negotiation *negotiation, struct pollfd *events,
                                 size_t *count);

/* Takes back this end's offer, if one stands. */
void lp_negotiation_withdraw(struct lp_negotiation *negotiation);

#endif
