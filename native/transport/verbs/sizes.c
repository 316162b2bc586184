#include "transport/verbs/sizes.h"

#include "base/util.h"

enum {
    /* Cards pin a queue pair and its share of the completion queue too. */
    QUEUE_BYTES_PER_FRAME = 2560,
    PEERS_BUDGET = 1536 * 1024, /* for all peers' cells and shortest queues, while that suffices */
    CELL_UNIT = 256,
    SMALL_CELL_BYTES = 32 * 1024,
    LIMIT_SHARES = 4, /* a process has several communicators, and links for sends besides */
};

_Static_assert(LP_POOL_PAGES + (LP_VERBS_MOST_SLOTS - LP_VERBS_FEWEST_SLOTS) * LP_FRAME_PAGES <=
                   LP_MOST_POOL_PAGES,
               "the largest pool can be tracked");

/* About how long a thread takes to fill or to read a frame. */
static const double lending_seconds = 100e-6;

/* With few peers the cells take whole frames, and no frame waits for a grant. But then only as many
 * frames travel as there are cells, so with more slots than that the large ones go there. */
static uint32_t choose_cell_bytes(int peers, int slots)
{
    int queue_bytes = LP_VERBS_LEAST_DEPTH * QUEUE_BYTES_PER_FRAME;
    int share = (PEERS_BUDGET / LP_MAX(peers, 1) - queue_bytes) / LP_VERBS_CELLS;
    int most = slots > LP_VERBS_CELLS ? SMALL_CELL_BYTES : LP_FRAME_MAX_BYTES;
    return (uint32_t)LP_MIN(LP_MAX(share / CELL_UNIT, 1) * CELL_UNIT, most);
}

struct lp_verbs_sizes lp_verbs_sizes_with(int peers, int slots)
{
    size_t pool_pages = LP_POOL_PAGES + (size_t)(slots - LP_VERBS_FEWEST_SLOTS) * LP_FRAME_PAGES;
    struct lp_verbs_sizes sizes = {
        .peers = peers,
        .slots = slots,
        .depth = LP_MAX(slots, LP_VERBS_LEAST_DEPTH),
        .cell_bytes = choose_cell_bytes(peers, slots),
        .pool_bytes = pool_pages * LP_PAGE_BYTES,
    };
    sizes.incoming_bytes =
        (size_t)slots * LP_FRAME_MAX_BYTES +
        (size_t)peers * (LP_VERBS_CELLS * (size_t)sizes.cell_bytes + LP_VERBS_ADDRESS_BYTES);
    sizes.send_requests = 2 * sizes.depth;
    /* Each message uses up a receive. A peer can be ahead by one for each cell and slot that it may
     * fill, each request and grant that it may make, and each batch of credits. */
    sizes.receive_requests =
        LP_VERBS_CELLS + slots + 2 * sizes.depth + LP_VERBS_CELLS / LP_VERBS_CREDIT_BATCH;
    sizes.locked_bytes = sizes.pool_bytes + sizes.incoming_bytes +
                         (size_t)peers * (size_t)sizes.depth * QUEUE_BYTES_PER_FRAME;
    return sizes;
}

bool lp_verbs_sizes_fit(const struct lp_verbs_sizes *sizes, const struct lp_ibv_device_attr *limits)
{
    return sizes->peers <= limits->max_qp && sizes->receive_requests <= limits->max_qp_wr &&
           sizes->peers * (sizes->send_requests + sizes->receive_requests) <= limits->max_cqe;
}

struct lp_verbs_sizes lp_verbs_sizes_for(const struct lp_transport_config *config, double gigabits,
                                         const struct lp_ibv_device_attr *limits,
                                         size_t lockable_bytes)
{
    /* A frame holds its place for one round trip to get a slot, and for another to be written. */
    double bytes = gigabits * 1e9 / 8 * (2 * config->round_trip + lending_seconds);
    int slots = (int)LP_MIN(bytes / LP_FRAME_MAX_BYTES + 1, LP_VERBS_MOST_SLOTS);
    size_t budget = lockable_bytes / LIMIT_SHARES / (size_t)LP_MAX(config->rails, 1);
    for (; slots > LP_VERBS_FEWEST_SLOTS; slots--) {
        struct lp_verbs_sizes sizes = lp_verbs_sizes_with(config->size - 1, slots);
        if (sizes.locked_bytes <= budget && lp_verbs_sizes_fit(&sizes, limits))
            return sizes;
    }
    return lp_verbs_sizes_with(config->size - 1, LP_VERBS_FEWEST_SLOTS);
}
