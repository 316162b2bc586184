/* Each pair's one socket on each payload channel.
 *
 * Nothing here blocks or locks; the monitor serializes access. */
#ifndef LP_CONTROL_SOCKETS_H
#define LP_CONTROL_SOCKETS_H

#include "bootstrap/connector.h"

struct lp_socket {
    int fd; /* -1 while there is none */
    bool dialled;
};

struct lp_sockets {
    int rank;
    int size;
    struct lp_socket (*to)[LP_PAYLOAD_CHANNELS]; /* by peer; for free() */
};

lpcoll_result lp_sockets_init(struct lp_sockets *sockets, int rank, int size);
void lp_sockets_close(struct lp_sockets *sockets);

/* Starts connecting, unless the pair has. */
lpcoll_result lp_sockets_dial(struct lp_sockets *sockets, struct lp_connector *connector, int peer,
                              enum lp_channel channel);

/* Takes ownership of `fd`. */
void lp_sockets_add(struct lp_sockets *sockets, int peer, enum lp_channel channel, int fd);

/* Whether a failed dial to `peer` means that it is lost. */
bool lp_sockets_need_peer(const struct lp_sockets *sockets, int peer);

#endif
