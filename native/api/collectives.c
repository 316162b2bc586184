/* The public collectives, send and receive. Each only describes its call. */
#include "api/submit.h"

#define COLLECTIVE(...) (&(struct lp_submission){.arguments = {__VA_ARGS__}})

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
    return lp_submit(
        comm, COLLECTIVE(LP_ALLREDUCE, arrays, array_count, op, .algorithm = algorithm), request);
}

lpcoll_result lpcoll_barrier(lpcoll_comm *comm, lpcoll_request **request)
{
    return lp_submit(comm, COLLECTIVE(LP_BARRIER, .algorithm = "auto"), request);
}

lpcoll_result lpcoll_reduce(lpcoll_comm *comm, const lpcoll_array *array, lpcoll_op op, int root,
                            lpcoll_request **request)
{
    return lp_submit(comm, COLLECTIVE(LP_REDUCE, array, 1, op, .root = root), request);
}

lpcoll_result lpcoll_broadcast(lpcoll_comm *comm, const lpcoll_array *array, int root,
                               lpcoll_request **request)
{
    return lp_submit(comm, COLLECTIVE(LP_BROADCAST, array, 1, .root = root), request);
}

lpcoll_result lpcoll_broadcast_ex(lpcoll_comm *comm, const lpcoll_array *array, const void *base,
                                  int root, lpcoll_request **request)
{
    return lp_submit(comm, COLLECTIVE(LP_BROADCAST, array, 1, .root = root, .bases = &base),
                     request);
}

lpcoll_result lpcoll_reduce_scatter(lpcoll_comm *comm, const lpcoll_array *array, lpcoll_op op,
                                    lpcoll_request **request)
{
    return lp_submit(comm, COLLECTIVE(LP_REDUCE_SCATTER, array, 1, .op = op), request);
}

lpcoll_result lpcoll_allgather(lpcoll_comm *comm, const lpcoll_array *array,
                               lpcoll_request **request)
{
    return lp_submit(comm, COLLECTIVE(LP_ALLGATHER, array, .array_count = 1), request);
}

lpcoll_result lpcoll_reduce_scatter_ex(lpcoll_comm *comm, const lpcoll_array *array, lpcoll_op op,
                                       const char *algorithm, lpcoll_request **request)
{
    return lp_submit(comm, COLLECTIVE(LP_REDUCE_SCATTER, array, 1, op, .algorithm = algorithm),
                     request);
}

lpcoll_result lpcoll_allgather_ex(lpcoll_comm *comm, const lpcoll_array *array,
                                  const char *algorithm, lpcoll_request **request)
{
    return lp_submit(comm, COLLECTIVE(LP_ALLGATHER, array, 1, .algorithm = algorithm), request);
}

lpcoll_result lpcoll_alltoall(lpcoll_comm *comm, const lpcoll_array *array,
                              const uint64_t *send_counts, const uint64_t *recv_counts,
                              lpcoll_request **request)
{
    return lp_submit(
        comm,
        COLLECTIVE(LP_ALLTOALL, array, 1, .send_counts = send_counts, .recv_counts = recv_counts),
        request);
}

lpcoll_result lpcoll_gather(lpcoll_comm *comm, const lpcoll_array *array, int root,
                            lpcoll_request **request)
{
    return lp_submit(comm, COLLECTIVE(LP_GATHER, array, 1, .root = root), request);
}

lpcoll_result lpcoll_scatter(lpcoll_comm *comm, const lpcoll_array *array, int root,
                             lpcoll_request **request)
{
    return lp_submit(comm, COLLECTIVE(LP_SCATTER, array, 1, .root = root), request);
}

lpcoll_result lpcoll_send(lpcoll_comm *comm, const void *input, uint64_t count, lpcoll_dtype dtype,
                          int destination, int64_t tag, lpcoll_request **request)
{
    lpcoll_array array = {.input = input, .count = count, .dtype = dtype};
    return lp_submit(comm,
                     &(struct lp_submission){{.arrays = &array}, LP_SEND, destination, .tag = tag},
                     request);
}

lpcoll_result lpcoll_recv(lpcoll_comm *comm, void *output, uint64_t count, lpcoll_dtype dtype,
                          int source, int64_t tag, int *sender, lpcoll_request **request)
{
    lpcoll_array array = {.output = output, .count = count, .dtype = dtype};
    return lp_submit(
        comm, &(struct lp_submission){{.arrays = &array}, LP_RECV, source, tag, .sender = sender},
        request);
}
