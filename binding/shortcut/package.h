/* What the shortcut needs of the Python package, which lpcoll/_submit.py gives it on import. */
#ifndef LP_SHORTCUT_PACKAGE_H
#define LP_SHORTCUT_PACKAGE_H

#include <Python.h>
#include <stdbool.h>

#include "lpcoll.h"

struct lp_package {
    PyObject *submit_any; /* takes the calls that the shortcut declines */
    PyObject *check;      /* raises an interrupt or an lpcoll_result */
    PyObject *interrupts; /* a list, which is not empty if `check` may have one to raise */
    PyObject *read_dtype; /* these two are in lpcoll/_arrays/plain.py */
    PyObject *read_tensor;
    PyObject *sum; /* the default op, which is interned and so known by its address */
    PyObject *ndarray_type, *codec_type, *request_type;
};

extern struct lp_package lp_package;

/* Whether `check` would certainly raise nothing. */
static inline bool lp_all_is_well(lpcoll_result result)
{
    return result == LPCOLL_SUCCESS && Py_SIZE(lp_package.interrupts) == 0;
}

#endif
