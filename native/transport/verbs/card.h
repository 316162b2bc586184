/* What one transport holds on a card: registered memory, a completion queue and queue pairs. */
#ifndef LP_TRANSPORT_VERBS_CARD_H
#define LP_TRANSPORT_VERBS_CARD_H

#include "transport/verbs/choice.h"

enum { LP_VERBS_SEND_DEPTH = 16, LP_VERBS_RECEIVE_DEPTH = 32 };

/* A generous figure for a queue pair and its share of the completion queue, which cards pin too. */
enum { LP_VERBS_QUEUE_BYTES = 20 * 1024 };

struct lp_verbs_region {
    unsigned char *memory;
    size_t bytes;
    struct lp_ibv_mr *keys;
};

struct lp_verbs_card {
    struct lp_verbs_choice choice;
    int peers;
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
lpcoll_result lp_verbs_card_open(struct lp_verbs_card *card, int rail, int peers,
                                 size_t outgoing_bytes, size_t incoming_bytes);

/* The queue pairs must be gone. */
void lp_verbs_card_close(struct lp_verbs_card *card);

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
lpcoll_result lp_verbs_queue_pair_connect(const struct lp_verbs_card *card,
                                          struct lp_verbs_queue_pair *pair,
                                          const struct lp_verbs_endpoint *theirs);
void lp_verbs_queue_pair_destroy(struct lp_verbs_queue_pair *pair);

#endif
