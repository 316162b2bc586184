/* Makes authenticated TCP connections between ranks, without ever blocking.
 *
 * A dial tries the peer's addresses in order, starting on the next when one is slow or fails. The
 * handshake proves to each end that the other holds this job's peer info, so a wrong host at a
 * right address, or an outsider at a listener, neither joins nor delays the job. */
#ifndef LP_BOOTSTRAP_CONNECTOR_H
#define LP_BOOTSTRAP_CONNECTOR_H

#include "bootstrap/peers.h"

enum lp_channel {
    LP_DATA_CHANNEL, /* for collectives */
    LP_P2P_CHANNEL,  /* for sends and receives */
    LP_CONTROL_CHANNEL,
    LP_DIAL_BACK_CHANNEL,  /* asks the peer to dial the p2p channel */
    LP_MEMBERSHIP_CHANNEL, /* for the survivors of a failure */
    LP_CHANNEL_COUNT,
};

enum { LP_PAYLOAD_CHANNELS = LP_CONTROL_CHANNEL };

/* Which of a rank's connections. */
struct lp_connection {
    int peer;
    enum lp_channel channel;
    int rail; /* 0, but for a pair's further sockets on a payload channel */
};

struct lp_connector;

struct lp_connector_handler {
    /* Takes ownership of `fd`, which is -1 if a rail's dial has failed. `dialled` says whether this
     * end is the client. */
    void (*connected)(void *context, struct lp_connection connection, int fd, bool dialled);
    /* Another dial failed, or a connection could not be accepted: see lp_error_last(). */
    void (*failed)(void *context);
    void *context;
};

lpcoll_result lp_connector_create(const struct lp_peers *peers, struct lp_connector_handler handler,
                                  struct lp_connector **connector);
void lp_connector_destroy(struct lp_connector *connector);

/* The dial starts at the next lp_connector_advance. */
lpcoll_result lp_connector_dial(struct lp_connector *connector, int peer, enum lp_channel channel);

/* The same for a rail, from one of this rank's addresses to one of the peer's. */
lpcoll_result lp_connector_dial_rail(struct lp_connector *connector,
                                     struct lp_connection connection, const struct lp_address *from,
                                     const struct lp_address *to);

/* Call advance when this descriptor is readable, and after at most the milliseconds that advance
 * last returned (-1 for no limit). */
int lp_connector_fd(const struct lp_connector *connector);
int lp_connector_advance(struct lp_connector *connector);

#endif
