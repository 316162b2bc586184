#include "transport/tcp/state.h"

#include <errno.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/socket.h"
#include "base/tls.h"

lpcoll_result lp_tcp_stalled_or_broken(const struct tcp *tcp, int peer, ssize_t moved)
{
    if (moved < 0 && (errno == EAGAIN || errno == EINTR))
        return LPCOLL_PENDING;
    if (moved < 0 && errno == EBADMSG)
        return lp_tls_fail_corrupt(tcp->rank, peer);
    const char *how = "was closed";
    const char *cause = "";
    if (moved < 0 && lp_socket_was_reset(errno)) {
        how = "was reset";
    } else if (moved < 0 && errno != EPIPE) {
        how = "failed: ";
        cause = strerror(errno);
    }
    return lp_fail(LPCOLL_ERROR_PEER, peer, "the connection between ranks %d and %d %s%s",
                   LP_MIN(tcp->rank, peer), LP_MAX(tcp->rank, peer), how, cause);
}

lpcoll_result lp_tcp_take_packet(struct tcp *tcp, struct packet **packet)
{
    *packet = STAILQ_FIRST(&tcp->spare);
    if (*packet) {
        STAILQ_REMOVE_HEAD(&tcp->spare, link);
        tcp->spare_count--;
        return LPCOLL_SUCCESS;
    }
    /* Unlike lp_allocate, this leaves the pages alone, of which small frames touch only one. */
    *packet = calloc(1, sizeof **packet);
    if (*packet)
        return LPCOLL_SUCCESS;
    lp_fail_errno("cannot allocate a buffer for TCP (see ulimit -v and the job's memory limit)");
    return LPCOLL_ERROR_SYSTEM;
}

void lp_tcp_return_packet(struct tcp *tcp, struct packet *packet)
{
    if (tcp->independent_peers && tcp->spare_count >= 2 * POOL_PACKETS) {
        free(packet);
        return;
    }
    STAILQ_INSERT_HEAD(&tcp->spare, packet, link);
    tcp->spare_count++;
}

bool lp_tcp_has_room(const struct tcp *tcp, const struct transfers *transfers)
{
    return transfers->count < POOL_PACKETS || tcp->independent_peers;
}

void lp_tcp_list_transfer(struct transfers *transfers, struct transfer *transfer)
{
    LIST_INSERT_HEAD(&transfers->list, transfer, link);
    transfers->count++;
}

void lp_tcp_begin_transfer(struct transfers *transfers, struct transfer *transfer,
                           struct packet *packet)
{
    if (!transfer->batch)
        lp_tcp_list_transfer(transfers, transfer);
    transfer->packet = packet;
    transfer->moved = 0;
}

struct packet *lp_tcp_end_transfer(struct transfers *transfers, struct transfer *transfer)
{
    struct packet *packet = transfer->packet;
    transfer->packet = NULL;
    LIST_REMOVE(transfer, link);
    transfers->count--;
    return packet;
}

void lp_tcp_end_batch(struct tcp *tcp, struct transfer *out)
{
    free(out->batch);
    out->batch = NULL;
    if (!out->packet)
        lp_tcp_end_transfer(&tcp->out, out);
}
