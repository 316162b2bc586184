/* Reads a plain array: one on the host that the core can use as it lies. */
#ifndef LP_SHORTCUT_ARRAY_H
#define LP_SHORTCUT_ARRAY_H

#include <Python.h>
#include <stdbool.h>

#include "lpcoll.h"

struct lp_plain_array {
    void *data;
    uint64_t count;
    lpcoll_dtype dtype;
    bool writable;
    PyObject *owner; /* a new reference to what holds the memory, if the array alone may not */
};

/* False if it is not plain, or with an exception set. */
bool lp_read_plain_array(PyObject *object, struct lp_plain_array *plain);

#endif
