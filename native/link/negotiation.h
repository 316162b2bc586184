/* How one pair of ranks agrees on a transport and its rails. Nothing here blocks.
 *
 * The pair tries the transports in order of preference. For each, the ends swap their lists of
 * paths, and try pairs of those until they have enough rails. All that goes in rounds, each of
 * which ends with a report from both ends. So both always reach the same choice. */
#ifndef LP_LINK_NEGOTIATION_H
#define LP_LINK_NEGOTIATION_H

#include "link/pairing.h"
#include "link/transports.h"
#include "link/trial.h"

enum lp_negotiation_state {
    LP_NEGOTIATION_PATHS,
    LP_NEGOTIATION_TRIAL,
    LP_NEGOTIATION_AGREED,
    LP_NEGOTIATION_PEER_GONE,
};

struct lp_negotiation_report {
    char refusal[640]; /* empty if this end is willing */
    union {
        struct lp_path_list paths;
        struct lp_offer offer;
    };
};

/* What a pair did without, and why: lines for a person. Each text is NULL, or for free(). */
struct lp_link_notes {
    char *passed_over;     /* the better transports */
    unsigned passed_kinds; /* a bit for each of those */
    char *failed_rails;    /* of the transport that it uses */
    int planned_rails;     /* if all had worked */
};

struct lp_negotiation {
    const struct lp_peers *peers;
    struct lp_monitor *monitor;
    struct lp_transport_set *transports;
    struct lp_connection connection;
    struct lp_link_notes *notes;

    /* Zero at first. */
    enum lp_negotiation_state state;
    int kind; /* being tried, or agreed on */
    struct lp_pair_socket socket;
    struct lp_pairing pairing;
    struct lp_rail rails[LP_MOST_RAILS]; /* as many as have worked in the pairing */
    struct lp_trial trial;
    struct lp_error first_refusal; /* of this kind */
    bool working;                  /* this end has nothing to report yet */
    struct lp_negotiation_report mine, theirs;
    size_t sent, received; /* bytes of those */
};

/* Starts on the first transport, on the pair's socket. */
lpcoll_result lp_negotiation_begin(struct lp_negotiation *negotiation, int fd);

/* Sets *progressed if a round has ended. Fails if the last transport has been refused. Call it at
 * least every LP_INTERRUPT_SECONDS. */
lpcoll_result lp_negotiation_advance(struct lp_negotiation *negotiation, bool *progressed);

/* Appends what it waits for: at most two events. */
lpcoll_result lp_negotiation_arm(const struct lp_negotiation *negotiation, struct pollfd *events,
                                 size_t *count);

/* Takes back all that this end has offered. */
void lp_negotiation_withdraw(struct lp_negotiation *negotiation);

#endif
