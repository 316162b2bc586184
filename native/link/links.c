/* A pair tries the transports in order of preference. For each it goes through the same rounds,
 * each of which ends with a report from both ends, and it goes on to the next round only if neither
 * refuses. So both ends always reach the same choice. */
#include "link/links.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"

static const double probe_seconds = 10.0;

enum round { OFFER, CONNECT, PROBE };

struct report {
    char refusal[640]; /* empty if this end is willing */
    struct lp_offer offer;
};

struct lp_negotiation {
    int peer;
    struct lp_pair_socket socket;
    int kind;                       /* being tried */
    struct lp_transport *transport; /* NULL unless this end's offer stands */
    enum round round;
    bool probing; /* this end has nothing to report yet */
    bool probe_sent;
    double probe_deadline;
    struct report mine, theirs;
    size_t said, heard; /* bytes of those */
};

/* ---- Transports, which are open while a pair uses them or any pair talks ---- */

/* Leaves *transport NULL, with the reason as the latest error, if it is not to be had. That is a
 * failure only if a setting is wrong. */
static lpcoll_result find_transport(struct lp_links *links, int kind,
                                    struct lp_transport **transport)
{
    const struct lp_transport_ops *ops = lp_transports[kind].ops;
    *transport = NULL;
    for (int i = 0; i < links->transport_count; i++) {
        if (links->transports[i]->ops == ops) {
            *transport = links->transports[i];
            return LPCOLL_SUCCESS;
        }
    }
    if (links->unavailable[kind]) {
        lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s", links->unavailable[kind]);
        return LPCOLL_SUCCESS;
    }
    lpcoll_result opened = ops->open(&links->config, &links->transports[links->transport_count]);
    if (opened == LPCOLL_SUCCESS)
        *transport = links->transports[links->transport_count++];
    else if (opened == LPCOLL_ERROR_ARGUMENT || links->size == 1)
        return lp_fail(opened, LP_NO_RANK, "transport %s: %s", ops->name, lpcoll_last_error());
    else
        links->unavailable[kind] = strdup(lpcoll_last_error());
    return LPCOLL_SUCCESS;
}

static void close_unused_transports(struct lp_links *links)
{
    int kept = 0;
    for (int i = 0; i < links->transport_count; i++) {
        struct lp_transport *transport = links->transports[i];
        int kind = 0;
        while (lp_transports[kind].ops != transport->ops)
            kind++;
        if (links->kinds_used & 1U << kind)
            links->transports[kept++] = transport;
        else
            transport->ops->close(transport);
    }
    links->transport_count = kept;
    for (int kind = 0; kind < LP_TRANSPORT_COUNT; kind++) {
        free(links->unavailable[kind]);
        links->unavailable[kind] = NULL;
    }
}

/* ---- This end's part in a round ---- */

static void begin_round(struct lp_negotiation *talk, enum round round)
{
    talk->round = round;
    talk->said = talk->heard = 0;
    memset(&talk->mine, 0, sizeof talk->mine);
}

static void refuse(struct lp_negotiation *talk)
{
    memcpy(talk->mine.refusal, lpcoll_last_error(), sizeof talk->mine.refusal - 1);
}

static bool is_refused(const struct lp_negotiation *talk)
{
    return talk->mine.refusal[0] || (talk->heard == sizeof talk->theirs && talk->theirs.refusal[0]);
}

static lpcoll_result offer(struct lp_links *links, struct lp_negotiation *talk, int kind)
{
    begin_round(talk, OFFER);
    talk->kind = kind;
    struct lp_transport *transport = NULL;
    LP_TRY(find_transport(links, kind, &transport));
    if (transport && transport->ops->offer(transport, talk->peer, &talk->socket,
                                           &talk->mine.offer) == LPCOLL_SUCCESS)
        talk->transport = transport;
    else
        refuse(talk);
    return LPCOLL_SUCCESS;
}

static void withdraw(struct lp_negotiation *talk)
{
    if (talk->transport && talk->transport->ops->withdraw)
        talk->transport->ops->withdraw(talk->transport, talk->peer);
    talk->transport = NULL;
}

static void take_offer(struct lp_negotiation *talk)
{
    begin_round(talk, CONNECT);
    if (talk->transport->ops->connect(talk->transport, talk->peer, &talk->theirs.offer) !=
        LPCOLL_SUCCESS)
        refuse(talk);
}

static void begin_probe(struct lp_negotiation *talk)
{
    begin_round(talk, PROBE);
    talk->probing = true;
    talk->probe_sent = false;
    talk->probe_deadline = lp_now() + probe_seconds;
}

/* One frame each way. */
static lpcoll_result swap_test_frames(struct lp_negotiation *talk)
{
    struct lp_transport *transport = talk->transport;
    if (!talk->probe_sent) {
        void *mine = NULL;
        LP_TRY(transport->ops->acquire(transport, talk->peer, 1, &mine));
        *(char *)mine = 0;
        LP_TRY(transport->ops->commit(transport, talk->peer, 1));
        talk->probe_sent = true;
    }
    const void *theirs = NULL;
    size_t bytes = 0;
    LP_TRY(transport->ops->receive(transport, talk->peer, &theirs, &bytes));
    return transport->ops->release(transport, talk->peer);
}

static void probe(struct lp_negotiation *talk)
{
    lpcoll_result result = is_refused(talk) ? LPCOLL_SUCCESS : swap_test_frames(talk);
    if (result == LPCOLL_PENDING && lp_now() > talk->probe_deadline)
        result = lp_fail(LPCOLL_ERROR_PEER, talk->peer, "a test frame did not get through in %g s",
                         probe_seconds);
    if (result > LPCOLL_PENDING)
        refuse(talk);
    talk->probing = result == LPCOLL_PENDING;
}

/* ---- Reports; these two return false if the peer has gone ---- */

static bool say(struct lp_negotiation *talk)
{
    if (talk->probing || talk->said == sizeof talk->mine)
        return true;
    ssize_t sent = send(talk->socket.fd, (char *)&talk->mine + talk->said,
                        sizeof talk->mine - talk->said, MSG_NOSIGNAL);
    talk->said += sent > 0 ? (size_t)sent : 0;
    return sent >= 0 || errno == EAGAIN;
}

/* Never reads past the report, since the peer's first frames may follow the last. */
static bool hear(struct lp_negotiation *talk)
{
    if (talk->heard == sizeof talk->theirs)
        return true;
    ssize_t got = recv(talk->socket.fd, (char *)&talk->theirs + talk->heard,
                       sizeof talk->theirs - talk->heard, 0);
    talk->heard += got > 0 ? (size_t)got : 0;
    talk->theirs.refusal[sizeof talk->theirs.refusal - 1] = '\0';
    return got > 0 || (got < 0 && errno == EAGAIN);
}

/* ---- A talk ---- */

static lpcoll_result begin_talk(struct lp_links *links, int peer, int fd)
{
    struct lp_link *link = &links->to[peer];
    link->talk = lp_allocate(1, sizeof *link->talk);
    if (!link->talk)
        return LPCOLL_ERROR_SYSTEM;
    const struct lp_address *local =
        lp_addresses_find_socket(&links->peers->info[links->config.rank].addresses, fd);
    link->talk->peer = peer;
    link->talk->socket = (struct lp_pair_socket){fd, local && (local->flags & LP_INFINIBAND)};
    link->fd = fd;
    link->state = LP_LINK_NEGOTIATING;
    links->talks++;
    return offer(links, link->talk, links->first_kind);
}

static void end_talk(struct lp_links *links, struct lp_link *link, enum lp_link_state state)
{
    if (state == LP_LINK_READY) {
        link->transport = link->talk->transport;
        link->kind = 1U << link->talk->kind;
        links->kinds_used |= link->kind;
    } else {
        withdraw(link->talk);
    }
    link->state = state;
    free(link->talk);
    link->talk = NULL;
    if (--links->talks == 0)
        close_unused_transports(links);
}

static lpcoll_result pass_over(struct lp_links *links, struct lp_negotiation *talk)
{
    int rank = links->config.rank;
    int refuser = talk->mine.refusal[0] ? rank : talk->peer;
    const char *reason = refuser == rank ? talk->mine.refusal : talk->theirs.refusal;
    const char *host = links->peers->info[refuser].host_name;
    const char *name = lp_transports[talk->kind].ops->name;
    withdraw(talk);
    if (talk->kind == links->last_kind) {
        LP_TRY(lp_monitor_rule_out_loss(links->monitor));
        return lp_fail(LPCOLL_ERROR_SYSTEM, refuser,
                       "transport %s cannot connect ranks %d and %d; rank %d on %s says: %s", name,
                       rank, talk->peer, refuser, host, reason);
    }

    char **notes = &links->to[talk->peer].passed_over;
    char *longer = NULL;
    if (asprintf(&longer, "%snot %s (rank %d on %s): %s\n", *notes ? *notes : "", name, refuser,
                 host, reason) < 0)
        return lp_fail_errno("cannot note why %s was passed over", name);
    free(*notes);
    *notes = longer;
    return offer(links, talk, talk->kind + 1);
}

static lpcoll_result settle_round(struct lp_links *links, struct lp_link *link)
{
    struct lp_negotiation *talk = link->talk;
    if (is_refused(talk))
        return pass_over(links, talk);
    if (talk->round == OFFER)
        take_offer(talk);
    else if (talk->round == CONNECT && lp_transports[talk->kind].needs_probe)
        begin_probe(talk);
    else
        end_talk(links, link, LP_LINK_READY);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_links_advance(struct lp_links *links, int peer, bool *progressed)
{
    struct lp_link *link = &links->to[peer];
    bool alive = true;
    if (link->state < LP_LINK_NEGOTIATING) {
        int fd = lp_monitor_socket(links->monitor, peer, links->channel);
        if (fd < 0)
            return LPCOLL_SUCCESS;
        *progressed = true;
        LP_TRY(begin_talk(links, peer, fd));
    } else if (link->talk) {
        struct lp_negotiation *talk = link->talk;
        alive = hear(talk);
        if (talk->probing)
            probe(talk);
        alive &= say(talk);
        if (talk->said + talk->heard == 2 * sizeof(struct report)) {
            *progressed = true;
            LP_TRY(settle_round(links, link));
        }
    }
    if (link->talk && !(alive && say(link->talk))) {
        *progressed = true;
        end_talk(links, link, LP_LINK_GONE);
    }
    return LPCOLL_SUCCESS;
}

/* ---- All links ---- */

lpcoll_result lp_links_want(struct lp_links *links, int peer)
{
    if (links->to[peer].state != LP_LINK_UNUSED)
        return LPCOLL_SUCCESS;
    links->to[peer].state = LP_LINK_WANTED;
    bool peer_dials = links->channel == LP_DATA_CHANNEL && peer > links->config.rank;
    return peer_dials ? LPCOLL_SUCCESS : lp_monitor_dial(links->monitor, peer, links->channel);
}

lpcoll_result lp_links_progress(struct lp_links *links)
{
    lpcoll_result all = LPCOLL_SUCCESS;
    for (int i = 0; i < links->transport_count; i++) {
        lpcoll_result result = links->transports[i]->ops->progress(links->transports[i]);
        if (result > LPCOLL_PENDING &&
            (lpcoll_last_error_rank() == LP_NO_RANK || !links->to[lpcoll_last_error_rank()].talk))
            return result;
        if (result != LPCOLL_SUCCESS)
            all = LPCOLL_PENDING;
    }
    return all;
}

lpcoll_result lp_links_arm(struct lp_links *links, struct pollfd *events, size_t *count)
{
    for (int peer = 0; links->talks > 0 && peer < links->size; peer++) {
        const struct lp_negotiation *talk = links->to[peer].talk;
        if (!talk)
            continue;
        short awaited = talk->heard < sizeof talk->theirs ? POLLIN : 0;
        if (talk->probing)
            LP_TRY(talk->transport->ops->arm(talk->transport, peer, &events[(*count)++]));
        else if (talk->said < sizeof talk->mine)
            awaited |= POLLOUT;
        if (awaited)
            events[(*count)++] = (struct pollfd){talk->socket.fd, awaited, 0};
    }
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_links_arm_sending(struct lp_links *links, struct pollfd *events, size_t *count)
{
    for (int i = 0; i < links->transport_count; i++) {
        struct lp_transport *transport = links->transports[i];
        LP_TRY(transport->ops->arm(transport, LP_SENDING, &events[(*count)++]));
    }
    return LPCOLL_SUCCESS;
}

void lp_links_disarm(struct lp_links *links)
{
    for (int i = 0; i < links->transport_count; i++) {
        if (links->transports[i]->ops->disarm)
            links->transports[i]->ops->disarm(links->transports[i]);
    }
}

lpcoll_result lp_links_init(struct lp_links *links, const struct lp_peers *peers,
                            const int *host_of, struct lp_monitor *monitor, enum lp_channel channel)
{
    *links = (struct lp_links){.to = lp_allocate((size_t)peers->size, sizeof *links->to),
                               .peers = peers,
                               .monitor = monitor,
                               .channel = channel,
                               .config = {peers->rank, peers->size, host_of, .named = false},
                               .last_kind = LP_TRANSPORT_COUNT - 1};
    if (!links->to)
        return LPCOLL_ERROR_SYSTEM;
    links->size = peers->size;
    for (int kind = 0; kind < LP_TRANSPORT_COUNT; kind++) {
        if (strcmp(peers->info[peers->rank].transport, lp_transports[kind].ops->name) == 0) {
            links->first_kind = links->last_kind = kind;
            links->config.named = true;
        }
    }
    if (links->size > 1 || !links->config.named)
        return LPCOLL_SUCCESS;

    /* A lone rank needs no transport, but a mistaken choice should not wait for the big run. */
    struct lp_transport *transport = NULL;
    LP_TRY(find_transport(links, links->first_kind, &transport));
    close_unused_transports(links);
    return LPCOLL_SUCCESS;
}

void lp_links_close(struct lp_links *links)
{
    for (int peer = 0; peer < links->size; peer++) {
        if (links->to[peer].talk)
            end_talk(links, &links->to[peer], LP_LINK_GONE);
        free(links->to[peer].passed_over);
    }
    links->kinds_used = 0;
    close_unused_transports(links);
    free(links->to);
    *links = (struct lp_links){0};
}
