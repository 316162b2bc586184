/* The extension module: what cffi generates, and one function written by hand.
 *
 * Converting the arguments of a small all-reduce takes cffi longer than the all-reduce takes the
 * core. So the usual call has this shortcut, which declines whatever is unusual or wrong. */
#include <Python.h>

#include "call/segment.h"

/* CMakeLists.txt gives this name to cffi's PyInit__lpcoll. */
PyObject *lp_init_cffi_module(void);

/* True for None, which leaves *text alone, and for a string that C can take as it is. */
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
    const char *name = "";
    if (!read_text(object, &name))
        return false;
    for (*op = LPCOLL_SUM; lp_op_name(*op); (*op)++) {
        if (strcmp(name, lp_op_name(*op)) == 0)
            return true;
    }
    return false;
}

static PyObject *decline(void)
{
    PyErr_Clear();
    Py_RETURN_NONE;
}

static PyObject *allreduce_in_place(PyObject *module, PyObject *const *arguments, Py_ssize_t count)
{
    enum { COMM, ARRAY, DTYPE, OP, CODEC, ALGORITHM, ARGUMENTS };
    (void)module;
    lpcoll_op op = LPCOLL_SUM;
    const char *codec = NULL;
    const char *algorithm = NULL;
    Py_buffer array;
    if (count != ARGUMENTS || arguments[DTYPE] == Py_None || !read_op(arguments[OP], &op) ||
        !read_text(arguments[CODEC], &codec) || !read_text(arguments[ALGORITHM], &algorithm) ||
        PyObject_GetBuffer(arguments[ARRAY], &array, PyBUF_WRITABLE | PyBUF_C_CONTIGUOUS) != 0)
        return decline();
    if ((uintptr_t)array.buf % (size_t)array.itemsize != 0) {
        PyBuffer_Release(&array);
        return decline();
    }

    lpcoll_comm *comm = PyLong_AsVoidPtr(arguments[COMM]);
    lpcoll_dtype dtype = (lpcoll_dtype)PyLong_AsLong(arguments[DTYPE]);
    PyThreadState *thread = PyEval_SaveThread();
    lpcoll_result result =
        lpcoll_allreduce(comm, array.buf, array.buf, (uint64_t)(array.len / array.itemsize), dtype,
                         op, codec, algorithm, NULL);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&array);
    return PyLong_FromLong(result);
}

static PyMethodDef functions[] = {
    {"allreduce_in_place", (PyCFunction)(void (*)(void))allreduce_in_place, METH_FASTCALL,
     "(comm's address, array, dtype, op, codec, algorithm): an lpcoll_result, or None if declined"},
    {0},
};

PyMODINIT_FUNC PyInit__lpcoll(void)
{
    PyObject *module = lp_init_cffi_module();
    if (module && PyModule_AddFunctions(module, functions) != 0)
        Py_CLEAR(module);
    return module;
}
