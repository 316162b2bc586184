/* Describes a call on plain arrays to the core, as lpcoll/_calls.py does for any call. */
#ifndef LP_SHORTCUT_CALL_H
#define LP_SHORTCUT_CALL_H

#include <Python.h>

#include "api/submit.h"
#include "array.h"

/* The fields of lpcoll._calls.Call. */
enum lp_field {
    LP_KIND,
    LP_X,
    LP_OUT,
    LP_OP,
    LP_CODEC,
    LP_ALGORITHM,
    LP_FEEDBACK,
    LP_PEER,
    LP_TAG,
    LP_SEND_COUNTS,
    LP_RECV_COUNTS,
    LP_MEASURES,
    LP_BASE,
    LP_FIELDS
};

struct lp_plain_call {
    struct lp_submission submission;
    lpcoll_array array;
    PyObject *returned; /* borrowed; NULL for a recv, which returns its sender */

    /* What it points to, besides its fields. */
    struct lp_plain_array input, output;
    PyObject *codec_text;
    uint64_t *counts;
};

/* A field that was not given is NULL. False, perhaps with an exception set, for whatever is unusual
 * or wrong. Either way, release the call afterwards. */
bool lp_plain_call_read(struct lp_plain_call *call, PyObject *const fields[LP_FIELDS],
                        const struct lp_context *context);
void lp_plain_call_release(struct lp_plain_call *call);

#endif
