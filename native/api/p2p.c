/* The public send and receive. */
#include "api/p2p.h"

#include <stdlib.h>

#include "api/comm.h"

static lpcoll_result check_message(const lpcoll_comm *comm, const struct lp_p2p_request *message)
{
    if (!comm)
        return lp_fail_argument("comm is NULL");
    int size = lpcoll_comm_size(comm);
    bool from_any = !message->sends && message->peer == LPCOLL_ANY_RANK;
    if (size == 1)
        return lp_fail_argument("a message needs another rank, and this communicator has one only");
    if (!from_any &&
        (message->peer < 0 || message->peer >= size || message->peer == comm->engine.rank))
        return lp_fail_argument("the %s is %d; it must be a rank from 0 to %d, other than this one",
                                message->sends ? "destination" : "source", message->peer, size - 1);
    return lp_check_buffer(message->data, message->count, message->dtype,
                           message->sends ? "input" : "output");
}

static lpcoll_result post(lpcoll_comm *comm, struct lp_p2p_request message,
                          lpcoll_request **request)
{
    if (request)
        *request = NULL;
    LP_TRY(check_message(comm, &message));
    lpcoll_request *made = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    made->p2p = message;
    lpcoll_result result = lp_queue_admit_p2p(&comm->queue, made);
    if (result == LPCOLL_SUCCESS) {
        lp_p2p_post(&comm->p2p, &made->p2p);
        if (request) {
            *request = made;
            return LPCOLL_SUCCESS;
        }
        result = lp_queue_wait(made);
    }
    free(made);
    return result;
}

lpcoll_result lp_send(lpcoll_comm *comm, struct lp_device_op *device_op, const void *input,
                      uint64_t count, lpcoll_dtype dtype, int destination, int64_t tag,
                      lpcoll_request **request)
{
    struct lp_p2p_request message = {
        true, (char *)input, count, dtype, destination, tag, .array = {.device_op = device_op}};
    return post(comm, message, request);
}

lpcoll_result lp_recv(lpcoll_comm *comm, struct lp_device_op *device_op, void *output,
                      uint64_t count, lpcoll_dtype dtype, int source, int64_t tag, int *sender,
                      lpcoll_request **request)
{
    struct lp_p2p_request message = {false,  output, count,  dtype,
                                     source, tag,    sender, .array = {.device_op = device_op}};
    return post(comm, message, request);
}

lpcoll_result lpcoll_send(lpcoll_comm *comm, const void *input, uint64_t count, lpcoll_dtype dtype,
                          int destination, int64_t tag, lpcoll_request **request)
{
    return lp_send(comm, NULL, input, count, dtype, destination, tag, request);
}

lpcoll_result lpcoll_recv(lpcoll_comm *comm, void *output, uint64_t count, lpcoll_dtype dtype,
                          int source, int64_t tag, int *sender, lpcoll_request **request)
{
    return lp_recv(comm, NULL, output, count, dtype, source, tag, sender, request);
}
