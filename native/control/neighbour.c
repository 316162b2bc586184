#include "control/neighbour.h"

#include <errno.h>
#include <string.h>

#include "base/fd.h"
#include "base/socket.h"
#include "base/stream.h"

void lp_neighbour_attach(struct lp_neighbour *neighbour, int fd, uint32_t serial)
{
    lp_socket_abort(&neighbour->fd); /* a close would look like a death, if it came first */
    neighbour->fd = fd;
    neighbour->in_use = false;
    neighbour->serial = serial;
    neighbour->cause = 0;
    neighbour->received_bytes = neighbour->unsent_bytes = 0;
}

bool lp_neighbour_flush(struct lp_neighbour *neighbour)
{
    if (neighbour->fd < 0 || neighbour->cause)
        return false;
    if (neighbour->unsent_bytes == 0)
        return true;
    const char *end = (const char *)(&neighbour->outgoing + 1);
    ssize_t sent =
        lp_stream_send(neighbour->fd, end - neighbour->unsent_bytes, neighbour->unsent_bytes);
    if (sent > 0)
        neighbour->unsent_bytes -= (size_t)sent;
    else if (errno != EAGAIN) /* the kernel tells only once; the link is still read to its end */
        neighbour->cause = errno;
    return neighbour->unsent_bytes == 0;
}

void lp_neighbour_send(struct lp_neighbour *neighbour, enum lp_control_kind kind, const void *body,
                       size_t bytes)
{
    memset(&neighbour->outgoing, 0, sizeof neighbour->outgoing);
    neighbour->outgoing.kind = kind;
    memcpy(&neighbour->outgoing.notice, body, bytes);
    neighbour->unsent_bytes = sizeof neighbour->outgoing;
    lp_neighbour_flush(neighbour);
}

static enum lp_link_end classify_end(const struct lp_neighbour *neighbour)
{
    if (!neighbour->in_use)
        return LP_END_UNCLEAR;
    if (neighbour->cause == 0 || neighbour->cause == EPIPE) /* a reset that followed the close */
        return LP_CLOSED_BY_PEER;
    bool is_plain = neighbour->cause == ECONNRESET && !lp_socket_has_unacknowledged(neighbour->fd);
    return is_plain ? LP_RESET : LP_END_UNCLEAR;
}

struct lp_control_message *lp_neighbour_receive(struct lp_neighbour *neighbour)
{
    while (neighbour->fd >= 0) {
        ssize_t got = lp_stream_receive(neighbour->fd,
                                        (char *)&neighbour->incoming + neighbour->received_bytes,
                                        sizeof neighbour->incoming - neighbour->received_bytes);
        if (got < 0 && errno == EAGAIN)
            return NULL;
        if (got <= 0) {
            if (got < 0 && neighbour->cause == 0)
                neighbour->cause = errno;
            neighbour->end = classify_end(neighbour);
            lp_fd_close(&neighbour->fd);
            return NULL;
        }
        neighbour->received_bytes += (size_t)got;
        if (neighbour->received_bytes == sizeof neighbour->incoming) {
            neighbour->received_bytes = 0;
            neighbour->in_use = true;
            return &neighbour->incoming;
        }
    }
    return NULL;
}
