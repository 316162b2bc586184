#include "engine/wire.h"

#include <string.h>

enum { ATTEMPTS_BETWEEN_CHECKS = 32 };

/* On every frame, so that ranks which disagree on a call never use each other's data. */
struct stamp {
    uint64_t call;
    uint64_t signature;
};

_Static_assert(sizeof(struct stamp) + sizeof(struct lp_message) + sizeof(struct lp_tile_prefix) +
                       LP_TILE_MAX_BYTES <=
                   LP_FRAME_MAX_BYTES,
               "any tile fits into a frame");

static void count_values(struct lp_counters *counters, const void *message)
{
    struct lp_message header;
    memcpy(&header, message, sizeof header);
    counters->values += header.values;
    counters->payload_bytes += header.payload_bytes;
}

void lp_traffic_count(struct lp_traffic *traffic, const void *message, size_t bytes,
                      bool between_hosts)
{
    count_values(between_hosts ? &traffic->between_hosts : &traffic->within_host, message);
    traffic->bytes += sizeof(struct stamp) + bytes;
}

double lp_traffic_bits_per_value(const struct lp_traffic *traffic)
{
    const struct lp_counters counters[] = {traffic->between_hosts, traffic->within_host,
                                           traffic->received};
    for (size_t i = 0; i < LP_LENGTH(counters); i++) {
        if (counters[i].values > 0)
            return 8.0 * (double)counters[i].payload_bytes / (double)counters[i].values;
    }
    return 0;
}

/* ---- Frames ---- */

static struct stamp own_stamp(const struct lp_wire *wire)
{
    return (struct stamp){wire->watch->signature->call, wire->watch->signature->hash};
}

lpcoll_result lp_wire_acquire(struct lp_wire *wire, int peer, size_t capacity, void **message)
{
    struct lp_transport *transport = wire->links->to[peer].transport;
    struct stamp stamp = own_stamp(wire);
    void *frame = NULL;
    LP_TRY(transport->ops->acquire(transport, peer, sizeof stamp + capacity, &frame));
    memcpy(frame, &stamp, sizeof stamp);
    *message = (char *)frame + sizeof stamp;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_wire_commit(struct lp_wire *wire, int peer, const void *message, size_t bytes,
                             const struct lp_iovec *iovec)
{
    const struct lp_link *link = &wire->links->to[peer];
    wire->kinds |= link->kind;
    lp_traffic_count(&wire->traffic, message, bytes,
                     wire->host_of[peer] != wire->host_of[wire->watch->rank]);
    const struct lp_transport_ops *ops = link->transport->ops;
    if (iovec->count > 0 && ops->commit_iovec)
        return ops->commit_iovec(link->transport, peer, sizeof(struct stamp) + bytes, iovec);
    lp_iovec_gather(iovec, NULL);
    return ops->commit(link->transport, peer, sizeof(struct stamp) + bytes);
}

lpcoll_result lp_wire_receive(struct lp_wire *wire, int peer, struct lp_bytes *message)
{
    const struct lp_link *link = &wire->links->to[peer];
    const void *frame = NULL;
    size_t bytes = 0;
    LP_TRY(link->transport->ops->receive(link->transport, peer, &frame, &bytes));
    wire->kinds |= link->kind;

    struct stamp stamp = own_stamp(wire);
    if (bytes < sizeof stamp || memcmp(frame, &stamp, sizeof stamp) != 0) {
        char call[256];
        lp_signature_describe(wire->watch->signature, call, sizeof call);
        return lp_fail(LPCOLL_ERROR_MISMATCH, peer,
                       "ranks disagree on call %llu: rank %d has %s, rank %d has something else",
                       (unsigned long long)stamp.call, wire->watch->rank, call, peer);
    }
    *message = (struct lp_bytes){(const char *)frame + sizeof stamp, bytes - sizeof stamp};
    if (message->size >= sizeof(struct lp_message))
        count_values(&wire->traffic.received, message->data);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_wire_release(struct lp_wire *wire, int peer)
{
    struct lp_transport *transport = wire->links->to[peer].transport;
    return transport->ops->release(transport, peer);
}

/* ---- Waiting ---- */

struct driver {
    struct lp_wire *wire;
    lpcoll_result (*attempt)(void *context, struct lp_attempt *outcome);
    void *context;
    struct lp_attempt outcome;
};

/* LPCOLL_SUCCESS once the work is done and every transport has drained. */
static lpcoll_result try_once(struct driver *driver)
{
    const struct lp_links *links = driver->wire->links;
    driver->outcome.progressed = false;
    lpcoll_result result = driver->attempt(driver->context, &driver->outcome);
    if (result > LPCOLL_PENDING || (result == LPCOLL_PENDING && driver->outcome.progressed))
        return result;
    for (int i = 0; i < links->transport_count; i++) {
        lpcoll_result drained = links->transports[i]->ops->progress(links->transports[i]);
        if (drained > LPCOLL_PENDING)
            return drained;
        if (drained == LPCOLL_PENDING)
            result = LPCOLL_PENDING;
    }
    return result;
}

static lpcoll_result arm_and_sleep(struct driver *driver)
{
    const struct lp_links *links = driver->wire->links;
    struct pollfd events[LP_TRANSPORT_COUNT + 2];
    size_t count = 0;
    int source = driver->outcome.source;
    if (source != LP_NO_RANK) {
        struct lp_transport *transport = links->to[source].transport;
        LP_TRY(transport->ops->arm(transport, source, &events[count++]));
    }
    for (int i = 0; i < links->transport_count; i++)
        LP_TRY(links->transports[i]->ops->arm(links->transports[i], LP_SENDING, &events[count++]));

    lpcoll_result result = try_once(driver);
    if (result != LPCOLL_PENDING || driver->outcome.progressed)
        return result;
    int awaited = source != LP_NO_RANK ? source : driver->outcome.target;
    LP_TRY(lp_watch_sleep(driver->wire->watch, awaited, events, count));
    return LPCOLL_PENDING;
}

static lpcoll_result sleep_once(struct driver *driver)
{
    const struct lp_links *links = driver->wire->links;
    lpcoll_result result = arm_and_sleep(driver);
    for (int i = 0; i < links->transport_count; i++) {
        if (links->transports[i]->ops->disarm)
            links->transports[i]->ops->disarm(links->transports[i]);
    }
    return result;
}

lpcoll_result lp_wire_drive(struct lp_wire *wire,
                            lpcoll_result (*attempt)(void *context, struct lp_attempt *outcome),
                            void *context)
{
    struct driver driver = {wire, attempt, context, {.source = LP_NO_RANK, .target = LP_NO_RANK}};
    lpcoll_result result = LPCOLL_PENDING;
    for (unsigned busy = 0, idle = 0; result == LPCOLL_PENDING;) {
        result = try_once(&driver);
        if (result == LPCOLL_PENDING && !driver.outcome.progressed) {
            if (!lp_backoff_wait(wire->patience, lp_watch_stalled_for(wire->watch), idle++))
                result = sleep_once(&driver);
        }
        if (result == LPCOLL_PENDING && driver.outcome.progressed) {
            lp_watch_progress(wire->watch);
            idle = 0;
            if (++busy % ATTEMPTS_BETWEEN_CHECKS == 0)
                LP_TRY(lp_watch_check(wire->watch));
        }
    }
    lp_watch_progress(wire->watch);
    return result;
}
