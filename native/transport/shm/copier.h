/* Copies frames for one reader, by whichever of two ways is faster at the time.
 *
 * Between cores that share a cache, plain stores are best. Between dies or sockets each line must
 * first be taken back from the reader's cache, and stores that go straight to memory are twice as
 * fast. The scheduler or a hypervisor may move either rank, so the copier keeps timing both. */
#ifndef LP_TRANSPORT_SHM_COPIER_H
#define LP_TRANSPORT_SHM_COPIER_H

#include "transport/iovec.h"

/* Zero at first. */
struct lp_copier {
    double seconds_per_byte[2]; /* of plain stores, and of streaming ones */
    unsigned frames;
};

void lp_copier_fill(struct lp_copier *copier, const struct lp_iovec *iovec);

#endif
