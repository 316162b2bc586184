/* The extension module: what cffi generates, and one function written by hand.
 *
 * Describing a small call through cffi takes longer than the core takes to run it. So calls on
 * plain arrays have this shortcut. It declines whatever is unusual or wrong, and lpcoll/_calls.py
 * then deals with that, so both ways give the same errors. */
#include <Python.h>

#include "api/comm.h"
#include "api/submit.h"
#include "base/dtype.h"
#include "module.h"

/* CMakeLists.txt gives this name to cffi's PyInit__lpcoll. */
PyObject *lp_init_cffi_module(void);

/* The fields of lpcoll._calls.Call, and the first ones of its Kind. */
enum { KIND, X, OUT, OP, CODEC, ALGORITHM, FEEDBACK, PEER, TAG, COUNTS, FIELDS };
enum { KIND_CODE, KIND_COLLECTIVE };

static PyObject *ndarray_type;
static PyObject *dtype_codes; /* by NumPy dtype, for those in the native byte order */

void lp_free_comm_slot(lpcoll_comm **slot)
{
    lpcoll_comm_destroy(*slot);
}

void lp_free_request_slot(lpcoll_request **slot)
{
    lpcoll_request_free(*slot);
}

void lp_free_exchanger_slot(struct lp_exchanger **slot)
{
    lp_exchanger_free(*slot);
}

void lp_free_plan_slot(struct lp_plan **slot)
{
    lp_plan_free(*slot);
}

void lp_free_exchange_slot(struct lp_exchange **slot)
{
    lp_exchange_free(*slot);
}

/* ---- Arguments. Each reader returns false to decline, perhaps with an exception set. ---- */

static bool read_text(PyObject *object, const char **text)
{
    if (object == Py_None)
        return true;
    Py_ssize_t length = 0;
    *text = PyUnicode_CheckExact(object) ? PyUnicode_AsUTF8AndSize(object, &length) : NULL;
    return *text && strlen(*text) == (size_t)length;
}

static bool read_op(PyObject *object, lpcoll_op *op)
{
    const char *name = NULL;
    for (*op = LPCOLL_SUM; PyUnicode_CheckExact(object) && (name = lp_op_name(*op)); (*op)++) {
        if (PyUnicode_CompareWithASCIIString(object, name) == 0)
            return true;
    }
    return false;
}

static bool read_integer(PyObject *object, int64_t *number)
{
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

/* The start of an ndarray, as NumPy's ABI has fixed it. Asking through the buffer protocol would
 * add a tenth to a small call, and NumPy's own header would make it a dependency of the build. */
struct ndarray {
    PyObject object;
    void *data;
    int axes;
    const Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    unsigned flags;
};

enum { C_CONTIGUOUS = 0x1, ALIGNED = 0x100, WRITABLE = 0x400 };
static const unsigned warns_on_write = 1U << 31;

/* An ndarray that the core can use as it lies. The caller of submit_plain keeps it alive. */
struct plain {
    void *data;
    uint64_t count;
    lpcoll_dtype dtype;
    bool writable;
};

static bool read_plain(PyObject *object, struct plain *plain)
{
    if ((PyObject *)Py_TYPE(object) != ndarray_type)
        return false;
    const struct ndarray *array = (const struct ndarray *)object;
    PyObject *code = PyDict_GetItemWithError(dtype_codes, array->dtype);
    if (!code || !(array->flags & C_CONTIGUOUS) || !(array->flags & ALIGNED))
        return false;
    plain->data = array->data;
    plain->dtype = (lpcoll_dtype)PyLong_AsLong(code);
    plain->writable = (array->flags & WRITABLE) && !(array->flags & warns_on_write);
    plain->count = 1;
    for (int axis = 0; axis < array->axes; axis++)
        plain->count *= (uint64_t)array->shape[axis];
    return true;
}

/* ---- Calls ---- */

/* How many slices of one size the input and the output have on this rank; 0 if it uses none. */
struct slices {
    uint64_t input, output;
};

static bool read_arrays(PyObject *x, PyObject *out, struct slices slices, lpcoll_array *array)
{
    struct plain input = {0};
    if (slices.input && !read_plain(x, &input))
        return false;
    struct plain output = input;
    if (slices.output && (out != x || !slices.input) && !read_plain(out, &output))
        return false;

    array->input = input.data;
    array->output = slices.output ? output.data : NULL;
    array->dtype = output.dtype;
    array->count =
        slices.input ? input.count / slices.input : output.count; /* which is one slice */
    if (slices.input && (input.count != slices.input * array->count || input.dtype != array->dtype))
        return false;
    return !slices.output || (output.count == slices.output * array->count && output.writable);
}

static bool read_collective(const struct lp_context *context, PyObject *const *call,
                            struct lp_arguments *arguments, lpcoll_array *array)
{
    if (!read_op(call[OP], &arguments->op) || !read_rank(call[PEER], &arguments->root) ||
        !read_text(call[CODEC], &array->codec) ||
        !read_text(call[ALGORITHM], &arguments->algorithm))
        return false;
    uint64_t all = (uint64_t)context->topology->size;
    uint64_t all_at_root = arguments->root == context->rank ? all : 0;
    PyObject *x = call[X];
    PyObject *out = call[OUT];
    switch (arguments->collective) {
    case LP_BARRIER:
        arguments->array_count = 0;
        return true;
    case LP_ALLREDUCE:
    case LP_REDUCE:
    case LP_BROADCAST:
        return read_arrays(x, out == Py_None ? x : out, (struct slices){1, 1}, array);
    case LP_REDUCE_SCATTER:
        return read_arrays(x, out, (struct slices){all, 1}, array);
    case LP_ALLGATHER:
        return read_arrays(x, out, (struct slices){1, all}, array);
    case LP_ALLTOALL:
        return read_arrays(x, out, (struct slices){all, all}, array);
    case LP_GATHER:
        return read_arrays(x, out, (struct slices){1, all_at_root}, array);
    case LP_SCATTER:
        return read_arrays(x, out, (struct slices){all_at_root, 1}, array);
    }
    return false;
}

static bool read_send(PyObject *const *call, struct lp_submission *send, lpcoll_array *array)
{
    return read_rank(call[PEER], &send->peer) && read_integer(call[TAG], &send->tag) &&
           read_arrays(call[X], Py_None, (struct slices){1, 0}, array);
}

static bool read_recv(PyObject *const *call, struct lp_submission *recv, lpcoll_array *array)
{
    struct plain sender;
    if (!read_plain(call[OUT], &sender))
        return false;
    recv->sender = sender.data;
    recv->peer = LPCOLL_ANY_RANK;
    return (call[PEER] == Py_None || read_rank(call[PEER], &recv->peer)) &&
           read_integer(call[TAG], &recv->tag) &&
           read_arrays(Py_None, call[X], (struct slices){0, 1}, array);
}

static bool read_call(const struct lp_context *context, PyObject *const *call,
                      struct lp_submission *submission, lpcoll_array *array)
{
    if (call[FEEDBACK] != Py_None || call[COUNTS] != Py_None)
        return false;
    submission->kind = (enum lp_call_kind)PyLong_AsLong(PyTuple_GetItem(call[KIND], KIND_CODE));
    if (submission->kind == LP_SEND)
        return read_send(call, submission, array);
    if (submission->kind == LP_RECV)
        return read_recv(call, submission, array);
    submission->arguments.collective =
        (enum lp_collective)PyLong_AsLong(PyTuple_GetItem(call[KIND], KIND_COLLECTIVE));
    return read_collective(context, call, &submission->arguments, array);
}

static PyObject *submit_plain(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    enum { COMM, SLOT, CALL };
    (void)module;
    if (count != CALL + FIELDS)
        return PyErr_Format(PyExc_TypeError, "submit_plain takes %d arguments", CALL + FIELDS);
    lpcoll_comm *comm = PyLong_AsVoidPtr(arguments[COMM]);
    lpcoll_request **slot = arguments[SLOT] == Py_None ? NULL : PyLong_AsVoidPtr(arguments[SLOT]);
    lpcoll_array array = {0};
    struct lp_submission submission = {.arguments = {.arrays = &array, .array_count = 1}};
    if (!read_call(&comm->context, arguments + CALL, &submission, &array)) {
        PyErr_Clear();
        return PyLong_FromLong(LP_DECLINED);
    }

    PyThreadState *thread = PyEval_SaveThread();
    lpcoll_result result = lp_submit(comm, &submission, slot);
    PyEval_RestoreThread(thread);
    /* What the core refuses as it lies, such as an alltoall in place, may do with a copy. */
    return PyLong_FromLong(result == LPCOLL_ERROR_ARGUMENT ? LP_DECLINED : (long)result);
}

/* ---- The module ---- */

static bool learn_dtype(PyObject *numpy, lpcoll_dtype code)
{
    PyObject *key = PyObject_CallMethod(numpy, "dtype", "s", lp_dtype_info(code)->name);
    PyObject *value = key ? PyLong_FromLong(code) : NULL;
    bool added = value && PyDict_SetItem(dtype_codes, key, value) == 0;
    Py_XDECREF(key);
    Py_XDECREF(value);
    return added;
}

static bool learn_types(PyObject *numpy)
{
    ndarray_type = PyObject_GetAttrString(numpy, "ndarray");
    dtype_codes = ndarray_type ? PyDict_New() : NULL;
    for (lpcoll_dtype code = 0; dtype_codes && code <= LPCOLL_BOOL; code++) {
        /* NumPy lacks bfloat16, and the 8-bit floats that follow bool. */
        if (code != LPCOLL_BFLOAT16 && !learn_dtype(numpy, code))
            return false;
    }
    return dtype_codes;
}

static PyMethodDef functions[] = {
    {"submit_plain", (PyCFunction)(void (*)(void))submit_plain, METH_FASTCALL,
     "(comm's address, request slot's address or None, *call): an lpcoll_result, or LP_DECLINED"},
    {0},
};

PyMODINIT_FUNC PyInit__lpcoll(void);

PyMODINIT_FUNC PyInit__lpcoll(void)
{
    PyObject *numpy = PyImport_ImportModule("numpy");
    PyObject *module = numpy && learn_types(numpy) ? lp_init_cffi_module() : NULL;
    Py_XDECREF(numpy);
    if (module && PyModule_AddFunctions(module, functions) != 0)
        Py_CLEAR(module);
    return module;
}
