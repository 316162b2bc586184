/* The table of queues, against a search through all entries. */
#include "base/util.h"
#include "check.h"
#include "p2p/table.h"

enum { ITEMS = 2000, STEPS = 20 * ITEMS };

static struct item {
    struct lp_table_entry entry;
    uint64_t added; /* at which step; 0 while it is not in the table */
    int rank;
    int64_t key;
} items[ITEMS];

static void check_oldest(const struct lp_table *table, int rank, int64_t key)
{
    struct item *oldest = NULL;
    for (struct item *item = items; item < items + ITEMS; item++) {
        if (item->added && item->rank == rank && item->key == key &&
            (!oldest || item->added < oldest->added))
            oldest = item;
    }
    CHECK(LP_TABLE_OWNER(lp_table_oldest(table, rank, key), struct item, entry) == oldest,
          "rank %d, key %lld", rank, (long long)key);
}

static void remove_item(struct lp_table *table, struct item *item)
{
    lp_table_remove(table, &item->entry);
    item->added = 0;
    check_oldest(table, item->rank, item->key);
}

static void add_and_remove_at_random(uint64_t keys)
{
    struct lp_table table;
    CHECK_OK(lp_table_init(&table));
    size_t first_buckets = table.bucket_count;
    for (uint64_t step = 1; step <= STEPS; step++) {
        uint64_t random = lp_hash(keys, step);
        struct item *item = &items[random % ITEMS];
        CHECK(lp_table_entry_is_used(&item->entry) == (item->added > 0), "at step %d", (int)step);
        if (item->added) {
            remove_item(&table, item);
            continue;
        }
        *item = (struct item){.added = step,
                              .rank = (int)(random >> 16 & 3) - 1,
                              .key = -(int64_t)((random >> 20) % keys << 32)};
        lp_table_append(&table, &item->entry, item->rank, item->key);
        check_oldest(&table, item->rank, item->key);
        CHECK(table.queue_count <= table.bucket_count, "it has not grown");
    }
    for (struct item *item = items; item < items + ITEMS; item++) {
        if (item->added)
            remove_item(&table, item);
    }
    CHECK(table.queue_count == 0 && table.bucket_count == first_buckets, "it has not shrunk");
    lp_table_close(&table);
}

int main(void)
{
    add_and_remove_at_random(1);
    add_and_remove_at_random(100);
    add_and_remove_at_random(1000000);
    return EXIT_SUCCESS;
}
