/* What is behind lpcoll_comm_peer_stats. Any thread may read it. */
#ifndef LP_TELEMETRY_PEER_COUNTERS_H
#define LP_TELEMETRY_PEER_COUNTERS_H

#include <stdatomic.h>

#include "lpcoll.h"

/* Each has one writer at a time, so adding needs no locked instruction. */
struct lp_channel_counters {
    const char *_Atomic transport; /* NULL until the pair has connected */
    _Atomic uint64_t bytes_sent;
    _Atomic double wait_seconds;
};

struct lp_peer_counters {
    struct lp_channel_counters collectives, messages;
};

static inline uint64_t lp_bytes_sent(const struct lp_channel_counters *counters)
{
    return atomic_load_explicit(&counters->bytes_sent, memory_order_relaxed);
}

static inline void lp_count_bytes(struct lp_channel_counters *counters, uint64_t bytes)
{
    atomic_store_explicit(&counters->bytes_sent, lp_bytes_sent(counters) + bytes,
                          memory_order_relaxed);
}

static inline void lp_count_wait(struct lp_channel_counters *counters, double seconds)
{
    double earlier = atomic_load_explicit(&counters->wait_seconds, memory_order_relaxed);
    atomic_store_explicit(&counters->wait_seconds, earlier + seconds, memory_order_relaxed);
}

static inline void lp_note_transport(struct lp_channel_counters *counters, const char *name)
{
    atomic_store_explicit(&counters->transport, name, memory_order_release);
}

static inline lpcoll_peer_stats lp_peer_counters_read(const struct lp_peer_counters *counters)
{
    const struct lp_channel_counters *first = &counters->collectives, *second = &counters->messages;
    const char *transport = first->transport ? first->transport : second->transport;
    return (lpcoll_peer_stats){sizeof(lpcoll_peer_stats), transport ? transport : "none",
                               first->bytes_sent + second->bytes_sent,
                               first->wait_seconds + second->wait_seconds};
}

#endif
