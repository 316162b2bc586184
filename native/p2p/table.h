/* A hash table of queues, one for each rank and key. Every operation takes constant time on
 * average. The entries lie within what they stand for, so adding one cannot fail. */
#ifndef LP_P2P_TABLE_H
#define LP_P2P_TABLE_H

#include <stdbool.h>
#include <stddef.h>

#include "lpcoll.h"

/* All zero while it is in no table. */
struct lp_table_entry {
    struct lp_table_entry *next, *previous; /* a ring of those with the same rank and key */
    struct lp_table_entry *next_in_bucket;  /* only the oldest of a ring is in a bucket */
    int64_t key;
    int rank;
    bool is_oldest;
};

struct lp_table {
    struct lp_table_entry **buckets;
    size_t bucket_count; /* a power of two */
    size_t queue_count;
};

lpcoll_result lp_table_init(struct lp_table *table);

/* Leaves the entries alone, which may be gone already. */
void lp_table_close(struct lp_table *table);

void lp_table_append(struct lp_table *table, struct lp_table_entry *entry, int rank, int64_t key);
void lp_table_remove(struct lp_table *table, struct lp_table_entry *entry);

/* Or NULL. */
struct lp_table_entry *lp_table_oldest(const struct lp_table *table, int rank, int64_t key);

static inline bool lp_table_entry_is_used(const struct lp_table_entry *entry)
{
    return entry->next != NULL;
}

/* The struct that has an entry as its `member`, or NULL for NULL. */
#define LP_TABLE_OWNER(entry, type, member) ((type *)lp_table_owner(entry, offsetof(type, member)))

static inline void *lp_table_owner(struct lp_table_entry *entry, size_t offset)
{
    return entry ? (char *)entry - offset : NULL;
}

#endif
