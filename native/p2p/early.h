/* The messages that have come before their receives: eager ones, and envelopes. */
#ifndef LP_P2P_EARLY_H
#define LP_P2P_EARLY_H

#include <sys/queue.h>

#include "base/bytes.h"
#include "p2p/protocol.h"
#include "p2p/table.h"

struct lp_p2p_message {
    int sender;
    struct lp_p2p_header header;
    struct lp_bytes body;
};

struct lp_early_message {
    LIST_ENTRY(lp_early_message) link;
    struct lp_table_entry by_sender, by_any;
    struct lp_p2p_message message;
    char data[];
};

struct lp_early_messages {
    LIST_HEAD(, lp_early_message) all;
    struct lp_table by_tag; /* each is there under its sender, and under LPCOLL_ANY_RANK */
};

/* Close them even after a failure. */
lpcoll_result lp_early_init(struct lp_early_messages *messages);
void lp_early_close(struct lp_early_messages *messages);

/* Copies the body. */
lpcoll_result lp_early_keep(struct lp_early_messages *messages,
                            const struct lp_p2p_message *message);

/* Removes the oldest that matches, for free(); or NULL. `source` may be LPCOLL_ANY_RANK. */
struct lp_early_message *lp_early_take(struct lp_early_messages *messages, int source, int64_t tag);

#endif
