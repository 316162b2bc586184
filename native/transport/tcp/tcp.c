/* Frames on the pair's TCP connection, each behind its length. `ipoib` is the same transport on a
 * connection that runs over an InfiniBand interface. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>

#include "base/error.h"
#include "transport/table.h"
#include "transport/tcp/receive.h"
#include "transport/tcp/send.h"

/* A test frame may have got only half-way. */
static void tcp_withdraw(struct lp_transport *self, int peer)
{
    struct tcp *tcp = tcp_of(self);
    struct connection *connection = &tcp->connections[peer];
    if (connection->out.batch)
        lp_tcp_end_batch(tcp, &connection->out);
    if (connection->out.packet)
        lp_tcp_return_packet(tcp, lp_tcp_end_transfer(&tcp->out, &connection->out));
    if (connection->in.packet)
        lp_tcp_return_packet(tcp, lp_tcp_end_transfer(&tcp->in, &connection->in));
    while (!STAILQ_EMPTY(&connection->lent))
        lp_tcp_release(self, peer);
}

static void tcp_close(struct lp_transport *self)
{
    struct tcp *tcp = tcp_of(self);
    for (int peer = 0; peer < tcp->size; peer++)
        tcp_withdraw(self, peer);
    for (struct packet *packet; (packet = STAILQ_FIRST(&tcp->spare)); free(packet))
        STAILQ_REMOVE_HEAD(&tcp->spare, link);
    free(tcp->next_out);
    free(tcp->connections);
    free(tcp);
}

static lpcoll_result tcp_open(const struct lp_transport_config *config, struct lp_transport **self)
{
    struct tcp *tcp = lp_allocate(1, sizeof *tcp);
    if (!tcp)
        return LPCOLL_ERROR_SYSTEM;
    tcp->base.ops = &lp_transport_tcp;
    STAILQ_INIT(&tcp->spare);
    tcp->independent_peers = config->independent_peers;
    /* Most pages of these stay untouched in a large job. */
    tcp->connections = calloc((size_t)config->size, sizeof *tcp->connections);
    if (!tcp->connections) {
        lp_fail_errno("cannot allocate buffers for TCP (see ulimit -v and the job's memory limit)");
        free(tcp);
        return LPCOLL_ERROR_SYSTEM;
    }
    tcp->rank = config->rank;
    tcp->size = config->size;
    *self = &tcp->base;
    return LPCOLL_SUCCESS;
}

static lpcoll_result ipoib_open(const struct lp_transport_config *config,
                                struct lp_transport **self)
{
    LP_TRY(tcp_open(config, self));
    (*self)->ops = &lp_transport_ipoib;
    return LPCOLL_SUCCESS;
}

/* BBR takes the first write that outruns it for the link's rate, and from then on paces by a timer.
 * On a fast link that costs more than batches save. */
static bool is_paced(int fd)
{
    char name[16] = "";
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name - 1});
    return strncmp(name, "bbr", 3) == 0;
}

static lpcoll_result tcp_offer(struct lp_transport *self, int peer,
                               const struct lp_pair_socket *socket, struct lp_offer *mine)
{
    (void)mine;
    if (self->ops == &lp_transport_ipoib && !socket->infiniband)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "the pair is not connected through an InfiniBand interface");
    struct connection *connection = &tcp_of(self)->connections[peer];
    *connection = (struct connection){socket->fd, .out.peer = peer, .in.peer = peer};
    connection->takes_batches = !is_paced(socket->fd);
    STAILQ_INIT(&connection->lent);
    return LPCOLL_SUCCESS;
}

static lpcoll_result tcp_connect(struct lp_transport *self, int peer, const struct lp_offer *theirs)
{
    (void)self, (void)peer, (void)theirs;
    return LPCOLL_SUCCESS;
}

static struct lp_delivery tcp_delivery(struct lp_transport *self, int peer)
{
    return lp_socket_delivery(tcp_of(self)->connections[peer].fd);
}

static void ipoib_describe(FILE *report)
{
    fputs("needs an interface that is marked (InfiniBand) below; if the host has a card but no "
          "such interface, load ib_ipoib and give ib0 an address\n",
          report);
}

#define TCP_FUNCTIONS                                                                              \
    .sends_on_socket = true, .offer = tcp_offer, .connect = tcp_connect, .withdraw = tcp_withdraw, \
    .close = tcp_close, .acquire = lp_tcp_acquire, .commit = lp_tcp_commit,                        \
    .commit_iovec = lp_tcp_commit_iovec, .receive = lp_tcp_receive, .release = lp_tcp_release,     \
    .unpin = lp_tcp_unpin, .peek = lp_tcp_peek, .receive_into = lp_tcp_receive_into,               \
    .progress = lp_tcp_progress, .is_drained = lp_tcp_is_drained, .delivery = tcp_delivery,        \
    .arm_receive = lp_tcp_arm_receive, .arm_send = lp_tcp_arm_send

const struct lp_transport_ops lp_transport_tcp = {
    .name = "tcp",
    .fabric = LP_AVOID_INFINIBAND,
    .open = tcp_open,
    TCP_FUNCTIONS,
};
const struct lp_transport_ops lp_transport_ipoib = {
    .name = "ipoib",
    .fabric = LP_ONLY_INFINIBAND,
    .open = ipoib_open,
    .describe = ipoib_describe,
    TCP_FUNCTIONS,
};
