/* What one transport holds on a card: registered memory, a completion queue and queue pairs. */
#ifndef LP_TRANSPORT_VERBS_CARD_H
#define LP_TRANSPORT_VERBS_CARD_H

#include "transport/verbs/choice.h"
#include "transport/verbs/retry.h"
#include "transport/verbs/sizes.h"

/* Each part of an iovec, and the pool's bytes around them. */
enum { LP_VERBS_MOST_ENTRIES = 2 * LP_IOVEC_MOST_PARTS + 1 };

struct lp_verbs_overflow;

/* Where the card finds a frame that it is to send. */
struct lp_verbs_frame {
    struct lp_extent extent;            /* in the pool, unless it has an overflow buffer */
    struct lp_verbs_overflow *overflow; /* or NULL */
    int entry_count;                    /* 0 if all its bytes are there */
    struct lp_ibv_sge entries[LP_VERBS_MOST_ENTRIES];
};

struct lp_verbs_region {
    unsigned char *memory;
    size_t bytes;
    struct lp_ibv_mr *keys;
};

struct lp_verbs_card {
    struct lp_verbs_choice choice;
    struct lp_verbs_sizes sizes;
    struct lp_verbs_retry retry;
    int most_entries; /* in one write */
    struct lp_ibv_context *context;
    struct lp_ibv_pd *domain;
    struct lp_ibv_comp_channel *channel;
    struct lp_ibv_cq *completions;
    struct lp_verbs_region outgoing; /* only the local card may read it */
    struct lp_verbs_region incoming; /* peers may write it, and nothing else */
};

/* One end of a connection, as the other end needs to know it. */
struct lp_verbs_endpoint {
    struct lp_verbs_address address;
    uint32_t queue_pair;
    uint32_t first_packet;
};

/* Opens the rail's port in a zeroed `card`. Close it even if this fails. */
lpcoll_result lp_verbs_card_open(struct lp_verbs_card *card,
                                 const struct lp_transport_config *config);

/* The queue pairs must be gone. */
void lp_verbs_card_close(struct lp_verbs_card *card);

/* Free the region even if this fails. */
lpcoll_result lp_verbs_region_register(struct lp_verbs_card *card, struct lp_verbs_region *region,
                                       size_t bytes, int access);
void lp_verbs_region_free(struct lp_verbs_region *region);

/* Makes the channel's descriptor readable at the next completion. */
lpcoll_result lp_verbs_card_notify(struct lp_verbs_card *card);

struct lp_verbs_queue_pair {
    struct lp_ibv_qp *handle;
    uint32_t inline_bytes; /* a write up to this size travels in its work request */
    struct lp_verbs_endpoint endpoint;
};

/* A queue pair on which receives may be posted. Every send on it is signalled. */
lpcoll_result lp_verbs_queue_pair_create(struct lp_verbs_card *card,
                                         struct lp_verbs_queue_pair *pair);
/* LPCOLL_PENDING, with the error recorded, if another attempt may succeed. */
lpcoll_result lp_verbs_queue_pair_connect(const struct lp_verbs_card *card,
                                          struct lp_verbs_queue_pair *pair,
                                          const struct lp_verbs_endpoint *theirs);
void lp_verbs_queue_pair_destroy(struct lp_verbs_queue_pair *pair);

#endif
