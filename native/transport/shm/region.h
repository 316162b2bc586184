/* A rank's shared memory and its doorbell, and how other ranks on the host get hold of them.
 *
 * The memory is a memfd and the doorbell a pipe. Neither has a name in any file system, so nothing
 * outlives the ranks, however they end. Peers open both through /proc/PID/fd, which the kernel
 * allows only to the same user and which needs no listener that an outsider could reach. */
#ifndef LP_TRANSPORT_SHM_REGION_H
#define LP_TRANSPORT_SHM_REGION_H

#include "lpcoll.h"

struct lp_shm_file {
    uint64_t device;
    uint64_t inode;
    int32_t fd; /* in the owner's process */
};

/* All that a peer needs to attach. */
struct lp_shm_address {
    uint64_t token; /* random, and stored in the memory: reading it there proves the sharing */
    int32_t pid;
    struct lp_shm_file memory;
    struct lp_shm_file doorbell;
};

/* All zero when closed. */
struct lp_shm_region {
    void *memory; /* aligned to a page */
    size_t bytes;
    int memory_fd; /* kept open by the owner only */
    int doorbell;  /* readable from a ring until the next clear */
};

lpcoll_result lp_shm_region_create(size_t bytes, struct lp_shm_region *region,
                                   struct lp_shm_address *address);
lpcoll_result lp_shm_region_attach(size_t bytes, const struct lp_shm_address *address,
                                   struct lp_shm_region *region);
void lp_shm_region_close(struct lp_shm_region *region);

void lp_shm_region_ring(const struct lp_shm_region *region);
void lp_shm_region_clear(const struct lp_shm_region *region);

#endif
