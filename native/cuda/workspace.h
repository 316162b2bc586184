/* A workspace: what a call needs to run its pieces on the kernels. A device keeps as many as calls
 * have ever done so at once. All functions need its context. */
#ifndef LP_CUDA_WORKSPACE_H
#define LP_CUDA_WORKSPACE_H

#include "cuda/device.h"
#include "cuda/ring.h"

enum { LP_UPLOAD_SLOTS = 8, LP_DOWNLOAD_SLOTS = 16, LP_LAUNCH_EVENTS = 16 };

struct lp_workspace {
    struct lp_workspace *next; /* among the idle ones */
    struct lp_cuda_device *device;
    struct lp_ring uploads, downloads;
    /* Taken in turn. To wait for one that has been recorded again only takes longer. */
    lp_cu_event launches[LP_LAUNCH_EVENTS];
    void *memory; /* on the device; it only grows */
    size_t bytes;
};

/* One with empty rings, and at least so many bytes on the device. */
lpcoll_result lp_workspace_borrow(struct lp_cuda_device *device, size_t bytes,
                                  struct lp_workspace **workspace);

/* As lp_cuda_drain_stream, for both rings. */
bool lp_workspace_drain(const struct lp_workspace *workspace);

/* Once the device is done with it. */
void lp_workspace_return(struct lp_workspace *workspace);

#endif
