#include "api/submit.h"

#include <stdlib.h>

#include "api/comm.h"
#include "base/util.h"

enum { SEGMENTS_ON_STACK = 16 };

static lpcoll_result init_p2p(struct lp_p2p_request *p2p, const struct lp_submission *submission,
                              const struct lp_context *context)
{
    bool sends = submission->kind == LP_SEND;
    int peer = submission->peer;
    int size = context->topology->size;
    bool from_any = !sends && peer == LPCOLL_ANY_RANK;
    if (size == 1)
        return lp_fail_argument("a message needs another rank, and this communicator has one only");
    if (!from_any && (peer < 0 || peer >= size || peer == context->rank))
        return lp_fail_argument("the %s is %d; it must be a rank from 0 to %d, other than this one",
                                sends ? "destination" : "source", peer, size - 1);

    const lpcoll_array *array = submission->arguments.arrays;
    *p2p = (struct lp_p2p_request){
        .sends = sends,
        .data = sends ? (char *)array->input : array->output,
        .count = array->count,
        .dtype = array->dtype,
        .peer = peer,
        .tag = submission->tag,
        .sender = submission->sender,
        .array = {.device_op = submission->arguments.device_op},
    };
    return lp_check_buffer(p2p->data, p2p->count, p2p->dtype, sends ? "input" : "output");
}

static lpcoll_result start(lpcoll_comm *comm, const struct lp_submission *submission,
                           lpcoll_request *request, struct lp_segment *segments, bool blocking)
{
    request->is_p2p = submission->kind != LP_COLLECTIVE;
    if (request->is_p2p)
        LP_TRY(init_p2p(&request->p2p, submission, &comm->context));
    else
        LP_TRY(lp_call_init(&request->call, segments, &submission->arguments, &comm->context));
    if (!request->is_p2p && submission->signature) {
        struct lp_signature *signature = &request->call.signature;
        uint64_t own_hash = signature->hash;
        *signature = *submission->signature;
        signature->hash = lp_hash(signature->hash, own_hash);
    }
    return lp_queue_submit(&comm->queue, request, blocking);
}

lpcoll_result lp_submit(lpcoll_comm *comm, const struct lp_submission *submission,
                        lpcoll_request **request)
{
    if (request)
        *request = NULL;
    if (!comm)
        return lp_fail_argument("comm is NULL");
    size_t segments = 0;
    if (submission->kind == LP_COLLECTIVE)
        segments = lp_call_segment_count(&submission->arguments, comm->engine.topology.size);
    if (!request && segments <= SEGMENTS_ON_STACK) { /* the usual call allocates nothing */
        lpcoll_request on_stack;
        struct lp_segment few[SEGMENTS_ON_STACK];
        return start(comm, submission, &on_stack, few, true);
    }
    if (segments > INT32_MAX)
        return lp_fail_argument("%zu arrays are too many for one call", segments);

    /* The segments follow the request. As on the stack, neither needs zeros, which take time. */
    lpcoll_request *made = malloc(sizeof *made + segments * sizeof(struct lp_segment));
    if (!made)
        return lp_fail_errno("out of memory for a call of %zu arrays or slices", segments);
    lpcoll_result result = start(comm, submission, made, (struct lp_segment *)(made + 1), !request);
    if (request && result == LPCOLL_SUCCESS)
        *request = made;
    else
        free(made);
    return result;
}
