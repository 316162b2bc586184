#include "mail/lines.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/fd.h"

/* Frames that travel outside the socket may arrive a little after it has closed. */
static const double hang_up_grace = 1.0;

lpcoll_result lp_lines_init(struct lp_lines *lines, const struct lp_engine *engine)
{
    size_t size = (size_t)engine->topology.size;
    size_t most_events = 2 * size + LP_TRANSPORT_COUNT + 1;
    *lines = (struct lp_lines){.engine = engine,
                               .to = lp_allocate(size, sizeof *lines->to),
                               .events = lp_allocate(most_events, sizeof *lines->events),
                               .event_peers = lp_allocate(most_events, sizeof(int))};
    return lines->to && lines->events && lines->event_peers ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

void lp_lines_close(struct lp_lines *lines)
{
    for (int i = 0; i < lines->transport_count; i++)
        lines->transports[i]->ops->close(lines->transports[i]);
    free(lines->to);
    free(lines->events);
    free(lines->event_peers);
    *lines = (struct lp_lines){0};
}

/* ---- Connecting ---- */

lpcoll_result lp_lines_want(struct lp_lines *lines, int peer)
{
    if (lines->to[peer].state != LP_LINE_UNUSED)
        return LPCOLL_SUCCESS;
    lines->to[peer].state = LP_LINE_DIALLED;
    return lp_monitor_dial(lines->engine->monitor, peer, LP_MAIL_CHANNEL);
}

static lpcoll_result find_transport(struct lp_lines *lines, int peer)
{
    const struct lp_engine *engine = lines->engine;
    const struct lp_transport_ops *ops = engine->links.to[peer].transport->ops;
    int i = 0;
    while (i < lines->transport_count && lines->transports[i]->ops != ops)
        i++;
    if (i == lines->transport_count) {
        struct lp_transport_config config = {engine->rank, engine->topology.size,
                                             engine->topology.host_of, .named = true};
        LP_TRY(ops->open(&config, &lines->transports[i]));
        lines->transport_count++;
    }
    lines->to[peer].transport = lines->transports[i];
    return LPCOLL_SUCCESS;
}

/* Each end sends its offer, and then any offer again to say that it has connected. A new socket
 * has room for both. If the peer has gone, reading will find out. */
static void say(const struct lp_line *line, const struct lp_offer *offer)
{
    send(line->fd, offer, sizeof *offer, MSG_NOSIGNAL);
}

static bool hear(struct lp_line *line)
{
    ssize_t got = recv(line->fd, line->heard.bytes + line->heard_bytes,
                       sizeof line->heard - line->heard_bytes, 0);
    if (got == 0 || (got < 0 && errno != EAGAIN))
        line->state = LP_LINE_GONE;
    if (got <= 0)
        return false;
    line->heard_bytes = (line->heard_bytes + (size_t)got) % sizeof line->heard;
    return line->heard_bytes == 0;
}

lpcoll_result lp_lines_advance(struct lp_lines *lines, int peer)
{
    struct lp_line *line = &lines->to[peer];
    if (line->state < LP_LINE_OFFERED) {
        line->fd = lp_monitor_socket(lines->engine->monitor, peer, LP_MAIL_CHANNEL);
        if (line->fd < 0)
            return LPCOLL_SUCCESS;
        LP_TRY(find_transport(lines, peer));
        struct lp_pair_socket socket = {line->fd, line->transport->ops == &lp_transport_ipoib};
        struct lp_offer mine = {{0}};
        LP_TRY(line->transport->ops->offer(line->transport, peer, &socket, &mine));
        say(line, &mine);
        line->state = LP_LINE_OFFERED;
    }
    if (line->state == LP_LINE_OFFERED && hear(line)) {
        LP_TRY(line->transport->ops->connect(line->transport, peer, &line->heard));
        say(line, &line->heard);
        line->state = LP_LINE_CONNECTED;
    }
    if (line->state == LP_LINE_CONNECTED && hear(line))
        line->state = LP_LINE_READY;
    return LPCOLL_SUCCESS;
}

/* ---- Receiving ---- */

lpcoll_result lp_lines_receive(struct lp_lines *lines, int peer, struct lp_bytes *frame)
{
    struct lp_line *line = &lines->to[peer];
    lpcoll_result result =
        line->transport->ops->receive(line->transport, peer, &frame->data, &frame->size);
    if (result == LPCOLL_SUCCESS && line->hung_up_at > 0)
        line->hung_up_at = lp_now();

    /* A peer may leave when it is done. That is an error only for a message that needs it. */
    bool broken = result == LPCOLL_ERROR_PEER && lpcoll_last_error_rank() == peer;
    bool drained = result == LPCOLL_PENDING && line->hung_up_at > 0 &&
                   lp_now() - line->hung_up_at > hang_up_grace;
    if (!broken && !drained)
        return result;
    line->state = LP_LINE_GONE;
    return LPCOLL_PENDING;
}

/* ---- Sleeping ---- */

static struct pollfd *next_event(struct lp_lines *lines, int hang_up_of)
{
    lines->event_peers[lines->event_count] = hang_up_of;
    return &lines->events[lines->event_count++];
}

lpcoll_result lp_lines_arm(struct lp_lines *lines)
{
    const struct lp_engine *engine = lines->engine;
    lines->event_count = 0;
    *next_event(lines, LP_NO_RANK) =
        (struct pollfd){lp_monitor_doorbell(engine->monitor, LP_MAIL_CHANNEL), POLLIN, 0};
    for (int peer = 0; peer < engine->topology.size; peer++) {
        const struct lp_line *line = &lines->to[peer];
        if (line->state == LP_LINE_OFFERED || line->state == LP_LINE_CONNECTED)
            *next_event(lines, LP_NO_RANK) = (struct pollfd){line->fd, POLLIN, 0};
        if (line->state != LP_LINE_READY)
            continue;
        LP_TRY(line->transport->ops->arm(line->transport, peer, next_event(lines, LP_NO_RANK)));
        if (line->hung_up_at == 0)
            *next_event(lines, peer) = (struct pollfd){line->fd, POLLRDHUP, 0};
    }
    for (int i = 0; i < lines->transport_count; i++) {
        struct lp_transport *transport = lines->transports[i];
        LP_TRY(transport->ops->arm(transport, LP_SENDING, next_event(lines, LP_NO_RANK)));
    }
    return LPCOLL_SUCCESS;
}

void lp_lines_sleep(struct lp_lines *lines, int milliseconds)
{
    if (poll(lines->events, lines->event_count, milliseconds) > 0) {
        if (lines->events[0].revents)
            lp_doorbell_clear(lines->events[0].fd);
        for (nfds_t i = 0; i < lines->event_count; i++) {
            if (lines->events[i].revents && lines->event_peers[i] != LP_NO_RANK)
                lines->to[lines->event_peers[i]].hung_up_at = lp_now();
        }
    }
    for (int i = 0; i < lines->transport_count; i++) {
        if (lines->transports[i]->ops->disarm)
            lines->transports[i]->ops->disarm(lines->transports[i]);
    }
}
