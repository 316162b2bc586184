/* The one way to make a call, for lpcoll.h's functions and the Python package alike. */
#ifndef LP_API_SUBMIT_H
#define LP_API_SUBMIT_H

#include "call/call.h"

enum lp_call_kind { LP_COLLECTIVE, LP_SEND, LP_RECV };

struct lp_submission {
    /* A send or a receive uses only the first array and the device_op. */
    struct lp_arguments arguments;
    enum lp_call_kind kind;

    /* Of a send or a receive, as in lpcoll.h. */
    int peer;
    int64_t tag;
    int *sender;

    /* If not NULL, ranks compare this too, and errors describe the call by it. */
    const struct lp_signature *signature;
};

/* Blocks if `request` is NULL. The description is needed only until this returns; the memory of its
 * arrays, its device_op and `sender` until the call has finished. */
lpcoll_result lp_submit(lpcoll_comm *comm, const struct lp_submission *submission,
                        lpcoll_request **request);

#endif
