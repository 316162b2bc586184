/* Each pair's socket on each payload channel, and any further ones for its rails.
 *
 * Nothing here blocks or locks; the monitor serializes access. */
#ifndef LP_CONTROL_SOCKETS_H
#define LP_CONTROL_SOCKETS_H

#include <sys/queue.h>

#include "bootstrap/connector.h"

struct lp_socket {
    int fd; /* -1 while there is none */
    bool dialled;
};

struct lp_sockets {
    int rank;
    int size;
    struct lp_socket (*to)[LP_PAYLOAD_CHANNELS]; /* by peer; for free() */
    SLIST_HEAD(, lp_rail_socket) rails;
};

lpcoll_result lp_sockets_init(struct lp_sockets *sockets, int rank, int size);
void lp_sockets_close(struct lp_sockets *sockets);

/* Starts connecting, unless the pair has. */
lpcoll_result lp_sockets_dial(struct lp_sockets *sockets, struct lp_connector *connector, int peer,
                              enum lp_channel channel);

/* Takes ownership of `fd`. */
void lp_sockets_add(struct lp_sockets *sockets, struct lp_connection connection, int fd);

/* LPCOLL_PENDING while there is none, and LPCOLL_ERROR_PEER, unrecorded, if its dial has failed. */
lpcoll_result lp_sockets_find_rail(const struct lp_sockets *sockets,
                                   struct lp_connection connection, int *fd);

/* Whether a failed dial to `peer` means that it is lost. */
bool lp_sockets_need_peer(const struct lp_sockets *sockets, int peer);

#endif
