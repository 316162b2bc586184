#include "array.h"

#include "package.h"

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

/* The NumPy dtypes that were seen last. Nearly all arrays of one type share one such object. */
enum { DTYPES_KEPT = 16 };
static struct known_dtype {
    PyObject *object;
    lpcoll_dtype code;
} known_dtypes[DTYPES_KEPT];

static bool learn_dtype(PyObject *dtype, lpcoll_dtype *code)
{
    static unsigned learnt;
    Py_INCREF(dtype);
    PyObject *answer = PyObject_CallFunctionObjArgs(lp_package.read_dtype, dtype, NULL);
    bool is_plain = answer && answer != Py_None;
    PyObject *dropped = dtype;
    if (is_plain) {
        *code = (lpcoll_dtype)PyLong_AsLong(answer);
        struct known_dtype *oldest = &known_dtypes[learnt++ % DTYPES_KEPT];
        dropped = oldest->object;
        *oldest = (struct known_dtype){dtype, *code};
    }
    Py_XDECREF(answer);
    Py_XDECREF(dropped);
    return is_plain;
}

static bool read_dtype(PyObject *dtype, lpcoll_dtype *code)
{
    for (int i = 0; i < DTYPES_KEPT; i++) {
        if (known_dtypes[i].object == dtype) {
            *code = known_dtypes[i].code;
            return true;
        }
    }
    return learn_dtype(dtype, code);
}

static bool read_ndarray(const struct ndarray *array, struct lp_plain_array *plain)
{
    if (!read_dtype(array->dtype, &plain->dtype) || !(array->flags & C_CONTIGUOUS) ||
        !(array->flags & ALIGNED))
        return false;
    plain->data = array->data;
    plain->writable = (array->flags & WRITABLE) && !(array->flags & warns_on_write);
    plain->count = 1;
    for (int axis = 0; axis < array->axes; axis++)
        plain->count *= (uint64_t)array->shape[axis];
    return true;
}

static bool read_tensor(PyObject *object, struct lp_plain_array *plain)
{
    enum { ADDRESS, COUNT, DTYPE, STORAGE };
    PyObject *answer = PyObject_CallFunctionObjArgs(lp_package.read_tensor, object, NULL);
    bool is_plain = answer && answer != Py_None;
    if (is_plain) {
        *plain = (struct lp_plain_array){
            .data = PyLong_AsVoidPtr(PyTuple_GetItem(answer, ADDRESS)),
            .count = PyLong_AsSize_t(PyTuple_GetItem(answer, COUNT)),
            .dtype = (lpcoll_dtype)PyLong_AsLong(PyTuple_GetItem(answer, DTYPE)),
            .writable = true,
            .owner = Py_NewRef(PyTuple_GetItem(answer, STORAGE)),
        };
    }
    Py_XDECREF(answer);
    return is_plain;
}

bool lp_read_plain_array(PyObject *object, struct lp_plain_array *plain)
{
    if ((PyObject *)Py_TYPE(object) == lp_package.ndarray_type)
        return read_ndarray((const struct ndarray *)object, plain);
    return read_tensor(object, plain);
}
