/* Frames over the links, for one call: stamping and checking them, counting them, and waiting. */
#ifndef LP_ENGINE_WIRE_H
#define LP_ENGINE_WIRE_H

#include "control/backoff.h"
#include "control/wait.h"
#include "link/links.h"
#include "reduce/reducer.h"

struct lp_counters {
    uint64_t values, payload_bytes;
};

/* What a rank has sent, and what it has received. */
struct lp_traffic {
    uint64_t bytes;
    struct lp_counters within_host, between_hosts, received;
};

void lp_traffic_count(struct lp_traffic *traffic, const void *message, size_t bytes,
                      bool between_hosts);

/* Of what it sent between hosts, where the codec matters; else within its host; else received. */
double lp_traffic_bits_per_value(const struct lp_traffic *traffic);

struct lp_wire {
    const struct lp_links *links;
    const int *host_of;
    struct lp_watch *watch;
    struct lp_backoff *patience;

    struct lp_traffic traffic;
    unsigned kinds; /* of the links used */
};

/* These four follow transport.h, but deal in messages. A frame from a different call is
 * LPCOLL_ERROR_MISMATCH. */
lpcoll_result lp_wire_acquire(struct lp_wire *wire, int peer, size_t capacity, void **message);
lpcoll_result lp_wire_commit(struct lp_wire *wire, int peer, const void *message, size_t bytes,
                             const struct lp_iovec *iovec);
lpcoll_result lp_wire_receive(struct lp_wire *wire, int peer, struct lp_bytes *message);
lpcoll_result lp_wire_release(struct lp_wire *wire, int peer);

/* Calls `attempt` until it returns something other than LPCOLL_PENDING and all that it has
 * committed is on its way; spins between attempts at first, and sleeps later. */
struct lp_attempt {
    bool progressed;
    int source; /* the peer whose frame is awaited, or LP_NO_RANK */
    int target; /* the peer that this rank is sending to, or last sent to */
};
lpcoll_result lp_wire_drive(struct lp_wire *wire,
                            lpcoll_result (*attempt)(void *context, struct lp_attempt *outcome),
                            void *context);

#endif
