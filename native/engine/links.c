/* Transports are tried in order of preference. For each, all pairs that are still undecided go
 * through the same rounds together, and a pair goes on to the next round only if both of its ends
 * report success. So both ends always reach the same choice. */
#include "engine/links.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/util.h"

static const struct {
    const struct lp_transport_ops *ops;
    bool needs_probe; /* both ends can connect and still not reach each other */
} table[LP_TRANSPORT_COUNT] = {
    {&lp_transport_shm, false},
    {&lp_transport_verbs, true},
    {&lp_transport_ipoib, false},
    {&lp_transport_tcp, false},
};

static const double probe_seconds = 10.0;

/* ---- The table ---- */

lpcoll_result lp_transport_check_name(const char *name)
{
    bool known = strcmp(name, "auto") == 0;
    for (int i = 0; i < LP_TRANSPORT_COUNT; i++)
        known |= strcmp(name, table[i].ops->name) == 0;
    if (known)
        return LPCOLL_SUCCESS;
    lp_fail_argument("unknown transport \"%.40s\"; use auto", name);
    for (int i = 0; i < LP_TRANSPORT_COUNT; i++)
        lp_fail_argument("%s, %s", lpcoll_last_error(), table[i].ops->name);
    return LPCOLL_ERROR_ARGUMENT;
}

static char joined_names[1 << LP_TRANSPORT_COUNT][8 * LP_TRANSPORT_COUNT] = {"none"};

__attribute__((constructor)) static void join_names(void)
{
    for (unsigned kinds = 1; kinds < LP_LENGTH(joined_names); kinds++) {
        char joined[sizeof joined_names[0]];
        unsigned others = kinds & (kinds - 1);
        if (snprintf(joined, sizeof joined, "%s%s%s", table[__builtin_ctz(kinds)].ops->name,
                     others ? "+" : "", others ? joined_names[others] : "") > 0)
            memcpy(joined_names[kinds], joined, sizeof joined);
    }
}

const char *lp_transport_names(unsigned kinds)
{
    return joined_names[kinds];
}

void lp_transports_describe(FILE *report)
{
    for (int i = 0; i < LP_TRANSPORT_COUNT; i++) {
        if (table[i].ops->describe) {
            fprintf(report, "[%s]\n", table[i].ops->name);
            table[i].ops->describe(report);
        }
    }
}

/* ---- Rounds ---- */

struct report {
    char refusal[640]; /* empty if this end is willing */
    struct lp_offer offer;
};

struct pair {
    struct lp_pair_socket socket;
    bool candidate; /* for the transport being tried */
    bool offered;
    struct report mine, theirs;
};

struct negotiation {
    struct lp_links *links;
    const struct lp_roster *roster;
    struct lp_watch *watch;
    struct lp_transport_config config;
    struct pair *pairs;             /* by peer */
    const char *name;               /* of the transport being tried */
    struct lp_transport *transport; /* NULL if it did not open */
};

static void refuse(struct pair *pair)
{
    if (!pair->mine.refusal[0])
        memcpy(pair->mine.refusal, lpcoll_last_error(), sizeof pair->mine.refusal - 1);
}

static lpcoll_result move_report(struct negotiation *talks, int peer, short direction)
{
    struct pair *pair = &talks->pairs[peer];
    int fd = pair->socket.fd;
    for (size_t done = 0; done < sizeof(struct report);) {
        size_t left = sizeof(struct report) - done;
        ssize_t moved = direction == POLLOUT
                            ? send(fd, (char *)&pair->mine + done, left, MSG_NOSIGNAL)
                            : recv(fd, (char *)&pair->theirs + done, left, 0);
        if (moved > 0) {
            done += (size_t)moved;
            lp_watch_progress(talks->watch);
        } else if (moved < 0 && errno == EAGAIN) {
            struct pollfd events[2] = {{fd, direction, 0}};
            LP_TRY(lp_watch_sleep(talks->watch, peer, events, 1));
        } else {
            return lp_fail(LPCOLL_ERROR_PEER, peer, "lost rank %d during set-up", peer);
        }
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result pass_over(struct negotiation *talks, int peer)
{
    struct pair *pair = &talks->pairs[peer];
    int rank = talks->config.rank;
    int refuser = pair->mine.refusal[0] ? rank : peer;
    const char *reason = refuser == rank ? pair->mine.refusal : pair->theirs.refusal;
    const char *host = talks->roster->cards[refuser].host_name;
    pair->candidate = false;
    if (talks->transport && pair->offered && talks->transport->ops->withdraw)
        talks->transport->ops->withdraw(talks->transport, peer);
    if (talks->config.named || strcmp(talks->name, table[LP_TRANSPORT_COUNT - 1].ops->name) == 0) {
        LP_TRY(lp_monitor_rule_out_loss(talks->watch->monitor));
        return lp_fail(LPCOLL_ERROR_SYSTEM, refuser,
                       "transport %s cannot connect ranks %d and %d; rank %d on %s says: %s",
                       talks->name, rank, peer, refuser, host, reason);
    }

    char **notes = &talks->links->to[peer].passed_over;
    char *longer = NULL;
    if (asprintf(&longer, "%snot %s (rank %d on %s): %s\n", *notes ? *notes : "", talks->name,
                 refuser, host, reason) < 0)
        return lp_fail_errno("cannot note why %s was passed over", talks->name);
    free(*notes);
    *notes = longer;
    return LPCOLL_SUCCESS;
}

/* Swaps reports with all candidates, and drops those in which either end refuses. */
static lpcoll_result settle_round(struct negotiation *talks)
{
    for (int peer = 0; peer < talks->config.size; peer++) {
        if (talks->pairs[peer].candidate)
            LP_TRY(move_report(talks, peer, POLLOUT));
    }
    for (int peer = 0; peer < talks->config.size; peer++) {
        struct pair *pair = &talks->pairs[peer];
        if (!pair->candidate)
            continue;
        LP_TRY(move_report(talks, peer, POLLIN));
        pair->theirs.refusal[sizeof pair->theirs.refusal - 1] = '\0';
        if (pair->mine.refusal[0] || pair->theirs.refusal[0])
            LP_TRY(pass_over(talks, peer));
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result offer_round(struct negotiation *talks)
{
    struct lp_transport *transport = talks->transport;
    for (int peer = 0; peer < talks->config.size; peer++) {
        struct pair *pair = &talks->pairs[peer];
        if (!pair->candidate)
            continue;
        memset(&pair->mine, 0, sizeof pair->mine);
        pair->offered = transport && transport->ops->offer(transport, peer, &pair->socket,
                                                           &pair->mine.offer) == LPCOLL_SUCCESS;
        if (!pair->offered) /* without a transport, the latest error is still that of open() */
            refuse(pair);
    }
    return settle_round(talks);
}

static lpcoll_result connect_round(struct negotiation *talks)
{
    struct lp_transport *transport = talks->transport;
    for (int peer = 0; transport && peer < talks->config.size; peer++) {
        struct pair *pair = &talks->pairs[peer];
        if (pair->candidate &&
            transport->ops->connect(transport, peer, &pair->theirs.offer) != LPCOLL_SUCCESS)
            refuse(pair);
    }
    return settle_round(talks);
}

/* ---- The probe: one frame each way ---- */

static lpcoll_result send_probe(struct lp_transport *transport, int peer)
{
    void *frame = NULL;
    LP_TRY(transport->ops->acquire(transport, peer, 1, &frame));
    *(char *)frame = 0;
    return transport->ops->commit(transport, peer, 1);
}

static lpcoll_result receive_probe(struct lp_transport *transport, int peer)
{
    const void *frame = NULL;
    size_t bytes = 0;
    LP_TRY(transport->ops->receive(transport, peer, &frame, &bytes));
    return transport->ops->release(transport, peer);
}

/* Blames the latest error on the peer that it names, or else on `peer`. */
static void refuse_probe(struct negotiation *talks, int peer)
{
    int blamed = lpcoll_last_error_rank();
    refuse(&talks->pairs[blamed == LP_NO_RANK ? peer : blamed]);
}

static lpcoll_result probe_peers(struct negotiation *talks, double deadline,
                                 lpcoll_result (*attempt)(struct lp_transport *, int))
{
    struct lp_transport *transport = talks->transport;
    for (int peer = 0; peer < talks->config.size; peer++) {
        struct pair *pair = &talks->pairs[peer];
        while (pair->candidate && !pair->mine.refusal[0]) {
            lpcoll_result result = attempt(transport, peer);
            if (result == LPCOLL_SUCCESS)
                break;
            if (result == LPCOLL_PENDING)
                result = transport->ops->progress(transport);
            if (result > LPCOLL_PENDING)
                refuse_probe(talks, peer);
            if (lp_now() > deadline) {
                lp_fail(LPCOLL_ERROR_PEER, peer, "a test frame did not get through in %g s",
                        probe_seconds);
                refuse(pair);
            }
            LP_TRY(lp_watch_check(talks->watch));
            poll(NULL, 0, 1);
        }
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result probe_round(struct negotiation *talks)
{
    double deadline = lp_now() + probe_seconds;
    LP_TRY(probe_peers(talks, deadline, send_probe));
    LP_TRY(probe_peers(talks, deadline, receive_probe));
    return settle_round(talks);
}

/* ---- Choosing ---- */

static lpcoll_result try_transport(struct negotiation *talks, int kind)
{
    struct lp_links *links = talks->links;
    int undecided = 0;
    for (int peer = 0; peer < links->size; peer++) {
        talks->pairs[peer].candidate = peer != talks->config.rank && !links->to[peer].transport;
        undecided += talks->pairs[peer].candidate;
    }
    if (undecided == 0 && !talks->config.named)
        return LPCOLL_SUCCESS;

    talks->name = table[kind].ops->name;
    talks->transport = NULL;
    lpcoll_result opened = table[kind].ops->open(&talks->config, &talks->transport);
    if (opened == LPCOLL_SUCCESS)
        links->transports[links->transport_count++] = talks->transport;
    else if (opened == LPCOLL_ERROR_ARGUMENT || undecided == 0)
        return lp_fail(opened, LP_NO_RANK, "transport %s: %s", talks->name, lpcoll_last_error());
    else
        talks->transport = NULL;

    LP_TRY(offer_round(talks));
    LP_TRY(connect_round(talks));
    if (talks->transport && table[kind].needs_probe)
        LP_TRY(probe_round(talks));

    int chosen = 0;
    for (int peer = 0; peer < links->size; peer++) {
        if (talks->pairs[peer].candidate) {
            links->to[peer].transport = talks->transport;
            links->to[peer].kind = 1U << kind;
            chosen++;
        }
    }
    if (chosen > 0) {
        lp_log(talks->watch->options, LPCOLL_LOG_INFO, "rank %d reaches %d of its peers over %s",
               talks->config.rank, chosen, talks->name);
    } else if (talks->transport) {
        talks->transport->ops->close(talks->transport);
        links->transport_count--;
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result await_sockets(struct negotiation *talks)
{
    struct lp_monitor *monitor = talks->watch->monitor;
    const struct lp_roster *roster = talks->roster;
    for (int peer = 0; peer < roster->rank; peer++)
        LP_TRY(lp_monitor_dial(monitor, peer, LP_DATA_CHANNEL));

    struct pollfd doorbell;
    for (int peer = 0; peer < roster->size; peer++) {
        if (peer == roster->rank)
            continue;
        while (lp_monitor_socket(monitor, peer, LP_DATA_CHANNEL) < 0)
            LP_TRY(lp_watch_sleep(talks->watch, peer, &doorbell, 0));
        lp_watch_progress(talks->watch);
        int fd = lp_monitor_socket(monitor, peer, LP_DATA_CHANNEL);
        const struct lp_address *local =
            lp_addresses_find_socket(&roster->cards[roster->rank].addresses, fd);
        talks->pairs[peer].socket =
            (struct lp_pair_socket){fd, local && (local->flags & LP_INFINIBAND)};
    }
    for (int peer; (peer = lp_monitor_missing_neighbour(monitor, LP_NO_RANK)) != LP_NO_RANK;)
        LP_TRY(lp_watch_sleep(talks->watch, peer, &doorbell, 0));
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_links_connect(struct lp_links *links, const struct lp_roster *roster,
                               const int *host_of, struct lp_watch *watch)
{
    const char *wanted = watch->options->transport;
    struct negotiation talks = {
        .links = links,
        .roster = roster,
        .watch = watch,
        .config = {roster->rank, roster->size, host_of, .named = strcmp(wanted, "auto") != 0},
        .pairs = lp_allocate((size_t)roster->size, sizeof *talks.pairs),
    };
    links->to = lp_allocate((size_t)roster->size, sizeof *links->to);
    links->size = links->to ? roster->size : 0;

    lpcoll_result result = links->to && talks.pairs ? await_sockets(&talks) : LPCOLL_ERROR_SYSTEM;
    for (int kind = 0; kind < LP_TRANSPORT_COUNT && result == LPCOLL_SUCCESS; kind++) {
        if (!talks.config.named || strcmp(wanted, table[kind].ops->name) == 0)
            result = try_transport(&talks, kind);
    }
    free(talks.pairs);
    return result;
}

void lp_links_close(struct lp_links *links)
{
    for (int i = 0; i < links->transport_count; i++)
        links->transports[i]->ops->close(links->transports[i]);
    for (int peer = 0; peer < links->size; peer++)
        free(links->to[peer].passed_over);
    free(links->to);
    *links = (struct lp_links){0};
}
