/* Each pair's socket on each channel but the control channel, and any further ones for its rails.
 *
 * A rank that wants one dials. If that is in vain, it asks the peer to dial, over the control
 * links.
 *
 * Nothing here blocks or locks; the monitor serializes access. */
#ifndef LP_CONTROL_SOCKETS_H
#define LP_CONTROL_SOCKETS_H

#include "bootstrap/connector.h"
#include "control/gossip.h"

struct lp_socket {
    int fd; /* -1 while there is none */
    bool is_client;
    bool has_connected;         /* it may have been handed over since */
    bool is_unreachable;        /* its dial was given up */
    struct lp_pending *pending; /* or NULL */
};

struct lp_sockets {
    struct lp_connector *connector;
    struct lp_gossip *gossip;
    struct lp_socket (*to)[LP_PAIR_CHANNELS]; /* by peer; for free() */
    LIST_HEAD(, lp_pending) pending;
    SLIST_HEAD(, lp_rail_socket) rails;
};

/* The connector may be set later. */
lpcoll_result lp_sockets_init(struct lp_sockets *sockets, struct lp_gossip *gossip);
void lp_sockets_close(struct lp_sockets *sockets);

/* These start connecting, unless the pair has: for this rank, and for a peer that asks for it. */
lpcoll_result lp_sockets_dial(struct lp_sockets *sockets, int peer, enum lp_channel channel);
lpcoll_result lp_sockets_dial_back(struct lp_sockets *sockets, int peer, enum lp_channel channel);

/* Only the end that dialled the pair's socket does so; the other need only wait. */
lpcoll_result lp_sockets_dial_rail(struct lp_sockets *sockets, struct lp_connection connection,
                                   const struct lp_address *from, const struct lp_address *to);

/* Takes ownership of the socket. */
void lp_sockets_add(struct lp_sockets *sockets, const struct lp_connected *connected);

/* Looks after the dials. A payload channel that cannot connect is reported as a loss. */
void lp_sockets_advance(struct lp_sockets *sockets);

/* LPCOLL_PENDING while there is none, and LPCOLL_ERROR_PEER, unrecorded, if its dial has failed. */
lpcoll_result lp_sockets_find_rail(const struct lp_sockets *sockets,
                                   struct lp_connection connection, int *fd);

/* Whether nothing more can come on any of the pair's sockets on that channel. */
bool lp_sockets_are_exhausted(const struct lp_sockets *sockets, int peer, enum lp_channel channel);

/* Of the pair's payload sockets: whether there is any, whether all that there are have hung up, and
 * whether the peer has closed one. */
bool lp_sockets_exist(const struct lp_sockets *sockets, int peer);
bool lp_sockets_have_hung_up(const struct lp_sockets *sockets, int peer);
bool lp_sockets_were_closed(const struct lp_sockets *sockets, int peer);

/* ---- For all dials ---- */

/* How often a dial is looked after. */
#define LP_DIAL_TICK_SECONDS 0.05
/* How long a rank that refuses dials has to dial in turn. */
#define LP_DIAL_BACK_SECONDS 3.0

/* Asks the peer to dial too, if this dial is in vain and *next_request has come. */
void lp_request_dial_if_due(struct lp_gossip *gossip, struct lp_connection connection,
                            struct lp_dial_status status, double *next_request);

/* Reports the dial's peer as lost, for want of a way to it. */
void lp_report_unreachable(struct lp_gossip *gossip, const struct lp_dial *dial);

#endif
