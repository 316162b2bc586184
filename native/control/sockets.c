#include "control/sockets.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/fd.h"

struct lp_rail_socket {
    SLIST_ENTRY(lp_rail_socket) link;
    struct lp_connection connection;
    int fd;
};

lpcoll_result lp_sockets_init(struct lp_sockets *sockets, int rank, int size)
{
    sockets->to = lp_allocate((size_t)size, sizeof *sockets->to);
    if (!sockets->to)
        return LPCOLL_ERROR_SYSTEM;
    sockets->rank = rank;
    sockets->size = size;
    for (int peer = 0; peer < size; peer++) {
        for (int channel = 0; channel < LP_PAYLOAD_CHANNELS; channel++)
            sockets->to[peer][channel].fd = -1;
    }
    return LPCOLL_SUCCESS;
}

void lp_sockets_close(struct lp_sockets *sockets)
{
    for (int channel = 0; channel < LP_PAYLOAD_CHANNELS; channel++) {
        for (int peer = 0; peer < sockets->size; peer++)
            lp_fd_close(&sockets->to[peer][channel].fd);
    }
    for (struct lp_rail_socket *rail; (rail = SLIST_FIRST(&sockets->rails)); free(rail)) {
        SLIST_REMOVE_HEAD(&sockets->rails, link);
        lp_fd_close(&rail->fd);
    }
}

/* Only the higher rank dials a payload channel, so that a pair never has two connections. */
lpcoll_result lp_sockets_dial(struct lp_sockets *sockets, struct lp_connector *connector, int peer,
                              enum lp_channel channel)
{
    struct lp_socket *socket = &sockets->to[peer][channel];
    if (socket->dialled || socket->fd >= 0)
        return LPCOLL_SUCCESS;
    socket->dialled = true;
    return lp_connector_dial(connector, peer,
                             peer < sockets->rank ? channel : LP_DIAL_BACK_CHANNEL);
}

void lp_sockets_add(struct lp_sockets *sockets, struct lp_connection connection, int fd)
{
    struct lp_socket *socket = &sockets->to[connection.peer][connection.channel];
    struct lp_rail_socket *rail = connection.rail > 0 ? lp_allocate(1, sizeof *rail) : NULL;
    if (rail) {
        *rail = (struct lp_rail_socket){.connection = connection, .fd = fd};
        SLIST_INSERT_HEAD(&sockets->rails, rail, link);
    } else if (connection.rail == 0 && socket->fd < 0) {
        socket->fd = fd;
    } else {
        lp_fd_close(&fd);
    }
}

lpcoll_result lp_sockets_find_rail(const struct lp_sockets *sockets,
                                   struct lp_connection connection, int *fd)
{
    const struct lp_rail_socket *rail = NULL;
    SLIST_FOREACH(rail, &sockets->rails, link)
    {
        if (memcmp(&rail->connection, &connection, sizeof connection) == 0) {
            *fd = rail->fd;
            return rail->fd >= 0 ? LPCOLL_SUCCESS : LPCOLL_ERROR_PEER;
        }
    }
    return LPCOLL_PENDING;
}

/* A peer may connect, send and leave while it is still being asked to dial back. */
bool lp_sockets_need_peer(const struct lp_sockets *sockets, int peer)
{
    const struct lp_socket *data = &sockets->to[peer][LP_DATA_CHANNEL];
    return sockets->to[peer][LP_P2P_CHANNEL].fd < 0 || (data->dialled && data->fd < 0);
}
