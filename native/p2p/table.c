#include "p2p/table.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/util.h"

enum { FEWEST_BUCKETS = 64 };

lpcoll_result lp_table_init(struct lp_table *table)
{
    *table = (struct lp_table){lp_allocate(FEWEST_BUCKETS, sizeof(struct lp_table_entry *)),
                               .bucket_count = FEWEST_BUCKETS};
    return table->buckets ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

void lp_table_close(struct lp_table *table)
{
    free(table->buckets);
    *table = (struct lp_table){0};
}

/* What points to the oldest entry of a queue, or else the end of its bucket. */
static struct lp_table_entry **find(const struct lp_table *table, int rank, int64_t key)
{
    uint64_t hash = lp_hash(lp_hash(0, (uint64_t)rank), (uint64_t)key);
    struct lp_table_entry **place = &table->buckets[hash & (table->bucket_count - 1)];
    while (*place && ((*place)->key != key || (*place)->rank != rank))
        place = &(*place)->next_in_bucket;
    return place;
}

/* Without the memory for it, the table stays as it is, and is only slower. */
static void resize(struct lp_table *table, size_t bucket_count)
{
    struct lp_table resized = {calloc(bucket_count, sizeof(struct lp_table_entry *)), bucket_count,
                               table->queue_count};
    if (!resized.buckets)
        return;
    for (size_t i = 0; i < table->bucket_count; i++) {
        for (struct lp_table_entry *entry; (entry = table->buckets[i]);) {
            table->buckets[i] = entry->next_in_bucket;
            entry->next_in_bucket = NULL;
            *find(&resized, entry->rank, entry->key) = entry;
        }
    }
    free(table->buckets);
    *table = resized;
}

struct lp_table_entry *lp_table_oldest(const struct lp_table *table, int rank, int64_t key)
{
    return table->queue_count > 0 ? *find(table, rank, key) : NULL;
}

void lp_table_append(struct lp_table *table, struct lp_table_entry *entry, int rank, int64_t key)
{
    struct lp_table_entry **place = find(table, rank, key);
    struct lp_table_entry *oldest = *place;
    if (oldest) {
        *entry = (struct lp_table_entry){oldest, oldest->previous, .key = key, .rank = rank};
        oldest->previous->next = entry;
        oldest->previous = entry;
        return;
    }
    *entry = (struct lp_table_entry){entry, entry, .key = key, .rank = rank, .is_oldest = true};
    *place = entry;
    if (++table->queue_count > table->bucket_count)
        resize(table, 2 * table->bucket_count);
}

void lp_table_remove(struct lp_table *table, struct lp_table_entry *entry)
{
    struct lp_table_entry *next = entry->next;
    next->previous = entry->previous;
    entry->previous->next = next;
    if (next == entry) {
        *find(table, entry->rank, entry->key) = entry->next_in_bucket;
        table->queue_count--;
    } else if (entry->is_oldest) {
        next->is_oldest = true;
        next->next_in_bucket = entry->next_in_bucket;
        *find(table, entry->rank, entry->key) = next;
    }
    *entry = (struct lp_table_entry){0};
    if (table->bucket_count > FEWEST_BUCKETS && table->queue_count < table->bucket_count / 4)
        resize(table, table->bucket_count / 2);
}
