/* What a rank has sent and received in a call. */
#ifndef LP_ENGINE_TRAFFIC_H
#define LP_ENGINE_TRAFFIC_H

#include <stdbool.h>

#include "call/message.h"
#include "transport/transport.h"

/* On every frame, so that ranks which disagree on a call never use each other's data. */
struct lp_stamp {
    uint64_t call;
    uint64_t signature;
};

/* The most bytes of a message in one frame. */
enum { LP_FRAME_BODY_BYTES = LP_FRAME_MAX_BYTES - sizeof(struct lp_stamp) };

struct lp_counters {
    uint64_t values, payload_bytes;
};

struct lp_traffic {
    uint64_t bytes; /* sent */
    struct lp_counters within_host, between_hosts, received;
};

static inline void lp_counters_add(struct lp_counters *counters, const void *message)
{
    struct lp_message header;
    memcpy(&header, message, sizeof header);
    counters->values += header.values;
    counters->payload_bytes += header.payload_bytes;
}

/* Returns its bytes on the link. */
static inline uint64_t lp_traffic_count_sent(struct lp_traffic *traffic, const void *message,
                                             bool between_hosts)
{
    lp_counters_add(between_hosts ? &traffic->between_hosts : &traffic->within_host, message);
    size_t bytes = lp_message_bytes(message);
    bytes += lp_divide_up(bytes, LP_FRAME_BODY_BYTES) * sizeof(struct lp_stamp);
    traffic->bytes += bytes;
    return bytes;
}

/* Of what it sent between hosts, where the codec matters; else within its host; else received. */
static inline double lp_traffic_bits_per_value(const struct lp_traffic *traffic)
{
    const struct lp_counters counters[] = {traffic->between_hosts, traffic->within_host,
                                           traffic->received};
    for (size_t i = 0; i < LP_LENGTH(counters); i++) {
        if (counters[i].values > 0)
            return 8.0 * (double)counters[i].payload_bytes / (double)counters[i].values;
    }
    return 0;
}

#endif
