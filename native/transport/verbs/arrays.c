#include "transport/verbs/arrays.h"

#include "transport/verbs/library.h"
#include "transport/verbs/memlock.h"

enum {
    LOCAL_READ = 0,
    /* Registering a byte is taken to cost a quarter of what copying it does. */
    COPY_COST = 4,
};

void lp_verbs_arrays_add(struct lp_verbs_arrays *arrays, const struct lp_verbs_card *card,
                         const void *memory, size_t bytes, size_t traffic)
{
    if (arrays->count == LP_VERBS_MOST_ARRAYS || COPY_COST * traffic < bytes ||
        !lp_ibv_fork_copies_pinned_pages())
        return;
    /* Another thread may be making links meanwhile, and has no way to do without. */
    size_t reserve = lp_verbs_sizes_with(card->sizes.peers, LP_VERBS_FEWEST_SLOTS).locked_bytes;
    if (bytes + reserve > lp_memlock_available())
        return;
    struct lp_ibv_mr *keys = lp_ibv_register(card->domain, (void *)memory, bytes, LOCAL_READ);
    if (keys)
        arrays->keys[arrays->count++] = keys;
}

void lp_verbs_arrays_clear(struct lp_verbs_arrays *arrays)
{
    while (arrays->count > 0)
        lp_ibv.dereg_mr(arrays->keys[--arrays->count]);
    arrays->latest = 0;
}

/* NULL if no array holds all of the part. */
static const struct lp_ibv_mr *find_keys(struct lp_verbs_arrays *arrays,
                                         const struct lp_iovec_part *part)
{
    for (int i = 0; i < arrays->count; i++) {
        int index = (arrays->latest + i) % arrays->count;
        const struct lp_ibv_mr *keys = arrays->keys[index];
        uintptr_t offset = (uintptr_t)part->source - (uintptr_t)keys->addr;
        if (offset < keys->length && part->bytes <= keys->length - offset) {
            arrays->latest = index;
            return keys;
        }
    }
    return NULL;
}

/* Some cards take an entry of length 0 to mean 2 GiB. */
static void append(struct lp_verbs_frame *frame, const char *start, const char *end,
                   const struct lp_ibv_mr *keys)
{
    if (start < end)
        frame->entries[frame->entry_count++] =
            (struct lp_ibv_sge){(uintptr_t)start, (uint32_t)(end - start), keys->lkey};
}

void lp_verbs_arrays_list(struct lp_verbs_arrays *arrays, const struct lp_verbs_card *card,
                          struct lp_iovec *iovec, struct lp_verbs_frame *frame)
{
    enum { BEFORE_PART_AND_AFTER = 3 };
    const char *unlisted = (const char *)card->outgoing.memory + frame->extent.offset;
    const char *end = unlisted + frame->extent.bytes;
    int left = 0;
    for (const struct lp_iovec_part *part = iovec->at; part < iovec->at + iovec->count; part++) {
        const struct lp_ibv_mr *keys = find_keys(arrays, part);
        if (keys && frame->entry_count + BEFORE_PART_AND_AFTER <= card->most_entries) {
            append(frame, unlisted, part->place, card->outgoing.keys);
            append(frame, part->source, part->source + part->bytes, keys);
            unlisted = part->place + part->bytes;
        } else {
            iovec->at[left++] = *part;
        }
    }
    iovec->count = left;
    if (frame->entry_count > 0)
        append(frame, unlisted, end, card->outgoing.keys);
}
