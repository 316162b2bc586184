/* The attempts at one connection: which of the peer's addresses to try when, and how they have
 * fared. The connector makes them.
 *
 * Addresses are tried in order, starting on the next when one is slow or fails, and each is tried
 * again until the dial is cancelled. */
#ifndef LP_BOOTSTRAP_DIAL_H
#define LP_BOOTSTRAP_DIAL_H

#include <sys/queue.h>

#include "bootstrap/peers.h"

enum lp_channel {
    LP_DATA_CHANNEL,       /* for collectives */
    LP_P2P_CHANNEL,        /* for sends and receives */
    LP_MEMBERSHIP_CHANNEL, /* for the survivors of a failure */
    LP_CONTROL_CHANNEL,
    LP_CHANNEL_COUNT,
};

enum { LP_PAYLOAD_CHANNELS = LP_MEMBERSHIP_CHANNEL, LP_PAIR_CHANNELS = LP_CONTROL_CHANNEL };

/* Which of a rank's connections. */
struct lp_connection {
    int peer;
    enum lp_channel channel;
    int rail; /* 0, but for a pair's further sockets on a payload channel */
};

/* Times are running time. */
struct lp_route {
    struct lp_handshake *attempt; /* or NULL */
    double accepted_at;           /* that attempt; 0 if it is not */
    int outcome;                  /* the errno of the latest attempt to fail; or 0 */
    double next_attempt;
};

struct lp_dial {
    LIST_ENTRY(lp_dial) link;
    struct lp_connector *connector;
    const struct lp_peers *peers;
    struct lp_connection connection;
    struct lp_address source; /* of a rail */
    struct lp_addresses addresses;
    struct lp_route routes[LP_MAX_ADDRESSES]; /* by address */
    uint32_t started;                         /* routes */
    double began, next_start;
    bool sent_key; /* on one route, so no other may */
};

/* Whether it is time for an attempt on that route. Ask for each in order. */
bool lp_dial_is_due(struct lp_dial *dial, uint32_t route);

void lp_dial_note_accepted(struct lp_dial *dial, struct lp_route *route);
void lp_dial_note_failure(struct lp_dial *dial, struct lp_route *route, int cause);

struct lp_dial_status {
    double seconds;
    bool accepted; /* by a host, whose process has yet to answer; the rest are then false */
    bool refused;  /* the peer does not listen, at any address that leads somewhere */
    bool failed;   /* at all addresses: at once, or by silence for two minutes */
};

struct lp_dial_status lp_dial_status(const struct lp_dial *dial);

/* Records why it has not connected, as LPCOLL_ERROR_PEER. */
void lp_dial_explain(const struct lp_dial *dial);

#endif
