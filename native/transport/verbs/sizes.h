/* How large a transport's buffers and queues are. Needs no device. */
#ifndef LP_TRANSPORT_VERBS_SIZES_H
#define LP_TRANSPORT_VERBS_SIZES_H

#include "transport/pages.h"
#include "transport/transport.h"
#include "transport/verbs/abi.h"

enum {
    LP_VERBS_CELLS = 8,                         /* for each peer */
    LP_VERBS_CREDIT_BATCH = LP_VERBS_CELLS / 2, /* fewer credits wait for a message to ride on */
    LP_VERBS_FEWEST_SLOTS = 6,
    LP_VERBS_MOST_SLOTS = 120, /* about the widest window */
    LP_VERBS_LEAST_DEPTH = 8,
    LP_VERBS_ADDRESS_BYTES = 16, /* for each peer, where it names its overflow buffer */
};

struct lp_verbs_sizes {
    int peers;
    int slots; /* each takes the largest frame, from any peer */
    int depth; /* the frames that may be under way to one peer */
    uint32_t cell_bytes;
    size_t pool_bytes, incoming_bytes;   /* the two registered regions */
    int send_requests, receive_requests; /* of a queue pair */
    size_t locked_bytes;                 /* in all, with a generous figure for the queues */
};

struct lp_verbs_sizes lp_verbs_sizes_with(int peers, int slots);

/* Whether the card has the queues for them. */
bool lp_verbs_sizes_fit(const struct lp_verbs_sizes *sizes,
                        const struct lp_ibv_device_attr *limits);

/* What keeps a port of that rate busy, as far as the card and a share of `lockable_bytes` allow;
 * the smallest sizes in any case. */
struct lp_verbs_sizes lp_verbs_sizes_for(const struct lp_transport_config *config, double gigabits,
                                         const struct lp_ibv_device_attr *limits,
                                         size_t lockable_bytes);

#endif
