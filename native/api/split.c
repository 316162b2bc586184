/* Splitting a communicator. The rendezvous of all the parts is one all-gather over the
 * whole, so every rank of the whole takes part in it, even one that joins no part. */
#include <stdlib.h>
#include <string.h>

#include "api/comm.h"

struct member {
    int64_t color, key, rank;
};

struct split {
    lpcoll_comm *whole;
    struct member *members; /* of this rank's part, in its order */
    int member_count;
    union lp_peer_info *info; /* by rank in the whole */
    bool had_rendezvous;
    struct lp_error rendezvous; /* how that went */
};

/* As a sum of arrays that are zero elsewhere, since an all-gather would connect every pair. */
static lpcoll_result allgather_bytes(lpcoll_comm *comm, const void *mine, void *all, size_t bytes)
{
    size_t total = (size_t)lpcoll_comm_size(comm) * bytes;
    memset(all, 0, total);
    memcpy((char *)all + (size_t)lpcoll_comm_rank(comm) * bytes, mine, bytes);
    return lpcoll_allreduce(comm, all, all, total, LPCOLL_UINT8, LPCOLL_SUM, "exact", "tree", NULL);
}

static int by_key_and_rank(const void *a, const void *b)
{
    const struct member *left = a;
    const struct member *right = b;
    if (left->key != right->key)
        return left->key < right->key ? -1 : 1;
    return (int)(left->rank - right->rank);
}

static int allgather_part(void *context, const void *mine, void *all, size_t bytes)
{
    struct split *split = context;
    split->had_rendezvous = true;
    if (allgather_bytes(split->whole, mine, split->info, bytes) != LPCOLL_SUCCESS) {
        split->rendezvous = *lp_error_last();
        return 1;
    }
    for (int i = 0; all && i < split->member_count; i++)
        memcpy((char *)all + (size_t)i * bytes, &split->info[split->members[i].rank], bytes);
    return 0;
}

/* The latest error names ranks of a part that the caller never got. */
static struct lp_error in_ranks_of_the_whole(const struct split *split)
{
    int blamed = lpcoll_last_error_rank();
    if (blamed != LP_NO_RANK) {
        int rank = (int)split->members[blamed].rank;
        lp_fail(lp_error_last()->code, rank,
                "cannot split because of rank %d, which was to be rank %d of its part: %s", rank,
                blamed, lpcoll_last_error());
    }
    return *lp_error_last();
}

static lpcoll_result create_part(struct split *split, struct member mine, lpcoll_comm **part)
{
    LP_TRY(allgather_bytes(split->whole, &mine, split->members, sizeof mine));
    for (int i = 0; i < lpcoll_comm_size(split->whole); i++) {
        if (split->members[i].color == mine.color)
            split->members[split->member_count++] = split->members[i];
    }
    qsort(split->members, (size_t)split->member_count, sizeof mine, by_key_and_rank);
    int rank = 0;
    while (split->members[rank].rank != mine.rank)
        rank++;

    struct lp_error creation = {LPCOLL_SUCCESS, LP_NO_RANK, ""};
    if (mine.color >= 0 && lpcoll_comm_create(rank, split->member_count, allgather_part, split,
                                              &split->whole->engine.options, part))
        creation = in_ranks_of_the_whole(split);
    if (!split->had_rendezvous)
        allgather_part(split, &(union lp_peer_info){.bytes = {0}}, NULL,
                       sizeof(union lp_peer_info));
    if (split->rendezvous.code == LPCOLL_SUCCESS)
        return creation.code ? lp_error_raise(&creation) : LPCOLL_SUCCESS;
    lpcoll_comm_destroy(*part);
    *part = NULL;
    return lp_error_raise(&split->rendezvous);
}

lpcoll_result lpcoll_comm_split(lpcoll_comm *comm, int64_t color, int64_t key, lpcoll_comm **part)
{
    if (!comm || !part)
        return lp_fail_argument("comm and part may not be NULL");
    *part = NULL;
    size_t size = (size_t)lpcoll_comm_size(comm);
    struct split split = {.whole = comm,
                          .members = lp_allocate(size, sizeof *split.members),
                          .info = lp_allocate(size, sizeof *split.info)};
    struct member mine = {color, key, lpcoll_comm_rank(comm)};
    lpcoll_result result =
        split.members && split.info ? create_part(&split, mine, part) : LPCOLL_ERROR_SYSTEM;
    free(split.members);
    free(split.info);
    return result;
}
