/* Moves the bytes of sends and receives to and from GPUs, for the mail thread.
 *
 * That thread serves other letters too, so it asks after a caller's stream and never waits for it.
 * All letters share one station on each device. */
#ifndef LP_CUDA_P2P_STAGING_H
#define LP_CUDA_P2P_STAGING_H

#include "cuda/device_op.h"

struct lp_courier {
    struct lp_cuda_patience patience;
    struct lp_cuda_station *stations; /* a list */
    int readers_ahead;
};

/* A letter's array on a GPU. Zero at first, but for the visit. */
struct lp_parcel {
    struct lp_cuda_visit *visit;
    struct lp_cuda_station *station; /* NULL until the caller's streams have come far enough */

    /* Of a receive: a first frame that came before that. */
    void *early;
    size_t early_bytes;

    /* Of a send: the stretch of the array that is being sent, and the next. */
    struct lp_cuda_slot *windows[2];
    uint64_t window_begin;
};

/* LPCOLL_PENDING until the array at `data` may be used. */
lpcoll_result lp_parcel_open(struct lp_courier *courier, struct lp_parcel *parcel, char *data);

/* Of an open parcel, in order: `bytes` from `offset` of the array's `total`. */
lpcoll_result lp_parcel_read(struct lp_courier *courier, struct lp_parcel *parcel, const char *data,
                             uint64_t total, uint64_t offset, void *to, size_t bytes);

/* Only the bytes at offset 0 may come before it is open. */
lpcoll_result lp_parcel_write(struct lp_parcel *parcel, char *data, uint64_t offset,
                              struct lp_bytes from);

/* Waits until the device is done with the array. */
lpcoll_result lp_parcel_close(struct lp_parcel *parcel);

/* After a failure, both of these. The courier's waits for the devices; neither records an error. */
void lp_parcel_drop(struct lp_parcel *parcel);
void lp_courier_close(struct lp_courier *courier);

#endif
