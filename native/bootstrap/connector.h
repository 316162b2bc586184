/* Makes authenticated TCP connections between ranks, without ever blocking.
 *
 * The handshake (hello.h) proves to each end that the other holds this job's peer info, so a wrong
 * host at a right address, or an outsider at a listener, neither joins nor delays the job.
 *
 * Either end of a pair may dial, or both. A connection counts once the higher rank has taken it,
 * which it does just once for each channel but the control channel. */
#ifndef LP_BOOTSTRAP_CONNECTOR_H
#define LP_BOOTSTRAP_CONNECTOR_H

#include "bootstrap/dial.h"

struct lp_connected {
    struct lp_connection connection;
    int fd;
    bool is_client;
    int keepalive;   /* the seconds that all sockets have */
    uint32_t serial; /* the same at both ends, and greater for a later one */
};

struct lp_connector;

struct lp_connector_handler {
    /* Takes ownership of the socket, and must set the keepalive of a control link. A dial that it
     * has come from still needs cancelling. */
    void (*connected)(void *context, const struct lp_connected *connected);
    /* This rank has run out of descriptors or memory: see lp_error_last(). */
    void (*failed)(void *context);
    void *context;
};

/* `keepalive` is in seconds, or 0 for the usual. */
lpcoll_result lp_connector_create(const struct lp_peers *peers, int keepalive,
                                  struct lp_connector_handler handler,
                                  struct lp_connector **connector);

/* For when the peers have opened their port since. */
lpcoll_result lp_connector_watch_listeners(struct lp_connector *connector);

/* Its dials end with it. */
void lp_connector_destroy(struct lp_connector *connector);

/* Call advance when this descriptor is readable. */
int lp_connector_fd(const struct lp_connector *connector);
void lp_connector_advance(struct lp_connector *connector);

/* Call this after a new dial, and often while there are any. */
void lp_connector_start_attempts(struct lp_connector *connector);
bool lp_connector_has_dials(const struct lp_connector *connector);

/* ---- Dials ---- */

/* Unless *dial exists already. */
lpcoll_result lp_connector_dial(struct lp_connector *connector, int peer, enum lp_channel channel,
                                struct lp_dial **dial);

/* The same for a rail, from one of this rank's addresses to one of the peer's. Only one end may. */
lpcoll_result lp_connector_dial_rail(struct lp_connector *connector,
                                     struct lp_connection connection, const struct lp_address *from,
                                     const struct lp_address *to, struct lp_dial **dial);

/* Sets *dial to NULL, which it may be. A connection that the peer may have taken still comes. */
void lp_connector_cancel(struct lp_dial **dial);

#endif
