#include "p2p/early.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* Each of a message's two entries may account for four buckets. */
enum { BUCKET_BYTES = sizeof(void *[2][4]), ALLOCATOR_BYTES = 24 };

_Static_assert(sizeof(struct lp_early_message) + BUCKET_BYTES + ALLOCATOR_BYTES <=
                   LP_P2P_ENVELOPE_COST,
               "credit covers all that an early message takes");

lpcoll_result lp_early_init(struct lp_early_messages *messages)
{
    LIST_INIT(&messages->all);
    return lp_table_init(&messages->by_tag);
}

void lp_early_close(struct lp_early_messages *messages)
{
    struct lp_early_message *next = NULL;
    for (struct lp_early_message *early = LIST_FIRST(&messages->all); early; early = next) {
        next = LIST_NEXT(early, link);
        free(early);
    }
    lp_table_close(&messages->by_tag);
}

lpcoll_result lp_early_keep(struct lp_early_messages *messages,
                            const struct lp_p2p_message *message)
{
    struct lp_early_message *early = malloc(sizeof *early + message->body.size);
    if (!early)
        return lp_fail_errno("cannot keep a message that came before its receive");
    early->message = *message;
    early->message.body.data = memcpy(early->data, message->body.data, message->body.size);
    LIST_INSERT_HEAD(&messages->all, early, link);
    lp_table_append(&messages->by_tag, &early->by_sender, message->sender, message->header.tag);
    lp_table_append(&messages->by_tag, &early->by_any, LPCOLL_ANY_RANK, message->header.tag);
    return LPCOLL_SUCCESS;
}

struct lp_early_message *lp_early_take(struct lp_early_messages *messages, int source, int64_t tag)
{
    struct lp_table_entry *entry = lp_table_oldest(&messages->by_tag, source, tag);
    if (!entry)
        return NULL;
    struct lp_early_message *early =
        source == LPCOLL_ANY_RANK ? LP_TABLE_OWNER(entry, struct lp_early_message, by_any)
                                  : LP_TABLE_OWNER(entry, struct lp_early_message, by_sender);
    LIST_REMOVE(early, link);
    lp_table_remove(&messages->by_tag, &early->by_sender);
    lp_table_remove(&messages->by_tag, &early->by_any);
    return early;
}
