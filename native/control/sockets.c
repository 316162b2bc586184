#include "control/sockets.h"

#include "base/error.h"
#include "base/fd.h"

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

void lp_sockets_add(struct lp_sockets *sockets, int peer, enum lp_channel channel, int fd)
{
    struct lp_socket *socket = &sockets->to[peer][channel];
    if (socket->fd < 0)
        socket->fd = fd;
    else
        lp_fd_close(&fd);
}

/* A peer may connect, send and leave while it is still being asked to dial back. */
bool lp_sockets_need_peer(const struct lp_sockets *sockets, int peer)
{
    const struct lp_socket *data = &sockets->to[peer][LP_DATA_CHANNEL];
    return sockets->to[peer][LP_P2P_CHANNEL].fd < 0 || (data->dialled && data->fd < 0);
}
