#include "call.h"

#include "package.h"

/* The first fields of lpcoll._calls.Kind. */
enum { KIND_CODE, KIND_COLLECTIVE };

/* ---- Arguments. Where one was not given, its reader leaves the default, which is zero. ---- */

static bool is_none(const PyObject *object)
{
    return !object || object == Py_None;
}

static bool read_text(PyObject *object, const char **text)
{
    if (is_none(object))
        return true;
    if (!PyUnicode_CheckExact(object))
        return false;
    Py_ssize_t length = 0;
    *text = PyUnicode_AsUTF8AndSize(object, &length);
    if (!*text)
        PyErr_Clear(); /* a lone surrogate */
    return *text && strlen(*text) == (size_t)length;
}

static bool read_codec(struct lp_plain_call *call, PyObject *codec)
{
    if (codec && (PyObject *)Py_TYPE(codec) == lp_package.codec_type) {
        codec = call->codec_text = PyObject_Str(codec);
        if (!codec)
            return false;
    }
    return read_text(codec, &call->array.codec);
}

static bool read_op(PyObject *object, lpcoll_op *op)
{
    if (!object || object == lp_package.sum)
        return true;
    const char *name = NULL;
    for (*op = LPCOLL_SUM; PyUnicode_CheckExact(object) && (name = lp_op_name(*op)); (*op)++) {
        if (PyUnicode_CompareWithASCIIString(object, name) == 0)
            return true;
    }
    return false;
}

static bool read_integer(PyObject *object, int64_t *number)
{
    if (!object)
        return true;
    if (!PyLong_CheckExact(object))
        return false;
    int overflow = 0;
    *number = PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow;
}

static bool read_rank(PyObject *object, int *rank)
{
    int64_t number = 0;
    if (!read_integer(object, &number) || number < 0 || number >= LPCOLL_MAX_RANKS)
        return false;
    *rank = (int)number;
    return true;
}

/* One for each rank, from a list or a tuple, which add up to `total`. */
static bool read_counts(PyObject *object, int size, uint64_t total, uint64_t *counts)
{
    bool are_equal = is_none(object);
    bool is_list = !are_equal && PyList_CheckExact(object);
    if (!are_equal && !((is_list || PyTuple_CheckExact(object)) && Py_SIZE(object) == size))
        return false;
    uint64_t left = total;
    for (int i = 0; i < size; i++) {
        int64_t count = (int64_t)(total / (uint64_t)size);
        if (!are_equal &&
            !read_integer(is_list ? PyList_GetItem(object, i) : PyTuple_GetItem(object, i), &count))
            return false;
        if (count < 0 || (uint64_t)count > left)
            return false;
        counts[i] = (uint64_t)count;
        left -= counts[i];
    }
    return left == 0;
}

/* ---- Arrays ---- */

/* How many slices of one size the input and the output have on this rank; 0 if it uses none. */
struct slices {
    uint64_t input, output;
};

/* Sets all of the call's array but its count. */
static bool read_buffers(struct lp_plain_call *call, PyObject *x, PyObject *out,
                         struct slices slices)
{
    struct lp_plain_array *input = &call->input;
    struct lp_plain_array *output = &call->output;
    if (slices.input && (!x || !lp_read_plain_array(x, input)))
        return false;
    if (slices.input && slices.output && out == x) {
        *output = *input;
        output->owner = NULL;
    } else if (slices.output && (!out || !lp_read_plain_array(out, output))) {
        return false;
    }
    call->array.input = input->data;
    call->array.output = output->data;
    call->array.dtype = slices.input ? input->dtype : output->dtype;
    return !slices.output || (output->writable && output->dtype == call->array.dtype);
}

static bool read_arrays(struct lp_plain_call *call, PyObject *x, PyObject *out,
                        struct slices slices)
{
    if (!read_buffers(call, x, out, slices))
        return false;
    uint64_t count = slices.input ? call->input.count : call->output.count;
    if (slices.input > 1)
        count /= slices.input;
    call->array.count = count;
    return call->input.count == slices.input * count && call->output.count == slices.output * count;
}

static bool read_uneven(struct lp_plain_call *call, PyObject *const *fields, int size)
{
    if (!read_buffers(call, fields[LP_X], fields[LP_OUT], (struct slices){1, 1}))
        return false;
    uint64_t *counts = call->counts = PyMem_Malloc(2 * (size_t)size * sizeof *counts);
    if (!counts)
        return false;
    call->submission.arguments.send_counts = counts;
    call->submission.arguments.recv_counts = counts + size;
    return read_counts(fields[LP_SEND_COUNTS], size, call->input.count, counts) &&
           read_counts(fields[LP_RECV_COUNTS], size, call->output.count, counts + size);
}

/* ---- Calls ---- */

static bool read_collective(struct lp_plain_call *call, PyObject *const *fields,
                            const struct lp_context *context)
{
    struct lp_arguments *arguments = &call->submission.arguments;
    if (!is_none(fields[LP_FEEDBACK]) || !is_none(fields[LP_MEASURES]) ||
        !is_none(fields[LP_BASE]) || !read_op(fields[LP_OP], &arguments->op) ||
        !read_rank(fields[LP_PEER], &arguments->root) || !read_codec(call, fields[LP_CODEC]) ||
        !read_text(fields[LP_ALGORITHM], &arguments->algorithm))
        return false;
    uint64_t all = (uint64_t)context->topology->size;
    uint64_t all_at_root = arguments->root == context->rank ? all : 0;
    PyObject *x = fields[LP_X];
    PyObject *out = call->returned = fields[LP_OUT] ? fields[LP_OUT] : Py_None;
    struct slices slices = {1, 1};
    switch (arguments->collective) {
    case LP_BARRIER:
        arguments->array_count = 0;
        return is_none(x); /* or else it is a signature to compare */
    case LP_ALLREDUCE:
    case LP_REDUCE:
    case LP_BROADCAST:
        out = call->returned = out == Py_None ? x : out;
        break;
    case LP_REDUCE_SCATTER:
        slices.input = all;
        break;
    case LP_ALLGATHER:
        slices.output = all;
        break;
    case LP_ALLTOALL:
        if (!is_none(fields[LP_SEND_COUNTS]) || !is_none(fields[LP_RECV_COUNTS]))
            return read_uneven(call, fields, context->topology->size);
        slices = (struct slices){all, all};
        break;
    case LP_GATHER:
        slices.output = all_at_root;
        break;
    case LP_SCATTER:
        slices.input = all_at_root;
        break;
    }
    return read_arrays(call, x, out, slices);
}

static bool read_message(struct lp_plain_call *call, PyObject *const *fields)
{
    struct lp_submission *submission = &call->submission;
    bool sends = submission->kind == LP_SEND;
    call->returned = sends ? Py_None : NULL;
    if (!sends && fields[LP_PEER] == Py_None)
        submission->peer = LPCOLL_ANY_RANK;
    else if (!read_rank(fields[LP_PEER], &submission->peer))
        return false;
    return read_integer(fields[LP_TAG], &submission->tag) &&
           read_arrays(call, fields[LP_X], fields[LP_X], (struct slices){sends, !sends});
}

bool lp_plain_call_read(struct lp_plain_call *call, PyObject *const fields[LP_FIELDS],
                        const struct lp_context *context)
{
    *call = (struct lp_plain_call){.submission.arguments = {.arrays = &call->array, 1}};
    struct lp_submission *submission = &call->submission;
    PyObject *kind = fields[LP_KIND];
    submission->kind = (enum lp_call_kind)PyLong_AsLong(PyTuple_GetItem(kind, KIND_CODE));
    if (submission->kind != LP_COLLECTIVE)
        return read_message(call, fields);
    submission->arguments.collective =
        (enum lp_collective)PyLong_AsLong(PyTuple_GetItem(kind, KIND_COLLECTIVE));
    return read_collective(call, fields, context);
}

void lp_plain_call_release(struct lp_plain_call *call)
{
    Py_XDECREF(call->input.owner);
    Py_XDECREF(call->output.owner);
    Py_XDECREF(call->codec_text);
    if (call->counts)
        PyMem_Free(call->counts);
}
