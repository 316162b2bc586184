/* Gets the parts of frames to one reader, by whichever way is fastest at the time.
 *
 * Between cores that share a cache, plain stores into the frame are best. Between dies or sockets
 * each line must first be taken back from the reader's cache, and stores that go straight to memory
 * are twice as fast. The reader's own copy from the source (reference.h) spares the frame, but the
 * kernel charges it for each page. So the best way depends on the size and its pages too, and the
 * scheduler or a hypervisor may move either rank. The copier keeps timing them all. */
#ifndef LP_TRANSPORT_SHM_COPIER_H
#define LP_TRANSPORT_SHM_COPIER_H

#include "transport/transport.h"

enum lp_copy_way { LP_COPY_PLAIN, LP_COPY_STREAMING, LP_COPY_BY_READER, LP_COPY_WAYS };

/* What becomes of a frame. The ways compare differently for each, and for each size of transfer. */
enum lp_copy_use {
    LP_COPY_WORKED_ON,
    LP_COPY_STORED,
    LP_COPY_EXCHANGED,
    LP_COPY_ONE_WAY,
    LP_COPY_USES
};

enum { LP_SMALLEST_TIMED_COPY = 32 * 1024, LP_COPY_SIZES = 6, LP_COPY_SAMPLES = 3 };

/* Zero at first. A cost is in seconds for each byte. */
struct lp_copier {
    struct lp_copy_class {
        struct lp_copy_costs {
            float latest[LP_COPY_SAMPLES];
            unsigned count;
            uint64_t last_used; /* when the class had so many bytes */
        } of[LP_COPY_WAYS];
        uint64_t bytes;
    } classes[LP_COPY_USES][LP_COPY_SIZES];
    /* A bit for each size at which the reader's copy is best in an exchange. */
    uint8_t votes;
};

struct lp_copy_choice {
    uint8_t way, use, size;
    bool is_timed;
    float cost; /* to the sender */
};

/* Copies the parts, unless it chooses LP_COPY_BY_READER. `peers_votes` are those of the reader's
 * own copier: a rank in a long read makes no frames, so if one of the two reads, both should. */
struct lp_copy_choice lp_copier_fill(struct lp_copier *copier, const struct lp_iovec *iovec,
                                     enum lp_cma cma, uint8_t peers_votes);

/* For a frame that was timed, once it is released. `read_cost` is 0 if the reader made no copy. */
void lp_copier_learn(struct lp_copier *copier, struct lp_copy_choice choice, float read_cost);

#endif
