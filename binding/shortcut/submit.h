/* `submit`, which every method of a Communicator calls.
 *
 * Describing a small call through cffi takes longer than the core takes to run it. So calls on
 * plain arrays have this shortcut. It passes whatever is unusual or wrong on to lpcoll/_submit.py,
 * so both ways give the same errors. */
#ifndef LP_SHORTCUT_SUBMIT_H
#define LP_SHORTCUT_SUBMIT_H

#include <Python.h>
#include <stdbool.h>

/* Adds HandleBase and make_submit. */
bool lp_add_submit(PyObject *module);

#endif
