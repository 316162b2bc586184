/* Arrays on GPUs. */
#include "api/collectives.h"
#include "api/p2p.h"
#include "cuda/device_op.h"
#include "cuda/quantize.h"
#include "cuda/timing.h"

/* These three are in the core's headers, against which cffi checks them. */
#ifndef LP_CUDA_DEVICE_OP_H
enum lp_collective {
    LP_ALLREDUCE,
    LP_BARRIER,
    LP_REDUCE,
    LP_BROADCAST,
    LP_REDUCE_SCATTER,
    LP_ALLGATHER,
    LP_ALLTOALL,
    LP_GATHER,
    LP_SCATTER,
};

enum lp_cuda_motion {
    LP_CUDA_CLEAR,
    LP_CUDA_UPLOAD,
    LP_CUDA_DOWNLOAD,
    LP_CUDA_GATHER,
    LP_CUDA_SCATTER,
};

struct lp_cuda_move {
    enum lp_cuda_motion motion;
    char *dense, *other;
    size_t bytes;
    size_t item_bytes;
    int axes;
    int64_t shape[64], strides[64];
};
#endif

lpcoll_result lp_cuda_device_count(int *count);
lpcoll_result lp_cuda_device_name(int ordinal, char *name, int capacity);
lpcoll_result lp_cuda_device_of(uintptr_t address, int *ordinal);
lpcoll_result lp_cuda_allocate(int ordinal, size_t bytes, void **memory);
void lp_cuda_free(int ordinal, void *memory);
lpcoll_result lp_cuda_time_kernels(int ordinal, const lpcoll_options *options, const char *codec,
                                   const float *values, float *spare, uint64_t count, int repeats,
                                   double seconds[4]);

lpcoll_result lp_device_op_create(int ordinal, const uintptr_t *streams, size_t stream_count,
                                  const struct lp_cuda_move *moves, size_t moves_before,
                                  size_t move_count, struct lp_device_op **device_op);
void lp_device_op_free(struct lp_device_op *device_op);
lpcoll_result lp_device_op_run(struct lp_device_op *device_op, const lpcoll_options *options);
lpcoll_result lp_cuda_quantize(struct lp_device_op *device_op, const lpcoll_options *options,
                               const void *input, void *output, uint64_t count, lpcoll_dtype dtype,
                               const char *codec, bool *done);

lpcoll_result lp_cuda_collective(lpcoll_comm *comm, const lpcoll_array *arrays,
                                 enum lp_collective collective, struct lp_device_op *device_op,
                                 size_t array_count, lpcoll_op op, const char *algorithm, int root,
                                 const uint64_t *send_counts, const uint64_t *recv_counts,
                                 lpcoll_request **request);
lpcoll_result lp_send(lpcoll_comm *comm, struct lp_device_op *device_op, const void *input,
                      uint64_t count, lpcoll_dtype dtype, int destination, int64_t tag,
                      lpcoll_request **request);
lpcoll_result lp_recv(lpcoll_comm *comm, struct lp_device_op *device_op, void *output,
                      uint64_t count, lpcoll_dtype dtype, int source, int64_t tag, int *sender,
                      lpcoll_request **request);
