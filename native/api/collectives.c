/* The public collectives. */
#include "api/collectives.h"

#include <stdlib.h>

#include "api/comm.h"

static lpcoll_result start(lpcoll_comm *comm, const struct lp_arguments *arguments,
                           lpcoll_request *request, struct lp_segment *segments, bool blocking)
{
    LP_TRY(lp_call_init(&request->call, segments, arguments, &comm->context));
    return lp_queue_submit(&comm->queue, request, blocking);
}

static lpcoll_result submit(lpcoll_comm *comm, struct lp_arguments arguments,
                            lpcoll_request **request)
{
    if (request)
        *request = NULL;
    if (!comm)
        return lp_fail_argument("comm is NULL");
    size_t segments = lp_call_segment_count(&arguments, lpcoll_comm_size(comm));
    if (!request && segments <= 1) { /* the usual call allocates nothing */
        lpcoll_request on_stack;
        struct lp_segment segment;
        return start(comm, &arguments, &on_stack, &segment, true);
    }
    if (segments > INT32_MAX)
        return lp_fail_argument("%zu arrays are too many for one call", segments);

    /* The segments follow the request. */
    lpcoll_request *made = lp_allocate(1, sizeof *made + segments * sizeof(struct lp_segment));
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    lpcoll_result result = start(comm, &arguments, made, (struct lp_segment *)(made + 1), !request);
    if (request && result == LPCOLL_SUCCESS)
        *request = made;
    else
        free(made);
    return result;
}

lpcoll_result lpcoll_allreduce(lpcoll_comm *comm, const void *input, void *output, uint64_t count,
                               lpcoll_dtype dtype, lpcoll_op op, const char *codec,
                               const char *algorithm, lpcoll_request **request)
{
    lpcoll_array array = {input, output, count, dtype, codec, NULL};
    return lpcoll_allreduce_arrays(comm, &array, 1, op, algorithm, request);
}

lpcoll_result lpcoll_allreduce_arrays(lpcoll_comm *comm, const lpcoll_array *arrays,
                                      size_t array_count, lpcoll_op op, const char *algorithm,
                                      lpcoll_request **request)
{
    struct lp_arguments arguments = {LP_ALLREDUCE, arrays, array_count, op, .algorithm = algorithm};
    return submit(comm, arguments, request);
}

lpcoll_result lpcoll_barrier(lpcoll_comm *comm, lpcoll_request **request)
{
    return submit(comm, (struct lp_arguments){LP_BARRIER, .algorithm = "auto"}, request);
}

lpcoll_result lpcoll_reduce(lpcoll_comm *comm, const lpcoll_array *array, lpcoll_op op, int root,
                            lpcoll_request **request)
{
    return lp_reduce_arrays(comm, array, 1, op, root, request);
}

lpcoll_result lp_reduce_arrays(lpcoll_comm *comm, const lpcoll_array *arrays, size_t array_count,
                               lpcoll_op op, int root, lpcoll_request **request)
{
    struct lp_arguments arguments = {LP_REDUCE, arrays, array_count, op, .root = root};
    return submit(comm, arguments, request);
}

lpcoll_result lpcoll_broadcast(lpcoll_comm *comm, const lpcoll_array *array, int root,
                               lpcoll_request **request)
{
    return lp_broadcast_arrays(comm, array, 1, root, request);
}

lpcoll_result lp_broadcast_arrays(lpcoll_comm *comm, const lpcoll_array *arrays, size_t array_count,
                                  int root, lpcoll_request **request)
{
    struct lp_arguments arguments = {LP_BROADCAST, arrays, array_count, .root = root};
    return submit(comm, arguments, request);
}

lpcoll_result lpcoll_reduce_scatter(lpcoll_comm *comm, const lpcoll_array *array, lpcoll_op op,
                                    lpcoll_request **request)
{
    return submit(comm, (struct lp_arguments){LP_REDUCE_SCATTER, array, 1, .op = op}, request);
}

lpcoll_result lpcoll_allgather(lpcoll_comm *comm, const lpcoll_array *array,
                               lpcoll_request **request)
{
    return submit(comm, (struct lp_arguments){LP_ALLGATHER, array, .array_count = 1}, request);
}

lpcoll_result lpcoll_alltoall(lpcoll_comm *comm, const lpcoll_array *array,
                              const uint64_t *send_counts, const uint64_t *recv_counts,
                              lpcoll_request **request)
{
    struct lp_arguments arguments = {LP_ALLTOALL, array, 1, .send_counts = send_counts,
                                     .recv_counts = recv_counts};
    return submit(comm, arguments, request);
}

lpcoll_result lpcoll_gather(lpcoll_comm *comm, const lpcoll_array *array, int root,
                            lpcoll_request **request)
{
    return submit(comm, (struct lp_arguments){LP_GATHER, array, 1, .root = root}, request);
}

lpcoll_result lpcoll_scatter(lpcoll_comm *comm, const lpcoll_array *array, int root,
                             lpcoll_request **request)
{
    return submit(comm, (struct lp_arguments){LP_SCATTER, array, 1, .root = root}, request);
}

lpcoll_result lp_cuda_collective(lpcoll_comm *comm, const lpcoll_array *arrays,
                                 enum lp_collective collective, struct lp_device_op *device_op,
                                 size_t array_count, lpcoll_op op, const char *algorithm, int root,
                                 const uint64_t *send_counts, const uint64_t *recv_counts,
                                 lpcoll_request **request)
{
    struct lp_arguments arguments = {collective, arrays,      array_count, op,       algorithm,
                                     root,       send_counts, recv_counts, device_op};
    return submit(comm, arguments, request);
}
