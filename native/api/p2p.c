/* The public send and receive. */
#include "api/p2p.h"

#include <stdlib.h>

#include "api/comm.h"

static lpcoll_result check_letter(const lpcoll_comm *comm, const struct lp_letter *letter)
{
    if (!comm)
        return lp_fail_argument("comm is NULL");
    int size = lpcoll_comm_size(comm);
    bool from_any = !letter->sends && letter->peer == LPCOLL_ANY_RANK;
    if (size == 1)
        return lp_fail_argument("a message needs another rank, and this communicator has one only");
    if (!from_any &&
        (letter->peer < 0 || letter->peer >= size || letter->peer == comm->engine.rank))
        return lp_fail_argument("the %s is %d; it must be a rank from 0 to %d, other than this one",
                                letter->sends ? "destination" : "source", letter->peer, size - 1);
    return lp_check_buffer(letter->data, letter->count, letter->dtype,
                           letter->sends ? "input" : "output");
}

static lpcoll_result post(lpcoll_comm *comm, struct lp_letter letter, lpcoll_request **request)
{
    if (request)
        *request = NULL;
    LP_TRY(check_letter(comm, &letter));
    lpcoll_request *made = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    made->letter = letter;
    lpcoll_result result = lp_queue_admit_letter(&comm->queue, made);
    if (result == LPCOLL_SUCCESS) {
        lp_mailbox_post(&comm->mailbox, made);
        if (request) {
            *request = made;
            return LPCOLL_SUCCESS;
        }
        result = lp_queue_wait(made);
    }
    free(made);
    return result;
}

lpcoll_result lp_send(lpcoll_comm *comm, struct lp_cuda_visit *visit, const void *input,
                      uint64_t count, lpcoll_dtype dtype, int destination, int64_t tag,
                      lpcoll_request **request)
{
    struct lp_letter letter = {
        true, (char *)input, count, dtype, destination, tag, .parcel = {.visit = visit}};
    return post(comm, letter, request);
}

lpcoll_result lp_recv(lpcoll_comm *comm, struct lp_cuda_visit *visit, void *output, uint64_t count,
                      lpcoll_dtype dtype, int source, int64_t tag, int *sender,
                      lpcoll_request **request)
{
    struct lp_letter letter = {false,  output, count,  dtype,
                               source, tag,    sender, .parcel = {.visit = visit}};
    return post(comm, letter, request);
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
