/* A rank's shared memory and its doorbell.
 *
 * The memory is a memfd and the doorbell an eventfd. Neither has a name in any file system, so
 * neither outlives the ranks, however they end. */
#ifndef LP_TRANSPORT_SHM_REGION_H
#define LP_TRANSPORT_SHM_REGION_H

#include "lpcoll.h"

/* All that a peer needs to attach. */
struct lp_shm_files {
    int memory;
    int doorbell;
};

#define LP_SHM_NO_FILES ((struct lp_shm_files){-1, -1})

void lp_shm_files_close(struct lp_shm_files *files);

/* All zero when closed. */
struct lp_shm_region {
    void *memory; /* aligned to a page */
    size_t bytes;
    struct lp_shm_files files; /* only the owner keeps the memory's open */
};

/* Only the first `allocated` bytes have memory behind them. */
lpcoll_result lp_shm_region_create(size_t bytes, size_t allocated, struct lp_shm_region *region);

/* For the owner, before anyone touches a further part. Memory that is allocated and sealed cannot
 * raise SIGBUS later. */
lpcoll_result lp_shm_region_allocate(struct lp_shm_region *region, size_t offset, size_t bytes);

/* Takes the files over, even if it fails. */
lpcoll_result lp_shm_region_attach(size_t bytes, struct lp_shm_files *files,
                                   struct lp_shm_region *region);
void lp_shm_region_close(struct lp_shm_region *region);

#endif
