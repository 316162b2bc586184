/* Moves the bytes of sends and receives to and from GPUs, for the p2p thread.
 *
 * That thread serves other requests too, so it asks after a caller's stream and never waits for it.
 * All requests share one stream context on each device. */
#ifndef LP_CUDA_P2P_STAGING_H
#define LP_CUDA_P2P_STAGING_H

#include "cuda/device_op.h"

struct lp_p2p_staging {
    struct lp_waiter *waiter;
    struct lp_stream_context *streams; /* a list */
    int readers_ahead;
};

/* A request's array on a GPU. Zero at first, but for the device op. */
struct lp_p2p_array {
    struct lp_device_op *device_op;
    struct lp_stream_context *stream; /* NULL until the caller's streams have come far enough */

    /* Of a receive: a first frame that came before that. */
    void *early;
    size_t early_bytes;

    /* Of a send: the part of the array that is being sent, and the next. */
    struct lp_cuda_slot *windows[2];
    uint64_t window_begin;
};

/* LPCOLL_PENDING until the array at `data` may be used. */
lpcoll_result lp_p2p_array_open(struct lp_p2p_staging *staging, struct lp_p2p_array *array,
                                char *data);

/* Of an array that is open, in order: `bytes` from `offset` of the array's `total`. */
lpcoll_result lp_p2p_array_read(struct lp_p2p_staging *staging, struct lp_p2p_array *array,
                                const char *data, uint64_t total, uint64_t offset, void *to,
                                size_t bytes);

/* Only the bytes at offset 0 may come before it is open. */
lpcoll_result lp_p2p_array_write(struct lp_p2p_array *array, char *data, uint64_t offset,
                                 struct lp_bytes from);

/* Waits until the device is done with the array. */
lpcoll_result lp_p2p_array_close(struct lp_p2p_array *array);

/* After a failure, both of these. The second waits for the devices; neither records an error. */
void lp_p2p_array_drop(struct lp_p2p_array *array);
void lp_p2p_staging_close(struct lp_p2p_staging *staging);

#endif
